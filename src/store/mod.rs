//! Tasks and the ledger, durably.

pub mod sqlite;

use async_trait::async_trait;
use jiff::Timestamp;

use crate::{
    a2a::{Task, TaskState},
    accounting::{Call, RecentTask, Totals},
    conversation::Message,
};

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the task has ended, or another runtime has taken it over")]
    NotOwner,
    #[error("the conversation belongs to another caller")]
    ForeignConversation,
    #[error("the store failed: {0}")]
    Failed(String),
}

pub type Result<T> = std::result::Result<T, StoreError>;

/// A task and whose it is.
#[derive(Clone, Debug)]
pub struct StoredTask {
    pub caller: String,
    pub task: Task,
}

/// A task's last write.
#[derive(Clone, Debug)]
pub struct Ending {
    pub stored: StoredTask,
    /// What the task adds to its conversation.
    pub transcript: Vec<Message>,
    /// All of the task's calls.
    pub calls: Vec<Call>,
    pub summary: RecentTask,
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
/// returns. The handle owns the tasks that it starts or adopts, and may write to no others.
#[async_trait]
pub trait Store: Send + Sync {
    /// Stays the same for the life of the data.
    fn id(&self) -> &str;

    /// The conversation so far, or `ForeignConversation`.
    async fn conversation(&self, caller: &str, context_id: &str) -> Result<Vec<Message>>;

    /// Adds a working task, with the call that it is about to make.
    async fn start(&self, stored: StoredTask, call: Option<Call>) -> Result<()>;

    /// Opens or settles a call.
    async fn put_call(&self, task_id: &str, call: Call) -> Result<()>;

    /// Ends a task and adds its calls to the rollups and totals.
    async fn end(&self, ending: Ending) -> Result<()>;

    /// Takes over the working tasks whose runtime is gone.
    async fn adopt_orphans(&self) -> Result<Vec<(StoredTask, Vec<Call>)>>;

    async fn task(&self, id: &str) -> Result<Option<StoredTask>>;

    /// Up to `limit` tasks after `cursor`, newest status first, and how many match in all.
    async fn tasks(
        &self,
        filter: TaskFilter,
        cursor: Option<Cursor>,
        limit: usize,
    ) -> Result<(Vec<Task>, u64)>;

    async fn totals(&self) -> Result<Totals>;
}
