//! The objects and pods of an Agent, or of what is run as one: applying them, and judging their health.

pub(super) mod apply;
mod drift;
pub(super) mod exposure;
pub(super) mod health;
pub(super) mod observation;
pub(super) mod refresh;
pub(super) mod requeue;
pub(super) mod writes;
