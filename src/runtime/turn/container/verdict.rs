//! Decides how a container's turn ends. What its model calls show comes before what the image says.

use super::exchange::Breakdown;
use crate::{
    a2a::{TaskState, TaskStatus, extensions::Reason, words_of},
    accounting::{Outcome, Shortfall},
    metering::Meter,
    runtime::{
        container::{Flaw, Record},
        turn::{budget, outcome::TurnOutcome},
    },
};

const WORDS_CHARS_MAX: usize = 4000;

/// `status` is the last that the image gave.
pub(super) fn judge(
    ended: Result<(), Breakdown>,
    status: &TaskStatus,
    record: &Record,
    meter: &Meter,
) -> TurnOutcome {
    if let Some(flaw) = record.flaw.clone() {
        let mut outcome = of_flaw(flaw, meter);
        if let TurnOutcome::Over {
            outcome: state,
            why: Some((_, why)),
        } = &mut outcome
        {
            if record.is_flaw_uncertain {
                *why += ". That call bore no running task's trace id, so it may have been another task's";
            }
            if !record.unattributed.is_empty() {
                *state = Outcome::Failed;
            }
        }
        return outcome;
    }
    let words = match ended {
        Ok(()) => status
            .message
            .as_ref()
            .map(|message| words_of(&message.parts))
            .unwrap_or_default(),
        Err(Breakdown::Refused(ref why)) => why.clone(),
        Err(Breakdown::Lost(why)) => return TurnOutcome::failed(Reason::Interrupted, why),
        Err(Breakdown::TooLarge(why)) => return TurnOutcome::failed(Reason::MemoryLimit, why),
    };
    let outcome = match status.state {
        _ if ended.is_err() => Outcome::Failed,
        TaskState::Completed => {
            return TurnOutcome::Over {
                outcome: Outcome::Completed,
                why: None,
            };
        }
        TaskState::InputRequired | TaskState::AuthRequired => return TurnOutcome::Asks,
        TaskState::Canceled => Outcome::Canceled,
        TaskState::Rejected if !meter.has_spent() && record.unattributed.is_empty() => Outcome::Rejected,
        _ => Outcome::Failed,
    };
    let (reason, lead) = match record.provider_failure {
        Some(Some(status)) => (
            Reason::ProviderError,
            format!("the provider answered HTTP {status}, and the image gave up"),
        ),
        Some(None) => (
            Reason::ProviderError,
            "the provider did not answer, and the image gave up".into(),
        ),
        None => (Reason::ImageError, "the image gave no answer".into()),
    };
    let detail = if words.is_empty() {
        "; its log may say why".into()
    } else {
        format!(": {words:.WORDS_CHARS_MAX$}")
    };
    TurnOutcome::new(outcome, reason, lead + &detail)
}

fn of_flaw(flaw: Flaw, meter: &Meter) -> TurnOutcome {
    match flaw {
        Flaw::Cut {
            stop,
            call,
            lowered_by,
        } => TurnOutcome::of(Ok(stop), &call, lowered_by.as_deref()),
        Flaw::BrokenOff => TurnOutcome::failed(
            Reason::ProviderError,
            "the provider's stream broke off: the answer is incomplete",
        ),
        Flaw::OverBudget(why) => budget::exceeded(meter, Shortfall::new(why)),
    }
}
