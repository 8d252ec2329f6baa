//! Calls to other programs on an agent's behalf.

pub mod a2a_client;
