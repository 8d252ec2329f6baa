//! The audit's provider, which keeps a bill of every call.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::support::provider::{Provider, Reply, Step, call, text};

/// One question in this many is work of real size.
pub const LARGE_EVERY: u64 = 200;
pub const LARGE_ROUNDS: usize = 20;
pub const OUTPUT_TOKENS_MAX: u64 = 5;
const LISTING_BYTES: usize = 40_000;

#[derive(Clone, Copy, Debug)]
pub struct Billed {
    pub number: u32,
    pub at: Timestamp,
    pub input: u64,
    pub output: u64,
    /// Whether the provider broke the stream before its usage.
    pub was_broken: bool,
}

#[derive(Clone, Default)]
pub struct Bill {
    calls: Arc<Mutex<HashMap<String, Vec<Billed>>>>,
    /// `NAMESPACE/NAME`, by the task.
    spenders: Arc<Mutex<HashMap<String, String>>>,
    is_failing: Arc<AtomicBool>,
    is_out: Arc<AtomicBool>,
}

impl Bill {
    pub fn keep(provider: &Provider, seed: u64) -> Self {
        let (bill, luck) = (Self::default(), Mutex::new(Rng::with_seed(seed)));
        let kept = bill.clone();
        provider.under_load_with_headers(move |headers, body| {
            let [task, number] =
                ["x-cardinal-task", "x-cardinal-call"].map(|name| headers[name].to_str().unwrap());
            let (number, mut luck): (u32, _) = (number.parse().unwrap(), luck.lock().unwrap());
            let spender = headers["x-cardinal-agent"].to_str().unwrap();
            kept.spenders.lock().unwrap().insert(task.into(), spender.into());
            let enter = |input, output, was_broken| {
                let billed = Billed {
                    number,
                    at: Timestamp::now(),
                    input,
                    output,
                    was_broken,
                };
                kept.calls
                    .lock()
                    .unwrap()
                    .entry(task.into())
                    .or_default()
                    .push(billed);
            };
            if kept.is_out.load(Relaxed) {
                return match luck.u8(..4) {
                    0 => Reply::refusal(503, json!("down")),
                    1 => Reply::Page("text/html", "<html>"),
                    2 => Reply::Raw(b"data: {\"error\": {\"type\": \"overloaded_error\"}}\n\n".into()),
                    _ => {
                        enter(0, 0, true);
                        Reply::Raw(Vec::new())
                    }
                };
            }
            let mishap = if kept.is_failing.load(Relaxed) {
                luck.u8(..200)
            } else {
                u8::MAX
            };
            if mishap < 2 {
                return Reply::refusal([429, 503][usize::from(mishap)], json!("busy"));
            }
            let request: Value = serde_json::from_slice(body).unwrap();
            let mut steps = reply(&request, task);
            let was_broken = mishap < 4;
            if was_broken {
                steps.truncate(usize::from(mishap - 2));
                steps.push(Step::Break);
            }
            // No token is shorter than a byte, and "Well." is all that a call which is cut has written.
            let said = request["messages"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(|it| it["content"].as_str());
            let (input, output) = (
                200 + said.map(|text| text.len() as u64 + 4).sum::<u64>(),
                luck.u64(1..=OUTPUT_TOKENS_MAX),
            );
            enter(input, output, was_broken);
            Reply::of(steps).billing(input, output)
        });
        bill
    }

    pub fn start_failing(&self) {
        self.is_failing.store(true, Relaxed);
    }

    pub fn set_outage(&self, is_out: bool) {
        self.is_out.store(is_out, Relaxed);
    }

    pub fn spenders(&self) -> HashMap<String, String> {
        self.spenders.lock().unwrap().clone()
    }

    pub fn calls(&self) -> HashMap<String, Vec<Billed>> {
        self.calls.lock().unwrap().clone()
    }
}

/// The question is a seed, and the system message names the child. A call that is asked again names the same tool run.
fn reply(request: &Value, task: &str) -> Vec<Step> {
    let messages = request["messages"].as_array().unwrap();
    let asked = messages
        .iter()
        .rposition(|message| message["role"] == "user")
        .unwrap();
    let round = messages[asked..]
        .iter()
        .filter(|message| message["role"] == "assistant")
        .count();
    let seed: u64 = messages[asked]["content"].as_str().unwrap().parse().unwrap();
    let key = format!("{task}/{round}");
    let mut rng = Rng::with_seed(seed * 3 + round as u64);
    let child = messages[0]["content"].as_str().filter(|child| *child != "-");
    let mut steps = vec![text("Well."), Step::Sleep(Duration::from_millis(rng.u64(..40)))];
    if seed.is_multiple_of(LARGE_EVERY) && round < LARGE_ROUNDS {
        steps.extend([
            call(1, "list", json!({"key": key, "bytes": LISTING_BYTES})),
            Step::Stop("tool_calls"),
            Step::Close,
        ]);
        return steps;
    }
    let wants_tool = rng.u8(..100) < [45, 20, 0][round.min(2)];
    steps.extend(wants_tool.then(|| match (rng.u8(..10), child) {
        (0, _) => call(1, "ask_user", json!({"questions": [{"question": "Sure?"}]})),
        (1 | 2, _) => call(1, "guarded", json!({"key": key})),
        (3..=5, Some(child)) => call(1, child, json!({"request": rng.u32(..).to_string()})),
        _ => call(1, "echo", json!({"key": key})),
    }));
    steps.extend([
        Step::Stop(if wants_tool { "tool_calls" } else { "stop" }),
        Step::Close,
    ]);
    steps
}
