//! Starts TensorZero's gateway, with a cap on tokens in Valkey.

use std::{path::Path, process::Command};

use crate::support::{eventually, free_port, process::Process};

pub const PATH: &str = "/openai/v1/chat/completions";
pub const MODEL: &str = "tensorzero::model_name::shared";

/// The gateway, and then Valkey.
pub async fn serve(python: &str, valkey: &str, dir: &Path, provider: &str) -> Vec<Process> {
    let port = free_port().to_string();
    let mut command = Command::new(valkey);
    command.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]);
    let valkey = Process::of(command, dir);
    eventually("Valkey", async || {
        valkey.log().contains("Ready to accept").then_some(())
    })
    .await;
    let config = format!(
        r#"
        gateway = {{ disable_pseudonymous_usage_analytics = true, observability.enabled = false }}
        rate_limiting.rules = [{{ always = true, tokens_per_month = 900_000_000_000 }}]
        [models.shared]
        routing = ["scripted"]
        providers.scripted = {{ type = "openai", model_name = "configured", api_base = "{provider}/v1", api_key_location = "none" }}
        "#
    );
    std::fs::write(dir.join("tensorzero.toml"), config).unwrap();
    let mut command = Command::new(python);
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/tensorzero_gateway.py");
    command.args([script, "tensorzero.toml", &format!("redis://127.0.0.1:{port}")]);
    vec![Process::of(command, dir), valkey]
}
