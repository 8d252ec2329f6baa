//! Asks the model for its next step, with every call on record before it is sent.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    live::Halt,
    retries::Retries,
    turn::{Exit, Turn},
    verdict::Verdict,
};
use crate::{
    accounting::{Call, Reservation},
    conversation::{self, Fitted, Message, Replay},
    model::{Failure, FailureKind, Finished, Model, Origin, RawCall, Request, Response, Stop},
    tools::Offer,
};

const USAGE_WAIT: Duration = Duration::from_secs(1);

/// What one call gave.
pub(super) struct Said {
    /// An error if the turn was interrupted.
    pub response: Result<Response, Verdict>,
    pub text: String,
    pub calls: Vec<RawCall>,
    pub replay: Option<Replay>,
    pub call: Call,
    pub estimated_input: u64,
    pub lowered_by: Option<String>,
}

impl Said {
    /// A failure after which the question may be asked again. Text that a client has seen cannot be
    /// taken back.
    fn clean_failure(&self) -> Option<&Failure> {
        self.response.as_ref().ok()?.as_ref().err().filter(|_| self.text.is_empty())
    }
}

impl Turn {
    /// Returns when the model wants tools, having put them in the round.
    pub async fn think(&mut self) -> Result<(), Exit> {
        let offer = self.runtime.config().tools.offer().await;
        let mut said = loop {
            let model = self.model().cloned().ok_or(Verdict::halted(Halt::Shutdown))?;
            let said = self.ask(&model, &offer).await?;
            if said.clean_failure().is_none_or(|failure| failure.kind == FailureKind::Filtered)
                || !self.fall_back()
            {
                break said;
            }
        };
        match &said.response {
            Ok(Ok(Stop::Finished | Stop::ToolUse)) => {}
            // However whole the last call of a cut response looks, it may not be.
            Ok(Ok(Stop::OutputLimit)) => drop(said.calls.pop()),
            _ => said.calls.clear(),
        }
        let verdict = said.response.clone().map_or_else(
            |verdict| verdict,
            |response| Verdict::of(response, &said.call, said.lowered_by.as_deref()),
        );
        self.remember(said, &offer);
        if self.work.round.is_empty() {
            return Err(self.check_output(verdict).into());
        }
        self.can_afford_next_call().await.map_err(|why| self.out_of_budget(why).into())
    }

    pub fn model(&self) -> Option<&Arc<Model>> {
        self.config.models().nth(self.model_index)
    }

    /// Moves on, for the rest of the turn, to the next model that can read the files which this one
    /// can, and be held to the budget.
    fn fall_back(&mut self) -> bool {
        let files = || {
            self.messages.iter().flat_map(|message| match message {
                Message::User { files, .. } => files.as_slice(),
                _ => &[],
            })
        };
        let will_do = |next: &Model| {
            files().all(|file| next.spec.takes(file) || self.model().is_some_and(|now| !now.spec.takes(file)))
                && !self.escapes_cost_limit(&next.spec)
        };
        let mut later = self.config.models().enumerate().skip(self.model_index + 1);
        let Some((index, model)) = later.find(|(_, model)| will_do(model)) else { return false };
        tracing::warn!(task = self.task_id(), model = &*model.spec.model, "falling back");
        drop(later);
        self.model_index = index;
        true
    }

    /// Calls one model until it answers, or its retries are spent.
    async fn ask(&mut self, model: &Model, offer: &Offer) -> Result<Said, Exit> {
        let fixed_tokens = self.config.fixed_tokens(model, offer);
        let (mut room, mut retries) = (model.window.input_room(), Retries::new(model.spec.max_retries.0));
        let mut too_long: Option<Said> = None;
        loop {
            let fitted = conversation::fit(&model.spec.model, fixed_tokens, &self.messages, room);
            let input_tokens = fitted.input_tokens;
            if let Some(refused) =
                too_long.take_if(|refused| fitted.estimated_tokens >= refused.estimated_input)
            {
                return Ok(refused);
            }
            let reservation = self.reserve(input_tokens, model.window.output_room(input_tokens)).await?;
            let said = self.call(model, offer, fitted, reservation).await;
            self.calls.push(said.call.clone());
            (self.has_unsettled_call, self.room) = (true, Default::default());

            let Some(failure) = said.clean_failure() else {
                model.window.note_fit(said.call.spent.spend.tokens.input_tokens, too_long.map(|_| room));
                return Ok(said);
            };
            let Some(wait) = retries.wait(failure) else { return Ok(said) };
            if failure.kind == FailureKind::ContextOverflow {
                room = model.window.room_after_refusal(input_tokens.min(room), &failure.message);
                too_long = Some(said);
            }
            // The failed call is settled first, or a crash during the wait would count it as unreported.
            self.commit(None).await?;
            tokio::select! {
                verdict = self.interruption() => return Err(verdict.into()),
                () = sleep(wait) => {}
            }
        }
    }

    /// Makes the call and settles it, however it ends.
    async fn call(
        &self,
        model: &Model,
        offer: &Offer,
        fitted: Fitted,
        Reservation { mut call, max_tokens, lowered_by }: Reservation,
    ) -> Said {
        let bundle = &self.config.bundle;
        let request = Request {
            system: &self.config.prompt,
            tools: &offer.definitions,
            messages: fitted.trimmed.as_ref().unwrap_or(&self.messages),
            output_schema: bundle.output_schema.as_ref(),
            max_tokens,
            origin: Origin {
                namespace: &bundle.namespace,
                agent: &bundle.name,
                task_id: self.task_id(),
                call_number: call.number,
            },
        };
        let (mut attempt, mut text) = (model.attempt(&request), String::new());
        let on_text = |chunk: &str| {
            self.live.append(chunk, text.is_empty());
            text.push_str(chunk);
        };
        let response = tokio::select! {
            biased;
            verdict = self.interruption() => Err(verdict),
            response = attempt.run(on_text) => Ok(response),
        };
        match &response {
            Err(_) => attempt.await_usage(USAGE_WAIT).await,
            Ok(Err(failure)) => {
                tracing::warn!(task = self.task_id(), error = failure.message, "a model call failed")
            }
            Ok(Ok(_)) => {}
        }
        let Finished { bill, calls, replay } = attempt.finish();
        call.settle(bill, model.spec.pricing.as_ref(), self.currency().map(String::as_str));
        self.trace_call(&model.spec, &call, max_tokens, &response);
        Said { response, text, calls, replay, call, estimated_input: fitted.estimated_tokens, lowered_by }
    }
}
