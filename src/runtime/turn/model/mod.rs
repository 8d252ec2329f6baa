//! Asks the model for its next step, with retries and fallbacks. Every call is on record before it is sent.

mod call;
mod input;
mod response;
mod retries;

use std::{sync::Arc, time::Duration};

pub(super) use call::RunningCall;
use tokio::time::{sleep, timeout};

use self::{input::ModelInput, response::ModelResponse, retries::Retries};
use super::{
    budget,
    context::TurnContext,
    journal::{Journal, TASK_BYTES},
    outcome::{Abort, TurnOutcome},
};
use crate::{
    accounting::{Bill, Charge, Counting, Shortfall},
    conversation::Message,
    memory::NoRoom,
    metering::{CallRequest, Decision, Meter, Permit},
    model::{self, Change, FailureKind, Model, Origin, Request, Search},
    runtime::stream::Halt,
    tools::ToolSet,
};

const USAGE_WAIT: Duration = Duration::from_secs(1);
/// Less than this is not worth a request to count it.
const COUNTED_TOKENS_MIN: u64 = 256;
/// With a fallback left, a model's retries may use this part of the task's budget.
const RETRIES_SHARE: u64 = 10;
/// What a call leaves of the task's budget for its fallback's answer.
const FALLBACK_OUTPUT_TOKENS: u64 = 1024;

pub(super) struct ModelCaller {
    context: Arc<TurnContext>,
    /// Which of the configuration's models is in use.
    index: usize,
    /// The last call, if it is to be read to its end after the turn.
    late_call: Option<RunningCall>,
}

impl ModelCaller {
    pub fn new(context: Arc<TurnContext>) -> Self {
        Self {
            context,
            index: 0,
            late_call: None,
        }
    }

    /// A configuration with no model runs no task, as if the agent were stopping.
    pub fn current(&self) -> Result<&Arc<Model>, Halt> {
        self.context
            .config()
            .models()
            .nth(self.index)
            .ok_or(Halt::Shutdown)
    }

    pub fn into_late_call(self) -> Option<RunningCall> {
        self.late_call
    }

    /// Adds the reply to the history. Gives the turn's outcome, or `None` if the model wants tools, which are then in
    /// the round.
    pub async fn call_model(
        &mut self,
        journal: &mut Journal,
        meter: &Meter,
    ) -> Result<Option<TurnOutcome>, Abort> {
        let tools = self.context.latest_config().tools.tool_set().await;
        journal
            .state_mut()
            .degraded
            .unavailable_tool_servers
            .extend(tools.unavailable_servers.iter().cloned());
        loop {
            let response = self.call_with_retries(journal, meter, &tools).await?;
            let may_fall_back = response
                .clean_failure()
                .is_some_and(|failure| failure.kind != FailureKind::Filtered);
            if may_fall_back && let Some((index, model)) = self.fallback(journal) {
                tracing::warn!(
                    task = self.context.task_id(),
                    model = &*model.spec.model,
                    "falling back"
                );
                self.index = index;
                continue;
            }
            // What a cut call has written is dropped, as the question is put again.
            if response.result == Err(TurnOutcome::HandedOver) {
                return Err(Halt::HandOver.into());
            }
            return Ok(response.apply(&self.context, journal, &tools, &self.current()?.spec));
        }
    }

    /// The next model that can read the files which this one can, and be held to the budget, with its position.
    fn fallback(&self, journal: &Journal) -> Option<(usize, Arc<Model>)> {
        let current = self.current().ok()?;
        let will_do = |next: &Model| {
            let mut files = journal.history().all().iter().flat_map(Message::files);
            files.all(|file| next.spec.takes(file) || !current.spec.takes(file))
                && !budget::escapes_cost_limit(&self.context, journal, &next.spec)
        };
        let mut later = self.context.config().models().enumerate().skip(self.index + 1);
        later
            .find(|(_, model)| will_do(model))
            .map(|(index, model)| (index, model.clone()))
    }

    /// Calls the current model until it answers, or its retries are spent.
    async fn call_with_retries(
        &mut self,
        journal: &mut Journal,
        meter: &Meter,
        tools: &ToolSet,
    ) -> Result<ModelResponse, Abort> {
        let context = self.context.clone();
        let model = self.current()?.clone();
        let fallback = self.fallback(journal).map(|(_, model)| model);
        let mut search = Search::new(&model);
        let mut retries = Retries::new(model.spec.max_retries.0);
        if fallback.is_some() {
            retries.leave_room_for_fallback(meter.left(&journal.current_limits()).part(RETRIES_SHARE));
        }
        // A refusal as too long, with the output limit that was asked for.
        let mut too_long: Option<(ModelResponse, u64)> = None;
        loop {
            let input = ModelInput::fit(context.config(), &model, tools, journal.history(), &search);
            let wanted_tokens = search.output_tokens_max(input.expected_tokens());
            if let Some((refused, limit)) = too_long.take()
                && input.estimated_tokens() >= refused.estimated_input
                && wanted_tokens >= limit
            {
                return Ok(refused);
            }
            let (permit, input_tokens) = reserve(
                &context,
                journal,
                meter,
                &input,
                wanted_tokens,
                fallback.as_deref(),
            )
            .await?;
            let max_tokens = permit.max_tokens();
            let patience = retries.patience(context.time_left());
            let response = self
                .send(journal, meter, &input, permit, input_tokens, patience)
                .await;

            let spend = &response.call.spent.spend;
            if spend.unreported_calls == 0 && !spend.is_empty() {
                input.note_count(spend.tokens.input_tokens);
            }
            let Some(failure) = response.clean_failure() else {
                journal.state_mut().degraded.trimmed_history |= input.is_trimmed();
                if matches!(response.result, Ok(Ok(_))) {
                    search.note_answer(
                        spend.tokens.input_tokens,
                        model::Size {
                            input: input.expected_tokens(),
                            output: max_tokens,
                        },
                    );
                }
                return Ok(response);
            };
            if failure.kind == FailureKind::BudgetExceeded {
                return Err(budget::exceeded(meter, Shortfall::new(failure.message.clone())).into());
            }
            let request = input.request(journal.history(), max_tokens);
            let change = search.note_refusal(failure, &request, input.expected_tokens());
            let Some(wait) = retries.wait(failure, change, response.call.charge(), context.time_left())
            else {
                return Ok(response);
            };
            if change == Some(Change::Size) {
                too_long = Some((response, max_tokens));
            }
            // The failed call is stored first, or a crash during the wait would count it as unreported.
            meter.flush(journal).await?;
            tokio::select! {
                outcome = context.interruption_of_wait() => return Err(outcome.into()), () = sleep(wait) => {}
            }
        }
    }

