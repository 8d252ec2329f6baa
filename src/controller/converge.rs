//! Brings the cluster to what an Agent compiles to, and finds out how far it has got.

use kube::{Api, ResourceExt};

use super::{
    apply::{Applier, OBSTACLE_RETRY, Outcome},
    health::{self, Health, Rollout},
    pods::PodFacts,
    reconcile::Pass,
    resolve::Resolved,
};
use crate::{
    bundle::{Bundle, fingerprint},
    compile::{self, ChildKind},
};

/// Set to `disabled`, it leaves an Agent's children to whoever is handling an incident.
const RECONCILE_ANNOTATION: &str = "cardinal.dev/reconcile";

pub(super) struct Findings {
    pub health: Health,
    pub model: Option<String>,
    /// Whether every running pod serves the bundle that the spec compiles to.
    pub is_in_force: bool,
    /// False while the Service's name may be someone else's.
    pub has_its_names: bool,
}

impl Pass<'_> {
    /// Nothing that goes wrong here may keep the status, and so the usage, from being written.
    pub async fn converge(&mut self, Resolved { bundle, last, trouble }: Resolved) -> Findings {
        let (watches, agent) = (&self.context.watches, self.agent);
        let model = bundle.as_ref().map(|bundle| bundle.model.model.to_string());
        let is_paused =
            agent.annotations().get(RECONCILE_ANNOTATION).is_some_and(|value| value == "disabled");
        let Some(mut bundle) = bundle.filter(|_| !is_paused) else {
            let paused = Health::reconciling(
                "Paused",
                format!("remove the annotation {RECONCILE_ANNOTATION} to go on"),
            );
            let health = trouble.filter(|_| !is_paused).unwrap_or(paused);
            return Findings { health, model, is_in_force: self.pods.is_empty(), has_its_names: false };
        };

        let claim = watches.children(ChildKind::Claim).get(self.key, &compile::claim_name(agent));
        let storage_trouble = health::storage(agent, claim.as_deref(), &watches.storage_classes.state());
        let lacks_class = claim.is_none() && storage_trouble.is_some();
        let applied = self.apply(&mut bundle, last, lacks_class).await;
        if applied.obstacle.is_some() {
            self.revisit_within(OBSTACLE_RETRY);
        }
        let bundle_fingerprint = &fingerprint(bundle.to_json().as_bytes());
        self.refresh_pods(bundle_fingerprint).await;
        if agent.spec.suspend {
            self.halt_draining_pods().await;
        }

        let claim_is_pending =
            !agent.is_ephemeral() && claim.is_none_or(|claim| claim.data["status"]["phase"] != "Bound");
        let pods = &self.staying_pods().map(|pod| (pod, self.reading(pod))).collect::<Vec<_>>();
        let rollout = applied.deployment.as_deref().map(|deployment| {
            Rollout { agent, deployment, claim_is_pending, pods, bundle_fingerprint }.health()
        });
        let health = applied.obstacle.or(trouble).or(storage_trouble).or(rollout);
        let mut running = self.pods.iter().filter(|pod| pod.is_running);
        Findings {
            health: health
                .unwrap_or_else(|| Health::reconciling("Progressing", "waiting for the Deployment")),
            model,
            is_in_force: running
                .all(|pod| self.report(pod).is_some_and(|report| report.bundle == *bundle_fingerprint)),
            has_its_names: !applied.has_conflict,
        }
    }

    async fn apply(&mut self, bundle: &mut Bundle, last: Option<Bundle>, lacks_class: bool) -> Outcome {
        let (context, agent) = (self.context, self.agent);
        let mut children = compile::children(agent, bundle, &context.installation);
        let mut applier = Applier { context, agent, applied: &mut self.notes.applied };
        let survey = applier.survey(&children).await;
        let Some(obstacle) = survey.obstacle else {
            // A claim's class cannot be changed, so a misspelt one must not get that far.
            let must_wait = lacks_class
                && children.iter().any(|child| child.object["spec"]["storageClassName"].is_string());
            if must_wait {
                children.truncate(1);
            }
            return applier.apply_all(&children, survey.found, !must_wait).await;
        };
        // A new pod could end up with a stranger's ServiceAccount or volume. The running one is still
        // kept current, so that `suspend` works, but under the names that it already has.
        if let Some(last) = last {
            (bundle.admin, bundle.cards) = (last.admin, last.cards);
            children = compile::children(agent, bundle, &context.installation);
            applier.update_bundle(&children[0]).await;
        }
        Outcome { obstacle: Some(obstacle), has_conflict: true, deployment: None }
    }

    /// The kubelet does not refresh a draining pod's mounts, so `suspend` is taken to it directly.
    async fn halt_draining_pods(&mut self) {
        let draining =
            self.pods.iter().filter(|pod| pod.is_leaving && pod.is_running).filter_map(|pod| pod.address);
        for address in draining.collect::<Vec<_>>() {
            if self.context.scraper.halt(self.key, address).await.is_err() {
                self.revisit_within(std::time::Duration::from_secs(2));
            }
        }
    }

    async fn refresh_pods(&mut self, bundle_fingerprint: &str) {
        let is_behind = |pod: &PodFacts| {
            self.report(pod).is_some_and(|it| it.bundle != bundle_fingerprint || it.lacks_a_file())
        };
        let behind: Vec<String> =
            self.staying_pods().filter(|pod| is_behind(pod)).map(|pod| pod.name.clone()).collect();
        let pods = Api::namespaced(self.context.client.clone(), &self.key.namespace);
        if let Some(wait) = self.notes.refresher.nudge(&pods, &behind, bundle_fingerprint).await {
            self.revisit_within(wait);
        }
    }
}
