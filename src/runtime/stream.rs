//! A running turn in memory. What it has said is held once and each reader has a cursor into it, so
//! a slow reader costs nothing and holds nobody up.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use crate::{
    a2a::{
        Artifact, ArtifactUpdate, Data, Error, ErrorKind, Event, Message, Part, Role, StatusUpdate, Task,
        TaskState, TaskStatus, extensions, text_of,
    },
    accounting::Spend,
    bundle::fingerprint,
    memory::{MEMORY, MemoryGuard},
    store::StoredTask,
};

/// Bounds the memory that one write to a reader takes.
const EVENTS_AT_ONCE_MAX: usize = 128;
const BYTES_AT_ONCE_MAX: usize = 64 << 10;

/// Chunks that follow each other this closely share a write. The first chunk and the ending never wait.
const GATHERING_TIME: Duration = Duration::from_millis(2);

pub(super) const ANSWER_ARTIFACT: &str = "answer";
pub(super) const RESULT_ARTIFACT: &str = "result";

/// Why a task is told to stop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Halt {
    Cancel,
    Suspend,
    /// It fails as interrupted.
    Shutdown,
    /// Another runtime goes on with it.
    HandOver,
}

/// Tool calls or a result, as clients see them.
pub(super) struct Activity {
    pub key: String,
    pub parts: Vec<Part>,
}

/// An event that is no chunk of the answer.
enum Item {
    Activity(Box<TaskStatus>),
    /// A result, or what a container has written.
    Artifact(Box<ArtifactUpdate>),
    /// The answer begins again after so many bytes, as a call that was cut is made anew.
    Retraction(usize),
}

/// How many events, bytes of the answer and items a reader has had.
#[derive(Clone, Copy, Default)]
struct Cursor {
    events: usize,
    bytes: usize,
    items: usize,
}

#[derive(Default)]
struct Progress {
    answer: String,
    items: Vec<Item>,
    /// By the task's calls that have ended.
    spent: Spend,
    /// For each event, the length of its chunk, or 0 for an item. An answer has thousands.
    events: Vec<u16>,
    /// Set once the ending is durable, or known to be lost.
    ending: Option<Result<Task, Error>>,
    /// After the ending, it tells those who wait for memory that the last reader will free this.
    _lingering: Option<MemoryGuard>,
}

impl Progress {
    fn add_item(&mut self, item: Item) {
        self.items.push(item);
        self.events.push(0);
    }

    fn end(&self) -> Cursor {
        Cursor {
            events: self.events.len(),
            bytes: self.answer.len(),
            items: self.items.len(),
        }
    }
}

pub(super) struct TaskStream {
    /// Where the turn's own events begin.
    start: Cursor,
    started: StoredTask,
    progress: watch::Sender<Progress>,
    halt: watch::Sender<Option<Halt>>,
}

fn unretracted<'a>(answer: &'a str, items: &[Item]) -> &'a str {
    let start = items.iter().rev().find_map(|item| match item {
        Item::Retraction(bytes) => Some(*bytes),
        _ => None,
    });
    &answer[start.unwrap_or(0)..]
}

fn is_answer(artifact: &Artifact) -> bool {
    artifact.artifact_id == ANSWER_ARTIFACT && artifact.plain_text().is_some()
}

fn answer_artifact(text: &str) -> Artifact {
    Artifact::new(ANSWER_ARTIFACT, vec![Part::text(text)])
}

impl TaskStream {
    pub fn new(mut started: StoredTask) -> Arc<Self> {
        let answer = started
            .task
            .artifacts
            .extract_if(.., |artifact| is_answer(artifact))
            .map(|artifact| text_of(&artifact.parts, ""))
            .collect();
        let progress = Progress {
            answer,
            ..Progress::default()
        };
        Arc::new(Self {
            start: progress.end(),
            started,
            progress: watch::Sender::new(progress),
            halt: watch::Sender::default(),
        })
    }

    /// The task as the turn found it, without its answer.
    pub fn started(&self) -> &StoredTask {
        &self.started
    }

    pub fn task_id(&self) -> &str {
        &self.started.task.id
    }

    pub fn caller(&self) -> &str {
        &self.started.caller
    }

    /// Each model call's text starts a new paragraph.
    pub fn append(&self, text: &str, starts_call: bool) {
        self.progress.send_modify(|progress| {
            let mut start = progress.answer.len();
            if starts_call && start > 0 {
                progress.answer.push_str("\n\n");
            }
            progress.answer.push_str(text);
            while start < progress.answer.len() {
                let end = progress.answer.floor_char_boundary(start + usize::from(u16::MAX));
                progress.events.push((end - start) as u16);
                start = end;
            }
        });
    }

    /// What has the same `key` is the same message, on whichever runtime it is shown.
    pub fn show(&self, Activity { key, parts }: Activity) {
        let message_id = fingerprint(format!("{} {key}", self.task_id()).as_bytes());
        if self
            .started
            .task
            .history
            .iter()
            .all(|known| known.message_id != message_id)
        {
            self.show_message(Message {
                message_id,
                ..self.started.task.message(parts)
            });
        }
    }

