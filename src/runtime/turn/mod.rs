//! One turn, from a message to an ending: a terminal state or a pause. It alternates between asking the model and
//! running a round of tools, or leaves both to a `container`.

mod activity;
mod budget;
mod container;
mod context;
mod ending;
mod journal;
mod model;
mod outcome;
mod question;
mod round;
pub(super) mod start;
mod state;
#[cfg(test)]
mod tests;
mod tools;
mod trace;

use std::sync::Arc;

use self::{
    context::TurnContext,
    journal::{Acceptance, Journal},
    model::ModelCaller,
    outcome::{Abort, TurnOutcome},
    tools::ToolRunner,
};
use super::{
    running::Registration,
    stream::{Halt, TaskStream},
};
use crate::{
    a2a::{SendRequest, extensions::Reason},
    metering::Meter,
    store::PushTarget,
};

pub(super) struct Turn {
    context: Arc<TurnContext>,
    journal: Journal,
    meter: Arc<Meter>,
    models: ModelCaller,
    registration: Registration,
    /// How it ends, if that is known before it begins.
    verdict: Option<TurnOutcome>,
    /// What a container is sent, less the message.
    forwarded: Option<Box<SendRequest>>,
}

impl Turn {
    fn new(context: Arc<TurnContext>, journal: Journal, meter: Meter, registration: Registration) -> Self {
        Self {
            models: ModelCaller::new(context.clone()),
            context,
            journal,
            meter: Arc::new(meter),
            registration,
            verdict: None,
            forwarded: None,
        }
    }

    pub fn stream(&self) -> &Arc<TaskStream> {
        self.registration.stream()
    }

    /// Makes it end at once as a failure, with what the task has spent.
    pub fn doom(&mut self, reason: Reason, why: &str) {
        self.verdict = Some(TurnOutcome::failed(reason, why));
    }

    /// The turn's first commit will also store `push`.
    pub fn await_acceptance(&mut self, push: Option<PushTarget>) -> Acceptance {
        self.journal.await_acceptance(push)
    }

    /// Runs to an ending, whether or not the caller stays.
    pub async fn run(mut self) {
        if let Some(container) = self.context.services().container.clone() {
            return Box::pin(container::run(&container, self)).await;
        }
        let outcome = match self.converse().await {
            Ok(outcome) | Err(Abort::Ends(outcome)) => outcome,
            Err(Abort::Refused(error)) => return self.journal.tell_caller(Err(error)),
        };
        if !self.journal.is_on_record()
            && let Err(Abort::Refused(error)) = self.meter.flush(&mut self.journal).await
        {
            return self.journal.tell_caller(Err(error));
        }
        if outcome == TurnOutcome::HandedOver {
            return Box::pin(ending::hand_over(&self.context, self.journal, &self.meter)).await;
        }
        if matches!(outcome, TurnOutcome::Over { .. }) && !self.journal.state().round.is_empty() {
            ToolRunner::new(&self.context, &mut self.journal, &self.meter)
                .abandon_round()
                .await;
        }
        let Self {
            context,
            mut journal,
            meter,
            models,
            registration,
            ..
        } = self;
        let late_call = models.into_late_call();
        let number = late_call.as_ref().map(|call| call.permit().call().number);
        let is_stored = ending::end(&context, &mut journal, &meter, &outcome, number.as_slice()).await;
        drop(registration);
        if is_stored && let Some(call) = late_call {
            Box::pin(ending::read_to_end(&context, journal, &meter, &outcome, call)).await;
        }
    }

    async fn converse(&mut self) -> Result<TurnOutcome, Abort> {
        if let Some(outcome) = self.verdict.take().or_else(|| self.early_end()) {
            return Ok(outcome);
        }
        loop {
            if !self.journal.state().round.is_empty() {
                self.check_drain()?;
                let mut tools = ToolRunner::new(&self.context, &mut self.journal, &self.meter);
                if let Some(pause) = tools.run_round(self.models.current()?).await? {
                    return Ok(pause);
                }
            }
            self.check_drain()?;
            if let Some(outcome) = self.models.call_model(&mut self.journal, &self.meter).await? {
                return Ok(outcome);
            }
            if let Err(shortfall) =
                budget::check_next_call(&self.journal, &self.meter, self.models.current()?).await
            {
                return Ok(budget::exceeded(&self.meter, shortfall));
            }
        }
    }

    /// Between a call and its tools, and between those and the next call, nothing is lost by changing hands.
    fn check_drain(&self) -> Result<(), Halt> {
        if self.journal.is_on_record() && self.context.services().running.is_handing_over() {
            return Err(Halt::HandOver);
        }
        Ok(())
    }

    /// Why the turn ends before it begins, if it does.
    fn early_end(&self) -> Option<TurnOutcome> {
        match (self.journal.damage(), self.stream().pending_halt()) {
            (Some(why), None | Some(Halt::Shutdown | Halt::HandOver)) => Some(TurnOutcome::failed(
                Reason::Interrupted,
                format!("the task's checkpoint cannot be read: {why:.200}"),
            )),
            (_, Some(halt)) => Some(TurnOutcome::halted(halt)),
            // The pod that has the image is on its way.
            (None, None)
                if self.context.config().bundle.container.is_some()
                    && self.context.services().container.is_none() =>
            {
                Some(TurnOutcome::failed(
                    Reason::NotConfigured,
                    "the agent's container is not running yet; try again",
                ))
            }
            (None, None) if self.journal.is_on_record() => {
                start::obstacle_to_resuming(self.context.config(), self.journal.state())
            }
            (None, None) => start::obstacle(self.context.config(), self.journal.state()),
        }
    }
}
