//! The provider's side of one proxied call.

use std::sync::Arc;

use axum::http::{HeaderMap, HeaderValue};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{Refusal, RefusalKind, Verdict};
use crate::{
    api::ShortString,
    bundle::{CALL_HEADER, TASK_HEADER},
    model::{
        Dialect, Failure, Model, Origin, Retry,
        relay::{Answer, CallerRequest, Exchange},
    },
};

/// Where a call goes, and with what of its caller's.
pub(super) struct Upstream {
    pub model: Arc<Model>,
    pub allowed_fields: Vec<ShortString>,
    pub headers: HeaderMap,
    pub out_of_time: CancellationToken,
}

impl Upstream {
    /// A caller that is an Agent says which of its own calls this is.
    pub async fn send(
        &self,
        exchange: &mut Exchange,
        request: &CallerRequest<'_>,
        limit: u64,
        origin: Origin<'_>,
    ) -> Result<Answer, Refusal> {
        let text = |name| {
            self.headers
                .get(name)
                .and_then(|value: &HeaderValue| value.to_str().ok())
        };
        let origin = Origin {
            task_id: text(TASK_HEADER).unwrap_or(origin.task_id),
            call_number: text(CALL_HEADER)
                .and_then(|number| number.parse().ok())
                .unwrap_or(origin.call_number),
            ..origin
        };
        let mut dialect = Dialect::default();
        loop {
            let answer = exchange
                .send(request.body(limit, dialect)?, &self.headers, origin)
                .await
                .map_err(|failure| {
                    log(origin, &failure);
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

    /// Resolves when the call must stop.
    pub async fn cut(&self) -> (Verdict, Refusal) {
        let limit = self.model.spec.timeout;
        let (verdict, why) = tokio::select! {
            () = sleep(limit.0) => (Verdict::Failed(None), format!("the call took longer than the model's timeout of {limit}")),
            () = self.out_of_time.cancelled() => (Verdict::Interrupted, "the proxy's pod stopped during the call".into()),
        };
        let is_final = verdict != Verdict::Interrupted;
        (
            verdict,
            RefusalKind::ProviderBrokeOff.because(why).final_if(is_final),
        )
    }
}

pub(super) fn log(origin: Origin, failure: &Failure) {
    tracing::warn!(
        namespace = origin.namespace,
        error = failure.message,
        "a model call failed"
    );
}
