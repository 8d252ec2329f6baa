//! Runs a round of tool calls in parallel, each at most once.

mod delegation;
mod record;

use std::{borrow::Cow, pin::pin, sync::Arc, time::Duration};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::FuturesUnordered,
};
use serde_json::json;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::{
    delegation::ChildOutcome,
    record::{CallRecord, Certainty},
};
use super::{
    activity, budget,
    context::TurnContext,
    journal::{Journal, TASK_BYTES},
    outcome::{Abort, TurnOutcome},
    round::{Stage, ToolRound, ToolStep},
};
use crate::{
    a2a::{budget::Budget, extensions::DelegationSummary},
    conversation::{self, Message},
    memory::{MEMORY, SMALL_BYTES},
    metering::Meter,
    model::Model,
    tools::{Agent, BILL_WAIT, Delegation, Delivery, Server, Target, Tool, ToolError, ToolOutput, ask},
};

/// A child that runs longer than this has its task's id put on record, for another runtime to rejoin it by.
const CHILD_RECORD_DELAY: Duration = Duration::from_millis(250);
/// After a crash, the children's pods may be starting again too.
const BILL_WAIT_AFTER_CRASH: Duration = Duration::from_secs(20);
const OUTCOME_UNKNOWN: &str =
    "the task was stopped while the tool ran; what it did is unknown, and it was not run again";

enum Finished {
    Tool(Result<ToolOutput, ToolError>),
    Child(Delivery),
}

/// Gives the step's position and record with its outcome.
type Job = BoxFuture<'static, (usize, CallRecord, Finished)>;

pub(super) struct ToolRunner<'a> {
    context: &'a TurnContext,
    journal: &'a mut Journal,
    meter: &'a Meter,
    /// They do nothing until they are polled.
    jobs: FuturesUnordered<Job>,
    /// The running delegations whose task ids are not in the round yet, with their positions.
    unnamed: Vec<(usize, Arc<Delegation>)>,
    stop: CancellationToken,
    /// Why a child did not take its answer, if one did not.
    note: Option<String>,
}

impl<'a> ToolRunner<'a> {
    pub fn new(context: &'a TurnContext, journal: &'a mut Journal, meter: &'a Meter) -> Self {
        Self {
            context,
            journal,
            meter,
            jobs: FuturesUnordered::new(),
            unnamed: Vec::new(),
            stop: CancellationToken::new(),
            note: None,
        }
    }

    /// Gives a pause if some call needs the caller. Otherwise every call's result is now in the history.
    pub async fn run_round(&mut self, model: &Model) -> Result<Option<TurnOutcome>, Abort> {
        if self.journal.awaits_clearance() {
            // A process that has just started has yet to hear from its tool servers.
            self.context.latest_config().tools.tool_set().await;
            if self.may_start_anything() {
                self.journal.await_clearance(self.meter).await?;
            }
        }
        self.make_room_for_results().await?;
        let before = self.round().clone();
        self.prepare(model);
        if !self.jobs.is_empty()
            && let Err(abort) = self.meter.flush(self.journal).await
        {
            self.journal.state_mut().round = before;
            return Err(abort);
        }
        self.drive().await?;
        self.journal.memory().lower_to(TASK_BYTES);
        if let Some(request) = self.round().request() {
            return Ok(Some(TurnOutcome::Paused {
                request: Box::new(request),
                note: self.note.take(),
            }));
        }
        self.close_round();
        Ok(None)
    }

    /// For a task that is over. Cancels the children that are paused or, after a crash, were running, and collects their bills.
    pub async fn abandon_round(&mut self) {
        let has_crashed = self
            .round()
            .steps()
            .iter()
            .any(|step| step.stage == Stage::Running);
        let patience = if has_crashed {
            BILL_WAIT_AFTER_CRASH
        } else {
            BILL_WAIT
        };
        let config = self.context.latest_config();
        let open = self
            .round()
            .steps()
            .iter()
            .enumerate()
            .filter(|(_, step)| !step.is_done());
        let cancels = open.map(async |(index, step)| {
            Some((index, delegation::cancel(step, &config.tools, patience).await?))
        });
        for (index, delivery) in join_all(cancels).await.into_iter().flatten() {
            let stage = self.child_outcome(index, delivery);
            self.set_stage(index, stage);
        }
        self.close_round();
    }

