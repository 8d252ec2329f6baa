//! Shows the image's events as the task's own.

use crate::{
    a2a::{Artifact, ArtifactUpdate, Data, Event, Message, Part, Role, Task, TaskState, TaskStatus},
    memory::{MEMORY, Need, NoRoom, SMALL_BYTES},
    runtime::{
        container::TaskCalls,
        stream::{ANSWER_ARTIFACT, TaskStream},
        turn::state::ImageTask,
    },
};

/// Of all that an image says in one turn.
const BYTES_MAX: usize = 32 << 20;
/// It is held as events and as the task, and both again while the ending is stored.
const COPIES: usize = 4;

#[derive(Debug, thiserror::Error)]
pub(super) enum Overflow {
    #[error("the image sent more than {} MiB in one turn", BYTES_MAX >> 20)]
    Limit,
    #[error("the task cannot go on, as {NoRoom}")]
    Memory,
}

pub(super) struct Passage<'a> {
    stream: &'a TaskStream,
    calls: &'a TaskCalls,
    /// Under the image's ids, with the artifacts as they have been shown.
    task: Task,
    /// The id of the last status message that was shown, and that message if it had words.
    shown_message: String,
    last_said: Option<Message>,
    has_heard: bool,
    has_artifacts: bool,
    bytes: usize,
}

impl<'a> Passage<'a> {
    /// `paused` is the image's task, if the turn answers a pause.
    pub fn new(stream: &'a TaskStream, calls: &'a TaskCalls, paused: Option<ImageTask>) -> Self {
        let artifacts = if paused.is_some() {
            stream.snapshot().artifacts
        } else {
            Vec::new()
        };
        let ImageTask { id, context_id } = paused.unwrap_or_default();
        Self {
            stream,
            calls,
            task: Task {
                id,
                context_id,
                artifacts,
                ..Task::default()
            },
            shown_message: String::new(),
            last_said: None,
            has_heard: false,
            has_artifacts: false,
            bytes: 0,
        }
    }

    /// Makes it a reply to the image's task, if there is one, and says whether there is.
    pub fn address(&self, message: &mut Message) -> bool {
        message.task_id.clone_from(&self.task.id);
        if !self.task.context_id.is_empty() {
            message.context_id.clone_from(&self.task.context_id);
        }
        !self.task.id.is_empty()
    }

    pub fn status(&self) -> &TaskStatus {
        &self.task.status
    }

    pub fn state(&self) -> TaskState {
        self.task.status.state
    }

    pub fn has_heard(&self) -> bool {
        self.has_heard
    }

    /// The image's id for it.
    pub fn unfinished_task(&self) -> Option<&str> {
        Some(&*self.task.id).filter(|id| !id.is_empty() && !self.state().is_terminal())
    }

    pub fn pass(&mut self, event: Event) -> Result<(), Overflow> {
        let is_first = !std::mem::replace(&mut self.has_heard, true);
        match event {
            Event::Task(task) => {
                self.note_ids(task.id, task.context_id);
                for artifact in task.artifacts {
                    self.replace_artifact(artifact)?;
                }
                // Some agents leave their answer only in the history.
                let last = task
                    .history
                    .into_iter()
                    .last()
                    .filter(|it| it.role == Role::Agent && task.status.state == TaskState::Completed);
                self.last_said = last.filter(has_content).or(self.last_said.take());
                self.set_status(task.status)
            }
            Event::StatusUpdate(update) => {
                self.note_ids(update.task_id, update.context_id);
                self.set_status(update.status)
            }
            Event::ArtifactUpdate(update) if update.append || update.last_chunk => self.show_artifact(update),
            Event::ArtifactUpdate(update) => self.replace_artifact(update.artifact),
            // An agent may answer with a message and no task.
            Event::Message(message) => {
                let state = if is_first {
                    TaskState::Completed
                } else {
                    TaskState::Working
                };
                self.set_status(TaskStatus {
                    state,
                    message: Some(message),
                    ..TaskStatus::default()
                })
            }
        }
    }

