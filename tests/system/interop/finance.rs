//! Price tables as their keepers publish them, and the FinOps Foundation's validator.

use axum::{Json, Router, routing::get};
use serde_json::{Value, json};

use super::in_repository;
use crate::support::process::{CARDINAL, execute, scratch_dir, stderr, stdout, tool};

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn litellm_s_own_calculator_agrees_with_the_prices_read_from_its_table() {
    let script = in_repository("tests/clients/litellm_prices.py");
    let output = execute(&tool("litellm/bin/python"), &[&script, CARDINAL], "").await;
    let outcome: Value = serde_json::from_str(stdout(&output).lines().last().unwrap()).unwrap();
    assert!(
        outcome["compared"].as_u64() > Some(500) && outcome["different"] == json!([]),
        "{outcome}"
    );
}

/// A stand-in for the API server, as the validator needs none of a cluster.
async fn serve_records(records: Value) -> String {
    let list = |items: Value| get(async move || Json(json!({"metadata": {}, "items": items})));
    let router = Router::new()
        .route("/apis/cardinal.dev/v1alpha1/clusterusagerecords", list(records))
        .route("/apis/cardinal.dev/v1alpha1/usagerecords", list(json!([])));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    json!({"current-context": "a", "clusters": [{"name": "a", "cluster": {"server": url}}], "contexts": [{"name": "a", "context": {"cluster": "a"}}]}).to_string()
}

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn the_validator_accepts_a_bill_with_corrections_currencies_and_unknown_costs() {
    let cost = |amount: &str, currency: &str| json!({"amount": amount, "currency": currency, "source": "pricing_table"});
    let row = |day: u8, model: &str, cost: Value, corrected: Option<Value>| {
        let spend = json!({"inputTokens": 900, "outputTokens": 100, "totalTokens": 1000, "cost": cost});
        let correction = corrected.map(|cost| json!({"name": "january", "cost": cost}));
        json!({"day": format!("2027-01-{day:02}"), "model": model, "attribution": day % 2, "store": "a", "revision": 1, "spend": spend, "correction": correction})
    };
    let rows = [
        row(1, "m", cost("2", "USD"), None),
        row(2, "=m,\"x\"", cost("0.000001", "EUR"), None),
        row(3, "m", Value::Null, None),
        row(4, "m", cost("2", "USD"), Some(cost("0.5", "USD"))),
        row(31, "m", Value::Null, Some(cost("3", "USD"))),
    ];
    let attributions = json!([{}, {"labels": {"team": "sre", "sku.cardinal.dev/provider": "OpenAI"}}]);
    let spec = json!({"namespace": "sre", "agent": "a", "month": "2027-01", "total": {}, "rows": rows, "attributions": attributions,
        "namespaceLabels": [{"since": "2027-01-01", "labels": {"department": "eng"}}]});
    let dir = scratch_dir();
    let path = |name: &str| dir.path().join(name).display().to_string();
    std::fs::write(
        path("kubeconfig"),
        serve_records(json!([{"metadata": {}, "spec": spec}])).await,
    )
    .unwrap();
    let args = [
        "usage",
        "-A",
        "--month",
        "2027-01",
        "-o",
        "focus",
        "--kubeconfig",
        &path("kubeconfig"),
    ];
    let bill = stdout(&execute(CARDINAL, &args, "").await);

    // It exits with 0 whatever it finds, and looks for its rules below the current folder.
    let failures = async |bill: &str| {
        std::fs::write(path("bill.csv"), bill).unwrap();
        let script = r#"cd "$1"/lib/python3.12/site-packages && "$1"/bin/focus-validator --data-file "$2" --validate-version 1.2 --block-download --applicability-criteria "$3""#;
        let criteria =
            "USAGE_MEASUREMENT_SUPPORTED,SUB_ACCOUNT_SUPPORTED,TAGGING_SUPPORTED,ACCOUNT_NAMING_SUPPORTED";
        let output = execute(
            "sh",
            &["-c", script, "sh", &tool("focus"), &path("bill.csv"), criteria],
            "",
        )
        .await;
        let report = stdout(&output);
        assert!(report.contains("PASS"), "{report}{}", stderr(&output));
        // It checks both that an invoice's id is null and that it is not, and wants only one of those to hold.
        let is_failure = |line: &&str| line.contains("FAIL") && !line.contains("InvoiceId-C-005-C:");
        Vec::from_iter(report.lines().filter(is_failure).map(String::from))
    };
    assert_eq!(failures(&bill).await, Vec::<String>::new(), "{bill}");
    assert!(!failures(&bill.replace(",Usage,", ",Use,")).await.is_empty());
}
