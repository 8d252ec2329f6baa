//! A2A 0.3, as a translation of JSON: `down` is from 1.0, and `up` is to it. The server and the
//! client use the same functions in opposite directions. What is malformed passes through, for the
//! 1.0 types to refuse.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::{ArtifactUpdate, Event, Message, Task};

pub const EXTENSIONS_HEADER: &str = "x-a2a-extensions";

/// Each 1.0 method that 0.3 has, and its name there.
const METHODS: [(&str, &str); 10] = [
    ("SendMessage", "message/send"),
    ("SendStreamingMessage", "message/stream"),
    ("GetTask", "tasks/get"),
    ("CancelTask", "tasks/cancel"),
    ("SubscribeToTask", "tasks/resubscribe"),
    (
        "CreateTaskPushNotificationConfig",
        "tasks/pushNotificationConfig/set",
    ),
    (
        "GetTaskPushNotificationConfig",
        "tasks/pushNotificationConfig/get",
    ),
    (
        "ListTaskPushNotificationConfigs",
        "tasks/pushNotificationConfig/list",
    ),
    (
        "DeleteTaskPushNotificationConfig",
        "tasks/pushNotificationConfig/delete",
    ),
    ("GetExtendedAgentCard", "agent/getAuthenticatedExtendedCard"),
];
const EVENTS: [(&str, &str); 4] = [
    ("task", "task"),
    ("message", "message"),
    ("statusUpdate", "status-update"),
    ("artifactUpdate", "artifact-update"),
];

pub fn method_up(name: &str) -> Option<&'static str> {
    METHODS.iter().find(|(_, old)| *old == name).map(|(new, _)| *new)
}

pub fn method_down(name: &str) -> Option<&'static str> {
    METHODS.iter().find(|(new, _)| *new == name).map(|(_, old)| *old)
}

/// `method` is the 1.0 name.
pub fn params_up(method: &str, mut params: Value) -> Value {
    let Some(fields) = params.as_object_mut() else {
        return params;
    };
    if let Some(message) = fields.get_mut("message") {
        up(message);
    }
    if let Some(Value::Object(configuration)) = fields.get_mut("configuration") {
        let is_detached = configuration
            .remove("blocking")
            .is_some_and(|blocking| blocking == false);
        configuration.insert("returnImmediately".into(), is_detached.into());
        configuration.retain(|name, value| name != "historyLength" || value != 0);
        let push = configuration.remove("pushNotificationConfig");
        configuration.extend(push.map(|push| ("taskPushNotificationConfig".into(), push_up(push))));
    }
    match method {
        "CreateTaskPushNotificationConfig" => {
            let mut config = push_up(params["pushNotificationConfig"].take());
            config
                .as_object_mut()
                .map(|config| config.insert("taskId".into(), params["taskId"].take()));
            config
        }
        _ if method.contains("Push") => {
            json!({"taskId": params["id"], "id": params["pushNotificationConfigId"]})
        }
        // In 0.3, a history length of 0 sets no limit.
        _ if params["historyLength"] == 0 => json!({"id": params["id"]}),
        _ => params,
    }
}

pub fn params_down(mut params: Value) -> Value {
    if let Some(message) = params.get_mut("message") {
        down(message, "message");
        params["configuration"] = json!({"blocking": params["configuration"]["returnImmediately"] != true});
    }
    params
}

pub fn result_down(method: &str, mut result: Value) -> Value {
    match method {
        "CreateTaskPushNotificationConfig" | "GetTaskPushNotificationConfig" => push_down(result),
        "ListTaskPushNotificationConfigs" => items(result.get_mut("configs"))
            .map(|config| push_down(config.take()))
            .collect(),
        "DeleteTaskPushNotificationConfig" => Value::Null,
        _ => event_down(result),
    }
}

