//! Reserves a call, and waits in line if the agent's share of a Budget is too small for it.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{
    Runtime,
    live::Halt,
    turn::{Exit, Turn},
    verdict::Verdict,
};
use crate::{
    accounting::{Charge, Reservation, Shortfall},
    bundle::Demand,
};

/// Long enough for another controller to take over.
const GRANT_WAIT: Duration = Duration::from_secs(20);
/// Another replica's grant or settled call is not announced here.
const SHARED_RETRY_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Line {
    /// Held by the call that is first, which alone tries again.
    front: tokio::sync::Mutex<()>,
    waiting: Mutex<BTreeMap<u64, Charge>>,
}

impl Line {
    pub fn demand(&self) -> Option<Demand> {
        let waiting = self.waiting();
        let next = *waiting.values().next()?;
        Some(Demand { next, all: waiting.values().fold(Charge::default(), |sum, charge| sum.plus(*charge)) })
    }

    pub fn is_empty(&self) -> bool {
        self.waiting().is_empty()
    }

    fn waiting(&self) -> MutexGuard<'_, BTreeMap<u64, Charge>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Place<'a>(&'a Runtime, u64);

impl<'a> Place<'a> {
    fn take(runtime: &'a Runtime, awaited: Charge) -> Self {
        let mut waiting = runtime.line.waiting();
        let number = waiting.last_key_value().map_or(0, |(last, _)| last + 1);
        waiting.insert(number, awaited);
        drop(waiting);
        runtime.announce_change();
        Self(runtime, number)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.line.waiting().remove(&self.1);
        self.0.announce_change();
    }
}

impl Turn {
    pub async fn reserve(&mut self, input_tokens: u64, max_tokens: u64) -> Result<Reservation, Exit> {
        let (runtime, give_up) = (self.runtime.clone(), Instant::now() + GRANT_WAIT);
        let mut in_line = None;
        loop {
            let mut changes = runtime.changes();
            let mut plan = self.plan(input_tokens, max_tokens).map_err(|why| self.out_of_budget(why))?;
            plan.is_patient = Instant::now() < give_up;
            let awaited = match self.commit(Some(plan)).await?.ok_or(Verdict::halted(Halt::Shutdown))? {
                Ok(reservation) => return Ok(reservation),
                Err(Shortfall { awaited: Some(awaited), .. }) => awaited,
                Err(shortfall) => return Err(self.out_of_budget(shortfall).into()),
            };
            let wait = async {
                if in_line.is_some() {
                    tokio::select! {
                        _ = changes.changed() => {}
                        () = sleep(SHARED_RETRY_INTERVAL), if runtime.store.is_shared() => {}
                        () = sleep_until(give_up) => {}
                    }
                } else {
                    let place = Place::take(&runtime, awaited);
                    in_line = Some((place, timeout_at(give_up, runtime.line.front.lock()).await));
                }
            };
            tokio::select! {
                verdict = self.interruption() => return Err(verdict.into()),
                () = wait => {}
            }
        }
    }
}
