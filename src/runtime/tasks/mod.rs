//! What callers ask of a task: to start or resume it, to read, follow or cancel it, and to be told of its ending.

mod admission;
mod listing;
mod mirror;
mod push;
mod recovery;
mod replicas;
mod retention;

use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::sync::broadcast;

use super::{
    caller::Caller,
    services::Services,
    stream::{Halt, Subscription, TaskStream},
    turn::{Turn, start},
};
use crate::{
    a2a::{Error, ErrorKind, ListRequest, ListResponse, Message, PushConfig, SendRequest, Task, TaskState},
    metering::Phase,
    store::{PushTarget, Saved, Signal, StoreError},
};

const RESUMPTIONS_QUEUED_MAX: usize = 256;

#[derive(Clone)]
pub struct TaskService {
    services: Arc<Services>,
    /// Each turn that takes up a paused task.
    resumed: broadcast::Sender<Arc<TaskStream>>,
}

impl TaskService {
    /// Resumes what the last process left, and starts the work that no caller asks for.
    pub(super) async fn start(services: Arc<Services>) -> Self {
        if services.store.is_shared() {
            tokio::spawn(replicas::heartbeat(Arc::downgrade(&services)));
        }
        recovery::start(&services).await;
        tokio::spawn(push::deliver_pushes(Arc::downgrade(&services)));
        tokio::spawn(retention::expire_tasks(Arc::downgrade(&services)));
        Self {
            services,
            resumed: broadcast::Sender::new(RESUMPTIONS_QUEUED_MAX),
        }
    }

    /// Starts a task, or answers a paused one. The turn runs to its end whether or not the caller stays.
    /// A message that was sent before gets the task that it led to, and costs nothing.
    pub async fn send(
        &self,
        caller: Caller,
        request: SendRequest,
        is_v03: bool,
    ) -> Result<Subscription, Error> {
        let has_container = self.services.container.is_some();
        let terms = admission::check(&request, has_container)?;
        let SendRequest {
            message,
            configuration,
            ..
        } = request;
        let push = configuration
            .task_push_notification_config
            .map(|config| push::admit(&self.services.config(), PushTarget { config, is_v03 }))
            .transpose()?;
        self.services.check_capacity(0)?;
        let turn = if message.task_id.is_empty() {
            let key = admission::request_key(&caller, &message);
            match (
                start::new_task(&self.services, &caller, message, key.clone(), terms).await,
                key,
            ) {
                // A retry may come after its budget's deadline, or after the model has changed.
                (Err(_), Some(key)) if let Some(id) = self.services.store.requested(&key).await? => {
                    return self.repeat(&caller, &id, push).await;
                }
                (turn, _) => turn?,
            }
        } else {
            let saved = self.saved(&caller, &message.task_id).await?;
            let is_same = |old: &Message| {
                (&old.message_id, &old.parts, &old.metadata)
                    == (&message.message_id, &message.parts, &message.metadata)
            };
            if saved.stored.task.history.iter().skip(1).any(is_same) {
                return self.repeat(&caller, &message.task_id, push).await;
            }
            admission::check_continuation(&saved.stored.task, &message, has_container)?;
            start::reply(&self.services, &caller, saved, message, terms).await?
        };
        match self.launch(turn, push.clone()).await? {
            Err(StoreError::Repeated(id)) => self.repeat(&caller, &id, push).await,
            outcome => Ok(outcome?),
        }
    }

    /// Stops the task's model call, tools and children, and waits briefly for their bills.
    pub async fn cancel(&self, caller: &Caller, id: &str) -> Result<Task, Error> {
        loop {
            let mut turn = match self.running(caller, id) {
                Some(stream) => {
                    stream.halt(Halt::Cancel);
                    stream.subscribe()
                }
                None => {
                    let saved = self.saved(caller, id).await?;
                    match saved.stored.task.status.state {
                        // A reply or another cancel has come in between.
                        _ if self.running(caller, id).is_some() => continue,
                        TaskState::Working => {
                            self.services.store.signal(id, Signal::Cancel).await?;
                            // It may have been resumed meanwhile.
                            if self.running(caller, id).is_some() {
                                continue;
                            }
                            mirror::follow(&self.services, saved.stored.task)
                        }
                        TaskState::InputRequired => {
                            match self
                                .launch(start::cancellation(&self.services, saved)?, None)
                                .await?
                            {
                                Err(StoreError::NotOwner) => continue,
                                launched => launched?,
                            }
                        }
                        state => {
                            return Err(ErrorKind::TaskNotCancelable
                                .because(format!("the task is already {}", state.word())));
                        }
                    }
                }
            };
            // The turn may have ended another way first, which the next look will show.
            match turn.ending().await {
                Ok(task) if task.status.state == TaskState::Canceled => return Ok(task),
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                _ => {}
            }
        }
    }

    /// The task as it stands, and its events from then on.
    pub async fn subscribe(&self, caller: &Caller, id: &str) -> Result<Subscription, Error> {
        if let Some(stream) = self.running(caller, id) {
            return Ok(stream.subscribe());
        }
        let task = self.get(caller, id, None).await?;
        Ok(match (task.status.state, self.running(caller, id)) {
            (TaskState::Working, Some(stream)) => stream.subscribe(),
            (TaskState::Working, None) => mirror::follow(&self.services, task),
            _ => Subscription::at_rest(task),
        })
    }

