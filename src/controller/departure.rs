//! An Agent's deletion waits, by a finalizer, until its last spend is on record.

use std::time::Duration;

use jiff::Timestamp;
use kube::{
    Client, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::json;

use super::{
    GuardedAgent, Key, Scope, budgets, converge::Findings, health::Health, publish, reconcile::Pass, records,
    writes::Objects,
};
use crate::{
    api::Agent,
    compile::{ChildKind, MANAGER},
};

pub(super) const FINALIZER: &str = "cardinal.dev/usage";
/// How long a pod's last word is awaited beyond its drain, as its node may be gone.
const PATIENCE: Duration = Duration::from_secs(45);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

impl Pass<'_> {
    /// An Agent that has never had a pod has nothing to put on record. Returns whether it wrote.
    pub async fn hold_deletion(&self) -> kube::Result<bool> {
        let mut finalizers = self.agent.finalizers().to_vec();
        let is_due = !self.pods.is_empty() && !finalizers.iter().any(|name| name == FINALIZER);
        if is_due {
            finalizers.push(FINALIZER.into());
            set_finalizers(&self.context.client, self.agent, finalizers).await?;
        }
        Ok(is_due)
    }

    /// Stops the pods, hears them out, and lets the Agent go.
    pub async fn depart(&mut self) -> kube::Result<()> {
        let (context, agent) = (self.context, self.agent);
        let since = agent.metadata.deletion_timestamp.as_ref().map_or(Timestamp::now(), |time| time.0);
        let is_overdue = self.notes.departing_since.get_or_insert_with(std::time::Instant::now).elapsed()
            > agent.drain_timeout().0 + PATIENCE;
        self.revisit_within(POLL_INTERVAL);
        if !is_overdue && (self.is_connecting() || agent.finalizers().iter().any(|name| name == "orphan")) {
            return Ok(());
        }
        let mut is_orphaned = false;
        for deployment in context.watches.children(ChildKind::Deployment).objects(self.key, |_| true) {
            is_orphaned |= deployment
                .owner_references()
                .iter()
                .all(|owner| Some(&owner.uid) != agent.metadata.uid.as_ref());
            if !is_orphaned {
                Objects::of(&context.client, &self.key.namespace, ChildKind::Deployment)
                    .delete(&deployment)
                    .await?;
            }
        }
        let has_spoken = |pod| self.report(pod).is_some_and(|report| report.is_final);
        let is_quiet = self.pods.iter().all(|pod| pod.is_leaving && (!pod.is_running || has_spoken(pod)));
        let voices = context.scraper.voices(self.key);
        let latest =
            voices.values().filter_map(|voice| voice.report.statement.as_ref()).max_by_key(|it| it.revision);
        let is_entered = latest.is_none_or(|statement| budgets::have_entered(context, self.key, statement));
        let may_go = is_overdue || is_orphaned || (is_quiet && is_entered && !self.scraped.is_awaiting_rows);
        let was_stale = agent.status.as_ref().and_then(|status| status.stale_since);
        let is_whole = match latest {
            None => self.pods.is_empty() && was_stale.is_none(),
            Some(statement) => {
                statement.working_tasks == 0 && voices.values().any(|voice| voice.report.is_final)
            }
        };
        let findings = Findings {
            health: Health::reconciling(
                "Deleting",
                "waiting for the pods to stop, and to report their last spend",
            ),
            stale_since: was_stale.or(may_go.then_some(since)).filter(|_| !is_whole),
            ..Findings::unchanged(agent)
        };
        let is_stored = self.publish(findings).await?;
        if may_go && (is_stored || is_overdue) {
            release(&context.client, agent).await?;
        }
        Ok(())
    }
}

pub(super) async fn release(client: &Client, agent: &impl ResourceExt) -> kube::Result<()> {
    let Some(position) = agent.finalizers().iter().position(|name| name == FINALIZER) else { return Ok(()) };
    let path = format!("/metadata/finalizers/{position}");
    let steps = json!([{"op": "test", "path": path, "value": FINALIZER}, {"op": "remove", "path": path}]);
    let patch = Patch::<()>::Json(serde_json::from_value(steps).map_err(kube::Error::SerdeError)?);
    match publish::agents(client, &Key::of(agent))
        .patch(&agent.name_any(), &PatchParams::default(), &patch)
        .await
    {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop),
    }
}

async fn set_finalizers(client: &Client, agent: &Agent, finalizers: Vec<String>) -> kube::Result<()> {
    let patch = json!({"metadata": {"resourceVersion": agent.resource_version(), "finalizers": finalizers}});
    let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
    publish::agents(client, &Key::of(agent))
        .patch(&agent.name_any(), &params, &Patch::Merge(patch))
        .await
        .map(drop)
}

/// Lets every Agent be deleted with no controller, and marks its books as stale until one reads them again.
pub async fn release_all(client: &Client, scope: &Scope) -> kube::Result<()> {
    let ours = ListParams { field_selector: scope.fields(), ..ListParams::default() };
    for guarded in scope.api::<GuardedAgent>(client).list(&ours).await? {
        let status = guarded.0.as_ref().ok().and_then(|agent| agent.status.clone());
        if let Some(mut status) = status.filter(|it| !it.stores.is_empty() && it.stale_since.is_none()) {
            let (key, now) = (Key::of(&guarded), Timestamp::now());
            status.stale_since = Some(now);
            publish::write_status(client, &key, guarded.resource_version(), &status).await?;
            records::mark_stale(client, &key, now).await?;
        }
        release(client, &guarded).await?;
    }
    Ok(())
}
