//! Finds the Agents that a Budget selects, and what each of their stores last reported.

use std::collections::{BTreeMap, HashSet};

use kube::Resource;

use super::{accounts::StoreObservation, conditions::Members};
use crate::{
    accounting::{BudgetKind, Currency},
    api::{Agent, AnyBudget},
    bundle::Statement,
    controller::{context::Context, key::Key},
};

/// What the Budget's accounts call an Agent.
pub(super) fn account_name(budget: &dyn AnyBudget, agent: &Key) -> String {
    match budget.budget_kind() {
        BudgetKind::Budget => agent.name.clone(),
        BudgetKind::ClusterBudget => format!("{}/{}", agent.namespace, agent.name),
    }
}

pub(super) fn agent_of(budget: &dyn AnyBudget, account_name: &str) -> Key {
    let own = budget.metadata().namespace.as_deref().unwrap_or_default();
    let (namespace, name) = account_name.split_once('/').unwrap_or((own, account_name));
    Key {
        namespace: namespace.into(),
        name: name.into(),
    }
}

/// `None` while a controller that has just started has yet to hear from the pods.
pub(super) fn survey(
    context: &Context,
    budget: &dyn AnyBudget,
    deaf: &HashSet<String>,
    is_starting: bool,
) -> Option<(Members, Vec<StoreObservation>)> {
    let id = budget.id();
    let mut members = Members::default();
    let mut observations = Vec::new();
    let agents = context.watches.agents.state_filter(|agent| {
        budget.metadata().namespace.is_none() || agent.meta().namespace == budget.metadata().namespace
    });
    let mut agents: Vec<&Agent> = agents.iter().flat_map(|agent| &agent.0).collect();
    agents.sort_by_key(|agent| (&agent.metadata.namespace, &agent.metadata.name));
    for agent in agents {
        let key = Key::of(agent);
        let name = account_name(budget, &key);
        let is_selected = context.watches.selects(budget, agent);
        let pod_reports = context.scraper.pod_reports(&key);
        let pods = context.watches.pods.of(&key);
        let is_stopping = agent.metadata.deletion_timestamp.is_some()
            || agent.replicas() == 0
            || pods.iter().all(|pod| pod.is_leaving);
        if is_selected {
            let mut serving = pods
                .iter()
                .filter(|pod| pod.is_ready && pod.has_replica_set && !pod.is_leaving);
            if is_starting && serving.clone().any(|pod| !pod_reports.contains_key(&pod.uid)) {
                return None;
            }
            members.count += 1;
            if let Some(currency) = budget.limits().capped_currency()
                && let Some((bundle, _)) = context.watches.bundle(agent)
            {
                if bundle
                    .model
                    .pricing
                    .as_ref()
                    .is_none_or(|pricing| pricing.currency != currency)
                {
                    members.unpriced.push(name.clone());
                }
                if bundle
                    .fallback_models
                    .iter()
                    .chain([&bundle.model])
                    .any(|model| model.raised_pricing().is_some())
                {
                    members.undercutting.push(name.clone());
                }
            }
            if serving.any(|pod| {
                pod_reports
                    .get(&pod.uid)
                    .is_none_or(|pod_report| !pod_report.report.budgets.iter().any(|known| known == id))
            }) {
                members.unchecked.push(name.clone());
            }
        }
        let mut by_store = BTreeMap::<&str, StoreObservation>::new();
        for pod_report in pod_reports.values() {
            let Some(Statement {
                store_id,
                revision,
                budget_accounts,
                opening,
                ..
            }) = &pod_report.report.statement
            else {
                continue;
            };
            let observation = by_store.entry(store_id).or_default();
            observation.is_stopping = is_stopping;
            if *revision >= observation.revision {
                observation.revision = *revision;
                observation.budget_account = budget_accounts.get(id).cloned().unwrap_or_default();
                observation.currency = Currency::of(&budget.limits().currency);
                observation.reopening = opening.reopening();
                observation.charged_at_opening = opening
                    .revision
                    .map(|_| opening.budget_accounts.get(id).copied().unwrap_or_default());
                observation.agent = name.clone();
                observation.store = store_id.clone();
                observation.is_selected = is_selected;
                observation.is_ephemeral = pod_report.is_ephemeral;
                observation.has_stopped = pod_report.report.is_final;
                observation.smallest_call = pod_report.report.smallest_call;
            }
            if let Some(reachable) = pod_report.address {
                observation.address = Some(reachable);
                observation.is_reachable = !deaf.contains(store_id);
                let more = pod_report.report.demand.unwrap_or_default();
                observation.demand.all = observation.demand.all.plus(more.all);
                observation.demand.next = [observation.demand.next, more.next]
                    .into_iter()
                    .max_by_key(|it| it.tokens)?;
            }
        }
        observations.extend(by_store.into_values());
    }
    Some((members, observations))
}
