//! The A2A 1.0 protocol and the extensions that Cardinal speaks.
//!
//! The types follow ProtoJSON: they write `camelCase`, and also read the protocol's own field
//! names, enum numbers and quoted integers.

pub mod budget;
mod error;
pub mod extensions;
pub mod hitl;
pub mod jsonrpc;
mod protojson;
mod requests;
mod task;

pub use error::{Error, ErrorKind};
pub use requests::*;
pub use task::*;

pub const VERSION: &str = "1.0";
pub const VERSION_HEADER: &str = "a2a-version";
pub const EXTENSIONS_HEADER: &str = "a2a-extensions";
pub const CARD_PATH: &str = "/.well-known/agent-card.json";
pub const TEXT: &str = "text/plain";

/// Only the major and minor numbers count, and no version means 0.3.
pub fn check_version(requested: Option<&str>) -> Result<(), Error> {
    let requested = requested.map(str::trim).filter(|version| !version.is_empty()).unwrap_or("0.3");
    if requested.split('.').take(2).eq(VERSION.split('.')) {
        return Ok(());
    }
    Err(ErrorKind::VersionNotSupported.because(format!(
        "A2A version {requested:?} is not supported; send the header `A2A-Version: {VERSION}`"
    )))
}
