//! The ways in which a turn begins.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{
    Turn, activity, budget,
    context::TurnContext,
    journal::{Found, History, Journal},
    outcome::TurnOutcome,
    question,
    state::TurnState,
    trace::TurnTrace,
};
use crate::{
    a2a::{
        Error, ErrorKind, Message, SendRequest, Task, TaskState, TaskStatus, budget::Budget,
        extensions::Reason, hitl::Response,
    },
    accounting::Outcome,
    conversation,
    memory::{MEMORY, Need, SMALL_BYTES},
    metering::{Limits, Meter},
    runtime::{
        caller::Caller,
        config::Config,
        now,
        running::Registration,
        services::Services,
        stream::{Halt, TaskStream},
    },
    store::{self, Acquisition, Conversation, Saved, StoredTask},
};

/// The most delegations that may lie above a task.
const DEPTH_MAX: u64 = 8;

/// What a request's metadata says.
#[derive(Default)]
pub struct Terms {
    pub budget: Option<Budget>,
    pub depth: u64,
    pub trace_parent: Option<String>,
    pub on_behalf_of: Option<String>,
    /// For a container: the request, less its message.
    pub forwarded: Option<Box<SendRequest>>,
}

pub async fn new_task(
    services: &Arc<Services>,
    caller: &Caller,
    mut message: Message,
    request_key: Option<String>,
    terms: Terms,
) -> Result<Turn, Error> {
    let new_id = || uuid::Uuid::now_v7().to_string();
    // A container is given the message as it is, and keeps its own conversations.
    let has_loop = services.container.is_none();
    let asked = has_loop
        .then(|| question::from_parts(&message.parts, Some(services.config().first_model())))
        .transpose()?;
    let mut earlier = Conversation::default();
    if message.context_id.is_empty() {
        message.context_id = new_id();
    } else if has_loop {
        earlier = services
            .store
            .conversation(
                caller.name(),
                &message.context_id,
                services.config().window_tokens(),
            )
            .await?;
    }
    message.task_id = new_id();
    let task = Task {
        id: message.task_id.clone(),
        context_id: message.context_id.clone(),
        status: working(),
        history: vec![message],
        ..Task::default()
    };
    let stored = StoredTask {
        caller: caller.name().into(),
        task,
    };

    let mut draft = Draft::register(
        services,
        stored.clone(),
        History::new(earlier.messages, Vec::from_iter(asked)),
    )?;
    draft.state = TurnState {
        depth: terms.depth,
        on_behalf_of: terms.on_behalf_of,
        shown_messages: 1,
        ..TurnState::default()
    };
    draft.state.degraded.trimmed_history = earlier.is_cut;
    draft.acquisition = Some(Acquisition::New(stored, request_key));
    draft.admit(terms.budget)?;
    Ok(Turn {
        forwarded: terms.forwarded,
        ..draft.into_turn(terms.trace_parent.as_deref())
    })
}

/// A turn that goes on from a pause with `reply`. On an error the task stays paused.
pub async fn reply(
    services: &Arc<Services>,
    caller: &Caller,
    saved: Saved,
    mut reply: Message,
    terms: Terms,
) -> Result<Turn, Error> {
    let StoredTask { caller: owner, task } = &saved.stored;
    let earlier = services
        .store
        .conversation(owner, &task.context_id, services.config().window_tokens())
        .await?;
    reply.context_id.clone_from(&task.context_id);
    let mut draft = Draft::of_pause(services, saved, earlier, Some(reply.clone()))?;
    if draft.found.damage.is_some() {
        return Ok(draft.into_turn(None));
    }
    let response = match (
        draft.state.round.request(),
        &draft.state.image_task,
        &services.container,
    ) {
        (Some(request), _, None) => Some(request.reply_in(&reply)?),
        (_, Some(_), Some(_)) => None,
        _ => {
            let why = "the task was paused before the Agent gained or lost its container; cancel it";
            return Err(ErrorKind::UnsupportedOperation.because(why));
        }
    };
    if let Some(TurnOutcome::Over {
        why: Some((_, why)), ..
    }) = obstacle(&draft.config, &draft.state)
    {
        return Err(ErrorKind::UnsupportedOperation.because(format!("the task stays paused: {why}")));
    }
    draft.admit(terms.budget)?;
    let Some(response) = response else {
        return Ok(Turn {
            forwarded: terms.forwarded,
            ..draft.into_turn(terms.trace_parent.as_deref())
        });
    };
    let by = match terms.on_behalf_of {
        Some(origin) => format!("{} for {origin}", caller.name()),
        None => caller.name().into(),
    };
    let decisions =
        matches!(response, Response::Approvals { .. }).then(|| response.text().replace('\n', " "));
    let moved = draft.state.round.answer(response, &by);

    let turn = draft.into_turn(terms.trace_parent.as_deref());
    if let Some(model) = &turn.context.config().model
        && let Err(why) = budget::check_next_call(&turn.journal, &turn.meter, model).await
    {
        return Err(ErrorKind::BudgetExceeded.because(format!(
            "the task stays paused: {why}. Raise that budget, reply with a new one, or cancel the task"
        )));
    }
    tracing::info!(
        task = turn.context.task_id(),
        by,
        decisions,
        "a pause was answered"
    );
    for result in moved
        .into_iter()
        .filter_map(|index| turn.journal.state().round[index].result())
    {
        turn.stream().show(activity::result(&result, None));
    }
    Ok(turn)
}

