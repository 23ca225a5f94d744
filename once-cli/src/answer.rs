//! From the options of `resolve` to a `Resolution`.

use std::io::Read;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;
use once::Resolution;
use serde_json::Value;

use crate::arguments::Answer;
use crate::failure::{Exit, Failure};
use crate::store::MAX_RESPONSE;

fn wrong<E: std::fmt::Display>(option: &str) -> impl Fn(E) -> Failure {
    move |error| Exit::Usage.because(format_args!("{option}: {error}"))
}

impl Answer {
    pub fn resolution(&self) -> Result<Resolution, Failure> {
        let Some(text) = &self.value else { return self.response().map(Resolution::response) };
        let value: Value = serde_json::from_str(text).map_err(wrong("--value is not JSON"))?;
        Ok(if self.json_codec { Resolution::encoded(text.as_bytes()) } else { Resolution::value(&value) })
    }

    fn response(&self) -> Result<Response, Failure> {
        let mut body = self.body.clone().unwrap_or_default().into_bytes();
        if let Some(path) = &self.body_file {
            // One byte past the limit, which the library then refuses.
            let read = |file: std::fs::File| file.take(MAX_RESPONSE as u64 + 1).read_to_end(&mut body);
            std::fs::File::open(path).and_then(read).map_err(wrong("--body-file"))?;
        }
        let mut response = Response::builder().status(self.status.unwrap_or_default());
        for header in &self.header {
            let (name, value) = header.split_once(':').ok_or("write it as 'Name: value'").map_err(wrong("--header"))?;
            response = response.header(name.trim(), value.trim());
        }
        let has_type = response.headers_ref().is_some_and(|headers| headers.contains_key(CONTENT_TYPE));
        if !has_type && serde_json::from_slice::<Value>(&body).is_ok() {
            response = response.header(CONTENT_TYPE, "application/json");
        }
        response.body(Body::from(body)).map_err(wrong("--header"))
    }
}
