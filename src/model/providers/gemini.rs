//! Gemini, at Google's own API or at Vertex AI.

use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use crate::{
    accounting::{Amount, Reported, Tokens},
    api::{Effort, ModelConfigSpec, Provider},
    conversation::{Block, File, Source},
    model::{
        Adapter, Decoder, Failure, RawCall, Reply, Stop, endpoint,
        input_count::fields_of,
        path_segment,
        prompt::{Entry, Prompt, encode, list, with},
        usage_fields::Counts,
    },
};

const SIGNATURE: &str = "thoughtSignature";
/// Google's stand-in for the signature of a call that another model made.
const FOREIGN_SIGNATURE: &str = "skip_thought_signature_validator";
const METHOD: &str = ":streamGenerateContent?alt=sse";

pub struct Gemini;

pub fn vertex_url(
    spec: &ModelConfigSpec,
    version: &str,
    publisher: &str,
    model: &str,
    method: &str,
) -> String {
    let (project, location) = spec
        .vertex_ai
        .as_ref()
        .map_or(("", ""), |vertex| (&vertex.project, &vertex.location));
    let host = match location {
        "global" => "https://aiplatform.googleapis.com".into(),
        "us" | "eu" => format!("https://aiplatform.{location}.rep.googleapis.com"),
        region => format!("https://{region}-aiplatform.googleapis.com"),
    };
    let project = path_segment(project);
    let model = path_segment(model).replace("%40", "@");
    endpoint(
        spec,
        &host,
        &format!(
            "/{version}/projects/{project}/locations/{location}/publishers/{publisher}/models/{model}{method}"
        ),
    )
}

pub fn model_url(spec: &ModelConfigSpec, method: &str) -> String {
    if spec.provider == Provider::VertexAI {
        return vertex_url(spec, "v1beta1", "google", &spec.model, method);
    }
    let model = path_segment(spec.model.trim_start_matches("models/"));
    endpoint(
        spec,
        "https://generativelanguage.googleapis.com",
        &format!("/v1beta/models/{model}{method}"),
    )
}

impl Adapter for Gemini {
    fn url(&self, spec: &ModelConfigSpec) -> String {
        model_url(spec, METHOD)
    }

    fn headers(&self, _: &ModelConfigSpec, key: Option<&str>) -> Vec<(&'static str, String)> {
        key.map(|key| ("x-goog-api-key", key.into()))
            .into_iter()
            .collect()
    }

