//! The audit's provider. Call N of a task is billed 2^N tokens of output, so a task's usage shows
//! exactly which of its calls were counted, and how often.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::provider::{Provider, Reply, Step, call, text};

#[derive(Clone, Copy, Debug)]
pub struct Billed {
    pub number: u32,
    pub input: u64,
    /// Whether the provider broke the stream before its usage.
    pub was_broken: bool,
}

#[derive(Clone, Default)]
pub struct Bill {
    calls: Arc<Mutex<HashMap<String, Vec<Billed>>>>,
    is_failing: Arc<AtomicBool>,
}

impl Bill {
    pub fn keep(provider: &Provider, seed: u64) -> Self {
        let (bill, luck) = (Self::default(), Mutex::new(Rng::with_seed(seed)));
        let kept = bill.clone();
        provider.under_load_with_headers(move |headers, body| {
            let [task, number] =
                ["x-cardinal-task", "x-cardinal-call"].map(|name| headers[name].to_str().unwrap());
            let (number, mut luck): (u32, _) = (number.parse().unwrap(), luck.lock().unwrap());
            let mishap = if kept.is_failing.load(Relaxed) { luck.u8(..200) } else { u8::MAX };
            if mishap < 2 {
                return Reply::refusal([429, 503][usize::from(mishap)], json!("busy"));
            }
            let mut steps = reply(&serde_json::from_slice(body).unwrap(), &format!("{task}/{number}"));
            let was_broken = mishap < 4;
            if was_broken {
                steps.truncate(usize::from(mishap - 2));
                steps.push(Step::Break);
            }
            let input = luck.u64(50..500);
            kept.calls.lock().unwrap().entry(task.into()).or_default().push(Billed {
                number,
                input,
                was_broken,
            });
            Reply::of(steps).billing(input, 1 << number)
        });
        bill
    }

    pub fn start_failing(&self) {
        self.is_failing.store(true, Relaxed);
    }

    pub fn calls(&self) -> HashMap<String, Vec<Billed>> {
        self.calls.lock().unwrap().clone()
    }
}

/// The question is a seed, and the system message names the child. `key` is the call's alone.
fn reply(request: &Value, key: &str) -> Vec<Step> {
    let messages = request["messages"].as_array().unwrap();
    let asked = messages.iter().rposition(|message| message["role"] == "user").unwrap();
    let round = messages[asked..].iter().filter(|message| message["role"] == "assistant").count();
    let mut rng = Rng::with_seed(
        messages[asked]["content"].as_str().unwrap().parse::<u64>().unwrap() * 3 + round as u64,
    );
    let child = messages[0]["content"].as_str().filter(|child| *child != "-");
    let mut steps = vec![text("Well."), Step::Sleep(Duration::from_millis(rng.u64(..40)))];
    let wants_tool = rng.u8(..100) < [45, 20, 0][round.min(2)];
    steps.extend(wants_tool.then(|| match (rng.u8(..10), child) {
        (0, _) => call(1, "ask_user", json!({"questions": [{"question": "Sure?"}]})),
        (1 | 2, _) => call(1, "guarded", json!({"key": key})),
        (3..=5, Some(child)) => call(1, child, json!({"request": rng.u32(..).to_string()})),
        _ => call(1, "echo", json!({"key": key})),
    }));
    steps.extend([Step::Stop(if wants_tool { "tool_calls" } else { "stop" }), Step::Close]);
    steps
}
