//! The SQL, a file for each table or group of tables. It is the same for both engines.

pub(super) mod books;
pub(super) mod checkpoints;
pub(super) mod conversations;
pub(super) mod directory;
pub(super) mod ledger;
pub(super) mod listing;
pub(super) mod open_calls;
pub(super) mod postings;
pub(super) mod pushes;
pub(super) mod replicas;
pub(super) mod results;
pub(super) mod statement;
pub(super) mod tasks;
pub(super) mod transaction;
pub(super) mod unposted;
