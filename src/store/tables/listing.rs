//! Pages of tasks. No filter but that of time makes one slower as the store grows.

use futures::try_join;

use super::{results, tasks, unposted};
use crate::{
    a2a::{Task, TaskState},
    store::{
        Cursor, Page, Result, TaskFilter,
        engine::{
            database::Database,
            values::{Param, Row, integer, text, time},
        },
    },
};

/// A page ends with the task that takes it past this size.
const PAGE_BYTES_MAX: usize = 8 << 20;
/// In the words of the partial index, which a planner uses only if it meets them.
const IS_NOT_COMPLETED: &str = "state != 'TASK_STATE_COMPLETED'";
const IS_UNDER_WAY: &str = "state IN ('TASK_STATE_WORKING', 'TASK_STATE_INPUT_REQUIRED')";

pub async fn list(db: &Database, filter: &TaskFilter, cursor: Option<&Cursor>, limit: usize) -> Result<Page> {
    let total = total(db, filter).await?;
    let (mut conditions, mut params) = conditions(
        filter,
        filter.state.is_some_and(|state| state != TaskState::Completed),
    );
    if let Some((changed, id)) = cursor {
        params.extend([time(*changed), text(id)]);
        conditions += &format!(
            " AND (changed_us, id) < (?{}, ?{})",
            params.len() - 1,
            params.len()
        );
    }
    params.push(integer(limit + 1));
    let select = format!(
        "SELECT task, spent FROM tasks WHERE {conditions} ORDER BY changed_us DESC, id DESC LIMIT ?{}",
        params.len()
    );
    let rows = db.rows_within(&select, &params, PAGE_BYTES_MAX).await?;
    let is_cut = rows.iter().map(Row::bytes).sum::<usize>() >= PAGE_BYTES_MAX;
    let found = rows.len();
    let mut tasks = Vec::new();
    let mut bytes = 0;
    for row in rows.into_iter().take(limit) {
        let mut task = row.json::<Task>(0)?.with_history(filter.history_length);
        tasks::show_spent(&mut task, &row, 1);
        results::restore_task(db, &mut task).await?;
        bytes += task.encoded_bytes();
        tasks.push(task);
        if bytes >= PAGE_BYTES_MAX {
            break;
        }
    }
    Ok(Page {
        has_more: is_cut || tasks.len() < found,
        tasks,
        total,
    })
}

async fn total(db: &Database, filter: &TaskFilter) -> Result<u64> {
    let is_tallied = filter.context_id.is_none() && filter.changed_since.is_none();
    let (conditions, params) = conditions(filter, is_tallied);
    let count = format!("SELECT count(*) FROM tasks WHERE {conditions}");
    let select = if is_tallied {
        let (conditions, _) = self::conditions(filter, false);
        format!(
            "SELECT ({count} AND {IS_UNDER_WAY}) + CAST(coalesce(sum(tasks), 0) AS BIGINT) FROM tallies WHERE {conditions}"
        )
    } else {
        count
    };
    let (row, unposted) = try_join!(db.only_row(&select, &params), unposted::read(db))?;
    let mut total = row.integer(0)?;
    for (caller, state, change) in unposted.iter().flat_map(|postings| postings.tallies()) {
        if is_tallied
            && filter.caller.as_ref().is_none_or(|wanted| wanted == caller)
            && filter.state.is_none_or(|wanted| wanted.as_str() == state)
        {
            total += change;
        }
    }
    Ok(total as u64)
}

fn conditions(filter: &TaskFilter, without_completed: bool) -> (String, Vec<Param<'_>>) {
    // The expression keeps the planner on another index, which is far more selective.
    let by_caller = if filter.context_id.is_some() || without_completed {
        "caller || '' ="
    } else {
        "caller ="
    };
    let tests = [
        (by_caller, filter.caller.as_deref().map(text)),
        ("context_id =", filter.context_id.as_deref().map(text)),
        ("state =", filter.state.map(|state| text(state.as_str()))),
        ("changed_us >=", filter.changed_since.map(time)),
    ];
    let uses_partial_index = without_completed && filter.context_id.is_none();
    let mut conditions = String::from(if uses_partial_index {
        IS_NOT_COMPLETED
    } else {
        "TRUE"
    });
    let mut params = Vec::new();
    for (test, param) in tests.into_iter().filter_map(|(test, param)| Some((test, param?))) {
        params.push(param);
        conditions += &format!(" AND {test} ?{}", params.len());
    }
    (conditions, params)
}
