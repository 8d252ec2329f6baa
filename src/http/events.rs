//! A streamed response as a series of events, bounded in size and in silence.

use std::{sync::Arc, time::Duration};

use aws_smithy_eventstream::frame::{DecodedFrame, MessageFrameDecoder};
use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use reqwest::Response;
use sse_stream::{Sse, SseByteStream};
use tokio::sync::Mutex;

use super::root_cause;
use crate::memory::{MEMORY, MemoryGuard, NoRoom, SMALL_BYTES, json_weight};

const BODY_END_WAIT: Duration = Duration::from_millis(20);

/// How an event's need of memory is reckoned.
#[derive(Clone, Copy)]
pub struct Weigh {
    /// A smaller event never waits for room.
    pub from_bytes: usize,
    /// What reading it is about to allocate.
    pub weight: fn(&[u8]) -> usize,
}

/// For an event that is parsed whole, and copied once.
pub const PARSED: Weigh = Weigh {
    from_bytes: SMALL_BYTES,
    weight: |event| 2 * json_weight(event),
};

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
    #[error(transparent)]
    NoRoom(#[from] NoRoom),
}

type Result<T> = std::result::Result<T, EventError>;

pub struct Events {
    stream: BoxStream<'static, Result<String>>,
}

/// The event that is being read: its size so far, and its room in memory if it is large.
#[derive(Default)]
struct Pending {
    bytes: usize,
    /// What stays promised, however little has arrived.
    kept: usize,
    guard: Option<MemoryGuard>,
}

impl Pending {
    async fn hold(&mut self, bytes: usize) -> Result<()> {
        Ok(self
            .guard
            .get_or_insert_with(|| MEMORY.transfer())
            .hold(bytes.max(self.kept))
            .await?)
    }

    fn keep(&mut self, bytes: usize) {
        if let Some(guard) = &mut self.guard {
            guard.lower_to(bytes);
            self.kept = bytes;
        }
    }
}

/// Paces the reading of a response, which waits when memory is short.
#[derive(Clone)]
struct Gauge(Arc<Mutex<Pending>>, Weigh);

impl Gauge {
    fn new(weigh: Weigh) -> Self {
        Self(Arc::default(), weigh)
    }

    fn chunks(
        &self,
        response: Response,
        idle_timeout: Duration,
        event_bytes_max: usize,
    ) -> impl Stream<Item = Result<Bytes>> + Send + use<> {
        futures::stream::try_unfold(
            (response, self.clone()),
            move |(mut response, gauge)| async move {
                let mut pending = gauge.0.lock().await;
                let bytes = pending.bytes;
                if bytes > event_bytes_max {
                    return Err(EventError::TooLarge(event_bytes_max));
                }
                if bytes >= gauge.1.from_bytes {
                    // Buffers grow by doubling.
                    pending.hold(bytes).await?;
                }
                let chunk = tokio::time::timeout(idle_timeout, response.chunk())
                    .await
                    .map_err(|_| EventError::Silent(idle_timeout))?
                    .map_err(|error| EventError::Broken(root_cause(&error)))?;
                pending.bytes += chunk.as_ref().map_or(0, Bytes::len);
                drop(pending);
                Ok(chunk.map(|chunk| (chunk, (response, gauge))))
            },
        )
    }

    /// Returns when there is room to parse the event, which the caller must do before it next waits.
    async fn complete(&self, event: &[u8]) -> Result<()> {
        let mut pending = std::mem::take(&mut *self.0.lock().await);
        if event.len() >= self.1.from_bytes {
            pending.hold((self.1.weight)(event)).await?;
        }
        Ok(())
    }
}

/// Comments count as signs of life.
pub fn server_sent(
    response: Response,
    idle_timeout: Duration,
    event_bytes_max: usize,
    weigh: Weigh,
) -> impl Stream<Item = Result<Sse>> + Send {
    let gauge = Gauge::new(weigh);
    let events = SseByteStream::new(gauge.chunks(response, idle_timeout, event_bytes_max));
    events.map_err(from_sse).and_then(move |event| {
        let gauge = gauge.clone();
        async move {
            gauge
                .complete(event.data.as_deref().unwrap_or_default().as_bytes())
                .await?;
            Ok(event)
        }
    })
}

/// A body that is one JSON document. The caller limits the time.
pub async fn whole_body(response: Response, bytes_max: usize, weigh: Weigh) -> Result<Vec<u8>> {
    let length = response.content_length().unwrap_or(0) as usize;
    if length > bytes_max {
        return Err(EventError::TooLarge(bytes_max));
    }
    let gauge = Gauge::new(weigh);
    if length >= weigh.from_bytes {
        // Room for parsing is kept from the start, or several bodies could fill the memory and none be parsed.
        gauge.0.lock().await.hold(3 * length).await?;
    }
    let mut chunks = gauge.chunks(response, Duration::MAX, bytes_max).boxed();
    let mut body = Vec::with_capacity(length);
    gauge.0.lock().await.keep(2 * length);
    while let Some(chunk) = chunks.try_next().await? {
        body.extend_from_slice(&chunk);
    }
    gauge.complete(&body).await.map(|()| body)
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
            let events = server_sent(response, idle_timeout, event_bytes_max, PARSED);
            return Self {
                stream: events.map_ok(|event| event.data.unwrap_or_default()).boxed(),
            };
        }
        let gauge = Gauge::new(PARSED);
        let chunks = gauge.chunks(response, idle_timeout, event_bytes_max);
        let weighed = move |event: String| {
            let gauge = gauge.clone();
            async move { gauge.complete(event.as_bytes()).await.map(|()| event) }
        };
        let stream = match framing {
            Framing::Lines => split(chunks, line_reader()).and_then(weighed).boxed(),
            _ => split(chunks, frame_reader()).and_then(weighed).boxed(),
        };
        Self { stream }
    }

    /// Awaits the end of a body whose last event has been read, so that its connection is used again.
    pub async fn finish(&mut self) {
        let _ = tokio::time::timeout(BODY_END_WAIT, self.next()).await;
    }

    /// Skips the remaining events, and says whether the body came to its orderly end in time.
    pub async fn ends_within(&mut self, wait: Duration) -> bool {
        let skip = async {
            while self.next().await?.is_some() {}
            Ok::<_, EventError>(())
        };
        matches!(tokio::time::timeout(wait, skip).await, Ok(Ok(())))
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
                let Some(chunk) = chunks.try_next().await? else {
                    return Ok(None);
                };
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

pub(super) fn frame_reader() -> impl FnMut(&mut BytesMut) -> Result<Option<String>> {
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
