//! Replies as protobuf messages, by way of ProtoJSON.

use a2a_pb::protojson as pb;
use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint, message},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Result;

use super::methods::Payload;
use crate::a2a::{ArtifactUpdate, Event, Part, Task};

/// The field of a task in `SendMessageResponse`, `StreamResponse` and `ListTasksResponse`.
const TASK_FIELD: u32 = 1;
const HISTORY_FIELD: u32 = 5;

pub fn append(buffer: &mut Vec<u8>, payload: Payload) -> Result<()> {
    match payload {
        Payload::Task(task) => append_task(buffer, task),
        Payload::Event(Event::Task(task)) => append_task_field(buffer, task),
        Payload::List(mut page) => {
            page.tasks
                .drain(..)
                .try_for_each(|task| append_task_field(buffer, task))?;
            append_as::<pb::ListTasksResponse>(buffer, page)
        }
        Payload::Event(Event::ArtifactUpdate(update)) if update.artifact.plain_text().is_some() => {
            text_chunk(update).encode_raw(buffer);
            Ok(())
        }
        Payload::Event(event) => append_as::<pb::StreamResponse>(buffer, event),
        Payload::Push(config) => append_as::<pb::TaskPushNotificationConfig>(buffer, config),
        Payload::Pushes { .. } => append_as::<pb::ListTaskPushNotificationConfigsResponse>(buffer, payload),
        Payload::Empty {} => Ok(()),
    }
}

fn convert<Out: DeserializeOwned>(value: impl Serialize) -> Result<Out> {
    serde_json::from_value(serde_json::to_value(value)?)
}

fn append_as<Out: Message + DeserializeOwned>(buffer: &mut Vec<u8>, value: impl Serialize) -> Result<()> {
    convert::<Out>(value).map(|message| message.encode_raw(buffer))
}

/// The history goes a message at a time, as all its tool results would not fit in memory parsed.
fn append_task(buffer: &mut Vec<u8>, mut task: Task) -> Result<()> {
    let history = std::mem::take(&mut task.history);
    append_as::<pb::Task>(buffer, task)?;
    for entry in history {
        message::encode(HISTORY_FIELD, &convert::<pb::Message>(entry)?, buffer);
    }
    Ok(())
}

fn append_task_field(buffer: &mut Vec<u8>, task: Task) -> Result<()> {
    let start = buffer.len();
    append_task(buffer, task)?;
    let mut prefix = Vec::new();
    encode_key(TASK_FIELD, WireType::LengthDelimited, &mut prefix);
    encode_varint((buffer.len() - start) as u64, &mut prefix);
    buffer.splice(start..start, prefix);
    Ok(())
}

/// Chunks of text are nearly all of a stream, so they skip the JSON.
fn text_chunk(update: ArtifactUpdate) -> pb::StreamResponse {
    let ArtifactUpdate {
        task_id,
        context_id,
        artifact,
        append,
        last_chunk,
    } = update;
    let part = |part: Part| pb::Part {
        content: part.text.map(pb::part::Content::Text),
        ..Default::default()
    };
    let parts = artifact.parts.into_iter().map(part).collect();
    let artifact = Some(pb::Artifact {
        artifact_id: artifact.artifact_id,
        parts,
        ..Default::default()
    });
    let update = pb::TaskArtifactUpdateEvent {
        task_id,
        context_id,
        artifact,
        append,
        last_chunk,
        metadata: None,
    };
    pb::StreamResponse {
        payload: Some(pb::stream_response::Payload::ArtifactUpdate(update)),
    }
}
