//! Memory and start time of `cardinal serve`.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use serde_json::json;

use crate::{
    measure::{memory_mib, ms_since, row, table},
    support::{
        agent,
        client::message,
        process::Pod,
        provider::{Api, Gate, Reply},
        resource,
    },
    tasks::Rig,
};

/// Below the usual limit of 1,024 open files, at two sockets a stream.
const STREAMS: usize = 400;
const ANONYMOUS: [&str; 1] = ["Anonymous"];

pub async fn run() {
    table(&["Footprint", "Figure"]);
    // An https URL makes the runtime load the public certificate authorities. Nothing is sent to it.
    let model = resource("ModelConfig", "model", json!({"provider": "OpenAI", "model": "m"}), json!({}));
    let (mut starts, mut private, mut with_program) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..7 {
        let pod = Pod::prepare(&[model.clone(), agent("helper", json!({}))]).await;
        let started = Instant::now();
        let (process, client) = pod.serve().await;
        client.usage().await;
        starts.push(ms_since(started));
        tokio::time::sleep(Duration::from_millis(500)).await;
        private.push(memory_mib(process.child.id(), &ANONYMOUS));
        with_program.push(memory_mib(process.child.id(), &["Private_Clean", "Private_Dirty"]));
    }
    row("Start to first authenticated reply, new store, ms", &starts);
    row("Idle private memory, MiB", &private);
    row("The same with the program's own pages, which pods on a node share, MiB", &with_program);

    let mut rig = Rig::start(Api::OpenAI, 20, json!({}), &[]).await;
    let pid = rig.process.child.id();
    let (before, gate) = (memory_mib(pid, &ANONYMOUS), Gate::new());
    rig.provider.script(std::iter::repeat_n(Reply::held(&gate), STREAMS));
    let open: Vec<_> = stream::iter(0..STREAMS).then(|_| rig.client.begin()).collect().await;
    row(
        "Private memory per open stream, KiB",
        &[(memory_mib(pid, &ANONYMOUS) - before) * 1024.0 / STREAMS as f64],
    );
    gate.cancel();
    drop(open);

    stream::iter(0..20_000)
        .for_each_concurrent(64, |_| async { _ = rig.stream(message("Hi"), 20).await })
        .await;
    let mut restarts = Vec::new();
    for _ in 0..7 {
        rig.process.kill();
        let started = Instant::now();
        (rig.process, rig.client) = rig.pod.serve().await;
        rig.client.usage().await;
        restarts.push(ms_since(started));
    }
    row("Start after SIGKILL, 20,000 tasks stored, ms", &restarts);
}
