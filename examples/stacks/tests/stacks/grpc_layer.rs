//! Unary calls under the layer.

use std::sync::Arc;
use std::time::Duration;

use once::http::OnOversize;
use once::store::{Capabilities, Finding, Listing, Page, Store, StoreError, Stored, Write, Written};
use once::{IdempotencyLayer, OnInterrupt, Once, RecordId};
use once_rig::eventually;
use once_stacks::shop::{Charge, Receipt};
use tokio::sync::Semaphore;
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::{Code, Response, Status};

use crate::payments::{Service, assert_refused, charge, keyed, receipt};

/// A store that cannot be reached.
struct Down;

fn down<T>() -> Result<T, StoreError> {
    Err(StoreError::new("connection refused"))
}

impl Store for Down {
    async fn write(&self, _: &[Write]) -> Result<Vec<Written>, StoreError> {
        down()
    }

    async fn read(&self, _: &RecordId) -> Result<Option<Stored>, StoreError> {
        down()
    }

    async fn unfinished(&self, _: &Listing) -> Result<Page, StoreError> {
        down()
    }

    async fn sweep(&self) -> Result<u64, StoreError> {
        down()
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        down()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }
}

fn metadata(run: u64) -> MetadataMap {
    let mut metadata = MetadataMap::new();
    metadata.append("x-run", run.into());
    metadata.append("x-run", "again".parse().unwrap());
    metadata.append_bin("x-trace-bin", MetadataValue::from_bytes(&[0, 255, run as u8]));
    metadata
}

/// Whether it was a replay, and the metadata that a replay must repeat.
fn split(metadata: &MetadataMap) -> (bool, http::HeaderMap) {
    let mut headers = metadata.clone().into_headers();
    headers.remove("date");
    (headers.remove("idempotency-replayed").is_some(), headers)
}

fn gated() -> (Service, Arc<Semaphore>) {
    let gate = Arc::new(Semaphore::new(0));
    let shared = gate.clone();
    let service = Service::paying(move |run, _| {
        let gate = shared.clone();
        async move {
            drop(gate.acquire().await);
            Ok(Response::new(receipt(run)))
        }
    });
    (service, gate)
}

fn with_a_long_note() -> Service {
    Service::paying(|number, _| async move { Ok(Response::new(Receipt { number, note: "n".repeat(200_000) })) })
}

#[tokio::test]
async fn a_retry_gets_the_same_message_and_metadata() {
    let pay = |run, _| async move { Ok(Response::from_parts(metadata(run), receipt(run), Default::default())) };
    let (mut client, runs) = Service::paying(pay).start().await;
    let first = client.pay(keyed("k", charge(5))).await.unwrap();
    let retry = client.pay(keyed("k", charge(5))).await.unwrap();
    assert_eq!((retry.get_ref(), runs.count()), (first.get_ref(), 1));
    assert!(!split(first.metadata()).0 && first.metadata().contains_key("x-trace-bin"));
    assert_eq!(split(retry.metadata()), (true, split(first.metadata()).1));

    assert_eq!(client.pay(keyed("other", charge(5))).await.unwrap().get_ref().number, 2);
    assert_eq!(client.pay(charge(5)).await.unwrap().get_ref().number, 3);
    assert_eq!(client.pay(charge(5)).await.unwrap().get_ref().number, 4);
}

#[tokio::test]
async fn messages_of_no_bytes_and_of_many_frames_are_replayed() {
    let (mut client, runs) = with_a_long_note().start().await;
    for message in [Charge::default(), Charge { request_id: "r".repeat(300_000), ..charge(1) }] {
        let key = message.cents.to_string();
        let first = client.pay(keyed(&key, message.clone())).await.unwrap().into_inner();
        assert!(client.pay(keyed(&key, message)).await.unwrap().into_inner() == first);
    }
    assert_eq!(runs.count(), 2);
}

