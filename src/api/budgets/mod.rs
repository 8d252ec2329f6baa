//! Caps on an Agent, on a team and on whole namespaces.

mod agent;
mod cluster;
mod team;

pub use agent::*;
pub use cluster::*;
pub use team::*;
