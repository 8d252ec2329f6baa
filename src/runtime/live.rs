//! A running task in memory. Its answer is held once and each reader has a cursor into it, so a
//! slow reader costs nothing and holds nobody up.

use std::sync::Arc;

use tokio::sync::watch;

use crate::{
    a2a::{Artifact, ArtifactUpdate, Error, ErrorKind, Event, Part, Task, TaskState},
    store::StoredTask,
};

/// Bounds the memory that one write to a reader takes.
const EVENTS_AT_ONCE_MAX: usize = 128;

/// Why a task is told to stop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Halt {
    Cancel,
    Suspend,
    Shutdown,
}

#[derive(Default)]
struct Progress {
    answer: String,
    /// Where each streamed chunk of the answer ends.
    chunk_ends: Vec<usize>,
    /// Set once the ending is durable, or known to be lost.
    ending: Option<Result<Task, Error>>,
}

pub(super) struct Live {
    pub started: StoredTask,
    progress: watch::Sender<Progress>,
    halt: watch::Sender<Option<Halt>>,
}

pub(super) fn answer_artifact(text: &str) -> Artifact {
    Artifact { artifact_id: "answer".into(), parts: vec![Part::text(text)] }
}

impl Live {
    pub fn new(started: StoredTask) -> Arc<Self> {
        Arc::new(Self { started, progress: watch::Sender::default(), halt: watch::Sender::default() })
    }

    pub fn append(&self, text: &str) {
        self.progress.send_modify(|progress| {
            progress.answer.push_str(text);
            progress.chunk_ends.push(progress.answer.len());
        });
    }

    pub fn has_answer(&self) -> bool {
        !self.progress.borrow().answer.is_empty()
    }

    pub fn with_answer<T>(&self, read: impl FnOnce(&str) -> T) -> T {
        read(&self.progress.borrow().answer)
    }

    pub fn end(&self, task: Task) {
        self.progress.send_modify(|progress| progress.ending = Some(Ok(task)));
    }

    /// Releases the readers of a task that has no stored ending. Does nothing after `end`.
    pub fn abandon(&self) {
        self.progress.send_if_modified(|progress| {
            let lost = progress.ending.is_none();
            progress.ending.get_or_insert_with(|| {
                Err(ErrorKind::Internal.because("the task's ending could not be stored"))
            });
            lost
        });
    }

    /// The first halt stands.
    pub fn halt(&self, halt: Halt) {
        self.halt.send_modify(|current| *current = current.or(Some(halt)));
    }

    pub async fn halted(&self) -> Halt {
        let halt = self.halt.subscribe().wait_for(Option::is_some).await.map(|halt| *halt);
        halt.ok().flatten().unwrap_or(Halt::Shutdown)
    }

    /// The task as it stands, and its events from that same moment on.
    pub fn subscribe(self: &Arc<Self>) -> Subscription {
        let receiver = self.progress.subscribe();
        let progress = receiver.borrow();
        let mut snapshot = self.started.task.clone();
        snapshot.artifacts.extend((!progress.answer.is_empty()).then(|| answer_artifact(&progress.answer)));
        let next_chunk = progress.chunk_ends.len();
        drop(progress);
        Subscription { snapshot, live: self.clone(), receiver, next_chunk, is_over: false }
    }
}

pub struct Subscription {
    snapshot: Task,
    live: Arc<Live>,
    receiver: watch::Receiver<Progress>,
    next_chunk: usize,
    is_over: bool,
}

impl Subscription {
    /// The task at the moment of subscribing. It can be taken once.
    pub fn take_snapshot(&mut self) -> Task {
        std::mem::take(&mut self.snapshot)
    }

    /// The events since the last call, or `None` after the ending. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Vec<Event>, Error>> {
        if self.is_over {
            return None;
        }
        let first = self.next_chunk;
        let has_news = |progress: &Progress| progress.chunk_ends.len() > first || progress.ending.is_some();
        let progress = self.receiver.wait_for(has_news).await.ok()?;
        let Task { id, context_id, .. } = &self.live.started.task;
        let chunk = |text: &str, append, last_chunk| {
            let artifact = answer_artifact(text);
            let (task_id, context_id) = (id.clone(), context_id.clone());
            Event::ArtifactUpdate(ArtifactUpdate { task_id, context_id, artifact, append, last_chunk })
        };

        let ends = &progress.chunk_ends;
        self.next_chunk = ends.len().min(first + EVENTS_AT_ONCE_MAX);
        let start_of = |index: usize| index.checked_sub(1).map_or(0, |before| ends[before]);
        let mut events: Vec<Event> = (first..self.next_chunk)
            .map(|index| chunk(&progress.answer[start_of(index)..ends[index]], index > 0, false))
            .collect();
        match &progress.ending {
            Some(Ok(task)) if self.next_chunk == ends.len() => {
                // Only a whole answer gets a last chunk.
                if task.status.state == TaskState::Completed && !ends.is_empty() {
                    events.push(chunk("", true, true));
                }
                events.push(Event::StatusUpdate(task.status_update()));
                self.is_over = true;
            }
            Some(Err(error)) if events.is_empty() => {
                self.is_over = true;
                return Some(Err(error.clone()));
            }
            _ => {}
        }
        Some(Ok(events))
    }

    /// The task once it has ended. Safe to cancel.
    pub async fn ending(&mut self) -> Result<Task, Error> {
        let progress = self.receiver.wait_for(|progress| progress.ending.is_some()).await;
        let ending = progress.ok().and_then(|progress| progress.ending.clone());
        ending.unwrap_or_else(|| Err(ErrorKind::Internal.because("the task was lost")))
    }
}
