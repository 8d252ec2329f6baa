//! What a user does first.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{
    REASON, USAGE, agent,
    client::{Client, follow_up, last_update, state, status_text},
    cluster::{NODE, Namespace, condition},
    eventually,
    process::{CARDINAL, execute, stderr, stdout},
    provider::{Gate, Reply},
    proxy, resource, secret,
};

const OLLAMA: &str = "http://10.244.0.1:11434";

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn an_official_client_streams_from_a_real_model_and_kubectl_shows_the_servers_own_count() {
    let namespace = Namespace::create("real-model").await;
    let (url, heard) = proxy::watching(NODE, OLLAMA, Duration::from_secs(300)).await;
    let pricing = json!({"inputPerMillion": 1_000_000, "outputPerMillion": 1_000_000});
    let spec = json!({"provider": "OpenAI", "model": "smol", "baseUrl": format!("{url}/v1"), "temperature": 0, "maxTokens": 300});
    namespace
        .apply(&[
            resource("ModelConfig", "model", spec, json!({"pricing": pricing})),
            agent("helper", json!({})),
        ])
        .await;
    namespace
        .kubectl("wait --for=condition=Ready agent/helper --timeout=150s")
        .await;

    let client = namespace.client("helper").await;
    let question = "Answer in one sentence: what is the capital of France?";
    let output = execute(
        "python",
        &["tests/clients/python_client.py", &client.url, question],
        &client.token.unwrap(),
    )
    .await;
    let seen: Value = serde_json::from_str(&stdout(&output)).unwrap();
    assert_eq!(seen["state"], "TASK_STATE_COMPLETED", "{seen}");
    assert!(
        seen["chunks"].as_u64().unwrap() > 2 && seen["text"].as_str().unwrap().contains("Paris"),
        "{seen}"
    );
    assert_eq!(
        [&seen["listed"], &seen["unknownTask"]],
        [&json!(1), &json!("TaskNotFoundError")]
    );
    let chat = execute(CARDINAL, &["chat", "-n", &namespace.name, "helper", question], "").await;
    assert!(stdout(&chat).contains("Paris"));

    let heard = String::from_utf8_lossy(&heard.lock().unwrap()).into_owned();
    let total = regex::Regex::new(r#""total_tokens":(\d+)"#).unwrap();
    let bills: Vec<u64> = total
        .captures_iter(&heard)
        .map(|found| found[1].parse().unwrap())
        .collect();
    assert_eq!(bills.len(), 2);
    assert_eq!(
        [
            &seen["streamedUsage"]["totalTokens"],
            &seen["storedUsage"]["totalTokens"]
        ],
        [bills[0] as f64; 2]
    );
    assert!(stderr(&chat).contains(&format!("completed: {} tokens", bills[1])));
    namespace.usage_after("helper", 2).await;
    let table = namespace.kubectl("get agents").await;
    let cells: Vec<&str> = table.split_whitespace().collect();
    let sum = (bills[0] + bills[1]).to_string();
    assert_eq!(
        cells[..11],
        [
            "NAME",
            "READY",
            "STATUS",
            "MODEL",
            "TASKS",
            "RUNNING",
            "TOKENS",
            "COST",
            "UNREPORTED",
            "DEGRADED",
            "AGE"
        ]
    );
    assert_eq!(
        cells[11..20],
        ["helper", "True", "Serving", "smol", "2", &sum, &sum, "USD", "0"]
    );
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn the_output_limit_binds_on_both_of_ollamas_apis() {
    let namespace = Namespace::create("real-limit").await;
    for (name, provider, url) in [
        ("chat", "OpenAI", format!("{OLLAMA}/v1")),
        ("messages", "Anthropic", OLLAMA.into()),
    ] {
        let spec =
            json!({"provider": provider, "model": "smol", "baseUrl": url, "temperature": 0, "maxTokens": 6});
        namespace
            .apply(&[
                resource("ModelConfig", name, spec, json!({})),
                agent(name, json!({"modelConfig": name})),
            ])
            .await;
    }
    let mut totals = Vec::new();
    for name in ["chat", "messages"] {
        namespace.ready(name).await;
        let task = namespace
            .client(name)
            .await
            .send("Tell me a long story about the sea.")
            .await;
        assert_eq!(
            status_text(&task),
            "model output limit reached (max_tokens=6): the answer is incomplete"
        );
        totals.push(task["metadata"][USAGE].clone());
    }
    assert_eq!(totals[0], totals[1]);
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn edits_and_a_rotated_key_go_live_in_the_same_pod_and_suspend_stops_it() {
    let namespace = Namespace::create("edits").await;
    let model = namespace.model(json!({"apiKeySecretRef": {"name": "key", "key": "value"}}));
    namespace
        .apply(&[secret("key", "value", "first"), model, agent("helper", json!({}))])
        .await;
    namespace.ready("helper").await;
    let (client, pod, gate) = (
        namespace.client("helper").await,
        namespace.pod("helper").await,
        Gate::new(),
    );
    namespace.provider.script([Reply::held(&gate)]);
    let (_, running) = client.begin().await;

    namespace.apply(&[secret("key", "value", "second")]).await;
    namespace
        .patch("modelconfig/model", json!({"spec": {"maxTokens": 99}}))
        .await;
    namespace
        .patch(
            "agent/helper",
            json!({"spec": {"systemMessage": "Be kind.", "card": {"version": "2.0.0"}}}),
        )
        .await;
    namespace
        .kubectl("wait --for=condition=Ready agent/helper --timeout=150s")
        .await;
    client.send("Hi").await;
    let body = namespace.provider.last_request().body;
    assert_eq!(
        (&body["messages"][0]["content"], &body["max_tokens"]),
        (&json!("Be kind."), &json!(99))
    );
    assert_eq!(
        client
            .get("/.well-known/agent-card.json")
            .await
            .json::<Value>()
            .await
            .unwrap()["version"],
        "2.0.0"
    );
    eventually("the new key", async || {
        client.send("Hi").await;
        (namespace.provider.last_request().headers["authorization"] == "Bearer second").then_some(())
    })
    .await;
    gate.cancel();
    assert_eq!(state(last_update(&running.rest().await)), "COMPLETED");

    namespace.provider.script([Reply::held(&Gate::new())]);
    let (id, _running) = client.begin().await;
    namespace
        .patch("agent/helper", json!({"spec": {"suspend": true}}))
        .await;
    namespace
        .kubectl("wait --for=condition=Suspended agent/helper --timeout=150s")
        .await;
    assert_eq!(client.send("Hi").await["metadata"][REASON], "Suspended");
    assert_eq!(state(&client.ended(&id).await), "CANCELED");
    namespace
        .patch("agent/helper", json!({"spec": {"suspend": null}}))
        .await;
    assert!(condition(&namespace.ready("helper").await, "Suspended").is_null());
    assert_eq!(state(&client.send("Hi").await), "COMPLETED");

    let now = namespace.pod("helper").await;
    assert_eq!(now["metadata"]["uid"], pod["metadata"]["uid"]);
    assert_eq!(now["status"]["containerStatuses"][0]["restartCount"], 0);
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn the_clusters_own_tokens_keep_teams_and_callers_apart() {
    let (ours, theirs) = tokio::join!(
        Namespace::with_helper("team-a", json!({})),
        Namespace::create("team-b")
    );
    let (owner, audience) = (ours.client("helper").await, "cardinal.dev/team-a/helper");
    let task = owner.send("A secret").await;

    assert_eq!(owner.with_token(None).status_of_send().await, 401);
    assert_eq!(
        owner
            .with_token(ours.kubectl("create token default").await.trim().to_owned())
            .status_of_send()
            .await,
        401
    );
    assert_eq!(
        owner
            .with_token(theirs.token("default", audience).await)
            .status_of_send()
            .await,
        403
    );
    ours.kubectl("create serviceaccount neighbour").await;
    let neighbour: Client = owner.with_token(ours.token("neighbour", audience).await);
    assert_eq!(
        neighbour.error_code("GetTask", json!({"id": task["id"]})).await,
        -32001
    );
    assert_eq!(
        neighbour
            .error_code("SendMessage", follow_up(&task, "What was it?"))
            .await,
        -32001
    );
    let chat = execute(
        CARDINAL,
        &[
            "chat",
            "-n",
            "team-a",
            "--service-account",
            "team-b/default",
            "helper",
            "Hi",
        ],
        "",
    )
    .await;
    assert!(
        stderr(&chat).contains("does not admit system:serviceaccount:team-b:default"),
        "{}",
        stderr(&chat)
    );
    assert_eq!(ours.provider.requests().len(), 1);

    let controller = "--as=system:serviceaccount:cardinal-system:cardinal";
    for denied in [
        &["get", "secrets"][..],
        &["list", "secrets"],
        &["delete", "pvc"],
        &["create", "sa", "--subresource=token"],
    ] {
        let answer = ours
            .try_kubectl(&[&["auth", "can-i", controller], denied].concat(), "")
            .await;
        assert_eq!(answer.stdout, b"no\n", "{denied:?}");
    }
}
