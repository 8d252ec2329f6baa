//! A Budget's conditions, summary and events.

use jiff::Timestamp;

use super::accounts::{ACCOUNTS_MAX, NAMESPACE_ACCOUNTS_MAX};
use crate::{
    accounting::{Amount, BudgetKind, Period, Unit},
    api::{AnyBudget, BudgetStatus, BudgetSummary, CapStatus, ReadyReason},
    controller::{
        conditions::{ConditionType, Conditions, Health},
        events::EventReason,
    },
};

const NAMES_SHOWN_MAX: usize = 5;
const WARNING_PERCENT: u64 = 80;

/// The Agents that a Budget selects.
#[derive(Default)]
pub(super) struct Members {
    pub count: usize,
    /// Whether a shared model holds any caller to it.
    pub has_shared_model: bool,
    pub unpriced: Vec<String>,
    /// Those with a running pod that does not know of the Budget.
    pub unchecked: Vec<String>,
    /// Those whose prices undercut the chart's.
    pub undercutting: Vec<String>,
    /// Those with a store for which there is no room in the accounts.
    pub left_out: Vec<String>,
}

impl Members {
    fn is_empty(&self) -> bool {
        self.count == 0 && !self.has_shared_model
    }
}

pub(super) fn describe(status: &mut BudgetStatus, budget: &dyn AnyBudget, members: &Members, now: Timestamp) {
    let health = health(budget, members);
    status.observed_generation = budget.metadata().generation;
    let mut conditions = Conditions::new(&health, &status.conditions, budget.metadata().generation, now);
    if let Some(cap) = status.caps.iter().find(|cap| cap.exhausted) {
        conditions.raise(ConditionType::BudgetExhausted, &exhaustion(budget, cap));
    }
    if members.is_empty() {
        conditions.raise(ConditionType::SelectsNothing, &health.message);
    }
    if !members.undercutting.is_empty() {
        let names = names(&members.undercutting);
        conditions.raise(ConditionType::PricesRaised, &format!("these Agents' ModelConfigs have prices below the chart's, and are charged the higher: {names}"));
    }
    status.conditions = conditions.into_list();
    status.summary = status
        .caps
        .iter()
        .max_by_key(|cap| (cap.exhausted, percent(cap)))
        .map(|cap| BudgetSummary {
            state: if cap.exhausted {
                "Exhausted".into()
            } else {
                health.reason.to_string()
            },
            agents: members.count as u64,
            cap: format!("{}/{}", quantity(budget, cap, cap.cap), period(cap)),
            used: format!(
                "{} ({}%){}",
                quantity(budget, cap, cap.used),
                percent(cap),
                unconfirmed(budget, cap)
            ),
            resets: resets(cap),
        });
}

fn names(names: &[String]) -> String {
    let more = if names.len() > NAMES_SHOWN_MAX {
        ", …"
    } else {
        ""
    };
    names[..names.len().min(NAMES_SHOWN_MAX)].join(", ") + more
}

fn health(budget: &dyn AnyBudget, members: &Members) -> Health {
    if members.is_empty() {
        let message = match budget.budget_kind() {
            BudgetKind::Budget => "no Agent of this namespace has the labels that spec.selector asks for",
            BudgetKind::ClusterBudget => {
                "no Agent is in a namespace with the labels that spec.namespaceSelector asks for"
            }
        };
        Health::ready(ReadyReason::SelectsNothing, message)
    } else if !members.unpriced.is_empty() {
        let currency = &budget.limits().currency;
        let names = names(&members.unpriced);
        Health::reconciling(
            ReadyReason::PricingMissing,
            format!("these Agents cannot spend until their ModelConfig has pricing in {currency}: {names}"),
        )
    } else if !members.unchecked.is_empty() {
        let names = names(&members.unchecked);
        Health::reconciling(
            ReadyReason::NotYetEnforced,
            format!("these Agents' pods have not confirmed the Budget yet: {names}"),
        )
    } else if !members.left_out.is_empty() {
        let names = names(&members.left_out);
        let of_namespace = match budget.budget_kind() {
            BudgetKind::Budget => String::new(),
            BudgetKind::ClusterBudget => format!(", {NAMESPACE_ACCOUNTS_MAX} of them in one namespace"),
        };
        Health::stalled(
            ReadyReason::TooManyAgents,
            format!(
                "{ACCOUNTS_MAX} stores can share it in a month{of_namespace}, so these Agents cannot spend: {names}"
            ),
        )
    } else {
        Health::ready(ReadyReason::Enforced, "every selected Agent is held to the cap")
    }
}

/// The reason and message of each event that the change from `old` calls for.
pub(super) fn events(
    budget: &dyn AnyBudget,
    old: &BudgetStatus,
    new: &BudgetStatus,
) -> Vec<(EventReason, String)> {
    let mut events = Vec::new();
    for cap in &new.caps {
        let before = old.caps.iter().find(|before| before.cap_period == cap.cap_period);
        if percent(cap) >= WARNING_PERCENT && before.is_none_or(|before| percent(before) < WARNING_PERCENT) {
            let used = quantity(budget, cap, cap.used);
            let all = quantity(budget, cap, cap.cap);
            let period = period(cap);
            events.push((
                EventReason::BudgetNearlySpent,
                format!("{WARNING_PERCENT}% of the {period}'s cap is used: {used} of {all}"),
            ));
        }
        if cap.exhausted && before.is_none_or(|before| !before.exhausted) {
            events.push((EventReason::BudgetExhausted, exhaustion(budget, cap)));
        }
    }
    events
}

fn exhaustion(budget: &dyn AnyBudget, cap: &CapStatus) -> String {
    let all = quantity(budget, cap, cap.cap);
    let period = period(cap);
    let resets = resets(cap);
    let unconfirmed = if cap.unconfirmed > Amount::default() {
        ", or granted to agents that cannot be reached"
    } else {
        ""
    };
    format!(
        "the {period}'s cap of {all} is spent{unconfirmed}; tasks are rejected until it is raised, or until {resets}"
    )
}

fn percent(cap: &CapStatus) -> u64 {
    if cap.cap == Amount::default() {
        100
    } else {
        cap.used.percent_of(cap.cap)
    }
}

fn quantity(budget: &dyn AnyBudget, cap: &CapStatus, amount: Amount) -> String {
    format!(
        "{amount} {}",
        if cap.cap_period.unit == Unit::Cost {
            &budget.limits().currency
        } else {
            "tokens"
        }
    )
}

fn period(cap: &CapStatus) -> &'static str {
    if cap.cap_period.period == Period::PerDay {
        "day"
    } else {
        "month"
    }
}

fn resets(cap: &CapStatus) -> String {
    format!("{}T00:00:00Z", cap.cap_period.period.next(cap.cap_period.date))
}

fn unconfirmed(budget: &dyn AnyBudget, cap: &CapStatus) -> String {
    let is_any = cap.unconfirmed > Amount::default();
    if is_any {
        format!(", {} unconfirmed", quantity(budget, cap, cap.unconfirmed))
    } else {
        String::new()
    }
}
