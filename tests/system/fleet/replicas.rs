//! Several processes on one PostgreSQL store.

use futures::future::join_all;
use serde_json::json;

use super::{Fleet, question};
use crate::support::{
    USAGE,
    client::{answer, approve, follow_up, last_update, message, state, streamed_text},
    eventually,
    provider::{Gate, Reply, Step, text},
    proxy::Relay,
};

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn any_replica_gets_follows_cancels_and_resumes_any_task() {
    let fleet = Fleet::prepare(json!({"askUser": true}), &[]).await;
    let ((_one, first), (_two, second)) = tokio::join!(fleet.pod.serve(), fleet.pod.serve());
    let gate = Gate::new();
    fleet
        .provider
        .script([Reply::held(&gate), Reply::held(&Gate::new()), question()]);

    let (id, _stream) = first.begin().await;
    assert_eq!(state(&second.task(&id).await), "WORKING");
    let mut followed = second.open("SubscribeToTask", json!({"id": id})).await;
    let begun = [followed.next().await.unwrap(), followed.next().await.unwrap()];
    assert_eq!(streamed_text(&begun), "Hello, ");
    gate.cancel();
    let rest = followed.rest().await;
    assert_eq!(
        (
            &*streamed_text(&rest),
            &last_update(&rest)["metadata"][USAGE]["totalTokens"]
        ),
        ("world.", &json!(110))
    );

    let (id, stream) = first.begin().await;
    let canceled = second.result("CancelTask", json!({"id": id})).await;
    assert_eq!((state(&canceled), answer(&canceled)), ("CANCELED", "Hello, "));
    assert_eq!(state(last_update(&stream.rest().await)), "CANCELED");

    let paused = first.send("Hi").await;
    let watcher = first.open("SubscribeToTask", json!({"id": paused["id"]})).await;
    let replies =
        join_all([&first, &second].map(|replica| replica.rpc("SendMessage", approve(&paused, true)))).await;
    assert_eq!(
        replies.iter().filter(|reply| reply["error"].is_null()).count(),
        1,
        "{replies:?}"
    );
    let watched = watcher.rest().await;
    assert_eq!(
        (&*streamed_text(&watched), state(last_update(&watched))),
        ("Hello, world.", "COMPLETED")
    );

    let params = follow_up(&paused, "More");
    let twins = join_all([&first, &second].map(|replica| replica.send_with(params.clone()))).await;
    assert_eq!((&twins[0], state(&twins[0])), (&twins[1], "COMPLETED"));
    assert_eq!(fleet.provider.last_request().body["messages"][1]["content"], "Hi");
    assert_eq!(
        (first.usage().await, fleet.provider.requests().len()),
        (second.usage().await, 5)
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn a_days_cap_holds_for_fifty_tasks_at_once_on_three_replicas() {
    let fleet = Fleet::prepare(json!({"budget": {"perDay": {"tokens": 1400}}}), &[]).await;
    let gate = Gate::new();
    let held = Reply::held(&gate).billing(30, 15);
    fleet.provider.answer_with(move |body| {
        let limit = serde_json::from_slice::<serde_json::Value>(body).unwrap()["max_tokens"]
            .as_u64()
            .unwrap();
        held.clone().billing(30, limit - 1)
    });
    let replicas = join_all((0..3).map(|_| fleet.pod.serve())).await;
    let begin = |number: usize| replicas[number % 3].1.open("SendStreamingMessage", message("Hi"));
    let streams = join_all((0..50).map(begin)).await;
    gate.cancel();
    let endings = join_all(streams.into_iter().map(|stream| stream.rest())).await;
    let completed = endings
        .iter()
        .filter(|events| state(last_update(events)) == "COMPLETED")
        .count();
    let billed = fleet.provider.billed_tokens();
    assert!(
        (9..=11).contains(&completed) && billed <= 1400,
        "{completed} tasks spent {billed}"
    );
    assert_eq!(replicas[0].1.usage().await["totalTokens"], billed);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn a_dead_or_cut_off_replicas_tasks_go_on_elsewhere_and_it_cannot_write_to_them() {
    let fleet = Fleet::prepare(json!({}), &[]).await;
    let ((mut dying, doomed), (_alive, healthy)) = tokio::join!(fleet.pod.serve(), fleet.pod.serve());
    let relay = Relay::to(&fleet.database.address).await;
    let through_relay = fleet
        .database
        .url("team")
        .replace(&fleet.database.address, relay.address());
    healthy.usage().await;
    doomed.usage().await;
    fleet.pod.mount("secrets/database/uri", &through_relay);
    let (_cut, isolated) = fleet.pod.serve().await;

    let (gate, mut begun) = (Gate::new(), Vec::new());
    for replica in [&doomed, &isolated, &healthy] {
        fleet
            .provider
            .script([Reply::calls(&[("unknown", json!({}))]), Reply::held(&gate)]);
        let mut stream = replica.open("SendStreamingMessage", message("Hi")).await;
        let id = stream.next().await.unwrap()["task"]["id"].take();
        while stream.next().await.unwrap()["artifactUpdate"].is_null() {}
        begun.push((id, stream));
    }
    dying.kill();
    // Its next transaction takes the lock, and never hears of it.
    relay.swallow_replies(true);
    let mut resumed = Vec::new();
    for (id, _) in &begun[..2] {
        let task = healthy.ended(id).await;
        let usage = &task["metadata"][USAGE];
        assert_eq!(
            (
                state(&task),
                answer(&task),
                &usage["totalTokens"],
                &usage["unreportedCalls"]
            ),
            ("COMPLETED", "Hello, world.", &json!(220), &json!(1))
        );
        resumed.push(task);
    }
    gate.cancel();
    relay.swallow_replies(false);
    assert_eq!(
        state(last_update(&begun.pop().unwrap().1.rest().await)),
        "COMPLETED"
    );
    let (id, stream) = begun.pop().unwrap();
    stream.rest().await;
    assert_eq!(isolated.task(&id).await, resumed[1]);
    let usage = isolated.usage().await;
    assert_eq!(
        [
            &usage["totalTokens"],
            &usage["unreportedCalls"],
            &usage["tasks"]["completed"]
        ],
        [660, 2, 3]
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn commits_whose_replies_are_lost_count_once_or_not_at_all() {
    let fleet = Fleet::prepare(json!({}), &[]).await;
    let relay = Relay::to(&fleet.database.address).await;
    let url = fleet
        .database
        .url("team")
        .replace(&fleet.database.address, relay.address());
    fleet
        .pod
        .mount("secrets/database/uri", &format!("{url}?sslmode=disable"));
    let (_process, client) = fleet.pod.serve().await;
    client.usage().await;
    // The first is the claim's commit, and the second the ending's.
    for commits_before in [0, 1] {
        relay.cut_at_reply(b"COMMIT", commits_before);
        assert_eq!(state(&client.send("Hi").await), "COMPLETED");
        assert!(relay.has_cut());
    }
    let usage = eventually("the store", async || {
        client.get("/usage").await.json::<serde_json::Value>().await.ok()
    })
    .await;
    assert_eq!(
        [
            &usage["totalTokens"],
            &usage["unreportedCalls"],
            &usage["tasks"]["completed"]
        ],
        [220, 0, 2]
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `make test` runs it"]
async fn a_follower_keeps_its_stream_through_a_hand_over_and_is_told_to_drop_the_cut_text() {
    let fleet = Fleet::prepare(json!({}), &[]).await;
    let mut leaving = fleet.pod.spawn("0");
    let first = fleet.pod.admin(&mut leaving).await;
    let (_staying, second) = fleet.pod.serve().await;
    let other_words = Reply::of([text("Good day."), Step::Stop("stop"), Step::Close]);
    fleet.provider.script([Reply::held(&Gate::new()), other_words]);
    let (id, _stream) = first.begin().await;
    let mut followed = second.open("SubscribeToTask", json!({"id": id})).await;
    while followed.next().await.unwrap()["artifactUpdate"].is_null() {}
    assert_eq!(second.usage().await["running"]["tasks"], 1);
    leaving.stop().await;

    let rest = followed.rest().await;
    assert_ne!(rest[0]["artifactUpdate"]["append"], true);
    assert_eq!(
        (&*streamed_text(&rest), state(last_update(&rest))),
        ("Good day.", "COMPLETED")
    );
    let usage = second.usage().await;
    assert_eq!(
        (&usage["unreportedCalls"], usage.get("running")),
        (&json!(1), None)
    );
}
