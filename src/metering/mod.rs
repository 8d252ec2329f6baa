//! Holds model calls to their caps, and keeps their books. It knows nothing of who makes the calls.
//!
//! A process has one [`Ledger`]. Each group of calls, such as a task's, has a [`Meter`]. The meter reserves a call and
//! gives a [`Permit`], which is settled with the bill. It writes through a [`Journal`], so that whoever makes the calls
//! can store its own progress in the same commit.

mod calls;
mod changes;
mod ledger;
mod limits;
mod meter;
mod queue;
mod reports;

pub use changes::{Changes, Phase};
pub use ledger::Ledger;
pub use limits::{CallRequest, Limits, Unattributed};
pub use meter::{Decision, Journal, Meter, Permit};
pub use reports::{ReportCursor, Serving, reports};
