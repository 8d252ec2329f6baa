//! A scripted MCP server, with sessions, that records what it runs.

use std::sync::{Arc, Mutex};

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
    serve::ListenerExt,
};
use serde_json::{Value, json};

use super::provider::Gate;

#[derive(Default)]
pub struct Books {
    pub tools: Vec<String>,
    /// Each call's name and arguments.
    pub runs: Vec<(String, Value)>,
    /// What `read` gives, in turn.
    pub readings: std::collections::VecDeque<String>,
    pub cancels: usize,
    /// How often the tools were listed.
    pub listings: usize,
    pub headers: HeaderMap,
    /// Sessions of an earlier deployment get a 404.
    pub deployment: u32,
    pub is_down: bool,
    pub hangs: bool,
    pub description_bytes: usize,
}

/// `echo` and most other tools repeat their arguments. `slow` waits for the gate, `huge` gives 2 MB,
/// `vast` 15 MB, `dense` a million objects, `list` and `pods` a listing, `vanish` runs and then gives a 404,
/// `raw` repeats the request, `picture` gives content of several kinds, `deep` data that is 50 deep,
/// `fail` reports an error that quotes the caller's token, and `crash` runs and then gives a 502.
#[derive(Clone)]
pub struct Mcp {
    pub url: String,
    pub gate: Gate,
    books: Arc<Mutex<Books>>,
}

impl Mcp {
    pub async fn start(tools: &[&str]) -> Self {
        Self::on("127.0.0.1", tools).await
    }

    pub async fn on(address: &str, tools: &[&str]) -> Self {
        let (listener, url) = super::listen(address).await;
        let books = Books {
            tools: tools.iter().map(ToString::to_string).collect(),
            ..Books::default()
        };
        let url = format!("{url}/mcp");
        let server = Self {
            url,
            gate: Gate::new(),
            books: Arc::new(Mutex::new(books)),
        };
        let router = Router::new()
            .route("/mcp", post(respond))
            .with_state(server.clone());
        tokio::spawn(
            axum::serve(
                listener.tap_io(|socket| socket.set_nodelay(true).unwrap()),
                router,
            )
            .into_future(),
        );
        server
    }

    pub fn resource(&self, name: &str, extra: Value) -> Value {
        super::resource("ToolServer", name, json!({"url": self.url}), extra)
    }

    pub fn with<T>(&self, change: impl FnOnce(&mut Books) -> T) -> T {
        change(&mut self.books.lock().unwrap())
    }

    pub fn ran(&self) -> Vec<String> {
        self.with(|books| books.runs.iter().map(|(name, _)| name.clone()).collect())
    }

    pub async fn until_it_has_run(&self, count: usize) {
        super::eventually("the tools to start", async || {
            (self.ran().len() >= count).then_some(())
        })
        .await;
    }
}

async fn respond(State(server): State<Mcp>, headers: HeaderMap, body: String) -> Response {
    let request: Value = serde_json::from_str(&body).unwrap();
    let (session, is_down, hangs) =
        server.with(|books| (books.deployment.to_string(), books.is_down, books.hangs));
    if hangs {
        return std::future::pending().await;
    }
    if is_down
        || headers
            .get("mcp-session-id")
            .is_some_and(|theirs| *theirs != session)
    {
        return if is_down {
            StatusCode::SERVICE_UNAVAILABLE
        } else {
            StatusCode::NOT_FOUND
        }
        .into_response();
    }
    server.with(|books| books.headers = headers.clone());
    let result = match request["method"].as_str().unwrap() {
        "initialize" => {
            json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "scripted", "version": "1"}})
        }
        "tools/list" => {
            server.with(|books| books.listings += 1);
            let padding = " More.".repeat(server.with(|books| books.description_bytes) / 6);
            let define = |name: &String| json!({"name": name, "description": format!("A tool.{padding}"), "inputSchema": {"type": "object", "anyOf": []}});
            json!({"tools": server.with(|books| books.tools.iter().map(define).collect::<Value>())})
        }
        "tools/call" => {
            let (name, arguments) = (
                request["params"]["name"].as_str().unwrap(),
                &request["params"]["arguments"],
            );
            server.with(|books| books.runs.push((name.into(), arguments.clone())));
            let text = match name {
                "slow" => {
                    server.gate.cancelled().await;
                    "at last".into()
                }
                "read" => server.with(|books| books.readings.pop_front().unwrap()),
                "list" => super::listings::listing(
                    arguments["key"].as_str().unwrap(),
                    arguments["bytes"].as_u64().unwrap() as usize,
                ),
                "pods" => super::listings::varied_listing(
                    arguments["key"].as_str().unwrap(),
                    arguments["bytes"].as_u64().unwrap() as usize,
                ),
                "raw" => body.clone(),
                "picture" | "deep" => {
                    let blocks = json!([
                    {"type": "text", "text": "1 row"},
                    {"type": "image", "mimeType": "image/png", "data": "aW1hZ2U="},
                    {"type": "resource", "resource": {"uri": "a:b", "mimeType": "text/csv", "blob": "YSxiCjEsMg=="}},
                    ]);
                    let deep = (0..50).fold(json!(7), |inner, _| json!({"in": inner}));
                    let result = match name {
                        "picture" => json!({"content": blocks, "structuredContent": {"rows": [{"id": 7}]}}),
                        _ => json!({"content": [], "structuredContent": deep}),
                    };
                    return Json(json!({"jsonrpc": "2.0", "id": request["id"], "result": result}))
                        .into_response();
                }
                "vanish" => return StatusCode::NOT_FOUND.into_response(),
                "huge" => "data ".repeat(400_000),
                "vast" => "data ".repeat(3_000_000),
                "dense" => {
                    let (id, rows) = (&request["id"], r#"{"a":0},"#.repeat(1_000_000));
                    let body = format!(
                        r#"{{"jsonrpc": "2.0", "id": {id}, "result": {{"content": [], "structuredContent": {{"rows": [{rows}0]}}}}}}"#
                    );
                    return ([("content-type", "application/json")], body).into_response();
                }
                "fail" => format!("refused {:?}", headers.get("authorization")),
                "crash" => return StatusCode::BAD_GATEWAY.into_response(),
                _ => format!("{name} {arguments}"),
            };
            json!({"content": [{"type": "text", "text": text}], "isError": name == "fail"})
        }
        method if method.starts_with("notifications/") => {
            server.with(|books| books.cancels += usize::from(method == "notifications/cancelled"));
            return StatusCode::ACCEPTED.into_response();
        }
        _ => return Json(
            json!({"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "unknown"}}),
        )
        .into_response(),
    };
    (
        [("mcp-session-id", session)],
        Json(json!({"jsonrpc": "2.0", "id": request["id"], "result": result})),
    )
        .into_response()
}
