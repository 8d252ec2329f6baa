//! The calls that wait because others hold what they need, or because the agent's share of a Budget is too small.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use tokio::time::Instant;

use super::changes::Changes;
use crate::{accounting::Charge, bundle::Demand};

/// How long calls that fit may pass one that waits.
const OVERTAKING_TIME: Duration = Duration::from_secs(1);

struct Waiter {
    since: Instant,
    /// What it needs of a Budget.
    demand: Charge,
}

/// A queue for each set of Budgets, so that a team whose calls wait holds up no other.
pub(super) struct Queues {
    by_budgets: Mutex<BTreeMap<Vec<String>, Weak<Queue>>>,
    changes: Changes,
}

impl Queues {
    pub fn new(changes: Changes) -> Self {
        Self {
            by_budgets: Mutex::default(),
            changes,
        }
    }

    /// It lasts while anyone holds it.
    pub fn of(&self, budgets: &[String]) -> Arc<Queue> {
        let mut queues = self.by_budgets.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(queue) = queues.get(budgets).and_then(Weak::upgrade) {
            return queue;
        }
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = Arc::new(Queue::new(self.changes.clone()));
        queues.insert(budgets.into(), Arc::downgrade(&queue));
        queue
    }

    pub fn are_empty(&self) -> bool {
        self.all().iter().all(|(_, queue)| queue.is_empty())
    }

    /// Of all queues, and of those under each Budget.
    pub fn demands(&self) -> (Option<Demand>, BTreeMap<String, Demand>) {
        let mut all = None;
        let mut by_budget = BTreeMap::<String, Demand>::new();
        for (budgets, queue) in self.all() {
            let Some(demand) = queue.demand() else { continue };
            all = Some(demand.plus(all.unwrap_or_default()));
            for id in budgets {
                let sum = by_budget.entry(id).or_default();
                *sum = sum.plus(demand);
            }
        }
        (all, by_budget)
    }

    fn all(&self) -> Vec<(Vec<String>, Arc<Queue>)> {
        let queues = self.by_budgets.lock().unwrap_or_else(PoisonError::into_inner);
        queues
            .iter()
            .filter_map(|(budgets, queue)| Some((budgets.clone(), queue.upgrade()?)))
            .collect()
    }
}

pub(super) struct Queue {
    /// Held by the call that is first, which alone tries again.
    front: tokio::sync::Mutex<()>,
    waiters: Mutex<BTreeMap<u64, Waiter>>,
    changes: Changes,
}

impl Queue {
    fn new(changes: Changes) -> Self {
        Self {
            front: Default::default(),
            waiters: Mutex::default(),
            changes,
        }
    }

    pub fn join(&self) -> Place<'_> {
        let mut waiters = self.waiters();
        let number = waiters.last_key_value().map_or(0, |(last, _)| last + 1);
        waiters.insert(
            number,
            Waiter {
                since: Instant::now(),
                demand: Charge::default(),
            },
        );
        Place {
            queue: self,
            number,
            front: None,
        }
    }

    fn demand(&self) -> Option<Demand> {
        let waiters = self.waiters();
        let demands = || waiters.values().map(|waiter| waiter.demand);
        let next = demands().find(|demand| *demand != Charge::default())?;
        Some(Demand {
            next,
            all: demands().fold(Charge::default(), Charge::plus),
        })
    }

    fn is_empty(&self) -> bool {
        self.waiters().is_empty()
    }

    /// Whether the first has waited so long that no call may pass it.
    pub fn is_stuck(&self) -> bool {
        self.waiters()
            .values()
            .next()
            .is_some_and(|first| first.since.elapsed() > OVERTAKING_TIME)
    }

    fn waiters(&self) -> MutexGuard<'_, BTreeMap<u64, Waiter>> {
        self.waiters.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A call's place in the queue, until it is dropped.
pub(super) struct Place<'a> {
    queue: &'a Queue,
    number: u64,
    front: Option<tokio::sync::MutexGuard<'a, ()>>,
}

impl Place<'_> {
    pub fn ask_for(&self, demand: Charge) {
        let before = self
            .queue
            .waiters()
            .get_mut(&self.number)
            .map(|it| std::mem::replace(&mut it.demand, demand));
        if before != Some(demand) {
            self.queue.changes.announce();
        }
    }

    pub fn is_first(&self) -> bool {
        self.front.is_some()
    }

    pub async fn reach_front(&mut self) {
        self.front = Some(self.queue.front.lock().await);
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.queue.waiters().remove(&self.number);
        self.queue.changes.announce();
    }
}
