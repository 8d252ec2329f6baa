//! A turn's spans, in OpenTelemetry's GenAI conventions.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{turn::Turn, verdict::Verdict, work::Stage};
use crate::{
    a2a::TaskState,
    accounting::{Call, Outcome, Spend},
    api::{ModelConfigSpec, Provider},
    model::Response,
    telemetry::traces::{Kind, Span, SpanContext},
};

#[derive(Clone, Copy)]
pub(super) struct Trace {
    own: SpanContext,
    parent: Option<SpanContext>,
    started: Timestamp,
}

impl Turn {
    /// A turn whose request names no parent goes on in the trace of the task's last.
    pub fn join_trace(&mut self, header: Option<&str>) {
        let parent =
            header.and_then(|header| header.parse().ok()).or_else(|| self.work.trace.as_ref()?.parse().ok());
        let own = match &self.config.exporter {
            Some(exporter) => Some(
                parent.map_or_else(|| SpanContext::root(exporter.settings.sample_ratio), SpanContext::child),
            ),
            // An agent that exports nothing still passes its caller's trace on.
            None => parent,
        };
        self.trace = own.map(|own| Trace { own, parent, started: Timestamp::now() });
        self.work.trace = own.map(|own| own.to_string());
    }

    /// The context for a span of the turn's own.
    pub fn inner_span(&self) -> Option<SpanContext> {
        self.trace.map(|trace| if self.config.exporter.is_some() { trace.own.child() } else { trace.own })
    }

    pub fn trace_call(
        &self,
        model: &ModelConfigSpec,
        call: &Call,
        max_tokens: u64,
        response: &Result<Response, Verdict>,
    ) {
        self.record(self.inner_span(), Kind::Client, call.opened_at, || {
            let error = match response {
                Ok(Ok(_)) => None,
                Ok(Err(failure)) => Some(format!("{:?}", failure.kind)),
                Err(_) => Some("Stopped".into()),
            };
            let mut attributes = usage(&call.spent.spend);
            attributes["gen_ai.provider.name"] = provider_name(model.provider).into();
            attributes["gen_ai.request.model"] = model.model.0.as_str().into();
            attributes["gen_ai.request.max_tokens"] = max_tokens.into();
            attributes["gen_ai.response.model"] = call.spent.model.as_str().into();
            attributes["error.type"] = error.into();
            ("chat", model.model.to_string(), attributes)
        });
    }

    pub fn trace_tool(&self, index: usize, context: Option<SpanContext>, started: Timestamp) {
        self.record(context, Kind::Internal, started, || {
            let step = &self.work.round[index];
            let error = matches!(step.stage, Stage::Done { is_error: true, .. }).then_some("ToolError");
            let attributes = json!({"gen_ai.tool.name": step.call.name, "gen_ai.tool.call.id": step.call.id, "error.type": error});
            ("execute_tool", step.call.name.clone(), attributes)
        });
    }

    /// Its usage is the ending's `incurred`: the whole task, with all that it delegated.
    pub fn trace_ending(&self, verdict: &Verdict, state: TaskState) {
        let Some(trace) = self.trace else { return };
        self.record(Some(trace.own), Kind::Server, trace.started, || {
            let (bundle, mut attributes) = (&self.config.bundle, usage(&self.incurred().spend));
            let has_failed =
                matches!(verdict, Verdict::Over { outcome: Outcome::Failed | Outcome::Rejected, .. });
            attributes["gen_ai.provider.name"] = provider_name(self.config.first_model().provider).into();
            attributes["gen_ai.agent.name"] = bundle.name.as_str().into();
            attributes["gen_ai.agent.id"] = format!("{}/{}", bundle.namespace, bundle.name).into();
            attributes["cardinal.task.id"] = self.task_id().into();
            attributes["cardinal.task.state"] = state.word().into();
            attributes["error.type"] = json!(verdict.reason().filter(|_| has_failed));
            ("invoke_agent", bundle.name.clone(), attributes)
        });
    }

    /// `describe` gives the operation, what it is done with, and the attributes.
    fn record(
        &self,
        context: Option<SpanContext>,
        kind: Kind,
        started: Timestamp,
        describe: impl FnOnce() -> (&'static str, String, Value),
    ) {
        let (Some(exporter), Some(trace), Some(context)) =
            (&self.config.exporter, self.trace, context.filter(|it| it.is_sampled))
        else {
            return;
        };
        let (operation, object, mut attributes) = describe();
        attributes["gen_ai.operation.name"] = operation.into();
        attributes["gen_ai.conversation.id"] = self.live.started.task.context_id.as_str().into();
        let parent = if context == trace.own { trace.parent } else { Some(trace.own) };
        exporter.record(Span {
            name: format!("{operation} {object}"),
            kind,
            context,
            parent,
            started,
            attributes,
        });
    }
}

fn usage(Spend { tokens, cost, unreported_calls, .. }: &Spend) -> Value {
    // An unknown is never shown as zero.
    let known = |count: u64| (tokens.total_tokens > 0 || *unreported_calls == 0).then_some(count);
    let any = |count: u64| (count > 0).then_some(count);
    json!({
        "gen_ai.usage.input_tokens": known(tokens.input_tokens),
        "gen_ai.usage.output_tokens": known(tokens.generated()),
        "gen_ai.usage.reasoning.output_tokens": any(tokens.reasoning_tokens),
        "gen_ai.usage.cache_read.input_tokens": any(tokens.cached_input_tokens),
        "gen_ai.usage.cache_creation.input_tokens": any(tokens.cache_write_tokens),
        "gen_ai.usage.cost.amount": cost.as_ref().map(|cost| cost.amount.to_f64()),
        "gen_ai.usage.cost.currency": cost.as_ref().map(|cost| &cost.currency),
        "gen_ai.usage.cost.source": cost.as_ref().map(|cost| cost.source),
        "cardinal.usage.unreported_calls": any(*unreported_calls),
    })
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
