//! How well budgets hold: against a real tokenizer, and over random delegation trees.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use crate::{
    measure::table,
    support::{
        BUDGET,
        client::message,
        mcp::Mcp,
        process::{Laptop, Process},
        provider::{Api, Reply, Step, call, text},
        trees,
    },
};

const BUDGETS: [u64; 3] = [5000, 20_000, 100_000];

/// Counts a request's input with the real model's tokenizer.
#[derive(Clone)]
struct Tokenizer(Arc<Mutex<Process>>);

impl Tokenizer {
    fn start() -> Self {
        let tools = std::env::var("CARDINAL_TOOLS").expect("this needs the tokenizer; use `make bench`");
        let mut python = Command::new(format!("{tools}/venv/bin/python"));
        python
            .args(["benches/count_tokens.py", &format!("{tools}/smol/tokenizer.json")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        Self(Arc::new(Mutex::new(Process::adopt(python.spawn().unwrap()))))
    }

    fn count(&self, request: &Value) -> u64 {
        let (child, mut line) = (&mut self.0.lock().unwrap().child, String::new());
        writeln!(child.stdin.as_mut().unwrap(), "{request}").unwrap();
        BufReader::new(child.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        line.trim().parse().unwrap()
    }

    /// About this many tokens of `corpus`, from the `part`th place in it.
    fn excerpt(&self, corpus: &str, tokens: u64, part: usize) -> String {
        let all = self.count(&json!({"messages": [{"role": "user", "content": corpus}]}));
        let length = (corpus.chars().count() as u64 * tokens / all) as usize;
        corpus.chars().cycle().skip(part * length).take(length).collect()
    }
}

/// The share of each budget that was used, when a model reads `parts` of text, the first as the
/// question and the rest as tool results, and then writes until it is stopped.
async fn used(tokenizer: &Tokenizer, budget: u64, parts: Vec<String>) -> f64 {
    let server = Mcp::start(&["read"]).await;
    let spec = if parts.len() > 1 {
        json!({"tools": [{"server": {"name": "tools"}}]})
    } else {
        json!({})
    };
    let agent = Laptop::with(
        Api::OpenAI,
        json!({"maxTokens": 1_000_000}),
        spec,
        &[server.resource("tools", json!({}))],
    )
    .await;
    server.with(|books| books.readings = parts[1..].iter().cloned().collect());
    let (tokenizer, rounds) = (tokenizer.clone(), parts.len());
    agent.provider.answer_with(move |body| {
        let request: Value = serde_json::from_slice(body).unwrap();
        let (input, limit) = (tokenizer.count(&request), request["max_tokens"].as_u64().unwrap());
        match request["messages"].as_array().unwrap().len() / 2 < rounds {
            true => Reply::of([call(0, "read", json!({})), Step::Stop("tool_calls"), Step::Close])
                .billing(input, limit.min(14)),
            false => Reply::of([text("On and on"), Step::Stop("length"), Step::Close]).billing(input, limit),
        }
    });
    let mut params = message(&parts[0]);
    params["metadata"] = json!({BUDGET: {"budget": {"tokens": {"limit": budget}}}});
    agent.send_with(params).await;
    agent.provider.billed_tokens() as f64 / budget as f64
}

pub async fn tokenizer() {
    let read = |paths: &[&str]| {
        paths
            .iter()
            .map(|path| std::fs::read_to_string(path).unwrap())
            .collect::<String>()
    };
    let corpora = [
        ("English", read(&["LICENSE", "docs/architecture.md"])),
        (
            "Code",
            read(&[
                "src/model/attempt.rs",
                "scripts/cluster",
                "benches/count_tokens.py",
            ]),
        ),
        (
            "JSON",
            read(&["tests/data/usage-vectors.json", "tests/data/triage-card.json"]),
        ),
        ("Dutch", read(&["benches/data/dutch.txt"])),
        ("Finnish", read(&["benches/data/finnish.txt"])),
        ("Chinese", read(&["benches/data/chinese.txt"])),
    ];
    let tokenizer = Tokenizer::start();
    table(&[
        "Text",
        "Worst overshoot",
        "Unused: question 10%",
        "Unused: question 25%",
        "Unused: question 50%",
        "Unused: four tool results of 3%",
    ]);
    for (name, corpus) in corpora {
        let (mut overshoot, mut cells) = (0f64, Vec::new());
        for (percent, parts) in [(10, 1), (25, 1), (50, 1), (3, 5)] {
            let mut unused = 0f64;
            for budget in BUDGETS {
                let parts = (0..parts)
                    .map(|part| tokenizer.excerpt(&corpus, budget * percent / 100, part))
                    .collect();
                let used = used(&tokenizer, budget, parts).await;
                (overshoot, unused) = (overshoot.max(used - 1.0), unused.max(1.0 - used));
            }
            cells.push(format!("{:.1}%", unused * 100.0));
        }
        println!("| {name} | {:.1}% | {} |", overshoot * 100.0, cells.join(" | "));
    }
}

pub async fn trees() {
    let tally = trees::run(10_000).await;
    table(&[
        "Exact",
        "Marked as an estimate",
        "Delegations",
        "Deepest",
        "Pauses",
        "Canceled",
        "Out of budget",
    ]);
    let trees::Tally {
        exact,
        estimated,
        delegations,
        deepest,
        pauses,
        canceled,
        out_of_budget,
    } = tally;
    println!(
        "| {exact} | {estimated} | {delegations} | {deepest} | {pauses} | {canceled} | {out_of_budget} |"
    );
}
