//! An Agent with a container, on a scripted image.

use futures::future::join_all;
use serde_json::{Value, json};

use crate::support::{
    BUDGET, USAGE,
    client::{answer, follow_up, last_update, message, state, status_text, streamed_text, verdict},
    eventually, free_port,
    image::{Hosted, report_that},
    process::{CARDINAL, KEY, Laptop, execute, stdout},
    provider::{Api, Gate, Reply, Step, text},
};

fn tokens(task: &Value) -> u64 {
    task["metadata"][USAGE]["totalTokens"]
        .as_u64()
        .unwrap_or_else(|| panic!("{task}"))
}

fn limited(words: &str, tokens: u64) -> Value {
    let mut params = message(words);
    params["metadata"] = json!({BUDGET: {"budget": {"tokens": {"limit": tokens}}}});
    params
}

async fn until_calls(agent: &Hosted, count: usize) {
    eventually("the model calls", async || {
        (agent.provider.requests().len() >= count).then_some(())
    })
    .await;
}

#[tokio::test]
async fn chunks_files_and_questions_pass_through_and_the_key_does_not() {
    let agent = Hosted::plain().await;
    let events = agent.stream("call say say say").await;
    assert_eq!(
        (
            &*streamed_text(&events),
            state(last_update(&events)),
            tokens(last_update(&events))
        ),
        ("la la la ", "COMPLETED", 110)
    );
    assert_eq!(
        agent.provider.last_request().headers["authorization"],
        format!("Bearer {}", KEY.trim())
    );

    let (mut params, file) = (
        message("echo"),
        json!({"raw": "AAEC", "mediaType": "application/x-odd", "filename": "a.odd"}),
    );
    params["message"]["parts"]
        .as_array_mut()
        .unwrap()
        .push(file.clone());
    let task = agent.send_with(params).await;
    assert_eq!(
        agent.task(&task["id"]).await["artifacts"],
        json!([{"artifactId": "files", "name": "files", "parts": [file]}])
    );

    let paused = agent.send("call ask").await;
    assert_eq!(
        (state(&paused), status_text(&paused)),
        ("INPUT_REQUIRED", "Which one?")
    );
    let mut reply = follow_up(&paused, "call call");
    reply["message"]["taskId"] = paused["id"].clone();
    let task = agent.send_with(reply).await;
    assert_eq!(
        (state(&task), answer(&task), tokens(&task)),
        ("COMPLETED", "Done.", 330)
    );
    let messages = agent.image.with(|books| books.messages.clone());
    assert_eq!(messages[3]["taskId"], messages[2]["messageId"]);

    assert_eq!(agent.with_token(None).status_of_send().await, 401);
    let report = report_that(&agent, |_| true).await;
    assert_eq!(
        (
            &report["discovery"]["imageCard"]["skills"][0]["id"],
            &report["totals"]["totalTokens"]
        ),
        (&json!("verse"), &json!(440))
    );
}

#[tokio::test]
async fn fifty_tasks_at_once_each_have_their_own_tokens() {
    let agent = Hosted::plain().await;
    agent.provider.answer_with(|body| {
        let number = str::from_utf8(body)
            .unwrap()
            .split('#')
            .nth(1)
            .unwrap()
            .parse()
            .unwrap();
        Reply::answer().billing(number, 1)
    });
    let tasks =
        join_all((0..50).map(async |number| agent.send(&format!("call call call #{number}#")).await)).await;
    assert!(
        (0..)
            .zip(&tasks)
            .all(|(number, task)| tokens(task) == 3 * (number + 1)),
        "{tasks:?}"
    );
    assert_eq!(agent.usage().await["totalTokens"], agent.provider.billed_tokens());
}

#[tokio::test]
async fn a_cut_answer_or_a_spent_budget_fails_the_task_whatever_the_image_says() {
    let agent = Hosted::plain().await;
    agent.provider.script([
        Reply::of([text("Once upon"), Step::Stop("length"), Step::Close]),
        Reply::of([text("Once"), Step::Break]),
    ]);
    let task = agent.send("call say").await;
    assert_eq!((verdict(&task), tokens(&task)), (("FAILED", "OutputLimit"), 110));
    assert_eq!(
        verdict(&agent.send("call say").await),
        ("FAILED", "ProviderError")
    );

    let task = agent.send_with(limited(&"call ".repeat(30), 1000)).await;
    assert_eq!(verdict(&task), ("FAILED", "BudgetExceeded"));
    assert!((110..=1000).contains(&tokens(&task)), "{task}");
    assert_eq!(
        agent
            .image
            .with(|books| books.statuses.iter().filter(|status| **status == 402).count()),
        3
    );

    let task = agent.send("call fail").await;
    assert_eq!(
        (verdict(&task), status_text(&task).ends_with("It went wrong.")),
        (("FAILED", "ImageError"), true)
    );
}

