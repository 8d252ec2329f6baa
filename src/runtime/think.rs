//! Asks the model for its next step, with every call on record before it is sent.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    activity,
    live::Halt,
    turn::{Exit, Turn},
    verdict::Verdict,
    work::{Stage, ToolStep},
};
use crate::{
    accounting::{Call, Reservation},
    conversation::{self, Measured, Message, ToolCall},
    http::retry::backoff,
    model::{Attempt, Model, RawCall, Request, Response, Retry, Stop},
    tools::Offer,
};

const USAGE_WAIT: Duration = Duration::from_secs(1);
/// A provider that asks for a longer wait than this fails the task instead.
const RETRY_WAIT_MAX: Duration = Duration::from_secs(60);
/// How often a request that is too long is tried again, shorter each time.
const SHRINKS_MAX: u32 = 8;

/// What one call gave.
struct Said {
    /// An error if the turn was interrupted.
    response: Result<Response, Verdict>,
    text: String,
    calls: Vec<RawCall>,
}

impl Turn {
    /// Returns when the model wants tools, having put them in the round.
    pub async fn think(&mut self) -> Result<(), Exit> {
        let config = self.config.clone();
        let model = config.model.as_deref().ok_or(Verdict::halted(Halt::Shutdown))?;
        let offer = self.runtime.config().tools.offer().await;
        let fixed_tokens = config.fixed_tokens(model, &offer);
        let (mut room, mut retries) = (model.input_room(), Retries::new(model.spec.max_retries.0));
        let mut refused_size = None;
        loop {
            let fitted = conversation::fit(&model.spec.model, fixed_tokens, &self.messages, room);
            let (input_tokens, estimated_tokens) = (fitted.input_tokens, fitted.estimated_tokens);
            let trimmed = fitted.into_trimmed();
            if let Some((_, failure)) = refused_size.take_if(|(size, _)| estimated_tokens >= *size) {
                return Err(Exit::Verdict(failure));
            }
            let plan = self
                .plan(input_tokens, model.output_room(input_tokens))
                .map_err(|why| self.out_of_budget(why))?;
            let reserved = self.commit(Some(plan)).await?.ok_or(Verdict::halted(Halt::Shutdown))?;
            let Reservation { mut call, max_tokens, lowered_by } =
                reserved.map_err(|why| self.out_of_budget(why))?;

            let messages = trimmed.messages(&self.messages);
            let request = Request {
                system: &config.bundle.system_message,
                tools: &offer.definitions,
                messages,
                max_tokens,
            };
            let Said { response, text, mut calls } =
                self.call(model, model.attempt(&request), &mut call).await;
            self.calls.push(call.clone());
            self.has_unsettled_call = true;

            // Text that a client has seen cannot be taken back.
            let failure = response
                .as_ref()
                .ok()
                .and_then(|response| response.as_ref().err())
                .filter(|_| text.is_empty());
            if let Some(failure) = failure {
                let wait =
                    if failure.is_context_overflow { retries.shrink() } else { retries.wait(failure.retry) };
                if let Some(wait) = wait {
                    if failure.is_context_overflow {
                        room = input_tokens.min(room) * 2 / 3;
                        refused_size =
                            Some((estimated_tokens, Verdict::of(Err(failure.clone()), &call, None)));
                    }
                    self.wait_to_retry(wait).await?;
                    continue;
                }
            }
            if refused_size.is_some() && matches!(response, Ok(Ok(_))) {
                model.learn_input_room(room);
            }

            match &response {
                Ok(Ok(Stop::Finished | Stop::ToolUse)) => {}
                // However whole the last call of a cut response looks, it may not be.
                Ok(Ok(Stop::OutputLimit)) => drop(calls.pop()),
                _ => calls.clear(),
            }
            let reported =
                Some(&call.spent.spend).filter(|spend| spend.unreported_calls == 0 && !spend.is_empty());
            self.remember(
                text,
                calls,
                &offer,
                estimated_tokens,
                reported.map(|spend| spend.tokens.total_tokens),
            );
            if self.work.round.is_empty() {
                return Err(response
                    .map_or_else(|verdict| verdict, |response| Verdict::of(response, &call, lowered_by))
                    .into());
            }
            return self.can_afford_next_call(None).map_err(|why| self.out_of_budget(why).into());
        }
    }

