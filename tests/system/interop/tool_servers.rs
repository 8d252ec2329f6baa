//! MCP servers on the official SDKs.

use serde_json::json;

use super::{free_port, in_repository, start};
use crate::support::{
    process::{Laptop, scratch_dir, tool},
    provider::{Api, Reply},
    resource,
};

/// `PORT` in the arguments stands for the server's port.
async fn is_used_before_and_after_a_restart(program: &str, args: &[&str], path: &str) {
    let (dir, port) = (scratch_dir(), free_port());
    let number = port.to_string();
    let args: Vec<_> = args
        .iter()
        .map(|arg| if *arg == "PORT" { &number } else { *arg })
        .collect();
    let variables = [("PORT", &*number)];
    let mut server = start(dir.path(), port, program, &args, &variables).await;
    let tools = resource(
        "ToolServer",
        "tools",
        json!({"url": format!("http://127.0.0.1:{port}{path}")}),
        json!({}),
    );
    let agent = Laptop::with(
        Api::OpenAI,
        json!({}),
        json!({"tools": [{"server": {"name": "tools"}}]}),
        &[tools],
    )
    .await;
    for word in ["before", "after"] {
        agent
            .provider
            .script([Reply::calls(&[("echo", json!({"message": word}))])]);
        agent.send("Hi").await;
        let result = &agent.provider.last_request().body["messages"][3]["content"];
        assert_eq!(result, &format!("Echo: {word}"), "{}", agent.process.log());
        server.kill();
        server = start(dir.path(), port, program, &args, &variables).await;
    }
}

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn go() {
    is_used_before_and_after_a_restart("go-mcp/server", &["PORT"], "/mcp").await;
}

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn older_python() {
    let script = in_repository("tests/servers/older_mcp_server.py");
    is_used_before_and_after_a_restart(
        "old-mcp/bin/python",
        &[&script, "PORT", "streamable-http"],
        "/mcp",
    )
    .await;
    is_used_before_and_after_a_restart("old-mcp/bin/python", &[&script, "PORT", "sse"], "/sse").await;
}

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn typescript() {
    let script = tool("everything/node_modules/@modelcontextprotocol/server-everything/dist/index.js");
    is_used_before_and_after_a_restart("conda/bin/node", &[&script, "streamableHttp"], "/mcp").await;
    is_used_before_and_after_a_restart("conda/bin/node", &[&script, "sse"], "/sse").await;
}

#[tokio::test]
#[ignore = "needs real partners; `make interop` runs it"]
async fn typescript_is_run_over_each_transport() {
    let script = tool("everything/node_modules/@modelcontextprotocol/server-everything/dist/index.js");
    for (mode, mut container) in [
        ("stdio", json!({})),
        ("streamableHttp", json!({"transport": "HTTP"})),
        ("sse", json!({"transport": "HTTP", "path": "/sse"})),
    ] {
        (container["image"], container["command"]) =
            ("everything".into(), json!([tool("conda/bin/node"), script, mode]));
        let tools = resource("ToolServer", "tools", json!({"container": container}), json!({}));
        let mut agent = Laptop::with(
            Api::OpenAI,
            json!({}),
            json!({"tools": [{"server": {"name": "tools"}}]}),
            &[tools],
        )
        .await;
        crate::support::eventually("the tools", async || {
            agent.send("Hi").await;
            agent.provider.last_request().body["tools"].as_array().map(drop)
        })
        .await;
        agent
            .provider
            .script([Reply::calls(&[("echo", json!({"message": mode}))])]);
        agent.send("Hi").await;
        assert_eq!(
            agent.provider.last_request().body["messages"][3]["content"],
            format!("Echo: {mode}")
        );
        agent.process.stop().await;
    }
}