    pub fn set_spent(&self, spent: Spend) {
        self.progress.send_if_modified(|progress| {
            progress.spent = spent;
            false
        });
    }

    /// The task as it stands, with what it has spent so far.
    pub fn snapshot_with_spend(&self) -> Task {
        let mut task = self.snapshot();
        extensions::show_running(&mut task, &self.progress.borrow().spent);
        task
    }

    pub fn show_message(&self, message: Message) {
        let status = TaskStatus {
            state: TaskState::Working,
            message: Some(message),
            timestamp: super::now(),
        };
        self.progress
            .send_modify(|progress| progress.add_item(Item::Activity(Box::new(status))));
    }

    pub fn give_result(&self, data: serde_json::Value) {
        let part = Part {
            data: Some(Data::shallow(data)),
            media_type: Some(crate::a2a::JSON.into()),
            ..Part::default()
        };
        self.show_artifact(ArtifactUpdate {
            artifact: Artifact::new(RESULT_ARTIFACT, vec![part]),
            last_chunk: true,
            ..ArtifactUpdate::default()
        });
    }

    /// It is given this task's ids.
    pub fn show_artifact(&self, mut update: ArtifactUpdate) {
        update.task_id.clone_from(&self.started.task.id);
        update.context_id.clone_from(&self.started.task.context_id);
        self.progress
            .send_modify(|progress| progress.add_item(Item::Artifact(Box::new(update))));
    }

    /// The task as it stands.
    pub fn snapshot(&self) -> Task {
        let progress = self.progress.borrow();
        self.task_with(&progress.answer, &progress.items)
    }

    pub fn end(&self, task: Task) {
        self.progress.send_modify(|progress| {
            progress.ending = Some(Ok(task));
            progress._lingering = Some(MEMORY.transfer());
        });
    }

    /// Releases the readers of a turn that has no stored ending. Does nothing after `end`.
    pub fn abandon(&self) {
        if self.progress.borrow().ending.is_none() {
            self.fail(ErrorKind::Internal.because("the task's ending could not be stored"));
        }
    }

    pub fn fail(&self, error: Error) {
        self.progress
            .send_modify(|progress| progress.ending = Some(Err(error)));
    }

    pub fn events(&self) -> usize {
        self.progress.borrow().events.len()
    }

    /// Adds what a later state of the task has beyond this one.
    pub fn catch_up(&self, later: &Task) {
        let known = self.snapshot();
        let answer = |task: &Task| {
            task.artifacts
                .iter()
                .find(|it| is_answer(it))
                .map(|it| text_of(&it.parts, ""))
                .unwrap_or_default()
        };
        let (shown, latest) = (answer(&known), answer(later));
        match latest.strip_prefix(&shown) {
            Some(more) => self.append(more, false),
            // The task has changed hands, and may yet say the same again.
            None if shown.starts_with(&latest) && !later.status.state.is_ending() => {}
            None => {
                self.progress
                    .send_modify(|progress| progress.add_item(Item::Retraction(progress.answer.len())));
                self.append(&latest, false);
            }
        }
        let seen: HashSet<_> = known.history.iter().map(|message| &message.message_id).collect();
        let news = later
            .history
            .iter()
            .filter(|it| it.role == Role::Agent && !seen.contains(&it.message_id));
        news.for_each(|message| self.show_message(message.clone()));
        let last_chunk = later.status.state == TaskState::Completed;
        let others = later.artifacts.iter().filter(|artifact| !is_answer(artifact));
        for update in others.filter_map(|artifact| known.update_to(artifact.clone())) {
            self.show_artifact(ArtifactUpdate { last_chunk, ..update });
        }
    }

    /// The first halt stands.
    pub fn halt(&self, halt: Halt) {
        self.halt.send_modify(|current| *current = current.or(Some(halt)));
    }

    pub fn pending_halt(&self) -> Option<Halt> {
        *self.halt.borrow()
    }

    pub async fn halted(&self) -> Halt {
        let halt = self
            .halt
            .subscribe()
            .wait_for(Option::is_some)
            .await
            .map(|halt| *halt);
        halt.ok().flatten().unwrap_or(Halt::Shutdown)
    }

    /// The task as it stands, and its events from that same moment on.
    pub fn subscribe(self: &Arc<Self>) -> Subscription {
        let end = self.progress.borrow().end();
        self.subscribe_from(end)
    }

    /// For the turn's own caller, before anything has been written.
    pub fn subscribe_from_start(self: &Arc<Self>) -> Subscription {
        self.subscribe_from(self.start)
    }

    fn subscribe_from(self: &Arc<Self>, cursor: Cursor) -> Subscription {
        let receiver = self.progress.subscribe();
        let progress = receiver.borrow();
        let snapshot = self.task_with(&progress.answer[..cursor.bytes], &progress.items[..cursor.items]);
        drop(progress);
        Subscription {
            snapshot,
            source: Some((self.clone(), receiver)),
            cursor,
            quiet_until: None,
        }
    }

