//! An agent's HTTP server: bindings, authentication and reload.

mod auth;
mod jsonrpc;
mod keys;
mod listen;
mod mounts;
mod responses;
mod routes;

use std::sync::Arc;

pub use auth::Gate;
pub use keys::ClusterKeys;
pub use listen::serve;
pub use mounts::Mounts;

use crate::runtime::Runtime;

/// What every request handler has.
pub struct Server {
    pub runtime: Arc<Runtime>,
    pub gate: Gate,
}
