//! The examples' images on real pods: a pydantic-ai agent, and the official MCP time server.

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::support::{
    USAGE, agent,
    client::{Client, answer, message, state, verdict},
    cluster::{Namespace, condition, host, kill_nth_container},
    eventually,
    image::own_image,
    mcp::Mcp,
    process::{execute, stdout, tool},
    provider::{Gate, Reply},
    resource,
};

const CARDINALS: usize = 0;
const IMAGES: usize = 1;

async fn namespace_with_images(name: &str) -> Namespace {
    static LOADED: OnceCell<String> = OnceCell::const_new();
    let namespace = Namespace::create(name).await;
    LOADED
        .get_or_init(async || {
            stdout(
                &execute(
                    "ctr",
                    &["-n", "k8s.io", "images", "import", &tool("example-images.tar")],
                    "",
                )
                .await,
            )
        })
        .await;
    namespace
}

/// With its model at the namespace's scripted provider.
fn example(path: &str, namespace: &Namespace) -> Vec<Value> {
    let text = std::fs::read_to_string(format!("examples/{path}")).unwrap();
    serde_saphyr::from_multiple(&text.replace("http://ollama.ollama.svc:11434", &namespace.provider.url))
        .unwrap()
}

async fn until_restarted(namespace: &Namespace, agent: &str, position: usize) {
    let is_back = |pods: &Value| {
        pods["items"][0]["status"]["containerStatuses"][position]["restartCount"] == 1
            && condition(&pods["items"][0], "Ready")["status"] == "True"
    };
    namespace
        .until(&format!("pods -l cardinal.dev/agent={agent}"), is_back)
        .await;
}

