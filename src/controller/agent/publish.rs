//! Writes an Agent's usage records, status and events.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
    core::ApiResource,
};
use serde_json::json;

use super::{
    assess::Findings,
    status::{self, Write},
    volume,
};
use crate::controller::workload::{observation::Observation, requeue::Requeue};
use crate::{
    api::{API_VERSION, Agent, AgentStatus, ClusterModelConfig, ReadyReason},
    compile::MANAGER,
    controller::{
        USAGE_WRITE_INTERVAL,
        conditions::{self, ConditionType, Health},
        context::Context,
        events::EventReason,
        key::{GuardedAgent, Key},
        scrape::{LAST_WORDS_WAIT, Scraped},
        usage::{Entry, Update, totals},
    },
};

const DAY_SECONDS: i64 = 86_400;

#[derive(Default)]
pub(super) struct Publisher {
    usage_written_at: Option<Instant>,
    /// The resource version that the last write replaced.
    replaced_version: Option<String>,
}

impl Publisher {
    pub fn has_replaced(&self, agent: &impl Resource) -> bool {
        self.replaced_version == agent.resource_version()
    }

    /// Returns whether status and the records now hold all that was scraped.
    pub async fn publish(
        &mut self,
        context: &Context,
        agent: &Agent,
        observed: &Observation,
        findings: &Findings,
        requeue: &mut Requeue,
    ) -> kube::Result<bool> {
        let now = Timestamp::now();
        let scraped = observed.scraped();
        let old = agent.status.clone().unwrap_or_default();
        let build = || {
            let repriced = context.records.repricings().of_agent(&Key::of(agent));
            status::build(agent, &old, observed, findings, &repriced, now)
        };
        let unrecorded = build();
        if unrecorded
            .usage
            .as_ref()
            .is_some_and(|usage| usage.this_month.is_some())
        {
            // Spread over a minute, as every Agent's day ends at once.
            let until_midnight = DAY_SECONDS - now.as_second() % DAY_SECONDS + fastrand::i64(1..60);
            requeue.within(Duration::from_secs(until_midnight as u64));
        }
        if let Some((_, lapses_at)) = status::degradation(&old, unrecorded.usage.as_ref(), now) {
            requeue.within(lapses_at.duration_since(now).unsigned_abs());
        }
        if scraped.is_awaiting_rows {
            requeue.within(LAST_WORDS_WAIT);
        }
        let mut new = unrecorded.clone();
        mark_recorded(&mut new, &scraped.unrecorded);
        let has_new_opening = old
            .stores
            .iter()
            .map(|store| store.opened_at)
            .ne(new.stores.iter().map(|store| store.opened_at));
        // A deletion waits for the write, and so may resumed tasks.
        let is_awaited = agent.metadata.deletion_timestamp.is_some()
            || (has_new_opening && observed.reports().any(|report| report.awaits_clearance));
        let since_write = self
            .usage_written_at
            .filter(|_| !is_awaited)
            .map(|time| time.elapsed());
        let mut is_recorded = true;
        match status::when_to_write(&old, &new, since_write) {
            Write::After(wait) => {
                requeue.within(wait);
                return Ok(false);
            }
            Write::Needless => {}
            Write::Now => {
                is_recorded = record(context, agent, scraped, &old, &new).await;
                if is_recorded {
                    // What has just gone on record may be corrected.
                    new = build();
                    mark_recorded(&mut new, &scraped.unrecorded);
                } else {
                    new = without_record_marks(unrecorded, &old);
                    self.usage_written_at = Some(Instant::now());
                    requeue.within(USAGE_WRITE_INTERVAL);
                }
                if old != new {
                    self.write(&context.client, agent, &new).await?;
                }
                if let (Some(old), Some(new)) = (&old.usage, &new.usage)
                    && !old.follows(new)
                {
                    self.usage_written_at = Some(Instant::now());
                }
                announce_changes(context, agent, &old, &new, &findings.health).await;
            }
        }
        context.scraper.release(
            &Key::of(agent),
            if is_recorded { &scraped.unrecorded } else { &[] },
        );
        Ok(is_recorded)
    }

    async fn write(&mut self, client: &Client, agent: &Agent, status: &AgentStatus) -> kube::Result<()> {
        let version = agent.resource_version();
        let written = write_status(client, &Key::of(agent), version.clone(), status).await?;
        self.replaced_version = version.filter(|old| written.resource_version().as_ref() != Some(old));
        Ok(())
    }
}

/// Returns whether the records were written. One that cannot be must not hold up the status.
async fn record(
    context: &Context,
    agent: &Agent,
    scraped: &Scraped,
    old: &AgentStatus,
    new: &AgentStatus,
) -> bool {
    let key = Key::of(agent);
    let update = Update {
        entries: if agent.has_shared_models_only() {
            &[]
        } else {
            &scraped.unrecorded
        },
        open_stores: scraped.open_stores.as_deref(),
        was_stale: old.stale_since,
        is_stale: new.stale_since,
        lost_since: new
            .incomplete_since
            .filter(|since| Some(*since) != old.incomplete_since),
    };
    let outcome = context.records.write(&key, update).await;
    let Err(error) = outcome else { return true };
    let message = format!("the usage cannot be put on record, and will be tried again: {error}");
    context
        .events
        .announce(&agent.reference(), EventReason::UsageNotRecorded, &message)
        .await;
    false
}

