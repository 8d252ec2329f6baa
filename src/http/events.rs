use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{StreamExt, stream::BoxStream};
use reqwest::Response;
use sse_stream::{Sse, SseByteStream};

use super::root_cause;

const BODY_END_WAIT: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, thiserror::Error)]
pub enum EventError {
    #[error("the connection broke: {0}")]
    Broken(String),
    #[error("nothing arrived for {0:?}")]
    Silent(Duration),
    #[error("an event is larger than {0} bytes")]
    TooLarge(usize),
}

/// The data of a response's server-sent events, bounded in size and in silence.
pub struct Events {
    stream: BoxStream<'static, Result<Sse, sse_stream::Error>>,
    bytes_since_event: Arc<AtomicUsize>,
}

impl Events {
    /// Comments count as signs of life.
    pub fn new(response: Response, idle_timeout: Duration, event_bytes_max: usize) -> Self {
        let bytes_since_event = Arc::new(AtomicUsize::new(0));
        let state = (response, bytes_since_event.clone());
        let chunks = futures::stream::try_unfold(state, move |(mut response, counter)| async move {
            if counter.load(Relaxed) > event_bytes_max {
                return Err(EventError::TooLarge(event_bytes_max));
            }
            let chunk = tokio::time::timeout(idle_timeout, response.chunk())
                .await
                .map_err(|_| EventError::Silent(idle_timeout))?
                .map_err(|error| EventError::Broken(root_cause(&error)))?;
            counter.fetch_add(chunk.as_ref().map_or(0, |chunk| chunk.len()), Relaxed);
            Ok(chunk.map(|chunk| (chunk, (response, counter))))
        });
        Self { stream: SseByteStream::new(chunks).boxed(), bytes_since_event }
    }

    /// Awaits the end of a body whose last event has been read, so that its connection is used again.
    pub async fn finish(&mut self) {
        let _ = tokio::time::timeout(BODY_END_WAIT, self.next()).await;
    }

    /// `None` is the body's orderly end. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<String>, EventError> {
        while let Some(event) = self.stream.next().await {
            let event = event.map_err(|error| match &error {
                sse_stream::Error::Body(cause) if let Some(ours) = cause.downcast_ref::<EventError>() => {
                    ours.clone()
                }
                _ => EventError::Broken(error.to_string()),
            })?;
            self.bytes_since_event.store(0, Relaxed);
            if let Some(data) = event.data.filter(|data| !data.is_empty()) {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }
}
