//! Reconciles one Agent, in stages: `resolve` its references into a bundle, `deploy` the objects that it compiles to,
//! `assess` its health, and `publish` its status. An Agent that is being deleted goes to `finalizer` instead.

mod assess;
mod deploy;
mod finalizer;
mod notices;
mod publish;
mod resolve;
mod rollout;
mod status;
mod volume;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

pub use finalizer::{release_all, release_namespace};
use jiff::Timestamp;
use kube::{Resource, ResourceExt, runtime::controller::Action};

use self::{deploy::Deployer, finalizer::Finalizer, publish::Publisher, rollout::Rollout, volume::Grower};
use super::{
    budget,
    context::Context,
    key::{GuardedAgent, GuardedModel, Key},
    lock,
    metrics::Kind,
    sharing::BudgetNews,
    tools::ToolNews,
    workload::{exposure::Exposure, observation::Observation, requeue::Requeue},
};
use crate::{api::Agent, http::retry::backoff};

/// Agents that are made this closely after each other are a burst.
const BURST_GAP: Duration = Duration::from_millis(200);
const FIRST_STATUS_DELAY_MAX: Duration = Duration::from_secs(30);

pub(super) struct AgentReconciler {
    context: Arc<Context>,
    notes: Mutex<HashMap<Key, Notes>>,
    rollout: Mutex<Rollout>,
    /// When an Agent last got a new Deployment.
    last_creation: Mutex<Instant>,
}

/// What is remembered about an Agent between reconciles. Losing it costs nothing but time.
#[derive(Default)]
struct Notes {
    uid: Option<String>,
    deployer: Deployer,
    publisher: Publisher,
    finalizer: Finalizer,
    grower: Grower,
    budget_news: BudgetNews,
    tool_news: ToolNews,
    exposure: Exposure,
    /// When its Deployment was made, and from which generation.
    creation: Option<(Instant, Option<i64>)>,
    failures: u32,
}

impl AgentReconciler {
    /// Takes up a rollout where another controller left it. A trial counts as failed until it is looked at.
    pub fn new(context: Arc<Context>, rollout_at_once: Option<usize>) -> Self {
        let mut rollout = Rollout::new(context.installation.image.clone(), rollout_at_once);
        let mut agents = context.watches.agents.state();
        agents.extend(
            context
                .watches
                .shared_models
                .state()
                .iter()
                .map(|model| Arc::new(context.watches.stand_in(model))),
        );
        for agent in agents.iter().flat_map(|agent| &agent.0) {
            let deployment = context.watches.deployment(agent);
            rollout.record(
                deploy::candidate(&Key::of(agent), agent, deployment.as_ref()),
                true,
            );
        }
        Self {
            context,
            notes: Mutex::default(),
            rollout: Mutex::new(rollout),
            last_creation: Mutex::new(Instant::now()),
        }
    }

    pub async fn reconcile(&self, guarded: &GuardedAgent) -> kube::Result<Action> {
        let started = Instant::now();
        let key = Key::of(guarded);
        let is_deleted = guarded.meta().deletion_timestamp.is_some();
        if is_deleted && !finalizer::is_held(guarded) {
            self.forget(&key);
            return Ok(Action::await_change());
        }
        let mut notes = self.take_notes(&key, guarded.uid());
        let mut requeue = Requeue::default();
        let Context {
            watches,
            scraper,
            trigger,
            ..
        } = &*self.context;
        if key.shared_model().is_none() {
            self.context.revisit_budgets(&key);
        }
        let outcome = match &guarded.0 {
            // The watch has yet to bring our own write, and will trigger another reconcile when it does.
            _ if notes.publisher.has_replaced(guarded) => Ok(()),
            Ok(agent) => self.run_stages(agent, &mut notes, &mut requeue).await,
            Err(_) if is_deleted => finalizer::release(&self.context.client, guarded).await,
            Err(invalid) => publish::unreadable(&self.context.client, guarded, &invalid.error).await,
        };
        if key.shared_model().is_some() {
            notes.budget_news.announce(watches, scraper, trigger, &key);
        }
        notes.failures = if outcome.is_ok() { 0 } else { notes.failures + 1 };
        lock(&self.notes).insert(key, notes);
        self.context
            .metrics
            .count_reconcile(Kind::Agent, started, outcome.as_ref().err());
        outcome.map(|()| requeue.into_action())
    }

    pub fn retry(&self, agent: &GuardedAgent, error: &kube::Error) -> Action {
        let key = Key::of(agent);
        if !matches!(error, kube::Error::Api(status) if status.is_conflict()) {
            tracing::warn!(namespace = key.namespace, agent = key.name, %error, "cannot reconcile");
        }
        let failures = lock(&self.notes).get(&key).map_or(0, |notes| notes.failures);
        Action::requeue(backoff(
            failures,
            Duration::from_millis(100),
            Duration::from_secs(30),
        ))
    }

    pub async fn reconcile_shared_model(&self, model: &GuardedModel) -> kube::Result<Action> {
        self.reconcile(&self.context.watches.stand_in(model)).await
    }

