//! Anthropic's Messages API.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    Adapter, Decoder, Failure, RawCall, Reply, Request, Stop,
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<WireTool<'a>>,
    system: [Block<'a>; 1],
    messages: Vec<WireMessage<'a>>,
    stream: bool,
    max_tokens: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    temperature: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_p: Option<f64>,
}

#[derive(Serialize)]
struct WireTool<'a> {
    name: &'a str,
    description: &'a str,
    input_schema: &'a Value,
}

#[derive(Serialize)]
struct WireMessage<'a> {
    role: &'static str,
    content: Vec<Block<'a>>,
}

#[derive(Serialize)]
struct Block<'a> {
    #[serde(flatten)]
    content: Content<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_control: Option<CacheMarker>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Content<'a> {
    Text { text: &'a str },
    ToolUse { id: Cow<'a, str>, name: &'a str, input: &'a Map<String, Value> },
    ToolResult { tool_use_id: Cow<'a, str>, content: &'a str, is_error: bool },
}

#[derive(Clone, Copy, Serialize)]
#[serde(tag = "type", rename = "ephemeral")]
struct CacheMarker {}

/// The results of a round go in one message.
fn wire_messages(messages: &[Message]) -> Vec<WireMessage<'_>> {
    let mut wire = Vec::<WireMessage>::new();
    for message in messages {
        let (role, contents) = match message {
            Message::User { text } => ("user", vec![Content::Text { text }]),
            Message::Tool(result) => (
                "user",
                vec![Content::ToolResult {
                    tool_use_id: legal_id(&result.call_id),
                    content: &result.text,
                    is_error: result.is_error,
                }],
            ),
            Message::Assistant { text, calls, .. } => {
                let text = (!text.trim().is_empty()).then_some(Content::Text { text });
                let calls = calls.iter().map(|call| Content::ToolUse {
                    id: legal_id(&call.id),
                    name: &call.name,
                    input: &call.arguments,
                });
                ("assistant", text.into_iter().chain(calls).collect())
            }
        };
        let blocks = contents.into_iter().map(|content| Block { content, cache_control: None });
        match wire.last_mut().filter(|last| last.role == role) {
            Some(last) => last.content.extend(blocks),
            None => wire.push(WireMessage { role, content: blocks.collect() }),
        }
    }
    wire
}

/// The id may be another provider's, from before the model was changed.
fn legal_id(id: &str) -> Cow<'_, str> {
    let is_illegal = |letter: char| !letter.is_ascii_alphanumeric() && letter != '-' && letter != '_';
    if id.contains(is_illegal) { id.replace(is_illegal, "_").into() } else { id.into() }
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
        // One marker keeps the tools and prompt for every conversation, and one keeps this conversation.
        let marker = spec.prompt_caching.unwrap_or(true).then_some(CacheMarker {});
        let mut messages = wire_messages(request.messages);
        if let Some(last) = messages.last_mut().and_then(|message| message.content.last_mut()) {
            last.cache_control = marker;
        }
        let tools = request.tools.iter().map(|tool| WireTool {
            name: &tool.name,
            description: &tool.description,
            input_schema: &tool.parameters,
        });
        let body = Body {
            model: &spec.model,
            tools: tools.collect(),
            system: [Block { content: Content::Text { text: request.system }, cache_control: marker }],
            messages,
            stream: true,
            max_tokens: request.max_tokens,
            temperature: spec.temperature.map(Amount::to_f64),
            top_p: spec.top_p.map(Amount::to_f64),
        };
        serde_json::to_vec(&body).expect("the body has only string keys")
    }

    fn tool_prompt_tokens(&self) -> u64 {
        700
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
    index: Option<u64>,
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
    #[serde(rename = "type")]
    kind: Option<String>,
    text: Option<String>,
    id: Option<String>,
    name: Option<String>,
    partial_json: Option<String>,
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
        reply.write(delta.text);
        // The provider's own tools stream their input too, and are not ours to run.
        let is_our_call = || reply.calls.iter().any(|(position, _)| *position == event.index);
        if delta.kind.as_deref() == Some("tool_use") || (delta.partial_json.is_some() && is_our_call()) {
            let [id, name, arguments] =
                [delta.id, delta.name, delta.partial_json].map(Option::unwrap_or_default);
            reply.write_call(event.index, RawCall { id, name, arguments })?;
        }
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
        "tool_use" => Stop::ToolUse,
        "max_tokens" => Stop::OutputLimit,
        "model_context_window_exceeded" => Stop::ContextWindow,
        "refusal" => Stop::Refused,
        _ => Stop::Other(reason),
    }
}
