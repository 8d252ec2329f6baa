//! Tokens and money: what a call spent, and how calls add up.

mod call;
mod money;
mod spend;
mod tokens;
mod totals;

pub use call::{Bill, Call, Reported};
pub use money::{Amount, Cost, CostSource, Pricing};
pub use spend::{ModelSpend, Spend, Usage};
pub use tokens::Tokens;
pub use totals::{Outcome, Period, RecentTask, TaskCounts, Totals, utc_day};

#[cfg(test)]
mod properties;
