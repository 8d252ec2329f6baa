//! What each Agent's stores may still spend of their Budgets. A Budget goes with its namespace, and may go before its Agents.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Mutex,
};

use super::{key::Key, lock};
use crate::accounting::{Cap, Charge};

/// By the store's id, and then the Budget's.
type Shares = BTreeMap<String, BTreeMap<String, Cap>>;

#[derive(Default)]
pub(super) struct OpenShares(Mutex<HashMap<Key, Shares>>);

impl OpenShares {
    /// `None` if the Budget no longer holds the store.
    pub fn note(&self, agent: Key, store: &str, budget: &str, share: Option<Cap>) {
        let mut all = lock(&self.0);
        let shares = all.entry(agent).or_default().entry(store.into()).or_default();
        match share {
            Some(share) => _ = shares.insert(budget.into(), share),
            None => _ = shares.remove(budget),
        }
    }

    /// The most that the other stores can have spent unseen, as a call must fit every share, and those Budgets' ids.
    pub fn beside(&self, agent: &Key, read_stores: &BTreeSet<String>) -> (Charge, Vec<String>) {
        let mut sum = Charge::default();
        let mut budgets = BTreeSet::new();
        for (store, shares) in lock(&self.0).get(agent).into_iter().flatten() {
            if !read_stores.contains(store) {
                sum = sum.plus(
                    shares
                        .values()
                        .copied()
                        .fold(Cap::default(), Cap::tighter)
                        .whole(),
                );
                budgets.extend(shares.keys().cloned());
            }
        }
        (sum, Vec::from_iter(budgets))
    }

    pub fn forget_agent(&self, agent: &Key) {
        lock(&self.0).remove(agent);
    }

    pub fn forget_budget(&self, budget: &str) {
        for shares in lock(&self.0).values_mut().flat_map(Shares::values_mut) {
            shares.remove(budget);
        }
    }
}

#[test]
fn each_unread_store_counts_by_its_tightest_share() {
    let agent = Key {
        namespace: "sre".into(),
        name: "a".into(),
    };
    let shares = OpenShares::default();
    for (store, budget, tokens) in [
        ("killed", "team", 10),
        ("killed", "company", 500),
        ("lost", "company", 300),
        ("read", "team", 7),
    ] {
        shares.note(
            agent.clone(),
            store,
            budget,
            Some(Cap {
                tokens: Some(tokens),
                cost: None,
            }),
        );
    }
    let unread = || shares.beside(&agent, &["read".into()].into()).0.tokens;
    assert_eq!(unread(), 310);
    shares.forget_budget("team");
    assert_eq!(unread(), 800);
}
