//! Budgets and usage records, on real pods.

use std::cell::Cell;

use futures::future::join_all;
use serde_json::{Value, json};

use super::CONTROLLER;
use crate::support::{
    REASON, agent,
    client::{Client, message, state, status_text},
    cluster::{CONTROLLER_PODS, Namespace, condition, kill_container},
    eventually,
    process::{CARDINAL, execute, stdout},
    provider::{Gate, Provider, Reply, Step, text},
    resource,
};

fn member(name: &str, team: &str) -> Value {
    let mut agent = agent(name, json!({}));
    agent["metadata"]["labels"] = json!({"team": team});
    agent
}

fn budget(name: &str, caps: Value) -> Value {
    resource(
        "Budget",
        name,
        json!({"selector": {"matchLabels": {"team": name}}}),
        caps,
    )
}

pub fn used(budget: &Value) -> f64 {
    budget["status"]["caps"][0]["used"]
        .as_str()
        .map_or(-1.0, |amount| amount.parse().unwrap())
}

pub async fn usage(args: &str) -> String {
    stdout(
        &execute(
            CARDINAL,
            &[&["usage"][..], &args.split(' ').collect::<Vec<_>>()].concat(),
            "",
        )
        .await,
    )
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn the_report_the_statuses_and_the_bill_agree_after_deleting_and_relabelling() {
    let _alone = CONTROLLER.lock().await;
    let (namespace, system) = (
        Namespace::create("finance").await,
        Namespace::create("cardinal-system").await,
    );
    let model = namespace
        .model(json!({"maxTokens": 50, "pricing": {"inputPerMillion": 1000, "outputPerMillion": 1000}}));
    namespace
        .apply(&[
            model,
            member("one", "sre"),
            member("two", "sre"),
            member("three", "web"),
        ])
        .await;
    let send = async |name: &str| {
        namespace.ready(name).await;
        namespace.client(name).await.send("Hi").await
    };
    send("one").await;
    namespace.usage_after("one", 1).await;
    let budgets = [
        budget("sre", json!({"perMonth": {"cost": 5}})),
        budget("web", json!({"perDay": {"tokens": 9000}})),
    ];
    namespace.apply(&budgets).await;
    namespace
        .kubectl("wait --for=condition=Ready budgets --all --timeout=150s")
        .await;
    namespace.until("budget/sre", |budget| used(budget) == 0.11).await;

    send("two").await;
    namespace.kubectl("label agent/two team=web --overwrite").await;
    namespace
        .until("budget/web", |it| {
            it["status"]["summary"]["agents"] == 2 && condition(it, "Ready")["status"] == "True"
        })
        .await;
    send("two").await;
    send("three").await;

    // The Agent is deleted while no controller runs, and while its last task does.
    let (client, gate) = (namespace.client("one").await, Gate::new());
    system.kubectl("scale deployment/cardinal --replicas 0").await;
    system
        .until(CONTROLLER_PODS, |pods| pods["items"][0].is_null())
        .await;
    let unattended = client.send("Hi").await;
    namespace.provider.script([Reply::held(&gate)]);
    let (_, stream) = client.begin().await;
    namespace.kubectl("delete agent one --wait=false").await;
    system.kubectl("scale deployment/cardinal --replicas 1").await;
    assert_eq!(state(&unattended), "COMPLETED");
    namespace.until("deployment/one", Value::is_null).await;
    gate.cancel();
    stream.rest().await;
    namespace.until("agent/one", Value::is_null).await;
    namespace.kubectl("delete pvc cardinal-one").await;

    namespace
        .apply(&[
            member("one", "sre"),
            budget("sre", json!({"perMonth": {"cost": 0.68}})),
        ])
        .await;
    for _ in 0..2 {
        assert_eq!(state(&send("one").await), "COMPLETED");
    }
    let refused = send("one").await;
    assert!(
        refused["metadata"][REASON] == "BudgetExceeded" && status_text(&refused).contains("Budget \"sre\""),
        "{refused}"
    );
    let spent = namespace
        .until("budget/sre", |budget| {
            condition(budget, "BudgetExhausted")["status"] == "True"
        })
        .await;
    assert_eq!(
        (used(&spent), &spent["status"]["caps"][0]["unconfirmed"]),
        (0.66, &json!("0"))
    );
    assert!(
        namespace
            .kubectl("get budget sre")
            .await
            .contains("0.68 USD/month   0.66 USD (97%)")
    );
    namespace
        .kubectl("wait --for=condition=BudgetExhausted agent/one --timeout=150s")
        .await;
    assert!(
        condition(&namespace.ready("one").await, "BudgetExhausted")["message"]
            .as_str()
            .unwrap()
            .starts_with("Budget \"sre\": the month's cap")
    );
    for reason in ["BudgetNearlySpent", "BudgetExhausted"] {
        let events = format!("events --field-selector reason={reason},involvedObject.kind=Budget");
        namespace
            .until(&events, |events| events["items"][0].is_object())
            .await;
    }
    namespace
        .patch("budget/sre", json!({"spec": {"perMonth": {"cost": 5}}}))
        .await;
    namespace
        .until("budget/sre", |budget| {
            condition(budget, "BudgetExhausted").is_null()
        })
        .await;
    assert_eq!(state(&send("one").await), "COMPLETED");

    namespace.until("budget/sre", |budget| used(budget) == 0.77).await;
    namespace
        .until("budget/web", |budget| used(budget) == 220.0)
        .await;
    let statuses = [
        namespace.usage_after("one", 4).await,
        namespace.usage_after("two", 2).await,
        namespace.usage_after("three", 1).await,
    ];
    assert_eq!(
        statuses.map(|usage| usage["totalTokens"].as_u64().unwrap()),
        [330, 220, 110]
    );
    let report: Value =
        serde_json::from_str(&usage("-n finance --by label:team,agent -o json").await).unwrap();
    let row = |row: &Value| {
        format!("{} {} {}", row["label:team"], row["agent"], row["cost"]["amount"]).replace('"', "")
    };
    let rows: Vec<_> = report["rows"].as_array().unwrap().iter().map(row).collect();
    assert_eq!(
        rows,
        ["sre one 0.66", "sre two 0.11", "web three 0.11", "web two 0.11"]
    );
    assert_eq!(
        (&report["total"]["totalTokens"], &report["stale"]),
        (&json!(namespace.provider.billed_tokens()), &json!([]))
    );
    assert!(
        usage("-A -l team=web --by namespace -o csv")
            .await
            .contains("\nfinance,200,20,0,0,0,220,0,0.22,USD,pricing_table,0,false")
    );
    assert!(
        usage("-n finance --by caller")
            .await
            .contains("system:serviceaccount:finance:default")
    );
    assert!(
        !usage("-n finance --from 2020-01-01 --to 2020-03-01")
            .await
            .contains("one")
    );

    let can = async |role: &str, what: &str| {
        namespace
            .try_kubectl(
                &[
                    "create",
                    "rolebinding",
                    role,
                    "--clusterrole",
                    role,
                    "--user",
                    role,
                ],
                "",
            )
            .await;
        let args = format!("auth can-i {what} --as {role}");
        namespace
            .try_kubectl(&args.split(' ').collect::<Vec<_>>(), "")
            .await
            .status
            .success()
    };
    assert!(can("view", "list budgets").await && can("view", "list usagerecords").await);
    for forbidden in [
        "patch budgets",
        "delete budgets",
        "create budgets",
        "patch usagerecords",
        "delete usagerecords",
    ] {
        assert!(!can("admin", forbidden).await, "{forbidden}");
    }
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_budget_that_selects_nothing_or_lacks_prices_says_so_and_nothing_is_spent() {
    let namespace = Namespace::create("unpriced").await;
    namespace
        .apply(&[budget("sre", json!({"perDay": {"cost": 10}}))])
        .await;
    namespace
        .until("budget/sre", |budget| {
            condition(budget, "SelectsNothing")["status"] == "True"
        })
        .await;
    namespace
        .apply(&[namespace.model(json!({})), member("helper", "sre")])
        .await;
    let budget = namespace
        .until("budget/sre", |budget| {
            condition(budget, "Ready")["reason"] == "PricingMissing"
        })
        .await;
    assert!(
        condition(&budget, "Ready")["message"]
            .as_str()
            .unwrap()
            .ends_with("USD: helper")
    );
    namespace.reason("helper", "PricingMissing").await;
    assert_eq!(
        namespace.client("helper").await.send("Hi").await["metadata"][REASON],
        "BudgetExceeded"
    );
    assert!(namespace.provider.requests().is_empty());
}

pub fn answer_slowly(provider: &Provider) {
    provider.under_load(|body| {
        let limit = serde_json::from_slice::<Value>(body).unwrap()["max_tokens"]
            .as_u64()
            .unwrap();
        let steps = [
            text("Hi."),
            Step::Sleep(std::time::Duration::from_millis(500)),
            Step::Stop("stop"),
            Step::Close,
        ];
        Reply::of(steps).billing(20, fastrand::u64(100..499).min(limit))
    });
}

/// Sends tasks, 200 at once, until the Budget is spent. `meanwhile` runs once a third of it is.
pub async fn spend_it_all(
    namespace: &Namespace,
    budget: &str,
    clients: &[Client],
    cap: u64,
    meanwhile: impl Future<Output = ()>,
) {
    let (is_spent, before) = (Cell::new(false), namespace.provider.billed_tokens());
    let caller = async |number: usize| {
        while !is_spent.get() {
            let request = clients[number % clients.len()].request("SendMessage", message("Hi"));
            let response = async { request.send().await?.text().await }.await;
            if !response.is_ok_and(|text| text.contains("TASK_STATE_COMPLETED")) {
                tokio::time::sleep(std::time::Duration::from_millis(500)).await;
            }
        }
    };
    tokio::join!(join_all((0..200).map(caller)), async {
        eventually("a third", async || {
            (namespace.provider.billed_tokens() > before + (cap - before) / 3).then_some(())
        })
        .await;
        meanwhile.await;
        let is_over = |it: &Value| {
            it["status"]["caps"][0]["exhausted"] == true && it["status"]["caps"][0]["unconfirmed"] == "0"
        };
        namespace.until(budget, is_over).await;
        is_spent.set(true);
    });
    let billed = namespace.provider.billed_tokens();
    println!("{} agents were billed {billed} of {cap} tokens", clients.len());
    assert!(billed <= cap && billed >= cap * 95 / 100, "{billed} of {cap}");
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn twenty_agents_spend_nearly_all_of_one_cap_and_never_more_while_pods_are_killed() {
    let _alone = CONTROLLER.lock().await;
    let (namespace, system) = (
        Namespace::create("twenty").await,
        Namespace::create("cardinal-system").await,
    );
    answer_slowly(&namespace.provider);
    let names: Vec<_> = (0..20).map(|number| format!("agent-{number}")).collect();
    let others = [
        namespace.model(json!({"maxTokens": 500})),
        budget("sre", json!({"perDay": {"tokens": 600_000}})),
    ];
    namespace
        .apply(
            &names
                .iter()
                .map(|name| member(name, "sre"))
                .chain(others)
                .collect::<Vec<_>>(),
        )
        .await;
    namespace
        .kubectl("wait --for=condition=Ready agents --all --timeout=300s")
        .await;
    let clients = join_all(names.iter().map(|name| namespace.client(name))).await;

    let kill = async |victims: &[String]| {
        kill_container(&system.get(CONTROLLER_PODS).await["items"][0], "KILL").await;
        for name in victims {
            kill_container(&namespace.pod(name).await, "KILL").await;
        }
    };
    spend_it_all(&namespace, "budget/sre", &clients, 600_000, kill(&names[..3])).await;
    namespace
        .patch("budget/sre", json!({"spec": {"perDay": {"tokens": 1_200_000}}}))
        .await;
    namespace
        .until("budget/sre", |budget| {
            budget["status"]["caps"][0]["exhausted"] == false
        })
        .await;
    spend_it_all(
        &namespace,
        "budget/sre",
        &clients[..1],
        1_200_000,
        kill(&names[1..3]),
    )
    .await;
    namespace.kubectl("delete agents --all").await;
}
