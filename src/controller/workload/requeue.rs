//! How soon an Agent needs another reconcile, if no event brings one.

use std::time::Duration;

use kube::runtime::controller::Action;

#[derive(Default)]
pub(in crate::controller) struct Requeue(Option<Duration>);

impl Requeue {
    pub fn within(&mut self, wait: Duration) {
        self.0 = Some(self.0.map_or(wait, |sooner| sooner.min(wait)));
    }

    pub fn into_action(self) -> Action {
        self.0.map_or_else(Action::await_change, Action::requeue)
    }
}
