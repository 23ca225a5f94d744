//! SHA-256 over fields with their lengths, so that `("ab", "c")` and `("a", "bc")` differ.

use sha2::{Digest, Sha256};

#[derive(Debug, Clone, Default)]
pub(crate) struct FramedHash(Sha256);

impl FramedHash {
    /// Adds one byte that says what follows.
    #[inline]
    pub(crate) fn tag(&mut self, tag: u8) -> &mut Self {
        self.fixed([tag])
    }

    /// Adds bytes whose length is known from their place.
    pub(crate) fn fixed<const N: usize>(&mut self, bytes: [u8; N]) -> &mut Self {
        self.0.update(bytes);
        self
    }

    /// Adds bytes behind their length.
    pub(crate) fn field(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.0.update((bytes.len() as u64).to_be_bytes());
        self.0.update(bytes);
        self
    }

    pub(crate) fn finish(&mut self) -> [u8; 32] {
        self.0.finalize_reset().into()
    }
}
