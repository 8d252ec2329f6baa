//! The keys that the cluster signs ServiceAccount tokens with.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Context;
use jsonwebtoken::{DecodingKey, jwk::JwkSet};
use serde::Deserialize;

use crate::http::{self, Trust};

/// After this long, keys are fetched again so that withdrawn ones stop working.
const KEYS_MAX_AGE: Duration = Duration::from_secs(600);
/// Anyone can send an unknown key id, so fetches are spaced.
const FETCH_INTERVAL_MIN: Duration = Duration::from_secs(2);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct KeySet {
    pub issuer: String,
    keys: Vec<(String, DecodingKey)>,
    fetched_at: Instant,
}

impl KeySet {
    pub fn key(&self, id: &str) -> Option<&DecodingKey> {
        self.keys.iter().find(|(known, _)| known == id).map(|(_, key)| key)
    }
}

pub struct ClusterKeys {
    api_server: String,
    service_account_dir: PathBuf,
    known: Mutex<Option<Arc<KeySet>>>,
    last_fetch: tokio::sync::Mutex<Option<Instant>>,
}

impl ClusterKeys {
    pub fn new(api_server: String, service_account_dir: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            api_server,
            service_account_dir,
            known: Mutex::default(),
            last_fetch: Default::default(),
        })
    }

    /// The best keys to be had for a token with this key id. Known keys keep working while the API
    /// server is away.
    pub async fn for_key_id(self: &Arc<Self>, id: &str) -> Option<Arc<KeySet>> {
        let Some(set) = self.known().filter(|set| set.key(id).is_some()) else {
            self.refresh().await;
            return self.known();
        };
        if set.fetched_at.elapsed() > KEYS_MAX_AGE && self.last_fetch.try_lock().is_ok() {
            let keys = self.clone();
            tokio::spawn(async move { keys.refresh().await });
        }
        Some(set)
    }

    pub async fn refresh(&self) {
        let mut last_fetch = self.last_fetch.lock().await;
        if last_fetch.is_some_and(|time| time.elapsed() < FETCH_INTERVAL_MIN) {
            return;
        }
        match self.fetch().await {
            Ok(set) => *self.known.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(set)),
            Err(error) => {
                tracing::warn!(error = format!("{error:#}"), "cannot fetch the cluster's signing keys")
            }
        }
        *last_fetch = Some(Instant::now());
    }

    fn known(&self) -> Option<Arc<KeySet>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Asks the API server itself, as the issuer's advertised address may be out of reach.
    async fn fetch(&self) -> anyhow::Result<KeySet> {
        #[derive(Deserialize)]
        struct Claims {
            iss: String,
        }
        let read = |name| {
            let path = self.service_account_dir.join(name);
            std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let token = read("token")?;
        let own: Claims = jsonwebtoken::dangerous::insecure_decode_claims(token.trim())?;
        let client = http::direct_client(Trust::Pem(read("ca.crt")?.as_bytes()))?;
        let request = client.get(format!("{}/openid/v1/jwks", self.api_server)).bearer_auth(token.trim());
        let set: JwkSet = request.timeout(FETCH_TIMEOUT).send().await?.error_for_status()?.json().await?;
        let keys = set
            .keys
            .iter()
            .filter_map(|key| Some((key.common.key_id.clone()?, DecodingKey::from_jwk(key).ok()?)));
        Ok(KeySet { issuer: own.iss, keys: keys.collect(), fetched_at: Instant::now() })
    }
}
