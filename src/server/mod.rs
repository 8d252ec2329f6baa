//! An agent's HTTP server: bindings, authentication and reload.

mod access_log;
mod auth;
mod grpc;
mod jsonrpc;
mod keys;
mod listen;
pub mod methods;
mod mounts;
mod protobuf;
mod requests;
mod responses;
mod rest;
mod review;
mod routes;
mod shared_model;

use std::sync::Arc;

pub use auth::Authenticator;
pub use keys::{KeySource, Keys};
pub use listen::serve;
pub use mounts::Mounts;

use crate::runtime::Runtime;

/// What every request handler has.
pub struct Server {
    pub runtime: Arc<Runtime>,
    pub methods: Box<dyn methods::Methods>,
    pub authenticator: Authenticator,
}

impl Server {
    pub fn new(runtime: &Arc<Runtime>, authenticator: Authenticator) -> Self {
        Self {
            runtime: runtime.clone(),
            methods: Box::new(runtime.tasks().clone()),
            authenticator,
        }
    }
}
