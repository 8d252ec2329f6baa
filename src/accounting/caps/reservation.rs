//! Deciding what a call may spend.

use std::{fmt, sync::Arc};

use jiff::Timestamp;

use crate::accounting::{
    Attribution, Call, Cap, CapSource, Charge, Charges, Currency, Headroom, PeriodCaps, Pricing, TeamBudget,
    Unit, utc_day,
};

/// A call with less room for output than this is not worth its input.
pub const OUTPUT_TOKENS_MIN: u64 = 16;

/// Why a call cannot be made yet, naming the budget.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{why}")]
pub struct Shortfall {
    pub why: String,
    pub remedy: Option<Remedy>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remedy {
    /// For running calls to settle, or for a Budget to grant this much more.
    Wait(Charge),
    /// The task's own running calls hold what it needs, which concerns no other task.
    WaitForTask,
    /// Ask the provider how large the input is.
    Count,
}

impl Shortfall {
    pub fn new(why: String) -> Self {
        Self { why, remedy: None }
    }

    fn until(remedy: Remedy) -> Self {
        Self {
            why: "the call is not reserved yet".into(),
            remedy: Some(remedy),
        }
    }
}

/// When to have the provider count a call's input, in place of reserving its upper bound.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Counting {
    #[default]
    Never,
    /// When the bound would refuse the call, or lower its output limit.
    IfItDecides,
    /// For files, whose bound may be a hundred times their size.
    IfCapped,
}

/// A call that a task wants to make.
#[derive(Clone, Debug, Default)]
pub struct ReservationRequest {
    pub number: u32,
    pub model: String,
    /// The most that the input can be.
    pub input_tokens: u64,
    pub counting: Counting,
    pub max_tokens: u64,
    pub pricing: Option<Pricing>,
    /// What the task's and the agent's own limits on cost are in.
    pub currency: Option<Currency>,
    pub task_headrooms: Vec<Headroom<'static>>,
    /// What to leave of those for a fallback, should this call fail. It never costs half of the output.
    pub spare: Charge,
    /// Whether a call that has waited long goes first.
    pub must_yield: bool,
    pub periods: PeriodCaps,
    pub budgets: Arc<[TeamBudget]>,
    /// Whether to wait for a larger share of a Budget, rather than make do with the present one.
    pub is_patient: bool,
    pub attribution: Arc<Attribution>,
    pub now: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub call: Call,
    pub max_tokens: u64,
    /// The budget that made `max_tokens` lower than planned.
    pub lowered_by: Option<String>,
    /// The least that the day's and month's caps and the shares had left, before this call.
    pub period_room: Cap,
}

impl ReservationRequest {
    /// Whether the answer depends on what other tasks have been charged.
    pub fn has_period_caps(&self) -> bool {
        self.periods.has_any() || !self.budgets.is_empty()
    }

