//! An Agent's own image: the agent in it, and the model calls that it makes. `turn/container` gives it the tasks.

mod record;
mod roster;
mod task_calls;
mod traces;
mod unattributed;

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{extract::Request, http::HeaderMap, response::Response};
use jiff::Timestamp;
use tokio::{sync::Semaphore, time::Instant};

pub(super) use self::{
    record::{Flaw, Record},
    task_calls::{TaskCalls, Witness},
    traces::trace_parent,
};
use self::{
    roster::{Roster, Seat},
    task_calls::TaskPayer,
    unattributed::{RESERVERS, UnattributedPayer},
};
use super::config::Config;
use crate::{
    a2a::TaskState,
    api::NamespaceLimits,
    metering::Ledger,
    proxy::{Refusal, RefusalKind, Relay, Terms},
    store::Store,
    tools::image::{ImageAgent, ImageEndpoint},
};

/// How long an unattributed call stays in the reports.
const UNATTRIBUTED_SHOWN: Duration = Duration::from_hours(1);
/// How long a stopped task's calls are refused. A worker that it started may bear its id for good.
const STOPPED_REFUSED: Duration = Duration::from_mins(15);

pub struct Container {
    store: Arc<Store>,
    ledger: Arc<Ledger>,
    agent: ImageAgent,
    roster: Roster,
    reservers: Arc<Semaphore>,
    relay: Relay,
    last_unattributed: Mutex<Option<Instant>>,
    /// Whether any call has borne its task's trace id.
    is_traced: AtomicBool,
}

impl Container {
    pub(super) fn start(endpoint: ImageEndpoint, store: Arc<Store>, ledger: Arc<Ledger>) -> Self {
        let changes = ledger.changes().clone();
        Self {
            agent: ImageAgent::start(endpoint, move || changes.announce()),
            store,
            ledger,
            roster: Roster::default(),
            reservers: Arc::new(Semaphore::new(RESERVERS as usize)),
            relay: Relay::default(),
            last_unattributed: Mutex::default(),
            is_traced: AtomicBool::default(),
        }
    }

    pub fn agent(&self) -> &ImageAgent {
        &self.agent
    }

    pub(super) fn relay(&self) -> &Relay {
        &self.relay
    }

    pub(super) fn roster(&self) -> &Roster {
        &self.roster
    }

    /// Serves one of the image's model calls.
    pub async fn serve(&self, config: &Config, request: Request) -> Result<Response, Refusal> {
        let settings = config.bundle.container.as_ref();
        let model = config.model.clone().ok_or_else(|| {
            RefusalKind::Unavailable
                .because("the agent cannot use its model; its Ready condition names the remedy")
        })?;
        let is_serial = settings.is_some_and(|it| it.concurrent_tasks == Some(1));
        let terms = Terms {
            model,
            allowed_fields: settings.map_or(&[], |it| &it.allowed_fields),
            per_namespace: NamespaceLimits::NONE,
        };
        match self.task_of(request.headers(), is_serial).await {
            Ok(Some(calls)) => {
                self.relay
                    .serve(terms, TaskPayer::new(calls, self.reservers.clone()), request)
                    .await
            }
            Ok(None) => {
                let payer = UnattributedPayer::new(
                    config,
                    &self.store,
                    &self.ledger,
                    self.roster.all(),
                    self.reservers.clone(),
                );
                let served = self.relay.serve(terms, payer, request).await;
                if served
                    .as_ref()
                    .err()
                    .is_none_or(|refusal| refusal.kind != RefusalKind::UnknownEndpoint)
                {
                    self.note_unattributed();
                }
                served
            }
            Err(refusal) => {
                self.relay
                    .serve(terms, Err::<TaskPayer, _>(refusal), request)
                    .await
            }
        }
    }

    /// For a task that was stopped while the image worked on it. If calls bear no trace id, it keeps its seat while
    /// they come, or they would be served as the next task's or as nobody's.
    pub(super) fn dismiss(&self, seat: Seat, calls: Arc<TaskCalls>) {
        if !self.is_traced.load(Ordering::Relaxed) {
            tokio::spawn(async move {
                let _ = tokio::time::timeout(STOPPED_REFUSED, calls.quiet()).await;
                drop(seat);
            });
        }
    }

    pub(super) fn has_unattributed_calls(&self) -> bool {
        self.last_unattributed().is_some()
    }

    /// `is_mended` says that a setting has changed which may have been their cause.
    pub(super) fn forget_unattributed_calls(&self, is_mended: bool) {
        if self
            .last_unattributed()
            .take_if(|time| is_mended || time.elapsed() > UNATTRIBUTED_SHOWN)
            .is_some()
        {
            self.ledger.changes().announce();
        }
    }

    /// The task whose trace id the call bears, or else the only one that is running.
    async fn task_of(&self, headers: &HeaderMap, is_serial: bool) -> Result<Option<Arc<TaskCalls>>, Refusal> {
        let ids = traces::task_ids(headers);
        if let Some(calls) = ids.iter().find_map(|id| self.roster.get(id)) {
            self.is_traced.store(true, Ordering::Relaxed);
            return Ok(Some(calls));
        }
        for id in ids {
            let Some(stored) = self.store.task(&id, Some(0)).await? else {
                continue;
            };
            let status = stored.task.status;
            let was_stopped = status.state.is_terminal() && status.state != TaskState::Completed;
            if was_stopped && Timestamp::now() < status.timestamp + STOPPED_REFUSED {
                return Err(task_calls::stopped());
            }
            // Its turn has ended with another process, and its limits are not here.
            if status.state == TaskState::Working {
                return Err(RefusalKind::Unavailable.because("the task that this call is for is ending"));
            }
            // It is that task's work in the background, or that of a worker which has kept the id.
            if !is_serial {
                return Ok(None);
            }
        }
        Ok(self.roster.only())
    }

    fn note_unattributed(&self) {
        if self.last_unattributed().replace(Instant::now()).is_none() {
            tracing::warn!("a model call bears no running task's trace id, and is booked as unattributed");
            self.ledger.changes().announce();
        }
    }

    fn last_unattributed(&self) -> std::sync::MutexGuard<'_, Option<Instant>> {
        self.last_unattributed
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}
