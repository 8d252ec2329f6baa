//! A namespace of the throwaway cluster, driven with kubectl as a user would.

use std::{
    path::Path,
    process::{Command, Output},
    sync::Mutex,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    agent,
    client::Client,
    eventually, list,
    process::{Process, execute, scratch_dir, stdout},
    provider::{Api, Provider},
};

/// Where the throwaway cluster's pods reach this process.
pub const NODE: &str = "10.244.0.1";
/// In `cardinal-system`, which has the pods of shared models too.
pub const CONTROLLER_PODS: &str = "pods -l app.kubernetes.io/name=cardinal";
/// Marks the namespaces that a test may delete.
const TEST_LABEL: &str = "cardinal.dev/test";

/// The cluster that a developer has named for the tests, in place of the throwaway one.
pub fn given_kubeconfig() -> Option<String> {
    std::env::var("CARDINAL_TEST_KUBECONFIG").ok()
}

/// Where pods reach this process.
pub fn host() -> String {
    match given_kubeconfig() {
        Some(_) => std::env::var("CARDINAL_TEST_HOST").unwrap_or("host.docker.internal".into()),
        None => NODE.into(),
    }
}

pub struct Namespace {
    pub name: String,
    pub provider: Provider,
    port_forwards: Mutex<Vec<(Process, TempDir)>>,
}

/// The cluster's folder. Tests must never touch a cluster that a developer's kubeconfig selects.
pub fn state_dir() -> String {
    let name = std::env::var("CARDINAL_CLUSTER").expect("this needs the throwaway cluster; use `make test`");
    let dir = format!("/var/tmp/cardinal-{name}");
    assert_eq!(std::env::var("KUBECONFIG").unwrap(), format!("{dir}/kubeconfig"));
    dir
}

pub fn condition<'a>(agent: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = agent["status"]["conditions"].as_array().into_iter().flatten();
    conditions
        .find(|condition| condition["type"] == kind)
        .unwrap_or(&Value::Null)
}

/// The containers are in the order of their names, so Cardinal's is the first.
fn container_id(pod: &Value, position: usize) -> Option<&str> {
    Some(
        pod["status"]["containerStatuses"][position]["containerID"]
            .as_str()?
            .trim_start_matches("containerd://"),
    )
}

/// Returns whether the pod's container was there to be signalled.
pub async fn kill_container(pod: &Value, signal: &str) -> bool {
    kill_nth_container(pod, 0, signal).await
}

pub async fn kill_nth_container(pod: &Value, position: usize, signal: &str) -> bool {
    let id = container_id(pod, position).unwrap_or("none");
    execute(
        "ctr",
        &["-n", "k8s.io", "tasks", "kill", "--signal", signal, id],
        "",
    )
    .await
    .status
    .success()
}

pub async fn process_id(pod: &Value) -> Option<u32> {
    let (id, tasks) = (
        container_id(pod, 0)?,
        stdout(&execute("ctr", &["-n", "k8s.io", "tasks", "list"], "").await),
    );
    tasks
        .lines()
        .find(|line| line.starts_with(id))?
        .split_whitespace()
        .nth(1)?
        .parse()
        .ok()
}

pub async fn private_memory_mib(pod: &Value) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process_id(pod).await?)).ok()?;
    Some(
        status
            .split_once("RssAnon:")?
            .1
            .split_whitespace()
            .next()?
            .parse::<f64>()
            .ok()?
            / 1024.0,
    )
}

