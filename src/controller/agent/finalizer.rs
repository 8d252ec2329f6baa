//! An Agent's deletion waits, by a finalizer, until its last spend is on record.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use kube::{
    Client, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::json;

use super::{
    assess::Findings,
    publish::{self, Publisher},
};
use crate::controller::workload::{observation::Observation, requeue::Requeue, writes::Objects};
use crate::{
    accounting::{Attribution, DailySpend, Spend, utc_day},
    api::{Agent, ReadyReason, timestamp},
    compile::{MANAGER, ObjectKind},
    controller::{
        budget,
        conditions::Health,
        context::Context,
        key::{GuardedAgent, GuardedModel, Key, stand_in},
        usage::{self, Entry, Update},
        watch::Scope,
    },
};

const FINALIZER: &str = "cardinal.dev/usage";
/// Stands for the model in the row of a share.
const UNREAD: &str = "(unread)";
/// How long a pod's last report is awaited beyond its drain, as its node may be gone.
const PATIENCE: Duration = Duration::from_secs(45);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(super) fn is_held(agent: &impl ResourceExt) -> bool {
    agent.finalizers().iter().any(|name| name == FINALIZER)
}

/// An Agent that has never had a pod has nothing to put on record.
pub(super) fn is_due(agent: &Agent, observed: &Observation) -> bool {
    observed.has_pods() && !is_held(agent)
}

#[derive(Default)]
pub(super) struct Finalizer {
    started_at: Option<Instant>,
    /// A pod's reports are dropped some time after it has gone.
    was_whole: bool,
    /// Those that have made their last report.
    read_stores: BTreeSet<String>,
}

impl Finalizer {
    /// Stops the pods, waits for their last reports, and lets the Agent go.
    pub async fn finalize(
        &mut self,
        context: &Context,
        agent: &Agent,
        observed: &Observation,
        publisher: &mut Publisher,
        requeue: &mut Requeue,
    ) -> kube::Result<()> {
        let key = Key::of(agent);
        let waited = self.started_at.get_or_insert_with(Instant::now).elapsed();
        let is_overdue = waited > agent.drain_timeout().0 + PATIENCE;
        requeue.within(POLL_INTERVAL);
        if !is_overdue && (observed.is_connecting() || agent.finalizers().iter().any(|name| name == "orphan"))
        {
            return Ok(());
        }
        // A shared model's rows are the only bill for its calls, and go with its pods.
        let has_backlog = agent.stands_in_for().is_some() && observed.scraped().has_backlog;
        let mut is_orphaned = false;
        for deployment in context
            .watches
            .owned_objects(ObjectKind::Deployment)
            .objects(&key, |_| true)
        {
            is_orphaned |= deployment
                .owner_references()
                .iter()
                .all(|owner| Some(&owner.uid) != agent.metadata.uid.as_ref());
            if !is_orphaned && (is_overdue || !has_backlog) {
                Objects::of(&context.client, &key.namespace, ObjectKind::Deployment)
                    .delete(&deployment)
                    .await?;
            }
        }
        let has_ended = |pod| observed.report(pod).is_some_and(|report| report.is_final);
        let is_quiet = observed
            .pods()
            .all(|pod| pod.is_leaving && (!pod.is_running || has_ended(pod)));
        let pod_reports = context.scraper.pod_reports(&key);
        let latest = pod_reports
            .values()
            .filter_map(|pod_report| pod_report.report.statement.as_ref())
            .max_by_key(|it| it.revision);
        let is_entered =
            latest.is_none_or(|statement| budget::have_entered(&context.watches, &key, statement));
        let may_go =
            is_overdue || is_orphaned || (is_quiet && is_entered && !observed.scraped().is_awaiting_rows);

        let health = Health::reconciling(
            ReadyReason::Deleting,
            "waiting for the pods to stop, and to report their last spend",
        );
        let mut findings = Findings::unchanged(agent, health);
        let last_words = pod_reports
            .values()
            .map(|pod_report| &pod_report.report)
            .filter(|report| report.is_final);
        let has_last_word = last_words.clone().next().is_some();
        self.read_stores
            .extend(last_words.filter_map(|report| Some(report.statement.as_ref()?.store_id.clone())));
        let is_whole = match latest {
            // Pods that went while no controller ran, as with their namespace, were never read.
            None => {
                let had_none_to_read = agent.replicas() == 0 || agent.stores().is_empty();
                self.was_whole || (!observed.has_pods() && findings.stale_since.is_none() && had_none_to_read)
            }
            Some(statement) => statement.working_tasks == 0 && has_last_word && !has_backlog,
        };
        self.was_whole = is_whole;
        if may_go && !is_orphaned {
            let outcome = charge_open_share(context, agent, &self.read_stores).await;
            if !is_overdue {
                outcome?;
            }
        }
        if is_whole {
            findings.stale_since = None;
        } else if may_go && findings.stale_since.is_none() {
            findings.stale_since = agent.metadata.deletion_timestamp.as_ref().map(timestamp);
        }
        let is_stored = publisher
            .publish(context, agent, observed, &findings, requeue)
            .await?;
        if may_go && (is_stored || is_overdue) {
            release(&context.client, agent).await?;
        }
        Ok(())
    }
}