    fn round(&self) -> &ToolRound {
        &self.journal.state().round
    }

    /// A child whose task is unknown may be sent its message again, and a pause leads to a tool once it is answered.
    fn may_start_anything(&self) -> bool {
        self.round().steps().iter().any(|step| match &step.child {
            _ if step.is_done() => false,
            Some(child) if child.task_id.is_none() => true,
            _ => step.stage != Stage::Running,
        })
    }

    /// Before any tool runs, as a result cannot be had a second time.
    async fn make_room_for_results(&mut self) -> Result<(), Abort> {
        let held: usize = self.journal.history().own().iter().map(Message::bytes).sum();
        let allowed = MEMORY
            .task_bytes_max()
            .checked_sub(held)
            .ok_or_else(TurnOutcome::out_of_memory)?;
        let wanted = (self.result_bytes_max() + SMALL_BYTES) * self.round().steps().len();
        self.journal.make_room(self.meter, wanted.min(allowed)).await
    }

    /// Moves each step on as far as it goes without I/O.
    fn prepare(&mut self, model: &Model) {
        let is_open_child =
            |step: &&ToolStep| matches!(step.target, Some(Target::Agent { .. })) && !step.is_done();
        let grant = match self.round().steps().iter().filter(is_open_child).count() {
            0 => Budget::default(),
            children => budget::grant(self.context, self.journal, self.meter, model, children as u64),
        };
        for index in 0..self.round().steps().len() {
            if let Some(stage) = self.advance(index, &grant) {
                self.set_stage(index, stage);
            }
        }
    }

    /// The step's next stage, if it can move. For `Running`, there is now a job.
    fn advance(&mut self, index: usize, grant: &Budget) -> Option<Stage> {
        let step = &self.round()[index];
        let new_id = || uuid::Uuid::now_v7().to_string();
        let tool = step
            .target
            .as_ref()
            .and_then(|target| self.context.latest_config().tools.find(target));
        Some(match (&step.stage, tool) {
            (Stage::Approved { .. }, None) => Stage::error(
                "the tool did not run: the approval has lapsed, as the tool was withdrawn or its server's URL has changed",
            ),
            (Stage::New | Stage::ChildAnswered { .. }, None) => {
                Stage::error("the tool did not run, as the agent may no longer use it")
            }
            (
                Stage::New,
                Some(Tool::Mcp {
                    needs_approval: true, ..
                }),
            ) => Stage::NeedsApproval { id: new_id() },
            (Stage::New, Some(Tool::AskUser)) => match ask::questions(&step.call.arguments) {
                Ok(questions) => Stage::Asking {
                    id: new_id(),
                    questions,
                },
                Err(why) => Stage::error(why),
            },
            (Stage::New | Stage::Approved { .. }, Some(Tool::Mcp { server, tool, .. })) => {
                self.start_tool(index, server, tool);
                Stage::Running
            }
            (Stage::New | Stage::ChildAnswered { .. }, Some(Tool::Agent(agent))) => {
                match self.start_child(index, agent, grant) {
                    Ok(()) => Stage::Running,
                    Err(why) => Stage::error(why),
                }
            }
            (Stage::Running, Some(Tool::Agent(agent))) => {
                self.rejoin_child(index, agent, grant);
                return None;
            }
            (Stage::Running, _) if step.child.is_some() => {
                self.child_outcome(index, Delivery::Lost(delegation::WITHDRAWN.into()))
            }
            (Stage::Running, _) => {
                let record = CallRecord::begin(self.context, step);
                record.end(self.context, step, Certainty::Unknown);
                Stage::error(OUTCOME_UNKNOWN)
            }
            _ => return None,
        })
    }

