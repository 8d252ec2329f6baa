//! A2A's operations, the same for every binding.

use async_trait::async_trait;
use axum::http::HeaderMap;
use futures::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Deserializer, Serialize};

use super::access_log;
use crate::{
    a2a::{
        self, Error, ErrorKind, Event, ListRequest, ListResponse, PushConfig, PushRequest, SendRequest, Task,
        TaskRequest, TaskState,
    },
    runtime::{Caller, Subscription, TaskService},
    store::PushTarget,
};

pub enum Operation {
    Send(Box<SendRequest>),
    Stream(Box<SendRequest>),
    Subscribe(TaskRequest),
    Get(TaskRequest),
    List(ListRequest),
    Cancel(TaskRequest),
    AddPush(PushConfig),
    GetPush(PushRequest),
    ListPushes(PushRequest),
    DeletePush(PushRequest),
    ExtendedCard,
}

impl Operation {
    /// `method` is the 1.0 name, and `params` are ProtoJSON.
    pub fn parse<'de>(method: &str, params: impl Deserializer<'de>) -> Result<Self, Error> {
        fn read<'de, T: Deserialize<'de>>(params: impl Deserializer<'de>) -> Result<T, Error> {
            serde_path_to_error::deserialize(params).map_err(|error| {
                ErrorKind::InvalidParams.because(format!("invalid params: {:.400}", error.to_string()))
            })
        }
        Ok(match method {
            "SendMessage" => Self::Send(read(params)?),
            "SendStreamingMessage" => Self::Stream(read(params)?),
            "SubscribeToTask" => Self::Subscribe(read(params)?),
            "GetTask" => Self::Get(read(params)?),
            "ListTasks" => Self::List(read(params)?),
            "CancelTask" => Self::Cancel(read(params)?),
            "CreateTaskPushNotificationConfig" => Self::AddPush(read(params)?),
            "GetTaskPushNotificationConfig" => Self::GetPush(read(params)?),
            "ListTaskPushNotificationConfigs" => Self::ListPushes(read(params)?),
            "DeleteTaskPushNotificationConfig" => Self::DeletePush(read(params)?),
            "GetExtendedAgentCard" => Self::ExtendedCard,
            _ => {
                return Err(
                    ErrorKind::MethodNotFound.because(format!("A2A 1.0 has no method \"{method:.64}\""))
                );
            }
        })
    }

    /// Its method and task, if it shows tasks or their push targets.
    fn reading(&self) -> Option<(&'static str, &str)> {
        match self {
            Self::Get(request) => Some(("GetTask", &request.id)),
            Self::Subscribe(request) => Some(("SubscribeToTask", &request.id)),
            Self::List(_) => Some(("ListTasks", "")),
            Self::GetPush(request) => Some(("GetTaskPushNotificationConfig", &request.task_id)),
            Self::ListPushes(request) => Some(("ListTaskPushNotificationConfigs", &request.task_id)),
            Self::AddPush(config) => Some(("CreateTaskPushNotificationConfig", &config.task_id)),
            Self::Cancel(request) => Some(("CancelTask", &request.id)),
            Self::Send(_) | Self::Stream(_) | Self::DeletePush(_) | Self::ExtendedCard => None,
        }
    }

    pub fn traced(mut self, headers: &HeaderMap) -> Self {
        if let Self::Send(request) | Self::Stream(request) = &mut self {
            request.trace_parent = headers
                .get(a2a::TRACE_HEADER)
                .and_then(|value| value.to_str().ok())
                .map(String::from);
        }
        self
    }
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum Payload {
    Event(Event),
    Task(Task),
    List(ListResponse),
    Push(PushConfig),
    Pushes {
        configs: Vec<PushConfig>,
        next_page_token: String,
    },
    Empty {},
}

impl Payload {
    /// About what it takes as JSON.
    pub fn encoded_bytes(&self) -> usize {
        match self {
            Self::Event(event) => event.encoded_bytes(),
            Self::Task(task) => task.encoded_bytes(),
            Self::List(page) => page.tasks.iter().map(Task::encoded_bytes).sum(),
            Self::Push(_) | Self::Pushes { .. } | Self::Empty {} => 0,
        }
    }
}

/// Each item holds the events that were ready together.
pub type Events = BoxStream<'static, Result<Vec<Event>, Error>>;

