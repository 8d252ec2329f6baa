//! HTTP responses that stay alive through proxies with idle limits.

use std::{io, time::Duration};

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

use super::methods::{Answer, Payload};
use crate::{
    a2a::{Error, ErrorKind, Event},
    memory::{MEMORY, MemoryGuard, SMALL_BYTES},
};

pub const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(512);
    append_json(&mut bytes, value);
    bytes
}

pub fn append_json(buffer: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(buffer, value).expect("responses have only string keys");
}

pub fn event(value: &impl Serialize) -> Bytes {
    let mut buffer = b"data: ".to_vec();
    append_json(&mut buffer, value);
    buffer.extend_from_slice(b"\n\n");
    buffer.into()
}

pub fn json(body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}

/// A pod without keys cannot check the controller's token either, so it says why here.
pub fn readiness(keys: Result<(), Option<String>>, is_ready: bool) -> Response {
    match keys {
        Ok(()) if is_ready => StatusCode::OK.into_response(),
        Ok(()) | Err(None) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        Err(Some(why)) => (StatusCode::SERVICE_UNAVAILABLE, why).into_response(),
    }
}

/// Each item holds one or more encoded events.
pub fn event_stream(events: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    let headers = [
        ("content-type", "text/event-stream"),
        ("cache-control", "no-cache"),
        // Tells nginx not to hold events back.
        ("x-accel-buffering", "no"),
    ];
    (headers, kept_alive(events.map(Ok), b": keep-alive\n\n")).into_response()
}

fn kept_alive(items: impl Stream<Item = io::Result<Bytes>> + Send + 'static, filler: &'static [u8]) -> Body {
    Body::from_stream(stream::unfold(items.boxed(), move |mut items| async move {
        let bytes = match timeout(KEEP_ALIVE_INTERVAL, items.next()).await {
            Ok(item) => item?,
            Err(_) => Ok(Bytes::from_static(filler)),
        };
        Some((bytes, items))
    }))
}

/// Encodes a reply of about this size once there is room for it.
pub async fn encode_in_room(size: usize, write: impl FnOnce(&mut Vec<u8>)) -> Result<Bytes, Error> {
    /// Tells those who wait for memory that this is going to be freed.
    struct Sending(
        Vec<u8>,
        #[expect(dead_code, reason = "it counts until it is dropped")] MemoryGuard,
    );
    impl AsRef<[u8]> for Sending {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let mut guard = (size >= SMALL_BYTES).then(|| MEMORY.transfer());
    if let Some(guard) = &mut guard {
        let too_large = |why| ErrorKind::Unavailable.because(format!("the reply cannot be sent: {why}"));
        guard.hold(2 * size).await.map_err(too_large)?;
    }
    // Escapes make JSON longer than its texts.
    let mut bytes = Vec::with_capacity(512 + size + size / 4);
    write(&mut bytes);
    let Some(mut guard) = guard else {
        return Ok(bytes.into());
    };
    guard.finish();
    Ok(Bytes::from_owner(Sending(bytes, guard)))
}

/// How a binding wraps results and errors.
pub trait Envelope: Clone + Send + Sync + 'static {
    fn success(&self, buffer: &mut Vec<u8>, payload: Payload);

    fn failure(&self, error: &Error) -> Value;

    fn status(&self, error: &Error) -> u16;

    fn refusal(&self, error: &Error) -> Response {
        failure(self.status(error), &self.failure(error))
    }
}

pub async fn answer(answer: Answer, envelope: impl Envelope) -> Response {
    match answer {
        Answer::Once(payload) => once(payload, envelope).await,
        Answer::Stream(events) => {
            event_stream(events.then(move |events| encode_events(events, envelope.clone())))
        }
    }
}

/// A JSON document that may take long. Whitespace then goes first, which every parser skips.
async fn once(
    payload: impl Future<Output = Result<Payload, Error>> + Send + 'static,
    envelope: impl Envelope,
) -> Response {
    let wrapper = envelope.clone();
    let mut document = Box::pin(async move {
        let payload = payload.await?;
        encode_in_room(payload.encoded_bytes(), |buffer| wrapper.success(buffer, payload)).await
    });
    match timeout(KEEP_ALIVE_INTERVAL, &mut document).await {
        Ok(Ok(bytes)) => return json(bytes),
        Ok(Err(error)) => return envelope.refusal(&error),
        Err(_) => {}
    }
    let rest = stream::once(document).map(move |outcome| match outcome {
        Ok(bytes) => Ok(bytes),
        Err(error) if envelope.status(&error) == 200 => Ok(encode(&envelope.failure(&error)).into()),
        // Status 200 has gone out, so only a broken body can keep this from passing as a success.
        Err(error) => Err(io::Error::other(error.message)),
    });
    json(kept_alive(
        stream::iter([Ok(Bytes::from_static(b"\n"))]).chain(rest),
        b"\n",
    ))
}

async fn encode_events(events: Result<Vec<Event>, Error>, envelope: impl Envelope) -> Bytes {
    let encoded = async {
        let events = events?;
        let size = events.iter().map(Event::encoded_bytes).sum();
        let write = |buffer: &mut Vec<u8>| {
            for event in events {
                buffer.extend_from_slice(b"data: ");
                envelope.success(buffer, Payload::Event(event));
                buffer.extend_from_slice(b"\n\n");
            }
        };
        encode_in_room(size, write).await
    };
    encoded
        .await
        .unwrap_or_else(|error| event(&envelope.failure(&error)))
}

pub fn failure(status: u16, body: &Value) -> Response {
    let mut response = json(encode(body));
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let advice = match response.status() {
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
        _ => None,
    };
    response
        .headers_mut()
        .extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
