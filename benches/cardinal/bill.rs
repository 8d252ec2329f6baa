//! A month's records of many Agents: correcting them, and reading them.

use std::time::Instant;

use cardinal::accounting::utc_day;
use jiff::{Timestamp, ToSpan};
use kube::Client;
use serde_json::{Value, json};

use crate::{
    commands,
    measure::{ms_since, row, table},
    support::{cluster::Namespace, resource},
    versus::fleet::{create_all, names},
};

const AGENTS: usize = 1000;
const NAMESPACE: &str = "bill";

/// A month in which every Agent has spent on every day.
async fn record_a_month(client: &Client) -> String {
    let first = utc_day(Timestamp::now())
        .first_of_month()
        .saturating_sub(1.month());
    let (month, cost) = (
        first.strftime("%Y-%m").to_string(),
        json!({"amount": "1.25", "currency": "USD", "source": "pricing_table"}),
    );
    let days = first.series(1.day()).take(first.days_in_month() as usize);
    let spend = |day| json!({"day": day, "model": "m", "attribution": 0, "store": "a", "revision": 1, "spend": {"inputTokens": 900, "outputTokens": 100, "totalTokens": 1000, "cost": cost}});
    let rows: Value = days.map(spend).collect();
    let record = |name: String| {
        let spec = json!({"agent": name, "month": month, "rows": rows, "total": {}, "attributions": [{"labels": {"team": "sre"}}]});
        let mut record = resource("UsageRecord", &format!("{name}-{month}"), spec, json!({}));
        record["metadata"]["labels"] = json!({"cardinal.dev/month": month, "cardinal.dev/agent": name});
        record
    };
    create_all(client, NAMESPACE, names(AGENTS).map(record)).await;
    month
}

pub async fn run() {
    let namespace = Namespace::create(NAMESPACE).await;
    let client = Client::try_default().await.unwrap();
    table(&["A month of 1,000 Agents", "ms"]);
    let month = record_a_month(&client).await;
    for (name, price) in [
        ("A PriceCorrection, with the records' first filing", 1),
        ("An edit of that PriceCorrection", 2),
    ] {
        let pricing = json!({"inputPerMillion": price, "outputPerMillion": price});
        let spec = json!({"model": "m", "from": format!("{month}-01"), "to": format!("{month}-28"), "pricing": pricing, "reason": "Timed."});
        let started = Instant::now();
        namespace
            .apply(&[resource("PriceCorrection", "all", spec, json!({}))])
            .await;
        let corrected = format!("{} USD", 28 * price * AGENTS / 1000);
        namespace
            .until("pricecorrection/all", |it| it["status"]["corrected"] == corrected)
            .await;
        row(name, &[ms_since(started)]);
    }
    for (name, output) in [
        ("`cardinal usage -A`, for a month", "table"),
        ("The same as FOCUS", "focus"),
    ] {
        commands::time(name, &["usage", "-A", "--month", &month, "-o", output], "").await;
    }
}
