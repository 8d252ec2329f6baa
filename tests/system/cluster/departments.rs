//! ClusterBudgets, on real pods.

use futures::future::join_all;
use serde_json::{Value, json};

use super::{
    CONTROLLER,
    bill::priced,
    budgets::{answer_slowly, spend_it_all, used},
};
use crate::support::{
    agent,
    client::{state, status_text},
    cluster::{CONTROLLER_PODS, Namespace, condition, kill_container},
    resource,
};

fn cluster_budget(department: &str, caps: Value) -> Value {
    resource(
        "ClusterBudget",
        department,
        json!({"namespaceSelector": {"matchLabels": {"department": department}}}),
        caps,
    )
}

/// Every team's Agent has the same name, and uses `payer`'s provider.
async fn team(name: &str, department: &str, payer: Option<&Namespace>, model: Value) -> Namespace {
    let namespace = Namespace::create(name).await;
    namespace
        .kubectl(&format!("label namespace {name} department={department}"))
        .await;
    let mut helper = agent("helper", json!({}));
    // An Agent's own labels neither put it under a ClusterBudget nor take it out.
    helper["metadata"]["labels"] = json!({"department": "research"});
    namespace
        .apply(&[payer.unwrap_or(&namespace).model(model), helper])
        .await;
    namespace.ready("helper").await;
    namespace
}

fn holds(agents: u64) -> impl Fn(&Value) -> bool {
    move |budget| {
        budget["status"]["summary"]["agents"] == agents && condition(budget, "Ready")["status"] == "True"
    }
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_cluster_budget_follows_namespaces_labels_and_binds_together_with_their_budgets() {
    let _alone = CONTROLLER.lock().await;
    let (lab, field, outsider) = tokio::join!(
        team("lab", "research", None, priced(1000)),
        team("field", "research", None, priced(1000)),
        team("outsider", "legal", None, priced(1000)),
    );
    let send = async |namespace: &Namespace| namespace.client("helper").await.send("Hi").await;
    send(&field).await;
    field.usage_after("helper", 1).await;
    let own = resource("Budget", "own", json!({"perMonth": {"cost": 0.24}}), json!({}));
    lab.apply(&[
        own,
        cluster_budget("research", json!({"perMonth": {"cost": 0.57}})),
    ])
    .await;
    assert_eq!(used(&lab.until("clusterbudget/research", holds(2)).await), 0.11);
    lab.until("budget/own", holds(1)).await;

    for (namespace, limit) in [(&lab, "Budget \"own\""), (&field, "ClusterBudget \"research\"")] {
        for _ in 0..2 {
            assert_eq!(state(&send(namespace).await), "COMPLETED");
        }
        let refused = send(namespace).await;
        assert!(status_text(&refused).starts_with(limit), "{refused}");
    }
    let billed = lab.provider.billed_tokens() + field.provider.billed_tokens();
    assert_eq!(billed, 550);
    lab.until("clusterbudget/research", |it| used(it) == billed as f64 / 1000.0)
        .await;
    assert_eq!(state(&send(&outsider).await), "COMPLETED");

    field
        .kubectl("label namespace field department=legal --overwrite")
        .await;
    lab.until("clusterbudget/research", holds(1)).await;
    field
        .until("agent/helper", |agent| {
            condition(agent, "BudgetExhausted").is_null()
        })
        .await;
    field.ready("helper").await;
    crate::support::eventually("a task outside the cap", async || {
        (state(&send(&field).await) == "COMPLETED").then_some(())
    })
    .await;
    lab.kubectl("delete namespace lab --timeout=140s").await;
    assert_eq!(
        used(&field.until("clusterbudget/research", holds(0)).await),
        billed as f64 / 1000.0
    );
    field.kubectl("delete clusterbudget research").await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn four_namespaces_spend_nearly_all_of_one_cap_and_never_more_while_pods_are_killed() {
    let _alone = CONTROLLER.lock().await;
    let model = json!({"maxTokens": 500});
    let first = team("shop-0", "shops", None, model.clone()).await;
    answer_slowly(&first.provider);
    let others = join_all(
        (1..4)
            .map(async |number| team(&format!("shop-{number}"), "shops", Some(&first), model.clone()).await),
    )
    .await;
    first
        .apply(&[cluster_budget("shops", json!({"perDay": {"tokens": 600_000}}))])
        .await;
    first.until("clusterbudget/shops", holds(4)).await;
    let clients = join_all(others.iter().chain([&first]).map(|team| team.client("helper"))).await;
    let kill = async {
        let system = Namespace::create("cardinal-system").await;
        kill_container(&system.get(CONTROLLER_PODS).await["items"][0], "KILL").await;
        kill_container(&first.pod("helper").await, "KILL").await;
    };
    spend_it_all(&first, "clusterbudget/shops", &clients, 600_000, kill).await;
    first.kubectl("delete clusterbudget shops").await;
}
