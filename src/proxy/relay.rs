//! Takes model calls in a vendor's own API, and sees each through to its bill.

use std::sync::Arc;

use axum::{extract::Request, http::Method, response::Response};
use tokio::sync::oneshot;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Payer, Refusal, RefusalKind, call::ProxiedCall, fairness::Fairness, upload, upstream::Upstream};
use crate::{
    api::{NamespaceLimits, ShortString},
    model::{Model, relay::Endpoint},
};

/// What calls are passed on to, and on which terms.
pub struct Terms<'a> {
    pub model: Arc<Model>,
    pub allowed_fields: &'a [ShortString],
    pub per_namespace: NamespaceLimits,
}

#[derive(Default)]
pub struct Relay {
    fairness: Arc<Fairness>,
    calls: TaskTracker,
    /// Fires when a drain's time is up.
    out_of_time: CancellationToken,
}

impl Relay {
    /// Once a call is sent, it runs to its end whether or not the client stays.
    pub async fn serve(
        &self,
        terms: Terms<'_>,
        payer: Result<impl Payer, Refusal>,
        request: Request,
    ) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let admitted = payer.and_then(|payer| {
            let path = if head.method == Method::POST {
                head.uri.path()
            } else {
                ""
            };
            let endpoint = Endpoint::find(&terms.model.spec, path, head.uri.query().unwrap_or_default())
                .map_err(|why| RefusalKind::UnknownEndpoint.because(why))?;
            let slot = self
                .fairness
                .admit(payer.origin().namespace, terms.per_namespace)?;
            Ok((payer, endpoint, slot))
        });
        let (payer, endpoint, mut slot) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => return Err(upload::discard(body, refusal).await),
        };
        let body = upload::read(body, &mut slot).await?;
        if self.calls.is_closed() {
            return Err(Refusal::stopping());
        }
        let (reply, replied) = oneshot::channel();
        let upstream = Upstream {
            model: terms.model,
            allowed_fields: terms.allowed_fields.into(),
            headers: head.headers,
            out_of_time: self.out_of_time.clone(),
        };
        self.calls
            .spawn(ProxiedCall::new(payer, endpoint.purpose(), slot, reply).run(upstream, endpoint, body));
        replied.await.unwrap_or_else(|_| {
            Err(RefusalKind::Unavailable.because("the proxy met a fault; its log has the details"))
        })
    }

    pub(super) fn forget_idle_namespaces(&self) {
        self.fairness.forget_idle();
    }

    /// Refuses new calls, lets the others run until `deadline` resolves, and then cuts them.
    pub async fn drain(&self, deadline: impl Future<Output = ()>) {
        self.calls.close();
        tokio::select! {
            () = self.calls.wait() => {}
            () = deadline => {}
        }
        self.out_of_time.cancel();
    }

    pub(super) fn is_out_of_time(&self) -> bool {
        self.out_of_time.is_cancelled()
    }

    /// Resolves when a drain has begun, and every call is booked.
    pub async fn ended(&self) {
        self.calls.wait().await;
    }
}
