//! An A2A client that shares no protocol code with the product.

use std::time::Duration;

use cardinal::http::{Events, Trust, direct_client};
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub token: Option<String>,
    pub http: reqwest::Client,
}

pub struct Stream(Events);

pub fn message(text: &str) -> Value {
    json!({"message": {"messageId": uuid::Uuid::now_v7().to_string(), "role": "ROLE_USER", "parts": [{"text": text}]}})
}

pub fn follow_up(task: &Value, text: &str) -> Value {
    let mut params = message(text);
    params["message"]["contextId"] = task["contextId"].clone();
    params
}

/// What a paused task asks.
pub fn request_of(task: &Value) -> &Value {
    &task["status"]["message"]["metadata"][super::HITL]
}

pub fn reply(task: &Value, response: Value) -> Value {
    json!({"message": {"messageId": uuid::Uuid::now_v7().to_string(), "role": "ROLE_USER", "taskId": task["id"], "metadata": {super::HITL: response}}})
}

/// Decides every call of a pause alike, or says yes or no to its one question.
pub fn approve(task: &Value, approved: bool) -> Value {
    let request = request_of(task);
    if request["type"] == "ask_user_request" {
        return reply(
            task,
            json!({"type": "ask_user_response", "id": request["id"], "answers": [{"answer": [if approved { "yes" } else { "no" }]}]}),
        );
    }
    let tools = request.get("nested").unwrap_or(request)["tools"]
        .as_array()
        .unwrap();
    let approvals: Value = tools
        .iter()
        .map(|tool| json!({"id": tool["id"], "approved": approved}))
        .collect();
    reply(
        task,
        json!({"type": "tool_approval_response", "approvals": approvals}),
    )
}

pub fn state(task: &Value) -> &str {
    task["status"]["state"]
        .as_str()
        .unwrap()
        .trim_start_matches("TASK_STATE_")
}

pub fn verdict(task: &Value) -> (&str, &str) {
    (
        state(task),
        task["metadata"][super::REASON].as_str().unwrap_or_default(),
    )
}

pub fn status_text(task: &Value) -> &str {
    task["status"]["message"]["parts"][0]["text"].as_str().unwrap()
}

pub fn answer(task: &Value) -> &str {
    task["artifacts"][0]["parts"][0]["text"]
        .as_str()
        .unwrap_or_default()
}

pub fn streamed_text(events: &[Value]) -> String {
    events
        .iter()
        .filter_map(|event| event["artifactUpdate"]["artifact"]["parts"][0]["text"].as_str())
        .collect()
}

pub fn last_update(events: &[Value]) -> &Value {
    &events.last().unwrap()["statusUpdate"]
}

impl Client {
    pub fn new(url: &str) -> Self {
        Self {
            url: url.into(),
            token: None,
            http: direct_client(Trust::Nobody).unwrap(),
        }
    }

    pub fn with_token(&self, token: impl Into<Option<String>>) -> Self {
        Self {
            token: token.into(),
            ..self.clone()
        }
    }

    fn authorised(&self, request: reqwest::RequestBuilder) -> reqwest::RequestBuilder {
        self.token
            .iter()
            .fold(request, |request, token| request.bearer_auth(token))
    }

    pub fn request(&self, method: &str, params: Value) -> reqwest::RequestBuilder {
        let body = json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params});
        self.authorised(self.http.post(&self.url))
            .header("A2A-Version", "1.0")
            .json(&body)
    }

    pub async fn get(&self, path: &str) -> reqwest::Response {
        self.authorised(self.http.get(format!("{}{path}", self.url)))
            .send()
            .await
            .unwrap()
    }

    /// kube-proxy learns of a ready pod a moment after the controller does.
    pub async fn wait_for_service(&self) {
        let probe = || {
            self.http
                .get(format!("{}/healthz", self.url))
                .timeout(Duration::from_secs(1))
                .send()
        };
        super::eventually("the Service", async || probe().await.ok()).await;
    }

    pub async fn status_of_send(&self) -> u16 {
        self.request("SendMessage", message("Hi"))
            .send()
            .await
            .unwrap()
            .status()
            .as_u16()
    }

    /// The whole JSON-RPC response.
    pub async fn rpc(&self, method: &str, params: Value) -> Value {
        self.request(method, params)
            .send()
            .await
            .unwrap()
            .json()
            .await
            .unwrap()
    }

    pub async fn result(&self, method: &str, params: Value) -> Value {
        let mut response = self.rpc(method, params).await;
        assert!(response["error"].is_null(), "{response}");
        response["result"].take()
    }

    pub async fn error_code(&self, method: &str, params: Value) -> i64 {
        let response = self.rpc(method, params).await;
        response["error"]["code"]
            .as_i64()
            .unwrap_or_else(|| panic!("no error in {response}"))
    }

    pub async fn send_with(&self, params: Value) -> Value {
        self.result("SendMessage", params).await["task"].take()
    }

    pub async fn send(&self, text: &str) -> Value {
        self.send_with(message(text)).await
    }

    pub async fn task(&self, id: &Value) -> Value {
        self.result("GetTask", json!({"id": id})).await
    }

    pub async fn ended(&self, id: &Value) -> Value {
        super::eventually("the task to end", async || {
            Some(self.task(id).await).filter(|task| state(task) != "WORKING")
        })
        .await
    }

    pub async fn usage(&self) -> Value {
        self.get("/usage")
            .await
            .error_for_status()
            .unwrap()
            .json()
            .await
            .unwrap()
    }

    pub async fn open(&self, method: &str, params: Value) -> Stream {
        self.try_open(method, params)
            .await
            .expect("the reply is not a stream")
    }

    pub async fn try_open(&self, method: &str, params: Value) -> Option<Stream> {
        let response = self.request(method, params).send().await.unwrap();
        let is_stream = response.headers()["content-type"] == "text/event-stream";
        is_stream.then(|| Stream(Events::new(response, Duration::from_secs(150), 64 << 20)))
    }

    pub async fn stream(&self, text: &str) -> Vec<Value> {
        self.open("SendStreamingMessage", message(text))
            .await
            .rest()
            .await
    }

    /// Starts a task and reads up to its first chunk. Returns its id.
    pub async fn begin(&self) -> (Value, Stream) {
        let mut stream = self.open("SendStreamingMessage", message("Hi")).await;
        let id = stream.next().await.unwrap()["task"]["id"].take();
        assert!(stream.next().await.unwrap()["artifactUpdate"].is_object());
        (id, stream)
    }
}

impl Stream {
    pub async fn next(&mut self) -> Option<Value> {
        let mut response: Value = serde_json::from_str(&self.0.next().await.unwrap()?).unwrap();
        assert_eq!(response["id"], 7);
        Some(response["result"].take())
    }

    pub async fn rest(mut self) -> Vec<Value> {
        let mut events = Vec::new();
        while let Some(event) = self.next().await {
            events.push(event);
        }
        events
    }
}
