//! Who a request is from, and whether they may be here.

mod keys;
mod review;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use axum::http::{HeaderMap, header};
use jiff::Timestamp;
use jsonwebtoken::{Validation, errors::ErrorKind as TokenError};
use serde_json::Value;

use self::keys::issuer_of;
pub use self::keys::{KeySource, Keys};
use super::access_log;
use crate::{
    a2a::{Error, ErrorKind},
    api::OidcRule,
    bundle::{Audience, Bundle, model_audience},
    proxy::Client,
    runtime::Caller,
};

/// AWS's SDKs send no bearer token over plain HTTP, so there it is the session token.
const KEY_HEADERS: [&str; 5] = [
    "authorization",
    "x-api-key",
    "api-key",
    "x-goog-api-key",
    "x-amz-security-token",
];

pub enum Authenticator {
    /// Callers bring ServiceAccount tokens, or those of an issuer in `spec.access.oidc`.
    Tokens {
        cluster: Arc<Keys>,
        issuers: Mutex<HashMap<String, Arc<Keys>>>,
    },
    /// Every program on this machine is the administrator, but no web page is.
    Loopback,
}

/// What a valid token says.
struct Claims(Arc<Value>);

impl Claims {
    fn subject(&self) -> &str {
        self.0["sub"].as_str().unwrap_or_default()
    }

    /// Its namespace and name.
    fn service_account(&self) -> Option<(&str, &str)> {
        self.subject()
            .strip_prefix("system:serviceaccount:")?
            .split_once(':')
    }

    /// By its name, or else by a path such as `realm_access.roles`.
    fn get(&self, name: &str) -> &Value {
        self.0
            .get(name)
            .unwrap_or_else(|| name.split('.').fold(&self.0, |value, step| &value[step]))
    }

    /// Whether a claim is this value, or a list that has it. OAuth's scopes are a list in one string.
    fn has(&self, name: &str, wanted: &str) -> bool {
        let is_wanted = |value: &Value| match value {
            Value::String(text) => text == wanted,
            Value::Bool(_) | Value::Number(_) => wanted.parse::<Value>().is_ok_and(|parsed| parsed == *value),
            _ => false,
        };
        match self.get(name) {
            Value::Array(all) => all.iter().any(is_wanted),
            Value::String(scopes) if name == "scope" || name == "scp" => {
                !wanted.is_empty()
                    && wanted
                        .split(' ')
                        .all(|wanted| scopes.split(' ').any(|scope| scope == wanted))
            }
            value => is_wanted(value),
        }
    }

    /// Cognito's access tokens name a client and no audience.
    fn has_audience(&self, audience: &str) -> bool {
        self.has(
            if self.0["aud"].is_null() {
                "client_id"
            } else {
                "aud"
            },
            audience,
        )
    }

    fn is_for(&self, audience: Audience, bundle: &Bundle) -> bool {
        self.has("aud", &audience.of(&bundle.namespace, &bundle.name))
    }

    fn is_admin(&self, bundle: &Bundle) -> bool {
        self.subject() == bundle.admin && self.is_for(Audience::Admin, bundle)
    }

    fn meets(&self, rule: &OidcRule) -> bool {
        self.has_audience(&rule.audience) && rule.claims.iter().all(|(name, wanted)| self.has(name, wanted))
    }
}

impl Authenticator {
    pub fn of_cluster(cluster: Arc<Keys>) -> Self {
        Self::Tokens {
            cluster,
            issuers: Mutex::default(),
        }
    }

    /// Fails while no token of the cluster can be checked, with the reason if it is known.
    pub async fn check_keys(&self) -> Result<(), Option<String>> {
        match self {
            Self::Tokens { cluster, .. } => cluster.check().await,
            Self::Loopback => Ok(()),
        }
    }

    /// Admits a request to the A2A methods.
    pub async fn caller(&self, headers: &HeaderMap, bundle: &Bundle) -> Result<Caller, Error> {
        self.identify(headers, bundle)
            .await
            .inspect_err(access_log::refusal)
    }

