//! A shared model under a ClusterBudget, against a team that has `edit`.

use serde_json::{Value, json};

use super::{
    CONTROLLER,
    bill::priced,
    budgets::{usage, used},
};
use crate::support::{
    agent,
    client::{Client, message, state, status_text, verdict},
    cluster::{Namespace, condition},
    eventually, list,
    process::{stderr, stdout},
    provider::Api,
    resource, secret,
    shared_model::{chat, post, shared_model},
};

const KEY: &str = "sk-the-platforms";
const CAP: f64 = 2.0;

/// The test cluster's policy keeps it to shared models.
async fn tenant(name: &str) -> Namespace {
    let namespace = Namespace::create(name).await;
    namespace
        .kubectl(&format!(
            "label namespace {name} models=shared department=tenants"
        ))
        .await;
    namespace
        .kubectl("create rolebinding team --clusterrole edit --user team")
        .await;
    namespace
}

/// As a member of the team. An error has kubectl's words.
async fn attempt(namespace: &Namespace, args: &str, objects: &[Value]) -> Result<String, String> {
    let args: Vec<_> = ["--as", "team"].into_iter().chain(args.split(' ')).collect();
    let output = namespace.try_kubectl(&args, &list(objects)).await;
    output
        .status
        .success()
        .then(|| stdout(&output))
        .ok_or_else(|| stderr(&output))
}

/// It claims to be another team's Agent.
async fn call(client: &Client) -> u16 {
    let request =
        post(client, "/v1/chat/completions", &chat(json!({}))).header("x-cardinal-agent", "finance/one");
    let response = request.send().await.unwrap();
    let status = response.status().as_u16();
    response.text().await.unwrap();
    status
}

