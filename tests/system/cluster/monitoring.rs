//! The chart's alerts and dashboard, against a real Prometheus.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{
    agent,
    client::Client,
    cluster::{NODE, Namespace},
    eventually,
    process::{Process, execute, scratch_dir, stdout},
    provider::{Api, Reply, Step, text},
    resource,
    shared_model::shared_model,
};

const ALERTS: &str = "charts/cardinal/monitoring/alerts.yaml";
const DASHBOARD: &str = include_str!("../../../charts/cardinal/monitoring/dashboard.json");

/// Finds its targets as the chart's PodMonitors tell the Prometheus Operator to.
async fn scrape_jobs() -> Value {
    let values = "metrics.enabled=true,metrics.podMonitor=true";
    let args = [
        "template",
        "cardinal",
        "charts/cardinal",
        "-s",
        "templates/monitoring.yaml",
        "--set",
        values,
    ];
    let rendered = stdout(&execute("helm", &args, "").await);
    let job = |monitor: &Value| {
        let spec = &monitor["spec"];
        let equal = spec["selector"]["matchLabels"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(key, value)| format!("{key}={value}"));
        let present = spec["selector"]["matchExpressions"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| it["key"].to_string());
        let label = equal
            .chain(present)
            .collect::<Vec<_>>()
            .join(",")
            .replace('"', "");
        let discovery = json!({
            "role": "pod", "kubeconfig_file": std::env::var("KUBECONFIG").unwrap(),
            "namespaces": {"names": ["cardinal-system", "watched"]}, "selectors": [{"role": "pod", "label": label}],
        });
        let port = json!({"action": "keep", "source_labels": ["__meta_kubernetes_pod_container_port_name"], "regex": spec["podMetricsEndpoints"][0]["port"]});
        json!({"job_name": monitor["metadata"]["name"], "kubernetes_sd_configs": [discovery], "relabel_configs": [port]})
    };
    serde_saphyr::from_multiple::<Value>(&rendered)
        .unwrap()
        .iter()
        .map(job)
        .collect()
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn metrics_agree_with_status_and_every_alert_and_panel_finds_them() {
    let _alone = super::CONTROLLER.lock().await;
    let (namespace, dir) = (Namespace::create("watched").await, scratch_dir());
    let cap = json!({"perDay": {"tokens": 1000}});
    namespace
        .apply(&[
            namespace
                .model(json!({"maxTokens": 20, "pricing": {"inputPerMillion": 3, "outputPerMillion": 15}})),
            agent("helper", json!({"budget": cap})),
            agent("broken", json!({"modelConfig": "missing"})),
            resource("Budget", "all", cap, json!({})),
            shared_model(
                "keyless",
                Api::Anthropic,
                &namespace.provider.url,
                json!({"apiKeySecretRef": {"name": "missing", "key": "value"}}),
            ),
        ])
        .await;
    namespace.ready("helper").await;
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [std::fs::canonicalize(ALERTS).unwrap()],
        "scrape_configs": scrape_jobs().await,
    });
    std::fs::write(dir.path().join("prometheus.yml"), config.to_string()).unwrap();
    let mut command = Command::new("prometheus");
    command.arg(format!("--web.listen-address={NODE}:9090"));
    let (_server, prometheus) = (
        Process::of(command, dir.path()),
        Client::new(&format!("http://{NODE}:9090")),
    );
    let first = async |query: &str| {
        let url =
            reqwest::Url::parse_with_params(&format!("{}/api/v1/query", prometheus.url), [("query", query)])
                .unwrap();
        let ask = async || {
            let answer: Value = prometheus
                .http
                .get(url.clone())
                .send()
                .await
                .ok()?
                .json()
                .await
                .ok()?;
            assert_ne!(answer["errorType"], "bad_data", "{query}: {answer}");
            answer["data"]["result"][0]["value"][1]
                .as_str()
                .filter(|value| *value != "NaN")
                .map(String::from)
        };
        eventually(query, ask).await
    };
    let is_alerting = async |name: &str| first(&format!("ALERTS{{alertname='{name}'}}")).await;

    let client = namespace.client("helper").await;
    client.send("Hi").await;
    first(
        "cardinal_agent_tokens_total{agent_namespace='watched'} and on (agent) cardinal_store_tokens_total",
    )
    .await;
    namespace.provider.script([
        Reply::of([text("Once"), Step::Stop("length"), Step::Close]),
        Reply::answer().without_usage(),
        Reply::answer().billing(600, 10),
    ]);
    for _ in 0..3 {
        client.send("Hi").await;
    }
    let usage = namespace.usage_after("helper", 4).await;
    for source in ["agent", "store"] {
        for (metric, value) in [
            ("tokens", &usage["totalTokens"]),
            ("cost", &usage["cost"]["amount"]),
            ("unreported_calls", &json!(1)),
            ("tasks", &json!(4)),
        ] {
            let value = value.to_string().replace('"', "");
            first(&format!(
                "sum(cardinal_{source}_{metric}_total{{agent_namespace='watched'}}) == {value}"
            ))
            .await;
        }
    }

    for query in [
        "cardinal_controller_reconciles_total{kind='Agent'} > 0",
        "cardinal_controller_reconcile_duration_seconds_count{kind='Budget'} > 0",
        "cardinal_controller_reconcile_errors_total{kind='Agent'}",
        "cardinal_controller_scrape_reports_total > 0",
        "cardinal_controller_scrape_errors_total",
    ] {
        first(query).await;
    }

    for _ in 0..4 {
        namespace.provider.script([Reply::refusal(401, json!("revoked"))]);
        client.send("Hi").await;
    }
    first("cardinal_agent_running_tokens{agent_namespace='watched'} == 0").await;
    let rules: Value = serde_saphyr::from_str(&std::fs::read_to_string(ALERTS).unwrap()).unwrap();
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        let expression = rule["expr"].as_str().unwrap();
        match (
            expression.strip_prefix("absent"),
            expression.strip_suffix(" == 1"),
        ) {
            (Some(present), _) => first(present).await,
            (_, Some(gauge)) if gauge.contains("storage_low") || gauge.contains("shared_model") => {
                first(gauge).await
            }
            _ => is_alerting(rule["alert"].as_str().unwrap()).await,
        };
    }
    for panel in serde_json::from_str::<Value>(DASHBOARD).unwrap()["panels"]
        .as_array()
        .unwrap()
    {
        let query = panel["targets"][0]["expr"]
            .as_str()
            .unwrap()
            .replace("$namespace", "watched")
            .replace("$agent", ".*");
        first(&query.replace("$__range", "5m").replace("$__rate_interval", "5m")).await;
    }
    let through_a_gateway = client
        .http
        .get(format!("{}/metrics", client.url))
        .header("x-forwarded-for", "192.0.2.1");
    assert_eq!(through_a_gateway.send().await.unwrap().status(), 401);
    namespace.kubectl("delete clustermodelconfig keyless").await;
}
