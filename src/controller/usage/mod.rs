//! Turns what stores report into an Agent's totals, what is left of its caps, and its usage records.

pub(super) mod caps;
mod copies;
mod corrections;
mod entries;
pub mod failures;
mod records;
mod repricings;
mod sweep;
pub(super) mod totals;

pub(super) use copies::mark_stale;
pub(super) use entries::Entry;
pub(super) use records::{Records, Update, uncharged_rows};
pub(super) use repricings::Repriced;
pub(super) use sweep::Sweeper;
pub(super) use totals::StoreReading;
