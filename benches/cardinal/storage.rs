//! What a task of real size takes in the store, and what replicas serve across a network.

use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    load::{Samples, answer, stream},
    measure::{figure, percentile, ratio, spread, table},
    rig::priced,
    support::{
        agent,
        client::{Client, message, state},
        listings::read_listings,
        mcp::Mcp,
        postgres::{Postgres, storage},
        process::{Laptop, Pod, Process},
        provider::{Api, Provider},
        proxy::Distance,
    },
};

const ROUND_TRIP: Duration = Duration::from_millis(2);
const ROUNDS: usize = 5;

pub async fn size() {
    table(&["Results of one task", "Their size, KB", "Stored, KB", "Part"]);
    for (rounds, bytes) in [(20, 39_000), (20, 3_900), (200, 39_000)] {
        let server = Mcp::start(&["pods"]).await;
        let limits = json!({"tokens": 1_000_000_000, "modelCalls": 300});
        let spec = json!({"tools": [{"server": {"name": "tools"}}], "budget": {"perTask": limits}});
        let mut agent = Laptop::with(
            Api::OpenAI,
            json!({"tagRequests": true}),
            spec,
            &[server.resource("tools", json!({}))],
        )
        .await;
        read_listings(&agent.provider, "pods", rounds, 1, bytes);
        let (empty, tasks) = (agent.stored_bytes().await, 400 / rounds);
        for _ in 0..tasks {
            assert_eq!(state(&agent.send("Hi").await), "COMPLETED");
        }
        let stored = f64::from(agent.stored_bytes().await - empty) / tasks as f64;
        let whole = (rounds * bytes) as f64;
        println!(
            "| {rounds} of {} KB | {} | {} | {} |",
            bytes as f64 / 1000.0,
            figure(whole / 1000.0),
            figure(stored / 1000.0),
            figure(stored / whole)
        );
    }
}

/// Replicas of one Agent, each with a reader of its reports, as the controller is.
struct Fleet {
    provider: Provider,
    replicas: Vec<(Process, Client)>,
    _pod: Pod,
}

impl Fleet {
    async fn start(url: &str, count: usize, budget: &Value) -> Self {
        let (provider, reply) = (Provider::start().await, answer(20));
        provider.under_load(move |_| reply.clone());
        let mut storage = storage();
        storage["postgres"]["schema"] = format!("fleet_{}", fastrand::u32(..)).into();
        let pod = Pod::prepare(&[
            provider.model(Api::OpenAI, priced()),
            agent("helper", json!({"storage": storage, "budget": budget})),
        ])
        .await;
        pod.mount("secrets/database/uri", url);
        let replicas = join_all((0..count).map(|_| pod.serve())).await;
        for (_, client) in &replicas {
            client.usage().await;
            let mut reports = client.get("/report").await;
            tokio::spawn(async move { while let Ok(Some(_)) = reports.chunk().await {} });
        }
        Self {
            provider,
            replicas,
            _pod: pod,
        }
    }

    /// Each client keeps to one replica, as a connection through a Service does.
    async fn add_round(&self, samples: &mut Samples, clients: usize) {
        let pids: Vec<_> = self
            .replicas
            .iter()
            .map(|(process, _)| process.child.id())
            .collect();
        let idle = std::cell::RefCell::new((0..clients).collect::<Vec<_>>());
        let work = async |_| {
            let client = idle.borrow_mut().pop().unwrap();
            let first_token = stream(&self.replicas[client % self.replicas.len()].1, message("Hi"), 20).await;
            idle.borrow_mut().push(client);
            first_token
        };
        samples
            .add_round(&pids, clients, 0..500 + 20 * clients, work)
            .await;
    }
}

pub async fn replicas() {
    let server = Postgres::on("127.0.0.1").await;
    let distance = Distance::to(&server.address, ROUND_TRIP);
    let url = server.url("team").replace(&server.address, &distance.address);
    let caps = [
        ("no cap", json!({})),
        ("a month's cap", json!({"perMonth": {"cost": "1000000"}})),
    ];
    table(&["Tasks a second", "One replica", "Ten replicas", "Ten ÷ one"]);
    for (name, budget) in &caps {
        let fleets = [
            Fleet::start(&url, 1, budget).await,
            Fleet::start(&url, 10, budget).await,
        ];
        for clients in [10, 30, 100] {
            let mut samples = [Samples::default(), Samples::default()];
            for _ in 0..ROUNDS {
                for (fleet, samples) in fleets.iter().zip(&mut samples) {
                    fleet.add_round(samples, clients).await;
                }
            }
            let [one, ten] = samples.map(|samples| samples.rates);
            println!(
                "| {clients} clients, {name} | {} | {} | {} |",
                spread(&one),
                spread(&ten),
                ratio(&ten, &one)
            );
        }
        for fleet in &fleets {
            assert_eq!(
                fleet.replicas[0].1.usage().await["totalTokens"],
                fleet.provider.billed_tokens()
            );
        }
    }
    table(&["One replica, one client", "Round trips a task, median"]);
    for (name, budget) in &caps {
        let (fleet, mut counts) = (Fleet::start(&url, 1, budget).await, Vec::new());
        for _ in 0..200 {
            let before = distance.round_trips();
            stream(&fleet.replicas[0].1, message("Hi"), 20).await;
            counts.push((distance.round_trips() - before) as f64);
        }
        println!("| With {name} | {} |", percentile(&counts, 0.5));
    }
}
