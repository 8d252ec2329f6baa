//! A streamed response as a series of events, bounded in size and in silence.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use aws_smithy_eventstream::frame::{DecodedFrame, MessageFrameDecoder};
use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use reqwest::Response;
use sse_stream::{Sse, SseByteStream};

use super::root_cause;
use crate::memory::{self, Need};

const BODY_END_WAIT: Duration = Duration::from_millis(20);
/// When memory is short, it is the replies longer than this that are cut off.
pub const UNWEIGHED_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    ServerSent,
    /// A JSON document on each line.
    Lines,
    /// AWS's binary frames. Each is given as `{"TYPE": PAYLOAD}`.
    Aws,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum EventError {
    #[error("the connection broke: {0}")]
    Broken(String),
    #[error("nothing arrived for {0:?}")]
    Silent(Duration),
    #[error("an event is larger than {0} bytes")]
    TooLarge(usize),
    #[error("the agent has too little memory left to read the reply")]
    NoRoom,
}

type Result<T> = std::result::Result<T, EventError>;

pub struct Events {
    stream: BoxStream<'static, Result<String>>,
}

/// Counts the bytes of the event that is being read.
#[derive(Clone, Default)]
struct Gauge(Arc<AtomicUsize>);

impl Gauge {
    fn chunks(
        &self,
        response: Response,
        idle_timeout: Duration,
        event_bytes_max: usize,
    ) -> impl Stream<Item = Result<Bytes>> + Send + use<> {
        futures::stream::try_unfold(
            (response, self.clone(), 0),
            move |(mut response, gauge, total)| async move {
                let pending = gauge.0.load(Relaxed);
                if pending > event_bytes_max {
                    return Err(EventError::TooLarge(event_bytes_max));
                }
                if total > UNWEIGHED_BYTES && !Need::RunningWork.has_room(pending) {
                    return Err(EventError::NoRoom);
                }
                let chunk = tokio::time::timeout(idle_timeout, response.chunk())
                    .await
                    .map_err(|_| EventError::Silent(idle_timeout))?
                    .map_err(|error| EventError::Broken(root_cause(&error)))?;
                let length = chunk.as_ref().map_or(0, Bytes::len);
                gauge.0.fetch_add(length, Relaxed);
                Ok(chunk.map(|chunk| (chunk, (response, gauge, total + length))))
            },
        )
    }

    fn weigh(&self, event: &[u8]) -> Result<()> {
        self.0.store(0, Relaxed);
        memory::may_parse(event).then_some(()).ok_or(EventError::NoRoom)
    }
}

/// Comments count as signs of life.
pub fn server_sent(
    response: Response,
    idle_timeout: Duration,
    event_bytes_max: usize,
) -> impl Stream<Item = Result<Sse>> + Send {
    let gauge = Gauge::default();
    SseByteStream::new(gauge.chunks(response, idle_timeout, event_bytes_max)).map(move |event| {
        let event = event.map_err(from_sse)?;
        gauge.weigh(event.data.as_deref().unwrap_or_default().as_bytes()).map(|()| event)
    })
}

/// A body that is one JSON document. The caller limits the time.
pub async fn whole_body(response: Response, bytes_max: usize) -> Result<Vec<u8>> {
    let gauge = Gauge::default();
    let body: Vec<u8> =
        gauge.chunks(response, Duration::MAX, bytes_max).map_ok(Vec::from).try_concat().await?;
    gauge.weigh(&body).map(|()| body)
}

impl Events {
    pub fn new(response: Response, idle_timeout: Duration, event_bytes_max: usize) -> Self {
        Self::framed(response, Framing::ServerSent, idle_timeout, event_bytes_max)
    }

    pub fn framed(
        response: Response,
        framing: Framing,
        idle_timeout: Duration,
        event_bytes_max: usize,
    ) -> Self {
        if framing == Framing::ServerSent {
            let events = server_sent(response, idle_timeout, event_bytes_max);
            return Self { stream: events.map_ok(|event| event.data.unwrap_or_default()).boxed() };
        }
        let gauge = Gauge::default();
        let chunks = gauge.chunks(response, idle_timeout, event_bytes_max);
        let weighed = move |event: Result<String>| {
            event.and_then(|event| gauge.weigh(event.as_bytes()).map(|()| event))
        };
        let stream = match framing {
            Framing::Lines => split(chunks, line_reader()).map(weighed).boxed(),
            _ => split(chunks, frame_reader()).map(weighed).boxed(),
        };
        Self { stream }
    }

    /// Awaits the end of a body whose last event has been read, so that its connection is used again.
    pub async fn finish(&mut self) {
        let _ = tokio::time::timeout(BODY_END_WAIT, self.next()).await;
    }

    /// `None` is the body's orderly end. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<String>> {
        while let Some(data) = self.stream.try_next().await? {
            if !data.trim().is_empty() {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }
}

fn from_sse(error: sse_stream::Error) -> EventError {
    match &error {
        sse_stream::Error::Body(cause) if let Some(ours) = cause.downcast_ref::<EventError>() => ours.clone(),
        _ => broken(error),
    }
}

fn broken(error: impl ToString) -> EventError {
    EventError::Broken(error.to_string())
}

/// `read` takes one whole event off the front of the buffer, if there is one.
fn split(
    chunks: impl Stream<Item = Result<Bytes>> + Send + 'static,
    read: impl FnMut(&mut BytesMut) -> Result<Option<String>> + Send + 'static,
) -> impl Stream<Item = Result<String>> {
    futures::stream::try_unfold(
        (chunks.boxed(), BytesMut::new(), read),
        |(mut chunks, mut buffer, mut read)| async move {
            loop {
                if let Some(event) = read(&mut buffer)? {
                    return Ok(Some((event, (chunks, buffer, read))));
                }
                let Some(chunk) = chunks.try_next().await? else { return Ok(None) };
                buffer.extend_from_slice(&chunk);
            }
        },
    )
}

fn line_reader() -> impl FnMut(&mut BytesMut) -> Result<Option<String>> {
    let mut searched = 0;
    move |buffer| match buffer[searched..].iter().position(|byte| *byte == b'\n') {
        Some(offset) => String::from_utf8(buffer.split_to(std::mem::take(&mut searched) + offset + 1).into())
            .map(Some)
            .map_err(broken),
        None => {
            searched = buffer.len();
            Ok(None)
        }
    }
}

fn frame_reader() -> impl FnMut(&mut BytesMut) -> Result<Option<String>> {
    let mut decoder = MessageFrameDecoder::new();
    move |buffer| {
        let DecodedFrame::Complete(frame) = decoder.decode_frame(buffer).map_err(broken)? else {
            return Ok(None);
        };
        let header = |name: &str| {
            frame
                .headers()
                .iter()
                .find(|header| header.name().as_str() == name)?
                .value()
                .as_string()
                .ok()
                .map(|text| text.as_str())
        };
        Ok(Some(match header(":event-type").or(header(":exception-type")) {
            Some(kind) => format!(
                "{{{}:{}}}",
                serde_json::json!(kind),
                str::from_utf8(frame.payload()).map_err(broken)?
            ),
            None => serde_json::json!({"internalServerException": {"message": header(":error-message")}})
                .to_string(),
        }))
    }
}
