//! All that a task must remember, and the commits that store it. The meter writes through it, so a checkpoint and a
//! reservation share a commit. Nothing is sent to a model, a tool or a child before it is on record.

mod history;

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::FutureExt;
use jiff::Timestamp;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

pub(super) use self::history::History;
use super::{
    context::TurnContext,
    outcome::{Abort, TurnOutcome},
    state::TurnState,
};
use crate::{
    a2a::extensions::Reason,
    accounting::{Reservation, ReservationRequest, Shortfall},
    conversation::{Message, ToolResult},
    memory::{MEMORY, MemoryGuard},
    metering::{self, Limits, Meter},
    runtime::stream::Halt,
    store::{self, Acquisition, Checkpoint, LEASE, LargeResults, PushTarget, Settlement, Step, StoreError},
};

/// About what a task that has been admitted is yet to allocate, as for its connection to the model.
pub(super) const TASK_BYTES: usize = 32 << 10;
const STORE_WAIT: Duration = Duration::from_secs(60);
const STORE_RETRY_INTERVAL: Duration = Duration::from_millis(250);

type Answer = Option<Result<Reservation, Shortfall>>;

/// Tells the caller that the turn is on record, or why it is not.
pub type Acceptance = oneshot::Receiver<Result<(), StoreError>>;

/// What the turn finds in the store.
#[derive(Default)]
pub(super) struct Found {
    /// How many of the task's own messages checkpoints hold.
    pub saved_messages: usize,
    /// The calls whose large results are stored.
    pub saved_results: HashSet<String>,
    pub has_checkpoint: bool,
    /// For a resumed turn, the opening of the store that must be cleared before it runs a tool.
    pub uncleared_opening: Option<Timestamp>,
    /// Why its checkpoint cannot be used, if it cannot.
    pub damage: Option<String>,
}

pub(super) struct Journal {
    context: Arc<TurnContext>,
    history: History,
    state: TurnState,
    found: Found,
    /// These two go with the turn's first commit. An orphan has neither.
    acquisition: Option<Acquisition>,
    push: Option<PushTarget>,
    accepted: Option<oneshot::Sender<Result<(), StoreError>>>,
    /// The memory that the next step needs.
    memory: MemoryGuard,
}

impl Journal {
    pub fn new(
        context: Arc<TurnContext>,
        history: History,
        state: TurnState,
        found: Found,
        acquisition: Option<Acquisition>,
    ) -> Self {
        Self {
            context,
            history,
            state,
            found,
            acquisition,
            push: None,
            accepted: None,
            memory: MEMORY.task(TASK_BYTES),
        }
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn history_mut(&mut self) -> &mut History {
        &mut self.history
    }

    pub fn state(&self) -> &TurnState {
        &self.state
    }

    pub fn state_mut(&mut self) -> &mut TurnState {
        &mut self.state
    }

    pub fn memory(&mut self) -> &mut MemoryGuard {
        &mut self.memory
    }

    pub fn damage(&self) -> Option<&str> {
        self.found.damage.as_deref()
    }

    pub fn is_on_record(&self) -> bool {
        self.acquisition.is_none()
    }

    /// The first commit will also store `push`.
    pub fn await_acceptance(&mut self, push: Option<PushTarget>) -> Acceptance {
        let (sender, receiver) = oneshot::channel();
        self.push = push;
        self.accepted = Some(sender);
        receiver
    }

    /// The caller may have left, which changes nothing.
    pub fn tell_caller(&mut self, outcome: Result<(), StoreError>) {
        if let Some(accepted) = self.accepted.take() {
            let _ = accepted.send(outcome);
        }
    }

    pub fn has_checkpoint(&self) -> bool {
        self.found.has_checkpoint
    }

    /// Those of its history, and of the round that is under way.
    pub fn results(&self) -> impl Iterator<Item = ToolResult> {
        let closed = self.history.own().iter().filter_map(|message| match message {
            Message::Tool(result) => Some(result.clone()),
            _ => None,
        });
        closed.chain(self.state.round.results())
    }

    pub fn unsaved_results(&self) -> LargeResults {
        LargeResults::among(
            self.results()
                .filter(|result| !self.found.saved_results.contains(&result.call_id)),
        )
    }

    pub fn checkpoint(&self) -> Checkpoint {
        let mut state = self.state.clone();
        state.round.texts_mut().for_each(|(_, text)| store::abridge(text));
        // A question that has no reply yet is in the stored Task.
        let mut messages = match self.history.own() {
            [_] => Vec::new(),
            own => own[self.found.saved_messages..].to_vec(),
        };
        store::abridge_messages(&mut messages);
        Checkpoint {
            work: serde_json::to_string(&state).expect("the state has only string keys"),
            messages,
            results: self.unsaved_results(),
        }
    }

    pub fn awaits_clearance(&self) -> bool {
        self.found.uncleared_opening.is_some()
    }

    /// Waits until a resumed turn is known to come from no backup.
    pub async fn await_clearance(&mut self, meter: &Meter) -> Result<(), Abort> {
        let Some(opened_at) = self.found.uncleared_opening.take() else {
            return Ok(());
        };
        meter.flush(self).await?;
        let _parked = self.memory.park();
        let services = self.context.services();
        let restored_at = tokio::select! {
            biased;
            outcome = self.context.interruption_of_wait() => return Err(outcome.into()),
            time = services.clearances.last_restore(opened_at, services.ledger.changes()) => time,
        };
        if restored_at > Some(self.context.stream().started().task.status.timestamp) {
            let why = "the store was restored from a backup, so the task's next tools may have run already";
            return Err(TurnOutcome::failed(Reason::Interrupted, why).into());
        }
        Ok(())
    }

    /// The agent's present limits, with the caller's.
    pub fn current_limits(&self) -> Limits {
        Limits {
            allowance: self.state.allowance,
            delegated: self.state.children(),
            unattributed: self.state.unattributed,
            ..self.context.own_limits()
        }
    }

    /// Waits until the next step can have this much memory.
    pub async fn make_room(&mut self, meter: &Meter, bytes: usize) -> Result<(), Abort> {
        if matches!(self.memory.hold(bytes).now_or_never(), Some(Ok(()))) {
            return Ok(());
        }
        // Neither the caller nor the last call's hold may wait with it.
        meter.flush(self).await?;
        tokio::select! {
            outcome = self.context.interruption_of_wait() => Err(outcome.into()), held = self.memory.hold(bytes) => held.map_err(|_| TurnOutcome::out_of_memory().into()),
        }
    }

    /// A task that has been accepted outlasts a restart of the database.
    async fn commit_with_retry(&self, step: Arc<Step>) -> Result<store::Result<Answer>, TurnOutcome> {
        let give_up = Instant::now() + STORE_WAIT;
        loop {
            match self.context.services().store.advance(step.clone()).await {
                Err(StoreError::Failed(_)) if Instant::now() < give_up => {}
                outcome => return Ok(outcome),
            }
            tokio::select! {
                outcome = self.context.interruption() => return Err(outcome),
                () = sleep(STORE_RETRY_INTERVAL) => {}
            }
        }
    }

    /// A commit that was confirmed late may be older than the task's adoption by another replica.
    async fn is_still_ours(&self, mut asked: Instant) -> bool {
        while self.context.services().store.is_shared() && asked.elapsed() > LEASE / 2 {
            asked = Instant::now();
            let nothing = Step {
                task_id: self.context.task_id().into(),
                ..Step::default()
            };
            if !matches!(self.commit_with_retry(Arc::new(nothing)).await, Ok(Ok(_))) {
                return false;
            }
        }
        true
    }
}

impl metering::Journal for Journal {
    type Error = Abort;

