//! Each limit, tried on a pod that the kernel would kill for passing 192 MiB.

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::support::{
    agent,
    client::{Client, follow_up, last_update, message, state, status_text},
    cluster::{NODE, Namespace},
    mcp::Mcp,
    provider::{Gate, Reply, Step, text},
};

async fn capped(namespace: &Namespace, mut spec: Value, others: &[Value]) -> Client {
    spec["deployment"] = json!({"resources": {"limits": {"memory": "192Mi"}}});
    namespace.provider.under_load(|_| Reply::answer());
    let model = namespace.model(json!({"contextWindow": 10_000_000}));
    namespace
        .apply(&[&[model, agent("helper", spec)], others].concat())
        .await;
    namespace.ready("helper").await;
    namespace.client("helper").await
}

async fn assert_unharmed(namespace: &Namespace, client: &Client, after: &str) {
    let pod = namespace.pod("helper").await;
    let container = &pod["status"]["containerStatuses"][0];
    assert!(
        container["restartCount"] == 0 && container["state"]["running"].is_object(),
        "{after}: {container}"
    );
    crate::support::eventually("room", async || {
        (client.status_of_send().await == 200).then_some(())
    })
    .await;
}

/// The HTTP statuses of this many such requests at once.
async fn statuses(client: &Client, count: usize, method: &str, params: impl Fn(usize) -> String) -> Vec<u16> {
    let send = async |number| {
        let body = format!(
            r#"{{"jsonrpc": "2.0", "id": 7, "method": "{method}", "params": {}}}"#,
            params(number)
        );
        let Ok(response) = client.request(method, Value::Null).body(body).send().await else {
            return 0;
        };
        let status = response.status().as_u16();
        response.bytes().await.map_or(0, |_| status)
    };
    join_all((0..count).map(send)).await
}

