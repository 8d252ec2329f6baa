//! What Cardinal adds to a team's own image: in front of an agent, and in front of a stdio server.

use std::time::{Duration, Instant};

use futures::future::join_all;
use serde_json::json;

use crate::{
    load::answer,
    measure::{cpu_ms, ms_since, private_mib, row, table},
    support::{
        client::state,
        image::{Hosted, report_that},
        tool_pods::{STDIO_SERVER, ToolPods},
    },
};

const ROUNDS: usize = 5;
/// For the allocator to give back what the start took.
const SETTLING: Duration = Duration::from_secs(3);

/// The CPU that these processes take for each job, and how long a job takes, in each round.
async fn rounds(processes: &[u32], jobs: usize, at_once: usize, job: impl AsyncFn()) -> (Vec<f64>, Vec<f64>) {
    let cpu = || processes.iter().map(|process| cpu_ms(*process)).sum::<f64>();
    let (mut cpus, mut times) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let (before, started) = (cpu(), Instant::now());
        join_all((0..at_once).map(async |_| {
            for _ in 0..jobs / at_once {
                job().await
            }
        }))
        .await;
        cpus.push((cpu() - before) / jobs as f64);
        times.push(ms_since(started) * at_once as f64 / jobs as f64);
    }
    (cpus, times)
}

pub async fn run() {
    table(&["In front of an image", "Cardinal's processes"]);
    let (agent, reply) = (Hosted::plain().await, answer(20));
    agent.provider.under_load(move |_| reply.clone());
    report_that(&agent, |report| report["problem"].is_null()).await;
    let process = agent.process.child.id();
    tokio::time::sleep(SETTLING).await;
    row("An idle agent, MiB", &[private_mib(process)]);
    let (long, many) = (
        format!("call say {}", "word ".repeat(8000)),
        "call say ".repeat(20),
    );
    for (name, words, jobs, at_once) in [
        ("A task of one call, alone", "call say", 400, 1),
        ("A task of one call, 16 at once", "call say", 1600, 16),
        ("A task of one call with 40 KB, 16 at once", &long, 320, 16),
        ("A task of 20 calls, 16 at once", &many, 160, 16),
    ] {
        let (cpus, times) = rounds(&[process], jobs, at_once, async || {
            assert_eq!(state(&agent.send(words).await), "COMPLETED")
        })
        .await;
        row(&format!("{name}: CPU, ms"), &cpus);
        if at_once == 1 {
            row(&format!("{name}: time, ms"), &times);
        }
        agent.image.with(|books| *books = Default::default());
    }
    assert_eq!(agent.usage().await["totalTokens"], agent.provider.billed_tokens());

    let pods = ToolPods::start(json!({"command": ["server"]})).await;
    let mut supervisor = pods.supervise(&["python3", STDIO_SERVER]);
    let (controller, processes) = (pods.controller(), [pods.front.child.id(), supervisor.child.id()]);
    report_that(&controller, |report| report["problem"].is_null()).await;
    tokio::time::sleep(SETTLING).await;
    row(
        "An idle stdio ToolServer, MiB",
        &[processes.map(private_mib).iter().sum()],
    );
    let token = pods
        .pod
        .issuer
        .token("default:helper", "tools.cardinal.dev/default/tools");
    for (name, bytes) in [
        ("A small tool call", 20),
        ("A tool call of 40 KB each way", 40_000),
    ] {
        let params = json!({"name": "echo", "arguments": {"words": "a".repeat(bytes)}});
        let request = || {
            controller
                .http
                .post(format!("{}/mcp", controller.url))
                .header("x-cardinal-token", &token)
        };
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).to_string();
        let call = async || {
            assert!(
                request()
                    .body(body.clone())
                    .send()
                    .await
                    .unwrap()
                    .bytes()
                    .await
                    .unwrap()
                    .len()
                    > bytes + 60
            )
        };
        row(
            &format!("{name}: CPU, ms"),
            &rounds(&processes, 500, 1, call).await.0,
        );
    }
    supervisor.stop().await;
}
