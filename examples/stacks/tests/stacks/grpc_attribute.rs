//! `#[idempotent(key = ...)]` on a tonic method, keyed by a field of its message.

use std::sync::Arc;

use once::codec::{Codec, Prost, ProstResponse};
use once::http::Rejection;
use once::store::StoreError;
use once::store::{Change, Condition, Found, Store, Write};
use once::{Error, Namespace, Once, RecordId, idempotent, step_at_most_once};
use once_stacks::shop::billing_client::BillingClient;
use once_stacks::shop::billing_server::{Billing, BillingServer};
use once_stacks::shop::{Charge, Receipt};
use tokio::sync::Semaphore;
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

struct Slow {
    once: Once,
    runs: Runs,
    gate: Arc<Semaphore>,
}

struct Shop(Arc<Slow>);

#[tonic::async_trait]
impl Billing for Shop {
    async fn bill(&self, request: Request<Charge>) -> Result<Response<Receipt>, Status> {
        bill_slowly(self.0.clone(), request).await.map(Response::new)
    }
}

#[idempotent(
    once = slow.once,
    key = request.get_ref().request_id,
    fingerprint = Prost::fingerprint(request.get_ref()),
    codec = Prost,
    detach,
)]
async fn bill_slowly(slow: Arc<Slow>, request: Request<Charge>) -> Result<Receipt, Status> {
    let charge = async |_| Ok::<_, Status>((slow.runs.next(), slow.gate.acquire().await).0);
    once::step_at_most_once("charge", charge).await.map(receipt)
}

#[tokio::test]
async fn a_detached_function_outlives_its_methods_deadline() {
    let (once, gate) = (Once::builder().build().unwrap(), Arc::new(Semaphore::new(0)));
    let ((listener, address), slow) = (listen().await, Arc::new(Slow { once, runs: Runs::default(), gate }));
    let server = Server::builder().add_service(BillingServer::new(Shop(slow.clone())));
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    let mut client = BillingClient::connect(format!("http://{address}")).await.unwrap();

    let mut hasty = Request::new(labelled("r1", 5));
    hasty.set_timeout(std::time::Duration::from_millis(500));
    client.bill(hasty).await.unwrap_err();
    slow.runs.reach(1).await;
    assert_refused(client.bill(labelled("r1", 5)).await, Code::Aborted, "idempotency_in_progress");
    slow.gate.add_permits(1);
    slow.once.drain().await;
    assert_eq!((client.bill(labelled("r1", 5)).await.unwrap().into_inner(), slow.runs.count()), (receipt(1), 1));
}

fn from(name: &'static str, value: &str) -> Request<Charge> {
    let mut request = Request::new(labelled(name, 5));
    request.metadata_mut().insert(name, value.parse().unwrap());
    request
}

#[tokio::test]
async fn a_method_without_a_scope_refuses_another_caller() {
    let service = Service { once: Once::builder().build().unwrap(), runs: Runs::default() };
    for name in
        ["authorization", "x-api-key", "x-forwarded-user", "x-tenant-id", "x-jwt-payload", "x-spiffe-id", "x-shop-id"]
    {
        let first = service.bill(from(name, "a")).await.unwrap().into_inner();
        for other in [from(name, "b"), Request::new(labelled(name, 5))] {
            assert_refused(service.bill(other).await, Code::InvalidArgument, "idempotency_key_conflict");
        }
        assert_eq!(service.bill(from(name, "a")).await.unwrap().into_inner(), first);
    }
    // The tokens are for one subject, and were minted at different times.
    let tokens = ["eyJhbGciOiJub25lIn0.eyJzdWIiOiJhIiwiaWF0IjoxfQ.", "eyJhbGciOiJub25lIn0.eyJzdWIiOiJhIiwiaWF0IjoyfQ."];
    let certificates = ["Hash=01;URI=spiffe://gate", "Hash=02;URI=spiffe://gate"];
    let changing = [
        ("x-request-id", ["a", "b"]),
        ("x-user-timezone", ["a", "b"]),
        ("x-jwt-assertion", tokens),
        ("x-forwarded-client-cert", certificates),
    ];
    for (run, (name, values)) in (8..).zip(changing) {
        for value in values {
            assert_eq!(service.bill(from(name, value)).await.unwrap().into_inner(), receipt(run), "{name}");
        }
    }
}

