//! Starts kagent's programs.

use std::{path::Path, process::Command};

use serde_json::{Value, json};

use crate::support::{
    client::Client,
    cluster::{NODE, Namespace},
    eventually, free_port,
    postgres::Postgres,
    process::{Process, execute, stdout},
    provider::Provider,
    secret,
};

const IMAGE: [&str; 3] = ["localhost", "kagent-runtime", "bench"];

#[derive(Default)]
pub struct Kagent {
    pub runtime: Option<String>,
    pub controller: Option<String>,
    /// The folder of its CRDs.
    pub crds: Option<String>,
}

impl Kagent {
    /// Its Go runtime, with everything in memory. `tools` are more fields of its configuration.
    pub async fn serve(
        &self,
        dir: &Path,
        provider: &Provider,
        mut tools: Value,
    ) -> Option<(Process, Client)> {
        let port = free_port().to_string();
        let client = Client::new(&format!("http://127.0.0.1:{port}"));
        tools["model"] = json!({"type": "openai", "model": "m", "base_url": format!("{}/v1", provider.url)});
        (tools["instruction"], tools["stream"]) = ("Be brief.".into(), true.into());
        let card = json!({"name": "helper", "description": "Tests.", "url": client.url, "preferredTransport": "JSONRPC", "protocolVersion": "0.3.0"});
        std::fs::write(dir.join("config.json"), tools.to_string()).unwrap();
        std::fs::write(dir.join("agent-card.json"), card.to_string()).unwrap();
        let mut command = Command::new(self.runtime.as_ref()?);
        command
            .args(["--host", "127.0.0.1", "--port", &port, "--filepath", "."])
            .env("OPENAI_API_KEY", "key");
        let process = Process::of(command, dir);
        let url = format!("{}/.well-known/agent-card.json", client.url);
        for _ in 0..5000 {
            if client.http.get(&url).send().await.is_ok() {
                return Some((process, client));
            }
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        panic!("kagent does not answer: {}", process.log());
    }

    /// Its controller, on a database of its own, for one namespace. Its pods find it by a Service.
    pub async fn control(&self, dir: &Path, namespace: &Namespace, database: &Postgres) -> Option<Process> {
        let mut command = Command::new(self.controller.as_ref()?);
        namespace
            .kubectl(&format!("apply --server-side -f {}", self.crds.as_ref()?))
            .await;
        namespace
            .kubectl("wait --for=condition=Established crds --all")
            .await;
        namespace
            .kubectl(&format!(
                "label namespace {} pod-security.kubernetes.io/enforce-",
                namespace.name
            ))
            .await;
        let name = namespace.name.replace('-', "_");
        database.sql(&format!("CREATE DATABASE {name} OWNER team")).await;
        command.env("KAGENT_NAMESPACE", &namespace.name).args([
            format!(
                "--postgres-database-url={}",
                database.url("team").replace("/agents", &format!("/{name}"))
            ),
            "--database-vector-enabled=false".into(),
            format!("--http-server-address={NODE}:8083"),
            format!("--health-probe-bind-address={NODE}:8082"),
            format!("--watch-namespaces={}", namespace.name),
            format!("--go-image-registry={}", IMAGE[0]),
            format!("--go-image-repository={}", IMAGE[1]),
            format!("--go-image-tag={}", IMAGE[2]),
        ]);
        let mut process = Process::of(command, dir);
        let model = json!({"model": "m", "apiKeySecret": "key", "apiKeySecretKey": "value", "openAI": {"baseUrl": format!("{}/v1", namespace.provider.url)}});
        let (metadata, ports) = (json!({"name": "kagent-controller"}), json!([{"port": 8083}]));
        let subsets = json!([{"addresses": [{"ip": NODE}], "ports": ports}]);
        namespace
            .apply(&[
                secret("key", "value", "key"),
                object("ModelConfig", "model", model),
                json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": ports}}),
                json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": subsets}),
            ])
            .await;
        eventually("kagent's controller", async || {
            assert!(
                process.child.try_wait().unwrap().is_none(),
                "it exited: {}",
                process.log()
            );
            namespace.get("modelconfigs.kagent.dev/model").await["status"]
                .as_object()
                .map(drop)
        })
        .await;
        Some(process)
    }

    pub async fn load_image(&self, dir: &Path) -> Option<()> {
        let (name, archive) = (
            format!("{}/{}:{}", IMAGE[0], IMAGE[1], IMAGE[2]),
            dir.join("image.tar"),
        );
        stdout(
            &execute(
                "scripts/image",
                &[&name, archive.to_str()?, self.runtime.as_ref()?],
                "",
            )
            .await,
        );
        stdout(
            &execute(
                "ctr",
                &["-n", "k8s.io", "images", "import", archive.to_str()?],
                "",
            )
            .await,
        );
        Some(())
    }

    pub fn agent(name: &str, prompt: &str) -> Value {
        let declarative =
            json!({"runtime": "go", "stream": true, "systemMessage": prompt, "modelConfig": "model"});
        object(
            "Agent",
            name,
            json!({"type": "Declarative", "description": "Tests.", "declarative": declarative}),
        )
    }
}

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "kagent.dev/v1alpha2", "kind": kind, "metadata": {"name": name}, "spec": spec})
}
