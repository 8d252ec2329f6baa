//! What the log, the metrics and the trace say of one tool call. Arguments stay out, as they may be confidential.

use tokio::time::Instant;

use crate::{
    runtime::turn::{
        context::TurnContext,
        round::{Stage, ToolStep},
        state::TurnState,
        trace::Span,
    },
    tools::Target,
};

/// Whether it is known what became of a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Certainty {
    Known,
    Unknown,
}

pub(super) struct CallRecord {
    span: Span,
    started: Instant,
}

impl CallRecord {
    pub fn begin(context: &TurnContext, step: &ToolStep) -> Self {
        Self {
            span: context.trace().begin_tool(&step.call.name),
            started: Instant::now(),
        }
    }

    pub fn trace_parent(&self) -> Option<String> {
        self.span.trace_parent()
    }

    pub fn end(self, context: &TurnContext, step: &ToolStep, certainty: Certainty) {
        let outcome = match step.stage {
            _ if certainty == Certainty::Unknown => "unknown",
            Stage::Done { is_error: false, .. } => "ok",
            Stage::Done { is_error: true, .. } => "error",
            _ => "paused",
        };
        let duration = self.started.elapsed();
        let (tool, source) = names(step);
        tracing::info!(
            task = context.task_id(),
            tool,
            source,
            outcome,
            duration_ms = duration.as_millis() as u64,
            "tool call ended"
        );
        context
            .services()
            .metrics
            .count_tool_call(&step.call.name, outcome, duration);
        self.span.end_tool(step);
    }
}

/// Logs who caused and who approved a call, when it starts.
pub(super) fn start_log(context: &TurnContext, state: &TurnState, step: &ToolStep) -> impl FnOnce() + use<> {
    let task = context.task_id().to_owned();
    let caller = context.stream().caller().to_owned();
    let on_behalf_of = state.on_behalf_of.clone();
    let [tool, source] = <[&str; 2]>::from(names(step)).map(String::from);
    let approved_by = match &step.stage {
        Stage::Approved { by } => Some(by.clone()),
        _ => None,
    };
    move || tracing::info!(task, tool, source, caller, on_behalf_of, approved_by, "tool call")
}

/// The tool's own name, and its server's.
fn names(step: &ToolStep) -> (&str, &str) {
    match &step.target {
        Some(Target::Mcp { server, tool, .. }) => (tool, server),
        _ => (&step.call.name, "agent"),
    }
}