/// Each file has the fingerprint that its format gave to this call.
#[tokio::test]
async fn a_methods_fingerprint_is_the_golden_one_and_version_3s_still_matches() {
    let call = || {
        let mut request = from("authorization", "Bearer t");
        request.metadata_mut().insert("x-tenant-id", "a".parse().unwrap());
        request.metadata_mut().insert("x-user-locale", "cy".parse().unwrap());
        request
    };
    let id = once::RecordId::new(once::Namespace::Function("bill"), None, "authorization");
    let store = once::store::MemoryStore::new();
    let service = Service { once: Once::builder().store(store.clone()).build().unwrap(), runs: Runs::default() };
    service.bill(call()).await.unwrap();
    let Found { mut row, record, .. } = store.read(&id).await.unwrap().unwrap().found;
    assert_eq!(row.fingerprint.to_string(), include_str!("../../../../tests/golden/v4/metadata.txt").trim());

    let old = include_str!("../../../../tests/golden/v3/metadata.txt").trim();
    row.fingerprint = once::Fingerprint::from_bytes(hex::FromHex::from_hex(old).unwrap());
    let owner = row.owner;
    let insert = Change::Insert { row: row.clone(), input: Default::default() };
    for change in [Change::Remove, insert, Change::Replace { owner, when: Condition::Unfinished, row, record }] {
        store.write(&[Write::new(id, change)]).await.unwrap();
    }
    assert_eq!((service.bill(call()).await.unwrap().into_inner(), service.runs.count()), (receipt(1), 1));
    let other_tenant = service.bill(from("authorization", "Bearer t")).await;
    assert_refused(other_tenant, Code::InvalidArgument, "idempotency_key_conflict");
}

#[tokio::test]
async fn with_a_scope_a_request_may_have_other_credentials_and_not_another_tenant() {
    #[idempotent(name = "scoped", key = request.get_ref().request_id, scope = "ann", skip(runs, request))]
    async fn bill(runs: &Runs, request: &Request<Charge>) -> Result<u64, Error> {
        Ok(runs.next())
    }
    let (once, runs) = (Once::builder().build().unwrap(), Runs::default());
    let call = async |name, value| once.task_scope(bill(&runs, &from(name, value))).await;
    assert!(matches!([call("authorization", "a").await, call("authorization", "b").await], [Ok(1), Ok(1)]));
    assert!(matches!([call("x-tenant-id", "a").await, call("x-tenant-id", "b").await], [Ok(2), Err(Error::Mismatch)]));
}

#[tokio::test]
async fn a_record_that_was_stored_without_its_caller_still_replays() {
    let service = Service { once: Once::builder().build().unwrap(), runs: Runs::default() };
    // The executor hashes the message alone, as the attribute did in format version 2.
    let (old, message) = (service.once.operation("bill").codec(ProstResponse), labelled("authorization", 5));
    old.execute("authorization", &Prost::fingerprint(&message), async || Ok::<_, Error>(with_metadata(7)))
        .await
        .unwrap();
    assert_eq!(service.bill(from("authorization", "a")).await.unwrap().into_inner(), receipt(7));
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

#[tokio::test]
async fn a_status_names_the_record_of_the_work_that_it_is_made_in() {
    async fn unknown<E: From<Error>>(once: &Once, key: &str) -> E {
        let mail = || step_at_most_once("mail", async |_| Err::<(), E>(Error::Mismatch.into()));
        let _ = once.operation("notify").execute(key, &(), mail).await;
        once.operation("notify").execute(key, &(), mail).await.err().unwrap()
    }
    let once = Once::builder().build().unwrap();
    let named = |status: Status| status.metadata().get("idempotency-record")?.to_str().ok()?.parse().ok();
    let check = async |own: Option<RecordId>| {
        let converted_later: [Error; 2] = [unknown(&once, "a").await, unknown(&once, "b").await];
        assert_eq!(converted_later.map(Status::from).map(named), [own; 2]);
        let converted_by_once: [Status; 2] = [unknown(&once, "a").await, unknown(&once, "b").await];
        let ids = ["a", "b"].map(|key| Some(RecordId::new(Namespace::Function("notify"), None, key)));
        assert_eq!(converted_by_once.map(named), ids);
        Ok::<_, Error>(())
    };
    check(None).await.unwrap();
    let outer = RecordId::new(Namespace::Function("outer"), None, "k");
    once.operation("outer").execute("k", &(), || check(Some(outer))).await.unwrap();
}

#[test]
fn an_error_has_the_code_of_its_rejection_and_hides_its_cause() {
    let cases: [(fn() -> Error, Code); 13] = [
        (|| Error::InProgress, Code::Aborted),
        (|| Error::Mismatch, Code::InvalidArgument),
        (|| Error::InvalidKey("is empty"), Code::InvalidArgument),
        (|| Error::Store(StoreError::new("secret")), Code::Unavailable),
        (|| Error::Commit(StoreError::new("secret")), Code::Unavailable),
        (|| Error::InvalidScope, Code::Internal),
        (|| Error::OutcomeUnknown, Code::Internal),
        (|| Error::StepFailed("secret".into()), Code::Internal),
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
