//! Tasks through `cardinal serve` as a pod runs it: tokens checked, every commit fsynced.

use std::{cell::RefCell, io::Write, time::Instant};

use serde_json::{Value, json};

use crate::{
    measure::{cpu_ms, figure, ms_since, percentile, row, spread, table},
    support::{
        agent,
        client::{Client, follow_up, message, state},
        process::{Pod, Process, scratch_dir},
        provider::{Api, Provider, Reply, Step, text},
    },
};

const ROUNDS: usize = 3;

pub struct Rig {
    pub provider: Provider,
    pub process: Process,
    pub client: Client,
    pub pod: Pod,
}

pub fn answer(chunks: usize) -> Reply {
    Reply::of(
        std::iter::repeat_n(text("word "), chunks)
            .chain([Step::Stop("stop"), Step::Close])
            .collect::<Vec<_>>(),
    )
}

impl Rig {
    pub async fn start(api: Api, chunks: usize, spec: Value, others: &[Value]) -> Self {
        let provider = Provider::start().await;
        let reply = answer(chunks);
        provider.under_load(move |_| reply.clone());
        let model = provider.model(api, json!({"pricing": {"inputPerMillion": 3, "outputPerMillion": 15}}));
        let pod = Pod::prepare(&[&[model, agent("helper", spec)], others].concat()).await;
        let (process, client) = pod.serve().await;
        Self { provider, process, client, pod }
    }

    /// Runs `work` `count` times over `clients` connections, in several rounds, and prints a row.
    /// `work` gives the time to the first token, if there is one.
    pub async fn measure(
        &self,
        name: &str,
        clients: usize,
        count: usize,
        work: impl AsyncFn(usize) -> Option<f64>,
    ) {
        let (mut rates, mut cpus) = (Vec::new(), Vec::new());
        let (latencies, first_tokens) = (RefCell::new(Vec::new()), RefCell::new(Vec::new()));
        for round in 0..ROUNDS {
            let numbers = RefCell::new(round * count..(round + 1) * count);
            let client = async |_| {
                while let Some(number) = { numbers.borrow_mut().next() } {
                    let sent = Instant::now();
                    let first_token = work(number).await;
                    first_tokens.borrow_mut().extend(first_token);
                    latencies.borrow_mut().push(ms_since(sent));
                }
            };
            let (started, cpu_before) = (Instant::now(), cpu_ms(self.process.child.id()));
            futures::future::join_all((0..clients).map(client)).await;
            rates.push(count as f64 / started.elapsed().as_secs_f64());
            cpus.push((cpu_ms(self.process.child.id()) - cpu_before) / count as f64);
        }
        assert_eq!(self.client.usage().await["totalTokens"], self.provider.billed_tokens());
        let at = |samples: &RefCell<Vec<f64>>, share| match samples.borrow().as_slice() {
            [] => String::new(),
            samples => figure(percentile(samples, share)),
        };
        let (median, tail, first) = (at(&latencies, 0.5), at(&latencies, 0.99), at(&first_tokens, 0.5));
        println!(
            "| {name} | {clients} | {} | {} | {median} | {tail} | {first} |",
            spread(&rates),
            spread(&cpus)
        );
    }

    /// Streams a task and checks that every chunk and the ending arrived.
    pub async fn stream(&self, params: Value, chunks: usize) -> Option<f64> {
        let sent = Instant::now();
        let mut response = self.client.request("SendStreamingMessage", params).send().await.unwrap();
        let (mut body, mut first_token) = (String::new(), None);
        while let Some(bytes) = response.chunk().await.unwrap() {
            let received = String::from_utf8_lossy(&bytes);
            if first_token.is_none() && received.contains("artifactUpdate") {
                first_token = Some(ms_since(sent));
            }
            body += &received;
        }
        assert!(
            body.matches("\"word \"").count() == chunks && body.contains("TASK_STATE_COMPLETED"),
            "{body}"
        );
        first_token
    }
}

pub async fn run() {
    table(&["Work", "Clients", "Per second", "CPU ms each", "Median ms", "p99 ms", "First token ms"]);
    let large = "A long report. ".repeat(70_000);
    for (name, chunks, question, clients, count) in [
        ("Stream, 20 chunks", 20, "Hi", 1, 500),
        ("Stream, 20 chunks", 20, "Hi", 256, 5000),
        ("Stream, 2,000 chunks", 2000, "Hi", 32, 128),
        ("Stream, 1 MB prompt", 20, &large, 8, 64),
    ] {
        let rig = Rig::start(Api::OpenAI, chunks, json!({}), &[]).await;
        rig.measure(name, clients, count, async |_| rig.stream(message(question), chunks).await).await;
    }

    let rig = Rig::start(Api::OpenAI, 20, json!({}), &[]).await;
    let ids = RefCell::new(Vec::new());
    let send = async |_| {
        let task = rig.client.send("Hi").await;
        assert_eq!(state(&task), "COMPLETED");
        ids.borrow_mut().push(task["id"].clone());
        None
    };
    rig.measure("Blocking send, 20 chunks", 256, 5000, send).await;
    let ids = ids.into_inner();
    let get = async |number: usize| {
        assert_eq!(state(&rig.client.task(&ids[number * 7919 % ids.len()]).await), "COMPLETED");
        None
    };
    rig.measure("GetTask, 15,000 stored", 16, 5000, get).await;
    let list = async |_| {
        assert_eq!(rig.client.result("ListTasks", json!({})).await["totalSize"], ids.len());
        None
    };
    rig.measure("ListTasks, 50 of 15,000", 1, 200, list).await;

    let conversation = async |_| {
        let first = rig.client.send("Hi").await;
        for _ in 1..199 {
            rig.client.send_with(follow_up(&first, "And then?")).await;
        }
        first
    };
    let long = futures::future::join_all((0..32 * ROUNDS).map(conversation)).await;
    rig.measure("A conversation's 200th turn", 32, 32, async |number| {
        rig.stream(follow_up(&long[number], "Go on"), 20).await
    })
    .await;

    table(&["Floor", "ms"]);
    row("One 4 KiB write and fsync on this disk", &fsyncs());
}

fn fsyncs() -> Vec<f64> {
    let dir = scratch_dir();
    let mut file = std::fs::File::create(dir.path().join("probe")).unwrap();
    let once = |_| {
        let started = Instant::now();
        file.write_all(&[1; 4096]).unwrap();
        file.sync_data().unwrap();
        ms_since(started)
    };
    (0..200).map(once).collect()
}
