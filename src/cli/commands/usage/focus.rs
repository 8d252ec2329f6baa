//! The bill as a dataset of FOCUS 1.2, the FinOps Foundation's format, in CSV.

use std::{collections::BTreeMap, io::Write};

use jiff::civil::Date;
use serde::Serialize;
use serde_json::json;

use super::{print::inert, report::Fact};
use crate::accounting::{Amount, Cost, Period, Sku, Spend, us_dollars};

/// For rows from before providers were recorded, and for a cost that is not known.
const UNKNOWN: &str = "unknown";

/// What tells lines apart. The rest of a row's SKU, and its store, are summed over.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Subject {
    day: Date,
    namespace: String,
    agent: String,
    provider: String,
    model_config: String,
    model: String,
    tags: String,
    currency: Option<String>,
    /// A PriceCorrection's name, and its currency.
    correction: Option<(String, String)>,
}

#[derive(Default)]
struct Sums {
    original: Spend,
    billed: Spend,
    is_stale: bool,
}

/// FOCUS wants `x_` before a column that it does not define.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Line {
    billing_account_id: String,
    billing_account_name: String,
    billing_period_start: String,
    billing_period_end: String,
    charge_period_start: String,
    charge_period_end: String,
    charge_category: &'static str,
    charge_class: Option<&'static str>,
    charge_frequency: &'static str,
    charge_description: String,
    billing_currency: String,
    billed_cost: String,
    effective_cost: String,
    contracted_cost: String,
    list_cost: String,
    pricing_quantity: String,
    pricing_unit: &'static str,
    consumed_quantity: String,
    consumed_unit: &'static str,
    /// Always empty. The validator cannot check a quantity without it.
    commitment_discount_status: Option<String>,
    provider_name: String,
    publisher_name: String,
    invoice_issuer_name: String,
    invoice_id: Option<String>,
    service_name: String,
    service_category: &'static str,
    service_subcategory: &'static str,
    sub_account_id: String,
    sub_account_name: String,
    resource_id: String,
    resource_name: String,
    resource_type: &'static str,
    tags: String,
    #[serde(rename = "x_ModelConfig")]
    model_config: String,
    #[serde(rename = "x_InputTokens")]
    input_tokens: u64,
    #[serde(rename = "x_CachedInputTokens")]
    cached_input_tokens: u64,
    #[serde(rename = "x_CacheWriteTokens")]
    cache_write_tokens: u64,
    #[serde(rename = "x_OutputTokens")]
    output_tokens: u64,
    #[serde(rename = "x_ReasoningTokens")]
    reasoning_tokens: u64,
    #[serde(rename = "x_UnreportedCalls")]
    unreported_calls: u64,
    #[serde(rename = "x_CostSource")]
    cost_source: String,
    #[serde(rename = "x_PriceCorrection")]
    price_correction: Option<String>,
    #[serde(rename = "x_Stale")]
    is_stale: bool,
}

#[derive(Default)]
pub struct Dataset(BTreeMap<Subject, Sums>);

impl Dataset {
    pub fn add(&mut self, fact: Fact) {
        let own = Sku::other_labels(fact.spender.labels).map(|(key, value)| (key.clone(), value));
        // No label's key has a colon, so an Agent cannot pass its own for its namespace's.
        let namespaces = fact
            .spender
            .namespace_labels
            .iter()
            .map(|(key, value)| (format!("namespace:{key}"), value));
        let subject = Subject {
            day: fact.day,
            namespace: fact.spender.namespace.into(),
            agent: fact.agent.into(),
            provider: if fact.sku.provider.is_empty() {
                UNKNOWN
            } else {
                fact.sku.provider
            }
            .into(),
            model_config: fact.sku.model_config.into(),
            model: fact.model.into(),
            tags: json!(BTreeMap::from_iter(own.chain(namespaces))).to_string(),
            currency: fact.original.cost.as_ref().map(|cost| cost.currency.clone()),
            correction: fact
                .correction
                .map(|it| (it.name.clone(), it.cost.currency.clone())),
        };
        let sums = self.0.entry(subject).or_default();
        sums.original.add(fact.original);
        sums.billed.add(&fact.billed());
        sums.is_stale |= fact.is_stale;
    }

    pub fn write(&self, out: &mut impl Write, billing_account: &str) -> anyhow::Result<()> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        // The titles come with the first line, and a dataset with none needs them too.
        writer.serialize(Line::default())?;
        let blank = writer.into_inner()?;
        out.write_all(
            blank
                .split_inclusive(|byte| *byte == b'\n')
                .next()
                .unwrap_or_default(),
        )?;

