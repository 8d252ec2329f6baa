//! Reserves and settles a group of calls, any number of which may run at once.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, watch},
    time::{Instant, sleep},
};

use super::{
    calls::Calls,
    changes::Phase,
    ledger::Ledger,
    limits::{CallRequest, Limits},
    queue::{Place, Queue},
};
use crate::{
    accounting::{
        Bill, Call, Cap, Charge, Charges, Headroom, Incurred, Pricing, Remedy, Reservation,
        ReservationRequest, Shortfall, Usage,
    },
    store::Settlement,
};

/// Long enough for another controller to take over.
const GRANT_WAIT: Duration = Duration::from_secs(20);
/// Between the tries of a call that waits for others of its own task.
const OWN_CALLS_INTERVAL: Duration = Duration::from_millis(200);
/// The end of a period, or of the wait for a grant, is not announced.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Another replica's grant or settled call is not announced either.
const SHARED_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// What a meter writes through.
pub trait Journal: Send {
    type Error: Send;

    /// They are read again for each try. An error refuses the call.
    fn limits(&self) -> Result<Limits, Shortfall>;

    /// Stores the settlement and answers the request to reserve, if there is one, in one durable commit.
    fn commit(
        &mut self,
        settlement: Settlement,
        reservation_request: Option<ReservationRequest>,
    ) -> impl Future<Output = Result<Option<Result<Reservation, Shortfall>>, Self::Error>> + Send;

    /// Held from the reading of the limits until the call is open, where other meters' calls count against them too.
    fn exclusion(&mut self) -> impl Future<Output = Option<OwnedSemaphorePermit>> + Send {
        std::future::ready(None)
    }

    /// Runs while a call waits, and resolves if it must stop waiting.
    fn interruption(&mut self) -> impl Future<Output = Self::Error> + Send;
}

#[allow(clippy::large_enum_variant, reason = "it is taken apart at once")]
pub enum Decision {
    Permitted(Permit),
    /// Ask again with the provider's own count of the input.
    CountFirst,
    Refused(Shortfall),
}

/// A call that is on record, and may be sent. If it is never settled, it is charged its reservation.
#[must_use]
pub struct Permit {
    reservation: Reservation,
    pricing: Option<Pricing>,
    raised_pricing: Option<Pricing>,
}

impl Permit {
    pub fn call(&self) -> &Call {
        &self.reservation.call
    }

    /// The output limit that the call must be sent with.
    pub fn max_tokens(&self) -> u64 {
        self.reservation.max_tokens
    }

    /// The budget that made the limit lower than was asked for.
    pub fn lowered_by(&self) -> Option<&str> {
        self.reservation.lowered_by.as_deref()
    }
}

pub struct Meter {
    ledger: Arc<Ledger>,
    queue: Arc<Queue>,
    calls: Mutex<Calls>,
    /// Commits take turns, so that each knows of the calls before it.
    committing: tokio::sync::Mutex<()>,
}

