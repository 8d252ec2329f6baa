//! One model call, from its permit to its bill.

use std::{sync::Arc, time::Duration};

use sync_wrapper::SyncWrapper;

use crate::{
    accounting::Call,
    conversation::Replay,
    memory::MemoryGuard,
    metering::{Meter, Permit},
    model::{Attempt, Model, RawCall, Request, Response},
    runtime::turn::context::TurnContext,
};

pub struct RunningCall {
    model: Arc<Model>,
    permit: Permit,
    attempt: Box<SyncWrapper<Attempt>>,
}

impl RunningCall {
    /// Nothing is sent until it is read.
    pub fn new(model: &Arc<Model>, permit: Permit, request: &Request) -> Self {
        Self {
            model: model.clone(),
            permit,
            attempt: Box::new(SyncWrapper::new(Attempt::new(model, request))),
        }
    }

    pub fn permit(&self) -> &Permit {
        &self.permit
    }

    /// Safe to cancel, and to call again.
    pub async fn read(
        &mut self,
        memory: &mut MemoryGuard,
        patience: Duration,
        on_text: impl FnMut(&str),
    ) -> Response {
        self.attempt.get_mut().run(memory, patience, on_text).await
    }

    /// Whether the model has stopped writing, so that its usage is about to arrive.
    pub fn has_stopped(&mut self) -> bool {
        self.attempt.get_mut().has_stopped()
    }

    /// Whether hanging up now would only hide the bill, and not end it.
    pub fn would_go_on(&mut self) -> bool {
        self.attempt.get_mut().would_go_on()
    }

    /// The budget for which a shared model lowered the output limit.
    pub fn lowered_by(&mut self) -> Option<String> {
        self.attempt.get_mut().lowered_by().map(String::from)
    }

    pub fn take_reply(&mut self, request: &Request) -> (Vec<RawCall>, Option<Replay>) {
        self.attempt.get_mut().take_reply(request)
    }

    /// `response` is `None` if the turn was stopped first.
    pub fn settle(self, context: &TurnContext, meter: &Meter, response: Option<&Response>) -> Call {
        let max_tokens = self.permit.max_tokens();
        let call = meter.settle(self.permit, self.attempt.into_inner().bill());
        let error = match response {
            Some(Ok(_)) => None,
            Some(Err(failure)) => Some(format!("{:?}", failure.kind)),
            None => Some("Stopped".into()),
        };
        context
            .trace()
            .add_call(&self.model.spec, &call, max_tokens, error);
        call
    }
}
