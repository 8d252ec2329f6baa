//! A store's share of the Budgets that select its agent.

use std::{collections::BTreeMap, fmt};

use jiff::{ToSpan, civil::Date};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::accounting::{Amount, Bill, Call, Cap, Charge, ChargeHistory, PeriodCharge, PeriodCharges};

/// A UTC day or month.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Period {
    PerDay,
    PerMonth,
}

impl Period {
    pub fn first_day(self, day: Date) -> Date {
        match self {
            Self::PerDay => day,
            Self::PerMonth => day.first_of_month(),
        }
    }

    /// The first day of the period after the one that holds `day`.
    pub fn next(self, day: Date) -> Date {
        match self {
            Self::PerDay => day,
            Self::PerMonth => day.last_of_month(),
        }
        .saturating_add(1.day())
    }

    pub fn period_charge(self, period_charges: &PeriodCharges) -> Option<PeriodCharge> {
        match self {
            Self::PerDay => period_charges.day,
            Self::PerMonth => period_charges.month,
        }
    }
}

/// What a cap counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Unit {
    Tokens,
    Cost,
}

impl Unit {
    pub fn of(self, charge: Charge) -> Amount {
        match self {
            Self::Tokens => Amount::scaled(charge.tokens, 0),
            Self::Cost => charge.cost,
        }
    }

    pub fn cap(self, limit: Amount) -> Cap {
        match self {
            Self::Tokens => Cap {
                tokens: Some(limit.floor()),
                cost: None,
            },
            Self::Cost => Cap {
                tokens: None,
                cost: Some(limit),
            },
        }
    }
}

/// One cap in one period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct CapPeriod {
    /// `perDay` or `perMonth`.
    #[serde(rename = "span")]
    pub period: Period,
    /// `tokens` or `cost`.
    pub unit: Unit,
    /// The period's first day, in UTC.
    #[schemars(with = "String")]
    pub date: Date,
}

impl CapPeriod {
    /// What `period_charges` have spent of it, and what they hold.
    pub fn taken(self, period_charges: &PeriodCharges) -> (Amount, Amount) {
        let period_charge = self
            .period
            .period_charge(period_charges)
            .filter(|period_charge| period_charge.date == self.date);
        period_charge
            .map(|period_charge| {
                (
                    self.unit.of(period_charge.spent),
                    self.unit.of(period_charge.held),
                )
            })
            .unwrap_or_default()
    }
}

/// The most that a store may have spent and held of a cap in one period. It is a total, so a grant that is repeated
/// gives nothing twice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Share {
    #[serde(rename = "pot")]
    pub cap_period: CapPeriod,
    pub limit: Amount,
    /// There is no more to be had, so a call that does not fit need not wait.
    pub is_last: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    /// A store takes only a higher one than it has.
    pub version: u64,
    pub shares: Vec<Share>,
}

/// A store's account with one Budget.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BudgetAccount {
    pub grant: Grant,
    #[serde(rename = "meters")]
    pub charges: ChargeHistory,
}

impl BudgetAccount {
    /// The shares that a call on this day must fit. A period that has none yet has a share of nothing.
    pub fn shares_on(&self, day: Date) -> Vec<Share> {
        let mut cap_periods: Vec<CapPeriod> =
            self.grant.shares.iter().map(|share| share.cap_period).collect();
        if cap_periods.is_empty() {
            cap_periods.push(CapPeriod {
                period: Period::PerMonth,
                unit: Unit::Tokens,
                date: day,
            });
        }
        let current = |cap_period: CapPeriod| {
            let cap_period = CapPeriod {
                date: cap_period.period.first_day(day),
                ..cap_period
            };

            let granted = self
                .grant
                .shares
                .iter()
                .find(|share| share.cap_period == cap_period);
            granted.copied().unwrap_or(Share {
                cap_period,
                limit: Amount::default(),
                is_last: false,
            })
        };
        cap_periods.into_iter().map(current).collect()
    }
}

/// By the Budget's id.
pub type BudgetAccounts = BTreeMap<String, BudgetAccount>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum BudgetKind {
    #[default]
    Budget,
    ClusterBudget,
}

/// A Budget or a ClusterBudget, as an agent knows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TeamBudget {
    pub id: String,
    #[serde(default)]
    pub kind: BudgetKind,
    pub name: String,
    /// Set if it caps cost.
    pub currency: Option<String>,
    /// For messages alone: it is the agent's share that binds.
    #[serde(default)]
    pub caps: Vec<(Period, Unit, Amount)>,
}

impl fmt::Display for TeamBudget {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} \"{}\"", self.kind, self.name)
    }
}

impl TeamBudget {
    pub fn cap(&self, period: Period, unit: Unit) -> Option<Amount> {
        self.caps
            .iter()
            .find(|cap| (cap.0, cap.1) == (period, unit))
            .map(|cap| cap.2)
    }
}

/// All that a store's calls count against.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Charges {
    pub own: ChargeHistory,
    pub budget_accounts: BudgetAccounts,
}

impl Charges {
    pub fn hold(&mut self, call: &Call) {
        self.own.hold(call);
        self.budget_charges_of(call)
            .for_each(|charges| charges.hold(call));
    }

    pub fn settle(&mut self, call: &Call) {
        self.own.settle(call);
        if call.attribution.budgets.is_empty() {
            return;
        }
        let mut free = None;
        if call.is_booked_elsewhere() {
            free.insert(call.clone()).settle(Bill::Free, None, None);
        }
        self.budget_charges_of(call)
            .for_each(|charges| charges.settle(free.as_ref().unwrap_or(call)));
    }

    /// Also drops the accounts that have nothing left to say about this month.
    pub fn accept(&mut self, budget: &str, grant: &Grant, today: Date) {
        let month = today.first_of_month();
        self.budget_accounts.retain(|id, budget_account| {
            let dates = budget_account
                .grant
                .shares
                .iter()
                .map(|share| share.cap_period.date);
            id == budget
                || dates
                    .chain(
                        budget_account
                            .charges
                            .as_of(today, None)
                            .month
                            .map(|period_charge| period_charge.date),
                    )
                    .any(|date| date >= month)
        });
        let budget_account = self.budget_accounts.entry(budget.into()).or_default();
        if grant.version > budget_account.grant.version {
            budget_account.grant = grant.clone();
        }
    }

    /// Gives back what is unspent of every grant.
    pub fn surrender(&mut self) {
        for share in self
            .budget_accounts
            .values_mut()
            .flat_map(|budget_account| &mut budget_account.grant.shares)
        {
            share.limit = Amount::default();
            share.is_last = false;
        }
    }

    fn budget_charges_of<'a>(&'a mut self, call: &'a Call) -> impl Iterator<Item = &'a mut ChargeHistory> {
        let budget_accounts = self
            .budget_accounts
            .iter_mut()
            .filter(|(id, _)| call.attribution.is_charged_to(id));
        budget_accounts.map(|(_, budget_account)| &mut budget_account.charges)
    }
}