/// Staleness and losses that are not on record must be found again.
fn without_record_marks(mut new: AgentStatus, old: &AgentStatus) -> AgentStatus {
    new.stale_since = old.stale_since;
    new.incomplete_since = old.incomplete_since;
    for store in &mut new.stores {
        store.has_ended &= old
            .stores
            .iter()
            .any(|known| known.id == store.id && known.has_ended);
    }
    new
}

async fn announce_changes(
    context: &Context,
    agent: &Agent,
    old: &AgentStatus,
    new: &AgentStatus,
    health: &Health,
) {
    let object = agent.reference();
    let has_changed = match ConditionType::Ready.find(&old.conditions) {
        Some(ready) => ready.reason != health.reason.to_string(),
        None => health.reason != ReadyReason::Progressing,
    };
    if has_changed {
        context.events.announce_health(&object, health).await;
    }
    if new.incomplete_since != old.incomplete_since {
        let message = "a pod with ephemeral storage went before its last report, so its last calls may be missing from the usage";
        context
            .events
            .announce(&object, EventReason::UsageLost, message)
            .await;
    }
    if totals::has_gone_back(&old.stores, &new.stores) {
        let message = "the store has lost its latest changes, so tasks may be missing: a backup was restored, or the store is damaged. Their usage stays counted";
        context
            .events
            .announce(&object, EventReason::StoreRolledBack, message)
            .await;
    }
    match [old, new].map(|status| ConditionType::Degraded.find_true(&status.conditions)) {
        [before, Some(now)] if before.is_none_or(|before| before.reason != now.reason) => {
            context
                .events
                .announce(&object, EventReason::Degraded, &now.message)
                .await
        }
        [Some(_), None] => {
            context
                .events
                .announce(
                    &object,
                    EventReason::Recovered,
                    "recent tasks no longer mostly fail",
                )
                .await
        }
        _ => {}
    }
    if let [before, Some(now)] =
        [old, new].map(|status| ConditionType::StorageLow.find_true(&status.conditions))
        && before.is_none_or(|before| before.reason != now.reason)
        && now.reason != volume::GROWING
    {
        context
            .events
            .announce(&object, EventReason::StorageLow, &now.message)
            .await;
    }
    match (status::exhaustion(old), status::exhaustion(new)) {
        (None, Some(message)) => {
            context
                .events
                .announce(&object, EventReason::BudgetExhausted, message)
                .await
        }
        (Some(_), None) => {
            context
                .events
                .announce(&object, EventReason::BudgetAvailable, "tasks can run again")
                .await
        }
        _ => {}
    }
}

/// The resource version makes a write from a stale cache fail, instead of lowering the totals.
pub(super) async fn write_status(
    client: &Client,
    key: &Key,
    version: Option<String>,
    status: &AgentStatus,
) -> kube::Result<DynamicObject> {
    let (api, kind, name) = object_of(client, key);
    let object = json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"resourceVersion": version}, "status": status});
    api.patch_status(name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(object))
        .await
}

fn mark_recorded(status: &mut AgentStatus, entries: &[Entry]) {
    for store in &mut status.stores {
        let revisions = entries
            .iter()
            .filter(|entry| entry.store == store.id)
            .map(|entry| entry.row.revision);
        store.recorded = store.recorded.max(revisions.max());
    }
}

/// A merge leaves the usage in place, which could not be read either.
pub(super) async fn unreadable(client: &Client, agent: &GuardedAgent, error: &str) -> kube::Result<()> {
    let key = Key::of(agent);
    let meta = agent.meta();
    let conditions = conditions::of_unreadable(meta, error);
    let patch =
        Patch::Merge(json!({"status": {"observedGeneration": meta.generation, "conditions": conditions}}));
    let (api, _, name) = object_of(client, &key);
    api.patch_status(name, &PatchParams::default(), &patch)
        .await
        .map(drop)
}

/// Where the Agent is, or the ClusterModelConfig that it stands in for, with its kind and name.
pub(super) fn object_of<'a>(client: &Client, key: &'a Key) -> (Api<DynamicObject>, String, &'a str) {
    match key.shared_model() {
        Some(name) => {
            let resource = ApiResource::erase::<ClusterModelConfig>(&());
            (Api::all_with(client.clone(), &resource), resource.kind, name)
        }
        None => {
            let resource = ApiResource::erase::<Agent>(&());
            (
                Api::namespaced_with(client.clone(), &key.namespace, &resource),
                resource.kind,
                &key.name,
            )
        }
    }
}
