//! What the loop asks of its meter: whether it can go on, and what it can grant its children.

use std::time::Duration;

use jiff::Timestamp;

use super::{context::TurnContext, journal::Journal, outcome::TurnOutcome};
use crate::{
    a2a::{Error, ErrorKind, budget::Budget, extensions::Reason},
    accounting::{Charge, Outcome, Pricing, Shortfall},
    api::ModelConfigSpec,
    conversation::Message,
    metering::{CallRequest, Journal as _, Meter},
    model::Model,
    runtime::{config::Config, now},
};

/// A child's deadline is this much earlier at most, so that its parent can still use the answer.
const DEADLINE_MARGIN_MAX: Duration = Duration::from_secs(10);

/// Refuses a caller's budget that has expired, or that this agent could not be held to.
pub(super) fn check_callers(budget: &Budget, config: &Config) -> Result<(), Error> {
    let invalid =
        |problem: String| Err(ErrorKind::InvalidParams.because(format!("invalid budget: {problem}")));
    if let Some(deadline) = budget.deadline
        && deadline <= now()
    {
        return invalid(format!("its deadline, {deadline}, has passed"));
    }
    match (&budget.currency, currency(config)) {
        (Some(_), None) => invalid("it limits cost, and this agent has no prices to check that by".into()),
        (Some(theirs), Some(ours)) if theirs != ours => invalid(format!(
            "it is in {theirs:.16}, and this agent's prices are in {ours}"
        )),
        _ => Ok(()),
    }
}

/// Tools are not run for a model that could not be told their results.
pub(super) async fn check_next_call(
    journal: &Journal,
    meter: &Meter,
    model: &Model,
) -> Result<(), Shortfall> {
    let request = CallRequest::new(&model.spec, next_input_tokens(journal, model), u32::MAX.into());
    meter.check(&journal.limits()?, request).await
}

/// A task that cannot afford its first call is rejected; one that runs out later fails.
pub(super) fn exceeded(meter: &Meter, shortfall: Shortfall) -> TurnOutcome {
    let outcome = if meter.has_spent() {
        Outcome::Failed
    } else {
        Outcome::Rejected
    };
    TurnOutcome::new(outcome, Reason::BudgetExceeded, shortfall.why)
}

/// What each of some parallel children is given.
pub(super) fn grant(
    context: &TurnContext,
    journal: &Journal,
    meter: &Meter,
    model: &Model,
    children: u64,
) -> Budget {
    let pricing = comparable_pricing(context.config(), &model.spec);
    let next_input = Charge::at_most(next_input_tokens(journal, model), 0, pricing);
    let time_left = context.time_left();
    let time = time_left - (time_left / 10).min(DEADLINE_MARGIN_MAX);
    Budget {
        cap: meter.left(&journal.current_limits()).grant(next_input, children),
        currency: currency(context.config()).cloned(),
        deadline: Some(now().saturating_add(time).unwrap_or(Timestamp::MAX)),
    }
}

/// Whether a cost limit that applies could not be held with this model.
pub(super) fn escapes_cost_limit(context: &TurnContext, journal: &Journal, model: &ModelConfigSpec) -> bool {
    let is_limited = journal.state().allowance.cost.is_some() || context.latest_config().bundle.limits_cost();
    is_limited && comparable_pricing(context.config(), model).is_none()
}

/// The last call's size, with the results that the round has so far.
fn next_input_tokens(journal: &Journal, model: &Model) -> u64 {
    let state = journal.state();
    let results: u64 = state
        .round
        .results()
        .map(|result| Message::Tool(result).estimate())
        .sum();
    (state.next_input_tokens + results).min(model.input_tokens_max())
}

/// Budgets are in the first model's currency, whichever model answers.
fn currency(config: &Config) -> Option<&String> {
    config
        .first_model()
        .pricing
        .as_ref()
        .map(|pricing| &pricing.currency)
}

fn comparable_pricing<'a>(config: &Config, model: &'a ModelConfigSpec) -> Option<&'a Pricing> {
    model
        .cap_pricing()
        .filter(|pricing| Some(&pricing.currency) == currency(config))
}
