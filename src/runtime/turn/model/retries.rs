//! Whether, and when, a call that failed is made again.

use std::time::Duration;

use crate::{
    accounting::{Cap, Charge},
    http::retry::backoff,
    model::{Change, Failure, FailureKind, Retry},
};

/// A provider that asks for a longer wait than this is given up instead.
const WAIT_MAX: Duration = Duration::from_secs(60);

/// How often one question has been put to one model.
#[derive(Default)]
pub(super) struct Retries {
    allowed: u64,
    used: u32,

    /// With a fallback left, what failed calls may be charged in all.
    allowance: Option<Cap>,
    wasted: Charge,
}

impl Retries {
    pub fn new(allowed: u64) -> Self {
        Self {
            allowed,
            ..Self::default()
        }
    }

    pub fn leave_room_for_fallback(&mut self, allowance: Cap) {
        self.allowance = Some(allowance);
    }

    /// How long the model may keep the task waiting, which must leave its fallback time.
    pub fn patience(&self, time_left: Duration) -> Duration {
        if self.allowance.is_some() {
            time_left / 2
        } else {
            Duration::MAX
        }
    }

    /// How long to wait before the next attempt, if there is to be one. `charge` is the failed call's.
    pub fn wait(
        &mut self,
        failure: &Failure,
        change: Option<Change>,
        charge: Charge,
        time_left: Duration,
    ) -> Option<Duration> {
        self.wasted = self.wasted.plus(charge);
        if self
            .allowance
            .is_some_and(|cap| failure.kind == FailureKind::Silent || !cap.covers(self.wasted))
        {
            return None;
        }
        if change.is_some() {
            return Some(Duration::ZERO);
        }
        let wait = match failure.retry {
            Retry::Never => return None,
            Retry::After(wait) => wait,
            Retry::WithBackoff => backoff(self.used, Duration::from_millis(500), Duration::from_secs(8)),
        };
        // The namespace's turn will come, and waiting for it costs nothing.
        if failure.kind == FailureKind::Throttled && self.allowance.is_none() {
            return Some(wait + backoff(0, wait, WAIT_MAX)).filter(|wait| *wait < time_left);
        }
        self.used += 1;
        (u64::from(self.used) <= self.allowed && wait <= WAIT_MAX.min(self.patience(time_left)))
            .then_some(wait)
    }
}
