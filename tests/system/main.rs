//! Tests of the built program. Those under `cluster` need the throwaway cluster, and so are run by
//! `make test` alone.

mod agentic;
mod auth;
mod bindings;
mod cli;
mod clients;
mod cluster;
mod containers;
mod disruptive;
mod endings;
mod fleet;
mod generated;
mod import;
mod interop;
mod layout;
mod protocol;
mod providers;
mod push;
mod reload;
mod sharing;
mod storage;
mod support;
mod tokens;
mod traces;
mod trouble;
