//! One way to send a request, in process or over a socket.

use std::net::SocketAddr;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{HeaderMap, request};
use axum::response::Response;
use axum::{BoxError, Router};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tower::ServiceExt;

#[derive(Clone)]
pub enum Target {
    Router(Router),
    Socket(SocketAddr),
}

impl From<&Router> for Target {
    fn from(router: &Router) -> Self {
        Self::Router(router.clone())
    }
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self::Socket(address)
    }
}

pub struct Call(request::Builder, Body);

pub fn post(uri: &str) -> Call {
    Call(Request::post(uri).header("host", "localhost"), Body::empty())
}

impl Call {
    pub fn method(self, method: &str) -> Self {
        Self(self.0.method(method), self.1)
    }

    pub fn header(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        Self(self.0.header(name, value.as_ref()), self.1)
    }

    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        self.header("Idempotency-Key", key)
    }

    pub fn body(self, body: impl Into<Body>) -> Self {
        Self(self.0, body.into())
    }

    pub fn json(self, body: impl ToString) -> Self {
        self.header("content-type", "application/json").body(body.to_string())
    }

    /// The response, with its body unread. Over a socket, dropping either disconnects.
    pub async fn open(self, target: impl Into<Target>) -> Result<Response, BoxError> {
        let request = self.0.body(self.1)?;
        match target.into() {
            Target::Router(router) => Ok(router.oneshot(request).await?),
            Target::Socket(address) => {
                let stream = TokioIo::new(TcpStream::connect(address).await?);
                let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
                tokio::spawn(connection);
                Ok(sender.send_request(request).await?.map(Body::new))
            }
        }
    }

    pub async fn try_to(self, target: impl Into<Target>) -> Result<Answer, BoxError> {
        let (head, body) = tokio::time::timeout(crate::PATIENCE, self.open(target)).await??.into_parts();
        Ok(Answer { status: head.status.as_u16(), headers: head.headers, body: body.collect().await?.to_bytes() })
    }

    pub fn to<T: Into<Target>>(self, target: T) -> impl Future<Output = Answer> + use<T> {
        let target = target.into();
        async { self.try_to(target).await.unwrap() }
    }

    /// Sends in the background. Aborting the task is a client that leaves.
    pub fn spawn(self, target: impl Into<Target>) -> tokio::task::JoinHandle<Answer> {
        tokio::spawn(self.to(target.into()))
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Answer {
    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn replayed(&self) -> bool {
        self.headers.get("idempotency-replayed").is_some_and(|value| value == "true")
    }

    #[track_caller]
    pub fn assert_ran(&self, body: &str) {
        assert!(self.status < 300 && !self.replayed() && self.body == body, "expected a run with {body:?}: {self:?}");
    }

    #[track_caller]
    pub fn assert_replay(&self, body: &str) {
        assert!(self.replayed() && self.body == body, "expected a replay of {body:?}: {self:?}");
    }

    #[track_caller]
    pub fn assert_problem(&self, status: u16, code: &str) {
        assert_eq!((self.status, self.json()["code"].as_str()), (status, Some(code)), "{self:?}");
    }
}
