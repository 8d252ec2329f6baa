//! One pass over one Agent: resolve, compile, apply, judge, report.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
    core::ApiResource,
    runtime::{
        controller::Action,
        events::{Event, EventType},
        reflector::ObjectRef,
    },
};
use serde_json::json;

use super::{
    Context, GuardedAgent, Key,
    apply::{Applied, Applier, OBSTACLE_RETRY},
    books, excerpt,
    health::{self, Health, Rollout},
    lock,
    pods::PodFacts,
    refresh::Refresher,
    scrape::{Reading, Scraped},
    status::{self, Write},
};
use crate::{
    api::{API_VERSION, Agent, AgentStatus, ModelConfigSpec, Summary},
    bundle::{Bundle, fingerprint, paths},
    compile::{self, ChildKind, MANAGER},
    http::retry::backoff,
};

/// Set to `disabled`, it leaves an Agent's children to whoever is handling an incident.
const RECONCILE_ANNOTATION: &str = "cardinal.dev/reconcile";
const DAY_SECONDS: i64 = 86_400;

/// What the controller remembers about an Agent between passes. Losing it costs nothing but time.
#[derive(Default)]
pub(super) struct Notes {
    uid: Option<String>,
    applied: Applied,
    refresher: Refresher,
    usage_written_at: Option<Instant>,
    /// The resource version that the last status write replaced.
    outdated_version: Option<String>,
    failures: u32,
}

pub(super) async fn reconcile(guarded: Arc<GuardedAgent>, context: Arc<Context>) -> kube::Result<Action> {
    let key = Key::of(&*guarded);
    let remembered = lock(&context.notes).remove(&key);
    if guarded.meta().deletion_timestamp.is_some()
        || remembered.as_ref().is_some_and(|notes| notes.uid != guarded.uid())
    {
        context.scraper.forget(&key);
    }
    if guarded.meta().deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let mut notes = remembered.filter(|notes| notes.uid == guarded.uid()).unwrap_or_default();
    notes.uid = guarded.uid();

    let outcome = match &guarded.0 {
        // The watch has yet to bring our own write, and will trigger another pass when it does.
        _ if notes.outdated_version == guarded.resource_version() => Ok(None),
        Ok(agent) => {
            Pass { context: &context, agent, key: &key, notes: &mut notes, revisit: None }.run().await
        }
        Err(invalid) => report_unreadable(&context, &guarded, &invalid.error).await.map(|()| None),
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

/// A merge leaves the usage in place, which could not be read either.
async fn report_unreadable(context: &Context, agent: &GuardedAgent, error: &str) -> kube::Result<()> {
    let Key { namespace, name } = Key::of(agent);
    let health = Health::stalled(
        "InvalidSpec",
        format!("the Agent cannot be read; correct it: {}", excerpt(error, 500)),
    );
    let meta = agent.meta();
    // A fixed time makes a repeated write change nothing.
    let since = meta.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0);
    let conditions = status::conditions(&[], &health, None, meta.generation, since);
    let patch =
        Patch::Merge(json!({"status": {"observedGeneration": meta.generation, "conditions": conditions}}));
    agents(context, &namespace).patch_status(&name, &PatchParams::default(), &patch).await.map(drop)
}

fn agents(context: &Context, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(context.client.clone(), namespace, &ApiResource::erase::<Agent>(&()))
}

struct Pass<'a> {
    context: &'a Context,
    agent: &'a Agent,
    key: &'a Key,
    notes: &'a mut Notes,
    revisit: Option<Duration>,
}

/// What a pass found.
struct Findings {
    health: Health,
    model: Option<String>,
    /// Whether every pod serves the bundle that the spec compiles to.
    is_in_force: bool,
}