    async fn identify(&self, headers: &HeaderMap, bundle: &Bundle) -> Result<Caller, Error> {
        let Self::Tokens { cluster, issuers } = self else {
            return check_not_a_web_page(headers).map(|()| Caller::Admin("local".into()));
        };
        if bundle.access.anonymous && !headers.contains_key(header::AUTHORIZATION) {
            return Ok(Caller::Anonymous);
        }
        let token = bearer(headers, bundle)?;
        let issuer = if bundle.access.oidc.is_empty() {
            None
        } else {
            issuer_of(token)
        };
        let rules: Vec<&OidcRule> = bundle
            .access
            .oidc
            .iter()
            .filter(|rule| Some(&rule.issuer.0) == issuer.as_ref())
            .collect();
        let denied = |who: &str| {
            ErrorKind::PermissionDenied.because(format!("the Agent's spec.access does not admit {who}"))
        };
        if let Some(issuer) = issuer
            && !rules.is_empty()
        {
            let fresh = |issuer: &String| {
                Keys::new(KeySource::Oidc {
                    issuer: issuer.clone(),
                })
            };
            let keys = issuers
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(issuer.clone())
                .or_insert_with_key(fresh)
                .clone();
            let claims = verify(
                &keys,
                token,
                &rules
                    .iter()
                    .map(|rule| rule.audience.to_string())
                    .collect::<Vec<_>>(),
            )
            .await?;
            // The issuer is part of the name, so that no subject can pass for another's or a ServiceAccount.
            let name = format!("{issuer}#{}", claims.subject());
            return if rules.iter().any(|rule| claims.meets(rule)) {
                Ok(Caller::Named(name))
            } else {
                Err(denied(&name))
            };
        }

        let claims = verify(cluster, token, &audiences(bundle)).await?;
        let account = claims.service_account();
        if claims.is_admin(bundle) {
            Ok(Caller::Admin(claims.subject().into()))
        } else if claims.is_for(Audience::Call, bundle)
            && account.is_some_and(|(namespace, name)| bundle.access.admits(namespace, name))
        {
            Ok(Caller::Named(claims.subject().into()))
        } else {
            Err(denied(claims.subject()))
        }
    }

    /// Checks the token of a shared model's caller, in whichever header its vendor's SDK puts a key.
    pub async fn model_client(&self, headers: &HeaderMap, shared_model: &str) -> Result<Client, Error> {
        let Self::Tokens { cluster, .. } = self else {
            return check_not_a_web_page(headers).map(|()| Client::Local);
        };
        let audience = model_audience(shared_model);
        let values = KEY_HEADERS
            .iter()
            .filter_map(|name| headers.get(*name)?.to_str().ok());
        // Every JWT begins so.
        let token = values
            .filter_map(|value| value.split_whitespace().last())
            .find(|word| word.starts_with("eyJ"));
        let token = token.ok_or_else(|| refuse("the API key is no ServiceAccount token", &audience))?;
        let claims = verify(cluster, token, std::slice::from_ref(&audience)).await?;
        let issued_at = claims.0["iat"]
            .as_i64()
            .and_then(|seconds| Timestamp::from_second(seconds).ok());
        let Some(((namespace, name), issued_at)) = claims.service_account().zip(issued_at) else {
            return Err(refuse("the token is not a ServiceAccount's", &audience));
        };
        Ok(Client::ServiceAccount {
            namespace: namespace.into(),
            name: name.into(),
            issued_at,
        })
    }

    /// The subject of a ServiceAccount's token, which is the last word of this header.
    pub async fn subject(&self, headers: &HeaderMap, name: &str, audience: String) -> Result<String, Error> {
        let Self::Tokens { cluster, .. } = self else {
            return Err(refuse("no token can be checked here", &audience));
        };
        let token = headers
            .get(name)
            .and_then(|value| value.to_str().ok()?.split_whitespace().last());
        let token = token.ok_or_else(|| refuse(&format!("there is no token in {name}"), &audience))?;
        Ok(verify(cluster, token, &[audience]).await?.subject().into())
    }

    /// Admits the controller and the administrator.
    pub async fn bookkeeper(&self, headers: &HeaderMap, bundle: &Bundle) -> Result<(), Error> {
        match self.check(Audience::Report, headers, bundle).await {
            Err(_) => self.only(Audience::Admin, headers, bundle).await,
            admitted => admitted,
        }
    }

    /// Admits the controller for `Audience::Report`, and otherwise the administrator.
    pub async fn only(&self, audience: Audience, headers: &HeaderMap, bundle: &Bundle) -> Result<(), Error> {
        self.check(audience, headers, bundle)
            .await
            .inspect_err(access_log::refusal)
    }

