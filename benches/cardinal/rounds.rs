//! What one tool round and one delegation hop add to a task.

use serde_json::json;

use crate::{
    measure::{cpu_ms, row, table},
    support::{
        client::message,
        mcp::Mcp,
        provider::{Api, Reply},
    },
    tasks::{Rig, answer},
};

const CLIENTS: usize = 64;
const TASKS: usize = 1500;

/// Makes the model call a tool `rounds` times before it answers.
fn calling(rig: &Rig, tool: &'static str, rounds: usize) {
    let (call, answer) =
        (Reply::calls(&[(tool, json!({"request": "Look at the pods in the namespace web."}))]), answer(20));
    rig.provider.under_load(move |body| {
        match str::from_utf8(body).unwrap().matches("tool_call_id").count() < rounds {
            true => call.clone(),
            false => answer.clone(),
        }
    });
}

/// The agent's own CPU for each task.
async fn cpu(rig: &Rig) -> f64 {
    let before = cpu_ms(rig.process.child.id());
    let client = async |_| {
        for _ in 0..TASKS / CLIENTS {
            rig.stream(message("Hi"), 20).await;
        }
    };
    futures::future::join_all((0..CLIENTS).map(client)).await;
    (cpu_ms(rig.process.child.id()) - before) / (TASKS / CLIENTS * CLIENTS) as f64
}

pub async fn run() {
    let plain = Rig::start(Api::OpenAI, 20, json!({}), &[]).await;
    let server = Mcp::start(&["echo"]).await;
    let with_tool = Rig::start(
        Api::OpenAI,
        20,
        json!({"tools": [{"server": {"name": "tools"}}]}),
        &[server.resource("tools", json!({}))],
    )
    .await;
    calling(&with_tool, "echo", 5);
    let token = json!([{"name": "Authorization", "value": format!("Bearer {}", plain.client.token.as_ref().unwrap())}]);
    let parent = Rig::start(
        Api::OpenAI,
        20,
        json!({"tools": [{"agent": {"name": "child", "url": plain.client.url, "headers": token}}]}),
        &[],
    )
    .await;
    calling(&parent, "child", 1);

    let (mut tasks, mut rounds, mut hops) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..5 {
        let task = cpu(&plain).await;
        rounds.push((cpu(&with_tool).await - task) / 5.0);
        hops.push(cpu(&parent).await - task);
        tasks.push(task);
    }
    assert_eq!(server.ran().len(), 25 * (TASKS / CLIENTS * CLIENTS));
    assert_eq!(plain.client.usage().await["tasks"]["completed"], 10 * (TASKS / CLIENTS * CLIENTS));
    table(&["At 64 clients", "CPU ms"]);
    row("A plain task of 20 chunks", &tasks);
    row("A tool round: one more model call and an MCP call", &rounds);
    row("A delegation hop: one more model call and a child's 20 chunks, at the parent", &hops);
}
