//! Tests that would disturb every other, and so have a cluster to themselves, one at a time.

mod audit;
mod upgrade;
