//! A tonic server under the layer, whose answers each test chooses.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, stream};
use once::{IdempotencyLayer, Once, OnceBuilder};
use once_stacks::shop::payments_client::PaymentsClient;
use once_stacks::shop::payments_server::{Payments, PaymentsServer};
use once_stacks::shop::{Charge, Receipt};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Code, Request, Response, Status, Streaming};

use crate::{Runs, listen};

pub type Client = PaymentsClient<Channel>;
pub type Receipts = BoxStream<'static, Result<Receipt, Status>>;
type Answer = Result<Response<Receipt>, Status>;

#[derive(Clone)]
pub struct Service {
    runs: Runs,
    pay: Arc<dyn Fn(u64, Charge) -> BoxFuture<'static, Answer> + Send + Sync>,
    watch: fn() -> Receipts,
}

impl Service {
    pub fn new() -> Self {
        Self::paying(|run, _| async move { Ok(Response::new(receipt(run))) })
    }

    /// `pay` is given the number of its run.
    pub fn paying<F>(pay: impl Fn(u64, Charge) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let pay = Arc::new(move |run, charge| pay(run, charge).boxed());
        Self { runs: Runs::default(), pay, watch: || stream::empty().boxed() }
    }

    pub fn watching(watch: fn() -> Receipts) -> Self {
        Self { watch, ..Self::new() }
    }

    pub async fn start(self) -> (Client, Runs) {
        self.start_with(Once::builder()).await
    }

    pub async fn start_with(self, once: OnceBuilder) -> (Client, Runs) {
        self.start_under(IdempotencyLayer::new(once.build().unwrap())).await
    }

    pub async fn start_under(self, layer: IdempotencyLayer) -> (Client, Runs) {
        let ((listener, address), runs) = (listen().await, self.runs.clone());
        let server = Server::builder().layer(layer).add_service(PaymentsServer::new(self));
        tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))));
        (PaymentsClient::connect(format!("http://{address}")).await.unwrap(), runs)
    }
}

#[tonic::async_trait]
impl Payments for Service {
    type WatchStream = Receipts;
    type ChatStream = Receipts;

    async fn pay(&self, request: Request<Charge>) -> Answer {
        (self.pay)(self.runs.next(), request.into_inner()).await
    }

    async fn upload(&self, request: Request<Streaming<Charge>>) -> Answer {
        self.runs.next();
        Ok(Response::new(receipt(request.into_inner().count().await as u64)))
    }

    async fn watch(&self, _: Request<Charge>) -> Result<Response<Receipts>, Status> {
        self.runs.next();
        Ok(Response::new((self.watch)()))
    }

    async fn chat(&self, request: Request<Streaming<Charge>>) -> Result<Response<Receipts>, Status> {
        self.runs.next();
        Ok(Response::new(request.into_inner().map(|charge| Ok(receipt(charge?.cents))).boxed()))
    }
}

pub fn charge(cents: u64) -> Charge {
    Charge { cents, ..Charge::default() }
}

pub fn receipt(number: u64) -> Receipt {
    Receipt { number, ..Receipt::default() }
}

pub fn keyed<T>(key: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("idempotency-key", key.parse().unwrap());
    request
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, Status>, code: Code, name: &str) -> Status {
    let Err(status) = result else { panic!("the call was not refused") };
    assert_eq!(status.code(), code, "{status:?}");
    assert_eq!(status.metadata().get("idempotency-code").unwrap(), name);
    assert!(status.message().starts_with(name), "{status:?}");
    status
}