/// Puts on record what the Agent's Budgets had out to it, so that one which is made again does not grant that a second time.
async fn charge_open_share(
    context: &Context,
    agent: &Agent,
    read_stores: &BTreeSet<String>,
) -> kube::Result<()> {
    let key = Key::of(agent);
    let (share, budgets) = context.open_shares.beside(&key, read_stores);
    if share.is_zero() {
        return Ok(());
    }
    let deleted_at = agent
        .metadata
        .deletion_timestamp
        .as_ref()
        .map_or(Timestamp::now(), timestamp);
    let row = DailySpend {
        day: utc_day(deleted_at),
        model: UNREAD.into(),
        attribution: Attribution {
            labels: agent.labels().clone(),
            budgets,
        },
        spend: Spend {
            surcharge: share,
            ..Spend::default()
        },
        opened_at: deleted_at,
        at_opening: Spend::default(),
        revision_at_opening: 0,
        revision: 1,
    };
    let entries = [Entry {
        store: agent.uid().unwrap_or_default(),
        is_ephemeral: false,
        row,
    }];
    context
        .records
        .write(
            &key,
            Update {
                entries: &entries,
                ..Update::default()
            },
        )
        .await
}

pub(super) async fn release(client: &Client, agent: &impl ResourceExt) -> kube::Result<()> {
    let Some(position) = agent.finalizers().iter().position(|name| name == FINALIZER) else {
        return Ok(());
    };
    let path = format!("/metadata/finalizers/{position}");
    let steps = json!([{"op": "test", "path": path, "value": FINALIZER}, {"op": "remove", "path": path}]);
    let patch = Patch::<()>::Json(serde_json::from_value(steps).map_err(kube::Error::SerdeError)?);
    let key = Key::of(agent);
    let (api, _, name) = publish::object_of(client, &key);
    match api.patch(name, &PatchParams::default(), &patch).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop),
    }
}

pub(super) async fn hold(client: &Client, agent: &Agent) -> kube::Result<()> {
    let finalizers = [agent.finalizers(), &[FINALIZER.into()]].concat();
    let patch = json!({"metadata": {"resourceVersion": agent.resource_version(), "finalizers": finalizers}});
    let params = PatchParams {
        field_manager: Some(MANAGER.into()),
        ..PatchParams::default()
    };
    let key = Key::of(agent);
    let (api, _, name) = publish::object_of(client, &key);
    api.patch(name, &params, &Patch::Merge(patch)).await.map(drop)
}

/// Lets every Agent and shared model be deleted with no controller, and marks its books as stale until one reads them again.
pub async fn release_all(client: &Client, scope: &Scope, own_namespace: &str) -> kube::Result<()> {
    let ours = ListParams {
        field_selector: scope.fields(),
        ..ListParams::default()
    };
    let mut agents = scope.api::<GuardedAgent>(client).list(&ours).await?.items;
    if scope.is_cluster_wide() {
        let models = kube::Api::<GuardedModel>::all(client.clone())
            .list(&ListParams::default())
            .await?;
        agents.extend(models.iter().map(|model| stand_in(model, own_namespace)));
    }
    for guarded in agents {
        let status = guarded.0.as_ref().ok().and_then(|agent| agent.status.clone());
        if let Some(mut status) = status.filter(|it| !it.stores.is_empty() && it.stale_since.is_none()) {
            let key = Key::of(&guarded);
            let now = Timestamp::now();
            status.stale_since = Some(now);
            publish::write_status(client, &key, guarded.resource_version(), &status).await?;
            usage::mark_stale(client, &key, now).await?;
        }
        release(client, &guarded).await?;
    }
    Ok(())
}

/// For a namespace that is being deleted, with its records.
pub async fn release_namespace(client: &Client, namespace: &str) -> kube::Result<()> {
    for guarded in kube::Api::<GuardedAgent>::namespaced(client.clone(), namespace)
        .list(&ListParams::default())
        .await?
    {
        release(client, &guarded).await?;
    }
    Ok(())
}
