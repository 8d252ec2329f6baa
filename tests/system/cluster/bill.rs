//! The bill is the platform's: it outlives namespaces, and its prices can be put right.

use serde_json::{Value, json};

use super::{
    CONTROLLER,
    budgets::{usage, used},
};
use crate::support::{
    REASON, agent,
    client::{message, state},
    cluster::{Namespace, condition, kill_container},
    process::{execute, stdout},
    provider::{Gate, Reply},
    resource,
};

/// A call of the scripted provider costs 0.11 at a price of 1,000.
pub fn priced(price: u64) -> Value {
    json!({"maxTokens": 50, "pricing": {"inputPerMillion": price, "outputPerMillion": price}})
}

/// With the ready Agent `helper`, under the Budget `team`.
async fn team(name: &str, model: Value, cost: &str) -> Namespace {
    let namespace = Namespace::create(name).await;
    namespace
        .kubectl(&format!("label namespace {name} department=sales"))
        .await;
    let budget = resource("Budget", "team", json!({"perMonth": {"cost": cost}}), json!({}));
    let helper = agent("helper", json!({"deployment": {"drainTimeout": "2s"}}));
    namespace.apply(&[namespace.model(model), budget, helper]).await;
    namespace.ready("helper").await;
    namespace
        .until("budget/team", |budget| {
            condition(budget, "Ready")["reason"] == "Enforced"
        })
        .await;
    namespace
}

async fn delete(namespace: &Namespace) {
    namespace
        .kubectl(&format!("delete namespace {} --timeout=140s", namespace.name))
        .await;
}

async fn report(args: &str) -> Value {
    serde_json::from_str(&usage(&format!("{args} -o json")).await).unwrap()
}

