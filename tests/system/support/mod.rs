pub mod bindings;
pub mod client;
pub mod clock;
pub mod cluster;
mod dialects;
pub mod documents;
pub mod image;
pub mod issuer;
pub mod listings;
pub mod mcp;
pub mod postgres;
pub mod process;
pub mod provider;
pub mod proxy;
pub mod shared_model;
mod strict;
pub mod tool_pods;
pub mod trees;

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tokio::net::TcpListener;

pub const USAGE: &str = "https://kagent.dev/extensions/usage/v1";
pub const BUDGET: &str = "https://a2a-protocol.org/extensions/budget/v1";
pub const HITL: &str = "https://kagent.dev/extensions/hitl/v1";
pub const REASON: &str = "cardinal.dev/reason";

/// Polls until `check` gives a value. The limit only keeps a failing test from hanging.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(
            started.elapsed() < Duration::from_secs(150),
            "gave up waiting for {what}"
        );
        tokio::time::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500)),
        )
        .await;
    }
}

/// A resource whose spec is `base` with the top-level fields of `extra` laid over it.
pub fn resource(kind: &str, name: &str, mut base: Value, extra: Value) -> Value {
    base.as_object_mut()
        .unwrap()
        .extend(extra.as_object().unwrap().clone());
    json!({"apiVersion": "cardinal.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": base})
}

/// An Agent that uses the ModelConfig `model`.
pub fn agent(name: &str, extra: Value) -> Value {
    resource(
        "Agent",
        name,
        json!({"description": "Tests.", "systemMessage": "Be brief.", "modelConfig": "model"}),
        extra,
    )
}

pub fn secret(name: &str, key: &str, value: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {key: value}})
}

pub fn list(objects: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}

/// Listens where `host` leads, and gives the URL. A name, such as Docker Desktop's for this machine, leads to loopback.
pub async fn listen(host: &str) -> (TcpListener, String) {
    let listener = TcpListener::bind((host.parse().unwrap_or(Ipv4Addr::LOCALHOST), 0))
        .await
        .unwrap();
    let url = format!("http://{host}:{}", listener.local_addr().unwrap().port());
    (listener, url)
}

/// For a program that cannot be told to pick its own.
pub fn free_port() -> u16 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}
