//! The part of an API server that issues tokens and publishes its keys.

use std::{
    path::Path,
    sync::{Arc, Mutex},
};

use aws_lc_rs::{
    rand::SystemRandom,
    rsa::{KeyPair, KeySize},
    signature::{KeyPair as _, RSA_PKCS1_SHA256},
};
use axum::{Json, Router, routing::get};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use serde_json::{Value, json};
use tokio::net::TcpListener;

/// Each key's id is its position.
type Keys = Arc<Mutex<Vec<KeyPair>>>;

pub struct Issuer {
    pub url: String,
    keys: Keys,
}

impl Issuer {
    /// Also writes a pod's `token` and `ca.crt` to `dir`.
    pub async fn start(dir: &Path) -> Self {
        let (listener, url) = super::listen("127.0.0.1").await;
        Self::serve(dir, listener, url)
    }

    pub async fn behind_tls(dir: &Path, host: &str, certificate: super::proxy::Certificate) -> Self {
        let (listener, url) = super::listen("127.0.0.1").await;
        Self::serve(
            dir,
            listener,
            super::proxy::tls_on(host, &url, Arc::new(Mutex::new(certificate))).await,
        )
    }

    fn serve(dir: &Path, listener: TcpListener, url: String) -> Self {
        let issuer = Self {
            url,
            keys: Keys::default(),
        };
        issuer.add_key();
        let keys = issuer.keys.clone();
        let discovery =
            Json(json!({"issuer": issuer.url, "jwks_uri": format!("{}/openid/v1/jwks", issuer.url)}));
        let router = Router::new()
            .route("/openid/v1/jwks", get(async move || Json(published(&keys))))
            .route("/.well-known/openid-configuration", get(discovery));
        tokio::spawn(axum::serve(listener, router).into_future());
        std::fs::write(dir.join("token"), issuer.token("default:helper", "api")).unwrap();
        std::fs::write(dir.join("ca.crt"), super::proxy::Certificate::new().pem).unwrap();
        issuer
    }

    /// Later tokens are signed with the new key.
    pub fn add_key(&self) {
        self.keys
            .lock()
            .unwrap()
            .push(KeyPair::generate(KeySize::Rsa2048).unwrap());
    }

    /// `account` is `NAMESPACE:NAME`.
    pub fn claims(account: &str, audience: &str) -> Value {
        let now = jiff::Timestamp::now().as_second();
        json!({"iss": "https://cluster", "sub": format!("system:serviceaccount:{account}"), "aud": [audience], "iat": now, "exp": now + 3600})
    }

    pub fn token(&self, account: &str, audience: &str) -> String {
        self.sign(&Self::claims(account, audience))
    }

    pub fn sign(&self, claims: &Value) -> String {
        let keys = self.keys.lock().unwrap();
        let header = json!({"alg": "RS256", "kid": (keys.len() - 1).to_string()});
        let content = format!(
            "{}.{}",
            BASE64.encode(header.to_string()),
            BASE64.encode(claims.to_string())
        );
        let mut signature = [0; 256];
        keys.last()
            .unwrap()
            .sign(
                &RSA_PKCS1_SHA256,
                &SystemRandom::new(),
                content.as_bytes(),
                &mut signature,
            )
            .unwrap();
        format!("{content}.{}", BASE64.encode(signature))
    }
}

fn published(keys: &Keys) -> Value {
    let describe = |(id, key): (usize, &KeyPair)| {
        let public = key.public_key();
        let modulus = BASE64.encode(public.modulus().big_endian_without_leading_zero());
        let exponent = BASE64.encode(public.exponent().big_endian_without_leading_zero());
        json!({"kty": "RSA", "use": "sig", "alg": "RS256", "kid": id.to_string(), "n": modulus, "e": exponent})
    };
    json!({"keys": keys.lock().unwrap().iter().enumerate().map(describe).collect::<Vec<_>>()})
}
