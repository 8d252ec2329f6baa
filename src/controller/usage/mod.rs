//! Turns what stores report into an Agent's totals, what is left of its caps, and its UsageRecords.

pub(super) mod caps;
mod entries;
pub mod failures;
mod records;
pub(super) mod totals;

pub(super) use entries::Entry;
pub(super) use records::{Records, Update, mark_stale};
pub(super) use totals::StoreReading;
