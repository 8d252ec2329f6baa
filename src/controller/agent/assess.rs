//! Judges an Agent from what the earlier stages found. It does no I/O.

use jiff::Timestamp;
use kube::ResourceExt;

use super::{
    deploy::{Deployed, image_of},
    resolve::Resolved,
    volume::Room,
};
use crate::{
    api::{Agent, ReadyReason},
    controller::{
        conditions::{Health, Phase, Warning},
        key::Key,
        workload::{health::PodHealth, observation::Observation},
    },
};

/// Set to `disabled`, it leaves an Agent's objects to whoever is handling an incident.
const RECONCILE_ANNOTATION: &str = "cardinal.dev/reconcile";

pub(super) struct Findings {
    pub health: Health,
    pub model: Option<String>,
    /// The image that the pods last served with.
    pub image: Option<String>,
    /// Whether the pods fail in a way that their image may be the cause of.
    pub blames_image: bool,
    /// Whether every running pod serves the bundle that the spec compiles to.
    pub is_in_force: bool,
    /// False while the Service's name may be someone else's.
    pub has_service: bool,
    /// Set if pods may be spending what cannot be read.
    pub stale_since: Option<Timestamp>,
    pub room: Room,
    /// Which of its team's Budgets is spent, if one is.
    pub team_exhaustion: Option<String>,
    /// Set if its image can be reached around Cardinal.
    pub exposure: Option<Warning>,
}

impl Findings {
    /// What status says already, with this health.
    pub fn unchanged(agent: &Agent, health: Health) -> Self {
        let status = agent.status.as_ref();
        Self {
            health,
            model: status.and_then(|status| status.summary.as_ref()?.model.clone()),
            image: status.and_then(|status| status.image.clone()),
            blames_image: false,
            is_in_force: false,
            has_service: false,
            stale_since: status.and_then(|status| status.stale_since),
            room: Room::Unknown,
            team_exhaustion: None,
            exposure: None,
        }
    }
}

pub(super) fn is_paused(agent: &Agent) -> bool {
    agent
        .annotations()
        .get(RECONCILE_ANNOTATION)
        .is_some_and(|value| value == "disabled")
}

/// `deployed` is `None` if the Agent is paused, or has no bundle.
pub(super) fn assess(
    agent: &Agent,
    observed: &Observation,
    resolved: &Resolved,
    deployed: Option<&Deployed>,
    now: Timestamp,
) -> Findings {
    let waiting = Health::reconciling(ReadyReason::Progressing, "waiting for the Deployment");
    let mut findings = Findings::unchanged(agent, waiting);
    findings.model = resolved
        .bundle
        .as_ref()
        .map(|bundle| bundle.model.model.to_string());
    findings.stale_since = stale_since(agent, observed, now);
    let Some(deployed) = deployed else {
        findings.is_in_force = !observed.has_pods();
        findings.health = match &resolved.trouble {
            Some(trouble) if !is_paused(agent) => trouble.clone(),
            _ => Health::reconciling(
                ReadyReason::Paused,
                format!("remove the annotation {RECONCILE_ANNOTATION} to go on"),
            ),
        };
        return findings;
    };

    if let Some(deployment) = &deployed.deployment {
        let pods = PodHealth::new(
            agent,
            observed,
            deployment,
            deployed.claim_is_pending,
            &deployed.bundle_fingerprint,
        );
        findings.health = pods.health();
        let is_failing = !findings.health.is_routine();
        if pods.are_all_up() {
            findings.image = image_of(deployment).map(String::from);
        } else if is_failing && findings.image.as_deref() == image_of(deployment) {
            // It fails with the image that it has, so it can tell nothing of a new one.
            findings.image = None;
        }
        let has_started = observed
            .staying_pods()
            .any(|pod| pod.trouble.is_some() || pod.is_ready);
        // A team's own image must not halt the rollout of Cardinal's.
        let is_teams_fault = matches!(
            findings.health.reason,
            ReadyReason::ImageCrashing | ReadyReason::ImageNotListening | ReadyReason::ImageNotA2A
        ) || observed.staying_pods().any(|pod| pod.is_image_at_fault);
        findings.blames_image =
            !is_teams_fault && ((is_failing && has_started) || findings.health.phase == Phase::Stalled);
    }
    if let Some(trouble) = deployed
        .obstacle
        .as_ref()
        .or(resolved.trouble.as_ref())
        .or(deployed.storage_trouble.as_ref())
    {
        findings.health = trouble.clone();
    }
    if findings.health.phase == Phase::Ready
        && let Some(Key { namespace, name }) = &deployed.halted_by
    {
        findings.health.message +=
            &format!("; it keeps its image, as Agent {namespace}/{name} failed with the new one");
    }
    let mut running = observed.pods().filter(|pod| pod.is_running);
    findings.is_in_force = running.all(|pod| {
        observed
            .report(pod)
            .is_some_and(|report| report.bundle == deployed.bundle_fingerprint)
    });
    findings.has_service = deployed.has_service;
    findings
}

