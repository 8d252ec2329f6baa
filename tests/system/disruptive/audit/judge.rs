//! Compares the agents' books with the provider's bill, call by call.

use std::{
    collections::{HashMap, HashSet},
    fmt,
};

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::model::Billed;
use crate::support::{REASON, USAGE, client::state};

const FINDINGS_SHOWN_MAX: usize = 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Ending {
    pub id: String,
    state: String,
    at: Timestamp,
    is_interrupted: bool,
    input: u64,
    output: u64,
    unreported: u64,
}

impl Ending {
    pub fn of(task: &Value) -> Self {
        let count = |name: &str| task["metadata"][USAGE][name].as_u64().unwrap_or(0);
        Self {
            id: task["id"].as_str().unwrap().into(),
            state: state(task).into(),
            at: task["status"]["timestamp"].as_str().unwrap().parse().unwrap(),
            is_interrupted: task["metadata"][REASON] == "Interrupted",
            input: count("inputTokens"),
            output: count("outputTokens"),
            unreported: count("unreportedCalls"),
        }
    }

    /// A task's id holds the time at which it began.
    fn lived_through(&self, (from, to): (Timestamp, Timestamp)) -> bool {
        let (seconds, nanoseconds) =
            uuid::Uuid::parse_str(&self.id).unwrap().get_timestamp().unwrap().to_unix();
        let (began, slack) =
            (Timestamp::new(seconds as i64, nanoseconds as i32).unwrap(), SignedDuration::from_secs(1));
        began - slack <= to && from <= self.at + slack
    }
}

pub struct Books {
    pub agent: String,
    pub tasks: Vec<Ending>,
    pub usage: Value,
    pub recorded: u64,
}

pub struct Evidence {
    pub agents: Vec<Books>,
    pub billed: HashMap<String, Vec<Billed>>,
    pub acknowledged: Vec<Ending>,
    pub tool_runs: Vec<String>,
    pub broken_connections: Vec<(Timestamp, Timestamp)>,
}

#[derive(Default)]
pub struct Verdict {
    pub findings: Vec<String>,
    tasks: usize,
    interrupted: usize,
    tool_runs: usize,
    billed_calls: usize,
    /// Billed, and cut before their usage was on record.
    cut_calls: u64,
    pub unreported_calls: u64,
    pub billed_tokens: u64,
    pub counted_tokens: u64,
}

impl Evidence {
    pub fn judge(mut self) -> Verdict {
        let mut verdict = Verdict { tool_runs: self.tool_runs.len(), ..Verdict::default() };
        let stored: HashMap<_, _> =
            self.agents.iter().flat_map(|books| &books.tasks).map(|task| (&task.id, task)).collect();
        for seen in &self.acknowledged {
            verdict.findings.extend(match stored.get(&seen.id) {
                None => Some(format!("task {} was acknowledged and is lost", seen.id)),
                Some(now) => (*now != seen).then(|| format!("an ending changed from {seen:?} to {now:?}")),
            });
        }
        for books in &self.agents {
            for task in &books.tasks {
                let cuts = self.broken_connections.iter().filter(|at| task.lived_through(**at)).count();
                verdict.match_calls(task, &self.billed.remove(&task.id).unwrap_or_default(), cuts as u64);
            }
            verdict.match_totals(books);
        }
        verdict
            .findings
            .extend(self.billed.keys().map(|id| format!("task {id} was billed, and no store has it")));
        let mut runs = HashSet::new();
        let repeats = self.tool_runs.iter().filter(|run| !runs.insert(*run));
        verdict.findings.extend(repeats.map(|run| format!("a tool ran twice: {run}")));
        verdict
    }
}

impl Verdict {
    fn match_calls(&mut self, task: &Ending, billed: &[Billed], broken_connections: u64) {
        let (counted, missing): (Vec<&Billed>, Vec<_>) =
            billed.iter().partition(|call| task.output & 1 << call.number != 0);
        let sums = counted
            .iter()
            .fold((0, 0), |(input, output), call| (input + call.input, output + (1 << call.number)));
        // A stop cuts only the task's last call, perhaps before the provider has seen it.
        let was_stopped = task.is_interrupted || task.state == "CANCELED";
        let last = billed.iter().map(|call| call.number).max();
        let broken = missing.iter().filter(|call| call.was_broken).count() as u64;
        let unexplained =
            missing.iter().filter(|call| !(call.was_broken || (was_stopped && Some(call.number) == last)));
        let most = broken + u64::from(was_stopped) + broken_connections;
        if sums != (task.input, task.output)
            || unexplained.count() as u64 > broken_connections
            || !(missing.len() as u64..=most).contains(&task.unreported)
            || task.state == "WORKING"
        {
            self.findings.push(format!("{task:?} does not match its bill: {billed:?}"));
        }
        self.tasks += 1;
        self.interrupted += usize::from(task.is_interrupted);
        self.billed_calls += billed.len();
        self.cut_calls += missing.len() as u64;
        self.billed_tokens += billed.iter().map(|call| call.input + (1 << call.number)).sum::<u64>();
    }

    fn match_totals(&mut self, Books { agent, tasks, usage, recorded }: &Books) {
        let count = |value: &Value| value.as_u64().unwrap_or(0);
        let ended = tasks.iter().filter(|task| task.state != "INPUT_REQUIRED").count() as u64;
        let tokens = count(&usage["totalTokens"]);
        for (what, shown, due) in [
            ("tokens", tokens, tasks.iter().map(|task| task.input + task.output).sum()),
            (
                "unreported calls",
                count(&usage["unreportedCalls"]),
                tasks.iter().map(|task| task.unreported).sum(),
            ),
            ("tasks", usage["tasks"].as_object().unwrap().values().map(count).sum(), ended),
        ] {
            let (gap, side) = (shown.abs_diff(due), if shown > due { "more" } else { "fewer" });
            self.findings.extend(
                (gap > 0).then(|| format!("{agent}'s status counts {gap} {what} {side} than its tasks have")),
            );
        }
        self.findings.extend(
            (*recorded != tokens)
                .then(|| format!("{agent}'s records have {recorded} tokens, and its status {tokens}")),
        );
        self.counted_tokens += tokens;
        self.unreported_calls += count(&usage["unreportedCalls"]);
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "{} tasks, children included, of which {} were interrupted; {} tool runs",
            self.tasks, self.interrupted, self.tool_runs
        )?;
        writeln!(
            out,
            "{} calls were billed; {} of them were cut, and {} calls are unreported",
            self.billed_calls, self.cut_calls, self.unreported_calls
        )?;
        writeln!(out, "{} tokens were billed, and status has {}", self.billed_tokens, self.counted_tokens)?;
        writeln!(out, "{} findings", self.findings.len())?;
        self.findings.iter().take(FINDINGS_SHOWN_MAX).try_for_each(|finding| writeln!(out, "  {finding}"))
    }
}
