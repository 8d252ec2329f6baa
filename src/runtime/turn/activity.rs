//! Tool calls and results as clients see them: data parts, in the shape that kagent's clients read.

use serde_json::json;

use super::state::TurnState;
use crate::{
    a2a::{
        Data, Part,
        extensions::{DELEGATION, DelegationSummary, FUNCTION_CALL, FUNCTION_RESPONSE, PART_TYPE},
    },
    conversation::{Message, ToolCall, ToolResult},
    runtime::stream::{Activity, TaskStream},
};

pub(super) fn calls(calls: &[ToolCall]) -> Activity {
    let data =
        |call: &ToolCall| Data::shallow(json!({"id": call.id, "name": call.name, "args": call.arguments}));
    Activity {
        key: format!("calls {}", calls.first().map_or("", |call| &call.id)),
        parts: calls.iter().map(|call| part(FUNCTION_CALL, data(call))).collect(),
    }
}

pub(super) fn result(result: &ToolResult, delegation: Option<&DelegationSummary>) -> Activity {
    let mut part = part(FUNCTION_RESPONSE, Data::ToolResult(result.clone()));
    part.metadata
        .extend(delegation.map(|summary| (DELEGATION.into(), json!(summary))));
    Activity {
        key: format!("result {}", result.call_id),
        parts: vec![part],
    }
}

/// Shows what the task's checkpoints have beyond its stored history.
pub(super) fn replay(stream: &TaskStream, own: &[Message], state: &TurnState) {
    let show_result =
        |outcome: &ToolResult| stream.show(result(outcome, state.delegations.get(&outcome.call_id)));
    for message in own.iter().skip(state.shown_messages) {
        match message {
            Message::User { .. } => {}
            Message::Tool(outcome) => show_result(outcome),
            Message::Assistant {
                text, calls: made, ..
            } => {
                if !text.trim().is_empty() {
                    stream.append(text, true);
                }
                stream.show(calls(made));
            }
        }
    }
    state.round.results().for_each(|outcome| show_result(&outcome));
}

fn part(kind: &str, data: Data) -> Part {
    Part {
        data: Some(data),
        metadata: [(PART_TYPE.into(), kind.into())].into_iter().collect(),
        ..Part::default()
    }
}