        let mut writer = csv::WriterBuilder::new()
            .has_headers(false)
            .from_writer(Vec::new());
        for (subject, sums) in &self.0 {
            let base = Line::about(subject, sums.is_stale, billing_account);
            for line in base.usage(&sums.original).chain(base.adjustments(subject, sums)) {
                writer.serialize(line)?;
            }
        }
        Ok(out.write_all(&writer.into_inner()?)?)
    }
}

impl Line {
    fn about(subject: &Subject, is_stale: bool, billing_account: &str) -> Self {
        let Subject {
            day,
            namespace,
            agent,
            ..
        } = subject;
        let midnight = |day: Date| format!("{day}T00:00:00Z");
        let provider = inert(subject.provider.clone());
        let model = inert(subject.model.clone());
        Self {
            billing_account_id: billing_account.into(),
            billing_account_name: billing_account.into(),
            billing_period_start: midnight(day.first_of_month()),
            billing_period_end: midnight(Period::PerMonth.next(*day)),
            charge_period_start: midnight(*day),
            charge_period_end: midnight(Period::PerDay.next(*day)),
            charge_category: "Usage",
            charge_frequency: "Usage-Based",
            pricing_quantity: decimal(Amount::default()),
            pricing_unit: "1000000 Tokens",
            consumed_quantity: decimal(Amount::default()),
            consumed_unit: "Tokens",
            charge_description: format!("Tokens of {model}"),
            provider_name: provider.clone(),
            publisher_name: provider.clone(),
            invoice_issuer_name: provider,
            service_name: model,
            service_category: "AI and Machine Learning",
            service_subcategory: "Generative AI",
            sub_account_id: namespace.clone(),
            sub_account_name: namespace.clone(),
            resource_id: format!("{namespace}/{agent}"),
            resource_name: agent.clone(),
            resource_type: if agent.starts_with(crate::bundle::SERVICE_ACCOUNT_PREFIX) {
                "ServiceAccount"
            } else {
                "Agent"
            },
            tags: subject.tags.clone(),
            model_config: inert(subject.model_config.clone()),
            is_stale,
            ..Self::default()
        }
    }

    /// A line for each currency, of which the first has the tokens. FOCUS has no unknown cost, so that is zero.
    fn usage(&self, spend: &Spend) -> impl Iterator<Item = Self> {
        let nothing = Spend::default();
        let line = move |spend: &Spend, cost: Option<&Cost>| Self {
            pricing_quantity: decimal(Amount::scaled(spend.tokens.total_tokens, 6)),
            consumed_quantity: decimal(Amount::scaled(spend.tokens.total_tokens, 0)),
            input_tokens: spend.tokens.input_tokens,
            cached_input_tokens: spend.tokens.cached_input_tokens,
            cache_write_tokens: spend.tokens.cache_write_tokens,
            output_tokens: spend.tokens.output_tokens,
            reasoning_tokens: spend.tokens.reasoning_tokens,
            unreported_calls: spend.unreported_calls,
            ..self.costing(cost, decimal(cost.map(|cost| cost.amount).unwrap_or_default()))
        };
        let first = line(spend, spend.cost.as_ref());
        [first].into_iter().chain(
            spend
                .other_costs
                .iter()
                .map(move |cost| line(&nothing, Some(cost))),
        )
    }

    /// What a correction adds or takes off, in each currency. It is in the period that it corrects, and so FOCUS takes it for plain usage.
    fn adjustments(&self, subject: &Subject, Sums { original, billed, .. }: &Sums) -> Vec<Self> {
        let Some((name, _)) = &subject.correction else {
            return Vec::new();
        };
        let costs: BTreeMap<_, _> = original
            .costs()
            .chain(billed.costs())
            .map(|cost| (&cost.currency, cost))
            .collect();
        let line = |cost: &Cost| {
            let (before, after) = (original.cost_in(&cost.currency), billed.cost_in(&cost.currency));
            let difference = if after < before {
                format!("-{}", decimal(before.minus(after)))
            } else {
                decimal(after.minus(before))
            };
            Self {
                charge_description: format!("{}, priced again", self.charge_description),
                price_correction: Some(name.clone()),
                ..self.costing(Some(cost), difference)
            }
        };
        costs.into_values().map(line).collect()
    }

    /// Cardinal knows one price for a call, which stands for all four.
    fn costing(&self, cost: Option<&Cost>, amount: String) -> Self {
        Self {
            billing_currency: cost.map_or_else(us_dollars, |cost| inert(cost.currency.clone())),
            billed_cost: amount.clone(),
            effective_cost: amount.clone(),
            contracted_cost: amount.clone(),
            list_cost: amount,
            cost_source: json!(cost)["source"].as_str().unwrap_or(UNKNOWN).into(),
            ..self.clone()
        }
    }
}

/// With a point, as readers guess a column's type from its text.
fn decimal(amount: Amount) -> String {
    match amount.to_whole() {
        Some(whole) => format!("{whole}.0"),
        None => amount.to_string(),
    }
}
