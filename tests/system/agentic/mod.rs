//! Tools, delegation, pauses and budgets.

mod approvals;
mod budgets;
mod caps;
mod charges;
mod delegation;
mod foreign;
mod resume;
mod shapes;
mod tools;
mod window;

use serde_json::{Value, json};

use crate::support::{
    mcp::Mcp,
    process::Laptop,
    provider::{Api, Provider},
    proxy::Relay,
};

fn priced() -> Value {
    json!({"pricing": {"inputPerMillion": 3, "outputPerMillion": 15}})
}

/// An agent with the tools of one server, `reference` being the rest of its entry in `tools`.
async fn with_tools(api: Api, server: &Mcp, mut reference: Value) -> Laptop {
    reference["name"] = "tools".into();
    Laptop::with(
        api,
        priced(),
        json!({"tools": [{"server": reference}], "askUser": true}),
        &[server.resource("tools", json!({}))],
    )
    .await
}

/// An agent that delegates to `child`, through a relay that outlasts the child's restarts.
async fn parent_of(child: &Laptop, mut spec: Value) -> (Laptop, Relay) {
    let relay = Relay::to(&child.url).await;
    spec["tools"] = json!([{"agent": {"name": "child", "url": relay.url}}]);
    (Laptop::with(Api::OpenAI, priced(), spec, &[]).await, relay)
}

/// The tool results in the provider's last request, in either API's shape.
fn results(provider: &Provider) -> Vec<String> {
    let body = provider.last_request().body;
    let of = |message: &Value| match message["content"].as_array() {
        Some(blocks) => blocks
            .iter()
            .filter(|block| block["type"] == "tool_result")
            .map(|block| block["content"].clone())
            .collect(),
        None if message["role"] == "tool" => vec![message["content"].clone()],
        None => Vec::new(),
    };
    body["messages"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(of)
        .map(|text| text.as_str().unwrap().into())
        .collect()
}

fn last_result(provider: &Provider) -> Value {
    serde_json::from_str(results(provider).last().unwrap()).unwrap()
}

#[tokio::test]
async fn random_delegation_trees_match_the_bill_and_keep_their_budgets() {
    let tally = crate::support::trees::run(300).await;
    assert_eq!(tally.deepest, 5);
    assert!(
        [
            tally.exact,
            tally.estimated,
            tally.pauses,
            tally.canceled,
            tally.out_of_budget
        ]
        .iter()
        .all(|count| *count > 0),
        "{tally:?}"
    );
}
