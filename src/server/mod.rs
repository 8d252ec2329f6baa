//! An agent's HTTP server: bindings, authentication and reload.

mod auth;
mod config;
mod jsonrpc;
mod keys;
mod listen;
mod responses;
mod routes;

use std::sync::Arc;

pub use auth::Gate;
pub use config::{Mounts, SecretKeys, load};
pub use keys::ClusterKeys;
pub use listen::serve;

use crate::runtime::Runtime;

/// What every request handler has.
pub struct Server {
    pub runtime: Arc<Runtime>,
    pub gate: Gate,
}
