//! Logs refused callers and an administrator's reads. Anyone can cause the first, so each kind has a rate of its own.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use crate::a2a::Error;

const LINES_MAX: u32 = 100;
const PERIOD: Duration = Duration::from_secs(10);

static REFUSALS: Mutex<Rate> = Mutex::new(Rate::new());
static READS: Mutex<Rate> = Mutex::new(Rate::new());

/// The error names the caller, if its token was valid.
pub fn refusal(error: &Error) {
    if let Some(unlogged) = admit(&REFUSALS) {
        tracing::warn!(
            reason = error.kind.codes().reason,
            detail = error.message,
            unlogged,
            "a caller was refused"
        );
    }
}

/// `task` is empty for a read of many.
pub fn administrators_read(caller: &str, method: &str, task: &str) {
    if let Some(unlogged) = admit(&READS) {
        let task = (!task.is_empty()).then(|| format!("{task:.64}"));
        tracing::info!(caller, method, task, unlogged, "read by the administrator");
    }
}

fn admit(rate: &Mutex<Rate>) -> Option<u64> {
    rate.lock()
        .unwrap_or_else(PoisonError::into_inner)
        .admit(Instant::now())
}

struct Rate {
    period_start: Option<Instant>,
    lines: u32,
    unlogged: u64,
}

impl Rate {
    const fn new() -> Self {
        Self {
            period_start: None,
            lines: 0,
            unlogged: 0,
        }
    }

    /// If there may be another line, gives how many were left out before it.
    fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.period_start.is_none_or(|start| now - start >= PERIOD) {
            self.period_start = Some(now);
            self.lines = 0;
        }
        if self.lines == LINES_MAX {
            self.unlogged += 1;
            return None;
        }
        self.lines += 1;
        Some(std::mem::take(&mut self.unlogged))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gives_a_bounded_number_of_lines_and_the_next_line_counts_the_rest() {
        let mut rate = Rate::new();
        let start = Instant::now();
        assert_eq!((0..1000).filter_map(|_| rate.admit(start)).count(), 100);
        assert_eq!(
            [rate.admit(start + PERIOD), rate.admit(start + PERIOD)],
            [Some(900), Some(0)]
        );
    }
}
