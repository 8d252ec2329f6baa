//! One proxied call, from its request to its bill. It is on record before it is sent.

use std::{pin::pin, sync::Arc, time::Duration};

use axum::http::HeaderValue;
use bytes::Bytes;
use futures::FutureExt;
use tokio::time::timeout;

use super::{
    Conclusion, Payer, Refusal, RefusalKind, Verdict,
    delivery::{self, Delivery, ReplySender},
    fairness::Slot,
    upstream::{Upstream, log},
    waiting::Waiting,
};
use crate::{
    accounting::{Bill, Counting, Extent},
    bundle::{LOWERED_BY_HEADER, MAX_TOKENS_HEADER, REFUSAL_HEADER},
    metering::{CallRequest, Decision, Permit},
    model::{
        Failure, FailureKind, Model, Origin,
        relay::{Answer, CallerRequest, Content, Endpoint, Exchange, Head, Purpose, Unmeterable},
    },
};

/// A reply that has been paid for is not kept from its caller by a store that is away.
const BOOKING_WAIT: Duration = Duration::from_secs(2);
const BYTES_PER_TOKEN: u64 = 4;

pub(super) struct ProxiedCall<P> {
    payer: P,
    slot: Slot,
    /// Until the call is sent, a caller that leaves ends it.
    reply: Option<ReplySender>,
    /// As far as it is known.
    conclusion: Conclusion,
}

/// What the caller has yet to get when the provider is done.
enum Rest {
    Document(Head, Bytes),
    StreamEnd(Delivery),
    Refusal(Refusal),
    BrokenStream(Delivery),
}

impl<P: Payer> ProxiedCall<P> {
    pub fn new(payer: P, purpose: Purpose, slot: Slot, reply: ReplySender) -> Self {
        let conclusion = Conclusion {
            purpose,
            verdict: Verdict::default(),
            call: None,
            max_tokens: 0,
            lowered_by: None,
        };
        Self {
            payer,
            slot,
            reply: Some(reply),
            conclusion,
        }
    }

    pub async fn run(mut self, upstream: Upstream, endpoint: Endpoint, body: Vec<u8>) {
        let rest = self
            .call(&upstream, endpoint, body)
            .await
            .unwrap_or_else(Rest::Refusal);
        let Self {
            mut payer,
            slot,
            reply,
            conclusion,
        } = self;
        payer.conclude(conclusion);
        let mut booking = pin!(payer.book());
        let is_booked = P::BOOKS_FIRST && timeout(BOOKING_WAIT, &mut booking).await.is_ok();
        match (rest, reply) {
            (Rest::Document(head, body), Some(reply)) => {
                drop(reply.send(Ok(delivery::document(head, body, slot))))
            }
            (Rest::Refusal(refusal), Some(reply)) => drop(reply.send(Err(refusal))),
            (Rest::StreamEnd(delivery), _) => delivery.finish(slot),
            (Rest::BrokenStream(delivery), _) => delivery.break_off().await,
            _ => {}
        }
        if !is_booked {
            booking.await;
        }
    }