    fn task_with(&self, answer: &str, items: &[Item]) -> Task {
        let mut task = self.started.task.clone();
        let answer = unretracted(answer, items);
        task.artifacts
            .extend((!answer.is_empty()).then(|| answer_artifact(answer)));
        for item in items {
            match item {
                Item::Activity(status) => task.history.extend(status.message.clone()),
                Item::Artifact(update) => task.put_artifact(update.artifact.clone(), update.append),
                Item::Retraction(_) => {}
            }
        }
        task
    }
}

pub struct Subscription {
    snapshot: Task,
    /// `None` once there is nothing more to come.
    source: Option<(Arc<TaskStream>, watch::Receiver<Progress>)>,
    cursor: Cursor,
    quiet_until: Option<Instant>,
}

impl Subscription {
    /// For a task that is paused or over, and so has no events to come.
    pub(super) fn at_rest(snapshot: Task) -> Self {
        Self {
            snapshot,
            source: None,
            cursor: Cursor::default(),
            quiet_until: None,
        }
    }

    /// The task at the moment of subscribing. It can be taken once.
    pub fn take_snapshot(&mut self) -> Task {
        std::mem::take(&mut self.snapshot)
    }

    /// The events since the last call, or `None` after the ending. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Vec<Event>, Error>> {
        let ((stream, receiver), first) = (self.source.as_mut()?, self.cursor.events);
        if let Some(time) = self.quiet_until.take() {
            let is_due = |progress: &Progress| {
                progress.events.len() >= first + EVENTS_AT_ONCE_MAX || progress.ending.is_some()
            };
            let _ = timeout_at(time, receiver.wait_for(is_due)).await;
        }
        let progress = receiver
            .wait_for(|progress| progress.events.len() > first || progress.ending.is_some())
            .await
            .ok()?;
        let Task { id, context_id, .. } = &stream.started.task;
        let chunk = |text: &str, append, last_chunk| {
            let task_id = id.clone();
            let context_id = context_id.clone();
            let artifact = answer_artifact(text);
            Event::ArtifactUpdate(ArtifactUpdate {
                task_id,
                context_id,
                artifact,
                append,
                last_chunk,
            })
        };
        let event = |item: &Item| match item {
            Item::Retraction(_) => chunk("", false, false),
            Item::Artifact(update) => Event::ArtifactUpdate(*update.clone()),
            Item::Activity(status) => {
                let task_id = id.clone();
                let context_id = context_id.clone();
                let status = *status.clone();
                Event::StatusUpdate(StatusUpdate {
                    task_id,
                    context_id,
                    status,
                    ..StatusUpdate::default()
                })
            }
        };

        let cursor = &mut self.cursor;
        let mut events = Vec::new();
        let mut bytes = 0;
        for length in progress.events[first..]
            .iter()
            .take(EVENTS_AT_ONCE_MAX)
            .map(|length| usize::from(*length))
        {
            let next = match length {
                0 => event(&progress.items[cursor.items]),
                _ => chunk(
                    &progress.answer[cursor.bytes..][..length],
                    cursor.bytes > 0,
                    false,
                ),
            };
            cursor.events += 1;
            cursor.bytes += length;
            cursor.items += usize::from(length == 0);
            bytes += next.encoded_bytes();
            events.push(next);
            if bytes >= BYTES_AT_ONCE_MAX {
                break;
            }
        }
        let last = match &progress.ending {
            Some(Ok(task)) if cursor.events == progress.events.len() => {
                // Only a whole answer gets a last chunk.
                if task.status.state == TaskState::Completed && !progress.answer.is_empty() {
                    // ADK keeps only this chunk. Other clients may join them all, and would show the answer twice.
                    let question = stream
                        .started
                        .task
                        .history
                        .iter()
                        .rfind(|message| message.role == Role::User);
                    let replaces = question.is_some_and(Message::is_from_adk);
                    events.push(chunk(
                        if replaces {
                            unretracted(&progress.answer, &progress.items)
                        } else {
                            ""
                        },
                        !replaces,
                        true,
                    ));
                }
                events.push(Event::StatusUpdate(task.status_update()));
                Ok(events)
            }
            Some(Err(error)) if events.is_empty() => Err(error.clone()),
            _ => {
                let has_caught_up = cursor.events == progress.events.len();
                self.quiet_until = has_caught_up.then(|| Instant::now() + GATHERING_TIME);
                return Some(Ok(events));
            }
        };
        drop(progress);
        self.source = None;
        Some(last)
    }

    /// The task once its turn has ended. Safe to cancel.
    pub async fn ending(&mut self) -> Result<Task, Error> {
        let Some((_, receiver)) = &mut self.source else {
            return Ok(self.take_snapshot());
        };
        let progress = receiver.wait_for(|progress| progress.ending.is_some()).await;
        let ending = progress.ok().and_then(|progress| progress.ending.clone());
        ending.unwrap_or_else(|| Err(ErrorKind::Internal.because("the task was lost")))
    }
}
