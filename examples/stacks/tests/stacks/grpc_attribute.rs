//! `#[idempotent(key = ...)]` on a tonic method, keyed by a field of its message.

use once::codec::{Codec, Prost, ProstResponse};
use once::http::Rejection;
use once::store::StoreError;
use once::{Error, Once, idempotent};
use once_stacks::shop::billing_client::BillingClient;
use once_stacks::shop::billing_server::{Billing, BillingServer};
use once_stacks::shop::{Charge, Receipt};
use tonic::metadata::MetadataValue;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Request, Response, Status};

use crate::payments::{assert_refused, charge, receipt};
use crate::{Runs, listen};

struct Service {
    once: Once,
    runs: Runs,
}

#[tonic::async_trait]
impl Billing for Service {
    #[idempotent(
        name = "bill",
        once = self.once,
        key = request.get_ref().request_id,
        fingerprint = Prost::fingerprint(request.get_ref()),
        codec = ProstResponse,
    )]
    async fn bill(&self, request: Request<Charge>) -> Result<Response<Receipt>, Status> {
        let run = self.runs.next();
        if request.into_inner().cents == 0 {
            return Err(Status::invalid_argument("nothing to bill"));
        }
        Ok(with_metadata(run))
    }
}

pub fn with_metadata(run: u64) -> Response<Receipt> {
    let mut response = Response::new(receipt(run));
    response.metadata_mut().append("x-run", run.into());
    response.metadata_mut().append("x-run", "again".parse().unwrap());
    response.metadata_mut().append_bin("x-trace-bin", MetadataValue::from_bytes(&[0, 255]));
    response
}

/// Each call makes a `HashMap` with an order of its own.
fn labelled(request_id: &str, cents: u64) -> Charge {
    let labels = (0..20).map(|label| (label.to_string(), "x".to_owned())).collect();
    Charge { request_id: request_id.into(), cents, labels }
}

#[tokio::test]
async fn a_method_runs_once_for_each_request_id() {
    let ((listener, address), runs) = (listen().await, Runs::default());
    let service = BillingServer::new(Service { once: Once::builder().build().unwrap(), runs: runs.clone() });
    tokio::spawn(Server::builder().add_service(service).serve_with_incoming(TcpIncoming::from(listener)));
    let mut client = BillingClient::connect(format!("http://{address}")).await.unwrap();

    for _ in 0..5 {
        let (metadata, message, _) = client.bill(labelled("r1", 5)).await.unwrap().into_parts();
        assert_eq!(message, receipt(1));
        assert_eq!(metadata.get_all("x-run").iter().collect::<Vec<_>>(), ["1", "again"]);
        assert_eq!(metadata.get_bin("x-trace-bin").unwrap().to_bytes().unwrap(), [0, 255][..]);
    }
    assert_refused(client.bill(labelled("r1", 6)).await, Code::InvalidArgument, "idempotency_key_conflict");
    assert_refused(client.bill(charge(5)).await, Code::InvalidArgument, "invalid_idempotency_key");
    assert_eq!(runs.count(), 1);

    client.bill(labelled("r2", 0)).await.unwrap_err();
    assert_eq!(client.bill(labelled("r2", 5)).await.unwrap().into_inner(), receipt(3));
}

#[tokio::test]
async fn a_function_takes_and_returns_messages() {
    #[idempotent(key = request.request_id, fingerprint = Prost::fingerprint(&request), codec = Prost)]
    async fn bill(runs: &Runs, request: Charge) -> Result<Receipt, Status> {
        Ok(receipt(runs.next() * request.cents))
    }
    let (once, runs) = (Once::builder().build().unwrap(), Runs::default());
    for _ in 0..2 {
        assert_eq!(once.task_scope(bill(&runs, labelled("r1", 5))).await.unwrap(), receipt(5));
    }
}

#[tokio::test]
async fn a_result_that_no_longer_decodes_names_its_record() {
    let once = Once::builder().build().unwrap();
    once.operation("bill").execute("k", &(), || async { Ok::<_, Status>(-1) }).await.unwrap();
    let bill = once.operation("bill").codec(Prost);
    let retry = bill.execute("k", &(), || async { Ok(receipt(1)) }).await;

    let status = assert_refused(retry, Code::Internal, "idempotency_record_unreadable");
    let id = status.metadata().get("idempotency-record").unwrap().to_str().unwrap();
    assert!(once.describe(id.parse().unwrap()).await.unwrap().is_some());
}

#[test]
fn an_error_has_the_code_of_its_rejection_and_hides_its_cause() {
    let cases: [(fn() -> Error, Code); 12] = [
        (|| Error::InProgress, Code::Aborted),
        (|| Error::Mismatch, Code::InvalidArgument),
        (|| Error::InvalidKey("is empty"), Code::InvalidArgument),
        (|| Error::Store(StoreError::new("secret")), Code::Unavailable),
        (|| Error::Commit(StoreError::new("secret")), Code::Unavailable),
        (|| Error::InvalidScope, Code::Internal),
        (|| Error::OutcomeUnknown, Code::Internal),
        (|| Error::RecordUnreadable, Code::Internal),
        (|| Error::Codec("secret".into()), Code::Internal),
        (|| Error::Fingerprint("secret".into()), Code::Internal),
        (|| Error::NotFound("secret"), Code::Internal),
        (|| Once::builder().header("a secret").build().unwrap_err().into(), Code::Internal),
    ];
    for (error, code) in cases {
        let status = assert_refused::<()>(Err(error().into()), code, Rejection::from(error()).code());
        assert!(!status.message().contains("secret"), "{status:?}");
    }
}

#[test]
fn no_damage_makes_decoding_a_response_panic() {
    let stored = ProstResponse.encode(&with_metadata(1)).unwrap();
    let decode = |bytes: &[u8]| Codec::<Response<Receipt>>::decode(&ProstResponse, bytes).is_ok();
    for at in 0..stored.len() {
        decode(&stored[..at]);
        for byte in 0..=u8::MAX {
            decode(&[&stored[..at], &[byte], &stored[at + 1..]].concat());
        }
    }
}