/// A turn that takes a task out of its pause, only to cancel it.
pub fn cancellation(services: &Arc<Services>, saved: Saved) -> Result<Turn, Error> {
    let turn = Draft::of_pause(services, saved, Conversation::default(), None)?.into_turn(None);
    turn.stream().halt(Halt::Cancel);
    Ok(turn)
}

/// A turn that goes on from the last checkpoint of one that another runtime began. `opened_at` is the store's opening at
/// which it was adopted.
pub fn resumption(
    services: &Arc<Services>,
    saved: Saved,
    earlier: Conversation,
    opened_at: Timestamp,
) -> Result<Turn, Error> {
    let began_at = saved.stored.task.status.timestamp;
    let mut draft = Draft::of_saved(services, saved, earlier)?;
    draft.found.uncleared_opening = Some(opened_at);
    draft.ran_elsewhere = Duration::try_from(now().duration_since(began_at)).unwrap_or_default();
    activity::replay(draft.registration.stream(), draft.history.own(), &draft.state);
    Ok(draft.into_turn(None))
}

/// It is too late to reject a task that has begun.
pub(super) fn obstacle_to_resuming(config: &Config, state: &TurnState) -> Option<TurnOutcome> {
    Some(match obstacle(config, state)? {
        _ if config.bundle.suspend => TurnOutcome::halted(Halt::Suspend),
        TurnOutcome::Over { why, .. } => TurnOutcome::Over {
            outcome: Outcome::Failed,
            why,
        },
        other => other,
    })
}

/// Why the agent cannot run this task, if it cannot.
pub(super) fn obstacle(config: &Config, state: &TurnState) -> Option<TurnOutcome> {
    let rejected = |reason, why: String| Some(TurnOutcome::new(Outcome::Rejected, reason, why));
    if config.bundle.suspend {
        return rejected(Reason::Suspended, "the agent is suspended".into());
    }
    if config.model.is_none() {
        let problem = config
            .problem
            .as_ref()
            .map(|problem| problem.kind.reason().to_string())
            .unwrap_or_default();
        return rejected(
            Reason::NotConfigured,
            format!("the agent cannot use its model ({problem}); its Ready condition names the remedy"),
        );
    }
    if state.depth > DEPTH_MAX {
        return rejected(
            Reason::DepthExceeded,
            format!(
                "delegation is more than {DEPTH_MAX} levels deep; agents may be calling each other in a circle"
            ),
        );
    }
    None
}

fn working() -> TaskStatus {
    TaskStatus {
        state: TaskState::Working,
        message: None,
        timestamp: now(),
    }
}

/// A turn that is registered as running, and whose terms are not fixed yet.
struct Draft {
    services: Arc<Services>,
    registration: Registration,
    config: Arc<Config>,
    history: History,
    state: TurnState,
    found: Found,
    meter: Meter,
    acquisition: Option<Acquisition>,
    ran_elsewhere: Duration,
}

