//! A file or a folder for each command: its arguments, and what it prints.

pub(super) mod card;
pub(super) mod chat;
pub(super) mod compile;
pub(super) mod controller;
pub(super) mod import;
pub(super) mod prices;
pub(super) mod run;
pub(super) mod serve;
pub(super) mod tasks;
pub(super) mod usage;
