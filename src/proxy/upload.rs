//! Reads a request's body, within the limits of size and memory.

use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use futures::TryStreamExt;
use tokio::time::timeout;

use super::{Refusal, RefusalKind, fairness::Slot};
use crate::memory::{MEMORY, Need, SMALL_BYTES, json_weight};

/// Anthropic's own limit.
const BYTES_MAX: usize = 32 << 20;
/// As it came, parsed, and as it is sent.
const COPIES: usize = 3;
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn read(body: Body, slot: &mut Slot) -> Result<Vec<u8>, Refusal> {
    let broken = || RefusalKind::Unmeterable.because("the request's body did not arrive in time");
    let mut chunks = body.into_data_stream();
    let read = async {
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.try_next().await.map_err(|_| broken())? {
            let length = bytes.len() + chunk.len();
            if length > BYTES_MAX {
                let why = format!("a request may have at most {} MiB", BYTES_MAX >> 20);
                return Err(RefusalKind::TooLarge.because(why));
            }
            slot.hold_bytes(length)?;
            check_room(length, length)?;
            bytes.extend_from_slice(&chunk);
        }
        if bytes.len() >= SMALL_BYTES {
            let structure = json_weight(&bytes) - bytes.len();
            check_room(bytes.len(), (COPIES - 1) * bytes.len() + structure)?;
        }
        Ok(bytes)
    };
    match timeout(READ_TIMEOUT, read).await.map_err(|_| broken())? {
        Ok(bytes) => Ok(bytes),
        Err(refusal) => {
            slot.hold_bytes(0)?;
            skip(chunks).await;
            Err(refusal)
        }
    }
}

/// A client that is still sending would not hear the refusal, so its body is read and dropped.
pub(super) async fn discard(body: Body, refusal: Refusal) -> Refusal {
    skip(body.into_data_stream()).await;
    refusal
}

async fn skip(mut chunks: BodyDataStream) {
    let _ = timeout(DISCARD_TIMEOUT, async {
        while let Ok(Some(_)) = chunks.try_next().await {}
    })
    .await;
}

/// For a request that holds `held` bytes, and needs `more`.
fn check_room(held: usize, more: usize) -> Result<(), Refusal> {
    if MEMORY.has_room(Need::NewWork, more) {
        Ok(())
    } else if MEMORY.could_fit(Need::NewWork, 2 * held + more + more / 8) {
        Err(RefusalKind::Unavailable
            .because("the proxy has too little memory left for this request; try again"))
    } else {
        Err(RefusalKind::TooLarge
            .because("the request is too large, or has too many values, for the proxy's memory limit"))
    }
}
