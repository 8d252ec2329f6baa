//! HTTP responses that stay alive through proxies with idle limits.

use std::{convert::Infallible, time::Duration};

use axum::{
    body::Body,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::Value;
use tokio::time::timeout;

use super::methods::Answer;
use crate::a2a::{Error, Event};

pub const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(512);
    append_json(&mut bytes, value);
    bytes
}

pub fn append_json(buffer: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(buffer, value).expect("responses have only string keys");
}

pub fn append_event(buffer: &mut Vec<u8>, value: &impl Serialize) {
    buffer.extend_from_slice(b"data: ");
    append_json(buffer, value);
    buffer.extend_from_slice(b"\n\n");
}

pub fn json(body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}

/// A JSON document that may take long. Whitespace goes first, which every parser skips.
async fn slow_json(document: impl Future<Output = Vec<u8>> + Send + 'static) -> Response {
    let mut document = Box::pin(document);
    match timeout(KEEP_ALIVE_INTERVAL, &mut document).await {
        Ok(bytes) => json(bytes),
        Err(_) => json(kept_alive(stream::iter([b"\n".to_vec()]).chain(stream::once(document)), b"\n")),
    }
}

/// Each item holds one or more encoded events.
pub fn event_stream(events: impl Stream<Item = Vec<u8>> + Send + 'static) -> Response {
    let headers = [
        ("content-type", "text/event-stream"),
        ("cache-control", "no-cache"),
        // Tells nginx not to hold events back.
        ("x-accel-buffering", "no"),
    ];
    (headers, kept_alive(events, b": keep-alive\n\n")).into_response()
}

fn kept_alive(items: impl Stream<Item = Vec<u8>> + Send + 'static, filler: &'static [u8]) -> Body {
    Body::from_stream(stream::unfold(items.boxed(), move |mut items| async move {
        let bytes = match timeout(KEEP_ALIVE_INTERVAL, items.next()).await {
            Ok(item) => Bytes::from(item?),
            Err(_) => Bytes::from_static(filler),
        };
        Some((Ok::<_, Infallible>(bytes), items))
    }))
}

/// How a binding wraps results and errors.
pub trait Envelope: Send + Sync + 'static {
    fn success(&self, buffer: &mut Vec<u8>, result: &impl Serialize);

    fn event(&self, buffer: &mut Vec<u8>, event: &Event) {
        self.success(buffer, event);
    }

    fn failure(&self, error: &Error) -> Value;
}

pub async fn answer(answer: Answer, envelope: impl Envelope) -> Response {
    match answer {
        Answer::Once(payload) => {
            let document = async move {
                let mut bytes = Vec::with_capacity(512);
                match payload.await {
                    Ok(payload) => envelope.success(&mut bytes, &payload),
                    Err(error) => append_json(&mut bytes, &envelope.failure(&error)),
                }
                bytes
            };
            slow_json(document).await
        }
        Answer::Stream(events) => event_stream(events.map(move |events| {
            let mut bytes = Vec::with_capacity(512);
            match events {
                Ok(events) => events.iter().for_each(|event| {
                    bytes.extend_from_slice(b"data: ");
                    envelope.event(&mut bytes, event);
                    bytes.extend_from_slice(b"\n\n");
                }),
                Err(error) => append_event(&mut bytes, &envelope.failure(&error)),
            }
            bytes
        })),
    }
}

pub fn failure(status: u16, body: &Value) -> Response {
    let mut response = json(encode(body));
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let advice = match response.status() {
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
        _ => None,
    };
    response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
