use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    Data,
    protojson::{or_default, proto_enum, timestamp},
};

pub type Metadata = Map<String, Value>;

/// About what the ids and field names around a part take.
const FRAME_BYTES: usize = 256;

proto_enum!(TaskState {
    Unspecified = "TASK_STATE_UNSPECIFIED",
    Submitted = "TASK_STATE_SUBMITTED",
    Working = "TASK_STATE_WORKING",
    Completed = "TASK_STATE_COMPLETED",
    Failed = "TASK_STATE_FAILED",
    Canceled = "TASK_STATE_CANCELED",
    InputRequired = "TASK_STATE_INPUT_REQUIRED",
    Rejected = "TASK_STATE_REJECTED",
    AuthRequired = "TASK_STATE_AUTH_REQUIRED",
});

proto_enum!(Role {
    Unspecified = "ROLE_UNSPECIFIED",
    User = "ROLE_USER",
    Agent = "ROLE_AGENT",
});

impl TaskState {
    pub fn is_terminal(self) -> bool {
        matches!(
            self,
            Self::Completed | Self::Failed | Self::Canceled | Self::Rejected
        )
    }

    /// Whether a turn is over: the task has ended, or waits for its caller.
    pub fn is_ending(self) -> bool {
        self.is_terminal() || matches!(self, Self::InputRequired | Self::AuthRequired)
    }

    /// The state as people say it: `completed`, `input-required`.
    pub fn word(self) -> String {
        self.as_str()
            .trim_start_matches("TASK_STATE_")
            .to_lowercase()
            .replace('_', "-")
    }
}

/// Exactly one of `text`, `raw`, `url` and `data` is set in a valid part.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Part {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raw: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Data>,
    #[serde(
        default,
        deserialize_with = "or_default",
        skip_serializing_if = "Map::is_empty"
    )]
    pub metadata: Metadata,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filename: Option<String>,
    #[serde(alias = "media_type", skip_serializing_if = "Option::is_none")]
    pub media_type: Option<String>,
}

impl Part {
    /// A model's thinking, as Google's ADK and kagent mark it.
    pub fn is_thought(&self) -> bool {
        ["adk_thought", "kagent_thought", "thought"]
            .iter()
            .any(|key| self.metadata.get(*key).is_some_and(|flag| flag == true))
    }

    pub fn text(text: impl Into<String>) -> Self {
        Self {
            text: Some(text.into()),
            ..Self::default()
        }
    }
}

/// About what some parts take as JSON, leaving out data that is parsed already.
fn encoded_bytes(parts: &[Part]) -> usize {
    let of_part = |part: &Part| match part {
        Part {
            data: Some(Data::ToolResult(result)),
            ..
        } => result.text.len(),
        Part { text, raw, .. } => text.as_ref().or(raw.as_ref()).map_or(0, String::len),
    };
    parts.iter().map(|part| FRAME_BYTES + of_part(part)).sum()
}

/// What the parts say, without a model's thinking.
pub fn words_of(parts: &[Part]) -> String {
    parts
        .iter()
        .filter(|part| !part.is_thought())
        .filter_map(|part| part.text.as_deref())
        .collect()
}

/// The text parts, joined by `separator`.
pub fn text_of(parts: &[Part], separator: &str) -> String {
    parts
        .iter()
        .filter_map(|part| part.text.as_deref())
        .collect::<Vec<_>>()
        .join(separator)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Message {
    #[serde(alias = "message_id", deserialize_with = "or_default")]
    pub message_id: String,
    #[serde(
        alias = "context_id",
        deserialize_with = "or_default",
        skip_serializing_if = "String::is_empty"
    )]
    pub context_id: String,
    #[serde(
        alias = "task_id",
        deserialize_with = "or_default",
        skip_serializing_if = "String::is_empty"
    )]
    pub task_id: String,
    pub role: Role,
    #[serde(deserialize_with = "or_default")]
    pub parts: Vec<Part>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Map::is_empty")]
    pub metadata: Metadata,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub extensions: Vec<String>,
    #[serde(
        alias = "reference_task_ids",
        deserialize_with = "or_default",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub reference_task_ids: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Artifact {
    #[serde(deserialize_with = "or_default")]
    pub artifact_id: String,
    pub parts: Vec<Part>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub description: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Map::is_empty")]
    pub metadata: Metadata,
}

impl Message {
    /// Google's ADK names itself nowhere, but marks its user's words and its own parts, and introduces other agents' so.
    pub fn is_from_adk(&self) -> bool {
        self.parts.iter().any(|part| {
            part.metadata
                .keys()
                .any(|key| key == "is_user_input" || key.starts_with("adk_"))
                || part
                    .text
                    .as_ref()
                    .is_some_and(|text| text.starts_with("For context:"))
        })
    }

    /// About what it takes as JSON.
    pub fn encoded_bytes(&self) -> usize {
        encoded_bytes(&self.parts)
    }
}

impl Artifact {
    pub fn new(id: &str, parts: Vec<Part>) -> Self {
        Self {
            artifact_id: id.into(),
            parts,
            ..Self::default()
        }
    }

    /// Its text, if it has nothing else but its id.
    pub fn plain_text(&self) -> Option<&str> {
        let [
            Part {
                text: Some(text),
                metadata,
                media_type: None,
                filename: None,
                ..
            },
        ] = &self.parts[..]
        else {
            return None;
        };
        let is_bare = metadata.is_empty()
            && self.metadata.is_empty()
            && self.name.is_empty()
            && self.description.is_empty();
        is_bare.then_some(text)
    }

