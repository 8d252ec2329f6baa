//! What one call gave, and what the turn makes of it.

use serde_json::Value;

use crate::{
    a2a::extensions::Reason,
    accounting::{Call, Outcome},
    api::ModelConfigSpec,
    conversation::{Measured, Message, Replay, ToolCall, parse_arguments},
    metering::Permit,
    model::{Failure, RawCall, Response, Stop},
    runtime::{
        stream::{Halt, TaskStream},
        turn::{
            activity,
            context::TurnContext,
            journal::Journal,
            outcome::TurnOutcome,
            round::{Stage, ToolStep},
        },
    },
    tools::{ToolSet, legal_name},
};

pub(super) struct ModelResponse {
    /// An error if the turn was interrupted.
    pub result: Result<Response, TurnOutcome>,
    pub tool_calls: Vec<RawCall>,
    pub replay: Option<Replay>,
    pub call: Call,
    pub estimated_input: u64,
    text: String,
    pub lowered_by: Option<String>,
}

impl ModelResponse {
    pub fn unanswered(permit: &Permit, estimated_input: u64) -> Self {
        Self {
            result: Err(TurnOutcome::halted(Halt::Shutdown)),
            tool_calls: Vec::new(),
            replay: None,
            call: permit.call().clone(),
            estimated_input,
            text: String::new(),
            lowered_by: permit.lowered_by().map(String::from),
        }
    }

    /// Shows it to the task's readers too. A reply that stays blank is asked for again, so nothing of it is shown.
    pub fn add_text(&mut self, chunk: &str, stream: &TaskStream) {
        let was_blank = self.is_blank();
        self.text.push_str(chunk);
        if !was_blank {
            stream.append(chunk, false);
        } else if !chunk.trim().is_empty() {
            stream.append(&self.text, true);
        }
    }

    /// A failure after which the question may be asked again. Text that a client has seen cannot be taken back.
    pub fn clean_failure(&self) -> Option<&Failure> {
        match &self.result {
            Ok(Err(failure)) if self.is_blank() => Some(failure),
            _ => None,
        }
    }

    /// Adds the reply to the history, and its calls to the round. Gives the turn's outcome if it has no calls.
    pub fn apply(
        mut self,
        context: &TurnContext,
        journal: &mut Journal,
        tools: &ToolSet,
        model: &ModelConfigSpec,
    ) -> Option<TurnOutcome> {
        match &self.result {
            Ok(Ok(Stop::Finished | Stop::ToolUse)) => {}
            // However whole the last call of a cut response looks, it may not be.
            Ok(Ok(Stop::OutputLimit)) => drop(self.tool_calls.pop()),
            _ => self.tool_calls.clear(),
        }
        if let Ok(Err(failure)) = &self.result {
            journal.state_mut().provider_status = failure.status;
        }
        for raw in std::mem::take(&mut self.tool_calls) {
            let step = step_for(raw, journal, tools);
            journal.state_mut().round.push(step);
        }
        let round = &journal.state().round;
        let calls: Vec<ToolCall> = round.steps().iter().map(|step| step.call.clone()).collect();
        let mut outcome = None;
        if calls.is_empty() {
            outcome = Some(self.outcome(context));
        } else {
            context.stream().show(activity::calls(&calls));
            round
                .results()
                .for_each(|result| context.stream().show(activity::result(&result, None)));
        }
        if !self.is_blank() || !calls.is_empty() {
            self.remember(calls, journal, model);
        }
        outcome
    }

    fn is_blank(&self) -> bool {
        self.text.trim_start().is_empty()
    }

    fn outcome(&self, context: &TurnContext) -> TurnOutcome {
        let outcome = match self.result.clone() {
            Ok(response) => TurnOutcome::of(response, &self.call, self.lowered_by.as_deref()),
            Err(interruption) => interruption,
        };
        // With an output schema, an answer is complete only if it is JSON that fits.
        let (
            Some(schema),
            TurnOutcome::Over {
                outcome: Outcome::Completed,
                ..
            },
        ) = (&context.config().output, &outcome)
        else {
            return outcome;
        };
        match check_output(&self.text, schema) {
            Ok(data) => {
                context.stream().give_result(data);
                outcome
            }
            Err(why) => TurnOutcome::failed(
                Reason::InvalidOutput,
                format!("the answer does not fit spec.outputSchema: {why:.500}"),
            ),
        }
    }

    fn remember(self, calls: Vec<ToolCall>, journal: &mut Journal, model: &ModelConfigSpec) {
        // Reasoning is input to the next call only where it is sent back.
        let spend = &self.call.spent.spend;
        let dropped = if self.replay.is_some() {
            0
        } else {
            spend.tokens.reasoning_tokens
        };
        let is_reported = spend.unreported_calls == 0 && !spend.is_empty();
        let reported = is_reported.then(|| spend.tokens.total_tokens - dropped);
        let mut message = Message::Assistant {
            text: self.text,
            calls,
            measured: None,
            replay: self.replay,
        };
        let estimated = self.estimated_input + message.estimate();
        if let Message::Assistant { measured, .. } = &mut message {
            *measured = reported.map(|reported| Measured {
                model: model.model.to_string(),
                reported,
                estimated,
            });
        }
        journal.state_mut().next_input_tokens = reported.unwrap_or(estimated);
        journal.history_mut().push(message);
    }
}

fn check_output(text: &str, schema: &jsonschema::Validator) -> Result<Value, String> {
    let text = text.trim();
    // A model that was only asked for JSON often fences it.
    let bare = match text.strip_prefix("```") {
        Some(fenced) => fenced
            .trim_start_matches("json")
            .trim_start_matches("JSON")
            .trim_end_matches('`'),
        None => text,
    };
    let data = serde_json::from_str(bare).map_err(|error| format!("it is not JSON: {error}"))?;
    schema
        .validate(&data)
        .map_err(|error| format!("at \"{}\", {}", error.instance_path(), error.masked()))?;
    Ok(data)
}

fn step_for(
    RawCall {
        mut id,
        name,
        arguments,
    }: RawCall,
    journal: &Journal,
    tools: &ToolSet,
) -> ToolStep {
    // Some servers give no ids, or the same ones in every reply.
    let has_id = |message: &Message| matches!(message, Message::Tool(result) if result.call_id == id);
    if id.is_empty()
        || journal.history().all().iter().any(has_id)
        || journal
            .state()
            .round
            .steps()
            .iter()
            .any(|step| step.call.id == id)
    {
        id = format!("call_{}", uuid::Uuid::now_v7().simple());
    }
    let target = tools.target(&name).cloned();
    let parsed = parse_arguments(&arguments);
    let stage = match (&target, &parsed) {
        (None, _) => Stage::error(format!("there is no tool \"{name:.64}\"")),
        (_, Err(error)) => Stage::error(format!(
            "the tool did not run, as its arguments are not a JSON object: {error}"
        )),
        _ => Stage::New,
    };
    // A made-up name may be one that the provider would refuse in the history.
    let name = if target.is_some() {
        name
    } else {
        legal_name(&format!("{name:.60}"))
    };
    let (arguments, exact_arguments) = parsed.unwrap_or_default();
    ToolStep {
        call: ToolCall {
            id,
            name,
            arguments,
            exact_arguments,
        },
        target,
        stage,
        child: None,
    }
}
