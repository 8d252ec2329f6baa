//! Anthropic's Messages API.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Adapter, Decoder, Failure, Reply, Request, Stop,
    counts::{Counts, count},
    endpoint,
};
use crate::{
    accounting::{Amount, Reported, Tokens},
    api::ModelConfigSpec,
    conversation::Message,
};

/// Later versions refuse `temperature` and `top_p`.
const API_VERSION: &str = "2023-06-01";

pub struct Anthropic;

#[derive(Serialize)]
struct Body<'a> {
    model: &'a str,
    system: &'a str,
    messages: Vec<WireMessage<'a>>,
    stream: bool,
    max_tokens: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    temperature: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_p: Option<f64>,
}

#[derive(Serialize)]
struct WireMessage<'a> {
    role: &'static str,
    content: &'a str,
}

impl Adapter for Anthropic {
    fn url(&self, spec: &ModelConfigSpec) -> String {
        endpoint(spec, "https://api.anthropic.com", "/v1/messages")
    }

    fn headers(&self, key: Option<&str>) -> Vec<(&'static str, String)> {
        let key = key.map(|key| ("x-api-key", key.into()));
        key.into_iter().chain([("anthropic-version", API_VERSION.into())]).collect()
    }

    fn body(&self, spec: &ModelConfigSpec, request: &Request) -> Vec<u8> {
        let messages = request.messages.iter().map(|message| match message {
            Message::User { text } => WireMessage { role: "user", content: text },
            Message::Assistant { text } => WireMessage { role: "assistant", content: text },
        });
        let body = Body {
            model: &spec.model,
            system: request.system,
            messages: messages.collect(),
            stream: true,
            max_tokens: request.max_tokens,
            temperature: spec.temperature.map(Amount::to_f64),
            top_p: spec.top_p.map(Amount::to_f64),
        };
        serde_json::to_vec(&body).expect("the body has only string keys")
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<MessagesDecoder>::default()
    }
}

/// The fields of every kind of event. A tagged enum would buffer each event before reading it.
#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type", default)]
    kind: &'a str,
    message: Option<Start>,
    content_block: Option<Delta>,
    delta: Option<Delta>,
    usage: Option<Value>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Start {
    model: Option<String>,
    usage: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Delta {
    text: Option<String>,
    stop_reason: Option<String>,
}

#[derive(Default)]
struct MessagesDecoder {
    counts: Counts,
    usage_is_final: bool,
}

impl Decoder for MessagesDecoder {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        let event: Event = serde_json::from_str(data).map_err(Failure::malformed)?;
        if let Some(error) = event.error {
            return Err(Failure::in_stream(&error));
        }
        if let Some(start) = event.message {
            reply.model = start.model.filter(|model| !model.is_empty());
            self.counts.overwrite(start.usage.unwrap_or_default());
        }
        let delta = event.delta.or(event.content_block).unwrap_or_default();
        reply.fresh_text.extend(delta.text);
        if let Some(reason) = delta.stop_reason {
            reply.stopped(stop(reason));
        }
        if let Some(usage) = event.usage {
            self.usage_is_final = reply.stop.is_some() && count(&usage["output_tokens"]).is_some();
            self.counts.overwrite(usage);
        }
        reply.closed = event.kind == "message_stop";
        Ok(())
    }

    fn usage(&self) -> Reported {
        let mut tokens = self.counts.value("").map(normalise).unwrap_or_default();
        let iterations = self.counts.value("/iterations").and_then(Value::as_array);
        // The top-level counts cover the other kinds of iteration.
        for compaction in iterations.into_iter().flatten().filter(|step| step["type"] == "compaction") {
            tokens += normalise(compaction);
        }
        let is_final =
            self.usage_is_final && self.counts.get(&["/input_tokens"]).is_some() && tokens.total_tokens > 0;
        Reported { model: None, tokens, cost: None, is_final }
    }
}

fn normalise(usage: &Value) -> Tokens {
    let field = |name: &str| count(&usage[name]).unwrap_or(0);
    let (read, written) = (field("cache_read_input_tokens"), field("cache_creation_input_tokens"));
    let input = field("input_tokens") + read + written;
    let generated = field("output_tokens");
    let thinking = count(&usage["output_tokens_details"]["thinking_tokens"]).unwrap_or(0).min(generated);
    Tokens {
        input_tokens: input,
        output_tokens: generated - thinking,
        reasoning_tokens: thinking,
        cached_input_tokens: read,
        cache_write_tokens: written,
        total_tokens: input + generated,
    }
}

fn stop(reason: String) -> Stop {
    match reason.as_str() {
        "end_turn" | "stop_sequence" => Stop::Finished,
        "max_tokens" => Stop::OutputLimit,
        "model_context_window_exceeded" => Stop::ContextWindow,
        "refusal" => Stop::Refused,
        _ => Stop::Other(reason),
    }
}