async fn tool_server_reason(namespace: &Namespace, name: &str, reason: &str) -> Value {
    let has_reason = |it: &Value| {
        condition(it, "Ready")["reason"] == reason
            && it["status"]["observedGeneration"] == it["metadata"]["generation"]
    };
    namespace.until(&format!("toolserver/{name}"), has_reason).await
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_frameworks_agent_on_a_shared_model_keeps_exact_books_through_a_kill_of_each_container() {
    let namespace = namespace_with_images("own-agent").await;
    let provider = &namespace.provider;
    namespace
        .apply(&example("own-agent/agent.yaml", &namespace))
        .await;
    namespace.ready("poet").await;
    let client = namespace.client("poet").await;
    let card = eventually("the image's skills", async || {
        let card: Value = client
            .get("/.well-known/agent-card.json")
            .await
            .json()
            .await
            .unwrap();
        Some(card).filter(|card| card["skills"][0]["id"] == "verse")
    })
    .await;
    assert!(
        card["signatures"].is_array() && card["capabilities"].to_string().contains(USAGE),
        "{card}"
    );
    assert_eq!(client.with_token(None).status_of_send().await, 401);
    for task in join_all((0..5).map(|_| client.send("Hi"))).await {
        assert_eq!(
            (
                state(&task),
                answer(&task),
                &task["metadata"][USAGE]["totalTokens"]
            ),
            ("COMPLETED", "Hello, world.", &json!(110)),
            "{task}"
        );
    }

    for position in [IMAGES, CARDINALS] {
        let (gate, before) = (Gate::new(), provider.requests().len());
        provider.script([Reply::held(&gate)]);
        let mut params = message("Hi");
        params["configuration"] = json!({"returnImmediately": true});
        let id = namespace.client("poet").await.send_with(params).await["id"].take();
        eventually("the model call", async || {
            (provider.requests().len() > before).then_some(())
        })
        .await;
        assert!(kill_nth_container(&namespace.pod("poet").await, position, "KILL").await);
        gate.cancel();
        until_restarted(&namespace, "poet", position).await;
        namespace.ready("poet").await;
        let client = namespace.client("poet").await;
        let task = client.ended(&id).await;
        assert_eq!(verdict(&task), ("FAILED", "Interrupted"), "{task}");
        // What Cardinal's own container was reading is lost to the task, but not to the shared model's books.
        assert!(
            position == CARDINALS || task["metadata"][USAGE]["totalTokens"] == 110,
            "{task}"
        );
        assert_eq!(state(&client.send("Hi").await), "COMPLETED");
    }
    eventually("the bill", async || {
        (namespace.filed_tokens().await == provider.billed_tokens()).then_some(())
    })
    .await;
    let poet = namespace
        .until("agent/poet", |it| it["status"]["summary"]["tasks"] == 9)
        .await;
    assert!(
        ["ImageExposed", "CallsUnattributed"]
            .iter()
            .all(|kind| condition(&poet, kind).is_null()),
        "{poet}"
    );
    let chat = execute(
        "cardinal",
        &["chat", "--namespace", "own-agent", "poet", "Hi"],
        "",
    )
    .await;
    assert_eq!(stdout(&chat), "Hello, world.\n");
    namespace
        .kubectl("delete -f examples/own-agent --timeout=90s")
        .await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn an_image_that_crashes_listens_elsewhere_speaks_no_a2a_or_is_exposed_gets_a_condition() {
    let namespace = namespace_with_images("own-faults").await;
    let running = |name, command: &str, env: Value| {
        let mut spec = own_image(
            json!({"image": "localhost/own-agent:1", "command": command.split(' ').collect::<Vec<_>>(), "env": env}),
        );
        spec["storage"] = json!({"ephemeral": {}});
        spec["deployment"] = json!({"drainTimeout": "1s"});
        agent(name, spec)
    };
    namespace
        .apply(&[
            namespace.model(json!({})),
            agent(
                "crashing",
                own_image(json!({"image": "localhost/own-agent:1", "command": ["python", "-c", "exit(3)"]})),
            ),
            running("elsewhere", "python -m http.server 9000", json!([])),
            running("other", "python -m http.server $(PORT)", json!([])),
            running(
                "exposed",
                "python agent.py",
                json!([{"name": "HOST", "value": "0.0.0.0"}]),
            ),
        ])
        .await;
    assert!(
        namespace
            .message_for("crashing", "ImageCrashing")
            .await
            .contains("exited with code 3")
    );
    let list_tasks = async || {
        execute(
            "cardinal",
            &["tasks", "--namespace", "own-faults", "crashing"],
            "",
        )
        .await
    };
    eventually("its tasks", async || {
        list_tasks().await.status.success().then_some(())
    })
    .await;
    namespace.kubectl("delete agent crashing --wait=false").await;
    assert!(
        namespace
            .message_for("elsewhere", "ImageNotListening")
            .await
            .contains("port 9000")
    );
    assert!(
        namespace
            .message_for("other", "ImageNotA2A")
            .await
            .contains("no card")
    );
    // This cluster's network enforces no policy.
    namespace
        .until("agent/exposed", |it| {
            condition(it, "ImageExposed")["status"] == "True"
        })
        .await;
    namespace.ready("exposed").await;

    let client = namespace.client("exposed").await;
    join_all((0..4).map(|_| client.send("Hi"))).await;
    let exposed = namespace
        .until("agent/exposed", |it| {
            condition(it, "CallsUnattributed")["status"] == "True"
                && it["status"]["usage"]["totalTokens"] == 440
        })
        .await;
    assert!(
        condition(&exposed, "CallsUnattributed")["message"]
            .to_string()
            .contains("spec.container.instrument")
    );
    namespace.kubectl("delete agents --all --wait=false").await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn the_official_stdio_server_serves_its_agent_alone_through_a_kill_of_each_container() {
    let namespace = namespace_with_images("own-tools").await;
    namespace
        .apply(&example("own-tools/tools.yaml", &namespace))
        .await;
    let server = tool_server_reason(&namespace, "time", "Serving").await;
    assert_eq!(
        server["status"]["tools"],
        json!(["convert_time", "get_current_time"])
    );
    namespace.ready("clock").await;
    let client = namespace.client("clock").await;
    let converts = async || {
        let arguments = json!({"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"});
        namespace
            .provider
            .script([Reply::calls(&[("convert_time", arguments)])]);
        client.send("Hi").await;
        namespace.provider.last_request().body["messages"][3]["content"]
            .to_string()
            .contains("T21:00")
            .then_some(())
    };
    assert!(converts().await.is_some());
    for position in [IMAGES, CARDINALS] {
        assert!(kill_nth_container(&namespace.pod("tools.time").await, position, "KILL").await);
        until_restarted(&namespace, "tools.time", position).await;
        eventually("the tool", converts).await;
    }
    assert_eq!(
        namespace.pod("tools.time").await["spec"]["serviceAccountName"],
        "tools-time"
    );
    let stranger = Client::new("http://tools-time.own-tools.svc:8080/mcp");
    let token = namespace
        .token("default", "tools.cardinal.dev/own-tools/time")
        .await;
    assert_eq!(
        stranger
            .request("tools/list", json!({}))
            .header("x-cardinal-token", token)
            .send()
            .await
            .unwrap()
            .status(),
        403
    );

    let remote = Mcp::on(&host(), &["echo", "read"]).await;
    namespace
        .apply(&[
            remote.resource("time", json!({})),
            resource("ToolServer", "idle", json!({"url": remote.url}), json!({})),
        ])
        .await;
    assert_eq!(
        tool_server_reason(&namespace, "time", "Serving").await["status"]["tools"],
        json!(["echo", "read"])
    );
    tool_server_reason(&namespace, "idle", "Unused").await;
    namespace.until("deployment/tools-time", Value::is_null).await;
    namespace
        .patch(
            "toolserver/time",
            json!({"spec": {"url": format!("{}/elsewhere", remote.url)}}),
        )
        .await;
    tool_server_reason(&namespace, "time", "ToolServerUnavailable").await;
}
