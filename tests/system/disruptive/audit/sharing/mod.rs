//! The audit of shared models: Agents and plain workloads call them through faults, and one namespace is deleted.

mod judge;
mod teams;

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all, stream};
use serde_json::{Value, json};
use tokio::time::sleep;

use self::{judge::Books, teams::Team};
use super::{faults::Faults, model::Bill, setting};
use crate::support::{
    cluster::{NODE, Namespace},
    eventually,
    mcp::Mcp,
    postgres::{Postgres, storage},
    provider::Api,
    proxy::Relay,
    resource, secret,
    shared_model::shared_model,
};

const MODELS: [&str; 2] = ["lone", "replicated"];
/// The last is deleted and made again.
const TEAMS: [&str; 3] = ["wide", "narrow", "doomed"];
const CALLERS: u64 = 36;
const QUIET_TURNS: u64 = 120;
/// It comes before the API server is first killed.
const DELETION_AT_FAULT: u64 = 5;
/// For each turn of the run. The teams that are capped would spend about twice as much.
const CAPPED_TOKENS: u64 = 50;

#[tokio::test]
#[ignore = "needs a cluster of its own; `make test` and `make audit` run it"]
async fn each_billed_call_is_on_record_once_and_no_cap_is_passed() {
    let (turns, fault_count, seed) = (
        setting("AUDIT_TASKS", 1500),
        setting("AUDIT_FAULTS", 14),
        setting("AUDIT_SEED", 1),
    );
    let (system, database) = (
        Namespace::create("cardinal-system").await,
        Postgres::on(NODE).await,
    );
    let (to_provider, to_database) = (
        Relay::on(NODE, &system.provider.url).await,
        Relay::on(NODE, &database.address).await,
    );
    let (bill, tools) = (
        Bill::keep(&system.provider, seed),
        Mcp::on(NODE, &["echo", "guarded", "list"]).await,
    );
    let cap = turns * CAPPED_TOKENS;
    let model = |name, storage: Value, replicas: u64| {
        let limits = json!({"callsPerMinute": 100_000});
        let spec = json!({"maxTokens": 20, "tagRequests": true, "perNamespace": limits, "storage": storage, "deployment": {"replicas": replicas}});
        shared_model(name, Api::OpenAI, &to_provider.url, spec)
    };
    let cluster_budget = |name, selector: Value, tokens: u64| {
        resource(
            "ClusterBudget",
            name,
            json!({"namespaceSelector": selector, "perMonth": {"tokens": tokens}}),
            json!({}),
        )
    };
    system
        .apply(&[
            secret(
                "database",
                "uri",
                &database
                    .url("team")
                    .replace(&database.address, to_database.address()),
            ),
            model(MODELS[0], json!({}), 1),
            model(MODELS[1], storage(), 2),
            cluster_budget("company", json!({}), cap * 1000),
            cluster_budget(
                "doomed",
                json!({"matchLabels": {"kubernetes.io/metadata.name": "doomed"}}),
                cap,
            ),
        ])
        .await;
    let teams = join_all(TEAMS.map(|name| Team::found(name, tools.resource("tools", json!({}))))).await;
    teams[1].cap(cap).await;
    let faults = Faults::new(
        (&system, vec!["model.lone", "model.replicated"]),
        database,
        bill.clone(),
        Vec::new(),
        to_provider,
        to_database,
        seed,
    );

    let (next, allowed, is_over) = (Cell::new(0), Cell::new(QUIET_TURNS), Cell::new(true));
    let caller = async |number: u64| {
        while next.get() < allowed.get() || !is_over.get() {
            if next.get() >= allowed.get() {
                sleep(Duration::from_millis(20)).await;
                continue;
            }
            let rng = fastrand::Rng::with_seed(seed << 32 | next.replace(next.get() + 1));
            teams[number as usize % TEAMS.len()].take_turn(rng).await;
        }
    };
    let books = async || Books::gather(&system, &bill, &teams).await;
    join_all((0..CALLERS).map(caller)).await;
    let quiet = eventually("exact records", async || {
        Some(books().await).filter(Books::is_exact)
    })
    .await;
    assert!(quiet.findings().is_empty(), "{quiet}");

    bill.start_failing();
    is_over.set(false);
    let started = Instant::now();
    let strike = async |fault: u64| {
        let due = |halves: u64| QUIET_TURNS + turns * halves / (2 * fault_count);
        allowed.set(due(2 * fault + 2));
        eventually("the calls", async || {
            (next.get() >= due(2 * fault + 1)).then_some(())
        })
        .await;
        if fault == DELETION_AT_FAULT {
            teams[2].start_again().await;
        }
        Some(faults.strike(fault).await)
    };
    tokio::join!(join_all((0..CALLERS).map(caller)), async {
        stream::iter(0..fault_count)
            .filter_map(strike)
            .for_each_concurrent(None, |mending| mending)
            .await;
        is_over.set(true);
    });
    for team in &teams[1..] {
        team.spend_the_rest().await;
    }
    let took = started.elapsed();
    join_all(teams.iter().map(Team::delete_agents)).await;
    for model in MODELS {
        system
            .until(&format!("clustermodelconfig/{model}"), |it| {
                it["status"]["summary"]["running"].is_null()
            })
            .await;
    }
    // Their deletion waits until all that they know is on record.
    system
        .kubectl("delete clustermodelconfigs --all --timeout=200s")
        .await;
    let books = books().await;
    println!(
        "\n{turns} turns took {} s, through these faults: {:?}\n{books}",
        took.as_secs(),
        faults.tally()
    );
    assert_eq!(books.findings(), Vec::<String>::new());
    for team in &TEAMS[1..] {
        let billed = books.billed_to(team);
        println!("{team} was billed {billed} tokens under a cap of {cap}");
        assert!((cap / 2..=cap).contains(&billed));
    }
    system.kubectl("delete clusterbudgets --all").await;
}
