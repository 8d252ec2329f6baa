//! The schema, and how a store of another release is met.

use super::{
    database::Database,
    values::{integer, json, text},
};
use crate::{
    accounting::Totals,
    store::{Result, failed},
};

/// They are written for SQLite. One that only adds leaves `REQUIRED` as it is, so that the release
/// before can still use the store.
const MIGRATIONS: [&str; 4] = [
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
    include_str!("migrations/4.sql"),
];
pub const REQUIRED: usize = 2;

#[derive(Clone, Copy, Default)]
pub struct Format {
    pub applied: usize,
    /// How many migrations a release must know to use the store.
    pub required: usize,
}

impl Format {
    pub async fn read(db: &Database) -> Result<Self> {
        let row = db.only_row("SELECT applied, required FROM format", &[]).await?;
        Ok(Self {
            applied: row.integer(0)? as usize,
            required: row.integer(1)? as usize,
        })
    }

    pub fn check(self) -> Result<()> {
        let required = self.required;
        let known = MIGRATIONS.len();
        (required <= known).then_some(()).ok_or_else(|| {
            failed(format!(
                "its format is version {required} and this release reads up to {known}; run a newer release"
            ))
        })
    }

    pub fn is_behind(self) -> bool {
        self.applied < MIGRATIONS.len()
    }

    /// Brings the store up to date, in the caller's transaction.
    pub async fn migrate(self, db: &Database) -> Result<()> {
        for migration in &MIGRATIONS[self.applied..] {
            db.script(&if db.is_shared() {
                for_postgres(migration)
            } else {
                migration.to_string()
            })
            .await?;
        }
        if self.applied == 0 {
            let id = uuid::Uuid::now_v7().to_string();
            let row = [text(&id), json(&Totals::default())];
            db.execute("INSERT INTO store (id, totals) VALUES (?1, ?2)", &row)
                .await?;
        }
        let versions = [integer(MIGRATIONS.len()), integer(REQUIRED)];
        db.execute("UPDATE format SET applied = ?1, required = ?2", &versions)
            .await
            .map(drop)
    }
}

/// The collation makes text sort as it does in SQLite.
fn for_postgres(migration: &str) -> String {
    migration
        .replace(
            "INTEGER PRIMARY KEY",
            "INTEGER GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        )
        .replace(" INTEGER", " BIGINT")
        .replace(" BLOB", " BYTEA")
        .replace(" TEXT", " TEXT COLLATE \"C\"")
        .replace(", WITHOUT ROWID", "")
        .replace(" STRICT", "")
}