    fn start_tool(&mut self, index: usize, server: Arc<Server>, tool: String) {
        let step = &self.round()[index];
        let call = step.call.clone();
        let stop = self.stop.clone();
        let log = record::start_log(self.context, self.journal.state(), step);
        let record = CallRecord::begin(self.context, step);
        let call = async move {
            if stop.is_cancelled() {
                return Err(ToolError::Failed(
                    "the tool did not run, as the task was stopped".into(),
                ));
            }
            log();
            let outcome = stop.run_until_cancelled(server.call(tool, call)).await;
            outcome.unwrap_or_else(|| Err(ToolError::Unknown(OUTCOME_UNKNOWN.into())))
        };
        self.jobs.push(
            call.map(move |outcome| (index, record, Finished::Tool(outcome)))
                .boxed(),
        );
    }

    fn start_child(&mut self, index: usize, agent: Arc<Agent>, grant: &Budget) -> Result<(), String> {
        let stop = self.stop.clone();
        let log = record::start_log(self.context, self.journal.state(), &self.round()[index]);
        let (delegation, mut request) = delegation::brief(self.context, self.journal, index, agent, grant)?;
        let record = CallRecord::begin(self.context, &self.round()[index]);
        request.trace_parent = record.trace_parent();
        self.unnamed.push((index, delegation.clone()));
        let job = async move {
            log();
            (
                index,
                record,
                Finished::Child(delegation.run(request, &stop).await),
            )
        };
        self.jobs.push(job.boxed());
        Ok(())
    }

    /// For a child that another runtime started. It keeps its grant, and takes only the deadline from `grant`.
    fn rejoin_child(&mut self, index: usize, agent: Arc<Agent>, grant: &Budget) {
        let stop = self.stop.clone();
        let (delegation, mut request) =
            delegation::recall(self.context, self.journal.state(), index, agent, grant.deadline);
        let record = CallRecord::begin(self.context, &self.round()[index]);
        request.trace_parent = record.trace_parent();
        self.unnamed.push((index, delegation.clone()));
        self.jobs.push(
            async move {
                (
                    index,
                    record,
                    Finished::Child(delegation.resume(request, &stop).await),
                )
            }
            .boxed(),
        );
    }

    /// Runs the jobs to their ends, which an interruption hastens. Handing over leaves them to the next runtime.
    async fn drive(&mut self) -> Result<(), Abort> {
        let context = self.context;
        let mut interruption = pin!(context.interruption());
        let mut naming = pin!(sleep(CHILD_RECORD_DELAY));
        let mut abort = None;
        while !self.jobs.is_empty() {
            let mut has_news = false;
            tokio::select! {
                biased;
                outcome = &mut interruption, if abort.is_none() => abort = Some(outcome.into()),
                Some(finished) = self.jobs.next() => {
                    self.finish(finished);
                    while let Some(Some(finished)) = self.jobs.next().now_or_never() {
                        self.finish(finished);
                    }
                    // The last result goes with the next call's commit.
                    has_news = !self.jobs.is_empty();
                }
                () = context.services().running.handing_over(), if abort.is_none() && self.can_be_rejoined() => {
                    abort = Some(TurnOutcome::HandedOver.into());
                }
                () = &mut naming, if !self.unnamed.is_empty() && abort.is_none() => {
                    naming.set(sleep(CHILD_RECORD_DELAY));
                    has_news = self.note_task_ids();
                }
            }
            if has_news && abort.is_none() {
                abort = self.meter.flush(self.journal).await.err();
            }
            match abort {
                Some(Abort::Ends(TurnOutcome::HandedOver)) => break,
                Some(_) => self.stop.cancel(),
                None => {}
            }
        }
        self.note_task_ids();
        abort.map_or(Ok(()), Err)
    }

    /// Whether all that runs is children, which another runtime could find.
    fn can_be_rejoined(&self) -> bool {
        let mut running = self
            .round()
            .steps()
            .iter()
            .filter(|step| step.stage == Stage::Running);
        running.all(|step| step.child.is_some())
            && self
                .unnamed
                .iter()
                .all(|(_, delegation)| delegation.may_send_again())
    }