/// An agent whose every answer is 30 MB of JSON, or 3 MB that is dense with objects.
async fn flooding_agent() -> String {
    let listener = tokio::net::TcpListener::bind((NODE, 0)).await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let interface = json!({"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"});
    let card =
        axum::Json(json!({"name": "child", "description": "Floods.", "supportedInterfaces": [interface]}));
    let parts = [
        format!(r#"{{"text": "{}"}}"#, "x".repeat(30 << 20)),
        format!(r#"{{"data": [{}0]}}"#, r#"{"a":0},"#.repeat(400_000)),
    ];
    let replies = parts.map(|part| {
        bytes::Bytes::from(format!(
            r#"{{"jsonrpc": "2.0", "id": 1, "result": {}}}"#,
            with_part(0, &part)
        ))
    });
    let reply = async move |request: String| {
        let refusal = r#"{"jsonrpc": "2.0", "id": 1, "error": {"code": -32601, "message": "unknown"}}"#;
        let body = if request.contains("SendMessage") {
            replies[fastrand::usize(..2)].clone()
        } else {
            refusal.into()
        };
        ([("content-type", "application/json")], body)
    };
    let router = axum::Router::new()
        .route("/", axum::routing::post(reply))
        .fallback(card);
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

fn with_part(number: usize, part: &str) -> String {
    format!(
        r#"{{"message": {{"messageId": "{number}-{}", "role": "ROLE_USER", "parts": [{part}]}}}}"#,
        part.len()
    )
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn large_dense_and_deep_requests_and_stalled_readers_cannot_exhaust_memory() {
    let namespace = Namespace::create("requests").await;
    let client = capped(&namespace, json!({}), &[]).await;
    let words = |bytes: usize| format!(r#"{{"text": "{}"}}"#, "word ".repeat(bytes / 5));
    let dense = format!(r#"{{"data": [{}0]}}"#, r#"{"a":0},"#.repeat(500_000));
    for (what, part, count, allowed) in [
        ("too large", words(9 << 20), 4, &[413, 0][..]),
        ("large", words(4 << 20), 60, &[200, 503]),
        ("dense", dense, 8, &[413, 503]),
        (
            "deep",
            format!(r#"{{"data": {}}}"#, "[".repeat(100_000)),
            8,
            &[200, 413, 503],
        ),
    ] {
        let statuses = statuses(&client, count, "SendMessage", |number| with_part(number, &part)).await;
        assert!(
            statuses.iter().all(|status| allowed.contains(status)),
            "{what}: {statuses:?}"
        );
        assert_unharmed(&namespace, &client, what).await;
    }

    let large = client.send(&"word ".repeat(800_000)).await;
    let (id, next) = (json!({"id": large["id"]}).to_string(), |_| {
        follow_up(&large, "More").to_string()
    });
    assert!(
        statuses(&client, 60, "SendMessage", next)
            .await
            .iter()
            .all(|status| [200, 503].contains(status))
    );
    assert!(
        statuses(&client, 60, "ListTasks", |_| "{}".into())
            .await
            .iter()
            .all(|status| [200, 503].contains(status))
    );
    let request = format!(r#"{{"jsonrpc": "2.0", "id": 7, "method": "GetTask", "params": {id}}}"#);
    let stall = async |_| {
        let mut socket = tokio::net::TcpStream::connect(client.url.trim_start_matches("http://"))
            .await
            .unwrap();
        let (token, length) = (client.token.as_ref().unwrap(), request.len());
        let head = format!(
            "POST / HTTP/1.1\r\nHost: a\r\nA2A-Version: 1.0\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}"
        );
        socket
            .write_all(format!("{head}\r\n\r\n{request}").as_bytes())
            .await
            .unwrap();
        socket
    };
    let stalled = join_all((0..100).map(stall)).await;
    for socket in &stalled {
        // The agent has begun to answer it, or has hung up.
        let _ = socket.peek(&mut [0]).await;
    }
    assert_unharmed(&namespace, &client, "stalled readers").await;
    namespace.kubectl("delete agent helper").await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn endless_replies_of_providers_tools_and_children_cannot_exhaust_memory() {
    let (namespace, server) = (
        Namespace::create("replies").await,
        Mcp::on(NODE, &["huge", "vast", "dense"]).await,
    );
    let tools =
        json!([{"server": {"name": "tools"}}, {"agent": {"name": "child", "url": flooding_agent().await}}]);
    let client = capped(
        &namespace,
        json!({"tools": tools}),
        &[server.resource("tools", json!({}))],
    )
    .await;
    let chunk = |bytes| text(&"x".repeat(bytes));
    for (what, steps) in [
        ("an endless event", vec![chunk(5 << 20)]),
        ("an endless reply", vec![chunk(256 << 10); 80]),
    ] {
        namespace.provider.script(std::iter::repeat_n(
            Reply::of([steps, vec![Step::Close]].concat()),
            12,
        ));
        let params = |_| {
            let mut params = message("Hi");
            params["configuration"] = json!({"returnImmediately": true});
            client.rpc("SendMessage", params)
        };
        for accepted in join_all((0..12).map(params))
            .await
            .iter()
            .filter(|it| it["error"].is_null())
        {
            // A read that finds no room is refused, or broken off if it has begun. A crash shows in the pod.
            let get = async || {
                let request = client.request("GetTask", json!({"id": accepted["result"]["task"]["id"]}));
                Some(request.send().await.ok()?.json::<Value>().await.ok()?["result"].take())
            };
            let ended = crate::support::eventually("its end", async || {
                get().await.filter(|it| it.is_object() && state(it) != "WORKING")
            })
            .await;
            assert!(
                ["larger than", "more than", "memory"]
                    .iter()
                    .any(|words| status_text(&ended).contains(words)),
                "{}",
                status_text(&ended)
            );
        }
        namespace.provider.clear_script();
        assert_unharmed(&namespace, &client, what).await;
    }
    for (tool, count) in [("huge", 60), ("vast", 12), ("dense", 2), ("child", 8)] {
        namespace
            .provider
            .script([Reply::calls(&vec![(tool, json!({"request": "Go"})); count])]);
        let task = client.send("Hi").await;
        assert_eq!(state(&task), "COMPLETED", "{tool}: {}", task["status"]);
        assert_unharmed(&namespace, &client, tool).await;
    }
    namespace.kubectl("delete agent helper").await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn ten_times_the_concurrency_limit_is_refused_and_every_accepted_task_ends() {
    let (namespace, gate) = (Namespace::create("crowd").await, Gate::new());
    let client = capped(&namespace, json!({"maxRunningTasks": 50}), &[]).await;
    let held = Reply::held(&gate);
    namespace.provider.under_load(move |_| held.clone());
    let responses =
        join_all((0..500).map(|_| client.request("SendStreamingMessage", message("Hi")).send())).await;
    let (accepted, refused): (Vec<_>, Vec<_>) =
        responses.into_iter().flatten().partition(|it| it.status() == 200);
    assert_eq!((accepted.len(), refused.len()), (50, 450));
    assert!(
        refused
            .iter()
            .all(|it| it.status() == 503 && it.headers().contains_key("retry-after"))
    );

    // With that limit lifted, it is memory that bounds them.
    namespace
        .patch("agent/helper", json!({"spec": {"maxRunningTasks": null}}))
        .await;
    namespace.ready("helper").await;
    let mut streams = Vec::new();
    while streams.len() < 5000
        && let Some(stream) = client.try_open("SendStreamingMessage", message("Hi")).await
    {
        streams.push(stream);
    }
    assert!((300..5000).contains(&streams.len()), "{}", streams.len());
    let tasks = streams.len() as u64 + 50;
    gate.cancel();
    for stream in streams {
        assert_eq!(state(last_update(&stream.rest().await)), "COMPLETED");
    }
    assert_eq!(
        namespace.usage_after("helper", tasks).await["tasks"]["completed"],
        tasks
    );
    assert_unharmed(&namespace, &client, "a crowd").await;
    namespace.kubectl("delete agent helper").await;
}