/// Rewrites the history a message at a time, as all its tool results would not fit in memory parsed.
pub fn task_down(mut task: Task) -> impl Serialize {
    #[derive(Serialize)]
    struct Whole {
        #[serde(flatten)]
        rest: Value,
        #[serde(serialize_with = "each_down", skip_serializing_if = "Vec::is_empty")]
        history: Vec<Message>,
    }
    fn each_down<S: Serializer>(history: &[Message], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(
            history
                .iter()
                .map(|message| event_down(json!({"message": message}))),
        )
    }
    let history = std::mem::take(&mut task.history);
    Whole {
        rest: event_down(json!({"task": task})),
        history,
    }
}

/// Chunks of text are nearly all of a stream, so they skip the rewriting.
pub fn text_chunk_down(event: &Event) -> Option<impl Serialize> {
    #[derive(Serialize)]
    #[serde(tag = "kind", rename = "artifact-update", rename_all = "camelCase")]
    struct Update<'a> {
        task_id: &'a str,
        context_id: &'a str,
        artifact: Artifact<'a>,
        append: bool,
        last_chunk: bool,
    }
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Artifact<'a> {
        artifact_id: &'a str,
        parts: [Text<'a>; 1],
    }
    #[derive(Serialize)]
    #[serde(tag = "kind", rename = "text")]
    struct Text<'a> {
        text: &'a str,
    }
    let Event::ArtifactUpdate(ArtifactUpdate {
        task_id,
        context_id,
        artifact,
        append,
        last_chunk,
    }) = event
    else {
        return None;
    };
    let text = artifact.plain_text()?;
    let artifact = Artifact {
        artifact_id: &artifact.artifact_id,
        parts: [Text { text }],
    };
    Some(Update {
        task_id,
        context_id,
        artifact,
        append: *append,
        last_chunk: *last_chunk,
    })
}

/// Unwraps an event, and gives it its `kind`.
pub fn event_down(mut event: Value) -> Value {
    let Some((mut inner, kind)) = EVENTS
        .iter()
        .find_map(|(wrapper, kind)| Some((event.get_mut(wrapper)?.take(), *kind)))
    else {
        return event;
    };
    down(&mut inner, kind);
    if kind == "status-update" {
        inner["final"] = (inner["status"]["state"] != "working").into();
    }
    inner
}

/// What is 1.0 already, in whole or in part, stays so.
pub fn event_up(mut event: Value) -> Value {
    let is_wrapped = |(wrapper, _): &&(&str, &str)| event["kind"].is_null() && event[wrapper].is_object();
    let wrapper = match EVENTS.iter().find(is_wrapped) {
        Some((wrapper, _)) => {
            event = event[wrapper].take();
            *wrapper
        }
        None => match EVENTS.iter().find(|(_, kind)| event["kind"] == *kind) {
            Some((wrapper, _)) => wrapper,
            None if event["artifact"].is_object() => "artifactUpdate",
            None if event["parts"].is_array() => "message",
            None if event["id"].is_null() && event["taskId"].is_string() => "statusUpdate",
            None => "task",
        },
    };
    up(&mut event);
    json!({wrapper: event})
}

