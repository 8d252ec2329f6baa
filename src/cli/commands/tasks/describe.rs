//! A task in words.

use jiff::Timestamp;
use serde::Deserialize;

use crate::{
    a2a::{Role, Task, budget, extensions, text_of},
    accounting::Spend,
    cli::ui::transcript,
};

pub const TITLES: [&str; 6] = ["ID", "STATE", "TOKENS", "COST", "AGE", "QUESTION"];
/// Where `cardinal tasks show` puts the caller, in the task's metadata.
pub const CALLER: &str = "cardinal.dev/caller";

const QUESTION_CHARS_MAX: usize = 50;

pub fn state(task: &Task) -> String {
    let reason = task
        .metadata
        .get(extensions::REASON)
        .and_then(|reason| reason.as_str());
    task.status.state.word() + &reason.map(|reason| format!(" ({reason})")).unwrap_or_default()
}

/// A plus means that some calls never reported.
pub fn tokens(spend: &Spend) -> String {
    format!(
        "{}{}",
        spend.tokens.total_tokens,
        if spend.unreported_calls > 0 { "+" } else { "" }
    )
}

/// By a working task's own calls.
fn spent_so_far(task: &Task) -> Option<Spend> {
    Spend::deserialize(task.metadata.get(extensions::RUNNING)?).ok()
}

/// Once it has ended, its tokens and cost include what it delegated.
pub fn in_brief(task: &Task) -> [String; 6] {
    let spend = spent_so_far(task).or_else(|| Some(budget::read_report(&task.metadata)?.spend));
    let question = task
        .history
        .first()
        .map(|message| text_of(&message.parts, " "))
        .unwrap_or_default();
    let more = if question.chars().nth(QUESTION_CHARS_MAX).is_some() {
        "…"
    } else {
        ""
    };
    let age = match Timestamp::now()
        .duration_since(task.status.timestamp)
        .as_secs()
        .max(0)
    {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    };
    [
        task.id.clone(),
        state(task),
        spend.as_ref().map(tokens).unwrap_or_default(),
        spend.and_then(|spend| spend.cost_text()).unwrap_or_default(),
        age,
        format!("{question:.QUESTION_CHARS_MAX$}{more}"),
    ]
}

pub fn in_full(task: &Task) -> String {
    let spent = match spent_so_far(task) {
        Some(spend) => {
            let cost = spend
                .cost_text()
                .map(|cost| format!(", {cost}"))
                .unwrap_or_default();
            format!(
                "{} tokens{cost} so far, without what it has delegated",
                tokens(&spend)
            )
        }
        None => transcript::spent(&task.metadata).unwrap_or("not known until a call has ended".into()),
    };
    let caller = task.metadata.get(CALLER).and_then(|caller| caller.as_str());
    let mut lines = vec![
        format!("Task:          {}", task.id),
        format!("Conversation:  {}", task.context_id),
        format!("Caller:        {}", caller.unwrap_or("not known")),
        format!(
            "State:         {}, since {:.0}",
            state(task),
            task.status.timestamp
        ),
        format!("Spent:         {spent}\n"),
    ];
    for message in &task.history {
        let text = text_of(&message.parts, "\n");
        let mark = if message.role == Role::User { "> " } else { "" };
        lines.extend(text.lines().map(|line| format!("{mark}{line}")));
        lines.extend(message.parts.iter().filter_map(transcript::activity));
    }
    lines.extend(
        task.artifacts
            .iter()
            .map(|artifact| text_of(&artifact.parts, ""))
            .filter(|text| !text.is_empty()),
    );
    lines.extend(
        task.status
            .message
            .iter()
            .map(|message| format!("[{}]", text_of(&message.parts, " "))),
    );
    lines.join("\n") + "\n"
}
