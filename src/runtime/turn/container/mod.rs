//! A turn that an Agent's own image takes. The message goes to the image, its events come back as the task's, and its model
//! calls decide the ending.

mod exchange;
mod passage;
mod verdict;

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use self::{exchange::Exchange, passage::Passage};
use super::{
    Turn,
    context::TurnContext,
    ending,
    outcome::{Abort, TurnOutcome},
};
use crate::{
    a2a::{Message, SendRequest},
    accounting::{Cap, Outcome, Shortfall},
    bundle::derived_uuid,
    metering::Limits,
    model::Origin,
    proxy::{Conclusion, Verdict},
    runtime::{
        container::{Container, TaskCalls, Witness, trace_parent},
        stream::{Halt, TaskStream},
    },
};

/// How long the ending of a task that is stopped waits for its running calls. Later ones are added to it afterwards.
const BILL_WAIT: Duration = Duration::from_secs(1);

pub(super) async fn run(container: &Container, mut turn: Turn) {
    let early = turn.verdict.take().or_else(|| turn.early_end());
    let Turn {
        context,
        mut journal,
        meter,
        registration,
        forwarded,
        ..
    } = turn;
    if !journal.is_on_record()
        && let Err(Abort::Refused(error)) = meter.flush(&mut journal).await
    {
        return journal.tell_caller(Err(error));
    }
    let witness = TurnWitness {
        context: context.clone(),
        allowance: journal.state().allowance,
    };
    let calls = TaskCalls::new(
        context.services().store.clone(),
        meter.clone(),
        witness,
        journal.state().unattributed,
    );
    let passage = Passage::new(context.stream(), &calls, journal.state_mut().image_task.take());
    let mut exchange = Exchange::new(container.agent(), passage);
    let mut seat = None;
    let outcome = {
        let converse = async {
            let limit = || {
                context
                    .latest_config()
                    .bundle
                    .container
                    .as_ref()?
                    .concurrent_tasks
            };
            seat = Some(container.roster().join(&calls, limit).await);
            let ended = tokio::select! {
                ended = exchange.run(request(&context, forwarded)) => ended,
                () = calls.hopeless() => Ok(()),
            };
            match &ended {
                // What it still asks for is not for this answer.
                Ok(()) if exchange.passage().state().is_ending() => seat = None,
                _ => calls.stop(),
            }
            calls.idle().await;
            verdict::judge(ended, exchange.passage().status(), &calls.record(), &meter)
        };
        match early {
            Some(outcome) => outcome,
            None => tokio::select! {
                biased;
                outcome = context.interruption() => outcome,
                outcome = converse => outcome,
            },
        }
    };
    // No other runtime could go on with it.
    let outcome = if outcome == TurnOutcome::HandedOver {
        TurnOutcome::halted(Halt::Shutdown)
    } else {
        outcome
    };
    let state = journal.state_mut();
    match &outcome {
        TurnOutcome::Asks => (state.image_task, state.last_words) = exchange.into_passage().pause(),
        TurnOutcome::Over {
            outcome: Outcome::Completed,
            ..
        } => state.last_words = exchange.into_passage().complete(),
        _ => {
            calls.stop();
            let cancel = async {
                if context.stream().pending_halt() != Some(Halt::Shutdown) {
                    exchange.cancel().await;
                }
            };
            let _ = tokio::join!(cancel, timeout(BILL_WAIT, calls.idle()));
        }
    }
    let late = calls.seal().await;
    let record = calls.record();
    state.unattributed = record.unattributed;
    state.provider_status = record.provider_failure.flatten();
    let is_stored = ending::end(&context, &mut journal, &meter, &outcome, &late).await;
    drop(registration);
    if let Some(seat) = seat {
        container.dismiss(seat, calls.clone());
    }
    if is_stored && !late.is_empty() {
        calls.idle().await;
        let mut settled = meter.close(&[]);
        settled.retain(|call| late.contains(&call.number));
        ending::book_late(&context, &journal, &meter, &outcome, settled).await;
    }
}

/// The caller's message, under ids that no other caller's can have. The image knows nothing of Cardinal's tasks.
fn request(context: &TurnContext, forwarded: Option<Box<SendRequest>>) -> SendRequest {
    let started = context.stream().started();
    let seed = serde_json::json!([
        context.config().bundle.namespace,
        context.config().bundle.name,
        started.caller,
        started.task.context_id
    ]);
    let parent = trace_parent(context.task_id(), context.trace().is_sampled());
    context.trace().link(&parent);
    SendRequest {
        message: Message {
            message_id: uuid::Uuid::now_v7().to_string(),
            context_id: derived_uuid(seed.to_string().as_bytes()),
            task_id: String::new(),
            reference_task_ids: Vec::new(),
            ..started.task.history.last().cloned().unwrap_or_default()
        },
        trace_parent: Some(parent),
        ..*forwarded.unwrap_or_default()
    }
}

struct TurnWitness {
    context: Arc<TurnContext>,
    allowance: Cap,
}

impl Witness for TurnWitness {
    fn stream(&self) -> &TaskStream {
        self.context.stream()
    }

    fn origin(&self) -> Origin<'_> {
        let bundle = &self.context.config().bundle;
        Origin {
            namespace: &bundle.namespace,
            agent: &bundle.name,
            task_id: self.context.task_id(),
            call_number: 0,
        }
    }

    fn limits(&self) -> Result<Limits, Shortfall> {
        self.context.check_time()?;
        Ok(Limits {
            allowance: self.allowance,
            ..self.context.own_limits()
        })
    }

    fn note(&self, conclusion: &Conclusion) {
        let error = match conclusion.verdict {
            Verdict::Answered(_) => None,
            Verdict::Interrupted => Some("Stopped".into()),
            _ => Some("Other".into()),
        };
        if let Some(call) = &conclusion.call {
            self.context.trace().add_call(
                self.context.latest_config().first_model(),
                call,
                conclusion.max_tokens,
                error,
            );
        }
    }
}
