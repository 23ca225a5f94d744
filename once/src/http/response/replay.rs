//! A response as a record's payload: `status, headers, trailers, body`.

use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{StatusCode, response};
use axum::response::Response;
use bytes::{Buf, BufMut, Bytes};

use crate::error::Error;
use crate::format::record::{self, Kind};
use crate::http::Rejection;
use crate::http::buffer::{Buffer, with_trailers};
use crate::http::settings::HttpSettings;

/// Room for the usual few headers, so that the record is allocated once.
const HEAD_ESTIMATE: usize = 128;

/// The first byte of each item in a list of headers.
const END: u8 = 0;
const FIELD: u8 = 1;
/// Stands for `content-type: application/json`, which nearly every record has.
const JSON: u8 = 2;
const APPLICATION_JSON: &str = "application/json";

pub(crate) fn encode(status: StatusCode, headers: &HeaderMap, body: &Buffer, settings: &HttpSettings) -> Vec<u8> {
    encode_with(status, headers, body, &*settings.replay_header_if)
}

/// Encodes a response with the headers and trailers that `keep` accepts.
pub(crate) fn encode_with(
    status: StatusCode,
    headers: &HeaderMap,
    body: &Buffer,
    keep: &dyn Fn(&HeaderName) -> bool,
) -> Vec<u8> {
    record::encode(Kind::Response, HEAD_ESTIMATE + body.data().len(), |out| {
        out.put_u16(status.as_u16());
        put_fields(out, headers, keep);
        match &body.trailers {
            Some(trailers) => put_fields(out, trailers, keep),
            None => out.put_u8(END),
        }
        out.put_slice(body.data());
    })
}

/// Reads and encodes a response that no handler gave. A length in its headers is left out, since nothing has checked it.
pub(crate) async fn encode_whole(mut response: Response, settings: &HttpSettings) -> Option<Vec<u8>> {
    let mut body = Buffer::default();
    body.fill(response.body_mut(), settings.max_response).await.ok()?;
    response.headers_mut().remove(header::CONTENT_LENGTH);
    Some(encode(response.status(), response.headers(), &body, settings))
}

pub(crate) fn too_large(status: StatusCode) -> Vec<u8> {
    record::encode(Kind::ResponseTooLarge, 2, |out| out.put_u16(status.as_u16()))
}

/// The stored response, or why it cannot be sent.
pub(crate) fn replay(record: Bytes, settings: &HttpSettings) -> Result<Response, Rejection> {
    let (kind, mut payload) = record::decode(record)?;
    let replayed = match kind {
        Kind::Response => decode(payload).and_then(|mut response| {
            let replayed = const { HeaderValue::from_static("true") };
            response.headers_mut().try_insert(settings.replayed_header.clone(), replayed).ok()?;
            Some(Ok(response))
        }),
        Kind::ResponseTooLarge => take_status(&mut payload).map(|status| Err(Rejection::response_too_large(status))),
        Kind::NotReplayable => Some(Err(Rejection::not_replayable())),
        Kind::Value | Kind::Error | Kind::JournalEntry | Kind::Failure => None,
    };
    replayed.unwrap_or_else(|| Err(Error::RecordUnreadable.into()))
}

pub(crate) fn decode(mut payload: Bytes) -> Option<Response> {
    let (mut head, ()) = response::Response::new(()).into_parts();
    head.status = take_status(&mut payload)?;
    head.headers = take_fields(&mut payload)?;
    let trailers = Some(take_fields(&mut payload)?).filter(|trailers| !trailers.is_empty());
    Some(Response::from_parts(head, with_trailers(payload, trailers)))
}

fn put_fields(out: &mut Vec<u8>, fields: &HeaderMap, keep: &dyn Fn(&HeaderName) -> bool) {
    for (name, value) in fields {
        if is_hop_by_hop(name, fields) || !keep(name) {
            continue;
        }
        if name == header::CONTENT_TYPE && value == APPLICATION_JSON {
            out.put_u8(JSON);
            continue;
        }
        out.put_u8(FIELD);
        for bytes in [name.as_ref(), value.as_bytes()] {
            out.put_u32(bytes.len() as u32);
            out.put_slice(bytes);
        }
    }
    out.put_u8(END);
}

/// RFC 9110, section 7.6.1: these describe one connection, as does any that `Connection` names.
fn is_hop_by_hop(name: &HeaderName, fields: &HeaderMap) -> bool {
    let named_by = |value: &HeaderValue| {
        value.as_bytes().split(|byte| *byte == b',').any(|token| token.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
    };
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authenticate"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    ) || fields.get_all(header::CONNECTION).iter().any(named_by)
}

fn take_status(payload: &mut Bytes) -> Option<StatusCode> {
    StatusCode::from_u16(payload.try_get_u16().ok()?).ok()
}

fn take_fields(payload: &mut Bytes) -> Option<HeaderMap> {
    let mut fields = HeaderMap::new();
    loop {
        let (name, value) = match payload.try_get_u8().ok()? {
            END => return Some(fields),
            JSON => (header::CONTENT_TYPE, const { HeaderValue::from_static(APPLICATION_JSON) }),
            FIELD => (
                HeaderName::from_lowercase(&take_bytes(payload)?).ok()?,
                HeaderValue::from_maybe_shared(take_bytes(payload)?).ok()?,
            ),
            _ => return None,
        };
        fields.try_append(name, value).ok()?;
    }
}

fn take_bytes(payload: &mut Bytes) -> Option<Bytes> {
    let len = payload.try_get_u32().ok()? as usize;
    (len <= payload.len()).then(|| payload.split_to(len))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use http_body::Frame;
    use http_body_util::BodyExt;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn fields() -> impl Strategy<Value = HeaderMap> {
        vec(("x-[a-c]|content-type", "[ -~]{0,9}|application/json"), 0..5).prop_map(|fields| {
            fields.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
        })
    }

    proptest! {
        #![proptest_config(crate::property_tests::seeded())]

        #[test]
        fn a_response_comes_back_whole(status in 200u16..600, headers in fields(), trailers in fields(), data: Vec<u8>) {
            let settings = HttpSettings::default();
            let mut body = Buffer::default();
            for frame in [Frame::data(data.clone().into()), Frame::trailers(trailers.clone())] {
                prop_assert!(body.push(frame, usize::MAX).is_ok());
            }
            let record = encode(StatusCode::from_u16(status).unwrap(), &headers, &body, &settings);

            let (mut head, body) = replay(record.into(), &settings).unwrap().into_parts();
            let body = body.collect().now_or_never().unwrap().unwrap();
            prop_assert_eq!(head.headers.remove("idempotency-replayed").unwrap(), "true");
            prop_assert_eq!((head.status.as_u16(), head.headers), (status, headers));
            prop_assert_eq!(body.trailers().cloned().unwrap_or_default(), trailers);
            prop_assert_eq!(body.to_bytes(), data);
        }

        #[test]
        fn no_payload_makes_decoding_panic(payload in vec(prop_oneof![4 => 0u8..3, 1 => any::<u8>()], 0..40)) {
            let record = record::encode(Kind::Response, 0, |out| out.extend([0, 200].iter().chain(&payload)));
            match replay(record.into(), &HttpSettings::default()) {
                Ok(response) => prop_assert_eq!(response.status(), 200),
                Err(rejection) => prop_assert_eq!(rejection.code(), "idempotency_record_unreadable"),
            }
        }
    }
}
