//! Deciding what a call or a delegation may spend.

use std::{fmt, sync::Arc};

use jiff::{Timestamp, civil::Date};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Amount, Attribution, Call, Charges, Meter, PeriodCaps, Pricing, Share, TeamBudget, tokens::add_count,
    utc_day,
};

/// A call with less room for output than this is not worth its input.
pub const OUTPUT_TOKENS_MIN: u64 = 16;

/// What counts against a budget. Unlike reported usage, it includes estimates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Charge {
    /// The tokens charged.
    pub tokens: u64,
    /// The cost charged, in the currency of the ModelConfig's prices.
    #[schemars(with = "String")]
    pub cost: Amount,
}

impl Charge {
    /// The most that a call of this size can be charged.
    pub fn at_most(input_tokens: u64, output_tokens: u64, pricing: Option<&Pricing>) -> Self {
        let cost = pricing.map(|pricing| pricing.ceiling(input_tokens, output_tokens));
        Self { tokens: input_tokens.saturating_add(output_tokens), cost: cost.unwrap_or_default() }
    }

    pub fn plus(mut self, other: Self) -> Self {
        add_count(&mut self.tokens, other.tokens);
        Self { cost: self.cost.plus(other.cost), ..self }
    }

    /// Stops at zero.
    pub fn minus(self, other: Self) -> Self {
        Self { tokens: self.tokens.saturating_sub(other.tokens), cost: self.cost.minus(other.cost) }
    }
}

/// A limit on tokens, cost, both or neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cap {
    pub tokens: Option<u64>,
    pub cost: Option<Amount>,
}

impl Cap {
    pub fn less(self, used: Charge) -> Self {
        Self {
            tokens: self.tokens.map(|cap| cap.saturating_sub(used.tokens)),
            cost: self.cost.map(|cap| cap.minus(used.cost)),
        }
    }

    /// The cap on a whole task, of which `used` is gone and this much remains.
    pub fn after(self, used: Charge) -> Self {
        Self {
            tokens: self.tokens.map(|left| left.saturating_add(used.tokens)),
            cost: self.cost.map(|left| left.plus(used.cost)),
        }
    }

    pub fn tighter(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.into_iter().chain(other.tokens).min(),
            cost: self.cost.into_iter().chain(other.cost).min(),
        }
    }

    pub fn covers(self, charge: Charge) -> bool {
        self.tokens.is_none_or(|cap| charge.tokens <= cap) && self.cost.is_none_or(|cap| charge.cost <= cap)
    }

    /// What using all of it would be charged.
    pub fn whole(self) -> Charge {
        Charge { tokens: self.tokens.unwrap_or_default(), cost: self.cost.unwrap_or_default() }
    }

    /// What each of some parallel children is granted out of this remainder. The parent keeps its
    /// next input, and a quarter of the rest for their results and its own answer.
    pub fn grant(self, next_input: Charge, children: u64) -> Self {
        let (spare, parts) = (self.less(next_input), 4 * children.max(1));
        let tokens = spare.tokens.map(|tokens| (u128::from(tokens) * 3 / u128::from(parts)) as u64);
        Self { tokens, cost: spare.cost.map(|cost| cost.fraction(3, parts)) }
    }
}

/// One budget, and how much of it is taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Room<'a> {
    pub name: &'a str,
    pub cap: Cap,
    pub spent: Charge,
    /// Reserved by calls that are still running.
    pub held: Charge,
    /// Whether `spent` includes calls or children that never reported.
    pub has_estimates: bool,
}

impl<'a> Room<'a> {
    /// The room in the period that begins on `date`. A clock that has stepped back does not refill it.
    pub(super) fn of(name: &'a str, cap: Cap, meter: Option<Meter>, date: Date) -> Self {
        let current = meter.filter(|meter| meter.date >= date);
        let (spent, held) = current.map(|meter| (meter.spent, meter.held)).unwrap_or_default();
        Self { name, cap, spent, held, has_estimates: current.is_some_and(|meter| meter.has_estimates) }
    }

    pub fn left(&self) -> Cap {
        self.cap.less(self.spent.plus(self.held))
    }
}

/// Why a call cannot be made, naming the budget.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{why}")]
pub struct Shortfall {
    pub why: String,
    /// What the call would reserve, if a Budget may yet grant that.
    pub awaited: Option<Charge>,
}

