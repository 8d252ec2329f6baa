//! A ToolServer with a container, as its pod runs it.

use std::process::Command;

use serde_json::{Value, json};

use super::{
    agent,
    client::Client,
    list,
    process::{CARDINAL, Pod, Process, execute, stdout},
    provider::{Api, Provider},
    resource,
};

pub const STDIO_SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/servers/stdio_server.py");

pub fn tool_server(mut container: Value) -> Value {
    container["image"] = "own".into();
    resource("ToolServer", "tools", json!({"container": container}), json!({}))
}

/// The part of an Agent's spec that names it.
pub fn user() -> Value {
    json!({"tools": [{"server": {"name": "tools"}}]})
}

/// The Agent's pod, and Cardinal's container of the ToolServer's.
pub struct ToolPods {
    pub provider: Provider,
    pub pod: Pod,
    pub front_url: String,
    pub front: Process,
}

impl ToolPods {
    pub async fn start(container: Value) -> Self {
        let provider = Provider::start().await;
        let objects = [
            provider.model(Api::OpenAI, json!({})),
            agent("helper", user()),
            tool_server(container),
        ];
        let pod = Pod::prepare(&objects).await;
        let compiled: Vec<Value> = serde_saphyr::from_multiple(&stdout(
            &execute(CARDINAL, &["compile", "-f", "-"], &list(&objects)).await,
        ))
        .unwrap();
        let last = |kind: &str| compiled.iter().rfind(|object| object["kind"] == kind).unwrap();
        pod.mount(
            "tools/bundle.json",
            last("ConfigMap")["data"]["bundle.json"].as_str().unwrap(),
        );
        let args = last("Deployment")["spec"]["template"]["spec"]["containers"][0]["args"]
            .as_array()
            .unwrap();
        let here = "--bundle tools --service-account . --listen 127.0.0.1:0 --loopback-port 0 --stdio-socket stdio.sock --api-server";
        let args: Vec<_> = args
            .iter()
            .filter_map(Value::as_str)
            .chain(here.split(' '))
            .chain([&*pod.issuer.url])
            .collect();
        let mut front = Process::spawn(pod.dir.path(), &args);
        let front_url = front.url().await;
        let bundle = std::fs::read_to_string(pod.dir.path().join("bundle/bundle.json")).unwrap();
        pod.mount(
            "bundle/bundle.json",
            &bundle.replace("http://tools-tools.default.svc:8080", &front_url),
        );
        pod.mount(
            "tokens/tools.tools",
            &pod.issuer
                .token("default:helper", "tools.cardinal.dev/default/tools"),
        );
        Self {
            provider,
            pod,
            front_url,
            front,
        }
    }

    pub async fn agent(&self) -> (Process, Client) {
        let mut process = self.pod.spawn_with("1", &["--tokens", "tokens"]);
        let client = self.pod.admin(&mut process).await;
        (process, client)
    }

    pub fn controller(&self) -> Client {
        Client::new(&self.front_url).with_token(self.pod.issuer.token(
            "cardinal-system:cardinal",
            "cardinal.dev/default/tools.tools/report",
        ))
    }

    pub fn supervise(&self, command: &[&str]) -> Process {
        let mut supervisor = Command::new(format!("{CARDINAL}-stdio"));
        supervisor.args(["serve", "stdio.sock"]).args(command);
        Process::of(supervisor, self.pod.dir.path())
    }
}