    pub fn retry_shared_model(&self, model: &GuardedModel, error: &kube::Error) -> Action {
        self.retry(&self.context.watches.stand_in(model), error)
    }

    pub fn forget(&self, agent: &Key) {
        if let Some(notes) = lock(&self.notes).remove(agent) {
            notes.tool_news.revisit(&self.context.trigger);
        }
        self.context.scraper.forget(agent);
        self.context.open_shares.forget_agent(agent);
        for waiting in lock(&self.rollout).forget(agent) {
            self.context.trigger.agent(&waiting);
        }
        self.context.revisit_budgets(agent);
    }

    async fn run_stages(&self, agent: &Agent, notes: &mut Notes, requeue: &mut Requeue) -> kube::Result<()> {
        let context = &*self.context;
        let has_claim = context.watches.claim(agent).is_some();
        let agent = &*context.installation.agent_defaults.apply(agent, has_claim);
        let observed = Observation::of(context, agent);

        if agent.metadata.deletion_timestamp.is_some() {
            return notes
                .finalizer
                .finalize(context, agent, &observed, &mut notes.publisher, requeue)
                .await;
        }
        notices::send_clearance(context, agent, &observed, requeue).await;
        notices::send_directory(context, agent, &observed, requeue).await;
        if self.waits_for_burst(agent, &observed, notes, requeue) {
            return Ok(());
        }
        let resolved = resolve::resolve(context, agent, &observed).await?;
        notes
            .tool_news
            .announce(agent, resolved.last.as_ref(), &observed, &context.trigger);
        let mut deployed = None;
        if let Some(bundle) = resolved.bundle.as_ref()
            && !assess::is_paused(agent)
        {
            let transition = deploy::desired(context, agent, &observed, &self.rollout);
            let bundles = (bundle, resolved.last.as_ref());
            deployed = Some(
                notes
                    .deployer
                    .deploy(context, agent, &observed, bundles, transition, requeue)
                    .await,
            );
        }
        let mut findings = assess::assess(agent, &observed, &resolved, deployed.as_ref(), Timestamp::now());
        if agent.stands_in_for().is_none() {
            findings.team_exhaustion = budget::exhaustion_for(&context.watches, agent);
        }
        let image_port = agent.spec.container.as_ref().map(|spec| spec.container.port());
        findings.exposure = notes.exposure.check(image_port, &observed, requeue).await;
        if let Some(deployed) = &deployed {
            findings.room = notes.grower.keep_room(context, agent, &observed, requeue).await;
            self.record_deployment(agent, deployed, &findings, notes);
        }
        if self.waits_for_burst(agent, &observed, notes, requeue) {
            return Ok(());
        }

        if finalizer::is_due(agent, &observed) {
            // This changes the resource version, and the next reconcile has the new one.
            return finalizer::hold(&context.client, agent).await;
        }
        // A controller that has just started knows no better than the status does.
        let observed_generation = agent
            .status
            .as_ref()
            .and_then(|status| status.observed_generation);
        if !observed.is_connecting() || observed_generation != agent.metadata.generation {
            notes
                .publisher
                .publish(context, agent, &observed, &findings, requeue)
                .await?;
        }
        Ok(())
    }

    /// Notes that belong to an earlier Agent of the same name are dropped.
    fn take_notes(&self, key: &Key, uid: Option<String>) -> Notes {
        let remembered = lock(&self.notes).remove(key);
        match remembered {
            Some(notes) if notes.uid == uid => return notes,
            Some(earlier) => {
                earlier.tool_news.revisit(&self.context.trigger);
                self.forget(key)
            }
            None => {}
        }
        Notes {
            uid,
            ..Notes::default()
        }
    }

    fn record_deployment(
        &self,
        agent: &Agent,
        deployed: &deploy::Deployed,
        findings: &assess::Findings,
        notes: &mut Notes,
    ) {
        if deployed.is_new {
            notes.creation = Some((Instant::now(), agent.metadata.generation));
            *lock(&self.last_creation) = Instant::now();
        }
        let key = Key::of(agent);
        let mut candidate = deploy::candidate(&key, agent, deployed.deployment.as_ref());
        candidate.served = findings.image.as_deref();
        for waiting in lock(&self.rollout).record(candidate, findings.blames_image) {
            self.context.trigger.agent(&waiting);
        }
    }

    /// In a burst, the other Agents' objects are made before this one's first status is written, which
    /// could only say that it is starting.
    fn waits_for_burst(
        &self,
        agent: &Agent,
        observed: &Observation,
        notes: &Notes,
        requeue: &mut Requeue,
    ) -> bool {
        let Some((created_at, generation)) = notes.creation else {
            return false;
        };
        let age = created_at.elapsed();
        let has_news = generation != agent.metadata.generation || observed.pods().any(|pod| pod.is_running);
        let is_burst = lock(&self.last_creation).elapsed() < BURST_GAP && age < FIRST_STATUS_DELAY_MAX;
        let waits = agent.is_new() && !has_news && is_burst;
        if waits {
            requeue.within((BURST_GAP + age / 2).min(FIRST_STATUS_DELAY_MAX - age));
        }
        waits
    }
}
