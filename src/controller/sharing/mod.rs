//! What a shared model needs beyond an Agent's stages: a directory of its callers, and news for their Budgets.

mod directories;
mod news;

pub(super) use directories::Directories;
pub(super) use news::BudgetNews;
