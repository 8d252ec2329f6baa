//! Anthropic's Messages API, at Anthropic or at Vertex AI.

use reqwest::header::HeaderMap;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{claude, gemini, openai};
use crate::{
    accounting::{Amount, CostSource, Reported, Tokens},
    api::{ModelConfigSpec, Provider},
    conversation::{Block, File, PieceKind, Source},
    model::{
        Adapter, Decoder, Failure, RawCall, Reply, Stop, endpoint,
        input_count::fields_of,
        prompt::{Entry, Prompt, encode, list, plain_id},
        usage_fields::{Counts, count},
    },
};

const PUBLIC_URL: &str = "https://api.anthropic.com";
/// Later versions refuse `temperature` and `top_p`.
const API_VERSION: &str = "2023-06-01";
const VERTEX_API_VERSION: &str = "vertex-2023-10-16";

pub struct Anthropic;

/// `method` is for Vertex AI.
pub fn messages_url(spec: &ModelConfigSpec, method: &str) -> String {
    match spec.provider {
        Provider::VertexAI => gemini::vertex_url(spec, "v1", "anthropic", &spec.model, method),
        _ => endpoint(spec, PUBLIC_URL, "/v1/messages"),
    }
}

pub fn counting_url(spec: &ModelConfigSpec) -> String {
    match spec.provider {
        Provider::VertexAI => gemini::vertex_url(spec, "v1", "anthropic", "count-tokens", ":rawPredict"),
        _ => endpoint(spec, PUBLIC_URL, "/v1/messages/count_tokens"),
    }
}

impl Adapter for Anthropic {
    fn url(&self, spec: &ModelConfigSpec) -> String {
        messages_url(spec, ":streamRawPredict")
    }

    fn headers(&self, spec: &ModelConfigSpec, key: Option<&str>) -> Vec<(&'static str, String)> {
        let key = key.map(|key| {
            (
                if spec.provider == Provider::VertexAI {
                    "x-goog-api-key"
                } else {
                    "x-api-key"
                },
                key.into(),
            )
        });
        key.into_iter()
            .chain([("anthropic-version", API_VERSION.into())])
            .collect()
    }

    fn body(&self, prompt @ Prompt { spec, request, .. }: &Prompt) -> Vec<u8> {
        let mut system = json!({"type": "text", "text": request.system});
        let mut messages = prompt.alternating(content);
        // One marker keeps the tools and prompt for every conversation, and one keeps this conversation.
        if let Some(marker) = prompt.cache_marker() {
            let last = messages.last_mut().and_then(|(_, content)| content.last_mut());
            last.into_iter()
                .chain([&mut system])
                .for_each(|block| block["cache_control"] = marker.clone());
        }
        let is_vertex = spec.provider == Provider::VertexAI;
        let format = request
            .output_format()
            .and_then(claude::strict_schema)
            .map(|schema| json!({"type": "json_schema", "schema": schema}));
        let mut body = json!({
            "model": (!is_vertex).then_some(&spec.model),
            "anthropic_version": is_vertex.then_some(VERTEX_API_VERSION),
            "system": [system],
            "stream": true,
            "max_tokens": request.max_tokens,
            "temperature": spec.temperature.map(Amount::to_f64),
            "top_p": spec.top_p.map(Amount::to_f64),
            "top_k": spec.top_k,
            "stop_sequences": spec.stop_sequences(),
            "thinking": claude::thinking(prompt),
            "output_config": {"effort": claude::effort(prompt), "format": format},
        });
        body["tools"] = list(request.tools.iter().map(|tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters})));
        body["messages"] = messages.into_iter().map(crate::model::prompt::message).collect();
        encode(body)
    }

    fn counting(&self, prompt @ Prompt { spec, .. }: &Prompt) -> Option<(String, Value)> {
        let mut body = fields_of(
            &self.body(prompt),
            &["system", "messages", "tools", "thinking", "output_config"],
        )?;
        body["model"] = json!(spec.model);
        Some((counting_url(spec), body))
    }

    fn decoder(&self, response: &HeaderMap) -> Box<dyn Decoder> {
        Box::new(MessagesDecoder {
            counts: Counts::default(),
            cost_source: openai::cost_source(response),
            usage_is_final: false,
            refused: false,
        })
    }

    fn tool_prompt_tokens(&self) -> u64 {
        claude::TOOL_PROMPT_TOKENS
    }

    fn binds_thinking(&self, _: &ModelConfigSpec) -> bool {
        true
    }
}

