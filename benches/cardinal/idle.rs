//! The controller with 1,000 serving Agents. Their pods exist only as objects, and one server here stands in
//! for them all: it holds each stream of reports, with its keep-alives.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, body::Body, http::HeaderMap};
use cardinal::bundle::{Report, Statement, fingerprint};
use futures::{StreamExt, stream};
use kube::{
    Client, ResourceExt,
    api::{DynamicObject, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{
    measure::{cpu_ms, figure, ms_since, private_mib, row, table, until},
    support::{
        agent,
        cluster::{NODE, Namespace},
        process::scratch_dir,
    },
    versus::fleet::{api, children_made, create_all, names, quieten_cluster, start_controller},
};

const AGENTS: usize = 1000;
const NAMESPACE: &str = "idle";
const WATCH: Duration = Duration::from_secs(30);

type Reports = Arc<HashMap<String, watch::Sender<Report>>>;

fn kind(version: &str, kind: &str) -> Value {
    json!({"apiVersion": version, "kind": kind})
}

async fn all(client: &Client, kind: &Value) -> Vec<DynamicObject> {
    api(client, NAMESPACE, kind)
        .list(&ListParams::default())
        .await
        .unwrap()
        .items
}

async fn stand_in(client: &Client) -> Reports {
    let report = |map: DynamicObject| {
        let (name, bundle) = (
            map.name_any().strip_prefix("cardinal-")?.to_owned(),
            map.data["data"]["bundle.json"].as_str()?,
        );
        let statement = Some(Statement {
            store_id: name.clone(),
            revision: 1,
            ..Statement::default()
        });
        let (bundle, smallest_call) = (fingerprint(bundle.as_bytes()), Default::default());
        let report = Report {
            bundle,
            statement,
            smallest_call,
            ..Report::default()
        };
        Some((name, watch::Sender::new(report)))
    };
    let reports: Reports = Arc::new(
        all(client, &kind("v1", "ConfigMap"))
            .await
            .into_iter()
            .filter_map(report)
            .collect(),
    );
    let known = reports.clone();
    let serve = async move |headers: HeaderMap| {
        let token = headers["authorization"]
            .to_str()
            .unwrap()
            .trim_start_matches("Bearer ");
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).unwrap();
        let mut changes = known[claims["aud"][0].as_str().unwrap().split('/').nth(2).unwrap()].subscribe();
        changes.mark_changed();
        Body::from_stream(stream::unfold(changes, async |mut changes| {
            let event = match tokio::time::timeout(Duration::from_secs(10), changes.changed()).await {
                Ok(_) => format!("data: {}\n\n", json!(*changes.borrow_and_update())),
                Err(_) => ": keep-alive\n\n".into(),
            };
            Some((Ok::<_, Infallible>(event), changes))
        }))
    };
    let listener = tokio::net::TcpListener::bind((NODE, 8080)).await.unwrap();
    tokio::spawn(axum::serve(listener, Router::new().fallback(serve)).into_future());

    let (deployments, pods) = (kind("apps/v1", "Deployment"), kind("v1", "Pod"));
    let run = async |deployment: DynamicObject| {
        let (name, mut pod) = (deployment.name_any(), deployment.data["spec"]["template"].clone());
        (pod["apiVersion"], pod["kind"], pod["metadata"]["name"]) = ("v1".into(), "Pod".into(), json!(name));
        pod["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": name}]);
        create_all(client, NAMESPACE, [pod]).await;
        let serving = json!({"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1, "availableReplicas": 1});
        for (kind, status) in [
            (
                &pods,
                json!({"podIP": NODE, "conditions": [{"type": "Ready", "status": "True"}]}),
            ),
            (&deployments, serving),
        ] {
            api(client, NAMESPACE, kind)
                .patch_status(
                    &name,
                    &PatchParams::default(),
                    &Patch::Merge(json!({"status": status})),
                )
                .await
                .unwrap();
        }
    };
    stream::iter(all(client, &deployments).await)
        .for_each_concurrent(16, run)
        .await;
    reports
}

/// By the API server's own count, whoever made them.
async fn writes(namespace: &Namespace) -> f64 {
    let is_counted = |line: &&str| {
        line.starts_with("apiserver_request_total")
            && ["POST", "PUT", "PATCH", "APPLY", "DELETE"]
                .iter()
                .any(|verb| line.contains(&format!("verb=\"{verb}\"")))
            && !line.contains("resource=\"leases\"")
            && !line.contains("subresource=\"token\"")
    };
    let metrics = namespace.kubectl("get --raw /metrics").await;
    metrics
        .lines()
        .filter(is_counted)
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

pub async fn run() {
    let (client, namespace, dir) = (
        quieten_cluster().await,
        Namespace::create(NAMESPACE).await,
        scratch_dir(),
    );
    namespace.apply(&[namespace.model(json!({}))]).await;
    namespace.kubectl("create serviceaccount cardinal").await;
    let mut controller = start_controller(dir.path(), &namespace).await;
    let spec = json!({"storage": {"ephemeral": {}}});
    create_all(
        &client,
        NAMESPACE,
        names(AGENTS).map(|name| agent(&name, spec.clone())),
    )
    .await;
    children_made(&client, NAMESPACE, AGENTS).await;
    let (reports, agents) = (stand_in(&client).await, kind("cardinal.dev/v1alpha1", "Agent"));
    until(async || {
        tokio::time::sleep(Duration::from_secs(3)).await;
        all(&client, &agents)
            .await
            .iter()
            .all(|it| it.data["status"]["conditions"][0]["status"] == "True")
    })
    .await;

    table(&[
        "1,000 Agents, 30 s",
        "Other API writes",
        "% of a core",
        "Private MiB",
    ]);
    for (title, restarts) in [
        ("Idle", false),
        ("From a restart", true),
        ("Idle after it", false),
    ] {
        let before = writes(&namespace).await;
        let mut cpu_before = cpu_ms(controller.child.id());
        if restarts {
            controller.kill();
            (controller, cpu_before) = (start_controller(dir.path(), &namespace).await, 0.0);
        }
        tokio::time::sleep(WATCH).await;
        let share = (cpu_ms(controller.child.id()) - cpu_before) / WATCH.as_secs_f64() / 10.0;
        let memory = private_mib(controller.child.id());
        println!(
            "| {title} | {} | {} | {} |",
            writes(&namespace).await - before,
            figure(share),
            figure(memory)
        );
    }
    let mut delays = Vec::new();
    for name in names(AGENTS).step_by(100) {
        reports[&name].send_modify(|report| {
            report
                .statement
                .iter_mut()
                .for_each(|it| (it.totals.tasks.completed, it.revision) = (1, 2))
        });
        let started = Instant::now();
        until(async || {
            api(&client, NAMESPACE, &agents).get(&name).await.unwrap().data["status"]["summary"]["tasks"] == 1
        })
        .await;
        delays.push(ms_since(started));
    }
    table(&["With 1,000 Agents", "ms"]);
    row("A report to `status.usage`", &delays);
}
