//! The gRPC binding of A2A 1.0. Messages cross to and from the core as ProtoJSON.

use std::sync::Arc;

use a2a_pb::protojson as pb;
use axum::{
    body::Body,
    extract::{Request, State},
    http::request::Parts,
    response::Response,
};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tonic::{Code, Status, server::Grpc};
use tonic_prost::ProstCodec;
use tonic_types::{ErrorDetails, StatusExt};

use super::{
    Server,
    methods::{Answer, Operation},
    requests,
};
use crate::{
    a2a::{self, Error, Event},
    memory::protobuf_weight,
    runtime::Caller,
};

pub const PATH: &str = "/lf.a2a.v1.A2AService/{method}";
const FRAME_HEADER_BYTES: usize = 5;

pub async fn handle(State(server): State<Arc<Server>>, head: Parts, body: Body) -> Response {
    let admitted = async {
        let caller = server.gate.caller(&head.headers, &server.runtime.config().bundle).await?;
        requests::require_current_version(&head)?;
        let weigh = |frame: &[u8]| protobuf_weight(frame.get(FRAME_HEADER_BYTES..).unwrap_or_default());
        Ok((caller, Body::from(requests::read_weighed(body, weigh).await?)))
    };
    let (caller, body) = match admitted.await {
        Ok(admitted) => admitted,
        Err(error) => return status(error).into_http(),
    };
    let (headers, method) =
        (head.headers.clone(), head.uri.path().rsplit('/').next().unwrap_or_default().to_owned());
    let (call, request) = (Call { server, caller, method: method.clone() }, Request::from_parts(head, body));
    let response = match &*method {
        "SendMessage" => {
            call.serve::<pb::SendMessageRequest, pb::SendMessageResponse>(request, from_json).await
        }
        "SendStreamingMessage" => call.serve::<pb::SendMessageRequest, _>(request, stream_response).await,
        "SubscribeToTask" => call.serve::<pb::SubscribeToTaskRequest, _>(request, stream_response).await,
        "GetTask" => call.serve::<pb::GetTaskRequest, pb::Task>(request, from_json).await,
        "ListTasks" => call.serve::<pb::ListTasksRequest, pb::ListTasksResponse>(request, from_json).await,
        "CancelTask" => call.serve::<pb::CancelTaskRequest, pb::Task>(request, from_json).await,
        "CreateTaskPushNotificationConfig" => {
            call.serve::<pb::TaskPushNotificationConfig, pb::TaskPushNotificationConfig>(request, from_json)
                .await
        }
        "GetTaskPushNotificationConfig" => {
            call.serve::<pb::GetTaskPushNotificationConfigRequest, pb::TaskPushNotificationConfig>(
                request, from_json,
            )
            .await
        }
        "ListTaskPushNotificationConfigs" => call
            .serve::<pb::ListTaskPushNotificationConfigsRequest, pb::ListTaskPushNotificationConfigsResponse>(
                request, from_json,
            )
            .await,
        "DeleteTaskPushNotificationConfig" => {
            call.serve::<pb::DeleteTaskPushNotificationConfigRequest, pbjson_types::Empty>(request, from_json)
                .await
        }
        "GetExtendedAgentCard" => {
            call.serve::<pb::GetExtendedAgentCardRequest, pbjson_types::Empty>(request, from_json).await
        }
        _ => Status::unimplemented("A2A 1.0 has no such method").into_http(),
    };
    requests::echo_extensions(&headers, response)
}

struct Call {
    server: Arc<Server>,
    caller: Caller,
    method: String,
}

impl Call {
    /// On the wire, a unary reply is a stream of one message.
    async fn serve<In, Out>(
        self,
        request: Request,
        convert_event: fn(Event) -> Result<Out, Status>,
    ) -> Response
    where
        In: prost::Message + Default + Serialize + 'static,
        Out: prost::Message + DeserializeOwned + 'static,
    {
        let headers = request.headers().clone();
        let service = tower::service_fn(move |request: tonic::Request<In>| {
            let (server, caller) = (self.server.clone(), self.caller.clone());
            let params = serde_json::to_value(request.into_inner())
                .map_err(|error| Status::invalid_argument(error.to_string()));
            let operation = params
                .and_then(|params| Operation::parse(&self.method, with_integers(params)).map_err(status))
                .map(|operation| operation.traced(&headers));
            async move {
                let replies: BoxStream<'static, _> =
                    match server.methods.call(caller, operation?, false).await.map_err(status)? {
                        Answer::Once(payload) => {
                            stream::iter([from_json(payload.await.map_err(status)?)]).boxed()
                        }
                        Answer::Stream(events) => events
                            .map_err(status)
                            .map_ok(move |events| stream::iter(events).map(convert_event))
                            .try_flatten()
                            .boxed(),
                    };
                Ok(tonic::Response::new(replies))
            }
        });
        let mut grpc =
            Grpc::new(ProstCodec::<Out, In>::default()).max_decoding_message_size(requests::BYTES_MAX);
        grpc.server_streaming(service, request).await.map(Body::new)
    }
}

fn from_json<Out: DeserializeOwned>(payload: impl Serialize) -> Result<Out, Status> {
    serde_json::from_value(json!(payload)).map_err(|error| Status::internal(error.to_string()))
}

/// Chunks of text are nearly all of a stream, so they skip the JSON.
fn stream_response(event: Event) -> Result<pb::StreamResponse, Status> {
    match event {
        Event::ArtifactUpdate(mut update)
            if matches!(update.artifact.parts[..], [a2a::Part { text: Some(_), .. }]) =>
        {
            let parts = vec![pb::Part {
                content: update.artifact.parts[0].text.take().map(pb::part::Content::Text),
                ..Default::default()
            }];
            let a2a::ArtifactUpdate { task_id, context_id, artifact, append, last_chunk } = update;
            let artifact =
                Some(pb::Artifact { artifact_id: artifact.artifact_id, parts, ..Default::default() });
            let update = pb::TaskArtifactUpdateEvent {
                task_id,
                context_id,
                artifact,
                append,
                last_chunk,
                metadata: None,
            };
            Ok(pb::StreamResponse { payload: Some(pb::stream_response::Payload::ArtifactUpdate(update)) })
        }
        other => from_json(other),
    }
}

/// Protobuf's free-form numbers are all doubles, and a model should read 3 where the caller wrote 3.
fn with_integers(value: Value) -> Value {
    match value {
        Value::Number(number)
            if let Some(whole) = number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 9e15) =>
        {
            (whole as i64).into()
        }
        Value::Array(items) => items.into_iter().map(with_integers).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(name, field)| (name, with_integers(field))).collect()
        }
        other => other,
    }
}

fn status(error: Error) -> Status {
    let codes = error.kind.codes();
    let details = ErrorDetails::with_error_info(codes.reason, a2a::ERROR_DOMAIN, []);
    Status::with_error_details(Code::from_i32(codes.grpc), error.message, details)
}
