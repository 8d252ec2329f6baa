//! What pods are told directly, and not by their bundle.

use std::time::Duration;

use kube::runtime::reflector::ObjectRef;

use crate::controller::workload::{observation::Observation, requeue::Requeue};
use crate::{
    api::Agent,
    bundle::Clearance,
    controller::{context::Context, key::Key},
};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Tells a pod with resumed tasks whether its store is a restored backup.
///
/// It goes by the status that is stored. Had this opening been only in memory, a backup from before it would look whole
/// to the next controller, after the tasks had run their tools.
pub(super) async fn send_clearance(
    context: &Context,
    agent: &Agent,
    observed: &Observation,
    requeue: &mut Requeue,
) {
    for pod in observed.staying_pods() {
        if let Some(report) = observed.report(pod).filter(|report| report.awaits_clearance)
            && let (Some(statement), Some(address)) = (&report.statement, pod.address)
            && let Some(store) = agent.stores().iter().find(|store| store.id == statement.store_id)
            && let Some(opened_at) = store.opened_at.filter(|time| *time >= statement.opening.at)
        {
            let clearance = Clearance {
                opened_at,
                restored_at: store.restored_at,
            };
            if context
                .scraper
                .clear(&Key::of(agent), address, &clearance)
                .await
                .is_err()
            {
                requeue.within(RETRY_INTERVAL);
            }
        }
    }
}

/// Tells a shared model's pods who may call, also those that are draining.
pub(super) async fn send_directory(
    context: &Context,
    agent: &Agent,
    observed: &Observation,
    requeue: &mut Requeue,
) {
    let found = agent
        .stands_in_for()
        .and_then(|name| context.watches.shared_models.get(&ObjectRef::new(name)));
    let Some(Ok(model)) = found.as_deref().map(|guarded| &guarded.0) else {
        return;
    };
    let wanted = context.directories.of(&context.watches, model);
    for pod in observed.pods() {
        if let (Some(report), Some(address)) = (observed.report(pod), pod.address)
            && !report.is_final
            && report.directory.as_ref() != Some(&wanted.fingerprint)
            && let Err(error) = context
                .scraper
                .direct(&Key::of(agent), address, &wanted.directory)
                .await
        {
            tracing::warn!(shared_model = agent.stands_in_for(), %error, "cannot tell a pod who may call it");
            requeue.within(RETRY_INTERVAL);
        }
    }
}
