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
        #[cfg(feature = "testing")]
        DIGESTS.set(DIGESTS.get().wrapping_add(1));
        self.0.finalize_reset().into()
    }
}

#[cfg(feature = "testing")]
thread_local! {
    static DIGESTS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

/// How many digests this thread has computed, for the test that pins a call's cost.
#[cfg(feature = "testing")]
pub fn digests_on_this_thread() -> u64 {
    DIGESTS.get()
}
