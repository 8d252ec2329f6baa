//! The controller's metrics. They are read off Agents' and Budgets' status, and so agree with it.

use kube::ResourceExt;

use super::watches::Watches;
use crate::{
    accounting::{Amount, Span, Unit},
    api::{Agent, Budget, Limits},
    telemetry::metrics::Exposition,
};

pub(super) fn exposition(watches: &Watches) -> String {
    let mut out = Exposition::default();
    watches
        .agents
        .state()
        .iter()
        .filter_map(|agent| agent.0.as_ref().ok())
        .for_each(|agent| add_agent(&mut out, agent));
    watches
        .budgets
        .state()
        .iter()
        .filter_map(|budget| budget.0.as_ref().ok())
        .for_each(|budget| add_budget(&mut out, budget));
    out.into_text()
}

fn cap_labels(span: Span, unit: Unit) -> [(&'static str, &'static str); 2] {
    [
        ("period", if span == Span::PerDay { "day" } else { "month" }),
        ("unit", if unit == Unit::Cost { "cost" } else { "tokens" }),
    ]
}

fn add_agent(out: &mut Exposition, agent: &Agent) {
    let (Some(status), name) = (&agent.status, agent.name_any()) else { return };
    let labels = [("agent_namespace", agent.namespace_name()), ("agent", &name)];
    let is_ready = status.conditions.iter().any(|it| it.type_ == "Ready" && it.status == "True");
    out.add("cardinal_agent_ready", "Whether the Agent is Ready.", &labels, u8::from(is_ready));
    if let Some(usage) = &status.usage {
        out.add_totals("cardinal_agent", &labels, usage);
    }
    let (Some(budget), Some(left)) = (&agent.spec.budget, &status.budget) else { return };
    let tokens = |count: Option<u64>| count.map(|count| Amount::scaled(count, 0));
    for (span, limits, left) in
        [(Span::PerDay, budget.per_day, &left.per_day), (Span::PerMonth, budget.per_month, &left.per_month)]
    {
        let (Some(Limits { tokens: most, cost }), Some(left)) = (limits, left) else { continue };
        for (unit, amounts) in [
            (Unit::Tokens, tokens(most.map(|it| it.0)).zip(tokens(left.tokens_left))),
            (Unit::Cost, cost.zip(left.cost_left)),
        ] {
            let (Some((cap, left)), labels) = (amounts, [labels, cap_labels(span, unit)].concat()) else {
                continue;
            };
            out.add("cardinal_agent_budget_cap", "A cap of the Agent's own.", &labels, cap);
            out.add("cardinal_agent_budget_used", "What is used of that cap.", &labels, cap.minus(left));
        }
    }
}

fn add_budget(out: &mut Exposition, budget: &Budget) {
    let (namespace, name) = (budget.namespace().unwrap_or_default(), budget.name_any());
    for cap in budget.status.iter().flat_map(|status| &status.caps) {
        let labels =
            [[("budget_namespace", &*namespace), ("budget", &name)], cap_labels(cap.pot.span, cap.pot.unit)]
                .concat();
        out.add("cardinal_budget_cap", "A Budget's cap.", &labels, cap.cap);
        out.add("cardinal_budget_used", "What is used of that cap.", &labels, cap.used);
    }
}