    /// Leaves the call settled, if it was reserved.
    async fn call(
        &mut self,
        upstream: &Upstream,
        endpoint: Endpoint,
        body: Vec<u8>,
    ) -> Result<Rest, Refusal> {
        let model = &upstream.model;
        let body = Arc::new(
            String::from_utf8(body)
                .map_err(|_| RefusalKind::Unmeterable.because("the request is not UTF-8"))?,
        );
        let content = self.inspect(model, &endpoint, &body).await?;
        let request = CallerRequest::read(&model.spec, &upstream.allowed_fields, endpoint, &body, content)?;
        let mut exchange = Exchange::new(model, &request);
        if request.purpose() == Purpose::Count {
            let answer = tokio::select! {
                answer = upstream.send(&mut exchange, &request, 0, self.payer.origin()) => answer,
                (_, refusal) = upstream.cut() => Err(refusal),
            };
            return self.relay(answer?, &mut exchange).await;
        }
        self.slot.count_tokens(body.len() as u64 / BYTES_PER_TOKEN);
        let reserved = self.reserve(upstream, &request).await;
        let (permit, input_tokens) = reserved.inspect_err(|_| self.slot.count_tokens(0))?;
        let most = Extent {
            input_tokens,
            output_tokens: permit.max_tokens(),
        };
        let limit = permit.max_tokens() / request.choices();
        self.conclusion.max_tokens = limit;
        self.conclusion.lowered_by = permit.lowered_by().map(String::from);
        if let Some(refusal) = self.obstacle(limit == 0 && request.max_tokens() > 0) {
            self.settle(permit, Bill::Free);
            return Err(refusal);
        }
        let mut cut = pin!(upstream.cut());
        let origin = Origin {
            call_number: permit.call().number,
            ..self.payer.origin()
        };
        let sent = tokio::select! {
            sent = upstream.send(&mut exchange, &request, limit, origin) => sent,
            (verdict, refusal) = &mut cut => {
                self.conclusion.verdict = verdict;
                self.settle(permit, exchange.bill(most));
                return Err(refusal);
            }
        };
        drop(request);
        drop(body);
        let _ = self.slot.hold_bytes(0);
        self.conclusion.verdict = Verdict::Failed(None);
        let mut rest = match sent {
            Ok(answer) => tokio::select! {
                rest = self.relay(answer, &mut exchange) => rest,
                (verdict, refusal) = &mut cut => {
                    if self.reply.is_some() || verdict == Verdict::Interrupted {
                        self.conclusion.verdict = verdict;
                    }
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
        self.settle(permit, bill);
        rest
    }

    async fn inspect(
        &self,
        model: &Arc<Model>,
        endpoint: &Endpoint,
        body: &Arc<String>,
    ) -> Result<Content, Unmeterable> {
        if let Some(content) = Content::at_a_glance(&model.spec, endpoint, body)? {
            return Ok(content);
        }
        let (model, endpoint, body) = (model.clone(), endpoint.clone(), body.clone());
        self.slot
            .aside(move || Content::of(&model.spec, &endpoint, &body))
            .await
    }

    /// Also gives the most that the input can be: its bound, or the provider's count where that would decide.
    async fn reserve(
        &mut self,
        upstream: &Upstream,
        request: &CallerRequest<'_>,
    ) -> Result<(Permit, u64), Refusal> {
        let max_tokens = request.max_tokens() * request.choices();
        let mut asked = CallRequest::new(&upstream.model.spec, request.input_tokens(), max_tokens);
        if request.can_be_counted() {
            asked.counting = if request.has_files() {
                Counting::IfCapped
            } else {
                Counting::IfItDecides
            };
        }
        let meter = self.payer.meter();
        let reply = self.reply.as_mut().ok_or_else(Refusal::stopping)?;
        let mut journal = Waiting::new(&mut self.payer, reply, &upstream.out_of_time);
        loop {
            match meter.reserve(&mut journal, asked).await? {
                Decision::Permitted(permit) => return Ok((permit, asked.input_tokens)),
                Decision::Refused(shortfall) => return Err(self.over_budget(shortfall.why)),
                Decision::CountFirst => asked.counting = Counting::Never,
            }
            asked.input_tokens = request
                .count(&upstream.model, &upstream.headers)
                .await
                .unwrap_or(asked.input_tokens);
        }
    }

    /// Why a call that is reserved must not be sent after all.
    fn obstacle(&mut self, has_too_many_choices: bool) -> Option<Refusal> {
        if has_too_many_choices {
            let budget = self.conclusion.lowered_by.clone().unwrap_or_default();
            return Some(self.over_budget(format!("{budget} cannot cover so many choices")));
        }
        let has_left = self.reply.as_ref().is_none_or(ReplySender::is_closed);
        has_left
            .then(Refusal::stopping)
            .or_else(|| self.payer.interruption().now_or_never())
    }

    fn over_budget(&mut self, why: String) -> Refusal {
        self.conclusion.verdict = Verdict::OverBudget(why.clone());
        RefusalKind::BudgetExceeded.because(why)
    }

    fn settle(&mut self, permit: Permit, bill: Bill) {
        let call = self.payer.meter().settle(permit, bill);
        self.slot.count_tokens(call.charge().tokens);
        self.conclusion.call = Some(call);
    }

    /// Passes on all of a stream but its end.
    async fn relay(&mut self, answer: Answer, exchange: &mut Exchange) -> Result<Rest, Refusal> {
        let head = match answer {
            Answer::Stream(head) => self.marked(head),
            Answer::Document(head, body) => {
                self.conclusion.verdict = Verdict::Answered(exchange.stop());
                return Ok(Rest::Document(self.marked(head), body));
            }
            Answer::Refusal(head, body, failure) => return self.refused(head, body, failure),
        };
        self.conclusion.verdict = Verdict::BrokenOff;
        let (mut delivery, response) = Delivery::start(head);
        self.reply.take().map(|reply| reply.send(Ok(response)));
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
                    if exchange.has_stopped() {
                        self.conclusion.verdict = Verdict::Answered(exchange.stop());
                    }
                    return Ok(Rest::StreamEnd(delivery));
                }
                Err(failure) => {
                    log(self.payer.origin(), &failure);
                    return Ok(Rest::BrokenStream(delivery));
                }
            }
        }
    }

    fn refused(&mut self, head: Head, body: Bytes, failure: Failure) -> Result<Rest, Refusal> {
        self.conclusion.verdict = match failure.kind {
            FailureKind::BudgetExceeded => Verdict::OverBudget(failure.message.clone()),
            kind if kind == FailureKind::Filtered || failure.is_rejection() => Verdict::Rejected,
            _ => Verdict::Failed(failure.status),
        };
        if matches!(self.conclusion.verdict, Verdict::Failed(Some(401 | 403)))
            && !head.headers.contains_key(REFUSAL_HEADER)
        {
            log(self.payer.origin(), &failure);
            // Its words may quote a part of the key, or name the platform's account.
            return Err(RefusalKind::KeyRefused
                .because("the provider refused the model's own key; tell whoever configures the model"));
        }
        Ok(Rest::Document(head, body))
    }

    /// Tells the caller which output limit the answer had. A shared model behind this proxy may have lowered it again.
    fn marked(&mut self, mut head: Head) -> Head {
        let Conclusion {
            max_tokens,
            lowered_by,
            ..
        } = &mut self.conclusion;
        if let Some(budget) = head
            .headers
            .get(LOWERED_BY_HEADER)
            .and_then(|value| value.to_str().ok())
        {
            *lowered_by = Some(format!("{budget:.300}"));
        } else if *max_tokens > 0 {
            head.headers.insert(MAX_TOKENS_HEADER, (*max_tokens).into());
            if let Some(Ok(budget)) = lowered_by.as_ref().map(HeaderValue::try_from) {
                head.headers.insert(LOWERED_BY_HEADER, budget);
            }
        }
        head
    }
}