    /// Makes the call and settles it, however it ends.
    async fn call(&self, model: &Model, mut attempt: Attempt<'_>, call: &mut Call) -> Said {
        let mut text = String::new();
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
        let (bill, calls) = attempt.finish();
        call.settle(bill, model.spec.pricing.as_ref());
        Said { response, text, calls }
    }

    /// The failed call is settled first, or a crash during the wait would count it as unreported.
    async fn wait_to_retry(&mut self, wait: Duration) -> Result<(), Exit> {
        self.commit(None).await?;
        tokio::select! {
            verdict = self.interruption() => Err(verdict.into()),
            () = sleep(wait) => Ok(()),
        }
    }

    /// Adds the model's reply to the conversation, and its calls to the round.
    fn remember(
        &mut self,
        text: String,
        raw_calls: Vec<RawCall>,
        offer: &Arc<Offer>,
        estimated_input: u64,
        reported_total: Option<u64>,
    ) {
        for raw in raw_calls {
            let step = self.step_for(raw, offer);
            self.work.round.push(step);
        }
        let calls: Vec<ToolCall> = self.work.round.iter().map(|step| step.call.clone()).collect();
        if text.trim().is_empty() && calls.is_empty() {
            return;
        }
        if !calls.is_empty() {
            self.live.show(activity::calls(&calls));
            self.work
                .round
                .iter()
                .filter_map(ToolStep::result)
                .for_each(|result| self.live.show(activity::result(&result)));
        }
        let mut message = Message::Assistant { text, calls, measured: None };
        let estimated = estimated_input + message.estimate();
        if let (Message::Assistant { measured, .. }, Some(model)) = (&mut message, &self.config.model) {
            *measured = reported_total.map(|reported| Measured {
                model: model.spec.model.to_string(),
                reported,
                estimated,
            });
        }
        self.work.next_input_tokens = reported_total.unwrap_or(estimated);
        self.messages.push(message);
    }

    fn step_for(&self, RawCall { mut id, name, arguments }: RawCall, offer: &Offer) -> ToolStep {
        // Some servers give no ids, or the same ones in every reply.
        let has_id = |message: &Message| matches!(message, Message::Tool(result) if result.call_id == id);
        if id.is_empty()
            || self.messages.iter().any(has_id)
            || self.work.round.iter().any(|step| step.call.id == id)
        {
            id = format!("call_{}", uuid::Uuid::now_v7().simple());
        }
        let target = offer.target(&name).cloned();
        let parsed = serde_json::from_str(if arguments.trim().is_empty() { "{}" } else { &arguments });
        let stage = match (&target, &parsed) {
            (None, _) => Stage::error(format!("there is no tool \"{name:.64}\"")),
            (_, Err(error)) => {
                Stage::error(format!("the tool did not run, as its arguments are not a JSON object: {error}"))
            }
            _ => Stage::New,
        };
        // A made-up name may be one that the provider would refuse in the history.
        let name = if target.is_some() { name } else { crate::tools::legal_name(&format!("{name:.60}")) };
        ToolStep {
            call: ToolCall { id, name, arguments: parsed.unwrap_or_default() },
            target,
            stage,
            child: None,
        }
    }
}

struct Retries {
    allowed: u64,
    used: u32,
    shrinks: u32,
    was_reworded: bool,
}

impl Retries {
    fn new(allowed: u64) -> Self {
        Self { allowed, used: 0, shrinks: 0, was_reworded: false }
    }

    /// How long to wait before the next attempt, if there is to be one.
    fn wait(&mut self, retry: Retry) -> Option<Duration> {
        let wait = match retry {
            Retry::Never => return None,
            Retry::Reworded => {
                return (!std::mem::replace(&mut self.was_reworded, true)).then_some(Duration::ZERO);
            }
            Retry::After(wait) => wait,
            Retry::WithBackoff => backoff(self.used, Duration::from_millis(500), Duration::from_secs(8)),
        };
        self.used += 1;
        (u64::from(self.used) <= self.allowed && wait <= RETRY_WAIT_MAX).then_some(wait)
    }

    fn shrink(&mut self) -> Option<Duration> {
        self.shrinks += 1;
        (self.shrinks <= SHRINKS_MAX).then_some(Duration::ZERO)
    }
}
