//! Nothing is lost, and nothing is counted twice.

use futures::StreamExt;
use serde_json::json;

use crate::support::{
    REASON, USAGE, agent,
    client::{answer, approve, follow_up, last_update, message, state},
    cluster::state_dir,
    eventually,
    listings::{read_listings, varied_listing},
    mcp::Mcp,
    process::{Laptop, Pod, Process, RUN, execute, stdout},
    provider::{Api, Gate, Provider, Reply},
};

#[tokio::test]
async fn a_replacement_waits_for_the_draining_pod_to_let_go_of_the_store() {
    let (provider, gate) = (Provider::start().await, Gate::new());
    let pod = Pod::prepare(&[provider.model(Api::OpenAI, json!({})), agent("helper", json!({}))]).await;
    let (old, client) = pod.serve().await;
    provider.script([Reply::held(&gate)]);
    let (id, stream) = client.begin().await;

    old.terminate();
    let mut new = pod.spawn("60");
    eventually("both to wait", async || {
        (old.log().contains("draining") && new.log().contains("waiting")).then_some(())
    })
    .await;
    assert_eq!(client.status_of_send().await, 503);
    gate.cancel();
    assert_eq!(state(last_update(&stream.rest().await)), "COMPLETED");
    let client = pod.admin(&mut new).await;
    assert_eq!(state(&client.task(&id).await), "COMPLETED");
    assert_eq!(client.usage().await["totalTokens"], provider.billed_tokens());
}

