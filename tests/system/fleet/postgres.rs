//! Reaching the database, sharing it, and moving into it.

use serde_json::{Value, json};

use super::{Fleet, question};
use crate::support::{
    agent,
    client::{Client, approve, follow_up, last_update, message, state},
    eventually,
    postgres::{Postgres, storage},
    process::{execute, stdout, tool},
    provider::{Api, Gate, Reply},
    proxy::Certificate,
};

const SCHEMA: &str = "cardinal_default_helper";

async fn refusal(client: &Client) -> String {
    assert_eq!(client.get("/readyz").await.status(), 503);
    client.rpc("SendMessage", message("Hi")).await["error"]["message"]
        .as_str()
        .unwrap()
        .into()
}

async fn refused_for(client: &Client, cause: &str) {
    eventually(cause, async || {
        refusal(client).await.contains(cause).then_some(())
    })
    .await;
}

async fn first_answer(client: &Client) -> Value {
    let send = async || {
        client.rpc("SendMessage", message("Hi")).await["result"]
            .get("task")
            .cloned()
    };
    eventually("an answer", send).await
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn on_its_own_server_the_certificate_is_checked_and_an_idle_agent_holds_one_connection() {
    let mut storage = storage();
    storage["postgres"]["caSecretRef"] = json!({"name": "database", "key": "ca.crt"});
    let server = Postgres::on("127.0.0.1").await;
    let fleet = Fleet::on(&server, json!({"storage": storage}), &[]).await;
    let (process, client) = fleet.pod.serve().await;
    refused_for(&client, "has no key \"ca.crt\"").await;
    fleet
        .pod
        .mount("secrets/database/ca.crt", &Certificate::new().pem);
    refused_for(&client, "invalid peer certificate").await;
    let url = fleet.database.url("team");
    fleet
        .pod
        .mount("secrets/database/uri", &url.replace("127.0.0.1", "localhost"));
    fleet.pod.mount("secrets/database/ca.crt", &server.certificate);
    refused_for(&client, "not valid for name").await;
    fleet
        .pod
        .mount("secrets/database/uri", &url.replace("word", "phrase"));
    refused_for(&client, "password authentication failed").await;
    assert!(fleet.provider.requests().is_empty() && !process.log().contains("phrase"));

    fleet.pod.mount(
        "secrets/database/uri",
        &format!("{url}?sslmode=verify-full&sslrootcert=global-bundle.pem\n"),
    );
    assert_eq!(state(&first_answer(&client).await), "COMPLETED");
    futures::future::join_all((0..50).map(|_| client.send("Hi"))).await;
    let connections = "SELECT count(*) || ' ' || bool_and(ssl) FROM pg_stat_activity JOIN pg_stat_ssl USING (pid) WHERE usename = 'team'";
    assert_eq!(fleet.database.sql(connections).await, "1 true");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn on_its_own_server_an_absent_database_refuses_new_work_and_running_work_outlasts_it() {
    let mut server = Postgres::on("127.0.0.1").await;
    let fleet = Fleet::on(&server, json!({}), &[]).await;
    let ((_process, client), gate) = (fleet.pod.serve().await, Gate::new());
    let Reply::Stream { mut steps, .. } = Reply::calls(&[("unknown", json!({}))]) else {
        unreachable!()
    };
    steps.splice(
        ..0,
        [
            crate::support::provider::text("So."),
            crate::support::provider::Step::Wait(gate.clone()),
        ],
    );
    fleet.provider.script([Reply::of(steps)]);
    let (_, stream) = client.begin().await;

    server.crash();
    gate.cancel();
    assert_eq!(
        (client.status_of_send().await, fleet.provider.requests().len()),
        (503, 1)
    );
    server.start().await;
    assert_eq!(state(last_update(&stream.rest().await)), "COMPLETED");
    let usage = client.usage().await;
    assert_eq!([&usage["totalTokens"], &usage["unreportedCalls"]], [220, 0]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn another_teams_role_reaches_no_row_and_cannot_lay_a_trap() {
    let fleet = Fleet::prepare(json!({}), &[]).await;
    fleet.database.add_role("rival").await;
    let rival = fleet
        .database
        .connect(&fleet.database.url("rival"))
        .await
        .unwrap();
    rival
        .batch_execute(&format!(
            "CREATE SCHEMA {SCHEMA}; GRANT ALL ON SCHEMA {SCHEMA} TO team"
        ))
        .await
        .unwrap();
    let (_process, client) = fleet.pod.serve().await;
    refused_for(&client, "belongs to role rival").await;
    rival
        .batch_execute(&format!("DROP SCHEMA {SCHEMA}"))
        .await
        .unwrap();
    first_answer(&client).await;

    let mut storage = storage();
    storage["postgres"]["schema"] = SCHEMA.into();
    let objects = [
        fleet.provider.model(Api::OpenAI, json!({})),
        agent(
            "renamed",
            json!({"storage": storage, "access": {"anonymous": true}}),
        ),
    ];
    fleet.pod.mount_bundle(&objects).await;
    let mut renamed = fleet.pod.spawn("1");
    refused_for(
        &Client::new(&renamed.url().await),
        "holds the books of Agent default/helper",
    )
    .await;

    let tables = fleet
        .database
        .sql(&format!(
            "SELECT string_agg(tablename, ' ') FROM pg_tables WHERE schemaname = '{SCHEMA}'"
        ))
        .await;
    assert!(tables.contains("tasks"));
    for table in tables.split(' ') {
        for verb in ["SELECT * FROM", "DELETE FROM", "DROP TABLE", "BEGIN; LOCK"] {
            let error = rival
                .batch_execute(&format!("{verb} {SCHEMA}.{table}"))
                .await
                .unwrap_err();
            assert!(
                error
                    .as_db_error()
                    .unwrap()
                    .message()
                    .contains("permission denied"),
                "{verb} {table}"
            );
            rival.batch_execute("ROLLBACK").await.unwrap();
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn a_later_format_is_used_if_it_only_adds_and_otherwise_refused_untouched() {
    let fleet = Fleet::prepare(json!({}), &[]).await;
    let (process, client) = fleet.pod.serve().await;
    let task = client.send("Hi").await;
    drop(process);
    fleet
        .database
        .sql(&format!(
            "ALTER TABLE {SCHEMA}.tasks ADD colour text; UPDATE {SCHEMA}.format SET applied = 9"
        ))
        .await;
    let (process, client) = fleet.pod.serve().await;
    assert_eq!(
        state(&client.send_with(follow_up(&task, "More")).await),
        "COMPLETED"
    );
    drop(process);

    let all =
        format!("SELECT (store, meters, format)::text FROM {SCHEMA}.store, {SCHEMA}.meters, {SCHEMA}.format");
    let before = fleet
        .database
        .sql(&format!("UPDATE {SCHEMA}.format SET required = 9; {all}"))
        .await;
    let (_process, client) = fleet.pod.serve().await;
    refused_for(&client, "its format is version 9").await;
    assert_eq!(fleet.database.sql(&all).await, before);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn an_adopted_volume_brings_its_tasks_books_and_pauses_once() {
    let spec = |storage: Value| json!({"askUser": true, "storage": storage, "budget": {"perMonth": {"tokens": 3000}}});
    let fleet = Fleet::prepare(spec(json!({})), &[]).await;
    let (process, client) = fleet.pod.serve().await;
    let mut done = client.send("First").await;
    for turn in ["Second", "Third"] {
        done = client.send_with(follow_up(&done, turn)).await;
    }
    fleet.provider.script([question(), Reply::held(&Gate::new())]);
    let (paused, (cut, _stream)) = (client.send("Hi").await, client.begin().await);
    drop(process);

    let mut storage = storage();
    storage["postgres"]["adoptVolume"] = true.into();
    let model = fleet.provider.model(Api::OpenAI, json!({"maxTokens": 100}));
    fleet
        .pod
        .mount_bundle(&[model, agent("helper", spec(storage))])
        .await;
    let (_process, client) = fleet.pod.serve().await;
    assert_eq!(client.task(&done["id"]).await, done);
    assert!(!fleet.pod.dir.path().join("data/cardinal.db").exists());
    assert_eq!(state(&client.ended(&cut).await), "COMPLETED");
    client.send_with(follow_up(&done, "Fourth")).await;
    let asked = fleet.provider.last_request().body["messages"].take();
    assert_eq!(
        [1, 3, 5, 7].map(|index| &asked[index]["content"]),
        ["First", "Second", "Third", "Fourth"]
    );

    assert_eq!(
        state(&client.send_with(approve(&paused, true)).await),
        "COMPLETED"
    );
    let usage = client.usage().await;
    assert_eq!(usage["totalTokens"], fleet.provider.billed_tokens() - 110);
    while state(&client.send("Hi").await) == "COMPLETED" {}
    assert!(fleet.provider.billed_tokens() <= 3000);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn on_its_own_server_a_dump_restores_its_tasks_and_says_what_the_store_had() {
    let server = Postgres::on("127.0.0.1").await;
    let fleet = Fleet::on(&server, json!({}), &[]).await;
    let ((process, client), url) = (fleet.pod.serve().await, fleet.database.url("team"));
    let kept = client.send("Kept").await;
    let dump = stdout(&execute(&tool("postgres/bin/pg_dump"), &["--schema", SCHEMA, &url], "").await);
    let lost = client.send("Lost").await;
    drop(process);

    fleet.database.sql(&format!("DROP SCHEMA {SCHEMA} CASCADE")).await;
    stdout(
        &execute(
            &tool("postgres/bin/psql"),
            &["--set=ON_ERROR_STOP=1", &url],
            &dump,
        )
        .await,
    );
    let (_process, client) = fleet.pod.serve().await;
    assert_eq!(client.task(&kept["id"]).await, kept);
    assert_eq!(
        client.error_code("GetTask", json!({"id": lost["id"]})).await,
        -32001
    );
    assert_eq!(
        state(&client.send_with(follow_up(&kept, "More")).await),
        "COMPLETED"
    );
    let report = client.get("/report").await.chunk().await.unwrap().unwrap();
    let report: Value = serde_json::from_slice(&report["data:".len()..]).unwrap();
    assert_eq!(
        [
            &report["opening"]["totals"]["totalTokens"],
            &report["totals"]["totalTokens"]
        ],
        [110, 220]
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn on_its_own_server_a_certificate_of_version_1_is_taken_where_none_is_checked() {
    let mut server = Postgres::on("127.0.0.1").await;
    let data = server.sql("SHOW data_directory").await;
    let sign = "openssl req -new -key server.key -subj /CN=db | openssl x509 -req -signkey server.key -out server.crt && openssl x509 -in server.crt -text";
    let described = stdout(
        &execute(
            "env",
            &["PATH=/usr/bin:/bin", "sh", "-c", &format!("cd {data} && {sign}")],
            "",
        )
        .await,
    );
    if !described.contains("Version: 1") {
        eprintln!("this machine's OpenSSL writes only version 3, so that is what is tried");
    }
    server.crash();
    server.start().await;
    let fleet = Fleet::on(&server, json!({}), &[]).await;
    fleet.pod.mount(
        "secrets/database/uri",
        &format!("{}?ssl=true", server.url("team")),
    );
    let (_process, client) = fleet.pod.serve().await;
    assert_eq!(state(&client.send("Hi").await), "COMPLETED");
}
