//! Compares the agents' books with the provider's bill, call by call.

use std::{
    collections::{HashMap, HashSet},
    fmt,
};

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::model::{Billed, LARGE_ROUNDS};
use crate::support::{BUDGET, REASON, USAGE, client::state};

const FINDINGS_SHOWN_MAX: usize = 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Ending {
    pub id: String,
    state: String,
    at: Timestamp,
    is_interrupted: bool,
    /// What its ending says.
    why: String,
    input: u64,
    output: u64,
    unreported: u64,
    /// What budgets were charged, for its children too.
    charged: u64,
    children: u64,
    is_out_of_time: bool,
}

impl Ending {
    pub fn of(task: &Value) -> Self {
        let count = |name: &str| task["metadata"][USAGE][name].as_u64().unwrap_or(0);
        let incurred = |pointer| {
            task["metadata"][BUDGET]["incurred"]
                .pointer(pointer)
                .and_then(Value::as_u64)
        };
        let reported = incurred("/tokens/input").unwrap_or(0) + incurred("/tokens/output").unwrap_or(0);
        Self {
            charged: incurred("/charged/tokens").unwrap_or(reported),
            children: incurred("/delegations").unwrap_or(0),
            why: task["status"]["message"]["parts"][0]["text"]
                .as_str()
                .unwrap_or_default()
                .into(),
            is_out_of_time: task["metadata"][REASON] == "BudgetExceeded",
            id: task["id"].as_str().unwrap().into(),
            state: state(task).into(),
            at: task["status"]["timestamp"].as_str().unwrap().parse().unwrap(),
            is_interrupted: task["metadata"][REASON] == "Interrupted",
            input: count("inputTokens"),
            output: count("outputTokens"),
            unreported: count("unreportedCalls"),
        }
    }

    /// A task's id holds the time at which it began. Its clock may have been wrong, which the provider's is not.
    fn lived_through(&self, (from, to): (Timestamp, Timestamp), billed: &[Billed]) -> bool {
        let (seconds, nanoseconds) = uuid::Uuid::parse_str(&self.id)
            .unwrap()
            .get_timestamp()
            .unwrap()
            .to_unix();
        let (began, slack) = (
            Timestamp::new(seconds as i64, nanoseconds as i32).unwrap(),
            SignedDuration::from_secs(1),
        );
        let times = || billed.iter().map(|call| call.at).chain([began, self.at]);
        times().any(|at| at - slack <= to) && times().any(|at| from <= at + slack)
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
    pub crashes: Vec<(Timestamp, Timestamp)>,
}

#[derive(Default)]
pub struct Verdict {
    pub findings: Vec<String>,
    tasks: usize,
    interrupted: usize,
    pub large: usize,
    charged_for_cuts: u64,
    billed_for_cuts: u64,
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
        let mut verdict = Verdict {
            tool_runs: self.tool_runs.len(),
            ..Verdict::default()
        };
        let stored: HashMap<_, _> = self
            .agents
            .iter()
            .flat_map(|books| &books.tasks)
            .map(|task| (&task.id, task))
            .collect();
        for seen in &self.acknowledged {
            verdict.findings.extend(match stored.get(&seen.id) {
                None => Some(format!("task {} was acknowledged and is lost", seen.id)),
                Some(now) => (*now != seen).then(|| format!("an ending changed from {seen:?} to {now:?}")),
            });
        }
        for books in &self.agents {
            for task in &books.tasks {
                let billed = self.billed.remove(&task.id).unwrap_or_default();
                let met = |faults: &[(Timestamp, Timestamp)]| {
                    faults
                        .iter()
                        .filter(|at| task.lived_through(**at, &billed))
                        .count() as u64
                };
                let crashes = met(&self.crashes);
                if task.is_interrupted && !(crashes >= 3 && task.why.contains("3 crashes")) {
                    verdict.findings.push(format!("a pod's stopping failed {task:?}"));
                }
                verdict.match_calls(task, &billed, met(&self.broken_connections) + crashes);
            }
            verdict.match_totals(books);
        }
        verdict.findings.extend(
            self.billed
                .keys()
                .map(|id| format!("task {id} was billed, and no store has it")),
        );
        let (children, parents): (Vec<_>, Vec<_>) = self
            .agents
            .iter()
            .partition(|books| books.agent.starts_with("child"));
        let begun: usize = children.iter().map(|books| books.tasks.len()).sum();
        let accounted_for: u64 = parents
            .iter()
            .flat_map(|books| &books.tasks)
            .map(|task| task.children)
            .sum();
        if begun as u64 > accounted_for {
            verdict.findings.push(format!(
                "{begun} children were started, and their parents know of {accounted_for}"
            ));
        }
        let mut runs = HashSet::new();
        let repeats = self.tool_runs.iter().filter(|run| !runs.insert(*run));
        verdict
            .findings
            .extend(repeats.map(|run| format!("a tool ran twice: {run}")));
        verdict
    }
}

