//! A ToolServer with a container: under `cardinal run --exec`, and as in its pod.

use futures::future::join_all;
use serde_json::{Value, json};

use crate::support::{
    agent,
    client::{Client, answer, message},
    eventually,
    image::report_that,
    list,
    mcp::Mcp,
    process::{CARDINAL, Laptop, execute, stderr},
    provider::{Api, Provider, Reply, Step, text},
    tool_pods::{STDIO_SERVER, ToolPods, tool_server, user},
};

async fn result_of(agent: &Client, provider: &Provider, tool: &str) -> String {
    provider.script([Reply::calls(&[(tool, json!({}))])]);
    agent.send("Hi").await;
    provider.last_request().body["messages"][3]["content"]
        .as_str()
        .unwrap()
        .into()
}

#[tokio::test]
async fn a_stdio_server_is_shared_told_of_cancels_and_started_again() {
    let env = json!([{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "other", "key": "token"}}}]);
    let server =
        tool_server(json!({"command": ["python3", STDIO_SERVER], "args": ["--token=$(TOKEN)"], "env": env}));
    let mut agent = Laptop::with(
        Api::OpenAI,
        json!({}),
        user(),
        &[server, crate::support::secret("other", "token", "t0")],
    )
    .await;
    let facts = async || {
        eventually("the server", async || {
            serde_json::from_str::<Value>(&result_of(&agent, &agent.provider, "facts").await).ok()
        })
        .await
    };
    let first = facts().await;
    assert_eq!(first["args"], json!(["--token=t0"]));

    agent.provider.script([Reply::calls(&[("slow", json!({}))])]);
    let mut stream = agent.open("SendStreamingMessage", message("Hi")).await;
    let id = stream.next().await.unwrap()["task"]["id"].take();
    stream.next().await;
    facts().await;
    agent.result("CancelTask", json!({"id": id})).await;
    eventually("the cancel", async || {
        (facts().await["cancels"] == 1).then_some(())
    })
    .await;

    assert!(
        result_of(&agent, &agent.provider, "die")
            .await
            .contains("whether the tool ran is unknown")
    );
    let second = facts().await["process"].take();
    assert_ne!(second, first["process"]);

    agent.provider.answer_with(|body| {
        let messages = serde_json::from_slice::<Value>(body).unwrap()["messages"].take();
        match messages[3]["content"].as_str() {
            None => Reply::calls(&[(
                "echo",
                json!({"words": messages[1]["content"].as_str().unwrap().repeat(10_000)}),
            )]),
            Some(result) => Reply::of([text(&result[11..15]), Step::Stop("stop"), Step::Close]),
        }
    });
    let tasks = join_all((1000..1020).map(async |number| agent.send(&number.to_string()).await)).await;
    assert!(
        (1000..)
            .zip(&tasks)
            .all(|(number, task)| answer(task) == number.to_string()),
        "{tasks:?}"
    );

    agent.process.stop().await;
    let is_gone = || {
        std::fs::read_to_string(format!("/proc/{second}/stat"))
            .ok()
            .is_none_or(|stat| stat.contains(") Z"))
    };
    eventually("the server to end", async || is_gone().then_some(())).await;
}

#[tokio::test]
async fn no_command_is_run_without_exec() {
    let objects = [
        Provider::start().await.model(Api::OpenAI, json!({})),
        agent("helper", user()),
        tool_server(json!({"command": ["true"]})),
    ];
    let output = execute(CARDINAL, &["run", "-f", "-", "--port", "0"], &list(&objects)).await;
    assert!(
        !output.status.success()
            && stderr(&output).contains("ToolServer tools: it has a container; pass --exec"),
        "{}",
        stderr(&output)
    );
}

#[tokio::test]
async fn only_the_agents_that_name_it_get_through_and_their_token_does_not() {
    let server = Mcp::start(&["echo", "read"]).await;
    let port = server
        .url
        .split([':', '/'])
        .nth(4)
        .unwrap()
        .parse::<u16>()
        .unwrap();
    let mut pods = ToolPods::start(json!({"transport": "HTTP", "port": port})).await;
    let report = report_that(&pods.controller(), |report| report["problem"].is_null()).await;
    assert_eq!(
        report["discovery"]["toolServers"][0]["tools"],
        json!(["echo", "read"])
    );
    let (_process, agent) = pods.agent().await;
    assert_eq!(result_of(&agent, &pods.provider, "echo").await, "echo {}");
    assert!(server.with(|books| !books.headers.contains_key("x-cardinal-token")));

    let token = |account, audience| pods.pod.issuer.token(account, audience);
    for (token, status) in [
        (String::new(), 401),
        (token("default:other", "tools.cardinal.dev/default/tools"), 403),
        (token("other:helper", "tools.cardinal.dev/default/tools"), 403),
        (token("default:helper", "tools.cardinal.dev/default/other"), 401),
    ] {
        let request = agent
            .http
            .post(format!("{}/mcp", pods.front_url))
            .header("x-cardinal-token", token);
        assert_eq!(
            request
                .json(&json!({"method": "ping", "id": 1}))
                .send()
                .await
                .unwrap()
                .status(),
            status
        );
    }
    assert_eq!(Client::new(&pods.front_url).get("/report").await.status(), 401);
    pods.front.stop().await;
}

#[tokio::test]
async fn a_stdio_server_in_another_container_is_reported_as_it_crashes_and_mends() {
    let pods = ToolPods::start(json!({"command": ["server"]})).await;
    let controller = pods.controller();
    let mut crashing = pods.supervise(&["sh", "-c", "exit 7"]);
    report_that(&controller, |report| {
        report["problem"]["kind"] == "ImageCrashing"
            && report["problem"]["message"]
                .to_string()
                .contains("exited with code 7")
    })
    .await;
    assert_eq!(controller.get("/readyz").await.status(), 503);
    crashing.stop().await;

    let mut supervisor = pods.supervise(&["python3", STDIO_SERVER]);
    report_that(&controller, |report| {
        report["problem"].is_null() && report["discovery"]["toolServers"][0]["toolCount"] == 4
    })
    .await;
    let (_process, agent) = pods.agent().await;
    assert!(
        result_of(&agent, &pods.provider, "die")
            .await
            .contains("whether the tool ran is unknown")
    );
    eventually("the next server", async || {
        (result_of(&agent, &pods.provider, "echo").await == "{}").then_some(())
    })
    .await;
    supervisor.stop().await;
}
