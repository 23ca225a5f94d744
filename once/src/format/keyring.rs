//! The envelope of sealed bytes: `2, key id, nonce, ciphertext, tag`.

use std::fmt;

use bytes::Bytes;
use chacha20poly1305::aead::{Aead, Generate, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};

use super::sealing::Place;
use super::{FramedHash, record};

/// A plain record starts with 1.
const SEALED: u8 = 2;
const NONCE_LEN: usize = 24;

/// The version and the key's id.
type Head = [u8; 9];

/// The keys that seal records and journals, with XChaCha20-Poly1305. Plain records still replay.
///
/// Use 32 random bytes for a key. It is wiped from this value when that is dropped, and `Debug` does not show it.
///
/// ```
/// use once::{Keyring, Once};
///
/// # let (key, old_key) = ([1; 32], [2; 32]);
/// let once = Once::builder().encryption(Keyring::new(key).also_read(old_key)).build()?;
/// # Ok::<_, once::ConfigError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Keyring {
    keys: Vec<(Head, Box<XChaCha20Poly1305>)>,
    /// Whether the first key seals.
    writes: bool,
}

impl Keyring {
    /// Seals with `key`, and opens what it has sealed.
    pub fn new(key: [u8; 32]) -> Self {
        Self { writes: true, ..Self::read_only(key) }
    }

    /// Opens what `key` has sealed, and writes plain records. Deploy this before [`new`](Self::new), so
    /// that every instance can read the first sealed record.
    pub fn read_only(key: [u8; 32]) -> Self {
        Self { keys: Vec::new(), writes: false }.also_read(key)
    }

    /// Also opens what `key` has sealed.
    pub fn also_read(mut self, key: [u8; 32]) -> Self {
        let (mut head, digest) = ([SEALED; 9], FramedHash::default().tag(b'E').fixed(key).finish());
        head[1..].copy_from_slice(&digest[..8]);
        self.keys.push((head, Box::new(XChaCha20Poly1305::new(&key.into()))));
        self
    }

    pub(super) fn seal(&self, place: Place, plain: Vec<u8>) -> Vec<u8> {
        let Some((head, cipher)) = self.keys.first().filter(|_| self.writes) else { return plain };
        let sealed = XNonce::try_generate().ok().and_then(|nonce| {
            let ciphertext =
                cipher.encrypt(&nonce, Payload { msg: &plain, aad: &associated_data(head, place) }).ok()?;
            Some([&head[..], &nonce, &ciphertext].concat())
        });
        // What cannot be sealed is not stored, and its work does not run again.
        sealed.unwrap_or_else(record::not_replayable)
    }

    pub(super) fn open(&self, place: Place, stored: Bytes) -> Option<Bytes> {
        if stored.first() != Some(&SEALED) {
            return Some(stored);
        }
        let (head, rest) = stored.split_first_chunk()?;
        let (nonce, ciphertext) = rest.split_first_chunk::<NONCE_LEN>()?;
        let (_, cipher) = self.keys.iter().find(|(known, _)| known == head)?;
        cipher
            .decrypt(nonce.into(), Payload { msg: ciphertext, aad: &associated_data(head, place) })
            .ok()
            .map(Bytes::from)
    }
}

fn associated_data(head: &Head, place: Place) -> Vec<u8> {
    match place {
        Place::Record(id) => [&head[..], id.as_bytes()].concat(),
        Place::JournalEntry(id, number) => [&head[..], id.as_bytes(), &number.to_be_bytes()].concat(),
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyring").field("keys", &self.keys.len()).field("writes", &self.writes).finish()
    }
}
