//! Ends a turn: winds up what is open, and stores the ending before anyone sees it.

use std::{sync::Arc, time::Duration};

use super::{
    turn::{Exit, Turn},
    verdict::Verdict,
    work::Stage,
};
use crate::{
    a2a::extensions::{self, Reason},
    accounting::{RecentTask, Usage},
    conversation,
    http::retry::backoff,
    store::{Ending, Sequel, StoreError, StoredTask},
    tools::BILL_WAIT,
};

/// After a crash, the children's pods may be starting again too.
const BILL_WAIT_AFTER_CRASH: Duration = Duration::from_secs(20);

impl Turn {
    pub async fn close(mut self, exit: Exit) {
        let claimed = match exit {
            Exit::Verdict(verdict) if self.claim.is_some() => {
                self.commit(None).await.map_or_else(|exit| exit, |_| verdict.into())
            }
            exit => exit,
        };
        let verdict = match claimed {
            Exit::Verdict(verdict) => verdict,
            Exit::Refused(error) => {
                let _ = self.accepted.take().map(|accepted| accepted.send(Err(error)));
                return;
            }
        };
        if matches!(verdict, Verdict::Over { .. }) && !self.work.round.is_empty() {
            let has_crashed = self.work.round.iter().any(|step| step.stage == Stage::Running);
            self.dismiss_children(if has_crashed { BILL_WAIT_AFTER_CRASH } else { BILL_WAIT }).await;
            self.close_round();
        }
        let ending = Arc::new(self.ending(&verdict));
        if self.store(&ending).await {
            self.runtime.counters.count_turn(self.started.elapsed(), verdict.reason());
            self.trace_ending(&verdict, ending.stored.task.status.state);
            self.live.end(Arc::unwrap_or_clone(ending).stored.task);
            self.runtime.announce_change();
        } else if let Ok(Some(stored)) = self.runtime.store.task(self.task_id()).await
            && stored.task.status.state.is_terminal()
        {
            // Another replica took this one for dead, and its ending stands.
            self.live.end(stored.task);
        }
    }

    fn ending(&mut self, verdict: &Verdict) -> Ending {
        // A call that a crash left open is charged its reservation.
        self.calls.iter_mut().for_each(|call| call.charged = Some(call.charge()));
        let mut usage = Usage::default();
        self.calls.iter().filter(|call| !call.is_free()).for_each(|call| usage.record(&call.spent));
        let mut task = self.live.snapshot();
        task.status = verdict.status(&task);
        task.metadata = extensions::ending_metadata(&usage, &self.incurred(), verdict.reason());

        let calls = self.calls[self.work.booked_calls..].to_vec();
        let (total_tokens, unreported_calls) =
            (usage.spend.tokens.total_tokens, Some(usage.spend.unreported_calls).filter(|calls| *calls > 0));
        let caller = self.live.started.caller.clone();
        let reason = verdict.reason().map(tracing::field::debug);
        tracing::info!(
            task = task.id,
            caller,
            state = task.status.state.word(),
            total_tokens,
            unreported_calls,
            reason,
            "turn ended"
        );
        let sequel = match verdict {
            Verdict::Paused { .. } => {
                self.work.running_ms += self.started.elapsed().as_millis() as u64;
                (self.work.booked_calls, self.work.shown_messages) =
                    (self.calls.len(), self.own_messages().len());
                Sequel::Paused(self.checkpoint())
            }
            Verdict::Over { outcome, .. } => {
                // What a model refused would make it refuse the rest of the conversation too.
                let is_refused = verdict.reason() == Some(Reason::ModelRefused);
                let transcript = if is_refused {
                    Vec::new()
                } else {
                    conversation::close(self.messages.split_off(self.own_from))
                };
                let summary = RecentTask {
                    id: task.id.clone(),
                    state: *outcome,
                    total_tokens,
                    unreported_calls,
                    ended_at: task.status.timestamp,
                };
                Sequel::Over { transcript, summary }
            }
        };
        Ending { stored: StoredTask { caller, task }, calls, sequel }
    }

    /// A failing store is waited for. Returns whether the ending is stored.
    async fn store(&self, ending: &Arc<Ending>) -> bool {
        let mut failures = 0;
        loop {
            let Err(error) = self.runtime.store.end(ending.clone()).await else { return true };
            if failures == 0 {
                tracing::error!(task = self.task_id(), %error, "cannot store the ending");
            }
            if !matches!(error, StoreError::Failed(_)) {
                return false;
            }
            tokio::time::sleep(backoff(failures, Duration::from_millis(100), Duration::from_secs(1))).await;
            failures += 1;
        }
    }
}
