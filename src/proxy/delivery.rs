//! Hands a reply to the caller, who may be slow or gone. Neither keeps the provider's stream from being read to its end.

use std::{io, pin::Pin, sync::Arc, time::Duration};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::{Bytes, BytesMut};
use futures::stream;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, Sleep, sleep, timeout},
};

use super::{Refusal, fairness::Slot};
use crate::model::relay::Head;

/// How long a caller may keep the provider waiting, in all, before it is dropped.
const PATIENCE: Duration = Duration::from_secs(30);
const BATCHES_QUEUED_MAX: usize = 4;
/// Events closer together than this share a write, up to this size.
const WRITE_INTERVAL: Duration = Duration::from_millis(2);
const BATCH_BYTES: usize = 16 << 10;

pub(super) type ReplySender = oneshot::Sender<Result<Response, Refusal>>;

/// A reply counts as one of its namespace's calls for as long as it is in memory.
pub(super) fn document(Head { status, headers }: Head, body: Bytes, mut slot: Slot) -> Response {
    // It is paid for, so only the calls after it can be refused.
    let _ = slot.hold_bytes(body.len());
    struct Counted(
        Bytes,
        #[expect(dead_code, reason = "it counts until it is dropped")] Slot,
    );
    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    (
        status,
        headers,
        Body::from(Bytes::from_owner(Counted(body, slot))),
    )
        .into_response()
}

/// A streamed reply. Unless it is finished, the caller sees it break.
pub(super) struct Delivery {
    batches: Option<mpsc::Sender<Bytes>>,
    /// Set when it is whole.
    ending: Arc<std::sync::OnceLock<(Bytes, Slot)>>,
    waited: Duration,
    unsent: BytesMut,
    /// How much of that may go. The rest is the stream's end, which waits until the call is booked.
    released: usize,
    next_write: Pin<Box<Sleep>>,
}

impl Delivery {
    pub fn start(Head { status, mut headers }: Head) -> (Self, Response) {
        let (sender, mut batches) = mpsc::channel(BATCHES_QUEUED_MAX);
        let delivery = Self {
            batches: Some(sender),
            ending: Arc::default(),
            waited: Duration::ZERO,
            unsent: BytesMut::new(),
            released: 0,
            next_write: Box::pin(sleep(Duration::ZERO)),
        };
        let ending = delivery.ending.clone();
        let mut has_ended = false;
        let body = stream::poll_fn(move |context| {
            batches
                .poll_recv(context)
                .map(|batch| match (batch, ending.get()) {
                    (Some(batch), _) => Some(Ok(batch)),
                    _ if std::mem::replace(&mut has_ended, true) => None,
                    (None, Some((last, _))) => Some(Ok(last.clone())),
                    (None, None) => Some(Err(io::Error::other("the provider's stream broke off"))),
                })
        });
        // Tells nginx not to hold events back.
        headers.insert("x-accel-buffering", axum::http::HeaderValue::from_static("no"));
        (
            delivery,
            (status, headers, Body::from_stream(body)).into_response(),
        )
    }

    /// Where events are put, and what resolves when it is time to `flush`.
    pub fn buffer(&mut self) -> (&mut BytesMut, impl Future<Output = ()>) {
        let (has_released, next_write) = (self.released > 0, self.next_write.as_mut());
        let due = async move {
            if has_released {
                next_write.await
            } else {
                std::future::pending().await
            }
        };
        (&mut self.unsent, due)
    }

    /// Lets go what has been put in the buffer, unless it is the stream's end.
    pub async fn release(&mut self, is_end: bool) {
        let is_full = self.unsent.len() >= BATCH_BYTES;
        if is_full || !is_end {
            self.released = self.unsent.len();
        }
        if is_full || self.next_write.deadline() <= Instant::now() {
            self.flush().await;
        }
    }

    pub async fn break_off(mut self) {
        self.released = self.unsent.len();
        self.flush().await;
    }

    pub async fn flush(&mut self) {
        let batch = self.unsent.split_to(std::mem::take(&mut self.released)).freeze();
        self.next_write.as_mut().reset(Instant::now() + WRITE_INTERVAL);
        let Some(batches) = self.batches.as_ref().filter(|_| !batch.is_empty()) else {
            return;
        };
        let is_taken = match batches.try_send(batch) {
            Err(mpsc::error::TrySendError::Full(batch)) => {
                let started = Instant::now();
                let sent = timeout(PATIENCE.saturating_sub(self.waited), batches.send(batch)).await;
                self.waited += started.elapsed();
                matches!(sent, Ok(Ok(())))
            }
            sent => sent.is_ok(),
        };
        if !is_taken {
            self.batches = None;
        }
    }

    /// A caller that was dropped has missed something, and so gets no ending.
    pub fn finish(self, slot: Slot) {
        if self.batches.is_some() {
            let _ = self.ending.set((self.unsent.freeze(), slot));
        }
    }
}
