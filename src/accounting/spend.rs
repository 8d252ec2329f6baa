use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Amount, Charge, Cost, CostSource, Tokens, tokens::add_count};

/// Providers choose the names in `models`, so their number needs a bound.
const MODELS_MAX: usize = 32;
/// The same goes for currencies. A sum in several is marked as an estimate.
const CURRENCIES_MAX: usize = 16;
const OTHER_MODELS: &str = "(other)";

/// What some model calls spent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Spend {
    #[serde(flatten)]
    pub tokens: Tokens,
    /// Calls that may have been billed but ended without their final usage. The token counts hold
    /// only what the provider did report.
    #[serde(default)]
    pub unreported_calls: u64,
    /// What the calls cost. Absent when none of them had a price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<Cost>,
    /// What was spent in currencies other than that of `cost`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_costs: Vec<Cost>,
    /// The cache writes that have the longer lifetime. Only usage records have it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub long_cache_write_tokens: u64,
    /// What Budgets count on top: estimates, and the chart's higher prices. Only usage records have it.
    #[serde(default, skip_serializing_if = "Charge::is_zero")]
    pub surcharge: Charge,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Spend {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn add(&mut self, other: &Self) {
        let has_unpriced_part = self.is_unpriced() || other.is_unpriced();
        self.tokens += other.tokens;
        add_count(&mut self.unreported_calls, other.unreported_calls);
        add_count(&mut self.long_cache_write_tokens, other.long_cache_write_tokens);
        self.surcharge = self.surcharge.plus(other.surcharge);

        let mut costs: Vec<Cost> = self.cost.take().into_iter().collect();
        costs.append(&mut self.other_costs);
        for cost in other.costs() {
            let has_room = costs.len() < CURRENCIES_MAX;
            match costs.iter_mut().find(|sum| sum.currency == cost.currency) {
                Some(sum) => {
                    sum.amount = sum.amount.plus(cost.amount);
                    sum.source = sum.source.max(cost.source);
                }
                None if has_room => costs.push(cost.clone()),
                None => {}
            }
        }
        costs.sort_by(|a, b| a.currency.cmp(&b.currency));
        // With several currencies, no single amount is the whole cost.
        if has_unpriced_part || costs.len() > 1 {
            costs
                .iter_mut()
                .for_each(|cost| cost.source = CostSource::Estimate);
        }
        let mut costs = costs.into_iter();
        self.cost = costs.next();
        self.other_costs = costs.collect();
    }

    pub fn costs(&self) -> impl Iterator<Item = &Cost> {
        self.cost.iter().chain(&self.other_costs)
    }

    pub fn cost_in(&self, currency: &str) -> Amount {
        self.costs()
            .filter(|cost| cost.currency == currency)
            .map(|cost| cost.amount)
            .sum()
    }

    /// The same counts, at another cost.
    pub fn costing(&self, cost: Cost) -> Self {
        Self {
            cost: Some(cost),
            other_costs: Vec::new(),
            ..self.clone()
        }
    }

    /// Every currency's amount, for people. `None` when nothing had a price.
    pub fn cost_text(&self) -> Option<String> {
        let first = self.cost.as_ref()?.to_string();
        Some(
            self.other_costs
                .iter()
                .fold(first, |text, cost| format!("{text} + {cost}")),
        )
    }

    /// Rises with every call that is added.
    pub fn progress(&self) -> (u64, u64) {
        (self.tokens.total_tokens, self.unreported_calls)
    }

    pub fn is_unpriced(&self) -> bool {
        self.cost.is_none() && self.progress() > (0, 0)
    }
}

/// What one model's calls spent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ModelSpend {
    /// The model that the provider named in its response, or else the configured one.
    pub model: String,
    #[serde(flatten)]
    pub spend: Spend,
}

/// Spend in total and by model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    #[serde(flatten)]
    pub spend: Spend,
    /// The same counts by model; they sum to the totals. Models past the first 32 are summed under
    /// `(other)`.
    #[serde(default)]
    pub models: Vec<ModelSpend>,
}

impl Usage {
    pub fn record(&mut self, call: &ModelSpend) {
        self.spend.add(&call.spend);
        let name = self.name_for(&call.model);
        match self.position(name) {
            Ok(index) => self.models[index].spend.add(&call.spend),
            Err(index) => self.models.insert(
                index,
                ModelSpend {
                    model: name.into(),
                    spend: call.spend.clone(),
                },
            ),
        }
    }

    /// The name that a model's spend goes under.
    pub fn name_for<'a>(&self, model: &'a str) -> &'a str {
        if self.position(model).is_err() && self.models.len() >= MODELS_MAX {
            OTHER_MODELS
        } else {
            model
        }
    }

    fn position(&self, model: &str) -> Result<usize, usize> {
        self.models.binary_search_by(|row| row.model.as_str().cmp(model))
    }

    pub fn add(&mut self, other: &Self) {
        other.models.iter().for_each(|model| self.record(model));
    }
}