impl Verdict {
    fn match_calls(&mut self, task: &Ending, billed: &[Billed], cuts: u64) {
        // A cancel or a deadline cuts only the task's last call, perhaps before the provider has seen it.
        let was_stopped = task.is_interrupted || task.is_out_of_time || task.state == "CANCELED";
        let (broken, mut whole): (Vec<Billed>, Vec<_>) = billed.iter().partition(|call| call.was_broken);
        whole.sort_by_key(|call| call.number);
        let counted = (task.input, task.output);
        let but_last = whole.split_last().filter(|_| was_stopped).map(|(_, rest)| rest);
        let missing = fewest_missing(&whole, counted, cuts)
            .or_else(|| Some(1 + fewest_missing(but_last?, counted, cuts)?))
            .map(|missing| missing + broken.len() as u64);
        let most = broken.len() as u64 + u64::from(was_stopped) + cuts;
        if !missing.is_some_and(|missing| (missing..=most).contains(&task.unreported))
            || task.state == "WORKING"
        {
            self.findings
                .push(format!("{task:?} does not match its bill: {billed:?}"));
        }
        let tokens = billed.iter().map(|call| call.input + call.output).sum::<u64>();
        if task.charged < tokens {
            self.findings
                .push(format!("{task:?} was charged less than its bill: {billed:?}"));
        }
        if task.children == 0 {
            self.billed_for_cuts += tokens.saturating_sub(task.input + task.output);
            self.charged_for_cuts += task.charged.saturating_sub(task.input + task.output);
        }
        self.tasks += 1;
        self.interrupted += usize::from(task.is_interrupted);
        self.large += usize::from(whole.len() > LARGE_ROUNDS);
        self.billed_calls += billed.len();
        self.cut_calls += missing.unwrap_or(0);
        self.billed_tokens += tokens;
    }

    fn match_totals(
        &mut self,
        Books {
            agent,
            tasks,
            usage,
            recorded,
        }: &Books,
    ) {
        let count = |value: &Value| value.as_u64().unwrap_or(0);
        let ended = tasks.iter().filter(|task| task.state != "INPUT_REQUIRED").count() as u64;
        let tokens = count(&usage["totalTokens"]);
        for (what, shown, due) in [
            (
                "tokens",
                tokens,
                tasks.iter().map(|task| task.input + task.output).sum(),
            ),
            (
                "unreported calls",
                count(&usage["unreportedCalls"]),
                tasks.iter().map(|task| task.unreported).sum(),
            ),
            (
                "tasks",
                usage["tasks"].as_object().unwrap().values().map(count).sum(),
                ended,
            ),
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

/// How many of `calls`, up to `most`, must be left out for the rest to have this input and output.
fn fewest_missing(calls: &[Billed], (input, output): (u64, u64), most: u64) -> Option<u64> {
    let Some((first, rest)) = calls.split_first() else {
        return (input + output == 0).then_some(0);
    };
    let with = input
        .checked_sub(first.input)
        .zip(output.checked_sub(first.output));
    let without = most
        .checked_sub(1)
        .and_then(|most| fewest_missing(rest, (input, output), most));
    with.and_then(|left| fewest_missing(rest, left, most))
        .into_iter()
        .chain(without.map(|it| it + 1))
        .min()
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "{} tasks, children included, of which {} failed at their third crash and {} read 20 listings; {} tool runs",
            self.tasks, self.interrupted, self.large, self.tool_runs
        )?;
        writeln!(
            out,
            "{} calls were billed; {} of them were cut, and {} calls are unreported",
            self.billed_calls, self.cut_calls, self.unreported_calls
        )?;
        writeln!(
            out,
            "{} tokens were billed, and status has {}",
            self.billed_tokens, self.counted_tokens
        )?;
        writeln!(
            out,
            "cut calls of tasks with no child were billed {} tokens, and charged {}",
            self.billed_for_cuts, self.charged_for_cuts
        )?;
        writeln!(out, "{} findings", self.findings.len())?;
        self.findings
            .iter()
            .take(FINDINGS_SHOWN_MAX)
            .try_for_each(|finding| writeln!(out, "  {finding}"))
    }
}
