//! A turn's spans, in OpenTelemetry's GenAI conventions.

use std::{sync::Arc, time::SystemTime};

use opentelemetry::{
    Context, KeyValue,
    trace::{SpanBuilder, SpanKind, Status, TraceContextExt},
};

use super::{
    outcome::TurnOutcome,
    round::{Stage, ToolStep},
};
use crate::{
    a2a::{Task, TaskState},
    accounting::{Call, Outcome, Spend},
    api::{ModelConfigSpec, Provider},
    runtime::config::Config,
    telemetry::traces::{self, Exporter},
};

/// A span, or with no exporter the caller's, which an agent still passes on.
#[derive(Clone)]
pub(super) struct Span(Context);

impl Span {
    pub fn trace_parent(&self) -> Option<String> {
        self.0
            .has_active_span()
            .then(|| traces::trace_parent(&self.0))
            .flatten()
    }

    pub fn end_tool(self, step: &ToolStep) {
        let has_failed = matches!(step.stage, Stage::Done { is_error: true, .. });
        self.end(has_failed.then(|| "ToolError".into()), || {
            vec![
                KeyValue::new("gen_ai.tool.name", step.call.name.clone()),
                KeyValue::new("gen_ai.tool.call.id", step.call.id.clone()),
            ]
        });
    }

    fn end(&self, error: Option<String>, attributes: impl FnOnce() -> Vec<KeyValue>) {
        let span = self.0.span();
        if span.is_recording() {
            span.set_attributes(attributes());
            if let Some(error) = error {
                span.set_attribute(KeyValue::new("error.type", error));
                span.set_status(Status::error(""));
            }
            span.end();
        }
    }
}

pub(super) struct TurnTrace {
    /// With the conversation's id, which every span has.
    exporter: Option<(Arc<Exporter>, String)>,
    own: Span,
}

impl TurnTrace {
    /// The parent is the first of `parents` that is a valid `traceparent`.
    pub fn begin(config: &Config, task: &Task, parents: [Option<&str>; 2]) -> Self {
        let parent = parents
            .into_iter()
            .flatten()
            .map(traces::read_trace_parent)
            .find(Context::has_active_span);
        let exporter = config
            .exporter
            .clone()
            .map(|exporter| (exporter, task.context_id.clone()));
        let mut trace = Self {
            exporter,
            own: Span(parent.unwrap_or_default()),
        };
        trace.own = trace.child("invoke_agent", &config.bundle.name, |span| {
            span.with_kind(SpanKind::Server)
        });
        trace
    }

    pub fn trace_parent(&self) -> Option<String> {
        self.own.trace_parent()
    }

    /// Whether the turn is exported, or nothing says that it is not.
    pub fn is_sampled(&self) -> bool {
        !self.own.0.has_active_span() || self.own.0.span().span_context().is_sampled()
    }

    /// To the trace that a container is given.
    pub fn link(&self, trace_parent: &str) {
        let span = self.own.0.span();
        if span.is_recording() {
            span.add_link(
                traces::read_trace_parent(trace_parent)
                    .span()
                    .span_context()
                    .clone(),
                Vec::new(),
            );
        }
    }

    pub fn begin_tool(&self, name: &str) -> Span {
        self.child("execute_tool", name, |span| span)
    }

    pub fn add_call(&self, model: &ModelConfigSpec, call: &Call, max_tokens: u64, error: Option<String>) {
        let span = self.child("chat", &model.model, |span| {
            span.with_kind(SpanKind::Client)
                .with_start_time(SystemTime::try_from(call.opened_at).unwrap_or(SystemTime::UNIX_EPOCH))
        });
        span.end(error, || {
            let mut attributes = usage(&call.spent.spend);
            attributes.extend([
                KeyValue::new("gen_ai.provider.name", provider_name(model.provider)),
                KeyValue::new("gen_ai.request.model", model.model.to_string()),
                KeyValue::new("gen_ai.request.max_tokens", max_tokens as i64),
                KeyValue::new("gen_ai.response.model", call.spent.model.clone()),
            ]);
            attributes
        });
    }

