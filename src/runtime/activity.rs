//! Tool calls and results as clients see them: data parts, in the shape that kagent's clients read.

use serde_json::{Value, json};

use crate::{
    a2a::{Part, extensions::PART_TYPE},
    conversation::{ToolCall, ToolResult},
};

pub(super) fn calls(calls: &[ToolCall]) -> Vec<Part> {
    calls
        .iter()
        .map(|call| part("function_call", json!({"id": call.id, "name": call.name, "args": call.arguments})))
        .collect()
}

pub(super) fn result(result: &ToolResult) -> Vec<Part> {
    let object = serde_json::from_str(&result.text).ok().map(Value::Object);
    let response = object.unwrap_or_else(|| json!({"result": result.text}));
    vec![part("function_response", json!({"id": result.call_id, "name": result.name, "response": response}))]
}

fn part(kind: &str, data: Value) -> Part {
    Part {
        data: Some(data),
        metadata: [(PART_TYPE.into(), kind.into())].into_iter().collect(),
        ..Part::default()
    }
}