    async fn check(&self, audience: Audience, headers: &HeaderMap, bundle: &Bundle) -> Result<(), Error> {
        let Self::Tokens { cluster, .. } = self else {
            return check_not_a_web_page(headers);
        };
        let claims = verify(cluster, bearer(headers, bundle)?, &audiences(bundle)).await?;
        let subject = if audience == Audience::Report {
            &bundle.controller
        } else {
            &bundle.admin
        };
        if claims.subject() == subject && claims.is_for(audience, bundle) {
            return Ok(());
        }
        let audience = audience.of(&bundle.namespace, &bundle.name);
        Err(ErrorKind::PermissionDenied.because(format!(
            "this needs a token of {subject} for {audience}, and not one of {}",
            claims.subject()
        )))
    }
}

fn audiences(bundle: &Bundle) -> [String; 3] {
    [Audience::Call, Audience::Admin, Audience::Report]
        .map(|audience| audience.of(&bundle.namespace, &bundle.name))
}

fn refuse(problem: &str, audience: &str) -> Error {
    ErrorKind::Unauthenticated.because(format!("{problem}; send a token for the audience {audience}"))
}

fn bearer<'a>(headers: &'a HeaderMap, bundle: &Bundle) -> Result<&'a str, Error> {
    let credentials = headers
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    let token = credentials
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, token)| token.trim());
    token.ok_or_else(|| refuse("there is no bearer token", &audiences(bundle)[0]))
}

async fn verify(keys: &Arc<Keys>, token: &str, audiences: &[String]) -> Result<Claims, Error> {
    let is_for_us = |claims: &Claims| audiences.iter().any(|audience| claims.has_audience(audience));
    if let Some(claims) = keys.recall(token).map(Claims).filter(is_for_us) {
        return Ok(claims);
    }
    let refuse = |problem| refuse(problem, &audiences[0]);
    let key_id = jsonwebtoken::decode_header(token)
        .map_err(|_| refuse("the token is malformed"))?
        .kid
        .unwrap_or_default();
    let set = keys.for_key_id(&key_id).await.ok_or_else(|| {
        ErrorKind::Unavailable.because("the agent cannot fetch the signing keys of the token's issuer")
    })?;
    let Some(key) = set.key(&key_id) else {
        let untrusted = || refuse("the token is not from an issuer that this agent trusts");
        let claims = jsonwebtoken::dangerous::insecure_decode_claims(token).map_err(|_| untrusted())?;
        let claims = Claims(Arc::new(claims));
        if claims.0["iss"] != set.issuer || !is_for_us(&claims) {
            return Err(untrusted());
        }
        return match keys.review(token, audiences).await {
            Ok(Some(user)) if user == claims.subject() => {
                set.remember(token, claims.0.clone());
                Ok(claims)
            }
            Ok(_) => Err(untrusted()),
            Err(error) => {
                tracing::debug!(error = format!("{error:#}"), "cannot have a token reviewed");
                if !set.lacks_own_key {
                    return Err(untrusted());
                }
                let claims = Box::pin(verify(&keys.published(&set.issuer), token, audiences)).await?;
                set.remember(token, claims.0.clone());
                Ok(claims)
            }
        };
    };

    let mut validation = Validation::new_for_family(key.family());
    validation.set_required_spec_claims(&["exp", "iss", "sub"]);
    validation.set_issuer(&[&set.issuer]);
    validation.validate_aud = false;
    validation.validate_nbf = true;
    let decoded = jsonwebtoken::decode(token, key, &validation).map_err(|error| match error.kind() {
        TokenError::ExpiredSignature => refuse("the token has expired"),

        _ => refuse("the token is not valid"),
    })?;
    let claims = Claims(Arc::new(decoded.claims));
    if !is_for_us(&claims) {
        return Err(refuse("the token is for another audience"));
    }
    set.remember(token, claims.0.clone());
    Ok(claims)
}

/// A page can send requests to loopback, directly or by pointing its own name at it.
pub(super) fn check_not_a_web_page(headers: &HeaderMap) -> Result<(), Error> {
    if headers.contains_key(header::ORIGIN)
        || !["127.0.0.1", "localhost"].contains(&super::requests::host(headers))
    {
        return Err(ErrorKind::PermissionDenied.because("this port serves only 127.0.0.1, and no web pages"));
    }
    Ok(())
}
