//! What ended tasks have left of their conversation. Only as much is read as a model could be shown.

use std::collections::HashMap;

use futures::try_join;

use super::{
    checkpoints::tolerate,
    results::{self, LargeResults},
};
use crate::{
    conversation::{DROPPED_RESULT, Message},
    store::{
        Result, StoreError,
        engine::{
            database::Database,
            values::{Row, integer, text},
        },
    },
};

/// Whether conversation `?2` is another's than caller `?3`'s. It belongs to whoever sent its first task. Two who do so at the
/// same moment on two replicas each have their own.
pub const IS_FOREIGN: &str = "(EXISTS (SELECT 1 FROM tasks WHERE context_id = ?2)
    AND NOT EXISTS (SELECT 1 FROM tasks WHERE context_id = ?2 AND caller || '' = ?3))";

/// More than any model's window.
const BYTES_MAX: usize = 16 << 20;

/// What a task adds to its conversation.
#[derive(Clone, Debug, Default)]
pub struct Transcript {
    /// With markers for the large results.
    pub(super) messages: Vec<Message>,
    pub(super) said_tokens: u64,
    pub(super) result_tokens: u64,
}

impl Transcript {
    pub fn of(mut messages: Vec<Message>) -> Self {
        let tokens = |messages: &[Message]| messages.iter().map(Message::least_tokens).sum::<u64>();
        let whole = tokens(&messages);
        results::abridge_messages(&mut messages);
        let said_tokens = tokens(&messages);
        Self {
            messages,
            said_tokens,
            result_tokens: whole - said_tokens,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// Whether old turns or results are left out.
    pub is_cut: bool,
}

/// Old results are left out first, and then old turns, as `conversation::fit` would. What is left still fills the window.
pub async fn read(db: &Database, caller: &str, context_id: &str, window_tokens: u64) -> Result<Conversation> {
    let select = "SELECT seq, coalesce(said_tokens, 0), coalesce(result_tokens, 0) FROM tasks
        WHERE context_id = ?1 AND caller || '' = ?2 AND transcript IS NOT NULL ORDER BY seq";
    let whose = [text(context_id), text(caller)];
    let ((), turns) = try_join!(check_caller(db, caller, context_id), db.rows(select, &whose))?;
    let sizes = |size: fn(&Row) -> Result<i64>| {
        turns
            .iter()
            .map(|turn| Ok(size(turn)? as u64))
            .collect::<Result<Vec<_>>>()
    };
    let first = first_to_read(&sizes(|turn| turn.integer(1))?, window_tokens);
    let first_with_results = first_to_read(
        &sizes(|turn| Ok(turn.integer(1)? + turn.integer(2)?))?,
        window_tokens,
    );
    let Some(first_turn) = turns.get(first) else {
        return Ok(Conversation::default());
    };

    let select = "SELECT id, transcript FROM tasks
        WHERE context_id = ?1 AND caller || '' = ?2 AND transcript IS NOT NULL AND seq + 0 >= ?3 ORDER BY seq DESC";
    let from_first = [text(context_id), text(caller), integer(first_turn.integer(0)?)];
    let mut newest_first = Vec::new();
    let mut bytes = 0;
    db.for_each_row(select, &from_first, |row| {
        bytes += row.bytes();
        newest_first.push((row.text(0)?.to_owned(), row.json::<Vec<Message>>(1)?));
        results::check_memory(bytes).map(|()| bytes < BYTES_MAX)
    })
    .await?;

    let mut is_cut = newest_first.len() < turns.len();
    let mut stored = HashMap::new();
    if newest_first
        .iter_mut()
        .any(|(_, turn)| results::marked(turn).next().is_some())
    {
        stored = read_results(
            db,
            context_id,
            turns[first_with_results.max(first)].integer(0)?,
            bytes,
        )
        .await?;
    }
    let mut messages = Vec::new();
    for (id, mut turn) in newest_first.into_iter().rev() {
        stored.remove(&id).unwrap_or_default().restore_messages(&mut turn);
        for result in results::marked(&mut turn) {
            result.text = DROPPED_RESULT.into();
            is_cut = true;
        }
        messages.append(&mut turn);
    }
    Ok(Conversation { messages, is_cut })
}

pub async fn check_caller(db: &Database, caller: &str, context_id: &str) -> Result<()> {
    let select = format!("SELECT ?1 WHERE {IS_FOREIGN}");
    let foreign = db
        .row(&select, &[text("foreign"), text(context_id), text(caller)])
        .await?;
    foreign.map_or(Ok(()), |_| Err(StoreError::ForeignConversation))
}

/// By their tasks' ids. The reader holds so many `bytes` already.
async fn read_results(
    db: &Database,
    context_id: &str,
    first_seq: i64,
    mut bytes: usize,
) -> Result<HashMap<String, LargeResults>> {
    let select = "SELECT head, body, task_id FROM tasks JOIN results ON task_id = id
        WHERE context_id = ?1 AND tasks.seq + 0 >= ?2 AND transcript IS NOT NULL ORDER BY tasks.seq DESC";
    let mut stored = HashMap::<String, LargeResults>::new();
    db.for_each_row(select, &[text(context_id), integer(first_seq)], |row| {
        let added = stored.entry(row.text(2)?.into()).or_default().add_row(&row);
        bytes += tolerate(added, &mut None)?.unwrap_or(0);
        results::check_memory(bytes).map(|()| bytes < BYTES_MAX)
    })
    .await?;
    Ok(stored)
}

/// It moves a quarter of the window at a time, so that the provider's cache stays warm for many turns.
fn first_to_read(turn_tokens: &[u64], window_tokens: u64) -> usize {
    let stride = (window_tokens / 4).max(1);
    let surplus = turn_tokens.iter().sum::<u64>().saturating_sub(window_tokens);
    let mut left_out = surplus / stride * stride;
    let mut first = 0;
    while left_out > 0 && turn_tokens[first] <= left_out {
        left_out -= turn_tokens[first];
        first += 1;
    }
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_read_fills_the_window_and_seldom_begins_elsewhere() {
        let turns: Vec<u64> = (0..400).map(|turn| 20 + turn % 60).collect();
        let mut beginnings = std::collections::BTreeSet::new();
        for length in 1..turns.len() {
            let first = first_to_read(&turns[..length], 4000);
            let read: u64 = turns[first..length].iter().sum();
            assert!((first == 0 || read >= 4000) && read < 5100, "{read}");
            beginnings.insert(first);
        }
        assert!((10..20).contains(&beginnings.len()), "{beginnings:?}");
    }
}
