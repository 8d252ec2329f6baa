//! The usage in a reply that is not streamed. It is put as a stream's last event, so that each format has one decoder.

use reqwest::header::HeaderMap;
use serde::Deserialize;
use serde_json::{Value, json};

use super::endpoint::{Endpoint, Format, Purpose};
use crate::{
    accounting::{Reported, Tokens},
    model::{Reply, usage_fields::count},
};

const BEDROCKS_COUNT: &str = "x-amzn-bedrock-input-token-count";

/// The fields of every format that the bill goes by. The answer itself is skipped.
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
    stop_reason: Option<String>,
    #[serde(alias = "inputTextTokenCount")]
    prompt_eval_count: Value,
    eval_count: Value,
    predictions: Vec<Prediction>,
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
    let _ = decoder.event(&last_event(endpoint.format, summary).to_string(), reply);
    let mut reported = decoder.usage();
    // Some compatible servers do not count the output, and send zero.
    reported.is_final &= embeds || endpoint.format != Format::Chat || reported.tokens.generated() > 0;
    reported
}

fn last_event(format: Format, summary: Summary) -> Value {
    let Summary {
        usage, service_tier, ..
    } = summary;
    match format {
        Format::Chat => {
            json!({"choices": [{"finish_reason": "stop"}], "usage": usage, "service_tier": service_tier})
        }
        Format::Responses => {
            json!({"type": "response.completed", "response": {"usage": usage, "service_tier": service_tier}})
        }
        Format::Messages => {
            json!({"delta": {"stop_reason": summary.stop_reason.unwrap_or_default()}, "usage": usage})
        }
        Format::Gemini => json!({"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage}),
        Format::Converse => {
            let performance = summary.performance_config;
            json!({"metadata": {"usage": usage, "serviceTier": service_tier, "performanceConfig": performance}})
        }
        Format::Ollama => {
            json!({"done": true, "prompt_eval_count": summary.prompt_eval_count, "eval_count": summary.eval_count})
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
