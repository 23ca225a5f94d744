//! Between the engine and the store, records and journal entries are sealed if there is a keyring.

use bytes::Bytes;

use crate::error::Error;
use crate::format::RecordId;

/// Where bytes are stored. Sealed bytes open in no other place.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(feature = "encryption"), allow(dead_code))]
pub(crate) enum Place {
    Record(RecordId),
    JournalEntry(RecordId, u32),
}

#[derive(Default)]
pub(crate) struct Sealing {
    #[cfg(feature = "encryption")]
    pub(crate) keyring: Option<super::Keyring>,
}

#[cfg_attr(not(feature = "encryption"), allow(unused_variables))]
impl Sealing {
    pub(crate) fn seal(&self, place: Place, plain: Vec<u8>) -> Vec<u8> {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            return keyring.seal(place, plain);
        }
        plain
    }

    /// Without a keyring, sealed bytes are passed on, and then fail as a record of an unknown version.
    pub(crate) fn open(&self, place: Place, stored: Bytes) -> Result<Bytes, Error> {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            return keyring.open(place, stored).ok_or(Error::RecordUnreadable);
        }
        Ok(stored)
    }
}
