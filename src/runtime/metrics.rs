//! An agent's metrics: its store's totals, and what this process has done since it started.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use super::Runtime;
use crate::{a2a::extensions::Reason, memory, telemetry::metrics::Exposition};

const BOUNDS_SECONDS: [f64; 11] = [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0];

#[derive(Default)]
pub(super) struct Counters {
    by_reason: [AtomicU64; Reason::ALL.len()],
    /// The turns that took up to each bound and more than the one before, and then the rest.
    by_duration: [AtomicU64; BOUNDS_SECONDS.len() + 1],
    microseconds: AtomicU64,
}

impl Counters {
    pub fn count_turn(&self, duration: Duration, reason: Option<Reason>) {
        if let Some(reason) = reason {
            self.by_reason[reason as usize].fetch_add(1, Relaxed);
        }
        self.by_duration[BOUNDS_SECONDS.partition_point(|bound| *bound < duration.as_secs_f64())]
            .fetch_add(1, Relaxed);
        self.microseconds.fetch_add(duration.as_micros() as u64, Relaxed);
    }
}

impl Runtime {
    pub async fn metrics(&self) -> String {
        let (config, counters, mut out) = (self.config(), &self.counters, Exposition::default());
        let labels = [("agent_namespace", &*config.bundle.namespace), ("agent", &config.bundle.name)];
        if let Ok(statement) = self.store.statement(None).await {
            out.add_totals(
                "cardinal_store",
                &[&labels[..], &[("store", &statement.store_id)]].concat(),
                &statement.totals,
            );
        }
        for reason in Reason::ALL {
            let (name, count) = (format!("{reason:?}"), counters.by_reason[reason as usize].load(Relaxed));
            let help = "Tasks that this pod ended without a whole answer, by cardinal.dev/reason.";
            out.add(
                "cardinal_unfinished_tasks_total",
                help,
                &[&labels[..], &[("reason", &name)]].concat(),
                count,
            );
        }
        let counts = counters.by_duration.each_ref().map(|count| count.load(Relaxed));
        let buckets = BOUNDS_SECONDS
            .into_iter()
            .enumerate()
            .map(|(index, bound)| (bound, counts[..=index].iter().sum()));
        let seconds = counters.microseconds.load(Relaxed) as f64 / 1e6;
        let help = "The time from a message to the task's ending or pause.";
        out.add_histogram(
            "cardinal_turn_duration_seconds",
            help,
            &labels,
            buckets,
            counts.iter().sum(),
            seconds,
        );
        out.add("cardinal_running_tasks", "Tasks that this pod is running.", &labels, self.running().len());
        out.add(
            "cardinal_allocated_bytes",
            "The memory that counts against this pod's limit.",
            &labels,
            memory::allocated(),
        );
        out.into_text()
    }
}
