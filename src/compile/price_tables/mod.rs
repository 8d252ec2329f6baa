//! Reads a model's prices from a table that someone else keeps.

mod genai_prices;
mod litellm;

use std::collections::{BTreeMap, BTreeSet};

use jiff::civil::Date;
use serde_json::Value;

use crate::accounting::{Amount, Prices, Pricing, Tier, us_dollars};

const NAMES_SHOWN_MAX: usize = 8;

pub struct PriceQuery<'a> {
    pub model: &'a str,
    /// As the table names it.
    pub provider: Option<&'a str>,
    /// Some tables keep earlier prices.
    pub day: Date,
}

#[derive(Debug)]
pub struct Quote {
    /// The table's own name for what was found.
    pub entry: String,
    pub pricing: Pricing,
    /// What the table charges that `pricing` cannot say.
    pub caveats: Vec<String>,
}

/// genai-prices has a list of providers, and LiteLLM a map of models.
pub fn quote(table: &Value, query: &PriceQuery) -> Result<Quote, String> {
    match table {
        Value::Array(providers) if providers.iter().any(|provider| provider["models"].is_array()) => {
            genai_prices::quote(providers, query)
        }
        Value::Object(models) if models.values().any(|model| model["litellm_provider"].is_string()) => {
            litellm::quote(models, query)
        }
        _ => Err(
            "the file is neither genai-prices' data.json nor LiteLLM's model_prices_and_context_window.json"
                .into(),
        ),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TokenKind {
    Input,
    CacheRead,
    CacheWrite,
    LongCacheWrite,
    Output,
}

/// Prices per million, each for calls with more input tokens than its number. Both tables are in dollars.
#[derive(Default)]
struct Rates(BTreeMap<(TokenKind, u64), Amount>);

impl Rates {
    /// Of two prices for the same tokens the higher stands, so that no cap is passed.
    fn add(&mut self, kind: TokenKind, above_input_tokens: u64, price: Amount) {
        let known = self.0.entry((kind, above_input_tokens)).or_default();
        *known = price.max(*known);
    }

    fn into_pricing(self, entry: &str) -> Result<Pricing, String> {
        let prices = |above: u64| {
            let price = |kind| {
                self.0
                    .range((kind, 0)..=(kind, above))
                    .next_back()
                    .map(|(_, price)| *price)
            };
            Some(Prices {
                input_per_million: price(TokenKind::Input)?,
                cached_input_per_million: price(TokenKind::CacheRead),
                cache_write_per_million: price(TokenKind::CacheWrite),
                long_cache_write_per_million: price(TokenKind::LongCacheWrite),
                // Models for embeddings have none.
                output_per_million: price(TokenKind::Output).unwrap_or_default(),
            })
        };
        let thresholds: BTreeSet<u64> = self
            .0
            .keys()
            .map(|(_, above)| *above)
            .filter(|above| *above > 0)
            .collect();
        let tier = |above| {
            Some(Tier {
                above_input_tokens: Amount::scaled(above, 0),
                prices: prices(above)?,
            })
        };
        Ok(Pricing {
            currency: us_dollars(),
            prices: prices(0).ok_or_else(|| format!("the table has no price by the token for {entry}"))?,
            tiers: thresholds.into_iter().filter_map(tier).collect(),
        })
    }
}

fn amount(entry: &str, field: &str, value: &Value) -> Result<Amount, String> {
    serde_json::from_value(value.clone())
        .map_err(|_| format!("the table's {field} for {entry} is not a price"))
}

fn not_found<'a>(query: &PriceQuery, names: impl Iterator<Item = &'a str>) -> String {
    let wanted = query.model.to_lowercase();
    let mut alike: Vec<&str> = names
        .filter(|name| name.to_lowercase().contains(&wanted))
        .collect();
    alike.sort_by_key(|name| (name.len(), *name));
    alike.dedup();
    alike.truncate(NAMES_SHOWN_MAX);
    let place = query
        .provider
        .map(|provider| format!(" at {provider}"))
        .unwrap_or_default();
    let hint = if alike.is_empty() {
        String::new()
    } else {
        format!("; it has {}", alike.join(", "))
    };
    format!("the table has no model {}{place}{hint}", query.model)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn ask(table: &Value, model: &str, provider: Option<&str>) -> Result<(Value, usize), String> {
        let query = PriceQuery {
            model,
            provider,
            day: jiff::civil::date(2027, 1, 15),
        };
        quote(table, &query).map(|quote| (json!(quote.pricing), quote.caveats.len()))
    }

    fn plain(input: &str, output: &str) -> Value {
        json!({"currency": "USD", "inputPerMillion": input, "outputPerMillion": output})
    }

    #[test]
    fn both_tables_give_the_same_tiers_and_cache_prices() {
        let tiered =
            |base: f64, price: f64| json!({"base": base, "tiers": [{"start": 200_000, "price": price}]});
        let prices = json!({"input_mtok": tiered(3.0, 6.0), "output_mtok": tiered(15.0, 22.5), "cache_read_mtok": 0.3, "cache_write_1h_mtok": tiered(6.0, 12.0)});
        let genai = json!([{"id": "acme", "models": [{"id": "big", "match": {"starts_with": "big"}, "prices": prices}]}]);
        let litellm = json!({"acme/big": {
            "litellm_provider": "acme",
            "input_cost_per_token": 3e-6,
            "input_cost_per_token_batches": 1e-6,
            "input_cost_per_token_above_200k_tokens": 6e-6,
            "input_cost_per_token_above_200k_tokens_priority": 9e-6,
            "output_cost_per_token": 1.5e-5,
            "output_cost_per_token_above_200k_tokens": 2.25e-5,
            "cache_read_input_token_cost": 3.000_000_000_000_000_4e-7,
            "cache_creation_input_token_cost": 0.0,
            "cache_creation_input_token_cost_above_1hr": 6e-6,
            "cache_creation_input_token_cost_above_1hr_above_200k_tokens": 1.2e-5,
        }});
        let tier = json!({"aboveInputTokens": "200000", "inputPerMillion": "6", "cachedInputPerMillion": "0.3", "longCacheWritePerMillion": "12", "outputPerMillion": "22.5"});
        let expected = json!({"currency": "USD", "inputPerMillion": "3", "cachedInputPerMillion": "0.3", "longCacheWritePerMillion": "6", "outputPerMillion": "15", "tiers": [tier]});
        assert_eq!(ask(&genai, "BIG-2027", None), Ok((expected.clone(), 0)));
        assert_eq!(ask(&litellm, "big", Some("acme")), Ok((expected, 0)));
        assert!(
            ask(&litellm, "big", None)
                .unwrap_err()
                .ends_with("it has acme/big")
        );
    }

    #[test]
    fn a_scheduled_price_holds_from_its_day() {
        let change = |day: &str, price: f64| json!({"effective_at": format!("{day}T08:00:00Z"), "input_cost_per_token": price, "cache_read_input_token_cost": null});
        let schedule = [
            change("2027-01-16", 9e-6),
            change("2027-01-15", 3e-6),
            change("2027-01-01", 2e-6),
        ];
        let table = json!({"m": {"litellm_provider": "acme", "input_cost_per_token": 1e-6, "output_cost_per_token": 5e-6, "cache_read_input_token_cost": 1e-7, "scheduled_pricing": schedule}});
        assert_eq!(ask(&table, "m", None), Ok((plain("3", "5"), 0)));
    }

    #[test]
    fn the_price_is_the_days_and_the_dearest_hours_and_an_unclear_provider_is_asked_for() {
        let prices = |price: u64| json!({"input_mtok": price, "output_mtok": price});
        let model =
            |id: &str, prices: Value| json!({"id": id, "match": {"or": [{"equals": id}]}, "prices": prices});
        let since = |day: &str, price| json!({"constraint": {"start_date": day}, "prices": prices(price)});
        let by_day = json!([{"prices": prices(9)}, since("2027-01-15", 4), since("2027-01-16", 1)]);
        let by_hour = json!([{"prices": prices(1)}, {"constraint": {"start_time": "01:00:00Z", "end_time": "09:00:00Z"}, "prices": prices(2)}]);
        let table = json!([
            {"id": "reseller", "models": [model("maker-1", prices(20)), model("open", prices(5)), model("free", json!({}))]},
            {"id": "maker", "model_match": {"regex": "^maker-\\d"}, "models": [model("maker-1", by_day), model("open", by_hour)]},
            {"id": "cloud", "fallback_model_providers": ["maker"], "models": []},
        ]);
        assert_eq!(ask(&table, "maker-1", None), Ok((plain("4", "4"), 0)));
        assert_eq!(ask(&table, "open", Some("cloud")), Ok((plain("2", "2"), 1)));
        for (model, provider, said) in [
            ("open", None, "reseller, maker"),
            ("free", None, "no price"),
            ("open", Some("nobody"), "no provider"),
            ("other", None, "no model"),
        ] {
            assert!(
                ask(&table, model, provider).unwrap_err().contains(said),
                "{model}"
            );
        }
        assert!(ask(&json!({"a": 1}), "a", None).unwrap_err().contains("neither"));
    }
}
