use serde_json::{Value, json};

use super::{last_result, parent_of, priced};
use crate::support::{
    BUDGET, REASON, USAGE,
    client::{follow_up, last_update, message, state},
    eventually,
    process::Laptop,
    provider::{Api, Gate, Reply, Step, call, text},
    proxy::Relay,
};

fn delegate() -> Reply {
    Reply::of([
        text("Asking."),
        call(0, "child", json!({"request": "Help"})),
        Step::Stop("tool_calls"),
        Step::Close,
    ])
}

async fn pair(spec: Value) -> (Laptop, Laptop, Relay) {
    let child = Laptop::start(Api::Anthropic, priced()).await;
    let (parent, relay) = parent_of(&child, spec).await;
    parent.provider.script([delegate()]);
    (parent, child, relay)
}

async fn running_child(child: &Laptop) -> Value {
    eventually("the child's text", async || {
        let id = child
            .result("ListTasks", json!({"status": "TASK_STATE_WORKING"}))
            .await["tasks"]
            .get(0)?["id"]
            .clone();
        child.task(&id).await.get("artifacts").map(|_| id)
    })
    .await
}

#[tokio::test]
async fn the_bill_rolls_up_and_each_conversation_has_its_own_child_conversation() {
    let (parent, child, _relay) = pair(json!({})).await;
    let task = parent.send("Hi").await;
    let first = last_result(&parent.provider);
    assert_eq!(
        (&first["result"], first.get("error")),
        (&json!("Hello, world."), None)
    );
    assert_eq!(task["metadata"][USAGE]["totalTokens"], 220);
    let cost = json!({"amount": 0.00135, "currency": "USD", "source": "pricing_table"});
    assert_eq!(
        task["metadata"][BUDGET]["incurred"],
        json!({"tokens": {"input": 300, "output": 30}, "cost": cost, "delegations": 1})
    );
    assert_eq!(
        parent.provider.last_request().body["tools"][0]["function"]["description"],
        "Tests."
    );

    for (params, is_same, messages) in [(follow_up(&task, "More"), true, 3), (message("Anew"), false, 1)] {
        parent.provider.script([delegate()]);
        parent.send_with(params).await;
        assert_eq!(
            last_result(&parent.provider)["subagent_session_id"] == first["subagent_session_id"],
            is_same
        );
        assert_eq!(
            child.provider.last_request().body["messages"]
                .as_array()
                .unwrap()
                .len(),
            messages
        );
    }
}

#[tokio::test]
async fn a_child_that_is_cut_or_rejects_gives_the_reason_and_what_it_wrote() {
    let (parent, mut child, relay) = pair(json!({})).await;
    let cut_call = Step::Call(1, "anything".into(), "{\"a".into());
    for steps in [vec![text("Half")], vec![text("Half"), cut_call]] {
        child.provider.script([Reply::of(
            [steps, vec![Step::Stop("length"), Step::Close]].concat(),
        )]);
        let task = parent.send("Hi").await;
        let result = last_result(&parent.provider);
        assert_eq!(
            [&result["error"], &result["result"]],
            [
                "model output limit reached (max_tokens=10): the answer is incomplete",
                "Half"
            ]
        );
        assert_eq!(
            task["metadata"][BUDGET]["incurred"]["tokens"],
            json!({"input": 300, "output": 30})
        );
        parent.provider.script([delegate()]);
    }
    child
        .edit("\"modelConfig\":", "\"suspend\":true,\"modelConfig\":")
        .await;
    relay.retarget(&child.url);
    parent.send("Hi").await;
    assert_eq!(last_result(&parent.provider)["error"], "the agent is suspended");
}

#[tokio::test]
async fn a_cancel_stops_the_child_too_and_keeps_both_bills() {
    let (parent, child, _relay) = pair(json!({})).await;
    child.provider.script([Reply::held(&Gate::new())]);
    let (id, _stream) = parent.begin().await;
    let child_id = running_child(&child).await;
    let task = parent.result("CancelTask", json!({"id": id})).await;
    assert_eq!(
        [state(&task), state(&child.task(&child_id).await)],
        ["CANCELED"; 2]
    );
    assert_eq!(
        task["metadata"][BUDGET]["incurred"]["tokens"],
        json!({"input": 200, "output": 11, "source": "estimate"})
    );
    assert_eq!(
        state(&parent.send_with(follow_up(&task, "Go on")).await),
        "COMPLETED"
    );
    assert_eq!(parent.task(&id).await, task);
}

#[tokio::test]
async fn a_deadline_reaches_the_child_in_time_for_the_parent_to_answer() {
    let (parent, child, _relay) = pair(json!({"budget": {"perTask": {"timeout": "5s"}}})).await;
    child.provider.script([Reply::held(&Gate::new())]);
    parent.send("Hi").await;
    let ended = &child.result("ListTasks", json!({})).await["tasks"][0];
    assert_eq!(
        (state(ended), &ended["metadata"][REASON]),
        ("FAILED", &json!("BudgetExceeded"))
    );
    assert_eq!(
        last_result(&parent.provider)["error"],
        "the caller's deadline has passed"
    );
}

