//! The model calls that an image makes for one turn. Any number may run at once.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::record::Record;
use crate::{
    accounting::{Call, Headroom, Reservation, ReservationRequest, Shortfall},
    metering::{Journal, Limits, Meter, Unattributed},
    model::Origin,
    proxy::{Conclusion, Payer, Refusal, RefusalKind},
    runtime::stream::{Halt, TaskStream},
    store::{Settlement, Step, Store, StoreError},
};

/// A settled call waits this long to share the commit of the next one, or of the task's ending.
const BOOKING_DELAY: Duration = Duration::from_millis(20);

/// Longer than the SDKs wait between their first tries.
const QUIET: Duration = Duration::from_secs(5);

/// The turn, as its calls know it.
pub trait Witness: Send + Sync {
    fn stream(&self) -> &TaskStream;
    fn origin(&self) -> Origin<'_>;
    fn limits(&self) -> Result<Limits, Shortfall>;
    fn note(&self, conclusion: &Conclusion);
}

pub struct TaskCalls {
    store: Arc<Store>,
    meter: Arc<Meter>,
    turn: Box<dyn Witness>,
    record: Mutex<Record>,
    running: TaskTracker,
    /// Fires when the image goes on asking for what a budget refuses.
    hopeless: CancellationToken,
    /// Fires when no more calls may begin.
    stopped: CancellationToken,
    /// Fires when the turn's ending takes over their booking.
    sealed: CancellationToken,
    /// Fires for each call that comes after that.
    refused: Notify,
}

pub(super) fn stopped() -> Refusal {
    RefusalKind::Forbidden.because("the task that this call is for has been stopped")
}

impl TaskCalls {
    /// `unattributed` is from the task's earlier turns.
    pub fn new(
        store: Arc<Store>,
        meter: Arc<Meter>,
        turn: impl Witness + 'static,
        unattributed: Unattributed,
    ) -> Arc<Self> {
        let running = TaskTracker::new();
        running.close();
        Arc::new(Self {
            store,
            meter,
            turn: Box::new(turn),
            record: Mutex::new(Record::after(unattributed)),
            running,
            hopeless: CancellationToken::new(),
            stopped: CancellationToken::new(),
            sealed: CancellationToken::new(),
            refused: Notify::new(),
        })
    }

    pub fn task_id(&self) -> &str {
        self.turn.stream().task_id()
    }

    pub fn record(&self) -> Record {
        self.lock_record().clone()
    }

    pub async fn hopeless(&self) {
        self.hopeless.cancelled().await;
    }

    /// Resolves when none is running.
    pub async fn idle(&self) {
        self.running.wait().await;
    }

    /// Resolves when none has come for a while, after `stop`.
    pub(super) async fn quiet(&self) {
        self.idle().await;
        while timeout(QUIET, self.refused.notified()).await.is_ok() {}
    }

    /// Those that have been sent go on, as only their ends tell what they cost.
    pub fn stop(&self) {
        self.stopped.cancel();
    }

    /// Leaves all further booking to the turn. Gives the numbers of the calls that are still running.
    pub async fn seal(&self) -> Vec<u32> {
        self.stop();
        self.sealed.cancel();
        self.meter.running_calls().await
    }

    /// What the task's limits leave for a call that may be its own. One that is over has no say.
    pub(super) fn headrooms(&self) -> Result<Vec<Headroom<'static>>, Shortfall> {
        match self.limits() {
            Ok(limits) if !self.stopped.is_cancelled() => Ok(self.meter.task_headrooms(&limits)?.into()),
            _ => Ok(Vec::new()),
        }
    }

    pub(super) fn hold_unattributed(&self, call: &Call) {
        self.lock_record().unattributed.hold(call);
    }

    pub(super) fn conclude_unattributed(&self, conclusion: &Conclusion) {
        self.lock_record().add_unattributed(conclusion);
    }

    fn limits(&self) -> Result<Limits, Shortfall> {
        Ok(Limits {
            unattributed: self.lock_record().unattributed,
            ..self.turn.limits()?
        })
    }

    fn lock_record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The payer of one of them.
pub(super) struct TaskPayer {
    calls: Arc<TaskCalls>,
    reservers: Arc<Semaphore>,
    running: Option<TaskTrackerToken>,
    flaws_before: u64,
}

impl TaskPayer {
    pub fn new(calls: Arc<TaskCalls>, reservers: Arc<Semaphore>) -> Result<Self, Refusal> {
        if calls.stopped.is_cancelled() {
            calls.refused.notify_one();
            return Err(stopped());
        }
        let flaws_before = calls.lock_record().flaws();
        Ok(Self {
            flaws_before,
            running: Some(calls.running.token()),
            calls,
            reservers,
        })
    }
}

impl Payer for TaskPayer {
    /// The task's ending is stored with its calls, and only then shown.
    const BOOKS_FIRST: bool = false;

    fn meter(&self) -> Arc<Meter> {
        self.calls.meter.clone()
    }

    fn origin(&self) -> Origin<'_> {
        self.calls.turn.origin()
    }

    fn conclude(&mut self, conclusion: Conclusion) {
        self.calls.turn.note(&conclusion);
        let mut record = self.calls.lock_record();
        record.add_own(&conclusion, self.flaws_before);
        if record.is_hopeless() {
            self.calls.hopeless.cancel();
        }
        self.running = None;
    }

    async fn book(&mut self) {
        let is_sealed = timeout(BOOKING_DELAY, self.calls.sealed.cancelled())
            .await
            .is_ok();
        if !is_sealed && !self.calls.meter.is_flushed() {
            // If this fails, the task's next commit has the call.
            let _ = self.meter().flush(self).await;
        }
    }
}

impl Journal for TaskPayer {
    type Error = Refusal;

    fn limits(&self) -> Result<Limits, Shortfall> {
        self.calls.limits()
    }

    async fn commit(
        &mut self,
        settlement: Settlement,
        reservation_request: Option<ReservationRequest>,
    ) -> Result<Option<Result<Reservation, Shortfall>>, Refusal> {
        if self.calls.sealed.is_cancelled() {
            return Err(stopped());
        }
        let stream = self.calls.turn.stream();
        stream.set_spent(settlement.spent.clone());
        let step = Step {
            task_id: stream.task_id().into(),
            caller: stream.caller().into(),
            settlement,
            reservation_request,
            ..Step::default()
        };
        let answer = self.calls.store.advance(Arc::new(step)).await;
        if matches!(answer, Err(StoreError::NotOwner)) {
            stream.halt(Halt::Shutdown);
        }
        Ok(answer?)
    }

    async fn exclusion(&mut self) -> Option<OwnedSemaphorePermit> {
        self.reservers.clone().acquire_owned().await.ok()
    }

    async fn interruption(&mut self) -> Refusal {
        self.calls.stopped.cancelled().await;
        stopped()
    }
}
