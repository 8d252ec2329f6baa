//! What the current day and month have been charged.

use jiff::{Timestamp, civil::Date};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::accounting::{Amount, Cap, CapSource, Charge, Currency, Headroom, Period, utc_day};

/// What one UTC day or month has been charged.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PeriodCharge {
    /// The period's first day.
    #[schemars(with = "String")]
    pub date: Date,
    /// The ISO 4217 code of the costs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub currency: Option<Currency>,
    /// What ended calls were charged.
    pub spent: Charge,
    /// What running calls have reserved.
    pub held: Charge,
    /// Whether any call was charged by estimate.
    #[serde(default, rename = "hasEstimates", skip_serializing_if = "std::ops::Not::not")]
    pub has_estimates: bool,
}

impl PeriodCharge {
    pub fn is_for(&self, date: Date, currency: Option<Currency>) -> bool {
        self.date == date && Currency::agree(self.currency, currency)
    }

    /// Amounts are never converted, so a cost in another currency is left out.
    fn in_currency(mut self, currency: Option<Currency>) -> Self {
        if !Currency::agree(self.currency, currency) {
            self.spent.cost = Amount::default();
            self.held.cost = Amount::default();
        }
        Self {
            currency: currency.or(self.currency),
            ..self
        }
    }
}

/// What a day and its month have been charged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PeriodCharges {
    /// The latest day.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub day: Option<PeriodCharge>,
    /// The latest month.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub month: Option<PeriodCharge>,
}

impl PeriodCharges {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// What counts against the periods of `day`, in `currency`. A later period counts as the current one.
    pub fn as_of(&self, day: Date, currency: Option<Currency>) -> Self {
        let view = |period_charge: PeriodCharge, date: Date| PeriodCharge {
            date: period_charge.date.min(date),
            ..period_charge.in_currency(currency)
        };
        Self {
            day: self.day.map(|period_charge| view(period_charge, day)),
            month: self
                .month
                .map(|period_charge| view(period_charge, day.first_of_month())),
        }
    }

    /// Adds the same period, and keeps the later of two.
    pub fn add(&mut self, other: &Self) {
        for (sum, part) in [(&mut self.day, other.day), (&mut self.month, other.month)] {
            match (sum.as_mut(), part) {
                (Some(sum), Some(part)) if sum.date == part.date => {
                    let part = part.in_currency(sum.currency);
                    sum.currency = part.currency;
                    sum.spent = sum.spent.plus(part.spent);
                    sum.held = sum.held.plus(part.held);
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
        let settled = |period_charge: PeriodCharge| PeriodCharge {
            held: Charge::default(),
            ..period_charge
        };
        Self {
            day: self.day.map(settled),
            month: self.month.map(settled),
        }
    }
}

/// An agent's daily and monthly caps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PeriodCaps {
    pub per_day: Cap,
    pub per_month: Cap,
    /// What the agent's other stores were charged.
    pub elsewhere: PeriodCharges,
}

impl PeriodCaps {
    pub fn has_any(&self) -> bool {
        self.per_day != Cap::default() || self.per_month != Cap::default()
    }

    /// The day's headroom and the month's.
    pub fn headrooms(
        &self,
        period_charges: &PeriodCharges,
        currency: Option<Currency>,
        now: Timestamp,
    ) -> [Headroom<'static>; 2] {
        let day = utc_day(now);
        let mut all = period_charges.as_of(day, currency);
        all.add(&self.elsewhere.as_of(day, currency));
        [
            Headroom::of(CapSource::Agent(Period::PerDay, day), self.per_day, all.day),
            Headroom::of(
                CapSource::Agent(Period::PerMonth, day.first_of_month()),
                self.per_month,
                all.month,
            ),
        ]
    }
}
