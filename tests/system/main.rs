//! Tests of the built program. Those under `cluster` need the throwaway cluster, and so are run by
//! `make test` alone.

mod agentic;
mod auth;
mod cli;
mod cluster;
mod endings;
mod generated;
mod protocol;
mod reload;
mod storage;
mod support;
mod tokens;
