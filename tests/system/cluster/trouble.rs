//! An Agent says when it fails, burns tokens or runs out of room.

use serde_json::{Value, json};

use crate::support::{
    agent,
    client::{message, state},
    cluster::{Namespace, condition},
    process::{execute, stdout},
    provider::{Gate, Reply},
};

async fn event(namespace: &Namespace, reason: &str) -> Value {
    let events = format!("events --field-selector reason={reason}");
    namespace
        .until(&events, |events| events["items"][0].is_object())
        .await["items"][0]
        .take()
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_revoked_key_degrades_the_agent_and_a_running_loop_shows_in_kubectl_get() {
    let namespace = Namespace::with_helper("revoked", json!({})).await;
    let client = namespace.client("helper").await;
    for _ in 0..3 {
        namespace.provider.script([Reply::refusal(
            401,
            json!("Incorrect API key, for the prompt hunter2"),
        )]);
        client.send("Hi").await;
    }
    namespace
        .kubectl("wait --for=condition=Degraded agent/helper --timeout=150s")
        .await;
    let degraded = namespace.ready("helper").await;
    assert!(
        condition(&degraded, "Degraded")["message"]
            .as_str()
            .unwrap()
            .contains("HTTP 401; check that the ModelConfig's key")
    );
    assert!(
        !degraded.to_string().contains("hunter2")
            && namespace.kubectl("get agents").await.contains("ProviderError")
    );
    assert_eq!(event(&namespace, "Degraded").await["type"], "Warning");

    let gate = Gate::new();
    namespace
        .provider
        .script([Reply::calls(&[("unknown", json!({}))]), Reply::held(&gate)]);
    let stream = client.open("SendStreamingMessage", message("Hi")).await;
    namespace
        .until("agent/helper", |agent| {
            agent["status"]["usage"]["running"]["totalTokens"] == 110
        })
        .await;
    assert!(namespace.kubectl("get agents").await.contains("1 (110 tokens)"));
    gate.cancel();
    stream.rest().await;
    client.send("Hi").await;
    client.send("Hi").await;
    assert!(namespace.usage_after("helper", 6).await["running"].is_null());
    assert!(condition(&namespace.get("agent/helper").await, "Degraded").is_null());
    event(&namespace, "Recovered").await;

    // One whose first call has not ended yet.
    namespace.provider.script([Reply::held(&Gate::new())]);
    let _running = client.begin().await;
    namespace
        .until("agent/helper", |agent| {
            agent["status"]["usage"]["running"]["tasks"] == 1
        })
        .await;
    namespace.kubectl("delete pods --all --force").await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_claim_that_is_nearly_full_says_so_and_grows_once_its_class_allows() {
    let namespace = Namespace::create("growing").await;
    let folder = format!("{}/volumes/growing", crate::support::cluster::state_dir());
    std::fs::create_dir(&folder).unwrap();
    let mount = async |options: &str| {
        stdout(&execute("mount", &["-t", "tmpfs", "-o", options, "tmpfs", &folder], "").await)
    };
    mount("size=32m").await;
    let anywhere = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}]}});
    let volume = json!({"size": "32Mi", "maxSize": "48Mi", "storageClassName": "growing"});
    namespace
        .apply(&[
            json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "growing"}, "provisioner": "example.com/by-hand"}),
            json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "growing"}, "spec": {"storageClassName": "growing",
                "capacity": {"storage": "32Mi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": folder}, "nodeAffinity": anywhere}}),
            namespace.model(json!({})),
            agent("helper", json!({"storage": {"volume": volume}})),
        ])
        .await;
    assert!(condition(&namespace.ready("helper").await, "StorageLow").is_null());
    let client = namespace.client("helper").await;
    let question = "word ".repeat(20_000);
    let fill_until = async |reason: &str| {
        while condition(&namespace.get("agent/helper").await, "StorageLow")["reason"] != reason {
            for _ in 0..3 {
                client.rpc("SendMessage", message(&question)).await;
            }
        }
    };

    fill_until("CannotGrow").await;
    assert_eq!(event(&namespace, "StorageLow").await["type"], "Warning");
    namespace
        .patch("storageclass/growing", json!({"allowVolumeExpansion": true}))
        .await;
    namespace
        .until("pvc/cardinal-helper", |claim| {
            claim["spec"]["resources"]["requests"]["storage"] == "48Mi"
        })
        .await;
    event(&namespace, "VolumeGrowing").await;

    // The test is the storage driver.
    mount("remount,size=48m").await;
    namespace.kubectl(r#"patch pvc/cardinal-helper --subresource status --type merge -p {"status":{"capacity":{"storage":"48Mi"}}}"#).await;
    namespace
        .until("agent/helper", |agent| condition(agent, "StorageLow").is_null())
        .await;
    namespace
        .patch("agent/helper", json!({"spec": {"systemMessage": "Be kind."}}))
        .await;
    namespace.ready("helper").await;
    assert_eq!(state(&client.send("Hi").await), "COMPLETED");
    fill_until("AtMaxSize").await;
    assert_eq!(
        namespace.get("pvc/cardinal-helper").await["spec"]["resources"]["requests"]["storage"],
        "48Mi"
    );
}
