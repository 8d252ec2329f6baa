//! Tasks and the ledger, durably. The SQL is written once, for SQLite and PostgreSQL.

mod adoption;
mod engine;
mod first_format;
mod handle;
mod opening;
mod persist;
mod schema;
mod tables;
mod turns;
mod worker;
mod writer;

use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub use self::schema::{PostgresSecrets, PostgresSettings};
pub use self::{
    engine::sqlite::WhenLocked,
    handle::Store,
    persist::persist,
    tables::{
        checkpoints::Results,
        conversations::{Conversation, Transcript},
        replicas::{LEASE, Signal, TaskProgress},
        results::{LargeResults, abridge, abridge_messages},
    },
};
use crate::{
    a2a::{Metadata, PushConfig, Task, TaskState},
    accounting::{Call, RecentTask, ReservationRequest, Spend},
    bundle::{Problem, ProblemKind},
    conversation::Message,
};

pub const PUSH_TARGETS_MAX: usize = 10;
#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the task has moved on, or another runtime has taken it over")]
    NotOwner,
    #[error("the conversation belongs to another caller")]
    ForeignConversation,
    /// Holds the id of the task that the same request started.
    #[error("the request has been made before")]
    Repeated(String),
    #[error("a task may have at most {PUSH_TARGETS_MAX} push configurations")]
    TooManyPushTargets,
    #[error("the agent's disk is full; its StorageLow condition names the remedy")]
    Full,
    #[error("a stored value cannot be read: {0}")]
    Unreadable(String),
    /// Nothing of the operation was kept.
    #[error("the store failed: {0}")]
    Failed(Problem),
}

fn failed(why: impl ToString) -> StoreError {
    StoreError::Failed(ProblemKind::StoreUnavailable.because(why.to_string()))
}

pub type Result<T> = std::result::Result<T, StoreError>;

/// What was read from outside within the parser's limit of nesting lies a few levels deeper in a
/// stored document, and must still be read back.
pub fn from_stored_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    let mut parser = serde_json::Deserializer::from_str(text);
    parser.disable_recursion_limit();
    T::deserialize(&mut parser)
}

/// A task and whose it is.
#[derive(Clone, Debug)]
pub struct StoredTask {
    pub caller: String,
    pub task: Task,
}

/// How a runtime comes to own a task.
#[derive(Clone, Debug)]
pub enum Acquisition {
    /// With a key that only the same request has, if a repeat is to be refused.
    New(StoredTask, Option<String>),
    /// Fails unless the task is still in the pause that began at this time.
    Paused(StoredTask, Timestamp),
}

/// What an unfinished task needs in order to go on, or to be wound up.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The runtime's own notes, which replace the last.
    pub work: String,
    /// The task's messages since the last checkpoint.
    pub messages: Vec<Message>,
    /// Those that are not stored yet. `work` and `messages` have markers for them.
    pub results: LargeResults,
}

/// Calls that have ended, oldest first. Each gives up its hold. They are booked at once, so that the books of any
/// moment hold all that was known then, but only in order: those behind a running call are sent again later.
#[derive(Clone, Debug, Default)]
pub struct Settlement {
    pub calls: Vec<Call>,
    /// How many of them no running call is ahead of.
    pub bookable: usize,
    /// By all of the task's calls that have ended.
    pub spent: Spend,
}

/// One step of a task, in this order.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub task_id: String,
    pub caller: String,
    pub acquisition: Option<Acquisition>,
    pub push: Option<PushTarget>,
    pub checkpoint: Option<Checkpoint>,
    pub settlement: Settlement,
    /// A call to reserve, against the day's and month's charges as they are in this transaction.
    pub reservation_request: Option<ReservationRequest>,
}

/// A turn's last write.
#[derive(Clone, Debug)]
pub struct Ending {
    pub stored: StoredTask,
    /// The calls that no step has booked, all settled.
    pub calls: Vec<Call>,
    /// Whether a call of the task's is still being read. The task then stays its runtime's until `end_calls`.
    pub has_open_call: bool,
    pub end_state: EndState,
}

#[derive(Clone, Debug)]
pub enum EndState {
    Paused(Checkpoint),
    Over {
        transcript: Transcript,
        /// Those that are not stored yet.
        results: LargeResults,
        has_checkpoint: bool,
        summary: RecentTask,
    },
}

/// The calls that ended after their task did.
#[derive(Clone, Debug)]
pub struct LateCalls {
    pub task_id: String,
    pub caller: String,
    pub calls: Vec<Call>,
    /// What replaces the task's metadata of the same names.
    pub metadata: Metadata,
}

/// A call that belongs to no task.
#[derive(Clone, Debug)]
pub struct LoneCall {
    pub id: String,
    pub caller: String,
}

/// The tasks that a runtime has just taken over.
#[derive(Default)]
pub struct Adoption {
    pub task_ids: Vec<String>,
    /// The store's latest opening then.
    pub opened_at: Timestamp,
}

/// A task with all that its checkpoints hold.
#[derive(Clone, Debug)]
pub struct Saved {
    pub stored: StoredTask,
    pub work: Option<String>,
    pub messages: Vec<Message>,
    /// For the markers in `work`.
    pub results: LargeResults,
    pub calls: Vec<Call>,
    /// How many of the calls are in the books.
    pub booked_calls: usize,
    /// How many crashes it was running at. `None` if its checkpoints are not enough to go on from.
    pub crashes: Option<u32>,
    /// Why a part of it could not be read, if one could not.
    pub damage: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PushTarget {
    pub config: PushConfig,
    pub is_v03: bool,
}

#[derive(Clone, Debug)]
pub struct DuePush {
    pub target: PushTarget,
    /// How many endings the target had been due for when it was taken.
    pub endings: u32,
    pub attempts: u32,
}

/// A place in a listing: the status time and id of the last task seen.
pub type Cursor = (Timestamp, String);

#[derive(Clone, Debug, Default)]
pub struct TaskFilter {
    pub caller: Option<String>,
    pub context_id: Option<String>,
    pub state: Option<TaskState>,
    pub changed_since: Option<Timestamp>,
    /// How many of each task's latest messages to give; `None` gives them all.
    pub history_length: Option<usize>,
}

/// A page of tasks, newest status first.
pub struct Page {
    pub tasks: Vec<Task>,
    pub has_more: bool,
    /// How many match in all.
    pub total: u64,
}