async fn until_status(client: &Client, status: u16) {
    eventually(&format!("HTTP {status}"), async || {
        (call(client).await == status).then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the cluster; `make test` runs it"]
async fn no_way_round_a_budget_works_on_a_shared_model_under_a_cluster_budget() {
    let _alone = CONTROLLER.lock().await;
    let (system, stranger) = (
        Namespace::create("cardinal-system").await,
        Namespace::create("stranger").await,
    );
    let (team, sibling) = (tenant("tenant").await, tenant("tenant-sibling").await);
    let (provider, tenants) = (
        &system.provider,
        json!({"matchLabels": {"department": "tenants"}}),
    );
    let mut spec = priced(1000);
    spec["namespaceSelector"] = tenants.clone();
    spec["apiKeySecretRef"] = json!({"name": "guarded", "key": "value"});
    let cap = resource(
        "ClusterBudget",
        "tenants",
        json!({"namespaceSelector": tenants, "perMonth": {"cost": CAP}}),
        json!({}),
    );
    system
        .apply(&[
            secret("guarded", "value", KEY),
            shared_model("guarded", Api::OpenAI, &provider.url, spec),
            cap,
        ])
        .await;
    let helper = [agent(
        "helper",
        json!({"modelConfig": "cluster/guarded", "deployment": {"drainTimeout": "2s"}}),
    )];
    attempt(&team, "apply -f -", &helper).await.unwrap();
    stranger.apply(&helper).await;
    assert!(
        stranger
            .message_for("helper", "ModelAccessDenied")
            .await
            .contains("guarded")
    );

    team.ready("helper").await;
    let (agent_client, workload) = (
        team.client("helper").await,
        team.model_client("guarded", "default").await,
    );
    assert_eq!(state(&agent_client.send("Hi").await), "COMPLETED");
    assert_eq!(
        provider.last_request().headers["authorization"],
        format!("Bearer {KEY}")
    );
    until_status(&workload, 402).await;
    let billed = provider.billed_tokens();
    assert!((1400..=2000).contains(&billed), "{billed}");
    team.until("clusterbudget/tenants", |it| used(it) == billed as f64 / 1000.0)
        .await;
    eventually("the team's records", async || {
        (team.recorded_tokens().await == billed).then_some(())
    })
    .await;
    let by_spender = usage("-n tenant --by agent,modelconfig -o csv").await;
    assert!(
        by_spender.contains("helper,cluster/guarded,100,10,")
            && by_spender.contains("serviceaccount.default"),
        "{by_spender}"
    );
    assert_eq!(team.usage_after("helper", 1).await["totalTokens"], 110);
    let is_refused = async || {
        let task = agent_client.send("Hi").await;
        assert!(
            verdict(&task).1 == "BudgetExceeded" && status_text(&task).contains("ClusterBudget \"tenants\""),
            "{task}"
        );
    };
    is_refused().await;

    // The key, the namespace's labels, the prices and the cap.
    for args in [
        "get secret guarded -n cardinal-system",
        "label namespace tenant department-",
        "annotate clustermodelconfig guarded a=b",
        "delete clusterbudget tenants",
        "delete clusterusagerecords --all",
    ] {
        assert!(
            attempt(&team, args, &[]).await.unwrap_err().contains("forbidden"),
            "{args}"
        );
    }
    let visible = attempt(
        &team,
        "get secrets,configmaps,pods,deployments,agents -o json",
        &[],
    )
    .await
    .unwrap();
    assert!(!visible.contains(KEY) && !visible.contains(&provider.url));
    for own in [team.model(priced(0)), agent("other", json!({}))] {
        assert!(
            attempt(&team, "apply -f -", &[own])
                .await
                .unwrap_err()
                .contains("only shared models")
        );
    }
    attempt(&team, "label agent helper department=none", &[])
        .await
        .unwrap();
    is_refused().await;

    // A changed runtime can do no more than call with a token.
    attempt(&team, "create serviceaccount minted", &[]).await.unwrap();
    for account in ["helper", "minted"] {
        assert_eq!(call(&team.model_client("guarded", account).await).await, 402);
    }
    // Nor does what it says of itself enter the books.
    attempt(
        &team,
        "annotate agent helper cardinal.dev/reconcile=disabled",
        &[],
    )
    .await
    .unwrap();
    let mut bundle: Value = team.get("configmap/cardinal-helper").await["data"]["bundle.json"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    bundle["model"] = team.model(priced(1000))["spec"].take();
    team.patch(
        "configmap/cardinal-helper",
        json!({"data": {"bundle.json": bundle.to_string()}}),
    )
    .await;
    team.kubectl("annotate pods --all reload=now").await;
    eventually("a task on the team's own provider", async || {
        (state(&agent_client.send("Hi").await) == "COMPLETED").then_some(())
    })
    .await;
    team.until("agent/helper", |it| it["status"]["usage"]["totalTokens"] == 220)
        .await;
    assert_eq!(team.filed_tokens().await, billed);

    // Other namespaces, and the same one again.
    assert_eq!(call(&sibling.model_client("guarded", "default").await).await, 402);
    assert_eq!(
        call(&stranger.model_client("guarded", "default").await).await,
        403
    );
    team.kubectl("delete namespace tenant --timeout=140s").await;
    assert_eq!(call(&workload).await, 403);
    let team = tenant("tenant").await;
    let successor = team.model_client("guarded", "default").await;
    until_status(&successor, 402).await;
    assert_eq!(call(&workload).await, 401);
    assert_eq!(
        (provider.billed_tokens(), team.filed_tokens().await),
        (billed, billed)
    );

    system
        .patch(
            "clusterbudget/tenants",
            json!({"spec": {"perMonth": {"cost": 10}}}),
        )
        .await;
    until_status(&successor, 200).await;
    let today = cardinal::accounting::utc_day(jiff::Timestamp::now());
    let (from, pricing) = (today.yesterday().unwrap(), priced(2000)["pricing"].take());
    let correction = json!({"model": "cluster/guarded", "from": from, "to": today, "pricing": pricing, "reason": "Too low."});
    system
        .apply(&[resource("PriceCorrection", "guarded", correction, json!({}))])
        .await;
    system
        .until("clusterbudget/tenants", |it| {
            used(it) == (billed + 110) as f64 / 500.0
        })
        .await;

    // A Budget binds a namespace that has no Agent.
    sibling
        .apply(&[resource(
            "Budget",
            "own",
            json!({"perMonth": {"tokens": 700}}),
            json!({}),
        )])
        .await;
    sibling
        .until("budget/own", |it| condition(it, "Ready")["status"] == "True")
        .await;
    until_status(&sibling.model_client("guarded", "default").await, 402).await;
    sibling
        .until("budget/own", |it| (330.0..=700.0).contains(&used(it)))
        .await;

    // An Agent that gives up its own key keeps what it spent with it.
    stranger
        .apply(&[stranger.model(priced(1000)), agent("helper", json!({}))])
        .await;
    stranger
        .kubectl("label namespace stranger department=tenants")
        .await;
    for spec in [agent("helper", json!({})), helper[0].clone()] {
        stranger.apply(&[spec]).await;
        stranger.ready("helper").await;
        let client = stranger.client("helper").await;
        eventually("an answer", async || {
            let answer = client
                .request("SendMessage", message("Hi"))
                .send()
                .await
                .ok()?
                .text()
                .await
                .ok()?;
            answer.contains("TASK_STATE_COMPLETED").then_some(())
        })
        .await;
    }
    eventually("both calls", async || {
        (stranger.filed_tokens().await == 220).then_some(())
    })
    .await;
    assert_eq!(stranger.provider.billed_tokens(), 110);

    system
        .patch("clustermodelconfig/guarded", json!({"spec": {"suspend": true}}))
        .await;
    system
        .until("clustermodelconfig/guarded", |it| {
            condition(it, "Suspended")["status"] == "True"
        })
        .await;
    assert_eq!(call(&successor).await, 403);
    system
        .kubectl(
            "delete clustermodelconfig/guarded clusterbudget/tenants pricecorrection/guarded --timeout=140s",
        )
        .await;
    assert_eq!(team.filed_tokens().await, billed + 110);
    assert!(!usage("-A -o csv").await.contains("model.guarded"));
}
