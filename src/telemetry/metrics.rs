//! Prometheus's text format. Metrics are read off the books at each scrape, so there is no registry.

use std::{
    collections::BTreeMap,
    fmt::{Display, Write},
};

use crate::accounting::Totals;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub type Labels<'a> = [(&'a str, &'a str)];

/// The lines of each family, by its name.
#[derive(Default)]
pub struct Exposition(BTreeMap<String, String>);

impl Exposition {
    /// A name that ends in `_total` is a counter's, and any other a gauge's.
    pub fn add(&mut self, name: &str, help: &str, labels: &Labels, value: impl Display) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        sample(self.family(name, help, kind), name, labels, value);
    }

    /// `buckets` has each upper bound with how many were at most that.
    pub fn add_histogram(
        &mut self,
        name: &str,
        help: &str,
        labels: &Labels,
        buckets: impl Iterator<Item = (f64, u64)>,
        count: u64,
        sum: f64,
    ) {
        let lines = self.family(name, help, "histogram");
        for (bound, count) in
            buckets.map(|(bound, count)| (bound.to_string(), count)).chain([("+Inf".into(), count)])
        {
            sample(lines, &format!("{name}_bucket"), &[labels, &[("le", &bound)]].concat(), count);
        }
        sample(lines, &format!("{name}_sum"), labels, sum);
        sample(lines, &format!("{name}_count"), labels, count);
    }

    pub fn add_totals(&mut self, prefix: &str, labels: &Labels, totals: &Totals) {
        let mut add = |name: &str, help, more: &Labels, value: &dyn Display| {
            self.add(&format!("{prefix}_{name}_total"), help, &[labels, more].concat(), value)
        };
        for row in &totals.usage.models {
            let (tokens, model) = (&row.spend.tokens, ("model", &*row.model));
            let beyond =
                tokens.total_tokens.saturating_sub(tokens.input_tokens.saturating_add(tokens.generated()));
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
                    &count,
                );
            }
            for (kind, count) in [("read", tokens.cached_input_tokens), ("write", tokens.cache_write_tokens)]
            {
                add(
                    "cache_tokens",
                    "The part of the input that met the provider's cache.",
                    &[model, ("type", kind)],
                    &count,
                );
            }
            for cost in row.spend.cost.iter().chain(&row.spend.other_costs) {
                add(
                    "cost",
                    "What the priced calls cost.",
                    &[model, ("currency", &cost.currency)],
                    &cost.amount,
                );
            }
        }
        add(
            "unreported_calls",
            "Calls that may have been billed, and ended without their usage.",
            &[],
            &totals.usage.spend.unreported_calls,
        );
        let tasks = &totals.tasks;
        for (state, count) in [
            ("completed", tasks.completed),
            ("failed", tasks.failed),
            ("canceled", tasks.canceled),
            ("rejected", tasks.rejected),
        ] {
            add("tasks", "Tasks that have ended.", &[("state", state)], &count);
        }
    }

    pub fn into_text(self) -> String {
        self.0.into_values().collect()
    }

    fn family(&mut self, name: &str, help: &str, kind: &str) -> &mut String {
        self.0.entry(name.into()).or_insert_with(|| format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"))
    }
}

fn sample(lines: &mut String, name: &str, labels: &Labels, value: impl Display) {
    let pair = |(label, text): &(&str, &str)| {
        format!("{label}=\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
    };
    let _ = writeln!(lines, "{name}{{{}}} {value}", labels.iter().map(pair).collect::<Vec<_>>().join(","));
}
