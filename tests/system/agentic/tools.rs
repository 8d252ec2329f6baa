use serde_json::{Value, json};

use super::{last_result, results, with_tools};
use crate::support::{
    REASON, USAGE, agent,
    client::{answer, follow_up, last_update, message, state, status_text},
    eventually,
    mcp::Mcp,
    process::{Laptop, Pod},
    provider::{APIS, Api, Provider, Reply, Step, call, text},
};

fn offered(provider: &Provider) -> Vec<String> {
    let tools = provider.last_request().body["tools"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    tools
        .iter()
        .map(|tool| {
            tool["function"]["name"]
                .as_str()
                .or(tool["name"].as_str())
                .unwrap()
                .into()
        })
        .collect()
}

#[tokio::test]
async fn calls_run_in_parallel_and_the_client_and_the_log_see_them() {
    for api in APIS {
        let server = Mcp::start(&["slow", "echo"]).await;
        let agent = with_tools(api, &server, json!({})).await;
        agent.provider.script([Reply::of([
            text("Looking."),
            call(1, "slow", json!({})),
            call(2, "echo", json!({"n": 1})),
            Step::Stop("tool_calls"),
            Step::Close,
        ])]);
        let mut stream = agent.open("SendStreamingMessage", message("Hi")).await;
        let mut seen = Vec::new();
        while seen.len() < 3 {
            let event = stream.next().await.unwrap();
            seen.extend(
                event["statusUpdate"]["status"]["message"]["parts"]
                    .as_array()
                    .cloned()
                    .unwrap_or_default(),
            );
        }
        assert_eq!(seen[1]["data"]["args"], json!({"n": 1}));
        assert_eq!(
            seen[2]["metadata"]["kagent.dev/a2a/part-type"],
            "function_response"
        );
        assert_eq!(
            seen[2]["data"],
            json!({"id": seen[1]["data"]["id"], "name": "echo", "response": {"result": "echo {\"n\":1}"}})
        );

        server.gate.cancel();
        let task = agent.task(&last_update(&stream.rest().await)["taskId"]).await;
        assert_eq!(
            (state(&task), answer(&task)),
            ("COMPLETED", "Looking.\n\nHello, world.")
        );
        assert_eq!(
            (
                task["history"].as_array().unwrap().len(),
                &task["metadata"][USAGE]["totalTokens"]
            ),
            (4, &json!(220))
        );
        assert_eq!(results(&agent.provider), ["at last", "echo {\"n\":1}"]);
        assert!(
            agent
                .process
                .log()
                .lines()
                .any(|line| line.contains("tool=\"slow\"") && line.contains("caller=\"local\""))
        );
    }
}

#[tokio::test]
async fn a_tool_outside_the_list_or_with_broken_arguments_does_not_run() {
    for api in APIS {
        let server = Mcp::start(&["echo", "delete"]).await;
        let agent = with_tools(api, &server, json!({"toolNames": ["echo"]})).await;
        let broken = Step::Call(2, "echo".into(), "{\"n\":".into());
        agent.provider.script([Reply::of([
            call(0, "delete", json!({})),
            call(1, "made up!", json!({})),
            broken,
            Step::Stop("tool_calls"),
            Step::Close,
        ])]);
        assert_eq!(state(&agent.send("Hi").await), "COMPLETED");
        assert_eq!(offered(&agent.provider), ["ask_user", "echo"]);
        assert!(
            server.ran().is_empty()
                && results(&agent.provider)
                    .iter()
                    .all(|result| result.contains("error"))
        );
    }
}

#[tokio::test]
async fn any_servers_names_become_legal_and_still_reach_the_right_tool() {
    let long = "x".repeat(100);
    let (one, two) = (
        Mcp::start(&["search", "files/read.v2", "9lives", &long]).await,
        Mcp::start(&["search"]).await,
    );
    let spec = json!({"tools": [{"server": {"name": "one"}}, {"server": {"name": "two"}}]});
    let agent = Laptop::with(
        Api::Anthropic,
        json!({}),
        spec,
        &[one.resource("one", json!({})), two.resource("two", json!({}))],
    )
    .await;
    agent.provider.script([Reply::calls(&[
        ("two_search", json!({})),
        ("files_read_v2", json!({})),
    ])]);
    assert_eq!(state(&agent.send("Hi").await), "COMPLETED");
    assert_eq!(
        offered(&agent.provider)[..4],
        ["_9lives", "files_read_v2", "one_search", "two_search"]
    );
    assert_eq!(
        (one.ran(), two.ran()),
        (vec!["files/read.v2".into()], vec!["search".into()])
    );
}

#[tokio::test]
async fn the_last_call_of_a_cut_reply_never_runs() {
    for api in APIS {
        let server = Mcp::start(&["echo", "delete"]).await;
        let agent = with_tools(api, &server, json!({})).await;
        for lone in [
            call(1, "delete", json!({})),
            Step::Call(1, "delete".into(), "{\"pod\": \"we".into()),
        ] {
            agent.provider.script([Reply::of([
                text("I will"),
                lone,
                Step::Stop("length"),
                Step::Close,
            ])]);
            let task = agent.send("Hi").await;
            assert_eq!(
                (&task["metadata"][REASON], answer(&task)),
                (&json!("OutputLimit"), "I will")
            );
            assert_eq!(
                state(&agent.send_with(follow_up(&task, "Go on")).await),
                "COMPLETED"
            );
        }
        agent.provider.script([Reply::of([
            call(1, "echo", json!({})),
            call(2, "delete", json!({})),
            Step::Stop("length"),
            Step::Close,
        ])]);
        assert_eq!(state(&agent.send("Hi").await), "COMPLETED");
        assert_eq!(server.ran(), ["echo"]);
    }
}

#[tokio::test]
async fn a_call_cut_by_a_cancel_is_not_run_again_and_the_conversation_goes_on() {
    for api in APIS {
        let server = Mcp::start(&["slow"]).await;
        let agent = with_tools(api, &server, json!({})).await;

        agent.provider.script([Reply::of([
            text("Looking."),
            call(1, "slow", json!({})),
            Step::Stop("tool_calls"),
            Step::Close,
        ])]);
        let (id, _stream) = agent.begin().await;
        server.until_it_has_run(1).await;

        agent.result("CancelTask", json!({"id": id})).await;
        eventually("the server to hear of it", async || {
            server.with(|books| books.cancels == 1).then_some(())
        })
        .await;
        let task = agent.task(&id).await;
        assert_eq!((state(&task), answer(&task)), ("CANCELED", "Looking."));
        assert_eq!(
            (
                &task["metadata"][USAGE]["totalTokens"],
                task["metadata"][USAGE].get("unreportedCalls")
            ),
            (&json!(110), None)
        );
        assert_eq!(
            state(&agent.send_with(follow_up(&task, "Go on")).await),
            "COMPLETED"
        );
        assert!(results(&agent.provider)[0].contains("not run again"));
        assert_eq!(server.ran().len(), 1);
    }
}

#[tokio::test]
async fn a_redeployed_server_is_rejoined_and_a_call_of_unknown_outcome_is_not_replayed() {
    let server = Mcp::start(&["echo", "crash", "slow"]).await;
    let objects = [server.resource("tools", json!({"timeout": "2s"}))];
    let agent = Laptop::with(
        Api::OpenAI,
        json!({}),
        json!({"tools": [{"server": {"name": "tools"}}]}),
        &objects,
    )
    .await;
    agent.send("Hi").await;
    server.with(|books| books.deployment += 1);
    agent
        .provider
        .script(["echo", "crash", "slow", "echo"].map(|tool| Reply::calls(&[(tool, json!({}))])));
    assert_eq!(state(&agent.send("Hi").await), "COMPLETED");
    assert_eq!(server.ran(), ["echo", "crash", "slow", "echo"]);
    let results = results(&agent.provider);
    assert!(
        results[1].contains("unknown") && results[2].contains("no result within 2s"),
        "{results:?}"
    );
    assert_eq!([&results[0], &results[3]], ["echo {}"; 2]);
}

#[tokio::test]
async fn a_server_that_hangs_or_starts_late_holds_nothing_else_up() {
    let (late, hung) = (Mcp::start(&["late"]).await, Mcp::start(&["never"]).await);
    late.with(|books| books.is_down = true);
    hung.with(|books| books.hangs = true);
    let spec = json!({"tools": [{"server": {"name": "hung"}}, {"server": {"name": "late"}}]});
    let agent = Laptop::with(
        Api::OpenAI,
        json!({}),
        spec,
        &[late.resource("late", json!({})), hung.resource("hung", json!({}))],
    )
    .await;
    assert_eq!(
        (state(&agent.send("Hi").await), offered(&agent.provider)),
        ("COMPLETED", vec![])
    );
    late.with(|books| books.is_down = false);
    eventually("the tool to appear", async || {
        agent.send("Hi").await;
        (offered(&agent.provider) == ["late"]).then_some(())
    })
    .await;
}

#[tokio::test]
async fn headers_come_from_secrets_rotate_and_reach_no_model() {
    let (provider, server) = (Provider::start().await, Mcp::start(&["fail"]).await);
    let shared = json!({"headers": [{"name": "Authorization", "value": "shared"}, {"name": "X-Team", "value": "sre"}]});
    let own = json!({"name": "tools", "headers": [{"name": "authorization", "secretRef": {"name": "mcp", "key": "token"}}]});
    let pod = Pod::prepare(&[
        provider.model(Api::OpenAI, json!({})),
        server.resource("tools", shared),
        agent("helper", json!({"tools": [{"server": own}]})),
    ])
    .await;
    pod.mount("secrets/mcp/token", "Bearer first-token");
    let (_process, client) = pod.serve().await;
    for token in ["Bearer first-token", "Bearer rotated-token"] {
        pod.mount("secrets/mcp/token", token);
        eventually(token, async || {
            provider.script([Reply::calls(&[("fail", json!({}))])]);
            assert_eq!(state(&client.send("Hi").await), "COMPLETED");
            assert!(
                last_result(&provider)["error"]
                    .as_str()
                    .unwrap()
                    .contains("Bearer [redacted]")
            );
            server
                .with(|books| books.headers["authorization"] == token && books.headers["x-team"] == "sre")
                .then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_long_anthropic_loop_asks_for_caching_and_keeps_its_prefix_byte_for_byte() {
    let server = Mcp::start(&["zeta", "echo", "alpha"]).await;
    let mut agent = with_tools(Api::Anthropic, &server, json!({})).await;
    agent
        .provider
        .script((0..20).map(|n| Reply::calls(&[("echo", json!({"n": n, "a": "b"}))])));
    let task = agent.send("Hi").await;
    server.with(|books| books.tools.reverse());
    agent.restart().await;
    agent.send_with(follow_up(&task, "More")).await;

    let marker = r#""cache_control":{"type":"ephemeral"},"#;
    let requests = agent.provider.requests();
    assert_eq!(requests.len(), 22);
    for pair in requests.windows(2) {
        assert_eq!(pair[0].text.matches(marker).count(), 2);
        let [earlier, later] = [&pair[0], &pair[1]].map(|request| request.text.replace(marker, ""));
        let (messages, rest) = earlier.split_once(r#"],"model":"#).unwrap();
        assert!(
            later.starts_with(messages) && later.ends_with(rest),
            "{earlier}\n{later}"
        );
    }
}

#[tokio::test]
async fn a_model_that_never_stops_calling_tools_is_stopped_by_default() {
    let server = Mcp::start(&["echo"]).await;
    let agent = with_tools(Api::OpenAI, &server, json!({})).await;
    agent
        .provider
        .under_load(|_| Reply::calls(&[("echo", Value::Object(Default::default()))]));
    let task = agent.send("Hi").await;
    assert_eq!(
        (state(&task), &task["metadata"][REASON]),
        ("FAILED", &json!("BudgetExceeded"))
    );
    assert!(status_text(&task).contains("budget.perTask.modelCalls allows 50"));
    assert_eq!(agent.provider.billed_tokens(), 50 * 110);
}

#[tokio::test]
async fn deeply_nested_arguments_can_be_read_back_after_a_crash() {
    let server = Mcp::start(&["echo"]).await;
    let mut agent = with_tools(Api::OpenAI, &server, json!({"requireApproval": ["echo"]})).await;
    agent.provider.script([Reply::calls(&[(
        "echo",
        (0..126).fold(json!(1), |inner, _| json!({"a": inner})),
    )])]);
    let send = |agent: &crate::support::client::Client, method, params| agent.request(method, params).send();
    let paused = send(&agent, "SendMessage", crate::support::client::message("Hi"))
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    let id = regex::Regex::new(r#""task":\{"id":"([^"]+)""#)
        .unwrap()
        .captures(&paused)
        .unwrap()[1]
        .to_owned();
    agent.restart().await;
    let canceled = send(&agent, "CancelTask", json!({"id": id}))
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    assert!(canceled.contains("TASK_STATE_CANCELED"), "{canceled}");
}

#[tokio::test]
async fn a_call_whose_id_changes_after_its_first_chunk_is_one_call() {
    let server = Mcp::start(&["echo"]).await;
    let agent = with_tools(Api::OpenAI, &server, json!({})).await;
    let chunk = |id: &str, function: serde_json::Value| {
        Step::Event(
            json!({"choices": [{"delta": {"tool_calls": [{"index": 0, "id": id, "function": function}]}}]}),
        )
    };
    agent.provider.script([Reply::of([
        chunk("a", json!({"name": "echo", "arguments": ""})),
        chunk("b", json!({"arguments": "{\"n\":"})),
        chunk("c", json!({"arguments": "1}"})),
        Step::Stop("tool_calls"),
        Step::Close,
    ])]);
    agent.send("Hi").await;
    assert_eq!(
        server.with(|books| books.runs.clone()),
        [("echo".into(), json!({"n": 1}))]
    );
}

#[tokio::test]
async fn a_call_that_is_answered_with_404_is_not_sent_again_and_shows_no_key_of_its_url() {
    let server = Mcp::start(&["vanish", "crash", "read"]).await;
    let objects = [server.resource(
        "tools",
        json!({"url": format!("{}?api_key=Zm9v1234secret", server.url)}),
    )];
    let agent = Laptop::with(
        Api::OpenAI,
        json!({}),
        json!({"tools": [{"server": {"name": "tools"}}]}),
        &objects,
    )
    .await;
    agent
        .provider
        .script(["vanish", "crash", "read"].map(|tool| Reply::calls(&[(tool, json!({}))])));
    server.with(|books| {
        books
            .readings
            .push_back("Error: invalid key Zm9v1234secret".into())
    });
    let task = agent.send("Hi").await;
    assert_eq!(server.ran(), ["vanish", "crash", "read"]);
    for text in [
        task.to_string(),
        agent.provider.last_request().text,
        agent.process.log(),
    ] {
        assert!(!text.contains("Zm9v1234secret"), "{text}");
    }
}

#[tokio::test]
async fn large_results_are_whole_in_the_task_and_the_conversation_after_a_restart() {
    let server = Mcp::start(&["list"]).await;
    let mut agent = with_tools(Api::OpenAI, &server, json!({})).await;
    let keys = ["a", "b", "c"];
    agent
        .provider
        .script(keys.map(|key| Reply::calls(&[("list", json!({"key": key, "bytes": 40_000}))])));
    let task = agent.send("Hi").await;
    assert!(task.to_string().len() > 3 * 39_000);
    agent.restart().await;
    assert_eq!(agent.task(&task["id"]).await, task);
    assert_eq!(
        agent.result("ListTasks", json!({"includeArtifacts": true})).await["tasks"][0],
        task
    );
    agent.send_with(follow_up(&task, "More")).await;
    assert_eq!(
        results(&agent.provider),
        keys.map(|key| crate::support::listings::listing(key, 40_000))
    );
}