    /// Gives the turn that takes up a paused task. On this replica it counts from this call.
    pub fn resumption(&self) -> impl FnOnce(Task) -> BoxFuture<'static, Option<Subscription>> + use<> {
        let services = self.services.clone();
        let mut resumed = self.resumed.subscribe();
        let mut changes = services.ledger.changes().subscribe();
        move |paused| {
            if services.store.is_shared() {
                return Box::pin(mirror::follow_resumption(services, paused));
            }
            Box::pin(async move {
                loop {
                    let stream = tokio::select! {
                        stream = resumed.recv() => stream.ok()?,
                        _ = changes.wait_for(|phase| *phase == Phase::Stopped) => return None,
                    };
                    if stream.task_id() == paused.id {
                        return Some(stream.subscribe_from_start());
                    }
                }
            })
        }
    }

    /// Another caller's task is not found.
    pub async fn get(&self, caller: &Caller, id: &str, history_length: Option<usize>) -> Result<Task, Error> {
        // Another replica may have taken the task over, which only the store knows.
        if let Some(stream) = self
            .running(caller, id)
            .filter(|_| !self.services.store.is_shared())
        {
            return Ok(stream.snapshot_with_spend().with_history(history_length));
        }
        let stored = self
            .services
            .store
            .task(id, history_length)
            .await?
            .filter(|stored| caller.sees(&stored.caller));
        let task = stored
            .ok_or_else(|| ErrorKind::TaskNotFound.because("task not found"))?
            .task;
        let stream = self
            .running(caller, id)
            .filter(|_| task.status.state == TaskState::Working);
        Ok(stream.map_or(task, |stream| {
            stream.snapshot_with_spend().with_history(history_length)
        }))
    }

    /// Whose task it is. Another caller's is not found.
    pub async fn caller_of(&self, asker: &Caller, id: &str) -> Result<Option<String>, Error> {
        Ok(self
            .services
            .store
            .caller(id)
            .await?
            .filter(|caller| asker.sees(caller)))
    }

    pub async fn list(&self, caller: &Caller, request: ListRequest) -> Result<ListResponse, Error> {
        listing::list(&self.services.store, caller, request).await
    }

    pub async fn add_push(&self, caller: &Caller, target: PushTarget) -> Result<PushConfig, Error> {
        let target = push::admit(&self.services.config(), target)?;
        self.get(caller, &target.config.task_id, Some(0)).await?;
        self.services.store.put_push(target.clone()).await?;
        self.services.ledger.changes().announce();
        Ok(target.config)
    }

    pub async fn pushes(&self, caller: &Caller, task_id: &str) -> Result<Vec<PushConfig>, Error> {
        self.services
            .config()
            .bundle
            .push_notifications
            .as_ref()
            .ok_or_else(push::not_supported)?;
        self.get(caller, task_id, Some(0)).await?;
        Ok(self.services.store.pushes(task_id).await?)
    }

    pub async fn delete_push(&self, caller: &Caller, task_id: &str, id: &str) -> Result<(), Error> {
        self.pushes(caller, task_id).await?;
        Ok(self.services.store.delete_push(task_id, id).await?)
    }

    /// The task's stream, if this process is running it and the caller may see it.
    fn running(&self, caller: &Caller, id: &str) -> Option<Arc<TaskStream>> {
        self.services
            .running
            .get(id)
            .filter(|stream| caller.sees(stream.caller()))
    }

    /// Returns once the turn is on record, or the store has refused it.
    async fn launch(
        &self,
        mut turn: Turn,
        mut push: Option<PushTarget>,
    ) -> Result<Result<Subscription, StoreError>, Error> {
        if self.services.running.is_draining() {
            return Err(shutting_down());
        }
        let stream = turn.stream().clone();
        if let Some(target) = &mut push {
            target.config.task_id = stream.task_id().into();
        }
        let acceptance = turn.await_acceptance(push);
        let subscription = stream.subscribe_from_start();
        self.services
            .running
            .spawn(recovery::supervise(self.services.clone(), turn));
        let accepted = acceptance
            .await
            .map_err(|_| ErrorKind::Internal.because("the task could not be started"))?;
        let is_resumption = stream.started().task.history.len() > 1;
        if accepted.is_ok() && is_resumption {
            let _ = self.resumed.send(stream);
        }
        Ok(accepted.map(|()| subscription))
    }

    /// Answers a retry with the task, wherever it has got to.
    async fn repeat(
        &self,
        caller: &Caller,
        id: &str,
        push: Option<PushTarget>,
    ) -> Result<Subscription, Error> {
        if let Some(mut target) = push
            && !self
                .pushes(caller, id)
                .await?
                .iter()
                .any(|known| known.id == target.config.id)
        {
            target.config.task_id = id.into();
            self.add_push(caller, target).await?;
        }
        self.subscribe(caller, id).await
    }

    async fn saved(&self, caller: &Caller, id: &str) -> Result<Saved, Error> {
        let saved = self
            .services
            .store
            .saved(id)
            .await?
            .filter(|saved| caller.sees(&saved.stored.caller));
        saved.ok_or_else(|| ErrorKind::TaskNotFound.because("task not found"))
    }
}

fn shutting_down() -> Error {
    ErrorKind::Unavailable.because("the agent is shutting down; try again")
}
