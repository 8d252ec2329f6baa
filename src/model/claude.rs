//! What Claude needs, whether it is reached at Anthropic, Vertex AI or Bedrock.

use serde_json::{Value, json};

use super::prompt::Prompt;
use crate::api::Effort;

pub const TOOL_PROMPT_TOKENS: u64 = 700;
const THINKING_TOKENS_MIN: u64 = 1024;

/// The `thinking` setting. A budget must stay under the output limit, which a spending budget may
/// have lowered, and a turn that has lost its thinking cannot go on with it.
pub fn thinking(prompt: &Prompt) -> Value {
    let Some(reasoning) = &prompt.spec.reasoning else { return Value::Null };
    match (reasoning.budget_tokens, reasoning.effort) {
        (Some(budget), _) => {
            let budget = budget.0.max(THINKING_TOKENS_MIN).min(prompt.request.max_tokens.saturating_sub(1));
            (budget >= THINKING_TOKENS_MIN && !prompt.has_lost_thinking())
                .then(|| json!({"type": "enabled", "budget_tokens": budget}))
                .into()
        }
        (_, Some(Effort::None)) => json!({"type": "disabled"}),
        (_, effort) => effort.map(|_| json!({"type": "adaptive"})).into(),
    }
}

pub fn effort(prompt: &Prompt) -> Option<Effort> {
    prompt.spec.effort().filter(|effort| *effort != Effort::None)
}

/// Claude takes only closed objects with no bounds. The answer is still checked by the whole schema.
pub fn strict_schema(schema: &Value) -> Value {
    const BOUNDS: [&str; 11] = [
        "minimum",
        "maximum",
        "exclusiveMinimum",
        "exclusiveMaximum",
        "multipleOf",
        "minLength",
        "maxLength",
        "minItems",
        "maxItems",
        "uniqueItems",
        "$schema",
    ];
    let Value::Object(node) = schema else { return schema.clone() };
    let mut strict = json!({});
    for (keyword, value) in node.iter().filter(|(keyword, _)| !BOUNDS.contains(&keyword.as_str())) {
        strict[keyword] = match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.iter().map(|(name, inner)| (name.clone(), strict_schema(inner))).collect()
            }
            ("anyOf" | "allOf", Value::Array(options)) => options.iter().map(strict_schema).collect(),
            ("items", _) => strict_schema(value),
            _ => value.clone(),
        };
    }
    if schema["type"] == "object" {
        strict["additionalProperties"] = false.into();
    }
    strict
}