impl Shortfall {
    pub fn new(why: String) -> Self {
        Self { why, awaited: None }
    }
}

/// A call that a task wants to make.
#[derive(Clone, Debug)]
pub struct Plan {
    pub number: u32,
    pub model: String,
    pub input_tokens: u64,
    pub max_tokens: u64,
    pub pricing: Option<Pricing>,
    pub task_rooms: Vec<Room<'static>>,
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
}

impl Plan {
    /// Holds the call's input and output limit on `charges`, lowering the limit to what is left.
    pub fn reserve(&self, charges: &mut Charges) -> Result<Reservation, Shortfall> {
        let (mut max_tokens, mut lowered_by) = (self.max_tokens, None);
        let mut fit = |room: &Room| {
            let affordable = self.affordable_output(room)?;
            if affordable < max_tokens {
                (max_tokens, lowered_by) = (affordable, Some(room.name.to_owned()));
            }
            Ok(())
        };
        self.task_rooms.iter().chain(&self.periods.rooms(&charges.own, self.now)).try_for_each(&mut fit)?;
        let mut growing = Vec::new();
        for budget in &*self.budgets {
            self.check_currency(budget)?;
            let tab = charges.tabs.entry(budget.id.clone()).or_default();
            for Share { pot, limit, is_last } in tab.shares_on(utc_day(self.now)) {
                let name = match is_last {
                    true => format!("Budget \"{}\", of which this agent has the rest,", budget.name),
                    false => format!(
                        "this agent's share of Budget \"{}\", which the controller has not topped up,",
                        budget.name
                    ),
                };
                let room = Room::of(&name, pot.unit.cap(limit), pot.span.meter(&tab.meters), pot.date);
                if self.is_patient && !is_last { growing.push(room.left()) } else { fit(&room)? }
            }
        }
        let reserved = Charge::at_most(self.input_tokens, max_tokens, self.pricing.as_ref());
        if !growing.iter().all(|left| left.covers(reserved)) {
            let why = "the agent's share of a Budget is spent, and has not been topped up".into();
            return Err(Shortfall { why, awaited: Some(reserved) });
        }
        let mut call = Call::open(self.number, &self.model, reserved, self.now);
        call.attribution = self.attribution.clone();
        charges.hold(&call);
        Ok(Reservation { call, max_tokens, lowered_by })
    }

    fn check_currency(&self, TeamBudget { name, currency, .. }: &TeamBudget) -> Result<(), Shortfall> {
        match currency {
            Some(currency) if self.pricing.as_ref().is_none_or(|prices| prices.currency != *currency) => {
                Err(Shortfall::new(format!(
                    "Budget \"{name}\" limits cost, and the ModelConfig has no pricing in {currency} to check it by"
                )))
            }
            _ => Ok(()),
        }
    }

    fn affordable_output(&self, room: &Room) -> Result<u64, Shortfall> {
        let (left, pricing) = (room.left(), self.pricing.as_ref());
        let least = Charge::at_most(self.input_tokens, OUTPUT_TOKENS_MIN.min(self.max_tokens), pricing);
        let short = |unit: &str, [need, cap, spent, held]: [&dyn fmt::Display; 4]| {
            let (name, note) = (
                room.name,
                if room.has_estimates { "; what never reported its usage is charged in full" } else { "" },
            );
            Shortfall::new(format!(
                "{name} cannot cover the next model call: it needs {need} {unit}, and of {cap}, {spent} are spent and {held} held{note}"
            ))
        };
        let mut affordable = u64::MAX;
        if let (Some(left), Some(cap)) = (left.tokens, room.cap.tokens) {
            if left < least.tokens {
                return Err(short("tokens", [&least.tokens, &cap, &room.spent.tokens, &room.held.tokens]));
            }
            affordable = left - self.input_tokens;
        }
        if let (Some(left), Some(cap)) = (left.cost, room.cap.cost) {
            let pricing = pricing.ok_or_else(|| {
                Shortfall::new(format!(
                    "{} limits cost, and the ModelConfig has no pricing to check it by",
                    room.name
                ))
            })?;
            if left < least.cost {
                return Err(short(&pricing.currency, [&least.cost, &cap, &room.spent.cost, &room.held.cost]));
            }
            affordable = affordable.min(pricing.output_for(left, self.input_tokens));
        }
        Ok(affordable)
    }
}
