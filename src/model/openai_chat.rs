//! OpenAI's Chat Completions API, and the many servers that imitate it.

use std::{
    borrow::Cow,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Adapter, Decoder, Failure, RawCall, Reply, Request, Stop, counts::Counts, endpoint};
use crate::{
    accounting::{Amount, Cost, CostSource, Reported, Tokens},
    api::ModelConfigSpec,
    conversation::{Message, ToolCall, ToolDefinition},
};

const DEFAULT_BASE_URL: &str = "https://api.openai.com/v1";

/// The output limit has two names. OpenAI's reasoning models refuse the old one; Ollama and DeepSeek
/// silently ignore the new one. So other servers get the old name until they ask for the new.
pub struct OpenAiChat {
    uses_new_limit_name: AtomicBool,
}

impl OpenAiChat {
    pub fn new(spec: &ModelConfigSpec) -> Self {
        let url = reqwest::Url::parse(spec.base_url.as_deref().unwrap_or(DEFAULT_BASE_URL)).ok();
        let host = url.as_ref().and_then(|url| url.host_str()).unwrap_or_default();
        let is_openai = host.ends_with(".openai.com") || host.ends_with(".openai.azure.com");
        Self { uses_new_limit_name: is_openai.into() }
    }
}

#[derive(Serialize)]
struct Body<'a> {
    model: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<WireTool<'a>>,
    messages: Vec<WireMessage<'a>>,
    stream: bool,
    stream_options: StreamOptions,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_completion_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    temperature: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_p: Option<f64>,
}

#[derive(Serialize)]
struct StreamOptions {
    include_usage: bool,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct WireTool<'a> {
    function: &'a ToolDefinition,
}

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum WireMessage<'a> {
    System {
        content: &'a str,
    },
    User {
        content: &'a str,
    },
    Assistant {
        content: Option<&'a str>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Value>,
    },
    Tool {
        tool_call_id: &'a str,
        content: &'a str,
    },
}

fn wire_message(message: &Message) -> WireMessage<'_> {
    let wire_call = |call: &ToolCall| {
        let arguments = serde_json::to_string(&call.arguments).unwrap_or_default();
        json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
    };
    match message {
        Message::User { text } => WireMessage::User { content: text },
        Message::Tool(result) => WireMessage::Tool { tool_call_id: &result.call_id, content: &result.text },
        Message::Assistant { text, calls, .. } => WireMessage::Assistant {
            content: Some(text.as_str()).filter(|text| !text.is_empty()),
            tool_calls: calls.iter().map(wire_call).collect(),
        },
    }
}

impl Adapter for OpenAiChat {
    fn url(&self, spec: &ModelConfigSpec) -> String {
        endpoint(spec, DEFAULT_BASE_URL, "/chat/completions")
    }

    fn headers(&self, key: Option<&str>) -> Vec<(&'static str, String)> {
        key.map(|key| ("authorization", format!("Bearer {key}"))).into_iter().collect()
    }

    fn body(&self, spec: &ModelConfigSpec, request: &Request) -> Vec<u8> {
        let mut messages = vec![WireMessage::System { content: request.system }];
        messages.extend(request.messages.iter().map(wire_message));
        let new_name = self.uses_new_limit_name.load(Relaxed);
        let body = Body {
            model: &spec.model,
            tools: request.tools.iter().map(|function| WireTool { function }).collect(),
            messages,
            stream: true,
            stream_options: StreamOptions { include_usage: true },
            max_tokens: (!new_name).then_some(request.max_tokens),
            max_completion_tokens: new_name.then_some(request.max_tokens),
            temperature: spec.temperature.map(Amount::to_f64),
            top_p: spec.top_p.map(Amount::to_f64),
        };
        serde_json::to_vec(&body).expect("the body has only string keys")
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<ChatDecoder>::default()
    }

    fn tool_prompt_tokens(&self) -> u64 {
        200
    }

