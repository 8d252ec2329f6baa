//! Writes that must not be lost.

use std::time::Duration;

use super::{Result, StoreError};
use crate::http::retry::backoff;

/// A failing store is waited for. Returns whether the write is stored.
pub async fn persist<F: Future<Output = Result<()>>>(task: &str, write: impl Fn() -> F) -> bool {
    let mut failures = 0;
    loop {
        let Err(error) = write().await else { return true };
        if failures == 0 {
            tracing::error!(task, %error, "cannot store the ending");
        }
        if !matches!(error, StoreError::Failed(_)) {
            return false;
        }
        tokio::time::sleep(backoff(
            failures,
            Duration::from_millis(100),
            Duration::from_secs(1),
        ))
        .await;
        failures += 1;
    }
}
