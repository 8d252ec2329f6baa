//! The keys that an issuer signs tokens with: the cluster's, or an OIDC provider's.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, ensure};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, jwk::Jwk};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::review::{self, Reviewer};
use crate::http::{self, Trust};

/// Keys are fetched again, used or not, so that withdrawn ones stop working.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
/// Anyone can send an unknown key id, so fetches are spaced.
const FETCH_INTERVAL_MIN: Duration = Duration::from_secs(2);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const CHECK_WAIT: Duration = Duration::from_millis(500);
const DOCUMENT_BYTES_MAX: usize = 1 << 20;
const VERIFIED_TOKENS_MAX: usize = 2048;
const VERIFIED_TOKEN_BYTES_MAX: usize = 4096;

pub struct KeySet {
    pub issuer: String,
    /// Whether even the key of the pod's own token is not among them.
    pub lacks_own_key: bool,
    keys: Vec<(String, DecodingKey)>,
    /// The tokens that these keys have been found to sign, with their claims.
    verified: Mutex<HashMap<String, Arc<Value>>>,
}

impl KeySet {
    pub fn key(&self, id: &str) -> Option<&DecodingKey> {
        self.keys
            .iter()
            .find(|(known, _)| known == id)
            .map(|(_, key)| key)
    }

    pub fn remember(&self, token: &str, claims: Arc<Value>) {
        let mut verified = self.verified.lock().unwrap_or_else(PoisonError::into_inner);
        if verified.len() >= VERIFIED_TOKENS_MAX {
            verified.clear();
        }
        verified.extend((token.len() <= VERIFIED_TOKEN_BYTES_MAX).then(|| (token.into(), claims)));
    }
}

pub enum KeySource {
    Cluster {
        api_server: String,
        service_account_dir: PathBuf,
    },
    Oidc {
        issuer: String,
    },
}

pub struct Keys {
    source: KeySource,
    known: Mutex<Option<Arc<KeySet>>>,
    last_fetch: tokio::sync::Mutex<Option<Instant>>,
    last_failure: Mutex<Option<String>>,
    reviewer: Reviewer,
    published: OnceLock<Arc<Self>>,
    /// Set once a valid token has had a key that is not served. From then on, an unknown key is no news.
    is_incomplete: AtomicBool,
}

impl Keys {
    pub fn new(source: KeySource) -> Arc<Self> {
        let keys = Arc::new(Self {
            source,
            known: Mutex::default(),
            last_fetch: Default::default(),
            last_failure: Mutex::default(),
            reviewer: Reviewer::default(),
            published: OnceLock::new(),
            is_incomplete: AtomicBool::new(false),
        });
        let kept = Arc::downgrade(&keys);
        tokio::spawn(async move {
            loop {
                sleep(REFRESH_INTERVAL).await;
                let Some(keys) = kept.upgrade() else { return };
                keys.refresh().await;
            }
        });
        keys
    }

    /// The best keys to be had for a token with this key id. Known keys keep working while their
    /// issuer is away.
    pub async fn for_key_id(&self, id: &str) -> Option<Arc<KeySet>> {
        if self.known().is_none_or(|set| {
            set.key(id).is_none() && !set.lacks_own_key && !self.is_incomplete.load(Relaxed)
        }) {
            self.refresh().await;
        }
        self.known()
    }

    /// For a token whose key is not served: the user that the API server takes it for. `None` if it is not valid.
    pub async fn review(&self, token: &str, audiences: &[String]) -> anyhow::Result<Option<String>> {
        let KeySource::Cluster {
            api_server,
            service_account_dir,
        } = &self.source
        else {
            return Ok(None);
        };
        let user = self
            .reviewer
            .user(api_server, service_account_dir, token, audiences)
            .await?;
        self.is_incomplete.fetch_or(user.is_some(), Relaxed);
        Ok(user)
    }

    /// The keys at the cluster's issuer's own address, for a pod that may not have tokens reviewed.
    pub fn published(&self, issuer: &str) -> Arc<Self> {
        self.published
            .get_or_init(|| {
                Self::new(KeySource::Oidc {
                    issuer: issuer.into(),
                })
            })
            .clone()
    }

    /// Fails until keys have been fetched once, with the reason if a fetch has failed. It tries again meanwhile.
    pub async fn check(self: &Arc<Self>) -> Result<(), Option<String>> {
        if self.known().is_none() {
            let keys = self.clone();
            let _ = tokio::time::timeout(CHECK_WAIT, tokio::spawn(async move { keys.refresh().await })).await;
        }
        self.known().map(drop).ok_or_else(|| {
            self.last_failure
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .clone()
        })
    }

