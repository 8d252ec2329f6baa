//! The controller's metrics: its own work, and Agents' and Budgets' status, with which those therefore agree.

use std::{fmt, time::Instant};

use kube::{ResourceExt, runtime::reflector::Store};
use prometheus_client::{
    collector::Collector,
    encoding::DescriptorEncoder,
    metrics::{counter::Counter, family::Family, histogram::Histogram},
};

use super::{
    conditions::ConditionType,
    key::{GuardedAgent, GuardedBudget, GuardedClusterBudget, GuardedModel, Key},
    scrape::ScrapeCounters,
    watch::Watches,
};
use crate::{
    accounting::{Amount, Period, Unit},
    api::{Agent, AnyBudget, ClusterModelConfig, Limits},
    telemetry::metrics::{Registry, Snapshot},
};

const BOUNDS_SECONDS: [f64; 8] = [0.001, 0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 30.0];

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Agent,
    Budget,
    ToolServer,
}

impl Kind {
    fn label(self) -> KindLabel {
        match self {
            Self::Agent => [("kind", "Agent")],
            Self::Budget => [("kind", "Budget")],
            Self::ToolServer => [("kind", "ToolServer")],
        }
    }
}

type KindLabel = [(&'static str, &'static str); 1];

pub(super) struct ControllerMetrics {
    reconciles: Family<KindLabel, Counter>,
    errors: Family<KindLabel, Counter>,
    durations: Family<KindLabel, Histogram>,
}

impl ControllerMetrics {
    pub fn register(registry: &mut Registry, watches: &Watches, scrapes: ScrapeCounters) -> Self {
        let metrics = Self {
            reconciles: Family::default(),
            errors: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(BOUNDS_SECONDS)),
        };
        // A counter that appears with its first error would show no increase.
        for kind in [Kind::Agent, Kind::Budget, Kind::ToolServer] {
            metrics.errors.get_or_create(&kind.label()).inc_by(0);
        }
        registry.register_collector(Box::new(Statuses {
            agents: watches.agents.clone(),
            shared_models: watches.shared_models.clone(),
            budgets: watches.budgets.clone(),
            cluster_budgets: watches.cluster_budgets.clone(),
        }));
        let own = registry.sub_registry_with_prefix("cardinal_controller");
        own.register(
            "reconciles",
            "Reconciles that have run",
            metrics.reconciles.clone(),
        );
        own.register(
            "reconcile_errors",
            "Reconciles that failed, other than by a conflict",
            metrics.errors.clone(),
        );
        own.register(
            "reconcile_duration_seconds",
            "How long a reconcile takes",
            metrics.durations.clone(),
        );
        own.register(
            "scrape_reports",
            "Reports read from agents' pods",
            scrapes.reports,
        );
        own.register(
            "scrape_errors",
            "Streams of reports that broke, or could not be opened",
            scrapes.errors,
        );
        metrics
    }

    pub fn count_reconcile(&self, kind: Kind, started: Instant, error: Option<&kube::Error>) {
        self.reconciles.get_or_create(&kind.label()).inc();
        self.durations
            .get_or_create(&kind.label())
            .observe(started.elapsed().as_secs_f64());
        if error.is_some_and(|error| !matches!(error, kube::Error::Api(status) if status.is_conflict())) {
            self.errors.get_or_create(&kind.label()).inc();
        }
    }
}

#[derive(Debug)]
struct Statuses {
    agents: Store<GuardedAgent>,
    shared_models: Store<GuardedModel>,
    budgets: Store<GuardedBudget>,
    cluster_budgets: Store<GuardedClusterBudget>,
}

impl Collector for Statuses {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut snapshot = Snapshot::default();
        for agent in self
            .agents
            .state()
            .iter()
            .filter_map(|agent| agent.0.as_ref().ok())
        {
            add_agent(&mut snapshot, agent);
        }
        for budget in self
            .budgets
            .state()
            .iter()
            .filter_map(|budget| budget.0.as_ref().ok())
        {
            add_budget(&mut snapshot, budget);
        }
        for budget in self.cluster_budgets.state().iter().flat_map(|budget| &budget.0) {
            add_budget(&mut snapshot, budget);
        }
        for model in self.shared_models.state().iter().flat_map(|model| &model.0) {
            add_shared_model(&mut snapshot, model);
        }
        snapshot.encode(encoder)
    }
}