fn content(entry: &Entry) -> Vec<Value> {
    let file = |file: &&File| {
        let source = match &file.source {
            Source::Url(url) => json!({"type": "url", "url": url}),
            Source::Base64(data) => json!({"type": "base64", "media_type": file.media_type, "data": data}),
        };
        json!({"type": if file.is_image() { "image" } else { "document" }, "source": source})
    };
    let block = |block: &Block| match block {
        Block::Opaque(thinking) => json!(thinking),
        Block::Text(text, _) => json!({"type": "text", "text": text}),
        Block::Call(call, _) => {
            json!({"type": "tool_use", "id": plain_id(&call.id), "name": call.name, "input": call.arguments})
        }
    };
    match entry {
        Entry::Assistant(blocks) => blocks.iter().map(block).collect(),
        Entry::User { text, files } => files
            .iter()
            .map(file)
            .chain([json!({"type": "text", "text": text})])
            .collect(),
        Entry::Tool(result) => vec![
            json!({"type": "tool_result", "tool_use_id": plain_id(&result.call_id), "content": result.text, "is_error": result.is_error}),
        ],
    }
}

/// The fields of every kind of event. A tagged enum would buffer each event before reading it.
#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type", default)]
    kind: &'a str,
    index: Option<u64>,
    message: Option<Value>,
    content_block: Option<Value>,
    delta: Option<Delta>,
    usage: Option<Value>,
    error: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Delta {
    text: Option<String>,
    thinking: Option<String>,
    signature: Option<String>,
    partial_json: Option<String>,
    stop_reason: Option<String>,
}

struct MessagesDecoder {
    cost_source: CostSource,
    counts: Counts,
    usage_is_final: bool,
    refused: bool,
}

impl Decoder for MessagesDecoder {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        let event: Event = serde_json::from_str(data).map_err(Failure::malformed)?;
        if let Some(error) = event.error {
            return Err(Failure::in_stream(&error));
        }
        if let Some(start) = event.message {
            reply.name_model(start["model"].as_str());
            self.counts.overwrite(start["usage"].clone());
        }
        if let Some(block) = event.content_block {
            match block["type"].as_str().unwrap_or_default() {
                "tool_use" => reply.add_call(
                    event.index,
                    RawCall::new(&block["id"], &block["name"], &Value::Null),
                ),
                "thinking" | "redacted_thinking" => {
                    *reply.opaque(event.index, data.len()) = block.as_object().cloned().unwrap_or_default()
                }
                _ => reply.write(block["text"].as_str().unwrap_or_default()),
            }
        }
        let delta = event.delta.unwrap_or_default();
        reply.write(&delta.text.unwrap_or_default());
        reply.think(event.index, "thinking", delta.thinking.as_deref());
        reply.think(event.index, "signature", delta.signature.as_deref());
        // The provider's own tools stream their input too, and are not ours to run.
        if let Some(arguments) = delta
            .partial_json
            .filter(|_| reply.calls.iter().any(|(position, _)| *position == event.index))
        {
            reply.write_call(
                event.index,
                RawCall {
                    arguments,
                    ..RawCall::default()
                },
            );
        }
        if let Some(reason) = delta.stop_reason {
            self.refused = reason == "refusal";
            reply.stopped(stop(reason));
            let is_signed = |fields: &crate::conversation::Fields| {
                ["signature", "data"]
                    .iter()
                    .any(|name| fields.get(*name).is_some_and(|value| value != ""))
            };
            reply
                .pieces
                .retain(|(_, piece)| piece.kind != PieceKind::Opaque || is_signed(&piece.fields));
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
        for compaction in iterations
            .into_iter()
            .flatten()
            .filter(|step| step["type"] == "compaction")
        {
            tokens += normalise(compaction);
        }
        Reported {
            cost: openai::reported_cost(&self.counts, self.cost_source),
            // Claude does not bill every refusal.
            is_priced_apart: self.refused
                || self
                    .counts
                    .is_priced_apart(&["/service_tier", "/inference_geo", "/speed"]),
            long_cache_write_tokens: self.counts.get(&["/cache_creation/ephemeral_1h_input_tokens"]),
            ..Reported::of(
                tokens,
                self.usage_is_final && self.counts.get(&["/input_tokens"]).is_some(),
            )
        }
    }
}

fn normalise(usage: &Value) -> Tokens {
    let field = |name: &str| count(&usage[name]).unwrap_or(0);
    let read = field("cache_read_input_tokens");
    let written = field("cache_creation_input_tokens");
    let thinking = count(&usage["output_tokens_details"]["thinking_tokens"]).unwrap_or(0);
    Tokens {
        cached_input_tokens: read,
        cache_write_tokens: written,
        ..Tokens::of(
            field("input_tokens") + read + written,
            field("output_tokens"),
            thinking,
        )
    }
}

/// Bedrock's reasons are these and a few more.
pub fn stop(reason: String) -> Stop {
    match reason.as_str() {
        "end_turn" | "stop_sequence" => Stop::Finished,
        "tool_use" => Stop::ToolUse,
        "max_tokens" => Stop::OutputLimit,
        "model_context_window_exceeded" => Stop::ContextWindow,
        "refusal" | "guardrail_intervened" | "content_filtered" => Stop::Refused,
        _ => Stop::Other(reason),
    }
}
