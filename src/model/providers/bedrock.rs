//! Amazon Bedrock's Converse API.

use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use super::{anthropic, claude};
use crate::{
    accounting::{Amount, Reported, Tokens},
    api::ModelConfigSpec,
    conversation::{Block, File, Source},
    http::Framing,
    model::{
        Adapter, Decoder, Failure, RawCall, Reply, bearer, endpoint,
        input_count::fields_of,
        path_segment,
        prompt::{Entry, Prompt, encode, message, plain_id},
        usage_fields::{Counts, count},
    },
};

/// What an inference profile puts before its model's id.
const GEOGRAPHIES: [&str; 8] = ["us.", "us-gov.", "eu.", "apac.", "jp.", "au.", "ca.", "global."];

pub struct Bedrock;

/// By the region's partition, as in the AWS SDKs.
fn domain(region: &str) -> &'static str {
    const DOMAINS: [(&str, &str); 6] = [
        ("cn-", "amazonaws.com.cn"),
        ("eusc-", "amazonaws.eu"),
        ("us-iso-", "c2s.ic.gov"),
        ("us-isob-", "sc2s.sgov.gov"),
        ("eu-isoe-", "cloud.adc-e.uk"),
        ("us-isof-", "csp.hci.ic.gov"),
    ];
    DOMAINS
        .iter()
        .find(|(prefix, _)| region.starts_with(prefix))
        .map_or("amazonaws.com", |(_, domain)| domain)
}

pub fn model_url(spec: &ModelConfigSpec, model: &str, method: &str) -> String {
    let region = spec.bedrock.as_ref().map_or("", |bedrock| &bedrock.region);
    let path = format!("/model/{}/{method}", path_segment(model));
    endpoint(
        spec,
        &format!("https://bedrock-runtime.{region}.{}", domain(region)),
        &path,
    )
}

pub fn counting_url(spec: &ModelConfigSpec) -> String {
    let model = GEOGRAPHIES
        .iter()
        .find_map(|prefix| spec.model.strip_prefix(prefix));
    model_url(spec, model.unwrap_or(&spec.model), "count-tokens")
}

impl Adapter for Bedrock {
    fn url(&self, spec: &ModelConfigSpec) -> String {
        model_url(spec, &spec.model, "converse-stream")
    }

    fn headers(&self, _: &ModelConfigSpec, key: Option<&str>) -> Vec<(&'static str, String)> {
        bearer(key).into_iter().collect()
    }

    fn framing(&self) -> Framing {
        Framing::Aws
    }

    fn body(
        &self,
        prompt @ Prompt {
            spec,
            request,
            entries,
            ..
        }: &Prompt,
    ) -> Vec<u8> {
        let mut system = vec![json!({"text": request.system})];
        let mut messages = prompt.alternating(|entry| content(entry, spec));
        // Names must be plain, and differ within a request.
        let documents = messages
            .iter_mut()
            .flat_map(|(_, content)| content)
            .filter_map(|block| block.get_mut("document"));
        documents
            .zip(1..)
            .for_each(|(document, number)| document["name"] = format!("document {number}").into());
        if prompt.asks_for_caching() {
            let point = if spec.caches_for_an_hour() {
                json!({"type": "default", "ttl": "1h"})
            } else {
                json!({"type": "default"})
            };
            let last = messages.last_mut().map(|(_, content)| content);
            last.into_iter()
                .chain([&mut system])
                .for_each(|content| content.push(json!({"cachePoint": point})));
        }
        let specify = |name: &str, description: &str, schema: &Value| json!({"toolSpec": {"name": name, "description": if description.is_empty() { name } else { description }, "inputSchema": {"json": schema}}});
        let mut tools: Vec<_> = request
            .tools
            .iter()
            .map(|tool| specify(&tool.name, &tool.description, &tool.parameters))
            .collect();
        // A history with tool calls is refused unless some tool is declared.
        if tools.is_empty() && entries.iter().any(|entry| matches!(entry, Entry::Tool(_))) {
            tools.push(specify(
                "none",
                "No tool is available now. Do not call this.",
                &json!({"type": "object"}),
            ));
        }
        let format = |schema: Value| json!({"type": "json_schema", "structure": {"jsonSchema": {"name": "answer", "schema": schema.to_string()}}});
        let has_thinking = spec.is_claude() || spec.effort().is_none();
        let mut body = json!({
            "system": system,
            "inferenceConfig": {"maxTokens": request.max_tokens, "temperature": spec.temperature.map(Amount::to_f64), "topP": spec.top_p.map(Amount::to_f64), "stopSequences": spec.stop_sequences()},
            "toolConfig": {"tools": (!tools.is_empty()).then_some(tools)},
            "outputConfig": {"effort": claude::effort(prompt), "textFormat": request.output_format().and_then(claude::strict_schema).map(format)},
            "additionalModelRequestFields": {"thinking": has_thinking.then(|| claude::thinking(prompt))},
        });
        if let Some(top_k) = spec.top_k {
            let own = &mut body["additionalModelRequestFields"];
            if spec.model.contains("nova") {
                own["inferenceConfig"]["topK"] = json!(top_k);
            } else {
                own["top_k"] = json!(top_k);
            }
        }
        body["messages"] = messages.into_iter().map(message).collect();
        encode(body)
    }

