//! What the meter of one proxied call writes through.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{Refusal, RefusalKind, delivery::ReplySender};
use crate::{
    accounting::{Outcome, RecentTask, Reservation, ReservationRequest, Shortfall},
    metering::{Journal, Limits},
    store::{LoneCall, Settlement, Store, persist},
};

/// For the calls that hold a Budget's last room to end. Clients give up on a silent server after some minutes.
const WAIT_MAX: Duration = Duration::from_secs(60);

/// How a call ended, for the model's status.
#[derive(Clone, Copy)]
pub(super) enum Verdict {
    Answered,
    /// By the caller's own fault.
    Rejected,
    /// With the provider's HTTP status, if it gave one.
    Failed(Option<u16>),
    Interrupted,
}

pub(super) struct CallJournal {
    store: Arc<Store>,
    lone: Arc<LoneCall>,
    limits: Limits,
    verdict: Verdict,
    /// Until the call is sent, a caller that leaves ends it.
    reply: Option<ReplySender>,
    out_of_time: CancellationToken,
    waits_until: Instant,
}

impl CallJournal {
    pub fn new(
        store: Arc<Store>,
        caller: String,
        limits: Limits,
        reply: ReplySender,
        out_of_time: CancellationToken,
    ) -> Self {
        Self {
            store,
            lone: Arc::new(LoneCall {
                id: uuid::Uuid::now_v7().to_string(),
                caller,
            }),
            limits,
            verdict: Verdict::Rejected,
            reply: Some(reply),
            out_of_time,
            waits_until: Instant::now() + WAIT_MAX,
        }
    }

    pub fn id(&self) -> &str {
        &self.lone.id
    }

    pub fn has_caller_left(&self) -> bool {
        self.reply.as_ref().is_none_or(ReplySender::is_closed)
    }

    pub fn take_reply(&mut self) -> Option<ReplySender> {
        self.reply.take()
    }

    pub fn judge(&mut self, verdict: Verdict) {
        self.verdict = verdict;
    }
}

impl Journal for CallJournal {
    type Error = Refusal;

    fn limits(&self) -> Result<Limits, Shortfall> {
        Ok(self.limits.clone())
    }

    async fn commit(
        &mut self,
        settlement: Settlement,
        reservation_request: Option<ReservationRequest>,
    ) -> Result<Option<Result<Reservation, Shortfall>>, Refusal> {
        for call in settlement.calls {
            let (state, reason, provider_status) = match self.verdict {
                Verdict::Answered => (Outcome::Completed, None, None),
                Verdict::Rejected => (Outcome::Rejected, None, None),
                Verdict::Failed(status) => (Outcome::Failed, Some("ProviderError"), status),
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
            persist(self.id(), || {
                self.store
                    .close_call(self.lone.clone(), call.clone(), summary.clone())
            })
            .await;
        }
        let Some(request) = reservation_request else {
            return Ok(None);
        };
        let answer = self.store.open_call(self.lone.clone(), request).await;
        answer.map(Some).map_err(|error| {
            // Its words may name the platform's database.
            tracing::warn!(%error, "cannot put a call on record");
            RefusalKind::Unavailable.because("the shared model cannot put the call on record; try again")
        })
    }

    async fn interruption(&mut self) -> Refusal {
        if let Some(reply) = &mut self.reply
            && timeout_at(
                self.waits_until,
                self.out_of_time.run_until_cancelled(reply.closed()),
            )
            .await
            .is_err()
        {
            return RefusalKind::Throttled
                .because("running calls hold all that is left of a Budget; try again");
        }
        RefusalKind::Unavailable.because("this pod of the shared model is stopping; try again")
    }
}