    /// What has been written since `earlier`, if that is all that differs.
    fn continuation_of(&self, earlier: &Self) -> Option<Self> {
        let ((last, before), (old_last, old_before)) =
            (self.parts.split_last()?, earlier.parts.split_last()?);
        let more = last.text.as_deref()?.strip_prefix(old_last.text.as_deref()?)?;
        let part = Part {
            metadata: last.metadata.clone(),
            ..Part::text(more)
        };
        (before == old_before && last.metadata == old_last.metadata)
            .then(|| Self::new(&self.artifact_id, vec![part]))
    }

    /// A chunk's first text goes on from the last one. Its other parts stay apart.
    fn append(&mut self, parts: Vec<Part>) {
        let mut parts = parts.into_iter().peekable();
        if let Some(last) = self.parts.last_mut()
            && let Some(Part { text: Some(more), .. }) = parts.next_if(|first| {
                first.text.is_some() && last.text.is_some() && first.is_thought() == last.is_thought()
            })
        {
            last.text.get_or_insert_default().push_str(&more);
        }
        self.parts.extend(parts);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskStatus {
    pub state: TaskState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Message>,
    #[serde(deserialize_with = "timestamp")]
    pub timestamp: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Task {
    pub id: String,
    #[serde(deserialize_with = "or_default")]
    pub context_id: String,
    pub status: TaskStatus,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub artifacts: Vec<Artifact>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Message>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Map::is_empty")]
    pub metadata: Metadata,
}

impl Task {
    /// Keeps at most the latest `length` messages; `None` keeps them all.
    pub fn with_history(mut self, length: Option<usize>) -> Self {
        let surplus = length.map_or(0, |length| self.history.len().saturating_sub(length));
        self.history.drain(..surplus);
        self
    }

    /// About what it takes as JSON.
    pub fn encoded_bytes(&self) -> usize {
        let history = self.history.iter().map(|message| &message.parts);
        history
            .chain(self.artifacts.iter().map(|artifact| &artifact.parts))
            .map(|parts| encoded_bytes(parts))
            .sum()
    }

    /// A message of the agent's in this task.
    pub fn message(&self, parts: Vec<Part>) -> Message {
        Message {
            message_id: uuid::Uuid::now_v7().to_string(),
            context_id: self.context_id.clone(),
            task_id: self.id.clone(),
            role: Role::Agent,
            parts,
            ..Message::default()
        }
    }

    /// Follows an event of the task's stream.
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Task(task) => *self = task,
            Event::Message(message) => self.status.message = Some(message),
            Event::StatusUpdate(update) => {
                self.id = update.task_id;
                self.context_id = update.context_id;
                self.status = update.status;
                self.metadata.extend(update.metadata);
            }
            Event::ArtifactUpdate(update) => self.put_artifact(update.artifact, update.append),
        }
    }

    /// The smallest update that gives the task this artifact. `None` if it has it.
    pub fn update_to(&self, artifact: Artifact) -> Option<ArtifactUpdate> {
        let known = self
            .artifacts
            .iter()
            .find(|known| known.artifact_id == artifact.artifact_id);
        // A server may keep apart the chunks that are joined here.
        let is_same = |known: &Artifact| {
            known.parts == artifact.parts
                || ([known, &artifact]
                    .iter()
                    .flat_map(|it| &it.parts)
                    .all(|part| part.text.is_some())
                    && words_of(&known.parts) == words_of(&artifact.parts))
        };
        if known.is_some_and(is_same) {
            return None;
        }
        let more = known.and_then(|known| artifact.continuation_of(known));
        Some(ArtifactUpdate {
            task_id: self.id.clone(),
            context_id: self.context_id.clone(),
            append: more.is_some(),
            artifact: more.unwrap_or(artifact),
            last_chunk: false,
        })
    }

    pub fn put_artifact(&mut self, artifact: Artifact, append: bool) {
        match self
            .artifacts
            .iter_mut()
            .find(|known| known.artifact_id == artifact.artifact_id)
        {
            Some(known) if append => known.append(artifact.parts),
            Some(known) => *known = artifact,
            None => self.artifacts.push(artifact),
        }
    }

    pub fn status_update(&self) -> StatusUpdate {
        StatusUpdate {
            task_id: self.id.clone(),
            context_id: self.context_id.clone(),
            status: self.status.clone(),
            metadata: self.metadata.clone(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct StatusUpdate {
    pub task_id: String,
    #[serde(deserialize_with = "or_default")]
    pub context_id: String,
    pub status: TaskStatus,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Map::is_empty")]
    pub metadata: Metadata,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ArtifactUpdate {
    pub task_id: String,
    #[serde(deserialize_with = "or_default")]
    pub context_id: String,
    pub artifact: Artifact,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "std::ops::Not::not")]
    pub append: bool,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "std::ops::Not::not")]
    pub last_chunk: bool,
}

/// An item of a stream, or the result of `SendMessage`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    Task(Task),
    Message(Message),
    StatusUpdate(StatusUpdate),
    ArtifactUpdate(ArtifactUpdate),
}

impl Event {
    /// About what it takes as JSON.
    pub fn encoded_bytes(&self) -> usize {
        match self {
            Self::Task(task) => task.encoded_bytes(),
            Self::Message(message) => message.encoded_bytes(),
            Self::StatusUpdate(update) => update.status.message.as_ref().map_or(0, Message::encoded_bytes),
            Self::ArtifactUpdate(update) => encoded_bytes(&update.artifact.parts),
        }
    }
}
