//! Builds an Agent's status, and decides when it is worth a write.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::core::Selector;

use super::{assess::Findings, volume::Room};
use crate::{
    accounting::{Amount, Charge, Totals},
    api::{Agent, AgentContainer, AgentStatus, BudgetLeft, StoreTotals, Summary},
    compile,
    controller::{
        USAGE_WRITE_INTERVAL,
        conditions::{ConditionType, Conditions, Warning},
        usage::{Repriced, caps, failures, totals},
        workload::observation::Observation,
    },
};

pub(super) fn build(
    agent: &Agent,
    old: &AgentStatus,
    observed: &Observation,
    findings: &Findings,
    repriced: &[Repriced],
    now: Timestamp,
) -> AgentStatus {
    let scraped = observed.scraped();
    let (mut stores, mut usage) = totals::project(
        &old.stores,
        old.usage.as_ref(),
        &scraped.totals,
        scraped.open_stores.as_deref(),
        now,
    );
    let mut incomplete_since = old.incomplete_since;
    if let Some(living) = &scraped.living_stores
        && totals::close_lost(&mut stores, living)
    {
        incomplete_since = Some(
            usage
                .recent_tasks
                .first()
                .map_or(now, |task| task.ended_at.min(now)),
        );
    }
    usage.running = observed.running();
    if !repriced.is_empty() {
        usage.correct(&Vec::from_iter(
            repriced.iter().filter_map(|row| row.in_totals_of(agent, &stores)),
        ));
    }
    // Until a store has been read, the usage is unknown, which is not zero.
    let usage = (!stores.is_empty()).then_some(usage);
    let (budget, exhausted) = remainder(agent, old, observed, &stores, now);

    let generation = agent.metadata.generation;
    let container = agent
        .spec
        .container
        .as_ref()
        .filter(|_| observed.reports().any(|report| report.has_unattributed_calls));
    let warnings = [
        (ConditionType::ImageExposed, findings.exposure.clone()),
        (
            ConditionType::CallsUnattributed,
            container.map(|it| unattributed(it)),
        ),
    ];
    let warnings: Vec<_> = warnings
        .into_iter()
        .filter_map(|(type_, warning)| Some((type_, warning?)))
        .collect();
    let mut health = findings.health.clone();
    // `kubectl get -o wide` shows this message alone.
    health.message.extend(
        warnings
            .iter()
            .map(|(type_, _)| format!("; see the condition {type_:?}")),
    );
    let mut conditions = Conditions::new(&health, &old.conditions, generation, now);
    if agent.spec.suspend && findings.is_in_force {
        conditions.raise(ConditionType::Suspended, "no task can run");
    } else if agent.spec.suspend {
        conditions.expect(
            ConditionType::Suspended,
            "a pod has not confirmed the suspension yet",
        );
    }
    if let Some(message) = exhausted.as_ref().or(findings.team_exhaustion.as_ref()) {
        conditions.raise(ConditionType::BudgetExhausted, message);
    }
    if let Some((mut warning, _)) = degradation(old, usage.as_ref(), now) {
        warning.message = match agent.stands_in_for() {
            Some(_) => format!("recent calls mostly fail: {}", warning.message),
            None => format!(
                "recent tasks mostly fail: {}. `cardinal tasks --state failed` lists them",
                warning.message
            ),
        };
        conditions.warn(ConditionType::Degraded, &warning);
    }
    warnings
        .iter()
        .for_each(|(type_, warning)| conditions.warn(*type_, warning));
    match &findings.room {
        Room::Unknown => conditions.keep(ConditionType::StorageLow),
        Room::Enough => {}
        Room::Low(warning) => conditions.warn(ConditionType::StorageLow, warning),
    }
    AgentStatus {
        budget,
        replicas: Some(observed.staying_pods().count() as u64),
        ready_replicas: Some(observed.staying_pods().filter(|pod| pod.is_ready).count() as u64),
        selector: Some(
            compile::selector(agent)
                .into_iter()
                .collect::<Selector>()
                .to_string(),
        ),
        image: findings.image.clone(),
        shared_models_only: agent.has_shared_models_only(),
        stale_since: findings.stale_since,
        incomplete_since,
        observed_generation: generation,
        conditions: conditions.into_list(),
        url: if findings.has_service {
            Some(compile::service_url(agent))
        } else {
            old.url.clone()
        },
        summary: Some(Summary {
            model: findings.model.clone(),
            tasks: usage.as_ref().map(|usage| usage.tasks.total()),
            running: usage
                .as_ref()
                .and_then(|usage| usage.running.as_ref())
                .map(|running| format!("{} ({} tokens)", running.tasks, running.spend.tokens.total_tokens)),
            cost: usage.as_ref().and_then(|usage| usage.usage.spend.cost_text()),
        }),
        usage,
        stores,
    }
}

