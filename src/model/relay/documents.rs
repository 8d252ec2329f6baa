//! The usage and the stop reason in a reply that is not streamed. They are put as a stream's last events, so that each format has one decoder.

use reqwest::header::HeaderMap;
use serde::Deserialize;
use serde_json::{Value, json};

use super::endpoint::{Endpoint, Format, Purpose};
use crate::{
    accounting::{Reported, Tokens},
    model::{Reply, usage_fields::count},
};

const BEDROCKS_COUNT: &str = "x-amzn-bedrock-input-token-count";

/// The fields of every format that the bill and the ending go by. The answer itself is skipped.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Summary {
    #[serde(alias = "modelVersion")]
    model: Value,
    #[serde(alias = "usageMetadata")]
    usage: Value,
    #[serde(alias = "serviceTier")]
    service_tier: Value,
    #[serde(rename = "performanceConfig")]
    performance_config: Value,
    #[serde(alias = "stopReason", alias = "done_reason")]
    stop_reason: Value,
    #[serde(alias = "candidates")]
    choices: Option<Vec<Option<Choice>>>,
    status: Value,
    incomplete_details: Value,
    #[serde(rename = "promptFeedback")]
    prompt_feedback: Value,
    #[serde(alias = "inputTextTokenCount")]
    prompt_eval_count: Value,
    eval_count: Value,
    predictions: Vec<Prediction>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice {
    #[serde(alias = "finishReason")]
    finish_reason: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Prediction {
    embeddings: Embedding,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Embedding {
    statistics: Value,
}

/// It is not final if the document cannot be read.
pub(super) fn usage(
    endpoint: &Endpoint,
    headers: &HeaderMap,
    document: &[u8],
    reply: &mut Reply,
) -> Reported {
    let summary = match document.trim_ascii_start().first() {
        Some(b'[') => serde_json::from_slice::<Vec<Summary>>(document)
            .ok()
            .and_then(|events| events.into_iter().rfind(|event| event.usage.is_object())),
        _ => serde_json::from_slice(document).ok(),
    };
    let mut summary = summary.unwrap_or_default();
    reply.name_model(summary.model.as_str());
    let embeds = endpoint.purpose == Purpose::Embed;
    if embeds && endpoint.format != Format::Chat {
        return Reported::of(Tokens::of(embedded_tokens(&summary, headers), 0, 0), true);
    }
    if embeds && let Some(usage) = summary.usage.as_object_mut() {
        let total = usage.get("total_tokens").cloned().unwrap_or_default();
        usage.entry("prompt_tokens").or_insert(total);
        usage.insert("completion_tokens".into(), 0.into());
    }
    let mut decoder = endpoint.adapter().decoder(headers);
    for event in last_events(endpoint.format, &summary) {
        let _ = decoder.event(&event.to_string(), reply);
    }
    let mut reported = decoder.usage();
    // Some compatible servers do not count the output, and send zero.
    reported.is_final &= embeds || endpoint.format != Format::Chat || reported.tokens.generated() > 0;
    reported
}

/// A document that gives no reason has arrived whole, and is taken for finished.
fn last_events(format: Format, summary: &Summary) -> Vec<Value> {
    let Summary {
        usage, service_tier, ..
    } = summary;
    let or = |reason: &Value, finished: &'static str| {
        json!(reason.as_str().filter(|it| !it.is_empty()).unwrap_or(finished))
    };
    let of_choice = |finished| {
        let choices = summary.choices.iter().flatten().flatten();
        let mut reasons = choices.map(|choice| or(&choice.finish_reason, finished));
        reasons
            .find(|reason| reason != finished && reason != "tool_calls")
            .unwrap_or(finished.into())
    };
    match format {
        Format::Chat => vec![
            json!({"choices": [{"finish_reason": of_choice("stop")}], "usage": usage, "service_tier": service_tier}),
        ],
        Format::Responses => {
            let response = json!({"status": or(&summary.status, "completed"), "incomplete_details": summary.incomplete_details, "usage": usage, "service_tier": service_tier});
            vec![json!({"type": "response.completed", "response": response})]
        }
        Format::Messages => {
            vec![json!({"delta": {"stop_reason": or(&summary.stop_reason, "end_turn")}, "usage": usage})]
        }
        Format::Gemini => vec![
            json!({"candidates": [{"finishReason": of_choice("STOP")}], "promptFeedback": summary.prompt_feedback, "usageMetadata": usage}),
        ],
        Format::Converse => vec![
            json!({"messageStop": {"stopReason": or(&summary.stop_reason, "end_turn")}}),
            json!({"metadata": {"usage": usage, "serviceTier": service_tier, "performanceConfig": summary.performance_config}}),
        ],
        Format::Ollama => {
            let reason = or(&summary.stop_reason, "stop");
            vec![
                json!({"done": true, "done_reason": reason, "prompt_eval_count": summary.prompt_eval_count, "eval_count": summary.eval_count}),
            ]
        }
    }
}

/// Zero if the provider does not say.
fn embedded_tokens(summary: &Summary, headers: &HeaderMap) -> u64 {
    let in_header = headers
        .get(BEDROCKS_COUNT)
        .and_then(|text| count(&text.to_str().ok()?.parse().ok()?));
    let predicted = summary
        .predictions
        .iter()
        .filter_map(|it| count(&it.embeddings.statistics["token_count"]));
    count(&summary.usage["promptTokenCount"])
        .or(count(&summary.prompt_eval_count))
        .or(in_header)
        .unwrap_or_else(|| predicted.sum())
}
