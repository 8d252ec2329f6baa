//! What Claude needs, whether it is reached at Anthropic, Vertex AI or Bedrock.

use serde_json::{Value, json};

use crate::{api::Effort, model::prompt::Prompt};

pub const TOOL_PROMPT_TOKENS: u64 = 700;
const THINKING_TOKENS_MIN: u64 = 1024;
/// Keywords that can be left out of a schema without making it refuse anything.
const BOUNDS: [&str; 13] = [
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
    "pattern",
    "format",
    "$schema",
];

/// The `thinking` setting. A budget must stay under the output limit, which a spending budget may
/// have lowered, and a turn that has lost its thinking cannot go on with it.
pub fn thinking(prompt: &Prompt) -> Value {
    let Some(reasoning) = &prompt.spec.reasoning else {
        return Value::Null;
    };
    match (reasoning.budget_tokens, reasoning.effort) {
        (Some(budget), _) => {
            let budget =
                thinking_budget(budget.0, prompt.request.max_tokens).filter(|_| !prompt.has_lost_thinking());
            budget
                .map(|budget| json!({"type": "enabled", "budget_tokens": budget}))
                .into()
        }
        (_, Some(Effort::None)) => json!({"type": "disabled"}),
        (_, effort) => effort.map(|_| json!({"type": "adaptive"})).into(),
    }
}

/// `None` if the output limit leaves too little to think with.
pub fn thinking_budget(asked: u64, limit: u64) -> Option<u64> {
    let asked = asked.max(THINKING_TOKENS_MIN);
    Some(if asked < limit { asked } else { limit / 2 }).filter(|budget| *budget >= THINKING_TOKENS_MIN)
}

pub fn effort(prompt: &Prompt) -> Option<Effort> {
    prompt.spec.effort().filter(|effort| *effort != Effort::None)
}

/// Claude takes only closed objects with no bounds. `None` if the schema cannot be put that way, which
/// leaves it to the prompt. Either way the answer is checked by the whole schema.
pub fn strict_schema(schema: &Value) -> Option<Value> {
    let mut strict = json!({});
    for (keyword, value) in schema.as_object()? {
        strict[keyword] = match (keyword.as_str(), value) {
            (bound, _) if BOUNDS.contains(&bound) => continue,
            ("properties", Value::Object(named)) => named
                .iter()
                .map(|(name, inner)| Some((name.clone(), strict_schema(inner)?)))
                .collect::<Option<_>>()?,
            ("anyOf", Value::Array(options)) => options.iter().map(strict_schema).collect::<Option<_>>()?,
            ("items", _) => strict_schema(value)?,
            ("type" | "required" | "enum" | "const" | "title" | "description" | "default", _)
            | ("additionalProperties", Value::Bool(false)) => value.clone(),
            _ => return None,
        };
    }
    let types = schema["type"]
        .as_array()
        .map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    if types.iter().any(|name| name == "object") {
        schema.get("properties")?;
        strict["additionalProperties"] = false.into();
    }
    ["type", "anyOf", "enum", "const"]
        .iter()
        .find_map(|keyword| schema.get(keyword))
        .map(|_| strict)
}
