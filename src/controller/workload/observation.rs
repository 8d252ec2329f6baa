//! An Agent's pods, and what they have reported, at the start of a reconcile.

use std::{cmp::Reverse, sync::Arc};

use crate::{
    accounting::Running,
    api::Agent,
    bundle::{Discovery, Report},
    controller::{
        context::Context,
        key::Key,
        scrape::{Reading, Scraped},
        watch::PodFacts,
    },
};

#[derive(Default)]
pub(in crate::controller) struct Observation {
    pods: Vec<Arc<PodFacts>>,
    scraped: Scraped,
}

impl Observation {
    /// Also has the scraper follow the pods.
    pub fn of(context: &Context, agent: &Agent) -> Self {
        let key = Key::of(agent);
        let mut pods = context.watches.pods.of(&key);
        pods.retain(|pod| pod.has_replica_set);
        let scraped = context.scraper.follow(&key, &pods, agent.stores());
        Self::new(pods, scraped)
    }

    pub fn new(pods: Vec<Arc<PodFacts>>, scraped: Scraped) -> Self {
        Self { pods, scraped }
    }

    pub fn scraped(&self) -> &Scraped {
        &self.scraped
    }

    pub fn has_pods(&self) -> bool {
        !self.pods.is_empty()
    }

    pub fn pods(&self) -> impl Iterator<Item = &PodFacts> {
        self.pods.iter().map(Arc::as_ref)
    }

    pub fn staying_pods(&self) -> impl Iterator<Item = &PodFacts> {
        self.pods().filter(|pod| !pod.is_leaving)
    }

    pub fn reading(&self, pod: &PodFacts) -> Option<&Reading> {
        self.scraped.readings.get(&pod.uid)
    }

    pub fn report(&self, pod: &PodFacts) -> Option<&Report> {
        match self.reading(pod)? {
            Reading::Report(report) => Some(report),
            _ => None,
        }
    }

    /// Those of the pods that are not leaving.
    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.staying_pods().filter_map(|pod| self.report(pod))
    }

    /// Those of the pods that are not leaving, newest first.
    pub fn discoveries(&self) -> impl Iterator<Item = &Arc<Discovery>> {
        let mut pods: Vec<_> = self.staying_pods().collect();
        pods.sort_by_key(|pod| Reverse(pod.created_at));
        pods.into_iter()
            .filter_map(|pod| self.report(pod)?.discovery.as_ref())
    }

    /// The tasks under way, in each store as its latest report has them.
    pub fn running(&self) -> Option<Running> {
        let mut statements: Vec<_> = self
            .pods()
            .filter_map(|pod| self.report(pod)?.statement.as_ref())
            .collect();
        statements.sort_by_key(|statement| (&statement.store_id, Reverse(statement.revision)));
        statements.dedup_by_key(|statement| &statement.store_id);
        statements
            .iter()
            .filter_map(|statement| statement.totals.running.clone())
            .reduce(|mut sum, more| {
                sum.tasks = sum.tasks.saturating_add(more.tasks);
                sum.spend.add(&more.spend);
                sum
            })
    }

    pub fn is_connecting(&self) -> bool {
        self.staying_pods()
            .any(|pod| pod.is_ready && self.reading(pod) == Some(&Reading::Connecting))
    }

    /// Whether some pod that should be heard from is not, and no other tells of its store.
    pub fn is_unreachable(&self) -> bool {
        let is_silent = |pod: &PodFacts| match self.reading(pod) {
            Some(Reading::Report(report)) => report.statement.is_none(),
            Some(Reading::Unreachable(_) | Reading::Keyless(_)) => pod.is_ready || pod.trouble.is_some(),
            _ => false,
        };
        self.staying_pods().next().is_some() && self.staying_pods().all(is_silent)
    }
}
