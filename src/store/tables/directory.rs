//! The `directory` table.

use super::transaction::Transaction;
use crate::{
    bundle::Directory,
    store::{
        Result,
        engine::{database::Database, values::json},
    },
};

pub async fn get(db: &Database) -> Result<Option<Directory>> {
    Ok(db.documents("SELECT directory FROM directory", &[]).await?.pop())
}

pub fn put(tx: &Transaction<'_>, directory: &Directory) -> Result<()> {
    tx.defer("DELETE FROM directory", [])?;
    tx.defer("INSERT INTO directory (directory) VALUES (?1)", [json(directory)])
}