    fn learn(&self, refusal: &str) -> bool {
        let asks_for_new_name = refusal.contains("max_completion_tokens")
            && (refusal.contains("unsupported_parameter") || refusal.contains("not supported"));
        self.uses_new_limit_name.fetch_or(asks_for_new_name, Relaxed);
        asks_for_new_name
    }
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    model: Option<Cow<'a, str>>,
    choices: Option<Vec<Choice>>,
    usage: Option<Value>,
    x_groq: Option<Groq>,
    error: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Groq {
    usage: Option<Value>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    delta: Option<Delta>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
struct Delta {
    content: Option<String>,
    refusal: Option<String>,
    tool_calls: Option<Vec<CallDelta>>,
}

#[derive(Deserialize)]
struct CallDelta {
    index: Option<u64>,
    id: Option<String>,
    function: Option<FunctionDelta>,
}

#[derive(Default, Deserialize)]
struct FunctionDelta {
    name: Option<String>,
    arguments: Option<Value>,
}

impl From<CallDelta> for RawCall {
    fn from(delta: CallDelta) -> Self {
        let function = delta.function.unwrap_or_default();
        let arguments = match function.arguments {
            Some(Value::String(text)) => text,
            // Some servers send the object itself.
            other => other.map(|object| object.to_string()).unwrap_or_default(),
        };
        Self { id: delta.id.unwrap_or_default(), name: function.name.unwrap_or_default(), arguments }
    }
}

#[derive(Default)]
struct ChatDecoder {
    counts: Counts,
    /// Whether nothing has been written since the last usage arrived.
    usage_is_current: bool,
    usage_is_final: bool,
    refused: bool,
}

impl Decoder for ChatDecoder {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        if data.trim_end() == "[DONE]" {
            reply.closed = true;
            self.usage_is_final |= reply.stop.is_some() && self.usage_is_current;
            return Ok(());
        }
        let chunk: Chunk = serde_json::from_str(data).map_err(Failure::malformed)?;
        if let Some(model) = chunk.model.filter(|model| !model.is_empty()) {
            reply.model = Some(model.into_owned());
        }
        if let Some(choice) = chunk.choices.into_iter().flatten().next() {
            let delta = choice.delta.unwrap_or_default();
            self.refused |= delta.refusal.as_ref().is_some_and(|refusal| !refusal.is_empty());
            let bytes_before = reply.bytes;
            reply.write(delta.content);
            reply.write(delta.refusal);
            for call in delta.tool_calls.into_iter().flatten() {
                reply.write_call(call.index, call.into())?;
            }
            self.usage_is_current &= reply.bytes == bytes_before;
            if let Some(reason) = choice.finish_reason.filter(|reason| !reason.is_empty()) {
                reply.stopped(if self.refused { Stop::Refused } else { stop(reason) });
            }
        }
        let groq = chunk.x_groq.unwrap_or_default();
        for usage in [groq.usage, chunk.usage].into_iter().flatten() {
            self.counts.overwrite(usage);
            self.usage_is_current = true;
            self.usage_is_final = reply.stop.is_some();
        }
        chunk.error.or(groq.error).map_or(Ok(()), |error| Err(Failure::in_stream(&error)))
    }

    fn usage(&self) -> Reported {
        let counts = &self.counts;
        let (prompt, completion) = (counts.get(&["/prompt_tokens"]), counts.get(&["/completion_tokens"]));
        let (input, written) = (prompt.unwrap_or(0), completion.unwrap_or(0));
        // xAI and Gemini leave reasoning out of the completion count, and only the total shows it.
        let gap = counts.get(&["/total_tokens"]).unwrap_or(0).saturating_sub(input + written);
        let inside = counts.get(&["/completion_tokens_details/reasoning_tokens"]).unwrap_or(0).min(written);
        let has_both = prompt.is_some() && completion.is_some();
        let (output, reasoning) =
            if gap > 0 && has_both { (written, gap) } else { (written - inside, inside) };
        let cache_read =
            ["/prompt_tokens_details/cached_tokens", "/prompt_cache_hit_tokens", "/cache_read_input_tokens"];
        let cache_write = [
            "/prompt_tokens_details/cache_write_tokens",
            "/prompt_tokens_details/created_cache_tokens",
            "/cache_creation_input_tokens",
        ];
        let tokens = Tokens {
            input_tokens: input,
            output_tokens: output,
            reasoning_tokens: reasoning,
            cached_input_tokens: counts.get(&cache_read).unwrap_or(0),
            cache_write_tokens: counts.get(&cache_write).unwrap_or(0),
            total_tokens: input + written + gap,
        };
        // No real call is free of tokens: servers that do not count send zeros.
        let is_final = self.usage_is_final && has_both && tokens.total_tokens > 0;
        Reported { model: None, tokens, cost: reported_cost(counts), is_final }
    }

    /// Several compatible servers send no `[DONE]`.
    fn may_end(&self) -> bool {
        self.usage_is_final
    }
}

fn stop(reason: String) -> Stop {
    match reason.as_str() {
        "stop" => Stop::Finished,
        "tool_calls" | "function_call" => Stop::ToolUse,
        "length" => Stop::OutputLimit,
        "content_filter" => Stop::Refused,
        _ => Stop::Other(reason),
    }
}

fn reported_cost(counts: &Counts) -> Option<Cost> {
    let amount = |pointer| Amount::deserialize(counts.value(pointer)?).ok();
    let dollars = |amount, source| Some(Cost { amount, currency: "USD".into(), source });
    if let Some(ticks) = counts.value("/cost_in_usd_ticks").and_then(Value::as_u64) {
        return dollars(Amount::scaled(ticks, 10), CostSource::Provider);
    }
    let cost = amount("/cost")?;
    // With the user's own key, OpenRouter's cost is only its fee.
    if counts.value("/is_byok").is_some_and(|flag| flag == true) {
        return match amount("/cost_details/upstream_inference_cost") {
            Some(upstream) => dollars(cost.plus(upstream), CostSource::Provider),
            None => dollars(cost, CostSource::Estimate),
        };
    }
    dollars(cost, CostSource::Provider)
}
