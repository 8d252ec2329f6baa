//! Cardinal runs AI agents on Kubernetes and keeps their books.
//!
//! `docs/architecture.md` says what each module does and which way imports run.

pub mod a2a;
pub mod accounting;
pub mod api;
pub mod bundle;
pub mod cli;
pub mod compile;
pub mod controller;
pub mod conversation;
pub mod http;
mod memory;
pub mod metering;
pub mod model;
pub mod proxy;
pub mod runtime;
pub mod server;
pub mod store;
pub mod telemetry;
pub mod tools;
