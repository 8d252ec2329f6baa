//! Reads the books, for a report.

use futures::try_join;
use jiff::civil::Date;

use super::{books::Books, open_calls, replicas::HANDED_OVER};
use crate::{
    a2a::TaskState,
    accounting::{Charges, Period, PeriodSpend, Running, Spend, Totals, utc_day},
    bundle::Statement,
    store::{
        Result,
        engine::{
            database::Database,
            values::{Row, integer, text},
        },
    },
};

/// How much of the daily rows one statement carries.
const DAILY_BYTES_MAX: usize = 32 << 10;

/// `cursor` gives the last revision that the reader has of a store's daily rows, if it wants them.
pub async fn read(db: &Database, cursor: impl Fn(&str) -> Option<u64>) -> Result<Statement> {
    let ((mut books, now), (mut running, working_tasks), open_calls) =
        try_join!(Books::read_posted(db), running(db), open_calls::count(db))?;
    running.tasks += open_calls;
    let store_id = books.id()?.to_owned();
    let today = utc_day(now);
    let mut totals = std::mem::take(books.totals()?);
    turn_back_periods(db, &mut totals, today).await?;
    totals.running = (running.tasks > 0).then_some(running);
    let mut daily = Vec::new();
    if let Some(after) = cursor(&store_id) {
        let select = "SELECT entry FROM daily WHERE revision > ?1 ORDER BY revision LIMIT 200";
        daily = db.rows_within(select, &[integer(after)], DAILY_BYTES_MAX).await?;
    }
    let Charges { own, budget_accounts } = std::mem::take(books.charges()?);
    Ok(Statement {
        store_id,
        opening: books.last_opening()?.unwrap_or_default(),
        totals,
        charged: own.as_of(today, own.currency()).settled(),
        revision: books.revision()?,
        budget_accounts,
        working_tasks: working_tasks + open_calls,
        has_more_daily: daily.iter().map(Row::bytes).sum::<usize>() >= DAILY_BYTES_MAX,
        daily: daily.iter().map(|row| row.json(0)).collect::<Result<_>>()?,
        disk: db.disk()?,
    })
}

/// Also counts the tasks that may have a call which is not booked.
async fn running(db: &Database) -> Result<(Running, u64)> {
    let mut running = Running::default();
    let mut working_tasks = 0;
    db.for_each_row(
        "SELECT owner, state, spent FROM tasks WHERE owner IS NOT NULL",
        &[],
        |row| {
            working_tasks += u64::from(row.text(0)? != HANDED_OVER);
            if row.text(1)? == TaskState::Working.as_str() {
                running.tasks += 1;
                running.spend.add(&row.json(2).unwrap_or_default());
            }
            Ok(true)
        },
    )
    .await?;
    Ok((running, working_tasks))
}

/// The totals keep only their latest day and month. If the clock has stepped back from those, the present
/// ones are summed again.
async fn turn_back_periods(db: &Database, totals: &mut Totals, today: Date) -> Result<()> {
    for (total, period) in [
        (&mut totals.today, Period::PerDay),
        (&mut totals.this_month, Period::PerMonth),
    ] {
        let date = period.first_day(today);
        if total.as_ref().is_some_and(|total| total.date > date) {
            let bounds = [date.to_string(), period.next(date).to_string()];
            let select = "SELECT spend FROM rollups WHERE day >= ?1 AND day < ?2";
            let mut spend = Spend::default();
            db.documents(select, &[text(&bounds[0]), text(&bounds[1])])
                .await?
                .iter()
                .for_each(|part| spend.add(part));
            *total = (!spend.is_empty()).then_some(PeriodSpend { date, spend });
        }
    }
    Ok(())
}