fn unattributed(container: &AgentContainer) -> Warning {
    let remedy = match (
        container.concurrent_tasks.is_some_and(|tasks| tasks.0 == 1),
        container.instrument,
    ) {
        (true, _) => "they were made while no task ran, so look for work that it does in the background",
        (_, None) => {
            "set spec.container.instrument to Python, pass each request's traceparent header on to the model, or set spec.container.concurrentTasks to 1"
        }
        (_, Some(_)) => "unless they are work in the background, set spec.container.concurrentTasks to 1",
    };
    Warning {
        reason: "NoTraceId".into(),
        message: format!(
            "in the last hour the image made model calls that bear no running task's trace id, and they are booked as unattributed; {remedy}"
        ),
    }
}

/// With when it lapses.
pub(super) fn degradation(
    old: &AgentStatus,
    usage: Option<&Totals>,
    now: Timestamp,
) -> Option<(Warning, Timestamp)> {
    failures::degraded(
        &usage?.recent_tasks,
        ConditionType::Degraded.find_true(&old.conditions).is_some(),
        now,
    )
}

/// What is left of the Agent's own caps, and which is spent, if one is.
fn remainder(
    agent: &Agent,
    old: &AgentStatus,
    observed: &Observation,
    stores: &[StoreTotals],
    now: Timestamp,
) -> (Option<BudgetLeft>, Option<String>) {
    let Some(budget) = agent
        .spec
        .budget
        .as_ref()
        .filter(|budget| budget.has_period_cap() && !stores.is_empty())
    else {
        return (None, None);
    };
    let smallest_call = observed
        .pods()
        .find_map(|pod| observed.report(pod))
        .map(|report| report.smallest_call);
    let anything = Charge {
        tokens: 1,
        cost: Amount::scaled(1, 9),
    };
    let (left, mut exhausted) = caps::remainder(budget, stores, smallest_call.unwrap_or(anything), now);
    // With no pod to say what a call needs, the last judgment stands.
    if smallest_call.is_none() && old.budget.as_ref() == Some(&left) {
        exhausted = exhaustion(old)
            .filter(|message| message.starts_with("budget."))
            .map(String::from);
    }
    (Some(left), exhausted)
}

pub(super) fn exhaustion(status: &AgentStatus) -> Option<&str> {
    ConditionType::BudgetExhausted
        .find(&status.conditions)
        .map(|condition| condition.message.as_str())
}

#[derive(Debug, PartialEq)]
pub(super) enum Write {
    Needless,
    Now,
    After(Duration),
}

/// Changes of usage alone are spaced out; any other change is written at once.
pub(super) fn when_to_write(
    old: &AgentStatus,
    new: &AgentStatus,
    since_usage_write: Option<Duration>,
) -> Write {
    if old == new {
        return Write::Needless;
    }
    let model = |status: &AgentStatus| status.summary.as_ref().and_then(|summary| summary.model.clone());
    // It follows the tasks, and so may change as often.
    let is_steady = |condition: &&Condition| condition.type_ != format!("{:?}", ConditionType::Degraded);
    let only_usage = old
        .conditions
        .iter()
        .filter(is_steady)
        .eq(new.conditions.iter().filter(is_steady))
        && old.shared_models_only == new.shared_models_only
        && old.url == new.url
        && old.image == new.image
        && old.replicas == new.replicas
        && old.ready_replicas == new.ready_replicas
        && old.stale_since == new.stale_since
        && old.incomplete_since == new.incomplete_since
        && model(old) == model(new);
    match since_usage_write.and_then(|since| USAGE_WRITE_INTERVAL.checked_sub(since)) {
        Some(wait) if only_usage => Write::After(wait),
        _ => Write::Now,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::ReadyReason, controller::conditions::Health};

    #[test]
    fn usage_waits_its_turn_but_conditions_do_not() {
        let old = AgentStatus::default();
        let busier = AgentStatus {
            usage: Some(Totals::default()),
            ..old.clone()
        };
        let health = Health::stalled(ReadyReason::InvalidSpec, "because");
        let broken = AgentStatus {
            conditions: Conditions::new(&health, &[], None, Timestamp::UNIX_EPOCH).into_list(),
            ..busier.clone()
        };
        let seconds = |seconds| Some(Duration::from_secs(seconds));
        assert_eq!(when_to_write(&old, &old, None), Write::Needless);
        assert_eq!(when_to_write(&old, &busier, None), Write::Now);
        assert_eq!(when_to_write(&old, &busier, seconds(6)), Write::Now);
        assert_eq!(
            when_to_write(&old, &busier, seconds(2)),
            Write::After(Duration::from_secs(2))
        );
        assert_eq!(when_to_write(&old, &broken, seconds(2)), Write::Now);
    }
}
