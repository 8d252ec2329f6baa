//! OpenAI's Chat Completions API, and the many servers that imitate it.

use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use super::{openai, openai_chat_stream::ChatDecoder, openai_responses::OpenAiResponses};
use crate::{
    accounting::Amount,
    api::ModelConfigSpec,
    bundle::fingerprint,
    conversation::File,
    model::{
        Adapter, Decoder, Dialect, Quirk, Request,
        input_count::fields_of,
        prompt::{Entry, Prompt, encode, joined, list, with},
    },
};

pub struct OpenAiChat;

/// OpenAI's reasoning models refuse the old name. Ollama and DeepSeek ignore the new one in silence.
pub fn limit_name(spec: &ModelConfigSpec, dialect: Dialect) -> &'static str {
    if spec.is_openai() == dialect.has(Quirk::OtherLimitName) {
        "max_tokens"
    } else {
        "max_completion_tokens"
    }
}

pub fn counting_url(spec: &ModelConfigSpec) -> String {
    openai::url(spec, "/tokenize").replacen("/v1/tokenize", "/tokenize", 1)
}

impl Adapter for OpenAiChat {
    fn url(&self, spec: &ModelConfigSpec) -> String {
        openai::url(spec, "/chat/completions")
    }

    fn headers(&self, spec: &ModelConfigSpec, key: Option<&str>) -> Vec<(&'static str, String)> {
        openai::headers(spec, key)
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
        let dialect = request.dialect;
        let limit = limit_name(spec, dialect);
        let mut body = json!({
            "model": spec.model,
            "stream": true,
            "stream_options": {"include_usage": (!dialect.has(Quirk::NoStreamOptions)).then_some(true)},
            limit: request.max_tokens,
            "temperature": spec.temperature.map(Amount::to_f64),
            "top_p": spec.top_p.map(Amount::to_f64),
            "top_k": spec.top_k,
            "stop": spec.stop_sequences(),
            "reasoning_effort": spec.effort(),
            "response_format": openai::output_format(spec, request).map(|schema| json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}})),
        });
        body["tools"] = list(
            request
                .tools
                .iter()
                .map(|tool| json!({"type": "function", "function": tool})),
        );
        let mut messages = vec![json!({"role": "system", "content": request.system})];
        for (index, entry) in entries.iter().enumerate() {
            // A tool's images come as the user's, and Mistral refuses that role after a tool's.
            if matches!(
                (entries[..index].last(), entry),
                (Some(Entry::Tool(_)), Entry::User { .. })
            ) {
                messages.push(json!({"role": "assistant", "content": "[Waiting for the images.]"}));
            }
            messages.push(message(entry, request));
        }
        if let Some(marker) = prompt.cache_marker()
            && !spec.is_openai()
        {
            for index in [0, messages.len() - 1] {
                mark_for_cache(&mut messages[index]["content"], &marker);
            }
        }
        body["messages"] = messages.into();
        encode(body)
    }

    /// OpenAI counts only for its other API. Of the compatible servers, vLLM counts, beside its `/v1`.
    fn counting(&self, prompt: &Prompt) -> Option<(String, Value)> {
        if prompt.spec.is_openai() {
            return OpenAiResponses.counting(prompt);
        }
        let url = counting_url(prompt.spec);
        Some((
            url,
            fields_of(&self.body(prompt), &["model", "messages", "tools"])?,
        ))
    }

    fn decoder(&self, response: &HeaderMap) -> Box<dyn Decoder> {
        Box::new(ChatDecoder::new(openai::cost_source(response)))
    }

    fn may_reason_past_limit(&self) -> bool {
        true
    }

    fn tool_prompt_tokens(&self) -> u64 {
        openai::TOOL_PROMPT_TOKENS
    }

    fn binds_thinking(&self, spec: &ModelConfigSpec) -> bool {
        spec.is_claude()
    }
}

fn mark_for_cache(content: &mut Value, marker: &Value) {
    if content.as_str().is_some_and(|text| !text.is_empty()) {
        *content = json!([{"type": "text", "text": content.take()}]);
    }
    if let Some(part) = content.as_array_mut().and_then(|parts| parts.last_mut()) {
        part["cache_control"] = marker.clone();
    }
}

/// Servers that send reasoning want it back where tools are in play, and some refuse it elsewhere.
fn message(entry: &Entry, Request { tools, dialect, .. }: &Request) -> Value {
    let id = |id: &str| {
        if dialect.has(Quirk::ShortCallIds) {
            format!("{:.9}", fingerprint(id.as_bytes()))
        } else {
            id.to_owned()
        }
    };
    let keeps_thinking = !tools.is_empty() && !dialect.has(Quirk::NoReasoningSentBack);
    let file = |file: &&File| match file.is_image() {
        true => json!({"type": "image_url", "image_url": {"url": file.url()}}),
        false => json!({"type": "file", "file": {"filename": file.name, "file_data": file.url()}}),
    };
    match entry {
        Entry::Tool(result) => {
            json!({"role": "tool", "tool_call_id": id(&result.call_id), "content": result.text})
        }
        Entry::User { text, files } if files.is_empty() => json!({"role": "user", "content": text}),
        Entry::User { text, files } => {
            json!({"role": "user", "content": list(files.iter().map(file).chain([json!({"type": "text", "text": text})]))})
        }
        Entry::Assistant(blocks) => {
            let (mut message, text, calls) = joined(blocks, keeps_thinking, |call, additions| {
                let function = json!({"name": call.name, "arguments": call.arguments_text()});
                with(
                    json!({"id": id(&call.id), "type": "function", "function": function}),
                    additions,
                )
            });
            message["content"] = Some(text).filter(|text| !text.is_empty()).into();
            if !calls.is_empty() {
                message["tool_calls"] = calls.into();
                if dialect.has(Quirk::ReasoningBesideEveryCall) && message["reasoning_content"].is_null() {
                    message["reasoning_content"] = "".into();
                }
            }
            message
        }
    }
}
