//! The controllers with thousands of Agents. No pod runs, as one node has no room for them, and the cluster's
//! other controllers are paused, so that only the API server and etcd share the machine.

use std::{collections::HashSet, fmt::Debug, pin::pin, process::Command, time::Instant};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, PartialObjectMeta, PostParams},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};

use super::Kagent;
use crate::{
    measure::{cpu_ms, private_mib, ratio, spread, table, until, versus_row},
    support::{
        agent,
        cluster::{NODE, Namespace, state_dir},
        list,
        postgres::Postgres,
        process::{CARDINAL, Process, execute, scratch_dir, signal, stdout},
    },
};

const ROUNDS: usize = 3;
const AT_ONCE: usize = 32;

pub fn api(client: &Client, namespace: &str, object: &Value) -> Api<DynamicObject> {
    let kind =
        GroupVersionKind::try_from(serde_json::from_value::<kube::core::TypeMeta>(object.clone()).unwrap())
            .unwrap();
    Api::namespaced_with(client.clone(), namespace, &ApiResource::from_gvk(&kind))
}

pub async fn create_all(client: &Client, namespace: &str, objects: impl IntoIterator<Item = Value>) {
    let create = async |object: Value| {
        api(client, namespace, &object)
            .create(&PostParams::default(), &serde_json::from_value(object).unwrap())
            .await
            .unwrap();
    };
    stream::iter(objects).for_each_concurrent(AT_ONCE, create).await;
}

/// Also stops the chart's controller, as each round has its own.
pub async fn quieten_cluster() -> Client {
    let system = Namespace::create("cardinal-system").await;
    system.kubectl("scale deployment/cardinal --replicas 0").await;
    system.until("pods", |pods| pods["items"][0].is_null()).await;
    for daemon in ["kube-controller-manager", "kube-scheduler", "kube-proxy", "kubelet", "coredns"] {
        signal(
            std::fs::read_to_string(format!("{}/{daemon}.pid", state_dir())).unwrap().trim().parse().unwrap(),
            "STOP",
        );
    }
    Client::try_default().await.unwrap()
}

pub async fn start_controller(dir: &std::path::Path, namespace: &Namespace) -> Process {
    let mut command = Command::new(CARDINAL);
    command.args([
        "controller",
        "--namespaced",
        "--controller-namespace",
        &namespace.name,
        "--identity",
        "only",
    ]);
    let process = Process::of(command, dir);
    until(async || process.log().contains("reconciling")).await;
    process
}

pub fn names(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("agent-{number}"))
}

/// Resolves when every Agent has its Deployment and its Service, which both products make last.
pub async fn children_made(client: &Client, namespace: &str, count: usize) {
    async fn all_of<K: Resource<DynamicType = ()> + Clone + Debug + Send + 'static>(
        api: Api<PartialObjectMeta<K>>,
        count: usize,
    ) {
        let (mut objects, mut seen) =
            (pin!(watcher(api, Default::default()).applied_objects()), HashSet::new());
        while seen.len() < count {
            seen.extend(
                objects
                    .try_next()
                    .await
                    .ok()
                    .flatten()
                    .map(|it| it.name_any())
                    .filter(|name| name.starts_with("agent-")),
            );
        }
    }
    tokio::join!(
        all_of::<Deployment>(Api::namespaced(client.clone(), namespace), count),
        all_of::<Service>(Api::namespaced(client.clone(), namespace), count)
    );
}

/// Seconds, the controller's CPU seconds, and its private MiB.
#[derive(Default)]
struct Costs([Vec<f64>; 3]);

impl Costs {
    async fn add(
        &mut self,
        client: &Client,
        namespace: &Namespace,
        count: usize,
        objects: Vec<Value>,
        controller: Option<Process>,
    ) {
        let pid = controller.as_ref().map(|process| process.child.id());
        let (started, cpu_before) = (Instant::now(), pid.map(cpu_ms));
        tokio::join!(
            create_all(client, &namespace.name, objects),
            children_made(client, &namespace.name, count)
        );
        self.0[0].push(started.elapsed().as_secs_f64());
        let (Some(pid), Some(cpu_before)) = (pid, cpu_before) else { return };
        // Statuses are still being written.
        until(async || {
            let before = cpu_ms(pid);
            tokio::time::sleep(std::time::Duration::from_secs(3)).await;
            cpu_ms(pid) - before < 20.0
        })
        .await;
        self.0[1].push((cpu_ms(pid) - cpu_before) / 1000.0);
        self.0[2].push(private_mib(pid));
    }
}

pub async fn run(kagent: &Kagent) {
    let (database, dir, client) = (Postgres::on(NODE).await, scratch_dir(), quieten_cluster().await);
    let [mut ours, mut theirs, mut floor, mut many, mut floor_of_many] = <[Costs; 5]>::default();
    let agents = |count| names(count).map(|name| agent(&name, json!({}))).collect::<Vec<_>>();
    let measure_ours = async |costs: &mut Costs, name: &str, count| {
        let namespace = Namespace::create(name).await;
        namespace.apply(&[namespace.model(json!({}))]).await;
        let controller = start_controller(dir.path(), &namespace).await;
        costs.add(&client, &namespace, count, agents(count), Some(controller)).await;
    };
    let measure_floor = async |costs: &mut Costs, name: &str, count| {
        let namespace = Namespace::create(name).await;
        let mut objects = [agents(count), vec![namespace.model(json!({}))]].concat();
        let compiled =
            execute(CARDINAL, &["compile", "-n", name, "-o", "json", "-f", "-"], &list(&objects)).await;
        objects.append(
            serde_json::from_str::<Value>(&stdout(&compiled)).unwrap()["items"].as_array_mut().unwrap(),
        );
        costs.add(&client, &namespace, count, objects, None).await;
    };
    for round in 0..ROUNDS {
        measure_ours(&mut ours, &format!("ours-{round}"), 1000).await;

        let namespace = Namespace::create(&format!("theirs-{round}")).await;
        if let Some(controller) = kagent.control(dir.path(), &namespace, &database).await {
            let agents = names(1000).map(|name| Kagent::agent(&name, "Be brief.")).collect();
            theirs.add(&client, &namespace, 1000, agents, Some(controller)).await;
        }

        measure_floor(&mut floor, &format!("floor-{round}"), 1000).await;
    }
    measure_ours(&mut many, "many", 5000).await;
    measure_floor(&mut floor_of_many, "floor-of-many", 5000).await;

    table(&["1,000 Agents applied", "Cardinal", "kagent", "kagent ÷ Cardinal", "A plain parallel client"]);
    let titles =
        ["Seconds until all children are made", "The controller's CPU, s", "Its private memory, MiB"];
    for (index, title) in titles.into_iter().enumerate() {
        versus_row(title, [&ours, &theirs, &floor].map(|costs| &costs.0[index][..]), false);
    }
    table(&["5,000 Agents applied, once", "Cardinal", "× 1,000"]);
    for ((title, many), few) in titles.iter().zip(&many.0).zip(&ours.0) {
        println!("| {title} | {} | {} |", spread(many), ratio(many, few));
    }
    println!(
        "| The plain client's seconds | {} | {} |",
        spread(&floor_of_many.0[0]),
        ratio(&floor_of_many.0[0], &floor.0[0])
    );
}