impl Meter {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        Self::resume(ledger, Vec::new(), 0)
    }

    /// For a ledger whose meters are under different Budgets. It waits only behind calls under the same ones.
    pub fn under(ledger: Arc<Ledger>, budgets: &[String]) -> Self {
        Self {
            queue: ledger.queues().of(budgets),
            ledger,
            calls: Mutex::default(),
            committing: Default::default(),
        }
    }

    /// With the calls that the store has, of which the first `booked` are in its totals.
    pub fn resume(ledger: Arc<Ledger>, calls: Vec<Call>, booked: usize) -> Self {
        Self {
            queue: ledger.queues().of(&[]),
            ledger,
            calls: Mutex::new(Calls::stored(calls, booked)),
            committing: Default::default(),
        }
    }

    /// Waits if only other calls' holds, or the size of a share, keep the call out.
    pub async fn reserve<J: Journal>(
        &self,
        journal: &mut J,
        request: CallRequest<'_>,
    ) -> Result<Decision, J::Error> {
        let queue = &*self.queue;
        let mut place: Option<Place> = None;
        let mut asked_for_grant_at: Option<Instant> = None;
        loop {
            let changes = self.ledger.changes().subscribe();
            let is_patient = asked_for_grant_at.is_none_or(|time| time.elapsed() < GRANT_WAIT);
            let must_yield = queue.is_stuck() && !place.as_ref().is_some_and(Place::is_first);
            let demand = match self
                .try_reserve(journal, &request, |reservation_request| ReservationRequest {
                    is_patient,
                    must_yield,
                    ..reservation_request
                })
                .await?
            {
                Ok(reservation) => {
                    return Ok(Decision::Permitted(Permit {
                        reservation,
                        pricing: request.model.pricing.clone(),
                        raised_pricing: request.model.raised_pricing().cloned(),
                    }));
                }
                Err(Shortfall {
                    remedy: Some(Remedy::Count),
                    ..
                }) => return Ok(Decision::CountFirst),
                Err(Shortfall {
                    remedy: Some(Remedy::Wait(demand)),
                    ..
                }) => demand,
                Err(Shortfall {
                    remedy: Some(Remedy::WaitForTask),
                    ..
                }) => {
                    place = None;
                    tokio::select! {
                        error = journal.interruption() => return Err(error),
                        () = tokio::time::sleep(OWN_CALLS_INTERVAL) => continue,
                    }
                }
                Err(shortfall) => return Ok(Decision::Refused(shortfall)),
            };
            if demand != Charge::default() && !must_yield {
                asked_for_grant_at.get_or_insert_with(Instant::now);
            }
            let place = place.get_or_insert_with(|| queue.join());
            place.ask_for(demand);
            tokio::select! {
                error = journal.interruption() => return Err(error),
                () = self.wait(place, changes) => {}
            }
        }
    }

    /// Gives the call as it was billed. The store hears of it with the next commit.
    pub fn settle(&self, permit: Permit, bill: Bill) -> Call {
        let mut call = permit.reservation.call;
        call.settle(bill, permit.pricing.as_ref(), permit.raised_pricing.as_ref());
        self.calls().settle(call.clone());
        call
    }

    /// Commits the journal, with the calls that have been settled.
    pub async fn flush<J: Journal>(&self, journal: &mut J) -> Result<(), J::Error> {
        let _turn = self.committing.lock().await;
        self.commit(journal, None).await.map(drop)
    }

    /// Gives the calls that a last commit must book. Those with the numbers `still_running` are left for later.
    pub fn close(&self, still_running: &[u32]) -> Vec<Call> {
        self.calls().close(still_running)
    }

    /// The numbers of the calls that are not settled, once no commit is under way.
    pub async fn running_calls(&self) -> Vec<u32> {
        let _turn = self.committing.lock().await;
        self.calls().running().map(|call| call.number).collect()
    }

    pub fn is_flushed(&self) -> bool {
        self.calls().unwritten().next().is_none()
    }

    /// What the task's limits leave for one more call, whoever reserves it.
    pub fn task_headrooms(&self, limits: &Limits) -> Result<[Headroom<'static>; 2], Shortfall> {
        let calls = self.calls();
        limits.check_call_count(&calls)?;
        Ok(limits.task_headrooms(&calls))
    }

    /// Fails if a call would be refused, however long it waited. It reserves nothing.
    pub async fn check(&self, limits: &Limits, request: CallRequest<'_>) -> Result<(), Shortfall> {
        let mut charges = Charges::default();
        if limits.has_periods() {
            // If the store is failing, the next commit finds that out.
            charges = self.ledger.store().charges().await.unwrap_or_default();
            self.calls().unwritten().for_each(|call| charges.settle(call));
        }
        match limits
            .reservation_request(&self.calls(), &request)?
            .reserve(&mut charges)
        {
            Err(shortfall) if shortfall.remedy.is_none() => Err(shortfall),
            _ => Ok(()),
        }
    }

    /// Of the meter's own calls.
    pub fn usage(&self) -> Usage {
        self.calls().usage()
    }

    /// With what was delegated.
    pub fn incurred(&self, limits: &Limits) -> Incurred {
        limits.incurred(&self.calls())
    }

    /// Of the task's own limit and its caller's.
    pub fn left(&self, limits: &Limits) -> Cap {
        let [own, callers] = limits.task_headrooms(&self.calls());
        own.left().tighter(callers.left())
    }

    pub fn has_spent(&self) -> bool {
        self.calls().billable().next().is_some()
    }

    pub fn call_count(&self) -> usize {
        self.calls().all().len()
    }

    async fn try_reserve<J: Journal>(
        &self,
        journal: &mut J,
        request: &CallRequest<'_>,
        adjust: impl FnOnce(ReservationRequest) -> ReservationRequest,
    ) -> Result<Result<Reservation, Shortfall>, J::Error> {
        let _exclusion = journal.exclusion().await;
        let _turn = self.committing.lock().await;
        let reservation_request = match journal
            .limits()
            .and_then(|limits| limits.reservation_request(&self.calls(), request))
        {
            Ok(reservation_request) => adjust(reservation_request),
            Err(shortfall) => return Ok(Err(shortfall)),
        };
        let is_under_budget = !reservation_request.budgets.is_empty();
        let answer = self
            .commit(journal, Some(reservation_request))
            .await?
            .expect("a journal answers every request");
        if let Ok(reservation) = &answer {
            self.calls().open(reservation.call.clone());
            // The controller tops shares up by what is held of them.
            if is_under_budget {
                self.ledger.changes().announce();
            }
        }
        Ok(answer)
    }

    async fn commit<J: Journal>(
        &self,
        journal: &mut J,
        reservation_request: Option<ReservationRequest>,
    ) -> Result<Option<Result<Reservation, Shortfall>>, J::Error> {
        let settlement = self.calls().settlement();
        let numbers: Vec<_> = settlement.calls.iter().map(|call| call.number).collect();
        let bookable = settlement.bookable;
        let answer = journal.commit(settlement, reservation_request).await?;
        // With nothing settled there is no news, and a call that waits would wake itself.
        if !numbers.is_empty() {
            self.calls().mark_written(&numbers, bookable);
            self.ledger.changes().announce();
        }
        Ok(answer)
    }

    async fn wait(&self, place: &mut Place<'_>, mut changes: watch::Receiver<Phase>) {
        if !place.is_first() {
            return place.reach_front().await;
        }
        let interval = if self.ledger.store().is_shared() {
            SHARED_RETRY_INTERVAL
        } else {
            RETRY_INTERVAL
        };
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep(interval) => {}
        }
    }

    fn calls(&self) -> MutexGuard<'_, Calls> {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, poll};
    use serde_json::{from_value, json};

    use super::*;
    use crate::{
        accounting::{Reported, Tokens},
        api::ModelConfigSpec,
        store::{Store, WhenLocked},
    };

    /// Books in memory, for calls that belong to no task.
    #[derive(Default)]
    struct Books {
        charges: Charges,
        booked: Vec<u32>,
    }

    #[derive(Clone)]
    struct InMemory(Arc<Mutex<Books>>, Limits);

    impl Journal for InMemory {
        type Error = std::convert::Infallible;

        fn limits(&self) -> Result<Limits, Shortfall> {
            Ok(self.1.clone())
        }

        async fn commit(
            &mut self,
            settlement: Settlement,
            reservation_request: Option<ReservationRequest>,
        ) -> Result<Option<Result<Reservation, Shortfall>>, Self::Error> {
            let mut books = self.0.lock().unwrap();
            for call in &settlement.calls[..settlement.bookable] {
                books.charges.settle(call);
                books.booked.push(call.number);
            }
            Ok(
                reservation_request
                    .map(|reservation_request| reservation_request.reserve(&mut books.charges)),
            )
        }

        async fn interruption(&mut self) -> Self::Error {
            std::future::pending().await
        }
    }

    fn meter() -> Meter {
        let dir = tempfile::tempdir().unwrap();
        Meter::new(Arc::new(Ledger::new(Arc::new(
            Store::sqlite(dir.path(), WhenLocked::Fail).unwrap(),
        ))))
    }

    fn model() -> ModelConfigSpec {
        from_value(json!({"provider": "OpenAI", "model": "m"})).unwrap()
    }

    fn tokens(tokens: u64) -> Cap {
        Cap {
            tokens: Some(tokens),
            cost: None,
        }
    }

    fn billed(input: u64, output: u64) -> Bill {
        Bill::Due(Reported::of(Tokens::of(input, output, 0), true))
    }

    async fn reserve(meter: &Meter, journal: &InMemory) -> Result<Permit, String> {
        match meter
            .reserve(&mut journal.clone(), CallRequest::new(&model(), 100, 900))
            .await
        {
            Ok(Decision::Permitted(permit)) => Ok(permit),
            Ok(Decision::Refused(shortfall)) => Err(shortfall.why),
            Ok(Decision::CountFirst) => unreachable!("no count was offered"),
        }
    }

    #[tokio::test]
    async fn calls_that_run_at_once_may_end_in_any_order_and_are_booked_once_each() {
        let meter = meter();
        let mut journal = InMemory(Arc::default(), Limits::default());
        let mut permits = Vec::new();
        for _ in 0..3 {
            permits.push(reserve(&meter, &journal).await.unwrap());
        }
        for (position, booked) in [(2, vec![]), (0, vec![0]), (0, vec![0, 1, 2])] {
            meter.settle(permits.remove(position), billed(100, 10));
            meter.flush(&mut journal).await.unwrap();
            assert_eq!(journal.0.lock().unwrap().booked, booked);
        }
        assert_eq!(
            (meter.usage().spend.tokens.total_tokens, meter.close(&[])),
            (330, vec![])
        );
    }

    #[tokio::test]
    async fn a_call_waits_for_a_sibling_s_hold_and_is_lowered_or_refused_only_by_what_is_spent() {
        let meter = meter();
        let mut journal = InMemory(
            Arc::default(),
            Limits {
                per_task: tokens(1500),
                ..Limits::default()
            },
        );
        let first = reserve(&meter, &journal).await.unwrap();
        let waiting = journal.clone();
        let mut second = reserve(&meter, &waiting).boxed();
        assert!(poll!(&mut second).is_pending());

        meter.settle(first, billed(100, 600));
        meter.flush(&mut journal).await.unwrap();
        let second = second.await.unwrap();
        assert_eq!(
            (second.max_tokens(), second.lowered_by()),
            (700, Some("budget.perTask"))
        );
        meter.settle(second, billed(100, 700));
        assert!(
            reserve(&meter, &journal)
                .await
                .err()
                .unwrap()
                .contains("this task has spent 1500")
        );
    }

    #[tokio::test]
    async fn meters_share_the_day_s_cap_and_a_permit_that_is_never_settled_is_charged_in_full() {
        let mut limits = Limits::default();
        limits.periods.per_day = tokens(1000);
        let journal = InMemory(Arc::default(), limits);
        let first = meter();
        let second = meter();
        drop(reserve(&first, &journal).await.unwrap());
        assert!(reserve(&second, &journal).now_or_never().is_none());

        let calls = first.close(&[]);
        assert_eq!(
            (calls[0].charge().tokens, first.usage().spend.unreported_calls),
            (1000, 1)
        );
        journal.0.lock().unwrap().charges.settle(&calls[0]);
        assert!(
            reserve(&second, &journal)
                .await
                .err()
                .unwrap()
                .starts_with("budget.perDay")
        );
    }
}
