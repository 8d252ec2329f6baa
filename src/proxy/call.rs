//! One proxied call, from its request to its bill. It is on record before it is sent, and booked before its caller has
//! the end of the reply.

use std::{pin::pin, sync::Arc, time::Duration};

use axum::http::{HeaderMap, HeaderValue};
use bytes::Bytes;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Refusal, RefusalKind,
    delivery::{self, Delivery, ReplySender},
    fairness::Slot,
    journal::{CallJournal, Verdict},
    spenders::Spender,
};
use crate::{
    accounting::{Bill, Counting, Extent},
    api::ShortString,
    bundle::{CALL_HEADER, LOWERED_BY_HEADER, MAX_TOKENS_HEADER, TASK_HEADER},
    metering::{CallRequest, Decision, Ledger, Meter, Permit},
    model::{
        Dialect, Failure, FailureKind, Model, Origin, Retry,
        relay::{Answer, CallerRequest, Content, Endpoint, Exchange, Head, Purpose, Unmeterable},
    },
    store::Store,
};

/// A reply that has been paid for is not kept from its caller by a store that is away.
const BOOKING_WAIT: Duration = Duration::from_secs(2);

const BYTES_PER_TOKEN: u64 = 4;

pub(super) struct ProxiedCall {
    pub store: Arc<Store>,
    pub ledger: Arc<Ledger>,
    pub out_of_time: CancellationToken,
    pub model: Arc<Model>,
    pub allowed_fields: Vec<ShortString>,
    pub spender: Spender,
    pub headers: HeaderMap,
}

/// What the caller has yet to get when the provider is done.
enum Rest {
    Document(Head, Bytes),
    StreamEnd(Delivery),
    Refusal(Refusal),
    /// The stream has broken.
    Nothing,
}

impl ProxiedCall {
    pub async fn run(mut self, endpoint: Endpoint, body: Vec<u8>, mut slot: Slot, reply: ReplySender) {
        let limits = std::mem::take(&mut self.spender.limits);
        let meter = Meter::under(self.ledger.clone(), &limits.attribution.budgets);
        let subject = self.spender.subject.clone();
        let mut journal = CallJournal::new(
            self.store.clone(),
            subject,
            limits,
            reply,
            self.out_of_time.clone(),
        );
        let rest = self
            .call(endpoint, body, &meter, &mut journal, &mut slot)
            .await
            .unwrap_or_else(Rest::Refusal);
        let reply = journal.take_reply();
        let mut booking = pin!(meter.flush(&mut journal));
        let is_booked = timeout(BOOKING_WAIT, &mut booking).await.is_ok();
        match (rest, reply) {
            (Rest::Document(head, body), Some(reply)) => {
                drop(reply.send(Ok(delivery::document(head, body, slot))))
            }
            (Rest::Refusal(refusal), Some(reply)) => drop(reply.send(Err(refusal))),
            (Rest::StreamEnd(delivery), _) => delivery.finish(slot),
            _ => {}
        }
        if !is_booked {
            let _ = booking.await;
        }
    }

