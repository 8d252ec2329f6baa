//! Metrics that are read off the books at each scrape, so that there is no second copy of them.

use std::{collections::BTreeMap, fmt};

pub use prometheus_client::registry::Registry;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
};

use crate::accounting::{Running, Totals};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub type Labels<'a> = [(&'static str, &'a str)];

/// The registries' metrics as one page.
pub fn encode<'a>(registries: impl IntoIterator<Item = &'a Registry>) -> String {
    let mut page = String::new();
    let written = registries
        .into_iter()
        .try_for_each(|registry| text::encode_registry(&mut page, registry));
    written
        .and_then(|()| text::encode_eof(&mut page))
        .expect("a String takes any text");
    page
}

/// The values of one moment, by their metrics' names.
#[derive(Debug, Default)]
pub struct Snapshot(BTreeMap<String, Family>);

#[derive(Debug)]
struct Family {
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Vec<(&'static str, String)>, f64)>,
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, Family { help, kind, samples }) in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, value) in samples {
                let sample = family.encode_family(labels)?;
                match kind {
                    MetricType::Counter => ConstCounter::new(*value).encode(sample)?,
                    _ => ConstGauge::new(*value).encode(sample)?,
                }
            }
        }
        Ok(())
    }
}

impl Snapshot {
    pub fn add_gauge(&mut self, name: &str, help: &'static str, labels: &Labels, value: f64) {
        self.add(name.into(), help, MetricType::Gauge, labels, value);
    }

    fn add(&mut self, name: String, help: &'static str, kind: MetricType, labels: &Labels, value: f64) {
        let family = self.0.entry(name).or_insert(Family {
            help,
            kind,
            samples: Vec::new(),
        });
        family.samples.push((
            labels
                .iter()
                .map(|(label, text)| (*label, text.to_string()))
                .collect(),
            value,
        ));
    }

    pub fn add_totals(&mut self, prefix: &str, labels: &Labels, totals: &Totals) {
        let Running { tasks, spend } = totals.running.clone().unwrap_or_default();
        self.add_gauge(
            &format!("{prefix}_running_tasks"),
            "Tasks that are working.",
            labels,
            tasks as f64,
        );
        let help = "What the working tasks have spent so far.";
        self.add_gauge(
            &format!("{prefix}_running_tokens"),
            help,
            labels,
            spend.tokens.total_tokens as f64,
        );
        for cost in spend.costs() {
            let labels = [labels, &[("currency", &cost.currency)]].concat();
            self.add_gauge(
                &format!("{prefix}_running_cost"),
                help,
                &labels,
                cost.amount.to_f64(),
            );
        }
        let mut add = |name: &str, help, more: &Labels, value: f64| {
            self.add(
                format!("{prefix}_{name}"),
                help,
                MetricType::Counter,
                &[labels, more].concat(),
                value,
            )
        };
        for row in &totals.usage.models {
            let tokens = &row.spend.tokens;
            let model = ("model", &*row.model);
            let beyond = tokens
                .total_tokens
                .saturating_sub(tokens.input_tokens.saturating_add(tokens.generated()));
            let kinds = [
                ("input", tokens.input_tokens),
                ("output", tokens.output_tokens),
                ("reasoning", tokens.reasoning_tokens),
            ];
            for (kind, count) in kinds.into_iter().chain((beyond > 0).then_some(("other", beyond))) {
                add(
                    "tokens",
                    "Tokens that the provider reported. The types sum to the total.",
                    &[model, ("type", kind)],
                    count as f64,
                );
            }
            for (kind, count) in [
                ("read", tokens.cached_input_tokens),
                ("write", tokens.cache_write_tokens),
            ] {
                add(
                    "cache_tokens",
                    "The part of the input that met the provider's cache.",
                    &[model, ("type", kind)],
                    count as f64,
                );
            }
            for cost in row.spend.cost.iter().chain(&row.spend.other_costs) {
                add(
                    "cost",
                    "What the priced calls cost.",
                    &[model, ("currency", &cost.currency)],
                    cost.amount.to_f64(),
                );
            }
        }
        add(
            "unreported_calls",
            "Calls that may have been billed, and ended without their usage.",
            &[],
            totals.usage.spend.unreported_calls as f64,
        );
        let tasks = &totals.tasks;
        for (state, count) in [
            ("completed", tasks.completed),
            ("failed", tasks.failed),
            ("canceled", tasks.canceled),
            ("rejected", tasks.rejected),
        ] {
            add(
                "tasks",
                "Tasks that have ended.",
                &[("state", state)],
                count as f64,
            );
        }
    }
}
