//! From the chart and image of an earlier commit, which `scripts/earlier-release` builds.

use serde_json::{Value, json};

use crate::support::{
    agent,
    client::{approve, follow_up, state},
    cluster::Namespace,
    process::{execute, stdout, tool},
    provider::Reply,
};

async fn helm(args: &str) {
    let args: Vec<_> = args
        .split(' ')
        .chain(["--namespace", "cardinal-system", "--wait"])
        .collect();
    stdout(&execute("helm", &args, "").await);
}

#[tokio::test]
#[ignore = "needs a cluster of its own; `make test` runs it"]
async fn tasks_and_totals_survive_an_upgrade_a_rollback_and_an_uninstall() {
    let namespace = Namespace::create("upgrade").await;
    helm("uninstall cardinal").await;
    namespace.kubectl("delete crds --all").await;
    stdout(
        &execute(
            "ctr",
            &["-n", "k8s.io", "images", "import", &tool("earlier/image.tar")],
            "",
        )
        .await,
    );
    helm(&format!(
        "install cardinal {} --set image.tag=earlier",
        tool("earlier/charts/cardinal")
    ))
    .await;
    let spec = json!({"askUser": true, "budget": {"perMonth": {"tokens": 100_000}}});
    namespace
        .apply(&[namespace.model(json!({})), agent("helper", spec)])
        .await;

    let (mut stored, mut paused) = (Vec::<Value>::new(), None::<Value>);
    let current = concat!("localhost/cardinal:", env!("CARGO_PKG_VERSION"));
    let upgrade = "upgrade cardinal charts/cardinal --reset-values";
    for (change, image) in [
        ("", "localhost/cardinal:earlier"),
        (upgrade, current),
        ("rollback cardinal 1", "localhost/cardinal:earlier"),
        (upgrade, current),
    ] {
        if !change.is_empty() {
            helm(change).await;
        }
        namespace
            .until("pods", |pods| {
                pods["items"][1].is_null() && pods["items"][0]["spec"]["containers"][0]["image"] == image
            })
            .await;
        namespace.kubectl("rollout status deployment/helper").await;
        namespace.ready("helper").await;
        let explained = namespace
            .try_kubectl(&["get", "crd/modelconfigs.cardinal.dev", "-o", "json"], "")
            .await;
        assert_eq!(stdout(&explained).contains("readToEnd"), image == current);

        let client = namespace.client("helper").await;
        for task in &stored {
            assert_eq!(&client.task(&task["id"]).await, task);
        }
        if let Some(paused) = paused.take() {
            stored.push(client.send_with(approve(&paused, true)).await);
            stored.push(client.send_with(follow_up(&stored[0], "More")).await);
            assert_eq!(
                namespace.provider.last_request().body["messages"][1]["content"],
                "First"
            );
        } else {
            stored.push(client.send("First").await);
        }
        assert!(stored.iter().all(|task| state(task) == "COMPLETED"));
        namespace.provider.script([Reply::calls(&[(
            "ask_user",
            json!({"questions": [{"question": "Which?"}]}),
        )])]);
        paused = Some(client.send("Hi").await);
        let billed = namespace.provider.billed_tokens();
        let is_whole = |agent: &Value| {
            agent["status"]["usage"]["totalTokens"] == billed
                && agent["status"]["budget"]["perMonth"]["tokensLeft"] == 100_000 - billed
        };
        namespace.until("agent/helper", is_whole).await;
    }
    assert_eq!(
        namespace.recorded_tokens().await,
        namespace.provider.billed_tokens()
    );

    // What the earlier release spent was in the team's record alone, until this one filed it.
    assert_eq!(namespace.filed_tokens().await, namespace.provider.billed_tokens());

    helm("uninstall cardinal").await;
    assert_eq!(
        namespace.get("agent/helper").await["status"]["usage"]["totalTokens"],
        namespace.provider.billed_tokens()
    );
    assert_eq!(
        state(&namespace.client("helper").await.send("Hi").await),
        "COMPLETED"
    );
    helm("install cardinal charts/cardinal").await;
    namespace.kubectl("delete agent helper").await;
    assert!(namespace.get("usagerecords").await["items"][0]["spec"]["staleSince"].is_null());
    assert_eq!(
        namespace.recorded_tokens().await,
        namespace.provider.billed_tokens()
    );
}
