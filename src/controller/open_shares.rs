//! What each Agent may still spend of its Budgets. A Budget goes with its namespace, and may go before its Agents.

use std::{collections::HashMap, sync::Mutex};

use super::{key::Key, lock};
use crate::accounting::Charge;

/// By the Agent, and by the Budget's id.
#[derive(Default)]
pub(super) struct OpenShares(Mutex<HashMap<Key, HashMap<String, Charge>>>);

impl OpenShares {
    pub fn note(&self, agent: Key, budget: &str, share: Charge) {
        lock(&self.0)
            .entry(agent)
            .or_default()
            .insert(budget.into(), share);
    }

    /// The most that any Budget has out to the Agent, and the ids of all that it has a share of.
    pub fn of(&self, agent: &Key) -> (Charge, Vec<String>) {
        let shares = lock(&self.0).get(agent).cloned().unwrap_or_default();
        let largest = shares.values().copied().fold(Charge::default(), Charge::max);
        let mut budgets = Vec::from_iter(shares.into_keys());
        budgets.sort();
        (largest, budgets)
    }

    pub fn forget(&self, agent: &Key) {
        lock(&self.0).remove(agent);
    }
}