#[tokio::test]
async fn only_a_final_status_is_replayed() {
    use Code::*;
    let fail = |run, charge: Charge| async move {
        let (code, details) = (Code::from(charge.cents as i32), vec![0, 200, run as u8].into());
        Err(Status::with_details_and_metadata(code, format!("100% déjà vu {run}"), details, metadata(run)))
    };
    let (mut client, runs) = Service::paying(fail).start().await;
    for number in 1..=16 {
        let (key, code, before) = (number.to_string(), Code::from(number as i32), runs.count());
        let first = client.pay(keyed(&key, charge(number))).await.unwrap_err();
        let retry = client.pay(keyed(&key, charge(number))).await.unwrap_err();
        assert_eq!((first.code(), retry.code()), (code, code));
        if [InvalidArgument, NotFound, AlreadyExists, PermissionDenied, FailedPrecondition, OutOfRange].contains(&code)
        {
            assert_eq!((retry.message(), retry.details()), (first.message(), first.details()));
            assert_eq!(split(retry.metadata()), (true, split(first.metadata()).1));
            assert_eq!(runs.count(), before + 1, "{code:?}");
        } else {
            assert_eq!(runs.count(), before + 2, "{code:?}");
        }
    }
}

#[tokio::test]
async fn a_failure_after_a_refused_call_is_not_final() {
    let pay = |_, _| async {
        let down = Once::builder().store(Down).build().unwrap();
        let refused = down.operation("bill").execute("k", &(), || async { Ok::<_, once::Error>(()) }).await;
        assert!(refused.unwrap_err().is_retryable());
        Err(Status::failed_precondition("billing failed"))
    };
    let (mut client, runs) = Service::paying(pay).start().await;
    for run in 1..=2 {
        assert_eq!(client.pay(keyed("k", charge(5))).await.unwrap_err().code(), Code::FailedPrecondition);
        assert_eq!(runs.count(), run);
    }
}

#[tokio::test]
async fn a_call_outlives_its_deadline_and_a_duplicate_is_aborted() {
    let (service, gate) = gated();
    let (mut client, runs) = service.start_with(Once::builder().retry_after(Duration::from_millis(1500))).await;
    let mut hasty = keyed("k", charge(5));
    hasty.set_timeout(Duration::from_millis(500));
    client.pay(hasty).await.unwrap_err();
    runs.reach(1).await;

    let status = assert_refused(client.pay(keyed("k", charge(5))).await, Code::Aborted, "idempotency_in_progress");
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "1500");
    gate.add_permits(1);
    let retry = eventually("the replay", async || client.pay(keyed("k", charge(5))).await.ok()).await;
    assert_eq!((retry.into_inner(), runs.count()), (receipt(1), 1));
}