impl Pass<'_> {
    /// Returns how soon the Agent needs another pass, if no event brings one.
    async fn run(mut self) -> kube::Result<Option<Duration>> {
        let pods = self.context.watches.pods.of(self.key);
        let scraped = self.context.scraper.follow(self.key, &pods);
        let findings = self.converge(&pods, &scraped).await?;
        // A controller that has just started knows no better than the status does.
        let status = self.agent.status.clone().unwrap_or_default();
        let mut staying = pods.iter().filter(|pod| !pod.is_leaving);
        let is_connecting = staying.any(|pod| scraped.readings.get(&pod.uid) == Some(&Reading::Connecting));
        if !(is_connecting && status.observed_generation == self.agent.metadata.generation) {
            self.report(status, findings, &scraped).await?;
        }
        Ok(self.revisit)
    }

    async fn converge(&mut self, pods: &[Arc<PodFacts>], scraped: &Scraped) -> kube::Result<Findings> {
        let (Context { watches, installation, client, .. }, agent) = (self.context, self.agent);
        let (model, missing_model) = self.resolve_model();
        let model_name = model.as_ref().map(|model| model.model.to_string());
        let is_paused =
            agent.annotations().get(RECONCILE_ANNOTATION).is_some_and(|value| value == "disabled");
        let paused = || {
            Health::reconciling("Paused", format!("remove the annotation {RECONCILE_ANNOTATION} to go on"))
        };
        let Some(model) = model.filter(|_| !is_paused) else {
            let health = missing_model.filter(|_| !is_paused).unwrap_or_else(paused);
            return Ok(Findings { health, model: model_name, is_in_force: pods.is_empty() });
        };

        let bundle = compile::bundle(agent, &model, installation.controller_subject());
        let bundle_fingerprint = fingerprint(bundle.to_json().as_bytes());
        let claim = watches.children(ChildKind::Claim).get(self.key, &compile::claim_name(agent));
        let storage_trouble = health::storage(agent, claim.as_deref(), &watches.storage_classes.state());
        let mut children = compile::children(agent, &bundle, installation);
        // A claim's class cannot be changed, so a misspelt one must not get that far.
        let names_missing_class =
            |child: &compile::Child| child.object["spec"]["storageClassName"].is_string();
        children
            .retain(|child| !(claim.is_none() && storage_trouble.is_some() && names_missing_class(child)));
        let applied = Applier { context: self.context, agent, applied: &mut self.notes.applied }
            .apply_all(&children)
            .await?;
        if applied.obstacle.is_some() {
            self.revisit_within(OBSTACLE_RETRY);
        }

        let reading = |pod: &PodFacts| scraped.readings.get(&pod.uid).cloned();
        let staying: Vec<_> =
            pods.iter().filter(|pod| !pod.is_leaving).map(|pod| (pod.clone(), reading(pod))).collect();
        let report = |pod: &PodFacts| match reading(pod) {
            Some(Reading::Report(report)) => Some(report),
            _ => None,
        };
        // A draining pod is nudged too, as `suspend` must reach its tasks.
        let is_behind = |pod: &PodFacts| {
            report(pod).is_some_and(|it| it.bundle != bundle_fingerprint || it.problem.is_some())
        };
        let behind: Vec<&str> =
            pods.iter().filter(|pod| is_behind(pod)).map(|pod| pod.name.as_str()).collect();
        let pod_api = Api::namespaced(client.clone(), agent.namespace_name());
        if let Some(wait) = self.notes.refresher.nudge(&pod_api, &behind, &bundle_fingerprint).await? {
            self.revisit_within(wait);
        }

        let claim_is_pending =
            !agent.is_ephemeral() && claim.is_none_or(|claim| claim.data["status"]["phase"] != "Bound");
        let rollout = applied.deployment.as_deref().map(|deployment| {
            Rollout {
                agent,
                deployment,
                claim_is_pending,
                pods: &staying,
                bundle_fingerprint: &bundle_fingerprint,
            }
            .health()
        });
        let health = applied.obstacle.or(missing_model).or(storage_trouble).or(rollout);
        let mut running = pods.iter().filter(|pod| pod.is_ready || report(pod).is_some());
        Ok(Findings {
            health: health
                .unwrap_or_else(|| Health::reconciling("Progressing", "waiting for the Deployment")),
            model: model_name,
            is_in_force: running.all(|pod| report(pod).is_some_and(|it| it.bundle == bundle_fingerprint)),
        })
    }

    /// With its reference broken, an agent keeps the model that it last had, so that it goes on
    /// serving and other edits, `suspend` above all, still reach it.
    fn resolve_model(&self) -> (Option<ModelConfigSpec>, Option<Health>) {
        let (watches, name, namespace) =
            (&self.context.watches, &self.agent.spec.model_config, &self.key.namespace);
        let trouble = match watches
            .models
            .get(&ObjectRef::new(name).within(namespace))
            .as_deref()
            .map(|found| &found.0)
        {
            Some(Ok(model)) => return (Some(model.spec.clone()), None),
            Some(Err(invalid)) => Health::stalled(
                "ModelConfigInvalid",
                format!(
                    "ModelConfig \"{name}\" cannot be read; correct it: {}",
                    excerpt(&invalid.error, 500)
                ),
            ),
            None => Health::reconciling(
                "ModelConfigNotFound",
                format!(
                    "ModelConfig \"{name}\" does not exist; create it in namespace {namespace}, or change spec.modelConfig"
                ),
            ),
        };
        let last = watches.children(ChildKind::ConfigMap).get(self.key, &compile::bundle_name(self.agent));
        let last = last.and_then(|map| {
            serde_json::from_str::<Bundle>(map.data["data"][paths::BUNDLE_FILE].as_str()?).ok()
        });
        (last.map(|bundle| bundle.model), Some(trouble))
    }

    async fn report(&mut self, old: AgentStatus, findings: Findings, scraped: &Scraped) -> kube::Result<()> {
        let (agent, now) = (self.agent, Timestamp::now());
        let (stores, usage) = books::project(
            &old.stores,
            old.usage.as_ref(),
            &scraped.totals,
            scraped.open_stores.as_deref(),
            now,
        );
        if usage.today.is_some() || usage.this_month.is_some() {
            // Spread over a minute, as every Agent's day ends at once.
            let until_midnight = DAY_SECONDS - now.as_second() % DAY_SECONDS + fastrand::i64(1..60);
            self.revisit_within(Duration::from_secs(until_midnight as u64));
        }
        let generation = agent.metadata.generation;
        let suspended = agent.spec.suspend.then_some(findings.is_in_force);
        let has_new_spend = old.usage.as_ref().is_some_and(|shown| !shown.follows(&usage));
        let new = AgentStatus {
            observed_generation: generation,
            conditions: status::conditions(&old.conditions, &findings.health, suspended, generation, now),
            url: Some(compile::service_url(agent)),
            summary: Some(Summary {
                model: findings.model,
                tasks: Some(usage.tasks.total()),
                cost: usage.usage.spend.cost_text(),
            }),
            usage: Some(usage),
            stores,
        };

        match status::when_to_write(&old, &new, self.notes.usage_written_at.map(|time| time.elapsed())) {
            Write::After(wait) => {
                self.revisit_within(wait);
                return Ok(());
            }
            Write::Needless => {}
            Write::Now => {
                self.write_status(&new).await?;
                if has_new_spend {
                    self.notes.usage_written_at = Some(Instant::now());
                }
                if old.conditions.first().is_none_or(|ready| ready.reason != findings.health.reason) {
                    self.announce(findings.health).await;
                }
            }
        }
        self.context.scraper.release_departed(self.key);
        Ok(())
    }

    /// The resource version makes a write from a stale cache fail, instead of lowering the totals.
    async fn write_status(&mut self, status: &AgentStatus) -> kube::Result<()> {
        let version = self.agent.resource_version();
        let object = json!({"apiVersion": API_VERSION, "kind": "Agent", "metadata": {"resourceVersion": version}, "status": status});
        let params = PatchParams::apply(MANAGER).force();
        let written = agents(self.context, &self.key.namespace)
            .patch_status(&self.key.name, &params, &Patch::Apply(object))
            .await?;
        self.notes.outdated_version = version.filter(|old| written.resource_version().as_ref() != Some(old));
        Ok(())
    }

    async fn announce(&self, health: Health) {
        tracing::info!(
            namespace = self.key.namespace,
            agent = self.key.name,
            reason = health.reason,
            detail = health.message,
            "changed"
        );
        let event = Event {
            type_: if health.is_routine() { EventType::Normal } else { EventType::Warning },
            reason: health.reason.into(),
            note: Some(excerpt(&health.message, 1000)),
            action: "Reconcile".into(),
            secondary: None,
        };
        if let Err(error) = self.context.events.publish(&event, &self.agent.object_ref(&())).await {
            tracing::warn!(%error, "cannot publish an event");
        }
    }

    fn revisit_within(&mut self, wait: Duration) {
        self.revisit = Some(self.revisit.map_or(wait, |sooner| sooner.min(wait)));
    }
}
