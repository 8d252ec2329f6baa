//! Push notifications.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use axum::{
    Json, Router,
    http::{HeaderMap, StatusCode},
};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::support::{
    USAGE,
    client::{message, state},
    eventually,
    process::Laptop,
    provider::{Api, Gate, Reply},
};

#[derive(Clone, Default)]
struct Receiver {
    is_down: Arc<AtomicBool>,
    heard: Arc<Mutex<Vec<(HeaderMap, Value)>>>,
}

impl Receiver {
    /// Also gives an agent that may notify it, and the URL.
    async fn start() -> (Self, Laptop, String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (receiver, url) = (
            Self::default(),
            format!("http://{}/hooks", listener.local_addr().unwrap()),
        );
        let Self { is_down, heard } = receiver.clone();
        let receive = async move |headers: HeaderMap, Json(body): Json<Value>| {
            heard.lock().unwrap().push((headers, body));
            if is_down.load(SeqCst) {
                StatusCode::BAD_GATEWAY
            } else {
                StatusCode::OK
            }
        };
        tokio::spawn(axum::serve(listener, Router::new().fallback(receive)).into_future());
        let spec = json!({"pushNotifications": {"allowedUrls": [url]}});
        (
            receiver,
            Laptop::with(Api::OpenAI, json!({}), spec, &[]).await,
            url,
        )
    }

    async fn next(&self) -> (HeaderMap, Value) {
        eventually("a notification", async || self.heard.lock().unwrap().pop()).await
    }
}

fn notifying(target: Value) -> Value {
    let mut params = message("Hi");
    params["configuration"] = json!({"returnImmediately": true, "taskPushNotificationConfig": target});
    params
}

#[tokio::test]
async fn a_notification_outlasts_a_receiver_that_is_down_and_a_crash() {
    let (receiver, mut agent, url) = Receiver::start().await;
    receiver.is_down.store(true, SeqCst);
    let target = json!({"url": format!("{url}/a"), "token": "t", "authentication": {"scheme": "Bearer", "credentials": "c"}});
    let task = agent.send_with(notifying(target)).await;
    receiver.next().await;
    receiver.next().await;
    agent.process.kill();
    receiver.is_down.store(false, SeqCst);
    agent.restart().await;
    let (headers, body) = receiver.next().await;
    assert_eq!(
        (
            &body["task"]["id"],
            &body["task"]["metadata"][USAGE]["totalTokens"]
        ),
        (&task["id"], &json!(110))
    );
    assert_eq!(
        [&headers["authorization"], &headers["x-a2a-notification-token"]],
        ["Bearer c", "t"]
    );
}

#[tokio::test]
async fn a_task_that_outlives_a_crash_is_notified_unless_its_target_was_deleted() {
    let (receiver, mut agent, url) = Receiver::start().await;
    agent.provider.script([Reply::held(&Gate::new())]);
    let (id, _stream) = agent.begin().await;
    for name in ["kept", "deleted"] {
        agent
            .result(
                "CreateTaskPushNotificationConfig",
                json!({"taskId": id, "id": name, "url": url, "token": name}),
            )
            .await;
    }
    agent
        .result(
            "DeleteTaskPushNotificationConfig",
            json!({"taskId": id, "id": "deleted"}),
        )
        .await;
    agent.restart().await;
    let (headers, body) = receiver.next().await;
    assert!(state(&body["task"]) == "COMPLETED" && headers["x-a2a-notification-token"] == "kept");
    let listed = agent
        .result("ListTaskPushNotificationConfigs", json!({"taskId": id}))
        .await;
    assert_eq!(
        (
            listed["configs"].as_array().unwrap().len(),
            receiver.heard.lock().unwrap().len()
        ),
        (1, 0)
    );
}

#[tokio::test]
async fn a_target_that_the_agent_does_not_allow_is_refused_before_anything_is_spent() {
    let (_receiver, agent, url) = Receiver::start().await;
    for wrong in [
        format!("{url}2"),
        format!("{url}/../admin"),
        format!("{url}/%2e%2e/admin"),
        format!("{url}/..%2fadmin"),
        url.replace("http", "https"),
        url.replace("//", "//user@"),
        agent.url.clone(),
    ] {
        assert_eq!(
            agent
                .error_code("SendMessage", notifying(json!({"url": wrong})))
                .await,
            -32602,
            "{wrong}"
        );
    }
    assert_eq!(agent.provider.requests().len(), 0);
}

#[tokio::test]
async fn a_retried_send_adds_its_target_once() {
    let (receiver, agent, url) = Receiver::start().await;
    let mut params = notifying(Value::Null);
    let id = agent.send_with(params.clone()).await["id"].take();
    params["configuration"]["taskPushNotificationConfig"] = json!({"url": url});
    for _ in 0..2 {
        assert_eq!(agent.send_with(params.clone()).await["id"], id);
    }
    assert_eq!(receiver.next().await.1["task"]["id"], id);
    let listed = agent
        .result("ListTaskPushNotificationConfigs", json!({"taskId": id}))
        .await;
    assert_eq!(listed["configs"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn a_0_3_caller_sets_and_gets_its_target_and_is_notified_in_its_own_form() {
    let (receiver, agent, url) = Receiver::start().await;
    let id = agent.send("Hi").await["id"].take();
    let call = async |method: &str, params: Value| {
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": format!("tasks/pushNotificationConfig/{method}"), "params": params});
        agent
            .http
            .post(&agent.url)
            .json(&body)
            .send()
            .await
            .unwrap()
            .json::<Value>()
            .await
            .unwrap()["result"]
            .take()
    };
    let target =
        json!({"id": "a", "url": url, "authentication": {"schemes": ["Bearer"], "credentials": "c"}});
    let config = json!({"taskId": id, "pushNotificationConfig": target});
    assert_eq!(call("set", config.clone()).await, config);
    assert_eq!(call("list", json!({"id": id})).await, json!([config]));
    let (headers, task) = receiver.next().await;
    assert_eq!([&task["kind"], &task["status"]["state"]], ["task", "completed"]);
    assert_eq!(headers["authorization"], "Bearer c");
}
