//! The chart and the image on real pods. Each test has a namespace of its own.

mod bill;
mod books;
mod budgets;
mod conditions;
mod containers;
mod departments;
mod fleet;
mod gitops;
mod health;
mod hostile;
mod journey;
mod limits;
mod manual;
mod memory;
mod monitoring;
mod platforms;
mod sharing;
mod solo;
mod tasks;
mod teams;
mod trouble;

/// Restarting the controller would disturb the tests that count its writes.
static CONTROLLER: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
