//! Groups spend.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use jiff::civil::Date;
use serde::Serialize;

use crate::{
    accounting::{Sku, Spend},
    api::{Correction, Spender, month_of},
};

#[derive(Clone, Debug, PartialEq)]
pub enum By {
    Agent,
    Namespace,
    Model,
    ModelConfig,
    Provider,
    Day,
    Month,
    Caller,
    Label(String),
    NamespaceLabel(String),
}

impl FromStr for By {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let plain = [
            Self::Agent,
            Self::Namespace,
            Self::Model,
            Self::ModelConfig,
            Self::Provider,
            Self::Day,
            Self::Month,
            Self::Caller,
        ];
        let known = match text.split_once(':').filter(|(_, key)| !key.is_empty()) {
            Some(("label", key)) => Some(Self::Label(key.into())),
            Some(("namespace-label", key)) => Some(Self::NamespaceLabel(key.into())),
            _ => plain.into_iter().find(|by| by.to_string() == text),
        };
        known.ok_or("use agent, namespace, model, modelconfig, provider, day, month, caller, label:KEY or namespace-label:KEY")
    }
}

impl fmt::Display for By {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label(key) => write!(formatter, "label:{key}"),
            Self::NamespaceLabel(key) => write!(formatter, "namespace-label:{key}"),
            plain => formatter.write_str(&format!("{plain:?}").to_lowercase()),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Fact<'a> {
    pub spender: Spender<'a>,
    pub agent: &'a str,
    pub sku: Sku<'a>,
    pub day: Date,
    pub model: &'a str,
    pub caller: &'a str,
    /// At the prices of the time.
    pub original: &'a Spend,
    pub correction: Option<&'a Correction>,
    pub is_stale: bool,
}

impl Fact<'_> {
    pub fn billed(&self) -> Spend {
        match self.correction {
            Some(correction) => self.original.costing(correction.cost.clone()),
            None => self.original.clone(),
        }
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sum {
    #[serde(flatten)]
    pub spend: Spend,
    /// The tokens that had no price, and so are not in the cost.
    pub unpriced_tokens: u64,
    pub stale: bool,
    /// The names of the PriceCorrections that are in the cost.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub corrections: BTreeSet<String>,
    /// Without them.
    #[serde(skip)]
    pub original: Spend,
}

#[derive(Serialize)]
pub struct Stale {
    pub namespace: String,
    pub agent: String,
    pub why: String,
}

pub struct Report {
    pub by: Vec<By>,
    pub from: Date,
    pub to: Date,
    /// A key has a value for each of `by`, and then perhaps a currency.
    pub rows: BTreeMap<Vec<String>, Sum>,
    pub total: Sum,
    pub stale: Vec<Stale>,
    splits_currencies: bool,
}

impl Report {
    pub fn new(by: Vec<By>, from: Date, to: Date, splits_currencies: bool) -> Self {
        Self {
            by,
            from,
            to,
            rows: BTreeMap::new(),
            total: Sum::default(),
            stale: Vec::new(),
            splits_currencies,
        }
    }

    pub fn add(&mut self, fact: Fact) {
        let Spender {
            namespace,
            namespace_labels,
            labels,
        } = fact.spender;
        let value = |by: &By| match by {
            By::Agent => fact.agent.into(),
            By::Namespace => namespace.into(),
            By::Model => fact.model.into(),
            By::ModelConfig => fact.sku.model_config.into(),
            By::Provider => fact.sku.provider.into(),
            By::Day => fact.day.to_string(),
            By::Month => month_of(fact.day),
            By::Caller => fact.caller.into(),
            By::Label(key) => labels.get(key).cloned().unwrap_or_default(),
            By::NamespaceLabel(key) => namespace_labels.get(key).cloned().unwrap_or_default(),
        };
        let billed = fact.billed();
        let currency = billed
            .cost
            .as_ref()
            .filter(|_| self.splits_currencies)
            .map(|cost| cost.currency.clone());
        let unpriced = if billed.is_unpriced() {
            billed.tokens.total_tokens
        } else {
            0
        };
        for sum in [
            self.rows
                .entry(self.by.iter().map(value).chain(currency).collect())
                .or_default(),
            &mut self.total,
        ] {
            sum.spend.add(&billed);
            sum.original.add(fact.original);
            sum.corrections
                .extend(fact.correction.map(|correction| correction.name.clone()));
            sum.unpriced_tokens = sum.unpriced_tokens.saturating_add(unpriced);
            sum.stale |= fact.is_stale;
        }
    }
}
