//! One pass over one Agent: resolve, compile, apply, judge, report.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kube::{Resource, ResourceExt, runtime::controller::Action};

use super::{
    Context, GuardedAgent, Key,
    apply::Applied,
    departure::{FINALIZER, release},
    lock,
    pods::PodFacts,
    publish::{self, Published},
    refresh::Refresher,
    scrape::{Reading, Scraped},
};
use crate::{
    api::Agent,
    bundle::Report,
    compile::{ChildKind, claim_name},
    http::retry::backoff,
};

/// Agents that are made this closely after each other are a burst.
const BURST_GAP: Duration = Duration::from_millis(200);
const FIRST_STATUS_DELAY_MAX: Duration = Duration::from_secs(30);

/// What the controller remembers about an Agent between passes. Losing it costs nothing but time.
#[derive(Default)]
pub(super) struct Notes {
    uid: Option<String>,
    pub applied: Applied,
    pub refresher: Refresher,
    pub published: Published,
    pub departing_since: Option<Instant>,
    /// When its Deployment was made, and from which generation.
    birth: Option<(Instant, Option<i64>)>,
    failures: u32,
}

pub(super) async fn reconcile(guarded: Arc<GuardedAgent>, context: Arc<Context>) -> kube::Result<Action> {
    let key = Key::of(&*guarded);
    let remembered = lock(&context.notes).remove(&key);
    let is_released = guarded.meta().deletion_timestamp.is_some()
        && guarded.finalizers().iter().all(|name| name != FINALIZER);
    if is_released || remembered.as_ref().is_some_and(|notes| notes.uid != guarded.uid()) {
        context.forget(&key);
    }
    if is_released {
        return Ok(Action::await_change());
    }
    let mut notes = remembered.filter(|notes| notes.uid == guarded.uid()).unwrap_or_default();
    notes.uid = guarded.uid();

    context.revisit_budgets(&key.namespace);
    let outcome = match &guarded.0 {
        // The watch has yet to bring our own write, and will trigger another pass when it does.
        _ if notes.published.has_replaced(&*guarded) => Ok(None),
        Ok(agent) => {
            let claim = context.watches.children(ChildKind::Claim).get(&key, &claim_name(agent));
            let agent = &*context.installation.agent_defaults.apply(agent, claim.is_some());
            let pods = context
                .watches
                .pods
                .of(&key)
                .into_iter()
                .filter(|pod| pod.has_replica_set)
                .collect::<Vec<_>>();
            let known = agent.status.as_ref().map_or(&[][..], |status| &status.stores);
            let scraped = context.scraper.follow(&key, &pods, known);
            Pass { context: &context, agent, key: &key, notes: &mut notes, pods, scraped, revisit: None }
                .run()
                .await
        }
        Err(_) if guarded.meta().deletion_timestamp.is_some() => {
            release(&context.client, &*guarded).await.map(|()| None)
        }
        Err(invalid) => publish::unreadable(&context, &guarded, &invalid.error).await.map(|()| None),
    };
    notes.failures = if outcome.is_ok() { 0 } else { notes.failures + 1 };
    lock(&context.notes).insert(key, notes);
    Ok(outcome?.map_or_else(Action::await_change, Action::requeue))
}

pub(super) fn retry(agent: Arc<GuardedAgent>, error: &kube::Error, context: Arc<Context>) -> Action {
    let key = Key::of(&*agent);
    if !matches!(error, kube::Error::Api(status) if status.is_conflict()) {
        tracing::warn!(namespace = key.namespace, agent = key.name, %error, "cannot reconcile");
    }
    let failures = lock(&context.notes).get(&key).map_or(0, |notes| notes.failures);
    Action::requeue(backoff(failures, Duration::from_millis(100), Duration::from_secs(30)))
}

/// `resolve`, `converge` and `publish` each add their stage to this.
pub(super) struct Pass<'a> {
    pub context: &'a Context,
    pub agent: &'a Agent,
    pub key: &'a Key,
    pub notes: &'a mut Notes,
    pub pods: Vec<Arc<PodFacts>>,
    pub scraped: Scraped,
    revisit: Option<Duration>,
}

impl Pass<'_> {
    /// Returns how soon the Agent needs another pass, if no event brings one.
    async fn run(mut self) -> kube::Result<Option<Duration>> {
        if self.agent.metadata.deletion_timestamp.is_some() {
            self.depart().await?;
            return Ok(self.revisit);
        }
        if let Some(wait) = self.wait_for_burst() {
            return Ok(Some(wait));
        }
        let resolved = self.resolve().await?;
        let findings = self.converge(resolved).await;
        if let Some(wait) = self.wait_for_burst() {
            return Ok(Some(wait));
        }
        // A controller that has just started knows no better than the status does.
        let observed = self.agent.status.as_ref().and_then(|status| status.observed_generation);
        let is_news = !(self.is_connecting() && observed == self.agent.metadata.generation);
        // The finalizer changes the resource version, and the next pass has the new one.
        if !self.hold_deletion().await? && is_news {
            self.publish(findings).await?;
        }
        Ok(self.revisit)
    }

    pub fn note_birth(&mut self) {
        self.notes.birth = Some((Instant::now(), self.agent.metadata.generation));
        *lock(&self.context.last_birth) = Instant::now();
    }

    /// In a burst, the other Agents' objects are made before this one's first status is written, which
    /// could only say that it is starting.
    fn wait_for_burst(&self) -> Option<Duration> {
        let (age, generation) = self.notes.birth.map(|(born, generation)| (born.elapsed(), generation))?;
        let has_news =
            generation != self.agent.metadata.generation || self.pods.iter().any(|pod| pod.is_running);
        let is_burst = lock(&self.context.last_birth).elapsed() < BURST_GAP && age < FIRST_STATUS_DELAY_MAX;
        (self.agent.is_new() && !has_news && is_burst)
            .then(|| (BURST_GAP + age / 2).min(FIRST_STATUS_DELAY_MAX - age))
    }

    pub fn is_connecting(&self) -> bool {
        self.staying_pods().any(|pod| pod.is_ready && self.reading(pod) == Some(&Reading::Connecting))
    }

    pub fn staying_pods(&self) -> impl Iterator<Item = &PodFacts> {
        self.pods.iter().map(Arc::as_ref).filter(|pod| !pod.is_leaving)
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

    pub fn revisit_within(&mut self, wait: Duration) {
        self.revisit = Some(self.revisit.map_or(wait, |sooner| sooner.min(wait)));
    }
}