    /// The image's task, and its question.
    pub fn pause(mut self) -> (Option<ImageTask>, Option<Message>) {
        let question = self.task.status.message.take().map(|message| self.adopt(message));
        (
            Some(ImageTask {
                id: self.task.id,
                context_id: self.task.context_id,
            }),
            question,
        )
    }

    /// Gives the last status message. Callers look for an answer among the artifacts, so with none it becomes one.
    pub fn complete(mut self) -> Option<Message> {
        let last = self.task.status.message.take().map(|message| self.adopt(message));
        if self.has_artifacts {
            return last;
        }
        let answer = last.filter(has_content).or(self.last_said.take())?;
        let is_taken = self
            .task
            .artifacts
            .iter()
            .any(|known| known.artifact_id == ANSWER_ARTIFACT);
        let id = if is_taken {
            uuid::Uuid::now_v7().to_string()
        } else {
            ANSWER_ARTIFACT.into()
        };
        let artifact = Artifact::new(&id, readable(answer.parts));
        self.stream.show_artifact(ArtifactUpdate {
            artifact,
            last_chunk: true,
            ..ArtifactUpdate::default()
        });
        None
    }

    fn note_ids(&mut self, id: String, context_id: String) {
        if self.task.id.is_empty() {
            (self.task.id, self.task.context_id) = (id, context_id);
        }
    }

    /// An ending's message waits for the turn's verdict.
    fn set_status(&mut self, mut status: TaskStatus) -> Result<(), Overflow> {
        status.message.take_if(|message| message.role == Role::User);
        if status.state.is_ending() {
            self.count(status.message.as_ref().map_or(0, weight))?;
        } else if let Some(message) = status.message.take()
            && (message.message_id.is_empty() || message.message_id != self.shown_message)
        {
            self.count(weight(&message))?;
            self.shown_message.clone_from(&message.message_id);
            if message
                .parts
                .iter()
                .any(|part| part.text.is_some() && !part.is_thought())
            {
                self.last_said = Some(message.clone());
            }
            self.stream.show_message(self.adopt(message));
        }
        self.task.status = status;
        Ok(())
    }

    fn replace_artifact(&mut self, artifact: Artifact) -> Result<(), Overflow> {
        self.task
            .update_to(tidy(artifact))
            .map_or(Ok(()), |update| self.show_artifact(update))
    }

    fn show_artifact(&mut self, mut update: ArtifactUpdate) -> Result<(), Overflow> {
        update.artifact = tidy(update.artifact);
        self.count(weight(&update.artifact))?;
        // Only a whole answer gets a last chunk.
        update.last_chunk = update.last_chunk && self.calls.record().flaw.is_none();
        self.has_artifacts = true;
        self.task.put_artifact(update.artifact.clone(), update.append);
        self.stream.show_artifact(update);
        Ok(())
    }

    fn adopt(&self, message: Message) -> Message {
        Message {
            metadata: message.metadata,
            extensions: message.extensions,
            ..self.stream.started().task.message(readable(message.parts))
        }
    }

    fn count(&mut self, bytes: usize) -> Result<(), Overflow> {
        self.bytes += bytes;
        if self.bytes > BYTES_MAX {
            Err(Overflow::Limit)
        } else if self.bytes > SMALL_BYTES && !MEMORY.has_room(Need::Connection, COPIES * self.bytes) {
            Err(Overflow::Memory)
        } else {
            Ok(())
        }
    }
}

fn has_content(message: &Message) -> bool {
    !message.parts.is_empty()
}

fn weight(content: &impl serde::Serialize) -> usize {
    serde_json::to_vec(content).map_or(0, |json| json.len())
}

fn tidy(mut artifact: Artifact) -> Artifact {
    if artifact.artifact_id.is_empty() {
        artifact.artifact_id = ANSWER_ARTIFACT.into();
    }
    Artifact {
        parts: readable(artifact.parts),
        ..artifact
    }
}

/// Every binding's clients must be able to parse them.
fn readable(mut parts: Vec<Part>) -> Vec<Part> {
    for part in &mut parts {
        if let Some(Data::Json(value)) = part.data.take() {
            part.data = Some(Data::shallow(value));
        }
    }
    parts
}