#[tokio::test]
async fn rejections_are_statuses_whatever_on_rejection_says() {
    let once = Once::builder().require_key(true).on_rejection(|_| "for HTTP");
    let (mut client, runs) = Service::new().start_with(once).await;
    client.pay(keyed("k", charge(5))).await.unwrap();

    assert_refused(client.pay(keyed("k", charge(6))).await, Code::InvalidArgument, "idempotency_key_conflict");
    let mut stranger = keyed("k", charge(5));
    stranger.metadata_mut().insert("authorization", "Bearer other".parse().unwrap());
    assert_refused(client.pay(stranger).await, Code::InvalidArgument, "idempotency_key_conflict");
    assert_refused(client.watch(keyed("k", charge(5))).await, Code::InvalidArgument, "idempotency_key_conflict");
    assert_refused(client.pay(charge(5)).await, Code::InvalidArgument, "idempotency_key_missing");
    assert_refused(client.pay(keyed("\"k", charge(5))).await, Code::InvalidArgument, "invalid_idempotency_key");
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
async fn a_request_over_max_body_is_resource_exhausted() {
    let (mut client, runs) = Service::new().start_with(Once::builder().max_body(100)).await;
    let large = keyed("k", Charge { request_id: "r".repeat(100), ..charge(5) });
    assert_refused(client.pay(large).await, Code::ResourceExhausted, "idempotency_request_too_large");
    assert_eq!(runs.count(), 0);
}

#[tokio::test]
async fn another_tenant_or_user_is_refused_and_another_request_id_is_not() {
    let (mut client, runs) = Service::new().start().await;
    for (name, is_replayed) in [("x-tenant-id", false), ("x-forwarded-user", false), ("x-request-id", true)] {
        for value in ["a", "b"] {
            let mut request = keyed(name, charge(5));
            request.metadata_mut().insert(name, value.parse().unwrap());
            assert_eq!(client.pay(request).await.is_ok(), value == "a" || is_replayed, "{name}");
        }
    }
    assert_eq!(runs.count(), 3);
}

#[tokio::test]
async fn a_store_failure_is_unavailable() {
    let down = Once::builder().store(Down);
    let (mut client, runs) = Service::new().start_with(down).await;
    assert_refused(client.pay(keyed("k", charge(5))).await, Code::Unavailable, "idempotency_store_unavailable");
    assert_eq!(runs.count(), 0);
}

#[tokio::test]
async fn an_interrupted_call_names_its_record() {
    let once = Once::builder().on_interrupt(OnInterrupt::Hold).build().unwrap();
    let service = Service::paying(|_, _| async { panic!("the method crashed") });
    let (mut client, runs) = service.start_under(IdempotencyLayer::new(once.clone())).await;
    client.pay(keyed("k", charge(5))).await.unwrap_err();

    let status = assert_refused(client.pay(keyed("k", charge(5))).await, Code::Internal, "idempotency_outcome_unknown");
    let id: RecordId = status.metadata().get("idempotency-record").unwrap().to_str().unwrap().parse().unwrap();
    assert!(status.message().contains(&id.to_string()));
    assert!(once.describe(id).await.unwrap().is_some());
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
async fn an_oversized_response_follows_on_oversize() {
    let too_large = "idempotency_response_too_large";
    let (mut client, runs) = with_a_long_note().start_with(Once::builder().max_response(1000)).await;
    assert_eq!(client.pay(keyed("k", charge(5))).await.unwrap().get_ref().note.len(), 200_000);
    assert_refused(client.pay(keyed("k", charge(5))).await, Code::Internal, too_large);
    assert_eq!(runs.count(), 1);

    let once = Once::builder().max_response(1000).on_oversize(OnOversize::Reject);
    let (mut client, runs) = with_a_long_note().start_with(once).await;
    for run in 1..=2 {
        assert_refused(client.pay(keyed("k", charge(5))).await, Code::Internal, too_large);
        assert_eq!(runs.count(), run);
    }
}

#[tokio::test]
async fn a_header_filter_cannot_drop_the_status() {
    let fail = |run, _| async move { Err(Status::with_metadata(Code::NotFound, "no card", metadata(run))) };
    let (mut client, runs) = Service::paying(fail).start_with(Once::builder().replay_header_if(|_| false)).await;
    client.pay(keyed("k", charge(5))).await.unwrap_err();
    let retry = client.pay(keyed("k", charge(5))).await.unwrap_err();
    assert_eq!((retry.code(), retry.message(), runs.count()), (Code::NotFound, "no card", 1));
    assert!(!retry.metadata().contains_key("x-run"));
}

#[tokio::test]
async fn store_if_can_free_a_key() {
    let (mut client, runs) = Service::new().start_with(Once::builder().store_if(|_| false)).await;
    for run in 1..=2 {
        client.pay(keyed("k", charge(5))).await.unwrap();
        assert_eq!(runs.count(), run);
    }
}

#[tokio::test]
async fn during_a_shutdown_a_finished_call_replays_and_a_new_one_is_unavailable() {
    let once = Once::builder().build().unwrap();
    let (mut client, runs) = Service::new().start_under(once::IdempotencyLayer::new(once.clone())).await;
    client.pay(keyed("done", charge(5))).await.unwrap();
    once.shutdown().await;
    assert_eq!(client.pay(keyed("done", charge(5))).await.unwrap().into_inner(), receipt(1));
    assert_refused(client.pay(keyed("new", charge(5))).await, Code::Unavailable, "idempotency_store_unavailable");
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
async fn callers_behind_a_gateway_are_told_apart_by_who_they_are() {
    let (mut client, runs) = Service::new().start().await;
    let mut pay = async |name: &'static str, value: &str| {
        let mut request = keyed(name, charge(5));
        request.metadata_mut().insert(name, value.parse().unwrap());
        client.pay(request).await
    };
    for name in ["x-jwt-payload", "x-jwt-claim-sub", "x-spiffe-id", "x-client-dn", "x-store-id"] {
        pay(name, "a").await.unwrap();
        assert_refused(pay(name, "b").await, Code::InvalidArgument, "idempotency_key_conflict");
    }
    for pod in ["Hash=01;URI=spiffe://gate", "Hash=02;URI=spiffe://gate"] {
        assert_eq!(pay("x-forwarded-client-cert", pod).await.unwrap().into_inner(), receipt(6));
    }
    assert_eq!(runs.count(), 6);
}
