//! Whose call it is: what it is held to, and where it is booked.

use std::sync::Arc;

use super::Refusal;
use crate::{
    accounting::Call,
    metering::{Journal, Meter},
    model::{Origin, Stop, relay::Purpose},
};

/// The journal of one proxied call.
pub trait Payer: Journal<Error = Refusal> + Sync + 'static {
    /// Whether the end of the reply waits until the call is booked.
    const BOOKS_FIRST: bool;

    fn meter(&self) -> Arc<Meter>;

    fn origin(&self) -> Origin<'_>;

    /// Hears how the call ended, before its caller does.
    fn conclude(&mut self, conclusion: Conclusion);

    /// Has the store hear of the settled call.
    fn book(&mut self) -> impl Future<Output = ()> + Send;
}

pub struct Conclusion {
    pub purpose: Purpose,
    pub verdict: Verdict,
    /// As it was billed, if it was reserved.
    pub call: Option<Call>,
    /// The output limit that it was sent with, and the budget that lowered that.
    pub max_tokens: u64,
    pub lowered_by: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Verdict {
    Answered(Stop),
    /// By the caller's own fault, or for now.
    #[default]
    Rejected,
    OverBudget(String),
    /// With the provider's HTTP status, if it gave one.
    Failed(Option<u16>),
    /// The caller has had a part of a stream.
    BrokenOff,
    Interrupted,
}
