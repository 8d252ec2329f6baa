//! SQLite and PostgreSQL behind one type, and the migrations of their schema.

pub(super) mod damage;
pub(super) mod database;
pub(super) mod format;
pub(super) mod postgres;
mod reserve;
pub(super) mod sqlite;
pub(super) mod values;
