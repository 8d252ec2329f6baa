//! Work of real size, on pods that the kernel would kill for passing a small limit.

use futures::future::join_all;
use serde_json::{Value, json};

use crate::support::{
    agent,
    client::{Client, last_update, message, state},
    cluster::{NODE, Namespace, kill_container},
    eventually,
    listings::{listing, read_listings},
    mcp::Mcp,
    provider::{Gate, Reply, Step, text},
};

async fn start(namespace: &Namespace, resources: Value, reference: Value, server: &Mcp) -> Client {
    let model = namespace.model(json!({"contextWindow": 200_000, "tagRequests": true}));
    let spec = json!({"deployment": {"resources": resources}, "tools": [{"server": reference}]});
    namespace
        .apply(&[model, server.resource("tools", json!({})), agent("helper", spec)])
        .await;
    namespace.ready("helper").await;
    namespace.client("helper").await
}

async fn with_limit(name: &str, limit: &str, server: &Mcp) -> (Namespace, Client) {
    let namespace = Namespace::create(name).await;
    let client = start(
        &namespace,
        json!({"limits": {"memory": limit}}),
        json!({"name": "tools"}),
        server,
    )
    .await;
    (namespace, client)
}

async fn finish(namespace: &Namespace, restarts: u64) {
    let container = namespace.pod("helper").await["status"]["containerStatuses"][0].take();
    assert!(
        container["restartCount"] == restarts && container["state"]["running"].is_object(),
        "{container}"
    );
    namespace.kubectl("delete agent helper").await;
}

/// How many of a task's results are a whole listing of this size.
fn whole_listings(task: &Value, bytes: usize) -> usize {
    let pods = |listing: &Value| listing["items"].as_array().map(Vec::len);
    let expected = pods(&listing("0-0", bytes).parse().unwrap());
    let parts = task["history"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|message| message["parts"].as_array().unwrap());
    parts
        .filter(|part| pods(&part["data"]["response"]) == expected)
        .count()
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_task_with_18_mb_of_results_ends_in_128_mib_and_one_cut_at_its_end_resumes_there() {
    let server = Mcp::on(NODE, &["list"]).await;
    let (namespace, client) = with_limit("long-task", "128Mi", &server).await;
    read_listings(&namespace.provider, "list", 30, 10, 59_000);
    let task = client.send("Hi").await;
    assert_eq!((state(&task), whole_listings(&task, 59_000)), ("COMPLETED", 300));

    let round = Reply::calls(&vec![("list", json!({"key": "0-0", "bytes": 59_000})); 10]);
    namespace.provider.script(
        vec![round; 30]
            .into_iter()
            .chain([Reply::held(&Gate::new()), Reply::answer()]),
    );
    let mut params = message("Hi");
    params["configuration"] = json!({"returnImmediately": true});
    let (before, id) = (
        namespace.provider.billed_tokens(),
        client.send_with(params).await["id"].take(),
    );
    eventually("its last call", async || {
        (namespace.provider.billed_tokens() == before + 31 * 110).then_some(())
    })
    .await;
    assert!(kill_container(&namespace.pod("helper").await, "KILL").await);
    assert_eq!(
        namespace.usage_after("helper", 2).await["totalTokens"],
        before + 31 * 110
    );
    let task = namespace.client("helper").await.task(&id).await;
    assert_eq!((state(&task), whole_listings(&task, 59_000)), ("COMPLETED", 300));
    finish(&namespace, 1).await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn forty_tasks_of_twenty_rounds_are_all_whole_in_192_mib() {
    let server = Mcp::on(NODE, &["list"]).await;
    let (namespace, client) = with_limit("many-tasks", "192Mi", &server).await;
    read_listings(&namespace.provider, "list", 20, 1, 39_000);
    let run = async |_| {
        let task = client.send("Hi").await;
        assert_eq!((state(&task), whole_listings(&task, 39_000)), ("COMPLETED", 20));
    };
    join_all((0..40).map(run)).await;
    assert_eq!(
        namespace.usage_after("helper", 40).await["totalTokens"],
        namespace.provider.billed_tokens()
    );
    finish(&namespace, 0).await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn every_long_stream_that_is_admitted_fits_the_limit_that_a_limit_range_gave() {
    let (namespace, gate) = (Namespace::create("long-streams").await, Gate::new());
    let range = json!({"limits": [{"type": "Container", "default": {"memory": "128Mi"}}]});
    namespace
        .apply(&[
            json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "small"}, "spec": range}),
        ])
        .await;
    let (requests, server) = (
        json!({"requests": {"memory": "32Mi"}}),
        Mcp::on(NODE, &["list"]).await,
    );
    let client = start(&namespace, requests, json!({"name": "tools"}), &server).await;
    let chunks = std::env::var("STREAM_CHUNKS").map_or(200, |count| count.parse().unwrap());
    let start = [text("Go"), Step::Wait(gate.clone())];
    let reply = Reply::of(
        [
            &start[..],
            &vec![text(&"word ".repeat(8000 / chunks)); chunks],
            &[Step::Stop("stop"), Step::Close],
        ]
        .concat(),
    );
    namespace.provider.under_load(move |_| reply.clone());
    let mut streams = Vec::new();
    while let Some(stream) = client.try_open("SendStreamingMessage", message("Hi")).await {
        streams.push(stream);
        assert!(streams.len() < 3000, "the limit is not known");
    }
    assert!(streams.len() >= 300, "{}", streams.len());
    println!("{} streams were admitted", streams.len());
    gate.cancel();
    // Nothing is read meanwhile, so the agent holds all that it has yet to send.
    let usage = namespace.usage_after("helper", streams.len() as u64).await;
    assert_eq!(
        usage["tasks"]["completed"],
        streams.len(),
        "{}",
        namespace.kubectl("logs deployment/helper --tail 10").await
    );
    for stream in streams.into_iter().step_by(50) {
        assert_eq!(state(last_update(&stream.rest().await)), "COMPLETED");
    }
    finish(&namespace, 0).await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_vast_list_of_tools_is_served_from_or_refused_at_its_limit() {
    let (namespace, server) = (Namespace::create("tool-lists").await, Mcp::on(NODE, &[]).await);
    let offer = |megabytes: usize| {
        server.with(|books| {
            (books.tools, books.description_bytes) = (
                (0..1000).map(|number| format!("tool{number}")).collect(),
                megabytes * 1000,
            );
            books.deployment += 1;
        })
    };
    offer(12);
    let reference = json!({"name": "tools", "toolNames": ["tool7"]});
    let client = start(
        &namespace,
        json!({"limits": {"memory": "128Mi"}}),
        reference,
        &server,
    )
    .await;
    namespace.provider.script([Reply::calls(&[("tool7", json!({}))])]);
    assert_eq!(
        (state(&client.send("Hi").await), server.ran().len()),
        ("COMPLETED", 1)
    );

    offer(59);
    namespace.kubectl("delete pods --all").await;
    let message = namespace.message_for("helper", "ToolServerUnavailable").await;
    assert!(message.contains("larger than 16777216 bytes"), "{message}");
    assert_eq!(
        state(&namespace.client("helper").await.send("Hi").await),
        "COMPLETED"
    );
    finish(&namespace, 0).await;
}