    /// `incurred` is the whole task's, with all that it delegated.
    pub fn end(
        &self,
        config: &Config,
        task_id: &str,
        state: TaskState,
        outcome: &TurnOutcome,
        incurred: &Spend,
    ) {
        let has_failed = matches!(
            outcome,
            TurnOutcome::Over {
                outcome: Outcome::Failed | Outcome::Rejected,
                ..
            }
        );
        let error = outcome
            .reason()
            .filter(|_| has_failed)
            .map(|reason| format!("{reason:?}"));
        self.own.end(error, || {
            let bundle = &config.bundle;
            let mut attributes = usage(incurred);
            attributes.extend([
                KeyValue::new(
                    "gen_ai.provider.name",
                    provider_name(config.first_model().provider),
                ),
                KeyValue::new("gen_ai.agent.name", bundle.name.clone()),
                KeyValue::new("gen_ai.agent.id", format!("{}/{}", bundle.namespace, bundle.name)),
                KeyValue::new("cardinal.task.id", task_id.to_owned()),
                KeyValue::new("cardinal.task.state", state.word()),
            ]);
            attributes
        });
    }

    fn child(
        &self,
        operation: &'static str,
        object: &str,
        adjust: impl FnOnce(SpanBuilder) -> SpanBuilder,
    ) -> Span {
        let Some((exporter, conversation)) = &self.exporter else {
            return self.own.clone();
        };
        let builder = SpanBuilder::from_name(format!("{operation} {object}")).with_attributes([
            KeyValue::new("gen_ai.operation.name", operation),
            KeyValue::new("gen_ai.conversation.id", conversation.clone()),
        ]);
        let span = adjust(builder).start_with_context(exporter.tracer(), &self.own.0);
        Span(self.own.0.with_span(span))
    }
}

fn usage(
    Spend {
        tokens,
        cost,
        unreported_calls,
        ..
    }: &Spend,
) -> Vec<KeyValue> {
    let count = |name, count: u64| KeyValue::new(name, i64::try_from(count).unwrap_or(i64::MAX));
    let mut attributes = Vec::new();
    // An unknown is never shown as zero.
    if tokens.total_tokens > 0 || *unreported_calls == 0 {
        attributes.push(count("gen_ai.usage.input_tokens", tokens.input_tokens));
        attributes.push(count("gen_ai.usage.output_tokens", tokens.generated()));
    }
    for (name, part) in [
        ("gen_ai.usage.reasoning.output_tokens", tokens.reasoning_tokens),
        ("gen_ai.usage.cache_read.input_tokens", tokens.cached_input_tokens),
        (
            "gen_ai.usage.cache_creation.input_tokens",
            tokens.cache_write_tokens,
        ),
        ("cardinal.usage.unreported_calls", *unreported_calls),
    ] {
        if part > 0 {
            attributes.push(count(name, part));
        }
    }
    if let Some(cost) = cost {
        let source = serde_json::json!(cost.source)
            .as_str()
            .unwrap_or_default()
            .to_owned();
        attributes.push(KeyValue::new("gen_ai.usage.cost.amount", cost.amount.to_f64()));
        attributes.push(KeyValue::new("gen_ai.usage.cost.currency", cost.currency.clone()));
        attributes.push(KeyValue::new("gen_ai.usage.cost.source", source));
    }
    attributes
}

fn provider_name(provider: Provider) -> &'static str {
    match provider {
        Provider::OpenAI => "openai",
        Provider::AzureOpenAI => "azure.ai.openai",
        Provider::Anthropic => "anthropic",
        Provider::Gemini => "gcp.gemini",
        Provider::VertexAI => "gcp.vertex_ai",
        Provider::Bedrock => "aws.bedrock",
        Provider::Ollama => "ollama",
    }
}