fn cap_labels(period: Period, unit: Unit) -> [(&'static str, &'static str); 2] {
    [
        ("period", if period == Period::PerDay { "day" } else { "month" }),
        ("unit", if unit == Unit::Cost { "cost" } else { "tokens" }),
    ]
}

fn add_agent(out: &mut Snapshot, agent: &Agent) {
    let (Some(status), name) = (&agent.status, agent.name_any()) else {
        return;
    };
    let labels = [("agent_namespace", agent.namespace_name()), ("agent", &name)];
    let is_ready = ConditionType::Ready.find_true(&status.conditions).is_some();
    out.add_gauge(
        "cardinal_agent_ready",
        "Whether the Agent is Ready.",
        &labels,
        u8::from(is_ready).into(),
    );
    for (type_, name, help) in [
        (
            ConditionType::Degraded,
            "cardinal_agent_degraded",
            "Whether the Agent's recent tasks mostly fail.",
        ),
        (
            ConditionType::StorageLow,
            "cardinal_agent_storage_low",
            "Whether the Agent's volume is 80% full.",
        ),
    ] {
        out.add_gauge(
            name,
            help,
            &labels,
            u8::from(type_.find_true(&status.conditions).is_some()).into(),
        );
    }
    if let Some(usage) = &status.usage {
        out.add_totals("cardinal_agent", &labels, usage);
    }
    let (Some(budget), Some(left)) = (&agent.spec.budget, &status.budget) else {
        return;
    };
    let tokens = |count: Option<u64>| count.map(|count| Amount::scaled(count, 0));
    for (period, limits, left) in [
        (Period::PerDay, budget.per_day, &left.per_day),
        (Period::PerMonth, budget.per_month, &left.per_month),
    ] {
        let (Some(Limits { tokens: most, cost }), Some(left)) = (limits, left) else {
            continue;
        };
        for (unit, amounts) in [
            (
                Unit::Tokens,
                tokens(most.map(|it| it.0)).zip(tokens(left.tokens_left)),
            ),
            (Unit::Cost, cost.zip(left.cost_left)),
        ] {
            let (Some((cap, left)), labels) = (amounts, [labels, cap_labels(period, unit)].concat()) else {
                continue;
            };
            out.add_gauge(
                "cardinal_agent_budget_cap",
                "A cap of the Agent's own.",
                &labels,
                cap.to_f64(),
            );
            out.add_gauge(
                "cardinal_agent_budget_used",
                "What is used of that cap.",
                &labels,
                cap.minus(left).to_f64(),
            );
        }
    }
}

fn add_shared_model(out: &mut Snapshot, model: &ClusterModelConfig) {
    let Some(status) = &model.status else { return };
    let labels = [("shared_model", &*model.name_any())];
    for (type_, name, help) in [
        (
            ConditionType::Ready,
            "cardinal_shared_model_ready",
            "Whether the ClusterModelConfig is Ready.",
        ),
        (
            ConditionType::Degraded,
            "cardinal_shared_model_degraded",
            "Whether its recent calls mostly fail.",
        ),
    ] {
        out.add_gauge(
            name,
            help,
            &labels,
            u8::from(type_.find_true(&status.conditions).is_some()).into(),
        );
    }
    if let Some(usage) = &status.usage {
        out.add_totals("cardinal_shared_model", &labels, usage);
    }
}

fn add_budget(out: &mut Snapshot, budget: &dyn AnyBudget) {
    let Key { namespace, name } = Key::of_metadata(budget.metadata());
    for cap in budget.status().iter().flat_map(|status| &status.caps) {
        let labels = [
            [("budget_namespace", &*namespace), ("budget", &name)],
            cap_labels(cap.cap_period.period, cap.cap_period.unit),
        ]
        .concat();
        out.add_gauge(
            "cardinal_budget_cap",
            "A Budget's cap.",
            &labels,
            cap.cap.to_f64(),
        );
        out.add_gauge(
            "cardinal_budget_used",
            "What is used of that cap.",
            &labels,
            cap.used.to_f64(),
        );
    }
}