async fn restart_controller(flag: Option<&str>) {
    let system = Namespace::create("cardinal-system").await;
    let holder = system.get("lease/cardinal-controller").await["spec"]["holderIdentity"].take();
    match flag {
        Some(flag) => {
            let patch =
                json!([{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": flag}]);
            system
                .kubectl(&format!("patch deployment/cardinal --type json -p {patch}"))
                .await
        }
        None => system.kubectl("rollout restart deployment/cardinal").await,
    };
    let has_moved = |lease: &Value| {
        lease["spec"]["holderIdentity"]
            .as_str()
            .is_some_and(|now| holder != now)
    };
    system.until("lease/cardinal-controller", has_moved).await;
    system.kubectl("rollout status deployment/cardinal").await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_namespace_that_is_made_again_has_its_bill_and_no_more_of_its_cap() {
    let _alone = CONTROLLER.lock().await;
    let namespace = team("phoenix", priced(1000), "0.9").await;
    let client = namespace.client("helper").await;
    namespace.provider.script([Reply::answer().without_usage()]);
    for _ in 0..4 {
        assert_eq!(state(&client.send("Hi").await), "COMPLETED");
    }
    namespace.usage_after("helper", 4).await;
    let before = namespace
        .until("budget/team", |budget| {
            used(budget) > 0.33
                && budget["status"]["accounts"][0]["charged"]["month"]["spent"]["tokens"].as_u64() > Some(330)
        })
        .await;
    // Its last task is in no record yet.
    client.send("Hi").await;
    delete(&namespace).await;

    let bill = report("-n phoenix --by namespace-label:department,provider,modelconfig").await;
    let row = &bill["rows"][0];
    assert_eq!(
        [
            &row["namespace-label:department"],
            &row["provider"],
            &row["modelconfig"],
            &row["cost"]["amount"]
        ],
        ["sales", "OpenAI", "model", "0.44"],
        "{bill}"
    );
    assert_eq!(
        (&bill["total"]["unreportedCalls"], &bill["stale"]),
        (&json!(1), &json!([]))
    );

    let namespace = team("phoenix", priced(1000), "0.9").await;
    let carried = used(&namespace.get("budget/team").await);
    assert!(
        carried > 0.44 && carried >= used(&before),
        "the estimate is carried too: {carried}"
    );
    let client = namespace.client("helper").await;
    namespace
        .provider
        .answer_with(|_| Reply::answer().billing(20, 10));
    while state(&client.send("Hi").await) == "COMPLETED" {}
    let billed = namespace.provider.billed_tokens();
    assert!(billed > 0 && carried + billed as f64 / 1000.0 <= 0.9, "{billed}");
    namespace
        .until("agent/helper", |agent| {
            agent["status"]["usage"]["totalTokens"] == billed
        })
        .await;
    assert_eq!(
        [namespace.recorded_tokens().await, namespace.filed_tokens().await],
        [billed, 440 + billed]
    );

    namespace
        .kubectl("create rolebinding admin --clusterrole admin --user tenant")
        .await;
    namespace
        .kubectl("create clusterrolebinding finance --clusterrole cardinal-finance --user finance")
        .await;
    for (user, action, is_allowed) in [
        ("tenant", "patch namespaces/phoenix", false),
        ("tenant", "list clusterusagerecords -A", false),
        ("tenant", "create pricecorrections -A", false),
        ("finance", "create pricecorrections -A", true),
        ("finance", "list clusterusagerecords -A", true),
        ("finance", "delete clusterusagerecords -A", false),
        ("finance", "list agents", false),
    ] {
        let args = format!("auth can-i {action} --as {user}");
        assert_eq!(
            namespace
                .try_kubectl(&Vec::from_iter(args.split(' ')), "")
                .await
                .status
                .success(),
            is_allowed,
            "{args}"
        );
    }
    namespace.kubectl("delete clusterrolebinding finance").await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_pod_that_goes_unread_with_its_namespace_is_marked_and_its_share_stays_charged() {
    let _alone = CONTROLLER.lock().await;
    let namespace = team("vanished", priced(1000), "100").await;
    let client = namespace.client("helper").await;
    client.send("Hi").await;
    let budget = namespace
        .until("budget/team", |budget| used(budget) == 0.11)
        .await;
    let out: f64 = budget["status"]["accounts"][0]["stakes"][0]["out"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    namespace.provider.script([Reply::held(&Gate::new())]);
    let _stream = client.open("SendStreamingMessage", message("Hi")).await;
    assert!(kill_container(&namespace.pod("helper").await, "STOP").await);
    delete(&namespace).await;

    let bill = report("-n vanished").await;
    assert_eq!(
        [&bill["rows"][0]["stale"], &bill["total"]["totalTokens"]],
        [&json!(true), &json!(110)],
        "{bill}"
    );
    let namespace = team("vanished", priced(1000), "100").await;
    let carried = used(&namespace.get("budget/team").await);
    assert!(out > 10.0 && carried >= out, "{carried} of {out}");
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn a_correction_reprices_the_bill_the_status_and_the_budget_until_it_is_deleted() {
    let _alone = CONTROLLER.lock().await;
    let namespace = team("repriced", priced(1000), "500").await;
    let client = namespace.client("helper").await;
    let calls = [
        Reply::answer().billing(149_990, 10),
        Reply::answer().billing(209_990, 10),
    ];
    namespace.provider.script(calls);
    for _ in 0..3 {
        client.send("Hi").await;
    }
    let costs_are = async |cost: &str| {
        let has_it = |agent: &Value| {
            let usage = &agent["status"]["usage"];
            [usage, &usage["today"], &usage["thisMonth"], &usage["models"][0]]
                .iter()
                .all(|spend| spend["cost"]["amount"] == cost)
        };
        namespace.until("agent/helper", has_it).await;
        let budget = namespace
            .until("budget/team", |budget| {
                budget["status"]["caps"][0]["used"] == cost
            })
            .await;
        for by in ["agent", "caller"] {
            assert_eq!(
                report(&format!("-n repriced --by {by}")).await["total"]["cost"]["amount"],
                cost
            );
        }
        budget
    };
    let today = jiff::Timestamp::now().strftime("%Y-%m-%d").to_string();
    let correct = async |price: u64, model: &str| {
        let tier =
            json!({"aboveInputTokens": 200_000, "inputPerMillion": 2 * price, "outputPerMillion": 2 * price});
        let pricing = json!({"inputPerMillion": price, "outputPerMillion": price, "tiers": [tier]});
        let spec = json!({"model": model, "namespace": "repriced", "from": today, "to": "2099-01-01", "pricing": pricing, "reason": "It lacked its tier."});
        namespace
            .apply(&[resource("PriceCorrection", "repriced", spec, json!({}))])
            .await;
    };
    let status_is = async |reason: &str| {
        let is_current = |it: &Value| {
            condition(it, "Ready")["reason"] == reason
                && it["status"]["observedGeneration"] == it["metadata"]["generation"]
        };
        namespace.until("pricecorrection/repriced", is_current).await["status"].take()
    };
    costs_are("360.11").await;
    correct(1000, "misspelt").await;
    status_is("SelectsNothing").await;

    correct(1000, "configured").await;
    assert_eq!(
        costs_are("570.11").await["status"]["summary"]["state"],
        "Exhausted"
    );
    let status = status_is("Applied").await;
    assert_eq!(
        [&status["original"], &status["corrected"]],
        ["360.11 USD", "570.11 USD"]
    );
    assert_eq!(client.send("Hi").await["metadata"][REASON], "BudgetExceeded");
    let table = usage("-n repriced").await;
    assert!(
        table.contains("ORIGINAL") && table.contains("570.11 USD   360.11 USD"),
        "{table}"
    );
    let focus = usage("-n repriced -o focus").await;
    assert!(
        focus.contains(",Usage,") && focus.contains("priced again\",USD,210.0,"),
        "{focus}"
    );

    // It also covers what is spent after it is made, and after the controller has restarted.
    correct(100, "configured").await;
    costs_are("57.011").await;
    restart_controller(None).await;
    assert_eq!(state(&client.send("Hi").await), "COMPLETED");
    costs_are("57.022").await;
    assert_eq!(
        namespace.get("usagerecords").await["items"][0]["spec"]["total"]["cost"]["amount"],
        "57.022"
    );

    namespace.kubectl("delete pricecorrection repriced").await;
    costs_are("360.22").await;
    assert!(!usage("-n repriced").await.contains("ORIGINAL"));
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn prices_of_zero_do_not_lift_a_budget_past_the_chart_s() {
    let _alone = CONTROLLER.lock().await;
    let args = [
        "template",
        "cardinal",
        "charts/cardinal",
        "--set",
        "prices.listed.inputPerMillion=1000,prices.listed.outputPerMillion=1000",
        "-s",
        "templates/deployment.yaml",
    ];
    let deployment: Value = serde_saphyr::from_str(&stdout(&execute("helm", &args, "").await)).unwrap();
    let flags = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
        .as_array()
        .unwrap();
    restart_controller(
        flags
            .iter()
            .filter_map(Value::as_str)
            .find(|flag| flag.starts_with("--prices")),
    )
    .await;

    let mut model = priced(0);
    model["model"] = "listed".into();
    let namespace = team("undercut", model.clone(), "0.46").await;
    let client = namespace.client("helper").await;
    for _ in 0..6 {
        client.send("Hi").await;
    }
    let billed = namespace.provider.billed_tokens();
    assert_eq!(billed, 440);
    let budget = namespace
        .until("budget/team", |budget| used(budget) == billed as f64 / 1000.0)
        .await;
    assert!(
        condition(&budget, "PricesRaised")["message"]
            .as_str()
            .unwrap()
            .ends_with(": helper")
    );
    assert_eq!(namespace.usage_after("helper", 6).await["cost"]["amount"], "0");

    delete(&namespace).await;
    let namespace = team("undercut", model, "0.46").await;
    assert_eq!(used(&namespace.get("budget/team").await), used(&budget));
}