    fn body(&self, prompt @ Prompt { spec, request, .. }: &Prompt) -> Vec<u8> {
        let thinking = match (
            spec.reasoning
                .as_ref()
                .and_then(|reasoning| reasoning.budget_tokens),
            spec.effort(),
        ) {
            (Some(budget), _) => json!({"thinkingBudget": budget}),
            (_, Some(Effort::None)) => json!({"thinkingBudget": 0}),
            (_, effort) => {
                json!({"thinkingLevel": effort.map(|effort| format!("{effort:?}").to_uppercase())})
            }
        };
        // Before Gemini 3, a schema cannot be combined with tools.
        let schema = request.output_format_without_tools();
        let mut body = json!({
            "systemInstruction": {"parts": [{"text": request.system}]},
            "generationConfig": {
                "maxOutputTokens": request.max_tokens,
                "temperature": spec.temperature.map(Amount::to_f64),
                "topP": spec.top_p.map(Amount::to_f64),
                "topK": spec.top_k,
                "stopSequences": spec.stop_sequences(),
                "thinkingConfig": thinking,
                "responseMimeType": schema.map(|_| "application/json"),
                "responseJsonSchema": schema,
            },
        });
        let tools = list(request.tools.iter().map(|tool| json!({"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.parameters})));
        body["tools"] = (!tools.is_null())
            .then(|| json!([{"functionDeclarations": tools}]))
            .into();
        let content =
            |(is_user, parts)| json!({"role": if is_user { "user" } else { "model" }, "parts": parts});
        body["contents"] = prompt.alternating(parts).into_iter().map(content).collect();
        encode(body)
    }

    fn counting(&self, prompt @ Prompt { spec, .. }: &Prompt) -> Option<(String, Value)> {
        let mut body = fields_of(
            &self.body(prompt),
            &["systemInstruction", "contents", "tools", "generationConfig"],
        )?;
        if spec.provider != Provider::VertexAI {
            body["model"] = format!("models/{}", spec.model.trim_start_matches("models/")).into();
            body = Value::from_iter([("generateContentRequest", body)]);
        }
        Some((model_url(spec, ":countTokens"), body))
    }

    fn decoder(&self, _: &HeaderMap) -> Box<dyn Decoder> {
        Box::<GeminiDecoder>::default()
    }

    fn tool_prompt_tokens(&self) -> u64 {
        100
    }
}

fn parts(entry: &Entry) -> Vec<Value> {
    let file = |file: &&File| match &file.source {
        Source::Url(url) => json!({"fileData": {"mimeType": file.media_type, "fileUri": url}}),
        Source::Base64(data) => json!({"inlineData": {"mimeType": file.media_type, "data": data}}),
    };
    // Results are matched by order, unless Gemini itself gave the call an id.
    let with_id = |mut call: Value, id: &str| {
        if id
            .strip_prefix("call_")
            .is_none_or(|rest| uuid::Uuid::try_parse(rest).is_err())
        {
            call["id"] = id.into();
        }
        call
    };
    let part = |block: &Block| match block {
        Block::Opaque(thought) => json!(thought),
        Block::Text(text, additions) => with(json!({"text": text}), *additions),
        Block::Call(call, additions) => with(
            json!({"functionCall": with_id(json!({"name": call.name, "args": call.arguments}), &call.id)}),
            *additions,
        ),
    };
    match entry {
        Entry::User { text, files } => files.iter().map(file).chain([json!({"text": text})]).collect(),
        Entry::Tool(result) => {
            let response = json!({if result.is_error { "error" } else { "output" }: result.text});
            vec![
                json!({"functionResponse": with_id(json!({"name": result.name, "response": response}), &result.call_id)}),
            ]
        }
        Entry::Assistant(blocks) => {
            let mut parts: Vec<Value> = blocks.iter().map(part).collect();
            let is_signed = parts.iter().any(|part| part.get(SIGNATURE).is_some());
            if let Some(first_call) = parts
                .iter_mut()
                .find(|part| !is_signed && part.get("functionCall").is_some())
            {
                first_call[SIGNATURE] = FOREIGN_SIGNATURE.into();
            }
            parts
        }
    }
}

#[derive(Default)]
struct GeminiDecoder {
    counts: Counts,
    has_stopped: bool,
    usage_is_final: bool,
}

impl Decoder for GeminiDecoder {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        let event: Value = serde_json::from_str(data).map_err(Failure::malformed)?;
        if let Some(error) = event.get("error") {
            return Err(Failure::in_stream(error));
        }
        reply.name_model(event["modelVersion"].as_str());
        let candidate = &event["candidates"][0];
        for part in candidate["content"]["parts"].as_array().into_iter().flatten() {
            let text = part["text"].as_str().unwrap_or_default();
            let is_signed = part.get(SIGNATURE).is_some();
            match part.get("functionCall") {
                Some(call) => reply.add_call(None, RawCall::new(&call["id"], &call["name"], &call["args"])),
                None if part["thought"] == true => {
                    if is_signed {
                        *reply.opaque(Some(reply.pieces.len() as u64), data.len()) =
                            part.as_object().cloned().unwrap_or_default();
                    }
                    continue;
                }
                None if part.get("inlineData").is_some() => reply.unsupported = Some("a file"),
                None if is_signed => reply.write_apart(text),
                None => reply.write(text),
            }
            reply.annotate(SIGNATURE, &part[SIGNATURE]);
        }
        if let Some(reason) = candidate["finishReason"].as_str() {
            reply.stopped(stop(reason));
        }
        if event["promptFeedback"].get("blockReason").is_some() {
            reply.stopped(Stop::Refused);
        }
        self.has_stopped = reply.stop.is_some();
        if let Some(usage) = event.get("usageMetadata") {
            self.counts.overwrite(usage.clone());
            self.usage_is_final |= self.has_stopped && usage.get("totalTokenCount").is_some();
        }
        Ok(())
    }

    fn usage(&self) -> Reported {
        // Gemini leaves out a count of zero.
        let count = |pointer| self.counts.get(&[pointer]).unwrap_or(0);
        let input = count("/promptTokenCount") + count("/toolUsePromptTokenCount");
        let candidates = count("/candidatesTokenCount");
        let thoughts = count("/thoughtsTokenCount");
        let has_thoughts_inside = count("/totalTokenCount") == input + candidates;
        let generated = if has_thoughts_inside {
            candidates
        } else {
            candidates + thoughts
        };
        let reported = Reported::of(
            Tokens {
                cached_input_tokens: count("/cachedContentTokenCount"),
                ..Tokens::of(input, generated, thoughts)
            },
            self.usage_is_final,
        );
        let details = self
            .counts
            .value("/promptTokensDetails")
            .and_then(Value::as_array);
        let has_audio = details
            .into_iter()
            .flatten()
            .any(|detail| detail["modality"] == "AUDIO");
        Reported {
            is_priced_apart: has_audio || self.counts.is_priced_apart(&["/serviceTier", "/trafficType"]),
            ..reported
        }
    }

    /// The API has no closing event.
    fn may_end(&self) -> bool {
        self.has_stopped
    }
}

fn stop(reason: &str) -> Stop {
    match reason {
        "STOP" => Stop::Finished,
        "MAX_TOKENS" | "CONTINUATION" => Stop::OutputLimit,
        "SAFETY"
        | "RECITATION"
        | "LANGUAGE"
        | "BLOCKLIST"
        | "PROHIBITED_CONTENT"
        | "SPII"
        | "MODEL_ARMOR"
        | "ESCALATION"
        | "PUP_LIMITED_DISABLED" => Stop::Refused,
        "IMAGE_SAFETY" | "IMAGE_PROHIBITED_CONTENT" | "IMAGE_RECITATION" => Stop::Refused,
        other => Stop::Other(other.into()),
    }
}