fn items(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

/// Visits the objects of the protocol inside one, each with its 0.3 `kind`. Metadata and data are
/// the user's, and are left alone.
fn each_inner(object: &mut Map<String, Value>, mut visit: impl FnMut(&mut Value, &str)) {
    for (name, value) in object {
        match name.as_str() {
            "status" | "artifact" => visit(value, ""),
            "message" => visit(value, "message"),
            "history" => items(Some(value)).for_each(|message| visit(message, "message")),
            "artifacts" => items(Some(value)).for_each(|artifact| visit(artifact, "")),
            _ => {}
        }
    }
}

fn down(value: &mut Value, kind: &str) {
    let Some(object) = value.as_object_mut() else {
        return;
    };
    each_inner(object, down);
    items(object.get_mut("parts"))
        .filter_map(Value::as_object_mut)
        .for_each(part_down);
    for (field, prefix) in [("state", "TASK_STATE_"), ("role", "ROLE_")] {
        if let Some(Value::String(name)) = object.get_mut(field) {
            *name = name.trim_start_matches(prefix).to_lowercase().replace('_', "-");
        }
    }
    object.extend((!kind.is_empty()).then(|| ("kind".into(), kind.into())));
}

fn up(value: &mut Value) {
    let Some(object) = value.as_object_mut() else {
        return;
    };
    each_inner(object, |inner, _| up(inner));
    items(object.get_mut("parts"))
        .filter_map(Value::as_object_mut)
        .for_each(part_up);
    for (field, prefix) in [("state", "TASK_STATE_"), ("role", "ROLE_")] {
        if let Some(Value::String(name)) = object.get_mut(field)
            && !name.starts_with(prefix)
        {
            *name = format!(
                "{prefix}{}",
                name.replace("unknown", "unspecified")
                    .to_uppercase()
                    .replace('-', "_")
            );
        }
    }
}

const FILE_FIELDS: [(&str, &str); 4] = [
    ("raw", "bytes"),
    ("url", "uri"),
    ("filename", "name"),
    ("mediaType", "mimeType"),
];

fn part_down(part: &mut Map<String, Value>) {
    let file: Map<_, _> = FILE_FIELDS
        .iter()
        .filter_map(|(new, old)| Some((old.to_string(), part.remove(*new)?)))
        .collect();
    let kind = ["text", "data"]
        .into_iter()
        .find(|kind| part.contains_key(*kind))
        .unwrap_or("file");
    match part.get_mut("data") {
        // 0.3's data is always an object.
        Some(data) if !data.is_object() => *data = json!({"value": data.take()}),
        _ => part.extend((kind == "file").then(|| ("file".into(), file.into()))),
    }
    part.insert("kind".into(), kind.into());
}

fn part_up(part: &mut Map<String, Value>) {
    if let Some(Value::Object(mut file)) = part.remove("file") {
        part.extend(
            FILE_FIELDS
                .iter()
                .filter_map(|(new, old)| Some((new.to_string(), file.remove(*old)?))),
        );
    }
}

fn push_up(mut config: Value) -> Value {
    if let Some(Value::Object(authentication)) = config.get_mut("authentication") {
        let scheme = authentication
            .remove("schemes")
            .and_then(|schemes| schemes.get(0).cloned());
        authentication.insert("scheme".into(), scheme.unwrap_or_default());
    }
    config
}

fn push_down(mut config: Value) -> Value {
    if let Some(Value::Object(authentication)) = config.get_mut("authentication") {
        let scheme = authentication.remove("scheme");
        authentication.insert("schemes".into(), scheme.into_iter().collect());
    }
    json!({"taskId": config.as_object_mut().and_then(|config| config.remove("taskId")), "pushNotificationConfig": config})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::a2a::Event;

    #[test]
    fn a_task_survives_the_round_trip_and_its_data_is_not_touched() {
        let data =
            json!({"state": "TASK_STATE_X", "role": "ROLE_Y", "parts": [{"text": "t"}], "message": {}});
        let parts = json!([{"text": "a"}, {"data": data}, {"raw": "AA==", "filename": "f", "mediaType": "image/png"}, {"url": "https://a/b"}]);
        let message = json!({"messageId": "m", "role": "ROLE_AGENT", "parts": parts, "metadata": data});
        let status = json!({"state": "TASK_STATE_INPUT_REQUIRED", "message": message, "timestamp": "2030-01-01T00:00:00Z"});
        let event = json!({"task": {"id": "t", "contextId": "c", "status": status, "history": [message], "artifacts": [{"artifactId": "a", "parts": parts}]}});
        let old = event_down(event.clone());
        assert_eq!(
            [&old["kind"], &old["status"]["state"], &old["history"][0]["role"]],
            ["task", "input-required", "agent"]
        );
        assert_eq!(
            old["artifacts"][0]["parts"][2],
            json!({"kind": "file", "file": {"bytes": "AA==", "name": "f", "mimeType": "image/png"}})
        );
        assert_eq!(
            (
                &old["history"][0]["parts"][1]["data"],
                &old["history"][0]["metadata"]
            ),
            (&data, &data)
        );
        assert_eq!(
            json!(serde_json::from_value::<Event>(event_up(old)).unwrap()),
            event
        );
    }
}
