//! Tokens and money: what a call spent, how calls add up, and what budgets allow.

mod call;
mod caps;
mod charge;
mod daily;
mod difference;
mod incurred;
mod money;
mod pricing;
mod restore;
mod sku;
mod spend;
mod tokens;
mod totals;

pub use self::{
    call::{Bill, Call, Extent, Reported},
    caps::{
        headroom::{CapSource, Headroom},
        history::ChargeHistory,
        period_charges::{PeriodCaps, PeriodCharge, PeriodCharges},
        reservation::{Counting, OUTPUT_TOKENS_MIN, Remedy, Reservation, ReservationRequest, Shortfall},
        shares::{
            BudgetAccount, BudgetAccounts, BudgetKind, CapPeriod, Charges, Grant, Period, Share, TeamBudget,
            Unit,
        },
    },
    charge::{Cap, Charge},
    daily::{Attribution, DailySpend},
    incurred::{Incurred, Report},
    money::{Amount, Cost, CostSource, Currency},
    pricing::{Prices, Pricing, Tier, us_dollars},
    restore::Reopening,
    sku::{InputBand, Sku},
    spend::{ModelSpend, Spend, Usage},
    tokens::Tokens,
    totals::{CorrectedSpend, Outcome, PeriodSpend, RecentTask, Running, TaskCounts, Totals, utc_day},
};
