//! The proxy's own errors.

use std::time::Duration;

use axum::{
    http::{HeaderValue, StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
};

use crate::{
    api::ModelConfigSpec,
    bundle::REFUSAL_HEADER,
    model::relay::{self, Head, Unmeterable},
    store::StoreError,
};

/// Clients see the variants' names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RefusalKind {
    Unmeterable,
    Unauthenticated,
    /// It is 402, as clients try a 400 or a 429 again many times.
    BudgetExceeded,
    Forbidden,
    UnknownEndpoint,
    TooLarge,
    Throttled,
    Unavailable,
    /// The provider refused the platform's key, which is not the caller's fault.
    KeyRefused,
    ProviderUnreachable,
    /// The provider may have billed the call.
    ProviderBrokeOff,
}

#[derive(Debug)]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
    wait: Duration,
    /// Another try would end, and cost, the same.
    is_final: bool,
}

impl RefusalKind {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal {
            kind: self,
            message: message.into(),
            wait: Duration::from_secs(1),
            is_final: self == Self::KeyRefused,
        }
    }

    fn status(self) -> StatusCode {
        match self {
            Self::Unmeterable => StatusCode::BAD_REQUEST,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::BudgetExceeded => StatusCode::PAYMENT_REQUIRED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::UnknownEndpoint => StatusCode::NOT_FOUND,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Throttled => StatusCode::TOO_MANY_REQUESTS,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Self::KeyRefused | Self::ProviderUnreachable => StatusCode::BAD_GATEWAY,
            Self::ProviderBrokeOff => StatusCode::GATEWAY_TIMEOUT,
        }
    }
}

impl Refusal {
    pub(super) fn stopping() -> Self {
        RefusalKind::Unavailable.because("the proxy's pod is stopping; try again")
    }

    pub(super) fn for_at_least(self, wait: Duration) -> Self {
        Self {
            wait: wait.max(self.wait),
            ..self
        }
    }

    pub(super) fn final_if(self, is_final: bool) -> Self {
        Self { is_final, ..self }
    }

    /// In the shape of the model's provider.
    pub fn into_response(self, model: &ModelConfigSpec) -> Response {
        let (Head { status, mut headers }, body) =
            relay::error_reply(model, self.kind.status(), &self.message);
        headers.extend(
            HeaderValue::try_from(format!("{:?}", self.kind))
                .map(|kind| (axum::http::HeaderName::from_static(REFUSAL_HEADER), kind)),
        );
        if matches!(self.kind, RefusalKind::Throttled | RefusalKind::Unavailable) {
            headers.insert(RETRY_AFTER, (self.wait.as_secs_f64().ceil() as u64).into());
        }
        if self.is_final {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        (status, headers, body).into_response()
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        // Its words may name the platform's database.
        tracing::warn!(%error, "cannot put a call on record");
        RefusalKind::Unavailable.because("the proxy cannot put the call on record; try again")
    }
}

impl From<Unmeterable> for Refusal {
    fn from(why: Unmeterable) -> Self {
        RefusalKind::Unmeterable.because(why.to_string())
    }
}
