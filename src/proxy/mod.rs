//! Model calls that others make in a vendor's own API: those of a shared model's callers, and of an agent's container.

mod call;
mod delivery;
mod fairness;
mod lone;
mod payer;
mod refusal;
mod relay;
mod shared;
mod spenders;
mod upload;
mod upstream;
mod waiting;

pub use self::{
    lone::{LonePayer, Spender},
    payer::{Conclusion, Payer, Verdict},
    refusal::{Refusal, RefusalKind},
    relay::{Relay, Terms},
    shared::Proxy,
    spenders::Client,
};
use crate::{
    accounting::{Charge, OUTPUT_TOKENS_MIN},
    api::ModelConfigSpec,
    model::relay::TEMPLATE_TOKENS,
};

const SHORT_REQUEST_BYTES: u64 = 128;

/// What the least of calls would reserve.
pub fn smallest_call(model: &ModelConfigSpec) -> Charge {
    Charge::at_most(
        TEMPLATE_TOKENS + SHORT_REQUEST_BYTES,
        OUTPUT_TOKENS_MIN,
        model.cap_pricing(),
    )
}
