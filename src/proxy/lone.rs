//! The payer of a call that belongs to no task.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Conclusion, Payer, Refusal, Verdict};
use crate::{
    accounting::{Outcome, RecentTask, Reservation, ReservationRequest, Shortfall},
    metering::{Journal, Limits, Meter},
    model::Origin,
    store::{LoneCall, Settlement, Store, persist},
};

/// Who makes it.
pub struct Spender {
    pub namespace: String,
    /// What its records go by.
    pub name: String,
    /// Its row in the store's spend by caller.
    pub subject: String,
    pub limits: Limits,
}

pub struct LonePayer {
    store: Arc<Store>,
    meter: Arc<Meter>,
    lone: Arc<LoneCall>,
    spender: Spender,
    verdict: Verdict,
}

impl LonePayer {
    pub fn new(store: Arc<Store>, meter: Meter, spender: Spender) -> Self {
        let lone = LoneCall {
            id: uuid::Uuid::now_v7().to_string(),
            caller: spender.subject.clone(),
        };
        Self {
            store,
            meter: Arc::new(meter),
            lone: Arc::new(lone),
            spender,
            verdict: Verdict::default(),
        }
    }
}

impl Payer for LonePayer {
    const BOOKS_FIRST: bool = true;

    fn meter(&self) -> Arc<Meter> {
        self.meter.clone()
    }

    fn origin(&self) -> Origin<'_> {
        Origin {
            namespace: &self.spender.namespace,
            agent: &self.spender.name,
            task_id: &self.lone.id,
            call_number: 0,
        }
    }

    fn conclude(&mut self, conclusion: Conclusion) {
        self.verdict = conclusion.verdict;
    }

    async fn book(&mut self) {
        let _ = self.meter().flush(self).await;
    }
}

impl Journal for LonePayer {
    type Error = Refusal;

    fn limits(&self) -> Result<Limits, Shortfall> {
        Ok(self.spender.limits.clone())
    }

    async fn commit(
        &mut self,
        settlement: Settlement,
        reservation_request: Option<ReservationRequest>,
    ) -> Result<Option<Result<Reservation, Shortfall>>, Refusal> {
        for call in settlement.calls {
            let (state, reason, provider_status) = match self.verdict {
                Verdict::Answered(_) => (Outcome::Completed, None, None),
                Verdict::Rejected | Verdict::OverBudget(_) => (Outcome::Rejected, None, None),
                Verdict::Failed(status) => (Outcome::Failed, Some("ProviderError"), status),
                Verdict::BrokenOff => (Outcome::Failed, Some("ProviderError"), None),
                Verdict::Interrupted => (Outcome::Failed, Some("Interrupted"), None),
            };
            let spend = &call.spent.spend;
            let summary = RecentTask {
                id: self.lone.id.clone(),
                state,
                total_tokens: spend.tokens.total_tokens,
                unreported_calls: Some(spend.unreported_calls).filter(|calls| *calls > 0),
                reason: reason.map(String::from),
                provider_status,
                ended_at: Timestamp::now(),
            };
            persist(&self.lone.id, || {
                self.store
                    .close_call(self.lone.clone(), call.clone(), summary.clone())
            })
            .await;
        }
        let Some(request) = reservation_request else {
            return Ok(None);
        };
        Ok(Some(self.store.open_call(self.lone.clone(), request).await?))
    }

    async fn interruption(&mut self) -> Refusal {
        std::future::pending().await
    }
}
