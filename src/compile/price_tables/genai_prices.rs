//! Pydantic's genai-prices, in the first and second version of its `data.json`.

use jiff::civil::Date;
use serde_json::Value;

use super::{PriceQuery, Quote, Rates, TokenKind, amount, not_found};

/// Only what Cardinal never sends or asks for is left out unsaid.
const UNUSED: [&str; 1] = ["web_searches_kcount"];

pub(super) fn quote(providers: &[Value], query: &PriceQuery) -> Result<Quote, String> {
    let (provider, model) = find(providers, query)?;
    let entry = format!("{}/{}", id(provider), id(model));
    let in_force = prices_on(&model["prices"], query.day);
    let mut caveats = Vec::from_iter(
        (in_force.len() > 1).then(|| "its prices change with the hour, and these are the highest".to_owned()),
    );
    let mut rates = Rates::default();
    for (field, price) in in_force.into_iter().filter_map(Value::as_object).flatten() {
        let kind = match field.as_str() {
            "input_mtok" => TokenKind::Input,
            "cache_read_mtok" => TokenKind::CacheRead,
            "cache_write_mtok" => TokenKind::CacheWrite,
            "cache_write_1h_mtok" => TokenKind::LongCacheWrite,
            "output_mtok" => TokenKind::Output,
            other => {
                caveats.extend((!UNUSED.contains(&other)).then(|| format!("its price {other} is left out")));
                continue;
            }
        };
        rates.add(
            kind,
            0,
            amount(&entry, field, price.get("base").unwrap_or(price))?.rounded(),
        );
        for tier in list(&price["tiers"]) {
            let start = amount(&entry, field, &tier["start"])?.floor();
            rates.add(kind, start, amount(&entry, field, &tier["price"])?.rounded());
        }
    }
    Ok(Quote {
        pricing: rates.into_pricing(&entry)?,
        entry,
        caveats,
    })
}

/// With no provider named, it is the one that claims the model's name, or the only one that has the model.
fn find<'a>(providers: &'a [Value], query: &PriceQuery) -> Result<(&'a Value, &'a Value), String> {
    let name = query.model.to_lowercase();
    let named = |wanted: &str| providers.iter().find(|provider| id(provider) == wanted);
    let offer = |provider: &'a Value| {
        let model = list(&provider["models"])
            .iter()
            .find(|model| matches(&model["match"], &name))?;
        Some((provider, model))
    };
    let missing = || {
        not_found(
            query,
            providers
                .iter()
                .flat_map(|provider| list(&provider["models"]))
                .map(id),
        )
    };
    if let Some(wanted) = query.provider {
        let provider = named(wanted).ok_or_else(|| {
            format!(
                "the table has no provider {wanted}; it has {}",
                ids(providers.iter())
            )
        })?;
        let fallbacks = list(&provider["fallback_model_providers"])
            .iter()
            .filter_map(|other| named(other.as_str()?));
        return [provider]
            .into_iter()
            .chain(fallbacks)
            .find_map(offer)
            .ok_or_else(missing);
    }
    let offers: Vec<_> = providers.iter().filter_map(offer).collect();
    let makers = offers
        .iter()
        .find(|(provider, _)| matches(&provider["model_match"], &name));
    match (makers, &offers[..]) {
        (Some(offer), _) | (None, [offer]) => Ok(*offer),
        (None, []) => Err(missing()),
        (None, _) => Err(format!(
            "several providers have {}; name one with --provider: {}",
            query.model,
            ids(offers.iter().map(|(provider, _)| *provider))
        )),
    }
}

/// The last prices that have begun by that day, and any later ones that are for some hours.
fn prices_on(prices: &Value, day: Date) -> Vec<&Value> {
    let Value::Array(conditional) = prices else {
        return vec![prices];
    };
    let mut in_force = Vec::new();
    for item in conditional {
        let constraint = &item["constraint"];
        let start = constraint["start_date"]
            .as_str()
            .and_then(|start| start.parse::<Date>().ok());
        if start.is_some_and(|start| start > day) {
            continue;
        }
        if constraint["start_time"].is_null() {
            in_force.clear();
        }
        in_force.push(&item["prices"]);
    }
    in_force
}

/// `name` is in lower case.
fn matches(clause: &Value, name: &str) -> bool {
    let Some((operator, operand)) = clause.as_object().and_then(|fields| fields.iter().next()) else {
        return false;
    };
    let text = operand.as_str().unwrap_or_default();
    match operator.as_str() {
        "or" => list(operand).iter().any(|clause| matches(clause, name)),
        "and" => list(operand).iter().all(|clause| matches(clause, name)),
        "equals" => name == text.to_lowercase(),
        "starts_with" => name.starts_with(&text.to_lowercase()),
        "ends_with" => name.ends_with(&text.to_lowercase()),
        "contains" => name.contains(&text.to_lowercase()),
        "regex" => regex::Regex::new(text).is_ok_and(|pattern| pattern.is_match(name)),
        _ => false,
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn id(value: &Value) -> &str {
    value["id"].as_str().unwrap_or_default()
}

fn ids<'a>(providers: impl Iterator<Item = &'a Value>) -> String {
    providers.map(id).collect::<Vec<_>>().join(", ")
}
