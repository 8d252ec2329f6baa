//! A payer's journal, for as long as the call's caller will wait.

use std::time::Duration;

use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{Payer, Refusal, RefusalKind, delivery::ReplySender};
use crate::{
    accounting::{Reservation, ReservationRequest, Shortfall},
    metering::{Journal, Limits},
    store::Settlement,
};

/// For the calls that hold a budget's last room to end. Clients give up on a silent server after some minutes.
const WAIT_MAX: Duration = Duration::from_secs(60);

pub(super) struct Waiting<'a, P> {
    payer: &'a mut P,
    reply: &'a mut ReplySender,
    out_of_time: &'a CancellationToken,
    until: Instant,
}

impl<'a, P> Waiting<'a, P> {
    pub fn new(payer: &'a mut P, reply: &'a mut ReplySender, out_of_time: &'a CancellationToken) -> Self {
        Self {
            payer,
            reply,
            out_of_time,
            until: Instant::now() + WAIT_MAX,
        }
    }
}

impl<P: Payer> Journal for Waiting<'_, P> {
    type Error = Refusal;

    fn limits(&self) -> Result<Limits, Shortfall> {
        self.payer.limits()
    }

    async fn commit(
        &mut self,
        settlement: Settlement,
        reservation_request: Option<ReservationRequest>,
    ) -> Result<Option<Result<Reservation, Shortfall>>, Refusal> {
        self.payer.commit(settlement, reservation_request).await
    }

    async fn exclusion(&mut self) -> Option<OwnedSemaphorePermit> {
        self.payer.exclusion().await
    }

    async fn interruption(&mut self) -> Refusal {
        tokio::select! {
            refusal = self.payer.interruption() => refusal,
            _ = self.out_of_time.run_until_cancelled(self.reply.closed()) => Refusal::stopping(),
            () = sleep_until(self.until) => RefusalKind::Throttled.because("running calls hold all that is left of a budget; try again"),
        }
    }
}
