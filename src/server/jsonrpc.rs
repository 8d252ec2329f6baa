//! The JSON-RPC binding of A2A 1.0.

use std::{sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::State,
    http::{HeaderValue, request::Parts},
    response::Response,
};
use futures::{StreamExt, stream};
use serde::Serialize;
use serde_json::Value;

use super::{Server, responses};
use crate::{
    a2a::{self, Error, ErrorKind, Event, SendRequest, TaskRequest, extensions, jsonrpc},
    runtime::{Caller, Runtime, Subscription},
};

const REQUEST_BYTES_MAX: usize = 8 << 20;
const REQUEST_READ_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn handle(State(server): State<Arc<Server>>, head: Parts, body: Body) -> Response {
    let mut id = Value::Null;
    let mut response = match answer(&server, &head, body, &mut id).await {
        Ok(response) => response,
        Err(error) => responses::failure(&id, &error),
    };
    let requested =
        head.headers.get_all(a2a::EXTENSIONS_HEADER).iter().filter_map(|value| value.to_str().ok());
    let activated = extensions::activated(requested);
    if !activated.is_empty()
        && let Ok(list) = HeaderValue::try_from(activated.join(", "))
    {
        response.headers_mut().insert(a2a::EXTENSIONS_HEADER, list);
    }
    response
}

/// Sets `id` as soon as it is known, for the error that may follow.
async fn answer(server: &Server, head: &Parts, body: Body, id: &mut Value) -> Result<Response, Error> {
    let caller = server.gate.caller(&head.headers, &server.runtime.config().bundle).await?;
    let body = tokio::time::timeout(REQUEST_READ_TIMEOUT, axum::body::to_bytes(body, REQUEST_BYTES_MAX))
        .await
        .map_err(|_| ErrorKind::InvalidRequest.because("the request's body did not arrive in time"))?
        .map_err(|_| {
            ErrorKind::TooLarge.because(format!("a request may have at most {REQUEST_BYTES_MAX} bytes"))
        })?;
    let request = jsonrpc::Request::parse(&body)?;
    id.clone_from(&request.id);
    let method = request.method()?;
    a2a::check_version(requested_version(head).as_deref())?;
    call(&server.runtime, caller, method, &request).await
}

fn requested_version(head: &Parts) -> Option<String> {
    if let Some(value) = head.headers.get(a2a::VERSION_HEADER) {
        return Some(String::from_utf8_lossy(value.as_bytes()).into());
    }
    let mut query = url::form_urlencoded::parse(head.uri.query()?.as_bytes());
    query.find(|(name, _)| name.eq_ignore_ascii_case(a2a::VERSION_HEADER)).map(|(_, version)| version.into())
}

async fn call(
    runtime: &Arc<Runtime>,
    caller: Caller,
    method: &str,
    request: &jsonrpc::Request<'_>,
) -> Result<Response, Error> {
    let id = request.id.clone();
    match method {
        "SendMessage" => {
            let params: SendRequest = request.params()?;
            let (history_length, at_once) =
                (params.configuration.history_length, params.configuration.return_immediately);
            let mut subscription = runtime.send(caller, params).await?;
            let document = async move {
                let task =
                    if at_once { Ok(subscription.take_snapshot()) } else { subscription.ending().await };
                match task {
                    Ok(task) => responses::encode(&jsonrpc::success(
                        &id,
                        Event::Task(task.with_history(history_length)),
                    )),
                    Err(error) => responses::encode(&jsonrpc::failure(&id, &error)),
                }
            };
            Ok(responses::slow_json(document).await)
        }
        "SendStreamingMessage" => {
            let params: SendRequest = request.params()?;
            let history_length = params.configuration.history_length;
            Ok(streamed(id, runtime.send(caller, params).await?, history_length))
        }
        "SubscribeToTask" => {
            let params: TaskRequest = request.params()?;
            Ok(streamed(id, runtime.subscribe(&caller, &params.id).await?, params.history_length))
        }
        "GetTask" => {
            let params: TaskRequest = request.params()?;
            Ok(success(&id, runtime.get(&caller, &params.id).await?.with_history(params.history_length)))
        }
        "ListTasks" => Ok(success(&id, runtime.list(&caller, request.params()?).await?)),
        "CancelTask" => {
            Ok(success(&id, runtime.cancel(&caller, &request.params::<TaskRequest>()?.id).await?))
        }
        "CreateTaskPushNotificationConfig"
        | "GetTaskPushNotificationConfig"
        | "ListTaskPushNotificationConfigs"
        | "DeleteTaskPushNotificationConfig" => {
            Err(ErrorKind::PushNotificationNotSupported.because("this agent sends no push notifications"))
        }
        "GetExtendedAgentCard" => {
            Err(ErrorKind::UnsupportedOperation.because("this agent has no extended card"))
        }
        _ => Err(ErrorKind::MethodNotFound.because(format!("A2A 1.0 has no method \"{method:.64}\""))),
    }
}

fn success(id: &Value, result: impl Serialize) -> Response {
    responses::json(responses::encode(&jsonrpc::success(id, result)))
}

fn streamed(id: Value, mut subscription: Subscription, history_length: Option<usize>) -> Response {
    let mut first = Vec::new();
    let task = subscription.take_snapshot().with_history(history_length);
    responses::append_event(&mut first, &jsonrpc::success(&id, Event::Task(task)));
    let rest = stream::unfold((id, subscription), |(id, mut subscription)| async move {
        let mut bytes = Vec::with_capacity(512);
        match subscription.next().await? {
            Ok(events) => events
                .iter()
                .for_each(|event| responses::append_event(&mut bytes, &jsonrpc::success(&id, event))),
            Err(error) => responses::append_event(&mut bytes, &jsonrpc::failure(&id, &error)),
        }
        Some((bytes, (id, subscription)))
    });
    responses::event_stream(stream::iter([first]).chain(rest))
}
