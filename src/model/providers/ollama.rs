//! Ollama's own API.

use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use crate::{
    accounting::{Amount, Reported, Tokens},
    api::{Effort, ModelConfigSpec},
    conversation::{File, Source},
    http::Framing,
    model::{
        Adapter, Decoder, Failure, RawCall, Reply, Stop, bearer, endpoint,
        prompt::{Entry, Prompt, encode_with_schema, joined, list},
        usage_fields::count,
    },
};

pub struct Ollama;

pub fn url(spec: &ModelConfigSpec, path: &str) -> String {
    endpoint(spec, "http://127.0.0.1:11434", path)
}

impl Adapter for Ollama {
    fn url(&self, spec: &ModelConfigSpec) -> String {
        url(spec, "/api/chat")
    }

    fn headers(&self, _: &ModelConfigSpec, key: Option<&str>) -> Vec<(&'static str, String)> {
        bearer(key).into_iter().collect()
    }

    fn framing(&self) -> Framing {
        Framing::Lines
    }

    fn body(
        &self,
        Prompt {
            spec,
            request,
            entries,
            ..
        }: &Prompt,
    ) -> Vec<u8> {
        let mut body = json!({
            "model": spec.model,
            "stream": true,
            // Otherwise Ollama drops history in silence.
            "truncate": false,
            "shift": false,
            "think": spec.effort().map(|effort| if effort == Effort::None { json!(false) } else { json!(effort) }),
            "options": {
                "num_predict": request.max_tokens,
                "top_k": spec.top_k,
                "stop": spec.stop_sequences(),
                "num_ctx": spec.context_window,
                "temperature": spec.temperature.map(Amount::to_f64),
                "top_p": spec.top_p.map(Amount::to_f64),
            },
        });
        body["tools"] = list(
            request
                .tools
                .iter()
                .map(|tool| json!({"type": "function", "function": tool})),
        );
        body["messages"] = [json!({"role": "system", "content": request.system})]
            .into_iter()
            .chain(entries.iter().map(message))
            .collect();
        // A format would keep the model from calling tools.
        encode_with_schema(body, "format", request.output_format_without_tools())
    }

    fn decoder(&self, _: &HeaderMap) -> Box<dyn Decoder> {
        Box::<OllamaDecoder>::default()
    }

    fn tool_prompt_tokens(&self) -> u64 {
        200
    }
}

fn message(entry: &Entry) -> Value {
    let image = |File {
                     source: Source::Base64(data) | Source::Url(data),
                     ..
                 }: &&File| json!(data);
    match entry {
        Entry::Tool(result) => {
            json!({"role": "tool", "tool_name": result.name, "tool_call_id": result.call_id, "content": result.text})
        }
        Entry::User { text, files } => {
            json!({"role": "user", "content": text, "images": list(files.iter().map(image))})
        }
        Entry::Assistant(blocks) => {
            let (mut message, text, calls) = joined(
                blocks,
                true,
                |call, _| json!({"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}),
            );
            message["content"] = text.into();
            message["tool_calls"] = list(calls.into_iter());
            message
        }
    }
}

#[derive(Default)]
struct OllamaDecoder(Reported);

impl Decoder for OllamaDecoder {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        let line: Value = serde_json::from_str(data).map_err(Failure::malformed)?;
        if let Some(error) = line.get("error") {
            return Err(Failure::in_stream(error));
        }
        let message = &line["message"];
        reply.name_model(line["model"].as_str());
        reply.think(None, "thinking", message["thinking"].as_str());
        reply.write_after_thinking(message["content"].as_str().unwrap_or_default());
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            reply.add_call(
                None,
                RawCall::new(
                    &call["id"],
                    &call["function"]["name"],
                    &call["function"]["arguments"],
                ),
            );
        }
        if line["done"] == true {
            // Ollama leaves out a count of zero.
            let [input, output] =
                ["prompt_eval_count", "eval_count"].map(|field| count(&line[field]).unwrap_or(0));
            self.0 = Reported::of(Tokens::of(input, output, 0), true);
            reply.closed = true;
            match line["done_reason"].as_str() {
                Some("stop") => reply.stopped(Stop::Finished),
                Some("length") => reply.stopped(Stop::OutputLimit),
                other => reply.stopped(Stop::Other(other.unwrap_or_default().into())),
            }
        }
        Ok(())
    }

    fn usage(&self) -> Reported {
        self.0.clone()
    }
}
