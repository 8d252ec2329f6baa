//! One cap, how much of it is taken, and how to say that it is too little.

use std::fmt;

use jiff::civil::Date;

use crate::accounting::{Amount, Cap, Charge, Period, PeriodCharge, Share, TeamBudget, Unit};

/// Whose cap it is. One with a period has that period's first day.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CapSource<'a> {
    Task,
    Caller,
    Agent(Period, Date),
    Team(&'a TeamBudget, Share),
}

impl fmt::Display for CapSource<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Task => formatter.write_str("budget.perTask"),
            Self::Caller => formatter.write_str("the caller's budget"),
            Self::Agent(Period::PerDay, _) => formatter.write_str("budget.perDay"),
            Self::Agent(Period::PerMonth, _) => formatter.write_str("budget.perMonth"),
            Self::Team(budget, _) => budget.fmt(formatter),
        }
    }
}

impl CapSource<'_> {
    fn period(&self) -> Option<(Period, Date)> {
        match *self {
            Self::Task | Self::Caller => None,
            Self::Agent(period, date) => Some((period, date)),
            Self::Team(_, share) => Some((share.cap_period.period, share.cap_period.date)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Headroom<'a> {
    pub source: CapSource<'a>,
    pub cap: Cap,
    pub spent: Charge,
    /// Reserved by calls that are still running.
    pub held: Charge,
    /// Whether `spent` includes calls or children that never reported.
    pub has_estimates: bool,
}

impl<'a> Headroom<'a> {
    /// `period_charge` counts only if it is of the source's period.
    pub fn of(source: CapSource<'a>, cap: Cap, period_charge: Option<PeriodCharge>) -> Self {
        let current = period_charge.filter(|period_charge| {
            source
                .period()
                .is_some_and(|(_, date)| date == period_charge.date)
        });
        let (spent, held) = current
            .map(|period_charge| (period_charge.spent, period_charge.held))
            .unwrap_or_default();
        Self {
            source,
            cap,
            spent,
            held,
            has_estimates: current.is_some_and(|period_charge| period_charge.has_estimates),
        }
    }

    /// As it would be if the running calls spent nothing.
    pub fn without_holds(self) -> Self {
        Self {
            held: Charge::default(),
            ..self
        }
    }

    pub fn left(&self) -> Cap {
        self.cap.less(self.spent.plus(self.held))
    }

    /// Tells a caller why a call that needs this much cannot be made. `unit_name` is "tokens" or a currency.
    pub fn refusal(&self, need: Charge, unit: Unit, unit_name: &str) -> String {
        let cap = unit.of(self.cap.whole());
        let spent = unit.of(self.spent);
        let per = match self.source.period() {
            Some((Period::PerDay, _)) => " a day",
            Some((Period::PerMonth, _)) => " a month",
            None => "",
        };
        let allows = |cap: Amount| format!("It allows {cap} {unit_name}{per}");
        let spend = match self.source {
            CapSource::Task | CapSource::Caller => {
                format!("{}, and this task has spent {spent}", allows(cap))
            }
            CapSource::Agent(..) => format!("{}, and this agent has spent {spent}", allows(cap)),
            CapSource::Team(budget, share) => match budget.cap(share.cap_period.period, unit) {
                Some(whole) if share.is_last => format!("{}, and too little of that is left", allows(whole)),
                whole => {
                    let allows = whole.map(|whole| allows(whole) + ". ").unwrap_or_default();
                    format!(
                        "{allows}This agent has spent {spent} of its share of {cap}, which the controller has not topped up"
                    )
                }
            },
        };
        let mut text = format!(
            "{} cannot cover the next model call, which may need {} {unit_name}. {spend}",
            self.source,
            unit.of(need)
        );
        if self.has_estimates {
            text += ", with an estimate for calls that never reported their usage";
        }
        if let Some((period, date)) = self.source.period() {
            text += &format!(". It resets at {}T00:00:00Z", period.next(date));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use jiff::civil::date;

    use super::*;
    use crate::accounting::CapPeriod;

    #[test]
    fn a_refusal_gives_the_cap_the_spend_the_need_and_the_reset() {
        let tokens = |tokens| Charge {
            tokens,
            ..Charge::default()
        };
        let refusal = |source| {
            let cap = Cap {
                tokens: Some(1000),
                cost: None,
            };
            let headroom = Headroom {
                source,
                cap,
                spent: tokens(950),
                held: tokens(0),
                has_estimates: false,
            };
            headroom.refusal(tokens(70), Unit::Tokens, "tokens")
        };
        assert_eq!(
            refusal(CapSource::Agent(Period::PerDay, date(2027, 1, 31))),
            "budget.perDay cannot cover the next model call, which may need 70 tokens. It allows 1000 tokens a day, \
             and this agent has spent 950. It resets at 2027-02-01T00:00:00Z"
        );
        let cap_period = CapPeriod {
            period: Period::PerMonth,
            unit: Unit::Tokens,
            date: date(2027, 1, 1),
        };
        let caps = vec![(cap_period.period, cap_period.unit, Amount::scaled(9000, 0))];
        let budget = TeamBudget {
            id: "1".into(),
            kind: Default::default(),
            name: "sre".into(),
            currency: None,
            caps,
        };
        let share = |is_last| {
            CapSource::Team(
                &budget,
                Share {
                    cap_period,
                    limit: Amount::scaled(1000, 0),
                    is_last,
                },
            )
        };
        assert!(
            refusal(share(true)).contains("It allows 9000 tokens a month, and too little of that is left")
        );
        assert!(
            refusal(share(false))
                .contains("950 of its share of 1000, which the controller has not topped up")
        );
    }
}
