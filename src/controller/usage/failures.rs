//! Judges from an Agent's last tasks whether it is degraded.

use jiff::{SignedDuration, Timestamp};

use crate::{
    accounting::{Outcome, RecentTask},
    controller::conditions::Warning,
};

const FAILURES_MIN: usize = 3;

/// With no failure for this long, nothing says that the agent still fails.
const MEMORY: SignedDuration = SignedDuration::from_hours(1);

/// `recent` is newest first. Gives the usual cause, and when the judgment lapses. It ends with three answers in a row, so that an agent
/// which fails half of its tasks does not change with each.
pub fn degraded(recent: &[RecentTask], was_degraded: bool, now: Timestamp) -> Option<(Warning, Timestamp)> {
    // A task that was canceled or rejected was not tried.
    let tried: Vec<_> = recent
        .iter()
        .filter(|task| matches!(task.state, Outcome::Completed | Outcome::Failed))
        .collect();
    let failed: Vec<_> = tried
        .iter()
        .filter(|task| task.state == Outcome::Failed)
        .collect();
    let newest = tried
        .iter()
        .take(FAILURES_MIN)
        .find(|task| task.state == Outcome::Failed)?;
    let lapses_at = newest
        .ended_at
        .checked_add(MEMORY)
        .ok()
        .filter(|time| *time > now)?;
    if failed.len() < FAILURES_MIN || !(was_degraded || 2 * failed.len() > tried.len()) {
        return None;
    }
    let like = |task: &RecentTask| {
        failed
            .iter()
            .filter(|it| (&it.reason, it.provider_status) == (&task.reason, task.provider_status))
            .count()
    };
    let usual = failed.iter().rev().max_by_key(|task| like(task))?;
    let reason = usual
        .reason
        .as_deref()
        .filter(|reason| is_a_name(reason))
        .unwrap_or("TasksFailing");
    let message = cause(reason, usual.provider_status);
    Some((
        Warning {
            reason: reason.into(),
            message,
        },
        lapses_at,
    ))
}

/// A pod's word goes into a condition's reason.
fn is_a_name(reason: &str) -> bool {
    (1..=32).contains(&reason.len()) && reason.bytes().all(|byte| byte.is_ascii_alphabetic())
}

/// The provider's own words stay out, as they may quote a prompt, and more people can read status than tasks.
fn cause(reason: &str, provider_status: Option<u16>) -> String {
    if let Some(status) = provider_status {
        let remedy = match status {
            401 | 403 => "check that the ModelConfig's key is valid, and may use the model",
            402 | 429 => "check the account's balance and rate limits",
            404 => "check the ModelConfig's model and baseUrl",
            500.. => "it may be down, which spec.fallbackModelConfigs guards against",
            _ => "a failed task has its words",
        };
        return format!("the provider answers HTTP {status}; {remedy}");
    }
    match reason {
        "ProviderError" => "the provider cannot be reached, or its replies break off",
        "OutputLimit" => "answers are cut; raise the ModelConfig's maxTokens",
        "BudgetExceeded" => "they run out of budget or time",
        "ContextWindow" => "they do not fit the model's context window",
        "ModelRefused" => "the model or a content filter refuses them",
        "InvalidOutput" => "answers do not fit spec.outputSchema",
        "Interrupted" => "they are interrupted, as by crashes of the pod",
        "MemoryLimit" => "they need more than the pod's memory limit",
        _ => "each task says why",
    }
    .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Newest first: `+` is an answer, `k` a bad key, `c` a cut answer, and `-` a cancel.
    fn judge(endings: &str, was_degraded: bool, minutes_later: i64) -> Option<Warning> {
        let task = |ending| RecentTask {
            id: String::new(),
            state: match ending {
                '+' => Outcome::Completed,
                '-' => Outcome::Canceled,
                _ => Outcome::Failed,
            },
            total_tokens: 0,
            unreported_calls: None,
            reason: Some(
                if ending == 'k' {
                    "ProviderError"
                } else {
                    "OutputLimit"
                }
                .into(),
            ),
            provider_status: (ending == 'k').then_some(401),
            ended_at: Timestamp::UNIX_EPOCH,
        };
        let now = Timestamp::from_second(60 * minutes_later).unwrap();
        degraded(&endings.chars().map(task).collect::<Vec<_>>(), was_degraded, now)
            .map(|(warning, _)| warning)
    }

    #[test]
    fn most_tasks_must_fail_and_the_usual_cause_is_named() {
        assert!(
            judge("ckkk++", false, 0)
                .unwrap()
                .message
                .contains("HTTP 401; check that the ModelConfig's key")
        );
        assert_eq!(judge("-c-c-k", false, 59).unwrap().reason, "OutputLimit");
        for (endings, was_degraded, minutes_later, expected) in [
            ("kk", false, 0, false),
            ("k+k+k+", false, 0, false),
            ("k+k+k+", true, 0, true),
            ("++kkkkkk", true, 0, true),
            ("+++kkkkk", true, 0, false),
            ("kkk", true, 60, false),
        ] {
            assert_eq!(
                judge(endings, was_degraded, minutes_later).is_some(),
                expected,
                "{endings}"
            );
        }
    }
}
