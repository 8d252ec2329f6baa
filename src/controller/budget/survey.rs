//! Finds the Agents that a Budget selects, and what each of their stores last reported.

use std::collections::{BTreeMap, HashSet};

use kube::{Resource, ResourceExt};

use super::{accounts::StoreObservation, conditions::Members};
use crate::{
    accounting::Currency,
    api::{Agent, AnyBudget, SHARED_PREFIX},
    bundle::Statement,
    controller::{context::Context, key::Key, scrape::PodReport},
};

/// What the Budget's accounts call an Agent, or a shared model's stand-in.
pub(super) fn account_name(budget: &dyn AnyBudget, agent: &Key) -> String {
    match budget.metadata().namespace.as_ref() == Some(&agent.namespace) {
        true => agent.name.clone(),
        false => format!("{}/{}", agent.namespace, agent.name),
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
    let watches = &context.watches;
    let mut survey = Survey {
        context,
        budget,
        deaf,
        is_starting,
        members: Members::default(),
        observations: Vec::new(),
    };
    let mut models = watches.shared_models.state();
    models.sort_by_key(|model| model.name_any());
    for guarded in models {
        if let (Ok(model), Ok(stand_in)) = (&guarded.0, watches.stand_in(&guarded).0) {
            let holds = context
                .directories
                .of(watches, model)
                .directory
                .budgets
                .contains_key(budget.id());
            survey.members.has_shared_model |= holds;
            survey.observe(&stand_in, holds)?;
        }
    }
    let agents = watches.agents.state_filter(|agent| {
        budget.metadata().namespace.is_none() || agent.meta().namespace == budget.metadata().namespace
    });
    let mut agents: Vec<&Agent> = agents.iter().flat_map(|agent| &agent.0).collect();
    agents.sort_by_key(|agent| (&agent.metadata.namespace, &agent.metadata.name));
    for agent in agents {
        survey.add_agent(agent)?;
    }
    Some((survey.members, survey.observations))
}

struct Survey<'a> {
    context: &'a Context,
    budget: &'a dyn AnyBudget,
    deaf: &'a HashSet<String>,
    is_starting: bool,
    members: Members,
    observations: Vec<StoreObservation>,
}

impl Survey<'_> {
    fn add_agent(&mut self, agent: &Agent) -> Option<()> {
        let watches = &self.context.watches;
        let name = account_name(self.budget, &Key::of(agent));
        let is_selected = watches.selects(self.budget, agent);
        if is_selected {
            self.members.count += 1;
            self.check_prices(agent, &name);
        }
        if self.may_have_own_key(agent) {
            return self.observe(agent, is_selected);
        }
        // The shared models hold its calls to the cap, so nothing that its pod claims opens an account.
        let mut accounts = self
            .budget
            .status()
            .into_iter()
            .flat_map(|status| &status.accounts);
        if accounts.any(|account| account.agent == name) {
            self.observe(agent, false)?;
        }
        Some(())
    }

    fn may_have_own_key(&self, agent: &Agent) -> bool {
        if agent.model_names().any(|name| !name.starts_with(SHARED_PREFIX)) {
            return true;
        }
        // An agent keeps the model that it had while a reference is broken, or until its pod is replaced.
        let pod_reports = self.context.scraper.pod_reports(&Key::of(agent));
        !agent.has_shared_models_only() && pod_reports.values().any(|it| !it.report.budgets.is_empty())
    }

    fn check_prices(&mut self, agent: &Agent, name: &str) {
        if let Some(currency) = self.budget.limits().capped_currency()
            && let Some((bundle, _)) = self.context.watches.bundle(agent)
        {
            if bundle
                .model
                .pricing
                .as_ref()
                .is_none_or(|pricing| pricing.currency != currency)
            {
                self.members.unpriced.push(name.into());
            }
            if bundle.models().any(|model| model.raised_pricing().is_some()) {
                self.members.undercutting.push(name.into());
            }
        }
    }

    /// `is_selected` says whether its stores should have a share.
    fn observe(&mut self, agent: &Agent, is_selected: bool) -> Option<()> {
        let id = self.budget.id();
        let key = Key::of(agent);
        let name = account_name(self.budget, &key);
        let pod_reports = self.context.scraper.pod_reports(&key);
        let pods = self.context.watches.pods.of(&key);
        let is_stopping = agent.metadata.deletion_timestamp.is_some()
            || agent.replicas() == 0
            || pods.iter().all(|pod| pod.is_leaving);
        if is_selected {
            let mut serving = pods
                .iter()
                .filter(|pod| pod.is_ready && pod.has_replica_set && !pod.is_leaving);
            if self.is_starting && serving.clone().any(|pod| !pod_reports.contains_key(&pod.uid)) {
                return None;
            }
            let holds = |it: &PodReport| it.report.budgets.iter().any(|known| known == id);
            if serving.any(|pod| !pod_reports.get(&pod.uid).is_some_and(holds)) {
                self.members.unchecked.push(name.clone());
            }
        }
        let mut by_store = BTreeMap::<&str, StoreObservation>::new();
        for PodReport {
            report,
            is_ephemeral,
            address,
        } in pod_reports.values()
        {
            let Some(Statement {
                store_id,
                revision,
                budget_accounts,
                opening,
                ..
            }) = &report.statement
            else {
                continue;
            };
            let observation = by_store.entry(store_id).or_default();
            observation.is_stopping = is_stopping;
            if *revision >= observation.revision {
                observation.revision = *revision;
                observation.budget_account = budget_accounts.get(id).cloned().unwrap_or_default();
                observation.currency = Currency::of(&self.budget.limits().currency);
                observation.reopening = opening.reopening();
                observation.charged_at_opening = opening
                    .revision
                    .map(|_| opening.budget_accounts.get(id).copied().unwrap_or_default());
                observation.agent = name.clone();
                observation.store = store_id.clone();
                observation.is_selected = is_selected;
                observation.is_ephemeral = *is_ephemeral;
                observation.has_stopped = report.is_final;
                observation.smallest_call = report.smallest_call;
            }
            if address.is_some() {
                observation.address = *address;
                observation.is_reachable = !self.deaf.contains(store_id);
                let demand = match key.shared_model() {
                    Some(_) => report.demands.get(id).copied(),
                    None => report.demand,
                };
                observation.demand = observation.demand.plus(demand.unwrap_or_default());
            }
        }
        self.observations.extend(by_store.into_values());
        Some(())
    }
}
