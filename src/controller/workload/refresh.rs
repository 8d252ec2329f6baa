//! Makes the kubelet refresh a pod's mounts now. Left alone, it takes over a minute.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::{observation::Observation, requeue::Requeue};
use crate::{bundle::Report, compile::MANAGER};

const ANNOTATION: &str = "cardinal.dev/refreshed-at";
const INTERVAL_MIN: Duration = Duration::from_millis(300);
const INTERVAL_MAX: Duration = Duration::from_secs(15);

/// A change of annotation can reach the kubelet before the ConfigMap or Secret does, so it is
/// repeated, ever less often, until the pod has caught up.
#[derive(Default)]
pub(in crate::controller) struct Refresher {
    bundle_fingerprint: String,
    /// When the pods were first found behind, and when the next nudge is due.
    schedule: Option<(Instant, Instant)>,
}

impl Refresher {
    /// For the pods that have another bundle, or lack a Secret.
    pub async fn refresh(
        &mut self,
        client: &Client,
        namespace: &str,
        observed: &Observation,
        bundle_fingerprint: &str,
        requeue: &mut Requeue,
    ) {
        let is_behind = |report: &Report| report.bundle != bundle_fingerprint || report.lacks_a_file();
        let behind = observed
            .staying_pods()
            .filter(|pod| observed.report(pod).is_some_and(is_behind));
        let behind: Vec<_> = behind.map(|pod| pod.name.clone()).collect();
        if let Some(wait) = self
            .nudge(
                &Api::namespaced(client.clone(), namespace),
                &behind,
                bundle_fingerprint,
            )
            .await
        {
            requeue.within(wait);
        }
    }

    /// Returns how soon to call again.
    async fn nudge(
        &mut self,
        pods: &Api<Pod>,
        behind: &[String],
        bundle_fingerprint: &str,
    ) -> Option<Duration> {
        if behind.is_empty() || self.bundle_fingerprint != bundle_fingerprint {
            *self = Self {
                bundle_fingerprint: bundle_fingerprint.into(),
                schedule: None,
            };
        }
        if behind.is_empty() {
            return None;
        }
        let now = Instant::now();
        let (since, due) = self.schedule.get_or_insert((now, now));
        if now >= *due {
            *due = now + ((now - *since) / 4).clamp(INTERVAL_MIN, INTERVAL_MAX);
            let patch = Patch::Merge(json!({"metadata": {"annotations": {ANNOTATION: Timestamp::now()}}}));
            let params = PatchParams {
                field_manager: Some(MANAGER.into()),
                ..PatchParams::default()
            };
            for pod in behind {
                match pods.patch_metadata(pod, &params, &patch).await {
                    Err(kube::Error::Api(status)) if status.is_not_found() => {}
                    Err(error) => tracing::warn!(pod, %error, "cannot refresh a pod's mounts"),
                    Ok(_) => {}
                }
            }
        }
        Some(*due - now)
    }
}