    fn finish(&mut self, (index, record, finished): (usize, CallRecord, Finished)) {
        self.note_task_ids();
        self.unnamed.retain(|(running, _)| *running != index);
        let certainty = match finished {
            Finished::Tool(Err(ToolError::Unknown(_))) | Finished::Child(Delivery::Lost(_)) => {
                Certainty::Unknown
            }
            _ => Certainty::Known,
        };
        let stage = match finished {
            Finished::Tool(Ok(ToolOutput { text, images })) => Stage::Done {
                text: text.into(),
                images: images.into(),
                is_error: false,
            },
            Finished::Tool(Err(ToolError::Failed(text) | ToolError::Unknown(text))) => {
                Stage::error(self.capped(&text))
            }
            Finished::Child(delivery) => self.child_outcome(index, delivery),
        };
        self.set_stage(index, stage);
        record.end(self.context, &self.round()[index], certainty);
    }

    fn child_outcome(&mut self, index: usize, delivery: Delivery) -> Stage {
        let (result, error) =
            match delegation::child_outcome(&mut self.journal.state_mut().round[index], delivery) {
                ChildOutcome::Asks => return Stage::ChildAsking,
                ChildOutcome::StillAsks(why) => {
                    self.note = Some(why);
                    return Stage::ChildAsking;
                }
                ChildOutcome::Ended { result, error } => (result, error),
            };
        let session = self.round()[index].child.as_ref().map(|child| &child.context_id);
        let mut outcome = json!({"result": self.capped(&result), "subagent_session_id": session});
        if let Some(error) = &error {
            outcome["error"] = self.capped(error).into();
        }
        Stage::Done {
            text: outcome.to_string().into(),
            is_error: error.is_some(),
            images: Arc::default(),
        }
    }

    /// Copies the task ids that have become known to the round, and says whether there were any.
    fn note_task_ids(&mut self) -> bool {
        let mut found_any = false;
        for (index, delegation) in self
            .unnamed
            .extract_if(.., |(_, delegation)| delegation.task_id.borrow().is_some())
        {
            let child = self.journal.state_mut().round[index]
                .child
                .get_or_insert_default();
            child.task_id.clone_from(&delegation.task_id.borrow());
            found_any = true;
        }
        found_any
    }

    /// A result is shown to the task's readers.
    fn set_stage(&mut self, index: usize, stage: Stage) {
        let step = &mut self.journal.state_mut().round[index];
        step.stage = stage;
        let Some(result) = step.result() else { return };
        let mut summary = None;
        if let (Some(child), Some(Target::Agent { name, .. })) = (&step.child, &step.target) {
            let delegate = self
                .context
                .config()
                .bundle
                .delegates
                .iter()
                .find(|it| it.name == *name);
            summary = Some(DelegationSummary {
                agent: name.clone(),
                namespace: delegate.and_then(|it| it.namespace.clone()),
                task_id: child.task_id.clone(),
                incurred: child.incurred.spend.clone(),
            });
        }
        self.context
            .stream()
            .show(activity::result(&result, summary.as_ref()));
        self.journal
            .state_mut()
            .delegations
            .extend(summary.map(|summary| (result.call_id, summary)));
    }

    /// Every call gets a result, so that the history is valid however the round went.
    fn close_round(&mut self) {
        for index in 0..self.round().steps().len() {
            match self.round()[index].stage {
                Stage::Done { .. } => {}
                Stage::Running => self.set_stage(index, Stage::error(OUTCOME_UNKNOWN)),
                _ => self.set_stage(
                    index,
                    Stage::error("the tool did not run, as the task ended first"),
                ),
            }
        }
        let state = self.journal.state_mut();
        state.delegated = state.children();
        for result in std::mem::take(&mut state.round).results() {
            self.journal.history_mut().push(Message::Tool(result));
        }
    }

    fn result_bytes_max(&self) -> usize {
        self.context.latest_config().bundle.tool_result_bytes as usize
    }

    fn capped<'b>(&self, text: &'b str) -> Cow<'b, str> {
        conversation::truncate(text, self.result_bytes_max(), u64::MAX)
    }
}
