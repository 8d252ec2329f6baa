//! What a user waits for on real pods.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{
    commands,
    measure::{ms_since, row, table},
    support::{
        agent,
        client::{Client, message, state},
        cluster::Namespace,
    },
};

const ROUNDS: usize = 5;

/// Polls far more often than the tests do, for up to a minute.
async fn until(mut check: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !check().await {
        assert!(started.elapsed() < Duration::from_secs(60));
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

async fn answers(client: &Client) -> bool {
    let request = client.request("SendMessage", message("Hi")).timeout(Duration::from_millis(200));
    let Ok(response) = request.send().await else { return false };
    response
        .json::<Value>()
        .await
        .is_ok_and(|reply| reply["result"].is_object() && state(&reply["result"]["task"]) == "COMPLETED")
}

pub async fn run() {
    let namespace = Namespace::with_helper("bench", json!({})).await;
    let helper = namespace.client("helper").await;
    let (mut applies, mut edits, mut scrapes) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let name = format!("agent-{round}");
        let token = namespace.token("default", &format!("cardinal.dev/bench/{name}")).await;
        let client = Client::new(&format!("http://{name}.bench.svc:8080")).with_token(token);
        let started = Instant::now();
        namespace.apply(&[agent(&name, json!({}))]).await;
        until(async || answers(&client).await).await;
        applies.push(ms_since(started));

        let (prompt, started) = (format!("Prompt {round}"), Instant::now());
        namespace.patch(&format!("agent/{name}"), json!({"spec": {"systemMessage": prompt}})).await;
        until(async || {
            answers(&client).await
                && namespace.provider.last_request().body["messages"][0]["content"] == prompt
        })
        .await;
        edits.push(ms_since(started));

        tokio::time::sleep(Duration::from_secs(5)).await;
        helper.send("Hi").await;
        let started = Instant::now();
        namespace
            .kubectl(&format!("wait agent/helper --for=jsonpath={{.status.summary.tasks}}={}", round + 1))
            .await;
        scrapes.push(ms_since(started));
    }
    table(&["On the cluster, kubectl's own time included", "ms"]);
    row("`kubectl apply` to first answer, with a new volume", &applies);
    row("Prompt edit to first answer with it", &edits);
    row("A task's end to `status.usage`", &scrapes);
    commands::time(
        "`cardinal chat`, with its token and port-forward",
        &["chat", "-n", "bench", "helper", "Hi"],
        "",
    )
    .await;
}
