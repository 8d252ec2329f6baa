//! Status matches the provider's bill, whatever happens to pods.

use std::time::{Duration, Instant};

use serde_json::json;

use super::CONTROLLER;
use crate::support::{
    REASON, agent,
    client::{last_update, message, state, status_text},
    cluster::{CONTROLLER_PODS, Namespace, host, kill_container},
    eventually,
    mcp::Mcp,
    process::{execute, stdout},
    provider::{Gate, Reply, Step, call, text},
};

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn status_is_written_sparingly_under_load_and_never_when_idle_or_after_a_restart() {
    let _alone = CONTROLLER.lock().await;
    let namespace = Namespace::with_helper("writes", json!({})).await;
    let client = namespace.client("helper").await;
    for _ in 0..3 {
        client.stream("Hi").await;
    }
    assert_eq!(namespace.usage_after("helper", 3).await["totalTokens"], 330);

    let (before, started, mut tasks) = (namespace.controller_writes().len(), Instant::now(), 3);
    while started.elapsed() < Duration::from_secs(11) {
        client.send("Hi").await;
        tasks += 1;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    assert_eq!(
        namespace.usage_after("helper", tasks).await["totalTokens"],
        namespace.provider.billed_tokens()
    );
    let writes = namespace.controller_writes();
    assert!(
        (writes.len() - before) as u64 <= 2 * (started.elapsed().as_secs() / 4 + 1),
        "{:#?}",
        &writes[before..]
    );

    let controller = Namespace::create("cardinal-system").await;
    let holder = controller.get("lease/cardinal-controller").await["spec"]["holderIdentity"].clone();
    controller.kubectl("rollout restart deployment/cardinal").await;
    controller
        .until("lease/cardinal-controller", |lease| {
            lease["spec"]["holderIdentity"].is_string() && lease["spec"]["holderIdentity"] != holder
        })
        .await;
    // The new leader has reconciled the Agent by the time that it writes the next task.
    client.send("Hi").await;
    namespace.usage_after("helper", tasks + 1).await;
    assert_eq!(
        namespace.controller_writes().len(),
        writes.len() + 2,
        "the record, and the status"
    );
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn agents_serve_while_the_controller_is_down_and_it_catches_up() {
    let _alone = CONTROLLER.lock().await;
    let namespace = Namespace::with_helper("unattended", json!({})).await;
    let (client, controller) = (
        namespace.client("helper").await,
        Namespace::create("cardinal-system").await,
    );
    controller.kubectl("scale deployment/cardinal --replicas 0").await;
    controller
        .until(CONTROLLER_PODS, |pods| pods["items"][0].is_null())
        .await;
    let task = client.send("Hi").await;
    controller.kubectl("scale deployment/cardinal --replicas 1").await;
    assert_eq!(state(&task), "COMPLETED");
    assert_eq!(namespace.usage_after("helper", 1).await["totalTokens"], 110);
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn an_evicted_pod_finishes_its_task_while_its_replacement_waits() {
    let namespace = Namespace::with_helper("evicted", json!({"deployment": {"drainTimeout": "3m"}})).await;
    let (client, gate) = (namespace.client("helper").await, Gate::new());
    namespace.provider.script([Reply::held(&gate)]);
    let (id, stream) = client.begin().await;

    let pod = namespace.pod("helper").await["metadata"]["name"]
        .as_str()
        .unwrap()
        .to_owned();
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}).to_string();
    let path = format!("/api/v1/namespaces/evicted/pods/{pod}/eviction");
    assert!(
        namespace
            .try_kubectl(&["create", "--raw", &path, "-f", "-"], &eviction)
            .await
            .status
            .success()
    );
    eventually("the replacement to wait", async || {
        let logs = namespace
            .try_kubectl(&["logs", "-l", "cardinal.dev/agent=helper"], "")
            .await;
        String::from_utf8_lossy(&logs.stdout)
            .contains("waiting for the previous pod")
            .then_some(())
    })
    .await;
    gate.cancel();
    assert_eq!(state(last_update(&stream.rest().await)), "COMPLETED");

    namespace.pod("helper").await;
    namespace.ready("helper").await;
    assert_eq!(
        state(&namespace.client("helper").await.task(&id).await),
        "COMPLETED"
    );
    let usage = namespace.usage_after("helper", 1).await;
    assert_eq!([&usage["totalTokens"], &usage["unreportedCalls"]], [110, 0]);
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_killed_pods_task_goes_on_with_its_tools_and_its_cut_call_is_counted() {
    let (namespace, tools) = with_tools("killed").await;
    let client = namespace.client("helper").await;
    client.send("Hi").await;
    namespace
        .provider
        .script([Reply::held(&Gate::new()), Reply::calls(&[("echo", json!({}))])]);
    let (id, _stream) = client.begin().await;

    assert!(kill_container(&namespace.pod("helper").await, "KILL").await);
    let usage = namespace.usage_after("helper", 2).await;
    assert_eq!(
        [
            &usage["totalTokens"],
            &usage["unreportedCalls"],
            &usage["tasks"]["completed"]
        ],
        [330, 1, 2]
    );
    assert_eq!(
        (
            state(&namespace.client("helper").await.task(&id).await),
            tools.ran().len()
        ),
        ("COMPLETED", 1)
    );
}

async fn with_tools(name: &str) -> (Namespace, Mcp) {
    let (namespace, tools) = (Namespace::create(name).await, Mcp::on(&host(), &["echo"]).await);
    let helper = agent("helper", json!({"tools": [{"server": {"name": "tools"}}]}));
    namespace
        .apply(&[
            namespace.model(json!({})),
            tools.resource("tools", json!({})),
            helper,
        ])
        .await;
    namespace.ready("helper").await;
    (namespace, tools)
}

async fn copy_store(from: &str, to: &str) {
    let script = r#"rm -f "$2"/cardinal.db* && cp -p "$1"/cardinal.db* "$2""#;
    stdout(&execute("sh", &["-c", script, "sh", from, to], "").await);
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_task_that_was_handed_over_runs_its_tool_once_and_not_again_from_a_backup() {
    let (namespace, tools) = with_tools("repeat").await;
    let (client, gate) = (namespace.client("helper").await, Gate::new());
    let steps = [
        text("So."),
        Step::Wait(gate.clone()),
        call(1, "echo", json!({})),
        Step::Stop("tool_calls"),
        Step::Close,
    ];
    namespace.provider.script([Reply::of(steps)]);
    let (id, _stream) = client.begin().await;
    let (folder, backup) = (
        &namespace.volume("helper").await,
        crate::support::process::scratch_dir(),
    );
    let scale = async |replicas: u8| {
        namespace
            .kubectl(&format!("scale agent/helper --replicas {replicas}"))
            .await
    };
    let stopped = async || namespace.until("pods", |pods| pods["items"][0].is_null()).await;
    let ending = async || {
        scale(1).await;
        namespace.ready("helper").await;
        namespace.client("helper").await.ended(&id).await
    };

    scale(0).await;
    eventually("the drain", async || {
        namespace
            .kubectl("logs -l cardinal.dev/agent=helper")
            .await
            .contains("draining")
            .then_some(())
    })
    .await;
    gate.cancel();
    stopped().await;
    assert!(tools.ran().is_empty());
    copy_store(folder, backup.path().to_str().unwrap()).await;
    assert_eq!((state(&ending().await), tools.ran().len()), ("COMPLETED", 1));

    scale(0).await;
    stopped().await;
    copy_store(backup.path().to_str().unwrap(), folder).await;
    let task = ending().await;
    assert!(
        task["metadata"][REASON] == "Interrupted" && status_text(&task).contains("restored from a backup"),
        "{task}"
    );
    assert_eq!(
        (
            tools.ran().len(),
            namespace.usage_after("helper", 2).await["totalTokens"].take()
        ),
        (1, json!(220))
    );
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn an_agent_that_is_deleted_and_applied_again_has_its_tasks_and_totals_back() {
    let namespace = Namespace::with_helper("reborn", json!({})).await;
    let task = namespace.client("helper").await.send("Hi").await;
    namespace.kubectl("delete agent helper").await;
    namespace
        .until("deployments,services,pods", |left| left["items"][0].is_null())
        .await;
    namespace.apply(&[agent("helper", json!({}))]).await;
    assert_eq!(
        namespace.ready("helper").await["status"]["usage"]["totalTokens"],
        110
    );
    assert_eq!(namespace.client("helper").await.task(&task["id"]).await, task);
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn totals_neither_fall_nor_double_when_the_store_changes_and_changes_back() {
    let namespace = Namespace::with_helper("switched", json!({})).await;
    let ephemeral = json!({"ephemeral": {}});
    for (tasks, storage) in [(1, ephemeral), (2, json!(null))] {
        namespace.client("helper").await.send("Hi").await;
        namespace
            .patch("agent/helper", json!({"spec": {"storage": storage}}))
            .await;
        namespace.ready("helper").await;
        namespace.pod("helper").await;
        assert_eq!(
            namespace.usage_after("helper", tasks).await["totalTokens"],
            110 * tasks
        );
    }
    namespace.client("helper").await.send("Hi").await;
    assert_eq!(
        namespace.usage_after("helper", 3).await["totalTokens"],
        namespace.provider.billed_tokens()
    );
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_restored_backup_neither_lowers_nor_doubles_totals_and_refills_no_cap() {
    let namespace = Namespace::create("restore").await;
    let model = namespace.model(json!({"pricing": {"inputPerMillion": 1000, "outputPerMillion": 1000}}));
    namespace
        .apply(&[
            model,
            agent("helper", json!({"budget": {"perMonth": {"tokens": 100_000}}})),
        ])
        .await;
    namespace.ready("helper").await;
    let (folder, backup) = (
        &namespace.volume("helper").await,
        crate::support::process::scratch_dir(),
    );

    // The snapshot is taken while a task has one call behind it and one running.
    let (client, gate) = (namespace.client("helper").await, Gate::new());
    let kept = client.send("Hi").await;
    namespace
        .provider
        .script([Reply::calls(&[("unknown", json!({}))]), Reply::held(&gate)]);
    let mut running = client.open("SendStreamingMessage", message("Hi")).await;
    let running_id = running.next().await.unwrap()["task"]["id"].take();
    while running.next().await.unwrap()["artifactUpdate"].is_null() {}
    copy_store(folder, backup.path().to_str().unwrap()).await;
    gate.cancel();
    running.rest().await;
    client.send("Hi").await;
    assert_eq!(namespace.usage_after("helper", 3).await["totalTokens"], 440);

    namespace
        .patch("agent/helper", json!({"spec": {"deployment": {"replicas": 0}}}))
        .await;
    namespace.until("pods", |pods| pods["items"][0].is_null()).await;
    copy_store(backup.path().to_str().unwrap(), folder).await;
    namespace
        .patch("agent/helper", json!({"spec": {"deployment": null}}))
        .await;
    namespace.ready("helper").await;
    let client = namespace.client("helper").await;
    assert_eq!(client.task(&kept["id"]).await, kept);
    // The task that was running needs no more tools, so it is finished a second time.
    assert_eq!(state(&client.ended(&running_id).await), "COMPLETED");
    let last = client.send("Hi").await;
    let status = namespace
        .until("agent/helper", |it| {
            it["status"]["usage"]["recentTasks"][0]["id"] == last["id"]
        })
        .await["status"]
        .take();
    assert_eq!(namespace.provider.billed_tokens(), 660);
    let usage = &status["usage"];
    assert_eq!(
        [&usage["totalTokens"], &usage["thisMonth"]["totalTokens"]],
        [660; 2]
    );
    assert_eq!(usage["cost"]["amount"], "0.66");
    assert!(status["budget"]["perMonth"]["tokensLeft"].as_u64().unwrap() <= 100_000 - 660);
    assert_eq!(namespace.recorded_tokens().await, 660);
    assert!(namespace.kubectl("get events").await.contains("StoreRolledBack"));
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn an_ephemeral_pod_that_is_killed_leaves_a_mark_and_one_that_drains_leaves_none() {
    let namespace = Namespace::with_helper("fleeting", json!({"storage": {"ephemeral": {}}})).await;
    for (tasks, is_killed) in [(1, false), (2, true)] {
        namespace.client("helper").await.send("Hi").await;
        namespace.usage_after("helper", tasks).await;
        let pod = namespace.pod("helper").await;
        let name = pod["metadata"]["name"].as_str().unwrap();
        if is_killed {
            assert!(kill_container(&pod, "STOP").await);
        }
        namespace
            .kubectl(&format!("delete pod {name} --force={is_killed}"))
            .await;
        namespace.pod("helper").await;
        namespace.ready("helper").await;
        let has_ended = |store: &serde_json::Value| store["ephemeral"] != true || store["hasEnded"] == true;
        let is_settled = |agent: &serde_json::Value| {
            agent["status"]["stores"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|store| !has_ended(store))
                .count()
                == 1
                && agent["status"]["incompleteSince"].is_string() == is_killed
        };
        namespace.until("agent/helper", is_settled).await;
    }
    assert!(namespace.get("usagerecords").await["items"][0]["spec"]["staleSince"].is_string());
    assert_eq!(namespace.recorded_tokens().await, 220);
}
