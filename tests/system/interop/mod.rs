//! Other people's software, as it is released. `make interop` runs these on a network that has only loopback.

mod containers;
mod finance;
mod frameworks;
mod gateways;
mod tool_servers;

use std::{path::Path, process::Command};

use crate::support::{
    eventually, free_port,
    process::{Process, tool},
};

fn in_repository(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Starts a command with none of this process's variables, and waits until it listens. `program` is among the tools.
async fn start(dir: &Path, port: u16, program: &str, args: &[&str], variables: &[(&str, &str)]) -> Process {
    assert!(
        std::env::var("CARDINAL_LOOPBACK_ONLY").is_ok(),
        "some partners listen everywhere; use `make interop`"
    );
    let mut command = Command::new(tool(program));
    command
        .args(args)
        .env_clear()
        .env("HOME", dir)
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .envs(variables.iter().copied());
    let mut process = Process::of(command, dir);
    eventually(program, async || {
        assert!(process.child.try_wait().unwrap().is_none(), "{}", process.log());
        tokio::net::TcpStream::connect(("127.0.0.1", port)).await.ok()
    })
    .await;
    process
}