    /// Leaves the call settled, if it was reserved.
    async fn call(
        &self,
        endpoint: Endpoint,
        body: Vec<u8>,
        meter: &Meter,
        journal: &mut CallJournal,
        slot: &mut Slot,
    ) -> Result<Rest, Refusal> {
        let body = Arc::new(
            String::from_utf8(body)
                .map_err(|_| RefusalKind::Unmeterable.because("the request is not UTF-8"))?,
        );
        let content = self.inspect(&endpoint, &body, slot).await?;
        let request = CallerRequest::read(&self.model.spec, &self.allowed_fields, endpoint, &body, content)?;
        let mut exchange = Exchange::new(&self.model, &request);
        if request.purpose() == Purpose::Count {
            let answer = tokio::select! {
                answer = self.send(&mut exchange, &request, 0, journal.id()) => answer,
                (_, refusal) = self.cut() => Err(refusal),
            };
            return self.relay(answer?, &mut exchange, journal).await;
        }
        slot.count_tokens(body.len() as u64 / BYTES_PER_TOKEN);
        let reserved = self.reserve(&request, meter, journal).await;
        let (permit, input_tokens) = reserved.inspect_err(|_| slot.count_tokens(0))?;
        let most = Extent {
            input_tokens,
            output_tokens: permit.max_tokens(),
        };
        let limit = permit.max_tokens() / request.choices();
        let lowered_by = permit.lowered_by().map(String::from);
        if journal.has_caller_left() || (limit == 0 && request.max_tokens() > 0) {
            slot.count_tokens(meter.settle(permit, Bill::Free).charge().tokens);
            let why = format!("{} cannot cover so many choices", lowered_by.unwrap_or_default());
            return Err(RefusalKind::BudgetExceeded.because(why));
        }

        let mut cut = pin!(self.cut());
        let sent = tokio::select! {
            sent = self.send(&mut exchange, &request, limit, journal.id()) => sent,
            (verdict, refusal) = &mut cut => {
                journal.judge(verdict);
                slot.count_tokens(meter.settle(permit, exchange.bill(most)).charge().tokens);
                return Err(refusal);
            }
        };
        drop(request);
        drop(body);
        let _ = slot.hold_bytes(0);
        journal.judge(Verdict::Failed(None));
        let mut rest = match sent {
            Ok(answer) => tokio::select! {
                rest = self.relay(marked(answer, limit, lowered_by), &mut exchange, journal) => rest,
                (verdict, refusal) = &mut cut => {
                    journal.judge(verdict);
                    Err(refusal)
                }
            },
            Err(refusal) => Err(refusal),
        };
        let bill = exchange.bill(most);
        if let (Err(refusal), Bill::Free) = (&mut rest, &bill)
            && refusal.kind == RefusalKind::ProviderBrokeOff
        {
            refusal.kind = RefusalKind::ProviderUnreachable;
        }
        slot.count_tokens(meter.settle(permit, bill).charge().tokens);
        rest
    }

    async fn inspect(
        &self,
        endpoint: &Endpoint,
        body: &Arc<String>,
        slot: &Slot,
    ) -> Result<Content, Unmeterable> {
        if let Some(content) = Content::at_a_glance(&self.model.spec, endpoint, body)? {
            return Ok(content);
        }
        let (model, endpoint, body) = (self.model.clone(), endpoint.clone(), body.clone());
        slot.aside(move || Content::of(&model.spec, &endpoint, &body))
            .await
    }

    /// Also gives the most that the input can be: its bound, or the provider's count where that would decide.
    async fn reserve(
        &self,
        request: &CallerRequest<'_>,
        meter: &Meter,
        journal: &mut CallJournal,
    ) -> Result<(Permit, u64), Refusal> {
        let max_tokens = request.max_tokens() * request.choices();
        let mut asked = CallRequest::new(&self.model.spec, request.input_tokens(), max_tokens);
        if request.can_be_counted() {
            asked.counting = if request.has_files() {
                Counting::IfCapped
            } else {
                Counting::IfItDecides
            };
        }
        loop {
            match meter.reserve(journal, asked).await? {
                Decision::Permitted(permit) => return Ok((permit, asked.input_tokens)),
                Decision::Refused(shortfall) => {
                    return Err(RefusalKind::BudgetExceeded.because(shortfall.why));
                }
                Decision::CountFirst => asked.counting = Counting::Never,
            }
            asked.input_tokens = request
                .count(&self.model, &self.headers)
                .await
                .unwrap_or(asked.input_tokens);
        }
    }