    /// The claims of a token that was found valid under the present keys, and has not expired since.
    pub fn recall(&self, token: &str) -> Option<Arc<Value>> {
        let set = self.known()?;
        let claims = set
            .verified
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get(token)?
            .clone();
        (claims["exp"].as_u64()? > jsonwebtoken::get_current_timestamp()).then_some(claims)
    }

    pub async fn refresh(&self) {
        let mut last_fetch = self.last_fetch.lock().await;
        if last_fetch.is_some_and(|time| time.elapsed() < FETCH_INTERVAL_MIN) {
            return;
        }
        match self.fetch().await {
            Ok(set) => *self.known.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(set)),
            Err(error) => {
                let error = format!("{error:#}");
                tracing::warn!(error, "cannot fetch an issuer's signing keys");
                *self.last_failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
            }
        }
        *last_fetch = Some(Instant::now());
    }

    fn known(&self) -> Option<Arc<KeySet>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    async fn fetch(&self) -> anyhow::Result<KeySet> {
        let mut own_key = None;
        let (issuer, request) = match &self.source {
            // The API server itself is asked, as the issuer's advertised address may be out of reach.
            KeySource::Cluster {
                api_server,
                service_account_dir,
            } => {
                let (client, token) = review::sign_in(service_account_dir)?;
                own_key = jsonwebtoken::decode_header(&token)?.kid;
                (
                    issuer_of(&token).context("the pod's token is malformed")?,
                    client
                        .get(format!("{api_server}/openid/v1/jwks"))
                        .bearer_auth(token),
                )
            }
            KeySource::Oidc { issuer } => {
                let client = http::client(issuer, Trust::for_url(issuer, None), Default::default())?;
                let discovery = document(client.get(format!(
                    "{}/.well-known/openid-configuration",
                    issuer.trim_end_matches('/')
                )))
                .await?;
                let url = discovery["jwks_uri"]
                    .as_str()
                    .context("the issuer names no jwks_uri")?;
                ensure!(
                    url.starts_with("https://") || issuer.starts_with("http://"),
                    "the issuer's jwks_uri is not https"
                );
                (issuer.clone(), client.get(url))
            }
        };
        let usable = |key: &Value| {
            let key = Jwk::deserialize(key).ok()?;
            // A published shared secret would let anyone sign.
            let decoding = DecodingKey::from_jwk(&key)
                .ok()
                .filter(|key| key.family() != AlgorithmFamily::Hmac)?;
            Some((key.common.key_id.unwrap_or_default(), decoding))
        };
        let keys: Vec<(String, DecodingKey)> = document(request).await?["keys"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(usable)
            .collect();
        Ok(KeySet {
            issuer,
            lacks_own_key: own_key.is_some_and(|own| keys.iter().all(|(id, _)| *id != own)),
            keys,
            verified: Mutex::default(),
        })
    }
}

/// Who a token says it is from, before anything is checked.
pub fn issuer_of(token: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Claims {
        iss: String,
    }
    jsonwebtoken::dangerous::insecure_decode_claims::<Claims>(token)
        .ok()
        .map(|claims| claims.iss)
}

async fn document(request: reqwest::RequestBuilder) -> anyhow::Result<Value> {
    let response = request.timeout(FETCH_TIMEOUT).send().await?.error_for_status()?;
    Ok(serde_json::from_slice(
        &http::body_start(response, DOCUMENT_BYTES_MAX).await,
    )?)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    use axum::{Json, Router};
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn a_withdrawn_key_is_dropped_though_nobody_calls() {
        static KEY_ID: AtomicU8 = AtomicU8::new(1);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let issuer = format!("http://{}", listener.local_addr().unwrap());
        let url = issuer.clone();
        let both_documents = async move || {
            let key =
                json!({"kty": "RSA", "kid": KEY_ID.load(Relaxed).to_string(), "n": "AQAB", "e": "AQAB"});
            Json(json!({"jwks_uri": url, "keys": [key]}))
        };
        tokio::spawn(axum::serve(listener, Router::new().fallback(both_documents)).into_future());
        let keys = Keys::new(KeySource::Oidc { issuer });
        assert!(keys.for_key_id("1").await.unwrap().key("1").is_some());

        KEY_ID.store(2, Relaxed);
        tokio::time::pause();
        tokio::time::advance(REFRESH_INTERVAL).await;
        tokio::time::resume();
        let dropped = async {
            while keys.known().unwrap().key("1").is_some() {
                sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), dropped)
            .await
            .unwrap();
    }
}
