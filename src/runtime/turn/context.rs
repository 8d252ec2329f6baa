//! What stays the same throughout a turn.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};

use super::{outcome::TurnOutcome, state::TurnState, trace::TurnTrace};
use crate::{
    a2a::extensions::Reason,
    accounting::Shortfall,
    metering::Limits,
    runtime::{config::Config, now, services::Services, stream::TaskStream},
};

pub(super) struct TurnContext {
    services: Arc<Services>,
    config: Arc<Config>,
    stream: Arc<TaskStream>,
    trace: TurnTrace,
    started: Instant,
    /// How long ago the turn had begun when this runtime resumed it.
    ran_elsewhere: Duration,
    /// In the task's earlier turns.
    ran_before: Duration,
    callers_deadline: Option<Timestamp>,
}

impl TurnContext {
    pub fn new(
        services: Arc<Services>,
        config: Arc<Config>,
        stream: Arc<TaskStream>,
        trace: TurnTrace,
        state: &TurnState,
        ran_elsewhere: Duration,
    ) -> Self {
        let ran_before = Duration::from_millis(state.running_ms);
        Self {
            services,
            config,
            stream,
            trace,
            started: Instant::now(),
            ran_elsewhere,
            ran_before,
            callers_deadline: state.deadline,
        }
    }

    pub fn services(&self) -> &Services {
        &self.services
    }

    /// For the prompt and the models, which the turn keeps.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// For caps and tools, which are read anew at each step.
    pub fn latest_config(&self) -> Arc<Config> {
        self.services.config()
    }

    /// The agent's present limits.
    pub fn own_limits(&self) -> Limits {
        Limits::of(
            &self.latest_config().bundle,
            self.config.first_model().pricing.as_ref(),
        )
    }

    pub fn stream(&self) -> &TaskStream {
        &self.stream
    }

    pub fn trace(&self) -> &TurnTrace {
        &self.trace
    }

    pub fn task_id(&self) -> &str {
        self.stream.task_id()
    }

    pub fn elapsed(&self) -> Duration {
        self.ran_elsewhere + self.started.elapsed()
    }

    pub fn time_left(&self) -> Duration {
        self.deadline().0.saturating_duration_since(Instant::now())
    }

    pub fn check_time(&self) -> Result<(), Shortfall> {
        let (deadline, name) = self.deadline();
        if Instant::now() < deadline {
            Ok(())
        } else {
            Err(Shortfall::new(format!("{name} has passed")))
        }
    }

    /// Resolves when the turn must stop.
    pub async fn interruption(&self) -> TurnOutcome {
        let (deadline, name) = self.deadline();
        tokio::select! {
            biased;
            halt = self.stream.halted() => TurnOutcome::halted(halt),
            () = sleep_until(deadline) => TurnOutcome::failed(Reason::BudgetExceeded, format!("{name} has passed")),
        }
    }

    /// The same for a turn that only waits, and so is handed over as soon as a drain begins.
    pub async fn interruption_of_wait(&self) -> TurnOutcome {
        tokio::select! {
            biased;
            outcome = self.interruption() => outcome,
            () = self.services.running.handing_over() => TurnOutcome::HandedOver,
        }
    }

    /// The earlier of the two, and its name.
    fn deadline(&self) -> (Instant, &'static str) {
        let allowed = self.latest_config().bundle.budget.timeout().0;
        let own = self.started + allowed.saturating_sub(self.ran_before + self.ran_elsewhere);
        let callers = self
            .callers_deadline
            .map(|deadline| Duration::try_from(deadline.duration_since(now())).unwrap_or_default());
        match callers.and_then(|left| Instant::now().checked_add(left)) {
            Some(callers) if callers < own => (callers, "the caller's deadline"),
            _ => (own, "budget.perTask.timeout"),
        }
    }
}
