//! Hands a reply to the caller, who may be slow or gone. Neither keeps the provider's stream from being read to its end.

use std::{io, sync::Arc, time::Duration};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::stream;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout},
};

use super::{Refusal, fairness::Slot};
use crate::model::relay::Head;

/// How long a caller may keep the provider waiting, in all, before it is dropped.
const PATIENCE: Duration = Duration::from_secs(30);
const BATCHES_QUEUED_MAX: usize = 4;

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
}

impl Delivery {
    pub fn start(Head { status, mut headers }: Head) -> (Self, Response) {
        let (sender, mut batches) = mpsc::channel(BATCHES_QUEUED_MAX);
        let delivery = Self {
            batches: Some(sender),
            ending: Arc::default(),
            waited: Duration::ZERO,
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

    pub async fn send(&mut self, batch: Bytes) {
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
    pub fn finish(self, last: Bytes, slot: Slot) {
        if self.batches.is_some() {
            let _ = self.ending.set((last, slot));
        }
    }
}