    fn counting(&self, prompt @ Prompt { spec, .. }: &Prompt) -> Option<(String, Value)> {
        let fields = ["system", "messages", "toolConfig", "additionalModelRequestFields"];
        let mut body = json!({});
        body["input"]["converse"] = fields_of(&self.body(prompt), &fields)?;
        Some((counting_url(spec), body))
    }

    fn decoder(&self, _: &HeaderMap) -> Box<dyn Decoder> {
        Box::<ConverseDecoder>::default()
    }

    fn tool_prompt_tokens(&self) -> u64 {
        claude::TOOL_PROMPT_TOKENS
    }

    fn binds_thinking(&self, spec: &ModelConfigSpec) -> bool {
        spec.is_claude()
    }
}

fn content(entry: &Entry, spec: &ModelConfigSpec) -> Vec<Value> {
    let file = |file: &&File| {
        let (Source::Base64(bytes) | Source::Url(bytes)) = &file.source;
        match file.media_type.strip_prefix("image/") {
            Some(format) => json!({"image": {"format": format, "source": {"bytes": bytes}}}),
            None => json!({"document": {"format": "pdf", "source": {"bytes": bytes}}}),
        }
    };
    let block = |block: &Block| match block {
        Block::Opaque(redacted) if redacted.contains_key("redactedContent") => {
            json!({"reasoningContent": redacted})
        }
        Block::Opaque(thought) => {
            json!({"reasoningContent": {"reasoningText": crate::model::prompt::with(json!({"text": ""}), Some(thought))}})
        }
        Block::Text(text, _) => json!({"text": text}),
        Block::Call(call, _) => {
            json!({"toolUse": {"toolUseId": plain_id(&call.id), "name": call.name, "input": call.arguments}})
        }
    };
    match entry {
        Entry::Assistant(blocks) => blocks.iter().map(block).collect(),
        Entry::User { text, files } => files.iter().map(file).chain([json!({"text": text})]).collect(),
        Entry::Tool(result) => {
            let mut block =
                json!({"toolUseId": plain_id(&result.call_id), "content": [{"text": result.text}]});
            // Most other models refuse a status.
            if result.is_error && spec.is_claude() {
                block["status"] = "error".into();
            }
            vec![json!({"toolResult": block})]
        }
    }
}

#[derive(Default)]
struct ConverseDecoder(Counts);

impl Decoder for ConverseDecoder {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        let event: Value = serde_json::from_str(data).map_err(Failure::malformed)?;
        let Some((kind, payload)) = event.as_object().and_then(|event| event.iter().next()) else {
            return Ok(());
        };
        let position = payload["contentBlockIndex"].as_u64();
        let delta = &payload["delta"];
        match kind.as_str() {
            "contentBlockStart" if let Some(call) = payload["start"].get("toolUse") => {
                reply.add_call(
                    position,
                    RawCall::new(&call["toolUseId"], &call["name"], &Value::Null),
                );
            }
            "contentBlockDelta" if let Some(call) = delta.get("toolUse") => {
                reply.write_call(position, RawCall::new(&Value::Null, &Value::Null, &call["input"]))
            }
            "contentBlockDelta" => {
                reply.write_after_thinking(delta["text"].as_str().unwrap_or_default());
                for field in ["text", "signature", "redactedContent"] {
                    reply.think(position, field, delta["reasoningContent"][field].as_str());
                }
            }
            "messageStop" => reply.stopped(anthropic::stop(
                payload["stopReason"].as_str().unwrap_or_default().into(),
            )),
            // This comes after the stop.
            "metadata" => {
                self.0.overwrite(payload["usage"].clone());
                self.0.overwrite(json!({"tier": payload["serviceTier"]["type"], "latency": payload["performanceConfig"]["latency"]}));
                reply.closed = true;
            }
            kind if kind.ends_with("Exception") => {
                return Err(Failure::in_stream(
                    &json!({"type": kind, "message": payload["message"]}),
                ));
            }
            _ => {}
        }
        Ok(())
    }

    fn usage(&self) -> Reported {
        let field = |pointer| self.0.get(&[pointer]);
        let read = field("/cacheReadInputTokens").unwrap_or(0);
        let written = field("/cacheWriteInputTokens").unwrap_or(0);
        let input = field("/inputTokens");
        let output = field("/outputTokens");
        let tokens = Tokens {
            cached_input_tokens: read,
            cache_write_tokens: written,
            ..Tokens::of(input.unwrap_or(0) + read + written, output.unwrap_or(0), 0)
        };
        let details = self.0.value("/cacheDetails").and_then(Value::as_array);
        let long_cache_write_tokens = details.map(|details| {
            details
                .iter()
                .filter(|detail| detail["ttl"] == "1h")
                .filter_map(|detail| count(&detail["inputTokens"]))
                .sum()
        });
        Reported {
            long_cache_write_tokens,
            is_priced_apart: self.0.is_priced_apart(&["/tier", "/latency"]),
            ..Reported::of(tokens, input.is_some() && output.is_some())
        }
    }
}

#[test]
fn each_partition_has_its_host() {
    let regions = ["us-gov-west-1", "cn-north-1", "eusc-de-east-1", "us-isob-east-1"];
    assert_eq!(
        regions.map(domain),
        [
            "amazonaws.com",
            "amazonaws.com.cn",
            "amazonaws.eu",
            "sc2s.sgov.gov"
        ]
    );
}