    /// Holds the call's input and output limit on `charges`. Only what is spent lowers the limit or refuses
    /// the call: most of what other calls hold comes back, so that is waited for.
    pub fn reserve(&self, charges: &mut Charges) -> Result<Reservation, Shortfall> {
        let today = utc_day(self.now);
        let currency = Some(Pricing::currency_of(self.pricing.as_ref()));
        charges.own.step_back_to(today, currency);
        let mut own_rooms = self.task_headrooms.clone();
        own_rooms.extend(
            self.periods
                .headrooms(&charges.own.as_of(today, currency), currency, self.now),
        );
        for headroom in own_rooms.iter().filter(|headroom| headroom.cap.cost.is_some()) {
            self.check_prices(headroom.source, self.currency)?;
        }
        let mut share_rooms = Vec::new();
        // A share that may yet be topped up neither refuses a call nor lowers its limit.
        let mut deciding = own_rooms.clone();
        for budget in &*self.budgets {
            if let Some(code) = &budget.currency {
                self.check_prices(budget, Currency::of(code))?;
            }
            let budget_account = charges.budget_accounts.entry(budget.id.clone()).or_default();
            budget_account.charges.step_back_to(today, currency);
            let period_charges = budget_account.charges.as_of(today, currency);
            for share in budget_account.shares_on(today) {
                let cap = share.cap_period.unit.cap(share.limit);
                let headroom = Headroom::of(
                    CapSource::Team(budget, share),
                    cap,
                    share.cap_period.period.period_charge(&period_charges),
                );
                share_rooms.push(headroom);
                if share.is_last || !self.is_patient {
                    deciding.push(headroom);
                }
            }
        }

        let fitted = self.output_limit(&deciding);
        let should_count = match self.counting {
            Counting::Never => false,
            Counting::IfItDecides => !matches!(fitted, Ok((_, None))),
            Counting::IfCapped => own_rooms
                .iter()
                .chain(&share_rooms)
                .any(|headroom| headroom.cap != Cap::default()),
        };
        if should_count {
            return Err(Shortfall::until(Remedy::Count));
        }
        let (max_tokens, lowered_by) = fitted?;
        let reserved = Charge::at_most(self.input_tokens, max_tokens, self.pricing.as_ref());
        let is_short =
            |headrooms: &[Headroom]| headrooms.iter().any(|headroom| !headroom.left().covers(reserved));
        if is_short(&self.task_headrooms) {
            return Err(Shortfall::until(Remedy::WaitForTask));
        }
        if is_short(&own_rooms) {
            return Err(Shortfall::until(Remedy::Wait(Charge::default())));
        }
        if is_short(&share_rooms) || self.must_yield {
            return Err(Shortfall::until(Remedy::Wait(reserved)));
        }
        let call = Call {
            currency,
            attribution: self.attribution.clone(),
            ..Call::open(self.number, &self.model, reserved, self.now)
        };
        charges.hold(&call);
        let period_rooms = own_rooms[self.task_headrooms.len()..].iter().chain(&share_rooms);
        let period_room = period_rooms
            .map(Headroom::left)
            .fold(Cap::default(), Cap::tighter);
        Ok(Reservation {
            call,
            max_tokens,
            lowered_by,
            period_room,
        })
    }

    fn check_prices(&self, budget: impl fmt::Display, currency: Option<Currency>) -> Result<(), Shortfall> {
        match &self.pricing {
            Some(pricing) if Currency::agree(currency, Currency::of(&pricing.currency)) => Ok(()),
            _ => {
                let of_currency = currency
                    .map(|code| format!(" in {}", code.as_str()))
                    .unwrap_or_default();
                Err(Shortfall::new(format!(
                    "{budget} limits cost, and the ModelConfig has no pricing{of_currency} to check it by"
                )))
            }
        }
    }

    /// The limit, and the budget that lowered it.
    fn output_limit(&self, headrooms: &[Headroom]) -> Result<(u64, Option<String>), Shortfall> {
        let mut max_tokens = self.max_tokens;
        let mut lowered_by = None;
        for (index, headroom) in headrooms.iter().enumerate() {
            let mut affordable = self.affordable_output(headroom.without_holds())?;
            if index < self.task_headrooms.len()
                && let Ok(sparing) = self.affordable_output(Headroom {
                    spent: headroom.spent.plus(self.spare),
                    ..headroom.without_holds()
                })
                && sparing >= affordable / 2
            {
                affordable = sparing;
            }
            if affordable < max_tokens {
                max_tokens = affordable;
                lowered_by = Some(headroom.source.to_string());
            }
        }
        Ok((max_tokens, lowered_by))
    }

    fn affordable_output(&self, headroom: Headroom) -> Result<u64, Shortfall> {
        let left = headroom.left();
        let pricing = self.pricing.as_ref();
        let least = Charge::at_most(self.input_tokens, OUTPUT_TOKENS_MIN.min(self.max_tokens), pricing);
        let mut affordable = u64::MAX;
        if let Some(left) = left.tokens {
            if left < least.tokens {
                return Err(Shortfall::new(headroom.refusal(least, Unit::Tokens, "tokens")));
            }
            affordable = left - self.input_tokens;
        }
        if let (Some(left), Some(pricing)) = (left.cost, pricing) {
            if left < least.cost {
                return Err(Shortfall::new(headroom.refusal(
                    least,
                    Unit::Cost,
                    &pricing.currency,
                )));
            }
            affordable = affordable.min(pricing.output_for(left, self.input_tokens));
        }
        Ok(affordable)
    }
}