#[tokio::test]
async fn the_agents_own_caps_hold_also_for_calls_of_no_task() {
    let agent = Hosted::start(json!({}), json!({"budget": {"perDay": {"tokens": 2000}}})).await;
    let tasks = join_all((0..8).map(|_| agent.send("blind blind blind blind call call"))).await;
    assert!(
        tasks.iter().any(|task| verdict(task).1 == "BudgetExceeded"),
        "{tasks:?}"
    );
    assert!((1000..=2000).contains(&agent.provider.billed_tokens()));
    eventually("the books", async || {
        (agent.usage().await["totalTokens"] == agent.provider.billed_tokens()).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_call_with_no_trace_id_is_the_only_tasks_or_else_unattributed() {
    let agent = Hosted::plain().await;
    assert_eq!(tokens(&agent.send("blind").await), 110);
    assert!(report_that(&agent, |_| true).await["hasUnattributedCalls"].is_null());

    let mut waiting = agent.open("SendStreamingMessage", message("say wait")).await;
    while waiting.next().await.unwrap()["artifactUpdate"].is_null() {}
    assert_eq!(state(&agent.send("blind").await), "COMPLETED");
    report_that(&agent, |report| {
        report["hasUnattributedCalls"] == true && report["totals"]["totalTokens"] == 220
    })
    .await;
    let rows: Value = agent
        .get("/usage/callers?from=2020-01-01&to=2100-01-01")
        .await
        .json()
        .await
        .unwrap();
    let row = rows
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["caller"] == "unattributed");
    assert_eq!(row.unwrap()["spend"]["totalTokens"], 110, "{rows}");

    let serial = Hosted::start(json!({"concurrentTasks": 1}), json!({})).await;
    let tasks = join_all((0..10).map(|_| serial.send("blind blind"))).await;
    assert!(tasks.iter().all(|task| tokens(task) == 220), "{tasks:?}");
}

#[tokio::test]
async fn a_cancel_reaches_the_image_and_its_running_call_is_still_booked() {
    let (agent, gate) = (Hosted::plain().await, Gate::new());
    agent.provider.script([Reply::held(&gate)]);
    let mut stream = agent
        .open("SendStreamingMessage", message("call call call"))
        .await;
    let id = stream.next().await.unwrap()["task"]["id"].take();
    until_calls(&agent, 1).await;
    assert_eq!(
        state(&agent.result("CancelTask", json!({"id": id})).await),
        "CANCELED"
    );
    assert_eq!(agent.image.with(|books| books.cancels), 1);
    gate.cancel();
    eventually("its next calls", async || {
        agent
            .image
            .with(|books| books.statuses == [200, 403, 403])
            .then_some(())
    })
    .await;
    eventually("the bill", async || {
        (agent.task(&id).await["metadata"][USAGE]["totalTokens"] == 110).then_some(())
    })
    .await;
    assert_eq!(
        (
            agent.usage().await["totalTokens"].take(),
            agent.provider.billed_tokens()
        ),
        (json!(110), 110)
    );
}

#[tokio::test]
async fn a_crash_of_either_side_ends_the_task_as_interrupted_with_its_spend() {
    let mut agent = Hosted::plain().await;
    let task = agent.send("call crash").await;
    assert_eq!((verdict(&task), tokens(&task)), (("FAILED", "Interrupted"), 110));

    let mut stream = agent.open("SendStreamingMessage", message("call wait")).await;
    let id = stream.next().await.unwrap()["task"]["id"].take();
    report_that(&agent, |report| {
        report["totals"]["totalTokens"] == 220
            || report["totals"]["running"]["spend"]["totalTokens"] == 110
            || report["totals"]["running"]["totalTokens"] == 110
    })
    .await;
    agent.restart().await;
    let task = agent.ended(&id).await;
    assert_eq!((verdict(&task), tokens(&task)), (("FAILED", "Interrupted"), 110));
    assert_eq!(
        (
            agent.image.with(|books| books.messages.len()),
            tokens(&agent.send("call").await)
        ),
        (2, 110)
    );
}

#[tokio::test]
async fn a_stopping_pod_lets_its_task_finish_before_the_image_may_stop() {
    let (mut agent, gate) = (Hosted::plain().await, Gate::new());
    agent.provider.script([Reply::held(&gate)]);
    let stream = agent.open("SendStreamingMessage", message("call call")).await;
    until_calls(&agent, 1).await;
    agent.process.terminate();
    let client = agent.clone();
    let drained = tokio::spawn(async move { client.get("/drained").await.status() });
    eventually("the drain", async || {
        agent.process.log().contains("draining").then_some(())
    })
    .await;
    assert!(!drained.is_finished());
    gate.cancel();
    let events = stream.rest().await;
    assert_eq!(
        (state(last_update(&events)), tokens(last_update(&events))),
        ("COMPLETED", 220)
    );
    assert_eq!(drained.await.unwrap(), 200);
    agent.process.stop().await;
}

#[tokio::test]
async fn an_image_that_speaks_no_a2a_is_reported_and_its_tasks_say_so() {
    let other = crate::support::mcp::Mcp::start(&[]).await;
    let port = other
        .url
        .split([':', '/'])
        .nth(4)
        .unwrap()
        .parse::<u16>()
        .unwrap();
    let agent = Hosted::start(json!({"port": port}), json!({})).await;
    report_that(&agent, |report| report["problem"]["kind"] == "ImageNotA2A").await;
    let task = agent.send("call").await;
    assert_eq!(
        (verdict(&task), status_text(&task).contains("does not speak A2A")),
        (("FAILED", "Interrupted"), true)
    );

    let absent = Hosted::start(json!({"port": free_port()}), json!({})).await;
    report_that(&absent, |report| report["problem"]["kind"] == "Connecting").await;
}

#[tokio::test]
async fn as_a_child_it_keeps_to_its_parents_budget_and_is_in_its_total() {
    let child = Hosted::start(json!({}), json!({"access": {"anonymous": true}})).await;
    let parent = Laptop::with(
        Api::OpenAI,
        json!({}),
        json!({"tools": [{"agent": {"name": "child", "url": child.url}}]}),
        &[],
    )
    .await;
    parent
        .provider
        .script([Reply::calls(&[("child", json!({"request": "call call say"}))])]);
    let incurred = |task: &Value| {
        ["input", "output"]
            .map(|side| {
                task["metadata"][BUDGET]["incurred"]["tokens"][side]
                    .as_u64()
                    .unwrap()
            })
            .iter()
            .sum::<u64>()
    };
    assert_eq!(incurred(&parent.send("Hi").await), 440);

    parent
        .provider
        .script([Reply::calls(&[("child", json!({"request": "call ".repeat(60)}))])]);
    let task = parent.send_with(limited("Hi", 3000)).await;
    assert!(
        child.image.with(|books| books.statuses.contains(&402)) && incurred(&task) <= 3000,
        "{task}"
    );
    assert_eq!(
        440 + incurred(&task),
        parent.provider.billed_tokens() + child.provider.billed_tokens()
    );

    assert_eq!(
        stdout(&execute(CARDINAL, &["chat", &child.url, "say say"], "").await),
        "la la \n"
    );
    assert_eq!(
        stdout(&execute(CARDINAL, &["chat", &child.url, "call"], "").await),
        "Done.\n"
    );
}

#[tokio::test]
async fn a_stopped_tasks_calls_with_no_trace_id_are_refused_and_not_billed_to_the_next() {
    let agent = Hosted::start(json!({"concurrentTasks": 1}), json!({})).await;
    let stopped = agent.send_with(limited(&"blind ".repeat(40), 1000)).await;
    let next = agent.send("blind").await;
    assert_eq!(
        (verdict(&stopped), tokens(&next)),
        (("FAILED", "BudgetExceeded"), 110)
    );
    assert_eq!(agent.provider.billed_tokens(), tokens(&stopped) + 110);
}

#[tokio::test]
async fn a_call_that_began_earlier_makes_up_for_no_refusal() {
    let (agent, gate) = (
        Hosted::start(json!({}), json!({"budget": {"perTask": {"modelCalls": 2}}})).await,
        Gate::new(),
    );
    agent.provider.script([Reply::held(&gate), Reply::held(&gate)]);
    let open = async {
        eventually("the refusal", async || {
            agent
                .image
                .with(|books| books.statuses.contains(&402))
                .then_some(())
        })
        .await;
        gate.cancel();
    };
    let (task, ()) = tokio::join!(agent.send("fan"), open);
    assert_eq!(
        (verdict(&task), tokens(&task)),
        (("FAILED", "BudgetExceeded"), 220)
    );
}

#[tokio::test]
async fn calls_that_wait_for_their_own_tasks_cap_hold_up_no_other_task() {
    let (agent, gate) = (Hosted::plain().await, Gate::new());
    agent.provider.script([Reply::held(&gate)]);
    let other = async {
        until_calls(&agent, 1).await;
        // Longer than a waiting call lets others pass it.
        tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
        let task = agent.send("call").await;
        assert_eq!((state(&task), agent.provider.requests().len()), ("COMPLETED", 2));
        gate.cancel();
    };
    let (task, ()) = tokio::join!(agent.send_with(limited("fan", 5000)), other);
    assert_eq!((state(&task), tokens(&task)), ("COMPLETED", 330));
}
