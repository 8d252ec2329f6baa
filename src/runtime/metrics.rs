//! What this process has done since it started.

use std::time::Duration;

use prometheus_client::metrics::{counter::Counter, family::Family, histogram::Histogram};

use crate::{a2a::extensions::Reason, telemetry::metrics::Registry};

const BOUNDS_SECONDS: [f64; 11] = [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0];

pub(super) struct TurnMetrics {
    unfinished: Family<[(&'static str, String); 1], Counter>,
    durations: Histogram,
    tool_calls: Family<[(&'static str, String); 2], Counter>,
    tool_durations: Family<[(&'static str, String); 1], Histogram>,
}

impl Default for TurnMetrics {
    fn default() -> Self {
        let metrics = Self {
            unfinished: Family::default(),
            durations: Histogram::new(BOUNDS_SECONDS),
            tool_calls: Family::default(),
            tool_durations: Family::new_with_constructor(|| Histogram::new(BOUNDS_SECONDS)),
        };
        // A counter that appears with its first count would show no increase.
        for reason in Reason::ALL {
            metrics.count_unfinished(reason, 0);
        }
        metrics
    }
}

impl TurnMetrics {
    pub fn count_turn(&self, duration: Duration, reason: Option<Reason>) {
        if let Some(reason) = reason {
            self.count_unfinished(reason, 1);
        }
        self.durations.observe(duration.as_secs_f64());
    }

    /// `tool` is a name that was on offer, so their number is bounded.
    pub fn count_tool_call(&self, tool: &str, outcome: &str, duration: Duration) {
        self.tool_calls
            .get_or_create(&[("tool", tool.into()), ("outcome", outcome.into())])
            .inc();
        self.tool_durations
            .get_or_create(&[("tool", tool.into())])
            .observe(duration.as_secs_f64());
    }

    pub fn register(&self, registry: &mut Registry) {
        let help = "Calls of tools and other agents that have ended";
        registry.register("cardinal_tool_calls", help, self.tool_calls.clone());
        let help = "How long a call of a tool or another agent takes";
        registry.register(
            "cardinal_tool_call_duration_seconds",
            help,
            self.tool_durations.clone(),
        );
        let help = "Tasks that this pod ended without a whole answer, by cardinal.dev/reason";
        registry.register("cardinal_unfinished_tasks", help, self.unfinished.clone());
        let help = "The time from a message to the task's ending or pause";
        registry.register("cardinal_turn_duration_seconds", help, self.durations.clone());
    }

    fn count_unfinished(&self, reason: Reason, count: u64) {
        self.unfinished
            .get_or_create(&[("reason", format!("{reason:?}"))])
            .inc_by(count);
    }
}
