//! The envelope of a stored result: `version, kind, payload, CRC-32`.

use bytes::Bytes;

use crate::error::Error;

const VERSION: u8 = 1;
const HEAD: usize = 2;
const CHECKSUM: usize = 4;

/// What a record's payload is. The numbers are part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The work finished, but there is nothing to replay. No payload.
    NotReplayable = 0,
    /// An HTTP response.
    Response = 1,
    /// The status of an HTTP response that was too large to keep.
    ResponseTooLarge = 2,
    /// A function's `Ok` value.
    Value = 3,
    /// A function's `Err` value.
    Error = 4,
    /// Not a result: an entry of a journal.
    JournalEntry = 5,
    /// Not a result: an unfinished key's latest failure.
    Failure = 6,
}

/// Builds a record around the payload that `write` appends, of about `size` bytes.
pub(crate) fn encode(kind: Kind, size: usize, write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut record = Vec::with_capacity(HEAD + size + CHECKSUM);
    record.extend_from_slice(&[VERSION, kind as u8]);
    write(&mut record);
    let checksum = crc32fast::hash(&record);
    record.extend_from_slice(&checksum.to_be_bytes());
    record
}

/// Builds a record around a payload that is already encoded.
pub(crate) fn wrap(kind: Kind, payload: &[u8]) -> Vec<u8> {
    encode(kind, payload.len(), |out| out.extend_from_slice(payload))
}

pub(crate) fn not_replayable() -> Vec<u8> {
    encode(Kind::NotReplayable, 0, |_| ())
}

/// Checks a record and returns its payload, without copying.
pub(crate) fn decode(mut record: Bytes) -> Result<(Kind, Bytes), Error> {
    let (content, checksum) = record.split_last_chunk::<CHECKSUM>().ok_or(Error::RecordUnreadable)?;
    let kind = match content {
        _ if crc32fast::hash(content).to_be_bytes() != *checksum => return Err(Error::RecordUnreadable),
        [VERSION, 0, ..] => Kind::NotReplayable,
        [VERSION, 1, ..] => Kind::Response,
        [VERSION, 2, ..] => Kind::ResponseTooLarge,
        [VERSION, 3, ..] => Kind::Value,
        [VERSION, 4, ..] => Kind::Error,
        [VERSION, 5, ..] => Kind::JournalEntry,
        [VERSION, 6, ..] => Kind::Failure,
        _ => return Err(Error::RecordUnreadable),
    };
    record.truncate(content.len());
    bytes::Buf::advance(&mut record, HEAD);
    Ok((kind, record))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::property_tests::seeded())]

        #[test]
        fn a_sealed_record_opens_whole(payload: Vec<u8>) {
            let record = encode(Kind::Value, 0, |out| out.extend(&payload));
            prop_assert_eq!(decode(record.into()).unwrap(), (Kind::Value, payload.into()));
        }

        #[test]
        fn a_damaged_or_cut_record_is_unreadable(payload: Vec<u8>, at: prop::sample::Index, flip in 1u8..) {
            let mut record = encode(Kind::Value, 0, |out| out.extend(&payload));
            let at = at.index(record.len());
            prop_assert!(decode(record[..at].to_vec().into()).is_err());
            record[at] ^= flip;
            prop_assert!(decode(record.into()).is_err());
        }
    }

    #[test]
    fn a_later_version_is_unreadable() {
        let mut record = vec![VERSION + 1, Kind::Value as u8];
        record.extend(crc32fast::hash(&record).to_be_bytes());
        assert!(matches!(decode(record.into()), Err(Error::RecordUnreadable)));
    }
}
