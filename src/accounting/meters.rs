//! What the current day and month have been charged.

use jiff::{Timestamp, civil::Date};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Call, Cap, Charge, Room, utc_day};

/// What one UTC day or month has been charged.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Meter {
    /// The period's first day.
    #[schemars(with = "String")]
    pub date: Date,
    /// What ended calls were charged.
    pub spent: Charge,
    /// What running calls have reserved.
    pub held: Charge,
    /// Whether any call was charged by estimate.
    #[serde(default, rename = "hasEstimates", skip_serializing_if = "std::ops::Not::not")]
    pub has_estimates: bool,
}

/// The latest day and month in which a call was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Meters {
    /// The latest day.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub day: Option<Meter>,
    /// The latest month.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub month: Option<Meter>,
}

impl Meters {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn hold(&mut self, call: &Call) {
        let meter =
            |date| Some(Meter { date, spent: Charge::default(), held: call.reserved, has_estimates: false });
        let day = utc_day(call.opened_at);
        self.add(&Self { day: meter(day), month: meter(day.first_of_month()) });
    }

    /// Turns a call's reservation into its charge, in the period of the reservation.
    pub fn settle(&mut self, call: &Call) {
        let day = utc_day(call.opened_at);
        for (meter, date) in [(&mut self.day, day), (&mut self.month, day.first_of_month())] {
            if let Some(meter) = meter.as_mut().filter(|meter| meter.date == date) {
                meter.held = meter.held.minus(call.reserved);
                meter.spent = meter.spent.plus(call.charge());
                meter.has_estimates |= call.spent.spend.unreported_calls > 0;
            }
        }
    }

    /// Adds the same period, and keeps the later of two.
    pub fn add(&mut self, other: &Self) {
        for (sum, part) in [(&mut self.day, other.day), (&mut self.month, other.month)] {
            match (sum.as_mut(), part) {
                (Some(sum), Some(part)) if sum.date == part.date => {
                    (sum.spent, sum.held) = (sum.spent.plus(part.spent), sum.held.plus(part.held));
                    sum.has_estimates |= part.has_estimates;
                }
                (Some(sum), Some(part)) if sum.date > part.date => {}
                (_, None) => {}
                (_, part) => *sum = part,
            }
        }
    }

    /// Without what is held, which changes with every call.
    pub fn settled(self) -> Self {
        let settled = |meter: Meter| Meter { held: Charge::default(), ..meter };
        Self { day: self.day.map(settled), month: self.month.map(settled) }
    }
}

/// An agent's daily and monthly caps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PeriodCaps {
    pub per_day: Cap,
    pub per_month: Cap,
    /// What the agent's other stores were charged.
    pub elsewhere: Meters,
}

impl PeriodCaps {
    /// The day's room and the month's.
    pub fn rooms(&self, meters: &Meters, now: Timestamp) -> [Room<'static>; 2] {
        let (mut all, day) = (*meters, utc_day(now));
        all.add(&self.elsewhere);
        [
            Room::of("budget.perDay", self.per_day, all.day, day),
            Room::of("budget.perMonth", self.per_month, all.month, day.first_of_month()),
        ]
    }
}
