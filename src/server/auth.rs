//! Who a request is from, and whether they may be here.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use jsonwebtoken::{Validation, errors::ErrorKind as TokenError};
use serde::Deserialize;
use serde_json::Value;

use super::ClusterKeys;
use crate::{
    a2a::{Error, ErrorKind},
    bundle::{Audience, Bundle},
    runtime::Caller,
};

pub enum Gate {
    /// Callers bring ServiceAccount tokens.
    Cluster(Arc<ClusterKeys>),
    /// Every program on this machine is the administrator, but no web page is.
    Loopback,
}

/// What a valid token says.
#[derive(Deserialize)]
struct Claims {
    sub: String,
    aud: Value,
}

impl Claims {
    fn is_for(&self, audience: Audience, bundle: &Bundle) -> bool {
        let audience = audience.of(&bundle.namespace, &bundle.name);
        self.aud == audience || self.aud.as_array().is_some_and(|all| all.iter().any(|one| *one == audience))
    }

    fn is_admin(&self, bundle: &Bundle) -> bool {
        self.sub == bundle.admin && self.is_for(Audience::Admin, bundle)
    }
}

impl Gate {
    /// Admits a request to the A2A methods.
    pub async fn caller(&self, headers: &HeaderMap, bundle: &Bundle) -> Result<Caller, Error> {
        let keys = match self {
            Self::Loopback => return check_not_a_web_page(headers).map(|()| Caller::Admin("local".into())),
            Self::Cluster(_) if bundle.access.anonymous && !headers.contains_key(header::AUTHORIZATION) => {
                return Ok(Caller::Anonymous);
            }
            Self::Cluster(keys) => keys,
        };
        let claims = verify(keys, headers, bundle).await?;
        if claims.is_admin(bundle) {
            Ok(Caller::Admin(claims.sub))
        } else if claims.is_for(Audience::Call, bundle) && may_call(bundle, &claims.sub) {
            Ok(Caller::Named(claims.sub))
        } else {
            Err(ErrorKind::PermissionDenied
                .because(format!("the Agent's spec.access does not admit {}", claims.sub)))
        }
    }

    /// Admits the controller and the administrator.
    pub async fn bookkeeper(&self, headers: &HeaderMap, bundle: &Bundle) -> Result<(), Error> {
        let Self::Cluster(keys) = self else { return check_not_a_web_page(headers) };
        let claims = verify(keys, headers, bundle).await?;
        if claims.is_admin(bundle)
            || (claims.sub == bundle.controller && claims.is_for(Audience::Report, bundle))
        {
            return Ok(());
        }
        let audience = Audience::Admin.of(&bundle.namespace, &bundle.name);
        Err(ErrorKind::PermissionDenied
            .because(format!("this needs a token of {} for {audience}", bundle.admin)))
    }
}

fn may_call(bundle: &Bundle, subject: &str) -> bool {
    let account = subject.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'));
    account.is_some_and(|(namespace, name)| bundle.access.admits(namespace, name))
}

async fn verify(keys: &Arc<ClusterKeys>, headers: &HeaderMap, bundle: &Bundle) -> Result<Claims, Error> {
    let audience = |audience: Audience| audience.of(&bundle.namespace, &bundle.name);
    let refuse = |problem: &str| {
        let wanted = audience(Audience::Call);
        ErrorKind::Unauthenticated
            .because(format!("{problem}; send a ServiceAccount token for the audience {wanted}"))
    };
    let credentials =
        headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let token = bearer.ok_or_else(|| refuse("there is no bearer token"))?.1.trim();
    let key_id = jsonwebtoken::decode_header(token).ok().and_then(|header| header.kid);
    let key_id = key_id.ok_or_else(|| refuse("the token is malformed"))?;
    let set = keys.for_key_id(&key_id).await.ok_or_else(|| {
        ErrorKind::Unavailable
            .because("the agent cannot fetch the cluster's signing keys from the API server")
    })?;
    let key = set.key(&key_id).ok_or_else(|| refuse("the token is not from this cluster"))?;

    let mut validation = Validation::new_for_family(key.family());
    validation.set_required_spec_claims(&["exp", "aud", "iss", "sub"]);
    validation.set_issuer(&[&set.issuer]);
    validation.set_audience(&[Audience::Call, Audience::Admin, Audience::Report].map(audience));
    validation.validate_nbf = true;
    jsonwebtoken::decode(token, key, &validation).map(|token| token.claims).map_err(|error| {
        match error.kind() {
            TokenError::ExpiredSignature => refuse("the token has expired"),
            TokenError::InvalidAudience => refuse("the token is for another audience"),
            _ => refuse("the token is not valid"),
        }
    })
}

/// A page can send requests to loopback, directly or by pointing its own name at it.
fn check_not_a_web_page(headers: &HeaderMap) -> Result<(), Error> {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let name = host.rsplit_once(':').map_or(host, |(name, _port)| name);
    if headers.contains_key(header::ORIGIN) || !["127.0.0.1", "localhost"].contains(&name) {
        return Err(
            ErrorKind::PermissionDenied.because("`cardinal run` serves only 127.0.0.1, and no web pages")
        );
    }
    Ok(())
}
