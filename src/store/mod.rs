//! Tasks and the ledger, durably.

pub mod sqlite;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    a2a::{PushConfig, Task, TaskState},
    accounting::{Call, Meters, Plan, RecentTask, Reservation, Shortfall, Totals},
    conversation::Message,
};

pub const PUSH_TARGETS_MAX: usize = 10;
/// A conversation is read from its newest turn back to about this size, which is more than any
/// model's window.
pub const CONVERSATION_BYTES_MAX: usize = 16 << 20;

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
    #[error("the store failed: {0}")]
    Failed(String),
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
pub enum Claim {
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
}

/// One step of a task, in this order.
#[derive(Clone, Debug)]
pub struct Step {
    pub task_id: String,
    pub claim: Option<Claim>,
    pub push: Option<PushTarget>,
    pub checkpoint: Option<Checkpoint>,
    pub settled: Option<Call>,
    /// A call to reserve, against the day's and month's meters as they are in this transaction.
    pub plan: Option<Plan>,
}

/// A turn's last write.
#[derive(Clone, Debug)]
pub struct Ending {
    pub stored: StoredTask,
    /// The calls that no earlier ending has booked, all settled.
    pub calls: Vec<Call>,
    pub sequel: Sequel,
}

#[derive(Clone, Debug)]
pub enum Sequel {
    Paused(Checkpoint),
    Over {
        /// What the task adds to its conversation.
        transcript: Vec<Message>,
        summary: RecentTask,
    },
}

/// A task with all that its checkpoints hold.
#[derive(Clone, Debug)]
pub struct Saved {
    pub stored: StoredTask,
    pub work: Option<String>,
    pub messages: Vec<Message>,
    pub calls: Vec<Call>,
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
}

/// One runtime's handle on an agent's store. Each method is one transaction, durable when it
/// returns. The handle owns a task from its claim to its next ending, and may write to no others.
#[async_trait]
pub trait Store: Send + Sync {
    /// Stays the same for the life of the data.
    fn id(&self) -> &str;

    /// When the data was opened before, and now. The second is later, whatever the clocks say.
    fn openings(&self) -> (Timestamp, Timestamp);

    /// Deletes up to `limit` tasks that ended before this time and owe no notification, and says how
    /// many. Rollups and totals stay.
    async fn expire(&self, before: Timestamp, limit: usize) -> Result<usize>;

    /// What the conversation's ended tasks have left, or `ForeignConversation`.
    async fn conversation(&self, caller: &str, context_id: &str) -> Result<Vec<Message>>;

    /// Answers the step's plan, if it has one. The rest of the step is kept even on a shortfall.
    async fn advance(&self, step: Step) -> Result<Option<std::result::Result<Reservation, Shortfall>>>;

    /// Ends a turn, adds its calls to the rollups and totals, and makes its push targets due.
    async fn end(&self, ending: Ending) -> Result<()>;

    /// Takes over the working tasks whose runtime is gone.
    async fn adopt_orphans(&self) -> Result<Vec<Saved>>;

    async fn task(&self, id: &str) -> Result<Option<StoredTask>>;

    /// The id of the task that was claimed with this request key.
    async fn requested(&self, key: &str) -> Result<Option<String>>;

    async fn saved(&self, id: &str) -> Result<Option<Saved>>;

    /// Up to `limit` tasks after `cursor`, newest status first, and how many match in all.
    async fn tasks(
        &self,
        filter: TaskFilter,
        cursor: Option<Cursor>,
        limit: usize,
    ) -> Result<(Vec<Task>, u64)>;

    async fn books(&self) -> Result<(Totals, Meters)>;

    async fn put_push(&self, target: PushTarget) -> Result<()>;

    async fn pushes(&self, task_id: &str) -> Result<Vec<PushConfig>>;

    async fn delete_push(&self, task_id: &str, id: &str) -> Result<()>;

    /// What is due at `now`. It is not due again before `until`, unless it is finished first.
    async fn take_due_pushes(&self, now: Timestamp, until: Timestamp, limit: usize) -> Result<Vec<DuePush>>;

    async fn finish_push(&self, due: DuePush, retry_at: Option<Timestamp>) -> Result<()>;
}