    async fn send(
        &self,
        exchange: &mut Exchange,
        request: &CallerRequest<'_>,
        limit: u64,
        id: &str,
    ) -> Result<Answer, Refusal> {
        let text = |name| {
            self.headers
                .get(name)
                .and_then(|value: &HeaderValue| value.to_str().ok())
        };
        let origin = Origin {
            namespace: &self.spender.namespace,
            agent: &self.spender.name,
            task_id: text(TASK_HEADER).unwrap_or(id),
            call_number: text(CALL_HEADER)
                .and_then(|number| number.parse().ok())
                .unwrap_or(0),
        };
        let mut dialect = Dialect::default();
        loop {
            let answer = exchange
                .send(request.body(limit, dialect)?, &self.headers, origin)
                .await
                .map_err(|failure| {
                    self.log(&failure);
                    RefusalKind::ProviderBrokeOff
                        .because(failure.message)
                        .final_if(failure.retry == Retry::Never)
                })?;
            match &answer {
                Answer::Refusal(.., failure) if let Some(other) = request.reworded(failure, dialect) => {
                    dialect = other
                }
                _ => return Ok(answer),
            }
        }
    }

    /// Passes on all of a stream but its end.
    async fn relay(
        &self,
        answer: Answer,
        exchange: &mut Exchange,
        journal: &mut CallJournal,
    ) -> Result<Rest, Refusal> {
        let head = match answer {
            Answer::Stream(head) => head,
            Answer::Document(head, body) => {
                journal.judge(Verdict::Answered);
                return Ok(Rest::Document(head, body));
            }
            Answer::Refusal(head, body, failure) => {
                if failure.is_rejection() || failure.kind == FailureKind::Filtered {
                    journal.judge(Verdict::Rejected);
                    return Ok(Rest::Document(head, body));
                }
                journal.judge(Verdict::Failed(failure.status));
                if matches!(failure.status, Some(401 | 403)) {
                    self.log(&failure);
                    // Its words may quote a part of the key, or name the platform's account.
                    return Err(RefusalKind::KeyRefused
                        .because("the provider refused the shared model's own key; tell the platform team"));
                }
                return Ok(Rest::Document(head, body));
            }
        };
        let (mut delivery, response) = Delivery::start(head);
        journal.take_reply().map(|reply| reply.send(Ok(response)));
        loop {
            let (buffer, due) = delivery.buffer();
            let next = tokio::select! {
                biased;
                () = due => { delivery.flush().await; continue; }
                next = exchange.next(buffer) => next,
            };
            match next {
                Ok(true) => delivery.release(exchange.has_stopped()).await,
                Ok(false) => {
                    journal.judge(if exchange.has_stopped() {
                        Verdict::Answered
                    } else {
                        Verdict::Failed(None)
                    });
                    return Ok(Rest::StreamEnd(delivery));
                }
                Err(failure) => {
                    self.log(&failure);
                    delivery.break_off().await;
                    return Ok(Rest::Nothing);
                }
            }
        }
    }

    fn log(&self, failure: &Failure) {
        tracing::warn!(
            namespace = self.spender.namespace,
            error = failure.message,
            "a model call failed"
        );
    }

    /// Resolves when the call must stop.
    async fn cut(&self) -> (Verdict, Refusal) {
        let limit = self.model.spec.timeout;
        let (verdict, why) = tokio::select! {
            () = sleep(limit.0) => (Verdict::Failed(None), format!("the call took longer than the shared model's timeout of {limit}")),
            () = self.out_of_time.cancelled() => (Verdict::Interrupted, "the shared model's pod stopped during the call".into()),
        };
        (
            verdict,
            RefusalKind::ProviderBrokeOff
                .because(why)
                .final_if(matches!(verdict, Verdict::Failed(_))),
        )
    }
}

/// Tells the caller which output limit the answer had.
fn marked(mut answer: Answer, limit: u64, lowered_by: Option<String>) -> Answer {
    if let Answer::Stream(head) | Answer::Document(head, _) = &mut answer
        && limit > 0
    {
        head.headers.insert(MAX_TOKENS_HEADER, limit.into());
        if let Some(Ok(budget)) = lowered_by.map(HeaderValue::try_from) {
            head.headers.insert(LOWERED_BY_HEADER, budget);
        }
    }
    answer
}
