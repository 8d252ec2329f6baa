//! What GitOps tools and other owners rely on.

use serde_json::{Value, json};

use crate::{
    cli::bad_objects,
    support::{
        agent,
        client::state,
        cluster::{Namespace, condition},
        process::{CARDINAL, execute, stderr, stdout},
        secret,
    },
};

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn the_api_server_refuses_what_compile_refuses_and_takes_every_example() {
    let namespace = Namespace::create("validation").await;
    let dry_run = ["apply", "--dry-run=server", "-o", "json", "-f", "-"];
    for (object, field) in bad_objects() {
        let output = namespace.try_kubectl(&dry_run, &object.to_string()).await;
        assert!(
            !output.status.success() && stderr(&output).contains(field),
            "{object}\n{}",
            stderr(&output)
        );
    }
    let defaulted = stdout(
        &namespace
            .try_kubectl(&dry_run, &namespace.model(json!({})).to_string())
            .await,
    );
    assert_eq!(
        serde_json::from_str::<Value>(&defaulted).unwrap()["spec"]["maxTokens"],
        8192
    );
    assert!(
        namespace
            .kubectl("explain cag.spec.suspend")
            .await
            .contains("emergency stop")
    );

    // This cluster has no Gateway API, so the route is left out.
    let examples = [
        "",
        "/app",
        "/hosted",
        "/laptop",
        "/team",
        "/own-agent",
        "/own-tools",
        "/gateway/agent.yaml",
    ]
    .map(|path| format!("-f examples{path}"));
    namespace
        .kubectl(&format!(
            "apply --dry-run=server --warnings-as-errors {}",
            examples.join(" ")
        ))
        .await;
    for name in ["flux-system", "sre"] {
        Namespace::create(name).await;
    }
    let folders = ["platform/models", "platform/tenants", "teams/sre"]
        .map(|it| format!("-f examples/repository/{it}"))
        .join(" ");
    let apply = format!("apply --dry-run=server {folders}");
    stdout(&execute("kubectl", &apply.split(' ').collect::<Vec<_>>(), "").await);
    let compile = [
        "compile",
        "-n",
        "validation",
        "--controller-namespace",
        "validation",
        "-R",
        "-f",
        "examples",
    ];
    let children = stdout(&execute(CARDINAL, &compile, "").await);
    stdout(
        &execute(
            "kubectl",
            &[&dry_run[..], &["--warnings-as-errors"]].concat(),
            &children,
        )
        .await,
    );
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn every_order_of_applying_ends_ready() {
    let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
    let apply = async |order: [usize; 3]| {
        let namespace = Namespace::create(&format!("order-{}{}{}", order[0], order[1], order[2])).await;
        let model = namespace
            .model(json!({"apiKeySecretRef": {"name": "key", "key": "value"}, "temperature": 0.0000001}));
        let objects = [agent("helper", json!({})), model, secret("key", "value", "k")];
        for index in order {
            namespace.apply(&objects[index..=index]).await;
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        }
        namespace.ready("helper").await;
        assert_eq!(
            state(&namespace.client("helper").await.send("Hi").await),
            "COMPLETED"
        );
        namespace.kubectl("delete agent helper").await;
    };
    futures::future::join_all(orders.map(apply)).await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn children_are_repaired_and_pruned_and_inherit_no_tracking_labels() {
    let namespace = Namespace::create("drift").await;
    let mut tracked = agent("helper", json!({"deployment": {"labels": {"team": "sre"}}}));
    tracked["metadata"]["labels"] =
        json!({"app.kubernetes.io/instance": "tracked", "kustomize.toolkit.fluxcd.io/name": "tracked"});
    tracked["metadata"]["annotations"] = json!({"argocd.argoproj.io/tracking-id": "tracked"});
    namespace.apply(&[namespace.model(json!({})), tracked]).await;
    namespace.ready("helper").await;
    assert!(
        !namespace
            .kubectl("get deployments,pods,services,configmaps,serviceaccounts,pvc -o jsonpath={..metadata}")
            .await
            .contains("tracked")
    );

    // The card is signed anew, and ECDSA never signs alike twice.
    let signature = regex::Regex::new(r#""signature":\s*"[^"]+""#).unwrap();
    let unsigned = |map: &Value| {
        signature
            .replace_all(map["data"]["bundle.json"].as_str().unwrap(), "")
            .into_owned()
    };
    let bundle = unsigned(&namespace.get("configmap/cardinal-helper").await);
    namespace
        .patch(
            "configmap/cardinal-helper",
            json!({"data": {"bundle.json": "{}"}}),
        )
        .await;
    namespace
        .until("configmap/cardinal-helper", |map| unsigned(map) == bundle)
        .await;
    namespace.kubectl("scale deployment/helper --replicas 0").await;
    namespace
        .until("deployment/helper", |deployment| {
            deployment["spec"]["replicas"] == 1
        })
        .await;
    assert_eq!(
        namespace.kubectl("get replicasets -o name").await.lines().count(),
        1,
        "a repair changed the pod"
    );
    namespace.kubectl("delete service helper").await;
    namespace.until("service/helper", Value::is_object).await;
    namespace
        .kubectl("label service/helper cardinal.dev/agent-")
        .await;
    namespace
        .until("service/helper", |service| {
            service["metadata"]["labels"]["cardinal.dev/agent"] == "helper"
        })
        .await;

    namespace
        .kubectl("annotate agent/helper cardinal.dev/reconcile=disabled")
        .await;
    namespace.reason("helper", "Paused").await;
    namespace
        .patch(
            "agent/helper",
            json!({"spec": {"deployment": {"name": "renamed", "labels": null}}}),
        )
        .await;
    namespace.reason("helper", "Paused").await;
    assert!(namespace.get("deployment/renamed").await.is_null());
    namespace
        .kubectl("annotate agent/helper cardinal.dev/reconcile-")
        .await;
    assert_eq!(
        namespace.ready("helper").await["status"]["url"],
        "http://renamed.drift.svc:8080"
    );
    namespace
        .until("deployment/helper service/helper serviceaccount/helper", |left| {
            left["items"][0].is_null()
        })
        .await;
    assert!(namespace.pod("helper").await["metadata"]["labels"]["team"].is_null());
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn an_edit_removes_what_a_child_was_made_with_and_keeps_what_others_added() {
    let namespace = Namespace::create("removal").await;
    let spec =
        json!({"deployment": {"annotations": {"ours": "1"}, "serviceAccountAnnotations": {"ours": "1"}}});
    namespace
        .apply(&[namespace.model(json!({})), agent("helper", spec)])
        .await;
    namespace.ready("helper").await;
    namespace
        .kubectl("annotate deployment/helper serviceaccount/helper theirs=1")
        .await;
    namespace
        .patch("agent/helper", json!({"spec": {"deployment": null}}))
        .await;
    for child in ["deployment/helper", "serviceaccount/helper"] {
        let child = namespace
            .until(child, |it| it["metadata"]["annotations"]["ours"].is_null())
            .await;
        assert_eq!(child["metadata"]["annotations"]["theirs"], "1");

        assert!(child["spec"]["template"]["metadata"]["annotations"]["ours"].is_null());
    }
    namespace.ready("helper").await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn anothers_object_is_never_seized() {
    let namespace = Namespace::create("conflict").await;
    namespace
        .kubectl("create service clusterip helper --tcp 80")
        .await;
    let theirs = namespace.get("service/helper").await;
    let misspelt = json!({"storage": {"volume": {"storageClassName": "none"}}});
    namespace
        .apply(&[namespace.model(json!({})), agent("helper", misspelt)])
        .await;
    assert!(namespace.reason("helper", "NameConflict").await["status"]["url"].is_null());
    namespace
        .kubectl("delete agent helper --cascade=foreground")
        .await;
    namespace.apply(&[agent("helper", json!({}))]).await;
    let stalled = namespace.reason("helper", "NameConflict").await;
    assert!(
        condition(&stalled, "Stalled")["message"]
            .as_str()
            .unwrap()
            .contains("set spec.deployment.name")
    );
    assert_eq!(namespace.get("service/helper").await, theirs);
    assert_eq!(namespace.kubectl("get deployments,pvc -o name").await, "");
    assert!(
        stalled["status"]["usage"].is_null(),
        "usage that is unknown is not zero"
    );
    namespace.kubectl("delete service helper").await;
    let url = namespace.ready("helper").await["status"]["url"].take();

    namespace
        .patch(
            "agent/helper",
            json!({"spec": {"deployment": {"name": "default"}, "suspend": true}}),
        )
        .await;
    namespace
        .kubectl("wait --for=condition=Suspended agent/helper --timeout=150s")
        .await;
    assert_eq!(
        namespace.reason("helper", "NameConflict").await["status"]["url"],
        url
    );
    let stranger = namespace
        .token("default", "cardinal.dev/conflict/helper/admin")
        .await;
    assert_eq!(
        namespace
            .client("helper")
            .await
            .with_token(stranger)
            .get("/usage")
            .await
            .status(),
        403
    );
}
