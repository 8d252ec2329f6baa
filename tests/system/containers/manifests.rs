//! What a container compiles to, and what is refused.

use serde_json::{Value, json};

use crate::support::{
    agent,
    image::own_image,
    list,
    process::{CARDINAL, execute, stderr, stdout},
    provider::Api,
    resource,
};

async fn compile(model: Value, spec: Value) -> std::process::Output {
    let model = resource(
        "ModelConfig",
        "model",
        Api::Azure.spec("https://models.example.com"),
        model,
    );
    execute(
        CARDINAL,
        &["compile", "-f", "-"],
        &list(&[model, agent("helper", spec)]),
    )
    .await
}

#[tokio::test]
async fn the_image_gets_its_own_volumes_and_variables_and_none_of_cardinals() {
    let volumes = json!([{"name": "data", "emptyDir": {}}]);
    let mut spec = own_image(
        json!({"volumes": volumes, "volumeMounts": [{"name": "data", "mountPath": "/data"}], "envFrom": [{"secretRef": {"name": "search"}}]}),
    );
    spec["deployment"] = json!({"runtimeClassName": "gvisor"});
    let objects: Vec<Value> = serde_saphyr::from_multiple(&stdout(&compile(json!({}), spec).await)).unwrap();
    let of_kind = |kind: &str| &objects.iter().find(|object| object["kind"] == kind).unwrap()["spec"];
    let pod = &of_kind("Deployment")["template"]["spec"];
    let image = &pod["containers"][1];
    assert_eq!(pod["runtimeClassName"], "gvisor");
    assert_eq!(
        image["volumeMounts"],
        json!([{"name": "image-data", "mountPath": "/data"}])
    );
    assert_eq!(image["envFrom"], json!([{"secretRef": {"name": "search"}}]));
    assert!(
        image["env"]
            .as_array()
            .unwrap()
            .contains(&json!({"name": "AZURE_OPENAI_ENDPOINT", "value": "http://127.0.0.1:18082"}))
    );
    assert_eq!(
        of_kind("NetworkPolicy")["ingress"],
        json!([{"ports": [{"port": 18080, "protocol": "TCP"}, {"port": 18081, "protocol": "TCP"}]}])
    );
}

#[tokio::test]
async fn an_image_gets_no_default_cloud_role_and_an_anonymous_one_no_open_door() {
    let model = resource(
        "ModelConfig",
        "model",
        Api::OpenAI.spec("https://models.example.com"),
        json!({}),
    );
    let mut spec = own_image(json!({}));
    spec["access"] = json!({"anonymous": true});
    let tools = resource(
        "ToolServer",
        "tools",
        json!({"container": {"image": "own", "command": ["serve"]}}),
        json!({}),
    );
    let defaults = json!({"deployment": {"serviceAccountAnnotations": {"role": "cloud-role"}, "nodeSelector": {"pool": "agents"}}});
    let args = ["compile", "-f", "-", "--agent-defaults", &defaults.to_string()];
    let printed = stdout(&execute(CARDINAL, &args, &list(&[model, agent("helper", spec), tools])).await);
    let counts = ["cloud-role", "pool: agents", "kind: NetworkPolicy", "name: HOST"]
        .map(|text| printed.matches(text).count());
    assert_eq!(counts, [0, 2, 1, 1], "{printed}");
}

#[tokio::test]
async fn what_would_give_the_image_the_key_is_refused() {
    let own_key = own_image(json!({"envFrom": [{"secretRef": {"name": "key"}}]}));
    assert!(stderr(&compile(json!({}), own_key).await).contains("spec.container.envFrom[0]"));
    let identity =
        json!({"provider": "Bedrock", "bedrock": {"region": "us-east-1"}, "apiKeySecretRef": null});
    assert!(stderr(&compile(identity, own_image(json!({}))).await).contains("cloud identity"));
    assert!(
        stderr(&compile(json!({}), json!({"container": {"image": "own"}})).await).contains("systemMessage")
    );
}