impl Namespace {
    /// It enforces the restricted Pod Security level.
    pub async fn create(name: &str) -> Self {
        let namespace = Self {
            name: name.into(),
            provider: Provider::on(&host()).await,
            port_forwards: Mutex::default(),
        };
        let mut labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        if given_kubeconfig().is_some() {
            namespace
                .kubectl(&format!("delete namespaces --selector {TEST_LABEL}={name}"))
                .await;
            assert!(
                namespace.get(&format!("namespace/{name}")).await.is_null(),
                "namespace {name} is not a test's"
            );
            labels[TEST_LABEL] = name.into();
        } else {
            state_dir();
        }
        namespace.apply(&[json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})]).await;
        namespace
    }

    /// A namespace with the ready Agent `helper`.
    pub async fn with_helper(name: &str, spec: Value) -> Self {
        let namespace = Self::create(name).await;
        namespace
            .apply(&[namespace.model(json!({})), agent("helper", spec)])
            .await;
        namespace.ready("helper").await;
        namespace
    }

    pub fn model(&self, extra: Value) -> Value {
        self.provider.model(Api::OpenAI, extra)
    }

    pub async fn try_kubectl(&self, args: &[&str], input: &str) -> Output {
        execute("kubectl", &[&["--namespace", &self.name], args].concat(), input).await
    }

    /// The arguments are split at spaces.
    pub async fn kubectl(&self, args: &str) -> String {
        stdout(&self.try_kubectl(&args.split(' ').collect::<Vec<_>>(), "").await)
    }

    pub async fn apply(&self, objects: &[Value]) {
        stdout(&self.try_kubectl(&["apply", "-f", "-"], &list(objects)).await);
    }

    pub async fn patch(&self, object: &str, patch: Value) {
        stdout(
            &self
                .try_kubectl(&["patch", object, "--type=merge", "-p", &patch.to_string()], "")
                .await,
        );
    }

    /// Null if there is no such object.
    pub async fn get(&self, what: &str) -> Value {
        serde_json::from_str(
            &self
                .kubectl(&format!("get {what} -o json --ignore-not-found"))
                .await,
        )
        .unwrap_or_default()
    }

    pub async fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("{what} in {}", self.name), async || {
            Some(self.get(what).await).filter(&holds)
        })
        .await
    }

    /// Waits for the Ready condition to give this reason at the current generation, and checks what
    /// GitOps tools rely on in every status on the way.
    pub async fn reason(&self, name: &str, reason: &str) -> Value {
        let has_reason = |agent: &Value| {
            let ready = condition(agent, "Ready");
            let abnormal = ["Reconciling", "Stalled"]
                .iter()
                .filter(|kind| !condition(agent, kind).is_null())
                .count();
            assert_eq!(abnormal, usize::from(ready["status"] == "False"), "{agent}");
            assert!(ready.is_null() || ready["observedGeneration"] == agent["status"]["observedGeneration"]);
            ready["reason"] == reason && ready["observedGeneration"] == agent["metadata"]["generation"]
        };
        self.until(&format!("agent/{name}"), has_reason).await
    }

    /// Waits for the ClusterModelConfig, and gives a client for it as this ServiceAccount.
    pub async fn model_client(&self, model: &str, account: &str) -> Client {
        let is_ready = |it: &Value| condition(it, "Ready")["status"] == "True";
        let served = self.until(&format!("clustermodelconfig/{model}"), is_ready).await;
        let client = Client::new(served["status"]["url"].as_str().unwrap());
        client.wait_for_service().await;
        eventually("the ServiceAccount", async || {
            self.get(&format!("serviceaccount/{account}"))
                .await
                .as_object()
                .map(drop)
        })
        .await;
        let token = self
            .kubectl(&format!(
                "create token {account} --duration 8h --audience models.cardinal.dev/{model}"
            ))
            .await;
        Client::new(&client.url).with_token(token.trim().to_owned())
    }

    pub async fn message_for(&self, name: &str, reason: &str) -> String {
        condition(&self.reason(name, reason).await, "Ready")["message"]
            .as_str()
            .unwrap()
            .into()
    }

    pub async fn ready(&self, name: &str) -> Value {
        self.reason(name, "Serving").await
    }

    /// The Agent's `status.usage` once this many tasks are in it.
    pub async fn usage_after(&self, name: &str, tasks: u64) -> Value {
        let mut agent = self
            .until(&format!("agent/{name}"), |agent| {
                agent["status"]["summary"]["tasks"] == tasks
            })
            .await;
        agent["status"]["usage"].take()
    }

    /// By the team's own records.
    pub async fn recorded_tokens(&self) -> u64 {
        self.tokens_in("usagerecords").await
    }

    /// By the cluster's.
    pub async fn filed_tokens(&self) -> u64 {
        self.tokens_in(&format!(
            "clusterusagerecords -l cardinal.dev/namespace={}",
            self.name
        ))
        .await
    }

    async fn tokens_in(&self, records: &str) -> u64 {
        let records = self.get(records).await;
        records["items"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|it| it["spec"]["total"]["totalTokens"].as_u64())
            .sum()
    }

    pub async fn pod(&self, agent: &str) -> Value {
        self.until(&format!("pods -l cardinal.dev/agent={agent}"), |pods| {
            pods["items"].as_array().is_some_and(|all| all.len() == 1)
        })
        .await["items"][0]
            .take()
    }

    /// Where this machine has an Agent's volume.
    pub async fn volume(&self, agent: &str) -> String {
        let volume = self.get(&format!("pvc/cardinal-{agent}")).await["spec"]["volumeName"].take();
        let volume = self.get(&format!("pv/{}", volume.as_str().unwrap())).await;
        volume["spec"]["local"]["path"].as_str().unwrap().into()
    }

    pub async fn token(&self, account: &str, audience: &str) -> String {
        self.kubectl(&format!("create token {account} --audience {audience}"))
            .await
            .trim()
            .into()
    }

    /// Calls through the Service, as the namespace's default ServiceAccount.
    pub async fn client(&self, agent: &str) -> Client {
        let client = Client::new(&match given_kubeconfig() {
            Some(kubeconfig) => self.forward_port(&kubeconfig, agent).await,
            None => format!("http://{agent}.{}.svc:8080", self.name),
        });
        client.wait_for_service().await;
        let token = self
            .token("default", &format!("cardinal.dev/{}/{agent}", self.name))
            .await;
        Client::new(&client.url).with_token(token)
    }

    /// Gives a URL on this machine, which lasts as long as the agent's pod.
    async fn forward_port(&self, kubeconfig: &str, agent: &str) -> String {
        let (mut command, dir) = (Command::new("kubectl"), scratch_dir());
        command.env("KUBECONFIG", kubeconfig).args([
            "--namespace",
            &self.name,
            "port-forward",
            &format!("service/{agent}"),
            ":8080",
        ]);
        let process = Process::of(command, dir.path());
        let address = async || {
            Some(
                process
                    .log()
                    .split_once("Forwarding from ")?
                    .1
                    .split_once(' ')?
                    .0
                    .to_owned(),
            )
        };
        let url = format!("http://{}", eventually("a forwarded port", address).await);
        self.port_forwards.lock().unwrap().push((process, dir));
        url
    }

    /// What the controller has written in this namespace, by the API server's audit log.
    pub fn controller_writes(&self) -> Vec<Value> {
        let log = std::fs::read_to_string(Path::new(&state_dir()).join("log/audit.log")).unwrap();
        let entries = log
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries
            .filter(|entry| entry["objectRef"]["namespace"] == self.name)
            .collect()
    }
}
