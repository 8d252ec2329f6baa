//! What the reconcilers of Agents and of Budgets share.

use std::sync::Arc;

use kube::Client;

use super::{
    events::Events,
    key::{Key, Trigger},
    metrics::ControllerMetrics,
    open_shares::OpenShares,
    scrape::Scraper,
    sharing::Directories,
    usage::Records,
    watch::Watches,
};
use crate::compile::Installation;

pub(super) struct Context {
    pub client: Client,
    pub installation: Installation,
    pub trigger: Trigger,
    pub watches: Arc<Watches>,
    pub scraper: Scraper,
    pub records: Records,
    pub open_shares: OpenShares,
    pub directories: Directories,
    pub events: Events,
    pub metrics: ControllerMetrics,
}

impl Context {
    pub fn revisit_budgets(&self, agent: &Key) {
        self.watches
            .each_budget_of(agent, |budget| self.trigger.budget(budget));
    }
}
