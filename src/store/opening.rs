//! Notes what a store holds when it is opened, by which the controller knows a restored backup.

use jiff::{SignedDuration, Timestamp};

use super::{Result, failed, first_format, tables::transaction::Transaction};
use crate::{
    accounting::{ChargeHistory, Charges, utc_day},
    bundle::Opening,
};

/// Returns the opening's time. A replica that connects again shares an opening that is newer than the
/// `known` one, so that a restore has a single starting point.
pub(super) async fn note(tx: &Transaction<'_>, known: Option<Timestamp>) -> Result<Timestamp> {
    let now = tx.now().await?;
    let previous = tx.books().await?.opened_at()?;
    if known.is_some_and(|known| previous > known) {
        return Ok(previous);
    }
    let is_from_first_format = tx.books().await?.was_opened_by_first_format()?;
    if is_from_first_format {
        first_format::migrate(tx).await?;
    }
    let mut books = tx.books().await?;
    let mut totals = books.totals()?.clone();
    totals.recent_tasks.clear();
    let revision = books.revision()?;
    let last_change = previous.max(Timestamp::from_microsecond(revision as i64).map_err(failed)?);
    let at = now.max(last_change + SignedDuration::from_micros(1));
    let Charges { own, budget_accounts } = books.charges()?;
    let present =
        |period_charges: &ChargeHistory| period_charges.as_of(utc_day(now), period_charges.currency());
    let budget_accounts = budget_accounts
        .iter()
        .map(|(budget, budget_account)| (budget.clone(), present(&budget_account.charges)))
        .collect();
    books.opening = Some(Opening {
        at,
        previous,
        revision: Some(revision),
        totals,
        charged: present(own),
        budget_accounts,
    });
    Ok(at)
}
