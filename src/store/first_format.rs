//! The part of the migration from format 1 that SQL cannot do alone. That format has no daily rows or tallies.

use std::collections::BTreeMap;

use jiff::civil::Date;

use super::{Result, failed, tables::transaction::Transaction};
use crate::accounting::{Attribution, DailySpend, Spend};

pub(super) async fn migrate(tx: &Transaction<'_>) -> Result<()> {
    fill_in_daily_rows(tx).await?;
    count_tasks(tx).await
}

/// What the rollups have and the daily rows lack goes under no labels.
async fn fill_in_daily_rows(tx: &Transaction<'_>) -> Result<()> {
    let mut sums = BTreeMap::<(Date, String), [Spend; 2]>::new();
    for row in tx.rows("SELECT day, model, spend FROM rollups", &[]).await? {
        let key = (row.text(0)?.parse().map_err(failed)?, row.text(1)?.into());
        sums.entry(key).or_default()[0].add(&row.json(2)?);
    }
    for entry in tx.documents::<DailySpend>("SELECT entry FROM daily", &[]).await? {
        sums.entry((entry.day, entry.model)).or_default()[1].add(&entry.spend);
    }
    for ((day, model), [all, filed]) in sums {
        if all.progress() > filed.progress() {
            tx.books()
                .await?
                .daily
                .insert((day, model, Attribution::default()), all.beyond(&filed));
        }
    }
    Ok(())
}

async fn count_tasks(tx: &Transaction<'_>) -> Result<()> {
    tx.execute("DELETE FROM tallies", &[]).await?;
    let count = "INSERT INTO tallies (caller, state, tasks)
                 SELECT caller, state, count(*) FROM tasks WHERE transcript IS NOT NULL GROUP BY caller, state";
    tx.execute(count, &[]).await.map(drop)
}
