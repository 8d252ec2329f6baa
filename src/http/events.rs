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
use sse_stream::SseByteStream;

use super::{
    memory::{self, Need},
    root_cause,
};

const BODY_END_WAIT: Duration = Duration::from_millis(20);
/// When memory is short, it is the replies longer than this that are cut off.
const UNWEIGHED_BYTES: usize = 256 << 10;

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
    bytes_since_event: Arc<AtomicUsize>,
}

impl Events {
    /// Server-sent events. Comments count as signs of life.
    pub fn new(response: Response, idle_timeout: Duration, event_bytes_max: usize) -> Self {
        Self::framed(response, Framing::ServerSent, idle_timeout, event_bytes_max)
    }

    pub fn framed(
        response: Response,
        framing: Framing,
        idle_timeout: Duration,
        event_bytes_max: usize,
    ) -> Self {
        let bytes_since_event = Arc::new(AtomicUsize::new(0));
        let chunks = futures::stream::try_unfold(
            (response, bytes_since_event.clone(), 0),
            move |(mut response, counter, total)| async move {
                if counter.load(Relaxed) > event_bytes_max {
                    return Err(EventError::TooLarge(event_bytes_max));
                }
                if total > UNWEIGHED_BYTES && !Need::RunningWork.has_room(counter.load(Relaxed)) {
                    return Err(EventError::NoRoom);
                }
                let chunk = tokio::time::timeout(idle_timeout, response.chunk())
                    .await
                    .map_err(|_| EventError::Silent(idle_timeout))?
                    .map_err(|error| EventError::Broken(root_cause(&error)))?;
                let length = chunk.as_ref().map_or(0, Bytes::len);
                counter.fetch_add(length, Relaxed);
                Ok(chunk.map(|chunk| (chunk, (response, counter, total + length))))
            },
        );
        let stream = match framing {
            Framing::ServerSent => SseByteStream::new(chunks)
                .map_ok(|event| event.data.unwrap_or_default())
                .map_err(from_sse)
                .boxed(),
            Framing::Lines => split(chunks, line_reader()).boxed(),
            Framing::Aws => split(chunks, frame_reader()).boxed(),
        };
        Self { stream, bytes_since_event }
    }

    /// Awaits the end of a body whose last event has been read, so that its connection is used again.
    pub async fn finish(&mut self) {
        let _ = tokio::time::timeout(BODY_END_WAIT, self.next()).await;
    }

    /// `None` is the body's orderly end. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<String>> {
        while let Some(data) = self.stream.try_next().await? {
            self.bytes_since_event.store(0, Relaxed);
            if !memory::may_parse(data.as_bytes()) {
                return Err(EventError::NoRoom);
            }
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