#[tokio::test]
async fn an_ephemeral_task_that_outlasts_the_drain_fails_with_its_text_and_is_in_the_last_report() {
    let provider = Provider::start().await;
    let pod = Pod::prepare(&[
        provider.model(Api::Anthropic, json!({})),
        agent("helper", json!({"storage": {"ephemeral": {}}})),
    ])
    .await;
    let mut process = pod.spawn("0");
    let client = pod.admin(&mut process).await;
    provider.script([Reply::held(&Gate::new())]);
    let (id, stream) = client.begin().await;
    let reports = client.get("/report").await;

    process.terminate();
    assert_eq!(
        last_update(&stream.rest().await)["metadata"][REASON],
        "Interrupted"
    );
    let reports = reports.text().await.unwrap();
    assert!(
        reports
            .trim()
            .lines()
            .last()
            .unwrap()
            .contains(r#""totalTokens":101"#),
        "{reports}"
    );
    let (_process, client) = pod.serve().await;
    assert_eq!(answer(&client.task(&id).await), "Hello, ");
}

async fn refusal_to_start(agent: &Laptop) -> String {
    let mut second = Process::spawn(agent.dir.path(), &RUN);
    assert!(
        !eventually("it to exit", async || second.child.try_wait().unwrap())
            .await
            .success()
    );
    second.log()
}

#[tokio::test]
async fn a_store_that_is_in_use_or_too_new_is_refused_untouched() {
    let mut agent = Laptop::plain().await;
    agent.send("Hi").await;
    assert!(
        refusal_to_start(&agent)
            .await
            .contains("another process is using it")
    );

    agent.database().pragma_update(None, "user_version", 999).unwrap();
    let file = agent.dir.path().join("data/default/helper/cardinal.db");
    let before = std::fs::read(&file).unwrap();
    assert!(refusal_to_start(&agent).await.contains("version 999"));
    assert!(std::fs::read(&file).unwrap() == before);
}

#[tokio::test]
async fn a_store_of_the_first_format_opens_with_its_tasks_and_gains_its_daily_rows() {
    let mut agent = Laptop::plain().await;
    let tasks = [agent.send("One").await, agent.send("Two").await];
    let undo_later_formats =
        "DROP TABLE open_calls; DROP TABLE directory;
        DROP TABLE results; ALTER TABLE tasks DROP crashes; ALTER TABLE tasks DROP spent; ALTER TABLE tasks DROP said_tokens;
        ALTER TABLE tasks DROP result_tokens; DROP TABLE format; DROP TABLE leases; DROP TABLE daily; DROP TABLE tallies; DROP TABLE tenant;
        DROP INDEX tasks_signalled; DROP INDEX tasks_by_state; ALTER TABLE store DROP opening;
        ALTER TABLE meters DROP revision; ALTER TABLE meters DROP tabs; ALTER TABLE tasks DROP booked_calls;
        ALTER TABLE tasks DROP signal; ALTER TABLE tasks DROP progress; PRAGMA user_version = 1";
    agent.database().execute_batch(undo_later_formats).unwrap();

    agent.restart().await;
    for task in &tasks {
        assert_eq!(&agent.task(&task["id"]).await, task);
    }
    assert_eq!(agent.result("ListTasks", json!({})).await["totalSize"], 2);
    assert_eq!(agent.usage().await["totalTokens"], 220);
    let select = "SELECT sum(entry ->> '$.spend.totalTokens'), (SELECT required FROM format) FROM daily";
    let stored = agent
        .database()
        .query_one(select, [], |row| Ok((row.get(0)?, row.get(1)?)));
    assert_eq!(stored, Ok((220, 2)));
}

#[tokio::test]
async fn a_store_that_is_cut_short_is_refused_and_one_that_lost_its_log_says_so() {
    let cut = |file: &std::path::Path, part: u64| {
        let file = std::fs::File::options().write(true).open(file).unwrap();
        file.set_len(file.metadata().unwrap().len() * part / 2).unwrap();
    };
    for (name, halves_left, is_refused) in [
        ("db", 1, true),
        ("db", 0, true),
        ("db-wal", 1, false),
        ("db-wal", 0, false),
    ] {
        let mut agent = Laptop::plain().await;
        for _ in 0..20 {
            agent.send(&"word ".repeat(2000)).await;
        }
        // Closing a connection moves the log into the file.
        agent.database().execute_batch("SELECT * FROM store").unwrap();
        agent.restart().await;
        agent.send("Hi").await;
        assert!(!agent.process.log().contains("lost"));
        agent.process.kill();
        cut(
            &agent
                .dir
                .path()
                .join("data/default/helper/cardinal")
                .with_extension(name),
            halves_left,
        );
        if is_refused {
            assert!(refusal_to_start(&agent).await.contains("it is damaged"));
        } else {
            agent.restart().await;
            assert!(
                agent.process.log().contains("lost its latest changes"),
                "{}",
                agent.process.log()
            );
        }
    }
}

#[tokio::test]
async fn a_task_whose_checkpoint_cannot_be_read_fails_with_its_spend() {
    let question = || Reply::calls(&[("ask_user", json!({"questions": [{"question": "Which?"}]}))]);
    for damage in [
        "UPDATE work SET work = '{'",
        "UPDATE work_messages SET messages = '[7]'",
    ] {
        let mut agent = Laptop::with(Api::OpenAI, json!({}), json!({"askUser": true}), &[]).await;
        agent.provider.script([
            question(),
            question(),
            Reply::calls(&[("unknown", json!({}))]),
            Reply::held(&Gate::new()),
        ]);
        let paused = [agent.send("Hi").await, agent.send("Hi").await];
        let mut running = agent.open("SendStreamingMessage", message("Hi")).await;
        let id = running.next().await.unwrap()["task"]["id"].take();
        while running.next().await.unwrap()["artifactUpdate"].is_null() {}
        agent.database().execute_batch(damage).unwrap();
        agent.restart().await;

        agent.rpc("SendMessage", approve(&paused[0], true)).await;
        agent.rpc("CancelTask", json!({"id": paused[1]["id"]})).await;
        for id in [&id, &paused[0]["id"], &paused[1]["id"]] {
            let task = agent.ended(id).await;
            assert!(
                ["FAILED", "CANCELED"].contains(&state(&task))
                    && task["metadata"][USAGE]["totalTokens"] == 110,
                "{task}"
            );
        }
        let usage = agent.usage().await;
        assert_eq!(
            [&usage["totalTokens"], &usage["unreportedCalls"]],
            [330, 1],
            "{damage}"
        );
    }
}

#[tokio::test]
async fn retention_keeps_the_file_level_and_spares_totals_and_paused_tasks() {
    let spec = json!({"askUser": true, "storage": {"retention": "100ms"}});
    let mut agent = Laptop::with(Api::OpenAI, json!({}), spec, &[]).await;
    agent.provider.script([Reply::calls(&[(
        "ask_user",
        json!({"questions": [{"question": "Which?"}]}),
    )])]);
    let paused = agent.send("Hi").await;
    let mut sizes = Vec::new();
    for _ in 0..3 {
        let question = "word ".repeat(1000);
        futures::future::join_all((0..300).map(|_| agent.send(&question))).await;
        eventually("the tasks to expire", async || {
            (agent.result("ListTasks", json!({})).await["totalSize"] == 1).then_some(())
        })
        .await;
        let count = |database: &rusqlite::Connection, query| {
            database.query_one(query, [], |row| row.get::<_, i64>(0)).unwrap()
        };
        let database = agent.database();
        assert_eq!(count(&database, "SELECT count(*) FROM calls"), 1);
        sizes.push(count(
            &database,
            "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count",
        ));
        drop(database);
        agent.restart().await;
    }
    assert!(sizes.iter().all(|pages| *pages < 50), "{sizes:?}");
    assert_eq!(agent.task(&paused["id"]).await, paused);
    assert_eq!(agent.usage().await["totalTokens"], 901 * 110);
}

#[tokio::test]
async fn the_file_levels_off_under_steady_load_with_a_short_retention() {
    let tasks: u64 = std::env::var("AUDIT_TASKS").map_or(2000, |count| count.parse().unwrap());
    let agent = Laptop::with(
        Api::OpenAI,
        json!({}),
        json!({"storage": {"retention": "100ms"}}),
        &[],
    )
    .await;
    agent.provider.under_load(|_| Reply::answer());
    let (question, mut sizes) = ("word ".repeat(1000), Vec::new());
    for _ in 0..10 {
        futures::stream::iter(0..tasks / 10)
            .for_each_concurrent(64, async |_| drop(agent.send(&question).await))
            .await;
        eventually("the tasks to expire", async || {
            (agent.result("ListTasks", json!({})).await["totalSize"] == 0).then_some(())
        })
        .await;
        sizes.push(
            std::fs::metadata(agent.dir.path().join("data/default/helper/cardinal.db"))
                .unwrap()
                .len()
                >> 20,
        );
    }
    println!("after each tenth of {tasks} tasks, the store had {sizes:?} MiB");
    // Each task stores its question twice.
    assert!(
        sizes[9] << 20 < tasks * 2 * question.len() as u64 / 4,
        "{sizes:?}"
    );
    assert_eq!(agent.usage().await["totalTokens"], tasks * 110);
}

#[tokio::test]
#[ignore = "mounts a small disk, which needs root; `make test` runs it"]
async fn a_full_disk_refuses_new_work_and_still_ends_tasks_and_deletes_old_ones() {
    let (provider, gate) = (Provider::start().await, Gate::new());
    let model = provider.model(Api::OpenAI, json!({}));
    let pod = Pod::prepare(&[model.clone(), agent("helper", json!({}))]).await;
    let data = format!("{}/full-disk", state_dir());
    std::fs::create_dir(&data).unwrap();
    std::os::unix::fs::symlink(&data, pod.dir.path().join("data")).unwrap();
    stdout(&execute("mount", &["-t", "tmpfs", "-o", "size=24m", "tmpfs", &data], "").await);
    let (mut process, client) = pod.serve().await;
    let first = client.send("Hi").await;
    let mut running = Vec::new();
    for _ in 0..40 {
        provider.script([Reply::held(&gate)]);
        running.push(client.begin().await.1);
    }

    // Something else takes all that is left.
    assert!(std::fs::write(format!("{data}/filler"), vec![1; 24 << 20]).is_err());
    assert_eq!(
        (client.status_of_send().await, provider.requests().len()),
        (503, 41)
    );
    gate.cancel();
    for stream in running {
        assert_eq!(state(last_update(&stream.rest().await)), "COMPLETED");
    }
    process.kill();
    let (mut process, client) = pod.serve().await;
    assert_eq!(
        (client.task(&first["id"]).await, client.status_of_send().await),
        (first, 503)
    );
    std::fs::remove_file(format!("{data}/filler")).unwrap();

    // The store itself does.
    let question = "word ".repeat(4000);
    let fill = async |_| {
        while let Some(task) = client.rpc("SendMessage", message(&question)).await["result"].get("task") {
            assert_eq!(state(task), "COMPLETED");
        }
    };
    futures::future::join_all((0..8).map(fill)).await;
    assert!(client.result("ListTasks", json!({"pageSize": 1})).await["totalSize"].as_u64() > Some(300));
    pod.mount_bundle(&[model, agent("helper", json!({"storage": {"retention": "1s"}}))])
        .await;
    eventually("the tasks to expire", async || {
        (client.result("ListTasks", json!({"pageSize": 1})).await["totalSize"] == 0).then_some(())
    })
    .await;
    assert_eq!(state(&client.send(&question).await), "COMPLETED");
    assert_eq!(client.usage().await["totalTokens"], provider.billed_tokens());
    process.kill();
    stdout(&execute("umount", &[&data], "").await);
}

async fn reader(server: &Mcp, model: serde_json::Value) -> Laptop {
    let spec =
        json!({"tools": [{"server": {"name": "tools"}}], "budget": {"perTask": {"tokens": 100_000_000}}});
    Laptop::with(Api::OpenAI, model, spec, &[server.resource("tools", json!({}))]).await
}

#[tokio::test]
async fn twenty_rounds_of_varied_json_take_under_a_quarter_of_their_size_and_come_back_whole() {
    let server = Mcp::start(&["pods"]).await;
    let mut agent = reader(&server, json!({"tagRequests": true})).await;
    read_listings(&agent.provider, "pods", 20, 1, 39_000);
    let empty = agent.stored_bytes().await;
    let task = agent.send("Hi").await;
    assert!(agent.stored_bytes().await - empty < 20 * 39_000 / 4);
    assert_eq!(agent.task(&task["id"]).await, task);
    let last = &task["history"][40]["parts"][0]["data"]["response"];
    assert_eq!(
        last,
        &varied_listing("19-0", 39_000)
            .parse::<serde_json::Value>()
            .unwrap()
    );
}

#[tokio::test]
async fn turns_and_results_that_the_window_has_no_room_for_are_not_read() {
    let server = Mcp::start(&["list"]).await;
    let mut agent = reader(&server, json!({"contextWindow": 8000, "maxTokens": 500})).await;
    let mut task = agent.send("First").await;
    for turn in 0..40 {
        agent.provider.script([Reply::calls(&[(
            "list",
            json!({"key": format!("turn-{turn}"), "bytes": 4000}),
        )])]);
        task = agent.send_with(follow_up(&task, &"word ".repeat(400))).await;
    }
    // It would fail the next turn, were it read.
    agent
        .database()
        .execute_batch("UPDATE tasks SET transcript = '{' WHERE seq <= 10")
        .unwrap();
    agent.restart().await;
    let task = agent.send_with(follow_up(&task, "Last")).await;
    assert_eq!(
        (
            state(&task),
            &task["metadata"]["cardinal.dev/degraded"]["trimmedHistory"]
        ),
        ("COMPLETED", &json!(true))
    );
    let sent = agent.provider.last_request().text;
    assert!(sent.len() > 8000 && sent.contains("turn-39") && !sent.contains("stored apart"));
}