impl Draft {
    fn register(services: &Arc<Services>, stored: StoredTask, history: History) -> Result<Self, Error> {
        let registration = services.running.register(&TaskStream::new(stored))?;
        Ok(Self {
            // Read after registering, so that a suspension either finds the turn or is found by it.
            config: services.config(),
            services: services.clone(),
            registration,
            history,
            state: TurnState::default(),
            found: Found::default(),
            meter: Meter::new(services.ledger.clone()),
            acquisition: None,
            ran_elsewhere: Duration::ZERO,
        })
    }

    fn of_pause(
        services: &Arc<Services>,
        mut saved: Saved,
        earlier: Conversation,
        reply: Option<Message>,
    ) -> Result<Self, Error> {
        let task = &mut saved.stored.task;
        let pause = std::mem::replace(&mut task.status, working());
        task.history.extend(pause.message.into_iter().chain(reply));
        let mut stored = saved.stored.clone();
        saved.results.leave_out_of(&mut stored.task);
        let mut draft = Self::of_saved(services, saved, earlier)?;
        draft.acquisition = Some(Acquisition::Paused(stored, pause.timestamp));
        Ok(draft)
    }

    fn of_saved(services: &Arc<Services>, saved: Saved, earlier: Conversation) -> Result<Self, Error> {
        let Saved {
            stored,
            work,
            mut messages,
            results,
            calls,
            booked_calls,
            damage,
            ..
        } = saved;
        let found = Found {
            saved_messages: messages.len(),
            saved_results: results.call_ids().cloned().collect(),
            has_checkpoint: work.is_some(),
            uncleared_opening: None,
            damage,
        };
        if messages.is_empty()
            && let Some(first) = stored.task.history.first()
        {
            messages.extend(question::from_parts(&first.parts, None).ok());
        }
        let mut draft = Self::register(services, stored, History::new(earlier.messages, messages))?;
        draft.found = found;
        match work.as_deref().map(store::from_stored_json) {
            Some(Ok(state)) => draft.state = state,
            Some(Err(error)) => draft.found.damage = Some(error.to_string()),
            None => {}
        }
        draft
            .state
            .round
            .texts_mut()
            .for_each(|(call_id, text)| results.restore(call_id, text));
        draft.state.degraded.trimmed_history |= earlier.is_cut;
        draft.meter = Meter::resume(
            services.ledger.clone(),
            calls,
            booked_calls.max(draft.state.booked_calls),
        );
        Ok(draft)
    }

    /// A request's budget is what remains from this moment, and replaces any earlier one.
    fn admit(&mut self, budget: Option<Budget>) -> Result<(), Error> {
        // Others may have come while the conversation was being read.
        self.services.check_capacity(1)?;
        let bytes: usize = self.history.all().iter().map(conversation::Message::bytes).sum();
        if bytes >= SMALL_BYTES && !MEMORY.has_room(Need::NewWork, 0) {
            let why = "the agent has too little memory left for this conversation; try again, or raise its memory limit";
            return Err(ErrorKind::Unavailable.because(why));
        }
        let bundle = &self.config.bundle;
        self.config
            .check_carryover(&self.services.store.id())
            .map_err(|why| ErrorKind::Unavailable.because(why))?;
        let Some(budget) = budget else { return Ok(()) };
        budget::check_callers(&budget, &self.config)?;
        let limits = Limits {
            delegated: self.state.children(),
            unattributed: self.state.unattributed,
            ..Limits::of(bundle, self.config.first_model().pricing.as_ref())
        };
        self.state.allowance = budget.cap.after(self.meter.incurred(&limits).charged);
        self.state.deadline = budget.deadline;
        Ok(())
    }

    /// A turn whose request names no parent goes on in the trace of the task's last.
    fn into_turn(self, trace_parent: Option<&str>) -> Turn {
        let Self {
            services,
            registration,
            config,
            history,
            mut state,
            found,
            meter,
            acquisition,
            ran_elsewhere,
        } = self;
        let stream = registration.stream().clone();
        let trace = TurnTrace::begin(
            &config,
            &stream.started().task,
            [trace_parent, state.trace.as_deref()],
        );
        state.trace = trace.trace_parent();
        let context = Arc::new(TurnContext::new(
            services,
            config,
            stream,
            trace,
            &state,
            ran_elsewhere,
        ));
        let journal = Journal::new(context.clone(), history, state, found, acquisition);
        Turn::new(context, journal, meter, registration)
    }
}
