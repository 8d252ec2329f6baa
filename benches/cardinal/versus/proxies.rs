//! A shared model's proxy beside TensorZero's gateway, each with a cap on, and beside a bare pass-through.

use std::process::Command;

use bytes::Bytes;
use serde_json::{Value, json};

use super::tensorzero;
use crate::{
    load::{Samples, answer, read_stream},
    measure::{private_mib, table, versus_row},
    rig::priced,
    support::{
        client::Client,
        listings::listing,
        process::{Process, scratch_dir},
        provider::{Api, Reply},
        shared_model::{SharedModel, chat},
    },
};

const ROUNDS: usize = 3;

/// Its name, the chunks of its stream if it has one, its earlier tool rounds, its clients, and its calls in a round.
type Work = (&'static str, Option<usize>, usize, usize, usize);
const WORKS: [Work; 5] = [
    ("A stream of 20 chunks, 64 clients", Some(20), 0, 64, 6000),
    ("A stream of 20 chunks, one client", Some(20), 0, 1, 150),
    ("A stream of 2,000 chunks, 64 clients", Some(2000), 0, 64, 192),
    (
        "A stream after 20 rounds of 40 KB, 40 tools, 16 clients",
        Some(20),
        20,
        16,
        320,
    ),
    ("A whole reply, 64 clients", None, 0, 64, 6000),
];

struct Contender {
    client: Client,
    path: &'static str,
    pids: Vec<u32>,
    samples: Samples,
    memory: Vec<f64>,
    idle_memory: Vec<f64>,
}

impl Contender {
    fn new(client: Client, path: &'static str, processes: &[&Process]) -> Self {
        let pids = processes.iter().map(|process| process.child.id()).collect();
        Self {
            client,
            path,
            pids,
            samples: Samples::default(),
            memory: Vec::new(),
            idle_memory: Vec::new(),
        }
    }

    fn mib(&self) -> f64 {
        self.pids.iter().copied().map(private_mib).sum()
    }

    async fn add_round(&mut self, (_, chunks, _, clients, calls): Work, body: &Bytes) {
        let Client { http, url, token } = &self.client;
        let call = async |_| {
            let request = http
                .post(format!("{url}{}", self.path))
                .header("content-type", "application/json");
            let request = request
                .bearer_auth(token.as_deref().unwrap_or("none"))
                .body(body.clone());
            read_stream(
                request,
                chunks.unwrap_or(0),
                chunks.map_or("Hello, world.", |_| "[DONE]"),
            )
            .await
        };
        self.samples.add_round(&self.pids, clients, 0..calls, call).await;
        self.memory.push(self.mib());
    }
}

fn request((_, chunks, rounds, ..): Work) -> Bytes {
    let mut request =
        chat(json!({"model": tensorzero::MODEL, "stream": chunks.is_some(), "max_tokens": 4096}));
    for round in 0..rounds {
        let id = format!("call_{round}");
        let call = json!({"id": id, "type": "function", "function": {"name": "tool_0", "arguments": "{}"}});
        let result = json!({"role": "tool", "tool_call_id": id, "content": listing(&id, 40_000)});
        request["messages"]
            .as_array_mut()
            .unwrap()
            .extend([json!({"role": "assistant", "tool_calls": [call]}), result]);
    }
    if rounds > 0 {
        let parameters = json!({"type": "object", "properties": {"namespace": {"type": "string"}, "selector": {"type": "string"}}});
        let tool = |number| json!({"type": "function", "function": {"name": format!("tool_{number}"), "description": "Lists things. ".repeat(20), "parameters": parameters}});
        request["tools"] = (0..40).map(tool).collect::<Value>();
    }
    request.to_string().into()
}

/// `peer` is a Python that has TensorZero, and Valkey's server.
pub async fn run(peer: Option<(String, String)>, only: &str) {
    let mut results = Vec::new();
    for work in WORKS.into_iter().filter(|work| work.0.contains(only)) {
        let mut spec = priced();
        spec["perNamespace"] = json!({"callsPerMinute": 100_000_000});
        let (ours, dir) = (SharedModel::start(Api::OpenAI, spec).await, scratch_dir());
        ours.grant(900_000_000_000).await;
        let reply = work.1.map_or(Reply::whole(Api::OpenAI), answer);
        ours.provider.under_load(move |_| reply.clone());
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["pass-through", &ours.provider.url]);
        let (mut floor, mut theirs) = (Process::of(command, dir.path()), Vec::new());
        let mut contenders = vec![
            Contender::new(
                ours.caller("capped:app"),
                "/v1/chat/completions",
                &[&ours.process],
            ),
            Contender::new(Client::new(&floor.url().await), "/", &[&floor]),
        ];
        if let Some((python, valkey)) = &peer {
            theirs = tensorzero::serve(python, valkey, dir.path(), &ours.provider.url).await;
            contenders.push(Contender::new(
                Client::new(&theirs[0].url().await),
                tensorzero::PATH,
                &[&theirs[0], &theirs[1]],
            ));
        }
        let body = request(work);
        contenders.iter_mut().for_each(|it| it.idle_memory.push(it.mib()));
        for _ in 0..ROUNDS {
            for contender in &mut contenders {
                contender.add_round(work, &body).await;
            }
        }
        assert_eq!(
            ours.usage().await["totalTokens"],
            ours.provider.billed_tokens() / contenders.len() as u64
        );
        drop(theirs);
        results.push((work.0, contenders));
    }
    type Figures = fn(&Contender) -> &[f64];
    let tables: [(&str, Figures, bool); 3] = [
        ("CPU ms a call", |it| &it.samples.cpus, false),
        ("Calls a second", |it| &it.samples.rates, true),
        ("MiB after a round", |it| &it.memory, false),
    ];
    for (title, figures, is_more_better) in tables {
        table(&[title, "Cardinal", "TensorZero", "Cardinal's lead", "Pass-through"]);
        for (name, contenders) in &results {
            versus_row(
                name,
                [0, 2, 1].map(|index| contenders.get(index).map_or(&[][..], figures)),
                is_more_better,
            );
        }
    }
    let idle = |index: usize| {
        Vec::from_iter(
            results
                .iter()
                .filter_map(|(_, all)| all.get(index))
                .flat_map(|it| it.idle_memory.clone()),
        )
    };
    versus_row("Before any call", [&idle(0), &idle(2), &idle(1)], false);
}
