//! What a turn makes of the model's reply.

use serde_json::Value;

use super::{
    activity,
    think::Said,
    turn::Turn,
    verdict::Verdict,
    work::{Stage, ToolStep},
};
use crate::{
    a2a::extensions::Reason,
    accounting::Outcome,
    conversation::{Measured, Message, ToolCall},
    model::RawCall,
    tools::{Offer, legal_name},
};

impl Turn {
    /// Adds the reply to the conversation, and its calls to the round.
    pub fn remember(&mut self, Said { text, calls, replay, call, estimated_input, .. }: Said, offer: &Offer) {
        for raw in calls {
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
        // Reasoning is input to the next call only where it is sent back.
        let spend = &call.spent.spend;
        let dropped = if replay.is_some() { 0 } else { spend.tokens.reasoning_tokens };
        let reported =
            (spend.unreported_calls == 0 && !spend.is_empty()).then(|| spend.tokens.total_tokens - dropped);
        let mut message = Message::Assistant { text, calls, measured: None, replay };
        let estimated = estimated_input + message.estimate();
        if let (Message::Assistant { measured, .. }, Some(model)) = (&mut message, self.model()) {
            *measured = reported.map(|reported| Measured {
                model: model.spec.model.to_string(),
                reported,
                estimated,
            });
        }
        self.work.next_input_tokens = reported.unwrap_or(estimated);
        self.messages.push(message);
    }

    /// With an output schema, an answer is complete only if it is JSON that fits.
    pub fn check_output(&self, verdict: Verdict) -> Verdict {
        let (Some(schema), Verdict::Over { outcome: Outcome::Completed, .. }) =
            (&self.config.output, &verdict)
        else {
            return verdict;
        };
        let text = match self.messages.last() {
            Some(Message::Assistant { text, .. }) => text.trim(),
            _ => "",
        };
        // A model that was only asked for JSON often fences it.
        let bare = text
            .strip_prefix("```")
            .and_then(|rest| rest.strip_suffix("```"))
            .map_or(text, |rest| rest.trim_start_matches("json"));
        let checked = serde_json::from_str::<Value>(bare)
            .map_err(|error| format!("it is not JSON: {error}"))
            .and_then(|data| {
                schema
                    .validate(&data)
                    .map_err(|error| format!("at \"{}\", {}", error.instance_path(), error.masked()))?;
                Ok(data)
            });
        match checked {
            Ok(data) => {
                self.live.give_result(data);
                verdict
            }
            Err(why) => Verdict::failed(
                Reason::InvalidOutput,
                format!("the answer does not fit spec.outputSchema: {why:.500}"),
            ),
        }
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
        let name = if target.is_some() { name } else { legal_name(&format!("{name:.60}")) };
        ToolStep {
            call: ToolCall { id, name, arguments: parsed.unwrap_or_default() },
            target,
            stage,
            child: None,
        }
    }
}