/// It lasts until the store is read again.
fn stale_since(agent: &Agent, observed: &Observation, now: Timestamp) -> Option<Timestamp> {
    if agent.stores().is_empty() || observed.reports().any(|report| report.statement.is_some()) {
        return None;
    }
    agent
        .status
        .as_ref()?
        .stale_since
        .or(observed.is_unreachable().then_some(now))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{
        api::ReadyReason::*,
        bundle::{ProblemKind, Report, Statement},
        controller::{
            scrape::{Reading, Scraped},
            watch::PodFacts,
        },
    };

    fn agent(status: Value) -> Agent {
        let spec = json!({"description": "D", "systemMessage": "S", "modelConfig": "m"});
        from_value(json!({"metadata": {"name": "a", "namespace": "n"}, "spec": spec, "status": status}))
            .unwrap()
    }

    fn deployed(status: Value) -> Deployed {
        let template = json!({"spec": {"containers": [{"name": "agent", "image": "new"}]}});
        let deployment =
            from_value(json!({"spec": {"selector": {}, "template": template}, "status": status})).unwrap();
        Deployed {
            deployment: Some(deployment),
            bundle_fingerprint: "current".into(),
            ..Deployed::default()
        }
    }

    fn rolled_out() -> Deployed {
        deployed(json!({"replicas": 1, "updatedReplicas": 1, "availableReplicas": 1}))
    }

    fn report(bundle: &str, problem: Option<ProblemKind>) -> Reading {
        Reading::Report(Arc::new(Report {
            bundle: bundle.into(),
            problem: problem.map(|kind| kind.because("so")),
            statement: Some(Statement::default()),
            ..Report::default()
        }))
    }

    fn observed(trouble: Option<ReadyReason>, reading: Reading) -> Observation {
        let trouble = trouble.map(|reason| Health::reconciling(reason, "so"));
        let pod = PodFacts {
            is_ready: trouble.is_none(),
            is_running: trouble.is_none(),
            trouble,
            ..PodFacts::default()
        };
        Observation::new(
            vec![pod.into()],
            Scraped {
                readings: [(String::new(), reading)].into(),
                ..Scraped::default()
            },
        )
    }

    fn judge(agent: &Agent, observed: &Observation, deployed: &Deployed) -> Findings {
        assess(
            agent,
            observed,
            &Resolved::default(),
            Some(deployed),
            Timestamp::UNIX_EPOCH,
        )
    }

    #[test]
    fn an_agent_is_ready_only_when_its_pod_reports_the_current_bundle_and_no_problem() {
        for (reading, reason, is_in_force) in [
            (report("current", None), Serving, true),
            (report("earlier", None), Reloading, false),
            (
                report("current", Some(ProblemKind::SecretNotFound)),
                SecretNotFound,
                true,
            ),
            (Reading::Connecting, Progressing, false),
            (Reading::Unreachable("so".into()), Unreachable, false),
            (Reading::Keyless("so".into()), ApiServerUnreachable, false),
        ] {
            let findings = judge(&agent(Value::Null), &observed(None, reading), &rolled_out());
            assert_eq!(
                (findings.health.reason, findings.is_in_force),
                (reason, is_in_force)
            );
            assert_eq!(findings.health.phase == Phase::Ready, reason == Serving);
        }
    }

    #[test]
    fn a_crashing_pod_blames_a_new_image_and_stalls_at_the_deadline() {
        let crashing = observed(Some(PodCrashing), Reading::Connecting);
        let findings = judge(
            &agent(json!({"image": "old"})),
            &crashing,
            &deployed(json!({"replicas": 1})),
        );
        assert_eq!(
            (findings.health.phase, findings.health.reason),
            (Phase::Reconciling, PodCrashing)
        );
        assert!(findings.blames_image && findings.image.as_deref() == Some("old"));

        let late = json!({"conditions": [{"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"}]});
        let findings = judge(&agent(json!({"image": "new"})), &crashing, &deployed(late));
        assert_eq!(
            (findings.health.phase, findings.health.reason, findings.image),
            (Phase::Stalled, PodCrashing, None)
        );
    }

    #[test]
    fn an_obstacle_comes_before_what_the_pods_say() {
        let deployed = Deployed {
            obstacle: Some(Health::stalled(NameConflict, "so")),
            ..rolled_out()
        };
        let findings = judge(
            &agent(Value::Null),
            &observed(None, report("current", None)),
            &deployed,
        );
        assert_eq!(
            (findings.health.reason, findings.image.as_deref()),
            (NameConflict, Some("new"))
        );
    }

    #[test]
    fn the_books_are_stale_from_when_the_pod_falls_silent_until_it_is_read() {
        let mut agent = agent(json!({}));
        agent.status.as_mut().unwrap().stores.push(Default::default());
        let silent = judge(
            &agent,
            &observed(None, Reading::Unreachable("so".into())),
            &rolled_out(),
        );
        assert_eq!(silent.stale_since, Some(Timestamp::UNIX_EPOCH));
        agent.status.as_mut().unwrap().stale_since = silent.stale_since;
        assert!(
            judge(&agent, &Observation::default(), &rolled_out())
                .stale_since
                .is_some()
        );
        assert!(
            judge(&agent, &observed(None, report("current", None)), &rolled_out())
                .stale_since
                .is_none()
        );
    }
}
