//! The payer of a call for which no task can be found. It has a row of its own in the books, and counts against the limits
//! of every task that it may be for.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::task_calls::TaskCalls;
use crate::{
    accounting::{Cap, Reservation, ReservationRequest, Shortfall},
    bundle::UNATTRIBUTED,
    metering::{Journal, Ledger, Limits, Meter},
    model::Origin,
    proxy::{Conclusion, LonePayer, Payer, Refusal, RefusalKind, Spender},
    runtime::config::Config,
    store::{Settlement, Store},
};

/// A task's own call takes one of so many permits while it is being reserved. An unattributed one takes them all, as it
/// draws on every task's limits.
pub(super) const RESERVERS: u32 = 1 << 20;

pub(super) struct UnattributedPayer {
    lone: LonePayer,
    tasks: Vec<Arc<TaskCalls>>,
    reservers: Arc<Semaphore>,
}

impl UnattributedPayer {
    pub fn new(
        config: &Config,
        store: &Arc<Store>,
        ledger: &Arc<Ledger>,
        tasks: Vec<Arc<TaskCalls>>,
        reservers: Arc<Semaphore>,
    ) -> Result<Self, Refusal> {
        let bundle = &config.bundle;
        if bundle.suspend {
            return Err(RefusalKind::Forbidden.because("the agent is suspended"));
        }
        config
            .check_carryover(&store.id())
            .map_err(|why| RefusalKind::Unavailable.because(why))?;
        let spender = Spender {
            namespace: bundle.namespace.clone(),
            name: bundle.name.clone(),
            subject: UNATTRIBUTED.into(),
            limits: Limits {
                per_task: Cap::default(),
                ..Limits::of(bundle, config.first_model().pricing.as_ref())
            },
        };
        Ok(Self {
            lone: LonePayer::new(store.clone(), Meter::new(ledger.clone()), spender),
            tasks,
            reservers,
        })
    }
}

impl Payer for UnattributedPayer {
    const BOOKS_FIRST: bool = LonePayer::BOOKS_FIRST;

    fn meter(&self) -> Arc<Meter> {
        self.lone.meter()
    }

    fn origin(&self) -> Origin<'_> {
        self.lone.origin()
    }

    fn conclude(&mut self, conclusion: Conclusion) {
        self.tasks
            .iter()
            .for_each(|task| task.conclude_unattributed(&conclusion));
        self.lone.conclude(conclusion);
    }

    async fn book(&mut self) {
        self.lone.book().await;
    }
}

impl Journal for UnattributedPayer {
    type Error = Refusal;

    fn limits(&self) -> Result<Limits, Shortfall> {
        let mut limits = self.lone.limits()?;
        for task in &self.tasks {
            limits.other_tasks.extend(task.headrooms()?);
        }
        Ok(limits)
    }

    async fn commit(
        &mut self,
        settlement: Settlement,
        reservation_request: Option<ReservationRequest>,
    ) -> Result<Option<Result<Reservation, Shortfall>>, Refusal> {
        let answer = self.lone.commit(settlement, reservation_request).await?;
        if let Some(Ok(reservation)) = &answer {
            self.tasks
                .iter()
                .for_each(|task| task.hold_unattributed(&reservation.call));
        }
        Ok(answer)
    }

    async fn exclusion(&mut self) -> Option<OwnedSemaphorePermit> {
        self.reservers.clone().acquire_many_owned(RESERVERS).await.ok()
    }

    async fn interruption(&mut self) -> Refusal {
        self.lone.interruption().await
    }
}
