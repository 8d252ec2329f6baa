//! What a meter's calls are held to, and what one of them asks for.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::calls::Calls;
use crate::{
    accounting::{
        Attribution, Call, Cap, CapSource, Charge, Counting, Currency, Headroom, Incurred, PeriodCaps,
        Pricing, ReservationRequest, Shortfall, TeamBudget,
    },
    api::ModelConfigSpec,
    bundle::Bundle,
};

/// The default is no limit at all.
#[derive(Clone, Default)]
pub struct Limits {
    /// On all of the meter's calls, with what was `delegated`.
    pub per_task: Cap,
    /// The same, as the caller set it.
    pub allowance: Cap,
    pub delegated: Incurred,
    pub model_calls: Option<u64>,
    pub unattributed: Unattributed,
    /// For a call that may be any of several tasks', what their limits leave.
    pub other_tasks: Vec<Headroom<'static>>,
    /// What limits on cost are in, apart from Budgets'.
    pub currency: Option<Currency>,
    pub periods: PeriodCaps,
    pub budgets: Arc<[TeamBudget]>,
    pub attribution: Arc<Attribution>,
}

/// The calls that may have been a task's, and so count against its limits. Their spend is on the books apart from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Unattributed {
    pub calls: u64,
    /// With what is held.
    pub charged: Charge,
    /// By those that are running.
    #[serde(skip)]
    pub held: Charge,
}

impl Unattributed {
    pub fn is_empty(&self) -> bool {
        self.calls == 0
    }

    pub fn hold(&mut self, call: &Call) {
        self.calls += 1;
        self.charged = self.charged.plus(call.reserved);
        self.held = self.held.plus(call.reserved);
    }

    pub fn settle(&mut self, call: &Call) {
        self.calls -= u64::from(call.is_free());
        self.charged = self.charged.minus(call.reserved).plus(call.charge());
        self.held = self.held.minus(call.reserved);
    }
}

/// A call that someone wants to make.
#[derive(Clone, Copy)]
pub struct CallRequest<'a> {
    pub model: &'a ModelConfigSpec,
    /// The most that the input can be.
    pub input_tokens: u64,
    pub max_tokens: u64,
    pub counting: Counting,
    /// What to leave of the task's limits for a fallback.
    pub spare: Charge,
}

impl<'a> CallRequest<'a> {
    pub fn new(model: &'a ModelConfigSpec, input_tokens: u64, max_tokens: u64) -> Self {
        Self {
            model,
            input_tokens,
            max_tokens,
            counting: Counting::Never,
            spare: Charge::default(),
        }
    }
}

impl Limits {
    /// An Agent's own. They are in the currency of `pricing`, whichever model answers.
    pub fn of(bundle: &Bundle, pricing: Option<&Pricing>) -> Self {
        let elsewhere = bundle
            .carryover
            .as_ref()
            .map(|it| it.elsewhere)
            .unwrap_or_default();
        Self {
            per_task: bundle.budget.task_cap(),
            model_calls: Some(bundle.budget.model_calls()),
            currency: pricing.and_then(|pricing| Currency::of(&pricing.currency)),
            periods: bundle.budget.period_caps(elsewhere),
            budgets: bundle.team_budgets.clone(),
            attribution: bundle.attribution.clone(),
            ..Self::default()
        }
    }

    /// Whether any of them is kept in the store.
    pub(super) fn has_periods(&self) -> bool {
        self.periods.has_any() || !self.budgets.is_empty()
    }

    pub(super) fn incurred(&self, calls: &Calls) -> Incurred {
        let mut incurred = Incurred::of(calls.all(), self.currency.unwrap_or(Currency::USD));
        incurred.add(&self.delegated);
        incurred.charged = incurred.charged.plus(self.unattributed.charged);
        incurred.spend.unreported_calls += self.unattributed.calls;
        incurred
    }

    pub(super) fn task_headrooms(&self, calls: &Calls) -> [Headroom<'static>; 2] {
        let incurred = self.incurred(calls);
        let held = calls.held().plus(self.unattributed.held);
        let headroom = |source, cap| Headroom {
            source,
            cap,
            spent: incurred.charged.minus(held),
            held,
            has_estimates: incurred.is_estimate(),
        };
        [
            headroom(CapSource::Task, self.per_task),
            headroom(CapSource::Caller, self.allowance),
        ]
    }

    pub(super) fn check_call_count(&self, calls: &Calls) -> Result<(), Shortfall> {
        match self.model_calls {
            Some(allowed) if calls.billable().count() as u64 + self.unattributed.calls >= allowed => {
                Err(Shortfall::new(format!(
                    "budget.perTask.modelCalls allows {allowed} model calls, and the task needs more"
                )))
            }
            _ => Ok(()),
        }
    }

    /// What to ask of the store for the next of `calls`.
    pub(super) fn reservation_request(
        &self,
        calls: &Calls,
        request: &CallRequest,
    ) -> Result<ReservationRequest, Shortfall> {
        self.check_call_count(calls)?;
        let mut attribution = request.model.sku().added_to(&self.attribution);
        let mut budgets = self.budgets.clone();
        // Whoever holds the key holds the call to its Budgets.
        if request.model.shared_model().is_some() {
            attribution.budgets.clear();
            budgets = Arc::default();
        }
        Ok(ReservationRequest {
            number: calls.all().len() as u32,
            model: request.model.model.to_string(),
            input_tokens: request.input_tokens,
            max_tokens: request.max_tokens,
            counting: request.counting,
            pricing: request.model.cap_pricing().cloned(),
            currency: self.currency,
            task_headrooms: [&self.task_headrooms(calls), &self.other_tasks[..]].concat(),
            spare: request.spare,
            must_yield: false,
            periods: self.periods,
            budgets,
            is_patient: true,
            attribution: Arc::new(attribution),
            now: Timestamp::now(),
        })
    }
}