    fn limits(&self) -> Result<Limits, Shortfall> {
        self.context.check_time()?;
        Ok(self.current_limits())
    }

    async fn commit(
        &mut self,
        settlement: Settlement,
        reservation_request: Option<ReservationRequest>,
    ) -> Result<Answer, Abort> {
        let is_first = !self.is_on_record();
        // A task that has only its question, and no terms, is all in the stored Task.
        let needs_checkpoint =
            (self.history.own().len() > 1 || self.state.has_terms()) && self.found.damage.is_none();
        self.context.stream().set_spent(settlement.spent.clone());
        if let Some(last) = settlement.calls[..settlement.bookable].last() {
            self.state.booked_calls = last.number as usize + 1;
        }
        let step = Arc::new(Step {
            task_id: self.context.task_id().into(),
            caller: self.context.stream().caller().into(),
            acquisition: self.acquisition.take(),
            push: self.push.take(),
            checkpoint: needs_checkpoint.then(|| self.checkpoint()),
            settlement,
            reservation_request,
        });
        let asked = Instant::now();
        let answer = if is_first {
            self.context
                .services()
                .store
                .advance(step.clone())
                .await
                .map_err(Abort::Refused)?
        } else {
            self.commit_with_retry(step.clone()).await?.map_err(|error| {
                tracing::error!(task = self.context.task_id(), %error, "cannot record a step");
                // Its children are the new owner's, and must not be canceled.
                if matches!(error, StoreError::NotOwner) {
                    Halt::HandOver
                } else {
                    Halt::Shutdown
                }
            })?
        };
        if let Some(checkpoint) = &step.checkpoint {
            self.found.has_checkpoint = true;
            self.found.saved_messages += checkpoint.messages.len();
            self.found
                .saved_results
                .extend(checkpoint.results.call_ids().cloned());
        }
        if is_first {
            self.context.services().ledger.changes().announce_later();
        }
        self.tell_caller(Ok(()));
        if !self.is_still_ours(asked).await {
            // A halted turn starts no tool, and settles a call that is reserved without sending it.
            self.context.stream().halt(Halt::HandOver);
        }
        Ok(answer)
    }

    async fn interruption(&mut self) -> Abort {
        // The calls that it waits for may be waiting for memory.
        let _parked = self.memory.park();
        self.context.interruption_of_wait().await.into()
    }
}