    /// Makes the call and settles it, however it ends. One that the provider would go on with is left running.
    async fn send(
        &mut self,
        journal: &mut Journal,
        meter: &Meter,
        input: &ModelInput<'_>,
        permit: Permit,
        input_tokens: u64,
        patience: Duration,
    ) -> ModelResponse {
        let context = &*self.context;
        let stream = context.stream();
        let bundle = &context.config().bundle;
        let max_tokens = permit.max_tokens();
        let mut response = ModelResponse::unanswered(&permit, input.estimated_tokens());
        let bytes = input.memory_bytes(journal.history());
        let held = tokio::select! {
            biased;
            outcome = context.interruption() => Err(outcome),
            held = journal.memory().hold(bytes) => held.map_err(|NoRoom| TurnOutcome::out_of_memory()),
        };
        if let Err(outcome) = held {
            response.result = Err(outcome);
            response.call = meter.settle(permit, Bill::Free);
            return response;
        }
        let origin = Origin {
            namespace: &bundle.namespace,
            agent: &bundle.name,
            task_id: context.task_id(),
            call_number: permit.call().number,
        };
        let request = Request {
            input_tokens,
            origin,
            ..input.request(journal.history(), max_tokens)
        };
        let mut call = RunningCall::new(input.model(), permit, &request);
        journal.memory().lower_to(TASK_BYTES);

        let result = tokio::select! {
            biased;
            outcome = context.interruption() => Err(outcome),
            result = call.read(journal.memory(), patience, |chunk| response.add_text(chunk, stream)) => Ok(result),
        };
        match &result {
            Ok(Err(failure)) => {
                tracing::warn!(
                    task = context.task_id(),
                    error = failure.message,
                    "a model call failed"
                )
            }
            Err(_) if call.has_stopped() => {
                drop(timeout(USAGE_WAIT, call.read(journal.memory(), USAGE_WAIT, |_| {})).await)
            }
            _ => {}
        }
        (response.tool_calls, response.replay) =
            call.take_reply(&input.request(journal.history(), max_tokens));
        response.lowered_by = call.lowered_by().or(response.lowered_by);
        let is_leaving = matches!(stream.pending_halt(), Some(Halt::Shutdown | Halt::HandOver));
        if result.is_err() && call.would_go_on() && !is_leaving {
            self.late_call = Some(call);
        } else {
            response.call = call.settle(context, meter, result.as_ref().ok());
        }
        response.result = result;
        response
    }
}

/// Also gives the most that the input can be: its bound, or the provider's count where that would decide.
async fn reserve(
    context: &TurnContext,
    journal: &mut Journal,
    meter: &Meter,
    input: &ModelInput<'_>,
    max_tokens: u64,
    fallback: Option<&Model>,
) -> Result<(Permit, u64), Abort> {
    let model = input.model();
    let bound = input.bound(journal.history());
    let for_fallback = |input_tokens| match fallback {
        Some(next) => Charge::at_most(input_tokens, FALLBACK_OUTPUT_TOKENS, next.spec.cap_pricing()),
        None => Charge::default(),
    };
    let crowds_out_fallback = fallback.is_some()
        && !meter
            .left(&journal.current_limits())
            .part(2)
            .covers(for_fallback(bound.tokens));
    let mut request = CallRequest::new(&model.spec, bound.tokens, max_tokens);
    if model.counter.may_ask() && bound.uncounted_tokens >= COUNTED_TOKENS_MIN {
        request.counting = if bound.has_uncounted_files || crowds_out_fallback {
            Counting::IfCapped
        } else {
            Counting::IfItDecides
        };
    }
    loop {
        request.spare = for_fallback(request.input_tokens);
        match meter.reserve(journal, request).await? {
            Decision::Permitted(permit) => return Ok((permit, request.input_tokens)),
            Decision::Refused(shortfall) => return Err(budget::exceeded(meter, shortfall).into()),
            Decision::CountFirst => request.counting = Counting::Never,
        }
        journal
            .make_room(meter, input.memory_bytes(journal.history()))
            .await?;
        let to_count = input.request(journal.history(), max_tokens);
        let counted = tokio::select! {
            outcome = context.interruption() => return Err(outcome.into()),
            counted = model::count_input(model, &to_count) => counted,
        };
        if let Some(tokens) = counted {
            input.note_count(tokens);
            request.input_tokens = tokens;
        }
    }
}
