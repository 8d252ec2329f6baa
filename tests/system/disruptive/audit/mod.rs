//! The audit: mixed tasks run through faults on both stores, while the provider keeps its own bill.
//! `AUDIT_TASKS`, `AUDIT_FAULTS` and `AUDIT_SEED` size it.

mod callers;
mod faults;
mod judge;
mod model;
mod sharing;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use cardinal::bundle::paths;
use futures::{StreamExt, future::join_all, stream};
use serde_json::{Value, json};

use self::{callers::Callers, faults::Faults, judge::Evidence, model::Bill};
use crate::support::{
    agent,
    client::Client,
    clock::Clock,
    cluster::{NODE, Namespace, private_memory_mib},
    eventually,
    mcp::Mcp,
    postgres::{Postgres, storage},
    proxy::Relay,
    secret,
};

/// Each Agent's name, its replicas on PostgreSQL, and its child. The first four are called.
const AGENTS: [(&str, u64, Option<&str>); 6] = [
    ("on-volume", 0, Some("child-on-database")),
    ("on-database", 3, Some("child-on-volume")),
    ("spared-on-volume", 0, None),
    ("spared-on-database", 1, None),
    ("child-on-volume", 0, None),
    ("child-on-database", 2, None),
];
const CALLED: usize = 4;
const QUIET_TASKS: u64 = 200;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// What was seen while the tasks ran.
#[derive(Default)]
struct Watch {
    highest: BTreeMap<String, [u64; 3]>,
    findings: BTreeSet<String>,
    /// In MiB, for the controller and the agents that no fault kills.
    memory: BTreeMap<&'static str, Vec<f64>>,
}

