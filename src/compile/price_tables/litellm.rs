//! LiteLLM's `model_prices_and_context_window.json`, whose prices are by the token.

use jiff::{Timestamp, civil::Date};
use serde_json::{Map, Value};

use super::{PriceQuery, Quote, Rates, TokenKind, amount, not_found};
use crate::accounting::{Amount, utc_day};

/// What a call of Cardinal's can be charged for, beside plain tokens.
const LEFT_OUT: [&str; 4] = [
    "input_cost_per_audio_token",
    "input_cost_per_image",
    "input_cost_per_request",
    "off_peak_pricing",
];

pub(super) fn quote(models: &Map<String, Value>, query: &PriceQuery) -> Result<Quote, String> {
    let prefixed = query
        .provider
        .and_then(|provider| models.get_key_value(&format!("{provider}/{}", query.model)));
    let is_providers = |model: &Value| {
        let own = model["litellm_provider"].as_str().unwrap_or_default();
        // It has names such as `bedrock_converse` and `vertex_ai-language-models`.
        query.provider.is_none_or(|provider| own.starts_with(provider))
    };
    let found = prefixed.or(models
        .get_key_value(query.model)
        .filter(|(_, model)| is_providers(model)));
    let (entry, model) = found.ok_or_else(|| not_found(query, models.keys().map(String::as_str)))?;
    let model = &on_day(model, query.day);
    let mut rates = Rates::default();
    add_fields(&mut rates, entry, model, 0)?;
    for tier in model["tiered_pricing"].as_array().into_iter().flatten() {
        // Tiers of other things, such as searches, have no range.
        if let Some(range) = tier.get("range") {
            add_fields(
                &mut rates,
                entry,
                tier,
                amount(entry, "range", &range[0])?.floor(),
            )?;
        }
    }
    let left_out = LEFT_OUT
        .iter()
        .filter(|field| model.get(field).is_some_and(|price| *price != 0.0));
    Ok(Quote {
        pricing: rates.into_pricing(entry)?,
        entry: entry.clone(),
        caveats: left_out
            .map(|field| format!("its price {field} is left out"))
            .collect(),
    })
}

/// With the changes of price that are scheduled for that day or earlier. A null takes a price away.
fn on_day(model: &Value, day: Date) -> Value {
    let changes = model["scheduled_pricing"].as_array().into_iter().flatten();
    let mut due: Vec<(Timestamp, _)> = changes
        .filter_map(|change| {
            Some((
                change["effective_at"].as_str()?.parse().ok()?,
                change.as_object()?,
            ))
        })
        .filter(|(time, _)| utc_day(*time) <= day)
        .collect();
    due.sort_by_key(|(time, _)| *time);
    let mut fields = model.as_object().cloned().unwrap_or_default();
    fields.extend(due.into_iter().flat_map(|(_, change)| change.clone()));
    fields.retain(|_, value| !value.is_null());
    fields.into()
}

fn add_fields(rates: &mut Rates, entry: &str, fields: &Value, above_input_tokens: u64) -> Result<(), String> {
    for (field, price) in fields.as_object().into_iter().flatten() {
        let (name, above) = split_tier(field).unwrap_or((field, above_input_tokens));
        let kind = match name {
            "input_cost_per_token" => TokenKind::Input,
            "cache_read_input_token_cost" | "input_cost_per_token_cache_hit" => TokenKind::CacheRead,
            "cache_creation_input_token_cost" => TokenKind::CacheWrite,
            "cache_creation_input_token_cost_above_1hr" => TokenKind::LongCacheWrite,
            "output_cost_per_token" | "output_cost_per_reasoning_token" => TokenKind::Output,
            _ => continue,
        };
        let price = amount(entry, field, price)?.per_million();
        // For a cache write, zero stands for no price of its own.
        if kind != TokenKind::CacheWrite || price > Amount::default() {
            rates.add(kind, above, price);
        }
    }
    Ok(())
}

/// As in `input_cost_per_token_above_200k_tokens`.
fn split_tier(field: &str) -> Option<(&str, u64)> {
    let (name, thousands) = field.strip_suffix("k_tokens")?.rsplit_once("_above_")?;
    Some((name, thousands.parse::<u64>().ok()?.checked_mul(1000)?))
}
