//! Has the API server check a token. On EKS, the keys that it serves are not those that tokens are signed with.

use std::{path::Path, time::Duration};

use anyhow::Context;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use crate::http::{self, Trust};

/// Anyone can send a token, so reviews are spaced.
const INTERVAL_MIN: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(5);

/// A client for the API server, and the pod's own token.
pub(super) fn sign_in(service_account_dir: &Path) -> anyhow::Result<(reqwest::Client, String)> {
    let read = |name| {
        std::fs::read_to_string(service_account_dir.join(name))
            .with_context(|| format!("cannot read the pod's {name}"))
    };
    let token = read("token")?.trim().to_owned();
    Ok((
        http::direct_client(Trust::Pem(read("ca.crt")?.as_bytes()))?,
        token,
    ))
}

#[derive(Default)]
pub(super) struct Reviewer {
    last: Mutex<Option<Instant>>,
}

impl Reviewer {
    /// The user that the token stands for, if it is valid for one of the audiences.
    pub async fn user(
        &self,
        api_server: &str,
        service_account_dir: &Path,
        token: &str,
        audiences: &[String],
    ) -> anyhow::Result<Option<String>> {
        tokio::time::timeout(TIMEOUT, self.take_turn())
            .await
            .context("too many tokens are waiting for a review")?;
        let (client, own_token) = sign_in(service_account_dir)?;
        let spec = TokenReviewSpec {
            audiences: Some(audiences.into()),
            token: Some(token.into()),
        };
        let request = client
            .post(format!("{api_server}/apis/authentication.k8s.io/v1/tokenreviews"))
            .bearer_auth(own_token)
            .json(&TokenReview {
                spec,
                ..TokenReview::default()
            })
            .timeout(TIMEOUT);
        let review: TokenReview = request.send().await?.error_for_status()?.json().await?;
        let status = review.status.unwrap_or_default();
        let is_for_us = status
            .audiences
            .iter()
            .flatten()
            .any(|audience| audiences.contains(audience));
        let is_valid = status.authenticated == Some(true) && is_for_us;
        Ok(if is_valid {
            status.user.and_then(|user| user.username)
        } else {
            None
        })
    }

    async fn take_turn(&self) {
        let mut last = self.last.lock().await;
        if let Some(last) = *last {
            sleep_until(last + INTERVAL_MIN).await;
        }
        *last = Some(Instant::now());
    }
}