impl Watch {
    async fn look(&mut self, namespace: &Namespace) {
        let output = namespace
            .try_kubectl(
                &[
                    "get",
                    "agents,pods",
                    "--all-namespaces",
                    "-o",
                    "json",
                    "--request-timeout=3s",
                ],
                "",
            )
            .await;
        let list: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        for object in list["items"].as_array().into_iter().flatten() {
            let (name, status) = (object["metadata"]["name"].as_str().unwrap(), &object["status"]);
            if status["containerStatuses"].to_string().contains("OOMKilled") {
                self.findings.insert(format!("{name} ran out of memory"));
            }
            if object["kind"] == "Agent" {
                let counts = [
                    &status["usage"]["totalTokens"],
                    &status["usage"]["unreportedCalls"],
                    &status["summary"]["tasks"],
                ];
                let counts = counts.map(|count| count.as_u64().unwrap_or(0));
                let before = self.highest.insert(name.into(), counts).unwrap_or_default();
                if before.iter().zip(counts).any(|(before, now)| now < *before) {
                    self.findings
                        .insert(format!("{name}'s totals fell from {before:?} to {counts:?}"));
                }
            } else if let Some(watched) = ["cardinal", AGENTS[2].0, AGENTS[3].0]
                .into_iter()
                .find(|it| name.starts_with(it))
            {
                let memory = private_memory_mib(object).await;
                self.memory.entry(watched).or_default().extend(memory);
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs a cluster of its own; `make test` and `make audit` run it"]
async fn the_books_balance_through_faults_and_the_audit_catches_what_is_planted() {
    let (tasks, fault_count, seed) = (
        setting("AUDIT_TASKS", 1500),
        setting("AUDIT_FAULTS", 14),
        setting("AUDIT_SEED", 1),
    );
    let (namespace, database, tools) = (
        Namespace::create("audit").await,
        Postgres::on(NODE).await,
        Mcp::on(NODE, &["echo", "guarded", "list"]).await,
    );
    let (to_provider, to_database) = (
        Relay::on(NODE, &namespace.provider.url).await,
        Relay::on(NODE, &database.address).await,
    );
    let bill = Bill::keep(&namespace.provider, seed);
    let url = database
        .url("team")
        .replace(&database.address, to_database.address());
    let mut objects = vec![
        namespace.model(json!({"baseUrl": format!("{}/v1", to_provider.url), "tagRequests": true})),
        tools.resource("tools", json!({})),
        secret("database", "uri", &url),
    ];
    for (name, replicas, child) in AGENTS {
        let mut tools = vec![json!({"server": {"name": "tools", "requireApproval": ["guarded"]}})];
        tools.extend(child.map(|child| json!({"agent": {"name": child}})));
        let (storage, replicas) = if replicas > 0 {
            (storage(), replicas)
        } else {
            (json!({}), 1)
        };
        let spec = json!({"systemMessage": child.unwrap_or("-"), "tools": tools, "askUser": true, "storage": storage, "deployment": {"replicas": replicas}});
        objects.push(agent(name, spec));
    }
    namespace.apply(&objects).await;
    namespace
        .kubectl("wait --for=condition=Ready agents --all --timeout=300s")
        .await;
    let mut clocks = Vec::new();
    for (name, ..) in AGENTS.iter().filter(|(_, replicas, _)| *replicas == 0) {
        clocks.push(Clock::install(namespace.volume(name).await.as_ref()).await);
        let env =
            Clock::env(paths::DATA_DIR.as_ref()).map(|(name, value)| json!({"name": name, "value": value}));
        namespace
            .patch(
                &format!("agent/{name}"),
                json!({"spec": {"deployment": {"env": env}}}),
            )
            .await;
    }
    for (name, ..) in AGENTS {
        namespace.ready(name).await;
    }
    let mut admins = Vec::new();
    for (name, ..) in AGENTS {
        let token = namespace
            .kubectl(&format!(
                "create token {name} --duration 8h --audience cardinal.dev/audit/{name}/admin"
            ))
            .await;
        admins.push(namespace.client(name).await.with_token(token.trim().to_owned()));
    }
    let callers = Callers::new(&admins[..CALLED], seed);
    let exposed = AGENTS
        .iter()
        .map(|(name, ..)| *name)
        .filter(|name| !name.starts_with("spared"));
    let faults = Faults::new(
        (&namespace, exposed.collect()),
        database,
        bill.clone(),
        clocks,
        to_provider,
        to_database,
        seed,
    );
    let watch = RefCell::new(Watch::default());
    let gather = async || Evidence {
        agents: join_all(
            AGENTS
                .iter()
                .zip(&admins)
                .map(|((name, ..), admin)| books(&namespace, name, admin)),
        )
        .await,
        billed: bill.calls(),
        acknowledged: callers.endings(),
        tool_runs: tools.with(|books| {
            books
                .runs
                .iter()
                .map(|(_, arguments)| arguments.to_string())
                .collect()
        }),
        broken_connections: faults.broken_connections(),
        crashes: faults.crashes(),
    };

    callers.run(0..QUIET_TASKS, false, |_| true).await;
    let quiet = gather().await.judge();
    assert!(
        quiet.findings.is_empty()
            && quiet.billed_tokens == quiet.counted_tokens
            && quiet.unreported_calls == 0,
        "{quiet}"
    );

    bill.start_failing();
    let (started, struck, is_over) = (Instant::now(), Cell::new(0), Cell::new(false));
    // Tasks and faults keep pace with each other.
    let may_start = |number: u64| (number - QUIET_TASKS) * fault_count <= (struck.get() + 1) * tasks;
    let work = async {
        let strike = async |fault: u64| {
            eventually("the tasks", async || {
                (callers.begun().saturating_sub(QUIET_TASKS) * fault_count >= fault * tasks + tasks / 2)
                    .then_some(())
            })
            .await;
            let mending = faults.strike(fault).await;
            struck.set(fault + 1);
            Some(mending)
        };
        let all_faults = stream::iter(0..fault_count)
            .filter_map(strike)
            .for_each_concurrent(None, |mending| mending);
        tokio::join!(
            callers.run(QUIET_TASKS..QUIET_TASKS + tasks, true, may_start),
            all_faults
        );
        is_over.set(true);
    };
    let watching = async {
        let mut seen = Watch::default();
        while !is_over.get() {
            seen.look(&namespace).await;
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        watch.replace(seen);
    };
    tokio::join!(work, watching);
    let (mut verdict, watch) = (gather().await.judge(), watch.take());
    verdict.findings.extend(watch.findings);
    println!(
        "\n{tasks} tasks were sent in {} s, through these faults: {:?}\n{verdict}",
        started.elapsed().as_secs(),
        faults.tally()
    );
    for (name, samples) in &watch.memory {
        // A large task comes and goes, so the least is what shows a leak.
        let least = |samples: &[f64]| samples.iter().copied().fold(f64::MAX, f64::min);
        let quarters: Vec<_> = samples.chunks(samples.len().div_ceil(4)).map(least).collect();
        let peak = samples.iter().copied().fold(0.0, f64::max);
        println!("{name} had at most {peak:.1} MiB, and in each quarter of the run at least {quarters:.1?}");
        assert!(
            quarters[quarters.len() - 1] <= quarters[1] * 1.25 + 8.0,
            "its memory grows"
        );
    }
    assert!(verdict.findings.is_empty() && verdict.large > 0);

    let schema = "\"cardinal_audit_on-database\"";
    let count_twice =
        "jsonb_set(it, '{models,0,totalTokens}', to_jsonb((it #>> '{models,0,totalTokens}')::bigint + 110))";
    let plants = [
        (
            format!(
                "UPDATE {schema}.store SET totals = (SELECT {count_twice}::text FROM CAST(totals AS jsonb) AS it)"
            ),
            "counts 110 tokens more",
        ),
        (
            format!(
                "DELETE FROM {schema}.tasks WHERE id = '{}'",
                callers.one_task_of(1)
            ),
            "was acknowledged and is lost",
        ),
    ];
    for (plant, expected) in plants {
        faults.database().await.sql(&plant).await;
        admins[1].send("0").await;
        let findings = gather().await.judge().findings;
        println!("with a fault planted, the audit finds: {findings:?}");
        assert!(findings.iter().any(|finding| finding.contains(expected)));
    }
    namespace.kubectl("delete agents --all").await;
}

/// An agent's tasks, its `status.usage` and the sum of its records, once nothing works and status has caught up.
async fn books(namespace: &Namespace, name: &str, admin: &Client) -> judge::Books {
    let list = async |params: Value| {
        let attempt = async || {
            Some(
                admin
                    .request("ListTasks", params.clone())
                    .send()
                    .await
                    .ok()?
                    .json::<Value>()
                    .await
                    .ok()?
                    .get_mut("result")?
                    .take(),
            )
        };
        eventually("a listing", attempt).await
    };
    let working = json!({"status": "TASK_STATE_WORKING", "pageSize": 1});
    let mut quiet_looks = 0;
    // A parent that is being wound up may yet cancel a paused child.
    eventually(&format!("{name} to have no working task"), async || {
        quiet_looks = if list(working.clone()).await["totalSize"] == 0 {
            quiet_looks + 1
        } else {
            0
        };
        (quiet_looks > 2).then_some(())
    })
    .await;
    let (mut tasks, mut token) = (Vec::new(), json!(""));
    loop {
        let mut page = list(json!({"pageSize": 100, "historyLength": 0, "pageToken": token})).await;
        tasks.extend(page["tasks"].as_array().unwrap().iter().map(judge::Ending::of));
        token = page["nextPageToken"].take();
        if token == "" {
            break;
        }
    }
    let in_store = admin.usage().await;
    let status = namespace
        .until(&format!("agent/{name}"), |agent| {
            agent["status"]["usage"]["tasks"] == in_store["tasks"]
        })
        .await;
    let tokens_in = async |kind: &str| {
        let records = namespace
            .get(&format!("{kind} -l cardinal.dev/agent={name}"))
            .await;
        let totals = records["items"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| &it["spec"]["total"]);
        totals
            .filter_map(|total| total["totalTokens"].as_u64())
            .sum::<u64>()
    };
    let recorded = tokens_in("clusterusagerecords").await;
    assert_eq!(tokens_in("usagerecords").await, recorded, "{name}'s two records");
    judge::Books {
        agent: name.into(),
        tasks,
        usage: status["status"]["usage"].clone(),
        recorded,
    }
}
