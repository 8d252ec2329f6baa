//! A task's life, whichever binding it arrived by.

mod admission;
mod ending;
mod live;
mod queries;
mod turn;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use jiff::Timestamp;
pub use live::Subscription;
use tokio::sync::{oneshot, watch};
use tokio_util::task::TaskTracker;

use self::{
    ending::Verdict,
    live::{Halt, Live},
};
use crate::{
    a2a::{Error, ErrorKind, SendRequest, Task},
    bundle::{Bundle, Problem, Report},
    model::Model,
    store::{Store, StoreError},
};

const RUNNING_TASKS_MAX: usize = 10_000;
/// How long halted tasks get to store their endings at shutdown.
const LAST_WRITES_WAIT: Duration = Duration::from_secs(3);

/// What the runtime serves at one moment.
pub struct Config {
    pub bundle: Bundle,
    pub fingerprint: String,
    /// The last model that loaded, which may be an earlier bundle's.
    pub model: Option<Arc<Model>>,
    pub problem: Option<Problem>,
}

/// Who is asking.
#[derive(Clone, Debug, PartialEq)]
pub enum Caller {
    /// Sees and cancels every task.
    Admin(String),
    Named(String),
    /// All callers without a token. Knowing a task's id is their only claim to it.
    Anonymous,
}

impl Caller {
    pub fn name(&self) -> &str {
        match self {
            Self::Admin(name) | Self::Named(name) => name,
            Self::Anonymous => "anonymous",
        }
    }

    fn sees(&self, owner: &str) -> bool {
        matches!(self, Self::Admin(_)) || self.name() == owner
    }
}

pub struct Runtime {
    store: Box<dyn Store>,
    config: watch::Sender<Arc<Config>>,
    running: Mutex<HashMap<String, Arc<Live>>>,
    turns: TaskTracker,
    /// Fires when the report may have changed, and turns true when it never will again.
    stopped: watch::Sender<bool>,
}

impl Runtime {
    /// Fails the tasks that a crash cut off, with what they spent, before serving anything.
    pub async fn start(store: Box<dyn Store>, config: Config) -> Result<Arc<Self>, StoreError> {
        let orphans = store.adopt_orphans().await?.into_iter();
        let endings =
            orphans.map(|(stored, calls)| Verdict::interrupted().end(stored, "", calls, Timestamp::now()));
        futures::future::try_join_all(endings.inspect(ending::log).map(|ending| store.end(ending))).await?;
        Ok(Arc::new(Self {
            store,
            config: watch::Sender::new(Arc::new(config)),
            running: Mutex::default(),
            turns: TaskTracker::new(),
            stopped: watch::Sender::new(false),
        }))
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub fn reconfigure(&self, config: Config) {
        let suspend = config.bundle.suspend;
        self.config.send_replace(Arc::new(config));
        if suspend {
            self.halt_all(Halt::Suspend);
        }
        self.announce_change();
    }

    /// Starts a task. It runs to its end whether or not the caller stays.
    pub async fn send(self: &Arc<Self>, caller: Caller, request: SendRequest) -> Result<Subscription, Error> {
        admission::check(&request)?;
        if !request.message.task_id.is_empty() {
            let task = self.get(&caller, &request.message.task_id).await?;
            return Err(admission::refuse_continuation(&task, &request.message));
        }
        if self.turns.is_closed() {
            return Err(ErrorKind::Unavailable.because("the agent is shutting down; try again"));
        }
        if self.turns.len() >= RUNNING_TASKS_MAX {
            return Err(
                ErrorKind::Unavailable.because(format!("{RUNNING_TASKS_MAX} tasks are running; try again"))
            );
        }
        let (accepted, acceptance) = oneshot::channel();
        self.turns.spawn(turn::run(self.clone(), caller, request.message, accepted));
        acceptance.await.unwrap_or_else(|_| Err(ErrorKind::Internal.because("the task could not be started")))
    }

    pub async fn cancel(&self, caller: &Caller, id: &str) -> Result<Task, Error> {
        let task = match self.live(caller, id) {
            Some(live) => {
                live.halt(Halt::Cancel);
                let task = live.subscribe().ending().await?;
                if task.status.state == crate::a2a::TaskState::Canceled {
                    return Ok(task);
                }
                task
            }
            None => self.get(caller, id).await?,
        };
        Err(ErrorKind::TaskNotCancelable.because(format!("the task is already {}", task.status.state.word())))
    }

    pub async fn subscribe(&self, caller: &Caller, id: &str) -> Result<Subscription, Error> {
        let state = match self.live(caller, id) {
            Some(live) => return Ok(live.subscribe()),
            None => self.get(caller, id).await?.status.state.word(),
        };
        Err(ErrorKind::UnsupportedOperation.because(format!("the task is already {state}; use GetTask")))
    }

    pub async fn report(&self) -> Result<Report, Error> {
        let config = self.config();
        Ok(Report {
            bundle: config.fingerprint.clone(),
            problem: config.problem.clone(),
            store_id: self.store.id().into(),
            totals: self.store.totals().await?.as_of(Timestamp::now()),
        })
    }

    /// Changes whenever the report may have. Its value is whether the runtime has stopped.
    pub fn changes(&self) -> watch::Receiver<bool> {
        self.stopped.subscribe()
    }

    /// Refuses new tasks, lets running ones finish until `deadline` resolves, and fails the rest.
    pub async fn drain(&self, deadline: impl Future<Output = ()>) {
        self.turns.close();
        tokio::select! {
            () = self.turns.wait() => {}
            () = deadline => {}
        }
        self.halt_all(Halt::Shutdown);
        let _ = tokio::time::timeout(LAST_WRITES_WAIT, self.turns.wait()).await;
        self.stopped.send_replace(true);
    }

    fn announce_change(&self) {
        self.stopped.send_modify(|_| {});
    }

    fn halt_all(&self, halt: Halt) {
        self.running().values().for_each(|live| live.halt(halt));
    }

    fn live(&self, caller: &Caller, id: &str) -> Option<Arc<Live>> {
        self.running().get(id).filter(|live| caller.sees(&live.started.caller)).cloned()
    }

    fn running(&self) -> MutexGuard<'_, HashMap<String, Arc<Live>>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::ForeignConversation => ErrorKind::TaskNotFound.because("conversation not found"),
            other => {
                tracing::error!(error = %other, "a request failed");
                ErrorKind::Unavailable.because(other.to_string())
            }
        }
    }
}
