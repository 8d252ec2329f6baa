//! An agent's HTTP server: bindings, authentication and reload.

mod access_log;
mod auth;
mod grpc;
mod hosted;
mod jsonrpc;
mod listen;
pub mod methods;
mod model_calls;
mod mounts;
mod protobuf;
mod requests;
mod responses;
mod rest;
mod routes;

use std::sync::Arc;

pub use auth::{Authenticator, KeySource, Keys};
pub use hosted::{ToolsFront, serve_stdio};
pub use listen::{Listeners, serve};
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