#[tokio::test]
async fn a_broken_connection_is_resumed_even_before_the_task_id_is_known() {
    for swallows_replies in [false, true] {
        let ((parent, child, relay), gate) = (pair(json!({})).await, Gate::new());
        child.provider.script([Reply::held(&gate)]);
        relay.swallow_replies(swallows_replies);
        let (_, stream) = parent.begin().await;
        running_child(&child).await;
        relay.swallow_replies(false);
        relay.cut();
        gate.cancel();
        assert_eq!(
            last_update(&stream.rest().await)["metadata"][BUDGET]["incurred"]["tokens"],
            json!({"input": 300, "output": 30})
        );
        assert_eq!(last_result(&parent.provider)["result"], "Hello, world.");
        assert_eq!(child.provider.requests().len(), 1);
    }
}

#[tokio::test]
async fn a_parent_that_crashes_or_drains_rejoins_its_child_and_has_its_exact_bill() {
    for (drains, knows_child) in [(false, false), (false, true), (true, true)] {
        let ((mut parent, child, relay), gate) = (pair(json!({})).await, Gate::new());
        child.provider.script([Reply::held(&gate)]);
        relay.swallow_replies(!knows_child);
        let (id, _stream) = parent.begin().await;
        let child_id = running_child(&child).await;
        if drains {
            parent.process.stop().await;
        }
        parent.process.kill();
        relay.swallow_replies(false);
        parent.restart().await;
        assert_eq!(state(&parent.task(&id).await), "WORKING");
        gate.cancel();
        let task = parent.ended(&id).await;
        assert_eq!(
            (state(&task), state(&child.task(&child_id).await)),
            ("COMPLETED", "COMPLETED")
        );
        assert_eq!(
            task["metadata"][BUDGET]["incurred"]["tokens"],
            json!({"input": 300, "output": 30})
        );
        assert_eq!(
            (
                &last_result(&parent.provider)["result"],
                child.provider.requests().len()
            ),
            (&json!("Hello, world."), 1)
        );
    }
}

#[tokio::test]
async fn a_child_that_crashes_is_rejoined_and_its_answer_read_once() {
    let (parent, mut child, relay) = pair(json!({})).await;
    child.provider.script([Reply::held(&Gate::new())]);
    let (id, _stream) = parent.begin().await;
    running_child(&child).await;
    child.restart().await;
    relay.retarget(&child.url);
    assert_eq!(state(&parent.ended(&id).await), "COMPLETED");
    assert_eq!(last_result(&parent.provider)["result"], "Hello, world.");
    assert_eq!(child.provider.requests().len(), 2);
}

#[tokio::test]
async fn agents_that_call_each_other_by_url_stop_at_the_depth_limit() {
    let back = Relay::to("http://127.0.0.1:1").await;
    let second = Laptop::with(
        Api::OpenAI,
        priced(),
        json!({"tools": [{"agent": {"name": "child", "url": back.url}}]}),
        &[],
    )
    .await;
    let (first, _relay) = parent_of(&second, json!({})).await;
    back.retarget(&first.url);
    for agent in [&first, &second] {
        agent.provider.answer_with(|body| {
            if str::from_utf8(body).unwrap().contains("tool_call_id") {
                Reply::answer()
            } else {
                delegate()
            }
        });
    }
    assert_eq!(
        first.send("Hi").await["metadata"][BUDGET]["incurred"]["delegations"],
        9
    );
    let rejected = &second
        .result("ListTasks", json!({"status": "TASK_STATE_REJECTED"}))
        .await["tasks"];
    assert_eq!(
        (
            rejected.as_array().unwrap().len(),
            &rejected[0]["metadata"][REASON]
        ),
        (1, &json!("DepthExceeded"))
    );
}

#[tokio::test]
async fn a_conversations_id_that_passes_to_another_caller_brings_nothing_from_the_child() {
    use crate::support::{agent, process::Pod, provider::Provider};
    let (child, provider) = (Laptop::plain().await, Provider::start().await);
    let spec =
        json!({"storage": {"retention": "100ms"}, "tools": [{"agent": {"name": "child", "url": child.url}}]});
    let pod = Pod::prepare(&[provider.model(Api::OpenAI, json!({})), agent("helper", spec)]).await;
    let (_process, admin) = pod.serve().await;
    for caller in ["default:alice", "default:bob"] {
        provider.script([delegate()]);
        let client = admin.with_token(pod.issuer.token(caller, "cardinal.dev/default/helper"));
        client
            .send_with(follow_up(&json!({"contextId": "incident-42"}), "Hi"))
            .await;
        assert_eq!(
            child.provider.last_request().body["messages"]
                .as_array()
                .unwrap()
                .len(),
            2
        );
        eventually("it to expire", async || {
            (admin.result("ListTasks", json!({})).await["totalSize"] == 0).then_some(())
        })
        .await;
    }
    assert_eq!(child.provider.requests().len(), 2);
}