/// The answer to an operation that was accepted.
pub enum Answer {
    /// It may take as long as a task does.
    Once(BoxFuture<'static, Result<Payload, Error>>),
    Stream(Events),
}

/// What the bindings stand on.
#[async_trait]
pub trait Methods: Send + Sync {
    /// `is_v03` decides the form of the push notifications that the operation sets up.
    async fn call(&self, caller: Caller, operation: Operation, is_v03: bool) -> Result<Answer, Error>;
}

#[async_trait]
impl Methods for TaskService {
    async fn call(&self, caller: Caller, operation: Operation, is_v03: bool) -> Result<Answer, Error> {
        if let (Caller::Admin(name), Some((method, task))) = (&caller, operation.reading()) {
            access_log::administrators_read(name, method, task);
        }
        let payload = match operation {
            Operation::Send(request) => {
                let history_length = request.configuration.history_length;
                let at_once = request.configuration.return_immediately;
                let mut subscription = self.send(caller, *request, is_v03).await?;
                let task = async move {
                    if at_once {
                        Ok(subscription.take_snapshot())
                    } else {
                        subscription.ending().await
                    }
                };
                return Ok(Answer::Once(
                    task.map(move |task| Ok(Payload::Event(Event::Task(task?.with_history(history_length)))))
                        .boxed(),
                ));
            }
            Operation::Stream(request) => {
                let history_length = request.configuration.history_length;
                let mut subscription = self.send(caller, *request, is_v03).await?;
                let task = subscription.take_snapshot().with_history(history_length);
                return Ok(Answer::Stream(starting_with(
                    Event::Task(task),
                    events(subscription),
                )));
            }
            Operation::Subscribe(request) => {
                let resumption = self.resumption();
                let mut subscription = self.subscribe(&caller, &request.id).await?;
                let task = subscription.take_snapshot();
                let rest = match task.status.state {
                    TaskState::InputRequired => stream::once(resumption(task.clone()))
                        .flat_map(resumed_events)
                        .boxed(),
                    state if state.is_terminal() => {
                        return Err(ErrorKind::UnsupportedOperation
                            .because(format!("the task is already {}; use GetTask", state.word())));
                    }
                    _ => events(subscription),
                };
                let first = Event::Task(task.with_history(request.history_length));
                return Ok(Answer::Stream(starting_with(first, rest)));
            }
            Operation::Get(request) => {
                Payload::Task(self.get(&caller, &request.id, request.history_length).await?)
            }
            Operation::List(request) => Payload::List(self.list(&caller, request).await?),
            Operation::Cancel(request) => Payload::Task(self.cancel(&caller, &request.id).await?),
            Operation::AddPush(config) => {
                Payload::Push(self.add_push(&caller, PushTarget { config, is_v03 }).await?)
            }
            Operation::GetPush(PushRequest { task_id, id }) => {
                // 0.3 may ask without an id.
                let found = self
                    .pushes(&caller, &task_id)
                    .await?
                    .into_iter()
                    .find(|config| config.id == id || id.is_empty());
                Payload::Push(found.ok_or_else(|| {
                    ErrorKind::TaskNotFound.because("the task has no such push configuration")
                })?)
            }
            Operation::ListPushes(request) => Payload::Pushes {
                configs: self.pushes(&caller, &request.task_id).await?,
                next_page_token: String::new(),
            },
            Operation::DeletePush(request) => self
                .delete_push(&caller, &request.task_id, &request.id)
                .await
                .map(|()| Payload::Empty {})?,
            Operation::ExtendedCard => {
                return Err(ErrorKind::UnsupportedOperation.because("this agent has no extended card"));
            }
        };
        Ok(Answer::Once(std::future::ready(Ok(payload)).boxed()))
    }
}

fn starting_with(first: Event, rest: Events) -> Events {
    stream::iter([Ok(vec![first])]).chain(rest).boxed()
}

fn events(subscription: Subscription) -> Events {
    stream::unfold(subscription, async |mut subscription| {
        Some((subscription.next().await?, subscription))
    })
    .boxed()
}

fn resumed_events(subscription: Option<Subscription>) -> Events {
    let Some(mut subscription) = subscription else {
        return stream::empty().boxed();
    };
    let task = subscription.take_snapshot();
    let working = a2a::StatusUpdate {
        metadata: Default::default(),
        ..task.status_update()
    };
    starting_with(Event::StatusUpdate(working), events(subscription))
}
