//! Credentials of the three clouds, from Secrets or the pod's workload identity, and the pod's token for a shared model.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Context as _;
use aws_lc_rs::{digest, hmac};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use hyper::http;
use reqsign_aws_v4::{self as aws, PayloadChecksumMode, PayloadHash, PercentEncodingMode};
use reqsign_core::{Context, Error, FileRead, HttpSend, OsEnv, Signer, crypto::CryptoProvider};
use reqsign_google as google;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use serde::Deserialize;

use crate::{
    api::{ModelConfigSpec, Provider, stand_in_name},
    bundle::{Problem, ProblemKind},
    http::{self as client, Credentials, Secrets, Trust},
};

const TOKEN_TIMEOUT: Duration = Duration::from_secs(15);
const TOKEN_BYTES_MAX: usize = 1 << 20;
const GOOGLE_SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
/// Microsoft's own clouds, other than the public one, by the end of a resource's host.
const AZURE_DOMAINS: [&str; 2] = ["azure.us", "azure.cn"];

pub(super) enum Identity {
    Aws(Signer<aws::Credential>),
    Google(Signer<google::Credential>),
    /// The token, and when to replace it.
    Azure(tokio::sync::Mutex<Option<(HeaderValue, Instant)>>),
    /// The kubelet keeps the file fresh.
    Pod(PathBuf),
}

impl Identity {
    pub fn of_pod(tokens_dir: &Path, shared_model: &str) -> Result<Self, Problem> {
        let file = tokens_dir.join(stand_in_name(shared_model));
        let why = format!("waiting for a pod that has a token for ClusterModelConfig \"{shared_model}\"");
        file.exists()
            .then_some(Self::Pod(file))
            .ok_or_else(|| ProblemKind::Connecting.because(why))
    }

    /// `None` where an API key, or nothing, is enough.
    pub fn of(
        spec: &ModelConfigSpec,
        credentials: &mut Credentials,
        secrets: &Secrets,
    ) -> Result<Option<Self>, Problem> {
        let context = || {
            Context::new()
                .with_env(OsEnv)
                .with_file_read(System)
                .with_http_send(System)
                .with_crypto(System)
        };
        Ok(Some(match (spec.provider, &spec.bedrock, &spec.vertex_ai) {
            _ if spec.has_key() => return Ok(None),
            (Provider::AzureOpenAI, ..) => Self::Azure(Default::default()),
            (_, Some(bedrock), _) => {
                let signer = aws::RequestSigner::new("bedrock", &bedrock.region)
                    .with_percent_encoding_mode(PercentEncodingMode::Double)
                    .with_payload_checksum_mode(PayloadChecksumMode::NoHeader);
                let mut text = |reference: &Option<_>| {
                    reference
                        .as_ref()
                        .map(|reference| credentials.secret_text(reference, secrets))
                        .transpose()
                };
                let id = text(&bedrock.access_key_id_secret_ref)?;
                let key = text(&bedrock.secret_access_key_secret_ref)?;
                let token = text(&bedrock.session_token_secret_ref)?;
                Self::Aws(
                    match id
                        .zip(key)
                        .map(|(id, key)| aws::StaticCredentialProvider::new(&id, &key))
                    {
                        Some(keys) => Signer::new(
                            context(),
                            token
                                .iter()
                                .fold(keys, |keys, token| keys.with_session_token(token)),
                            signer,
                        ),
                        // The node's own role is not the agent's to use.
                        None => Signer::new(
                            context(),
                            aws::DefaultCredentialProvider::builder()
                                .no_imds()
                                .no_process()
                                .no_sso()
                                .build(),
                            signer,
                        ),
                    },
                )
            }
            (.., Some(vertex)) => {
                let signer = google::RequestSigner::new("aiplatform").with_scope(GOOGLE_SCOPE);
                Self::Google(
                    match vertex
                        .credentials_secret_ref
                        .as_ref()
                        .map(|reference| secrets.value(reference))
                        .transpose()?
                    {
                        Some(json) => Signer::new(
                            context(),
                            google::StaticCredentialProvider::new(String::from_utf8_lossy(&json))
                                .with_scope(GOOGLE_SCOPE),
                            signer,
                        ),
                        None => Signer::new(context(), google::DefaultCredentialProvider::new(), signer),
                    },
                )
            }
            _ => return Ok(None),
        }))
    }

    pub async fn authorise(&self, request: &mut reqwest::Request) -> anyhow::Result<()> {
        let (mut head, ()) = http::Request::post(request.url().as_str()).body(())?.into_parts();
        match self {
            Self::Aws(signer) => {
                let body = request
                    .body()
                    .and_then(reqwest::Body::as_bytes)
                    .unwrap_or_default();
                head.extensions
                    .insert(PayloadHash::new(reqsign_core::hash::hex_sha256(&System, body)?)?);
                signer.sign(&mut head, None).await?;
            }
            Self::Google(signer) => signer.sign(&mut head, None).await?,
            Self::Pod(file) => {
                let mut header =
                    HeaderValue::try_from(format!("Bearer {}", std::fs::read_to_string(file)?.trim()))?;
                header.set_sensitive(true);
                head.headers.insert(AUTHORIZATION, header);
            }
            Self::Azure(cached) => {
                let mut cached = cached.lock().await;
                let current = match cached.take().filter(|(_, stale_at)| Instant::now() < *stale_at) {
                    Some(current) => current,
                    None => azure_token(&azure_scope(request.url())).await?,
                };
                head.headers
                    .insert(AUTHORIZATION, cached.insert(current).0.clone());
            }
        }
        request.headers_mut().extend(head.headers);
        Ok(())
    }
}

fn azure_scope(url: &reqwest::Url) -> String {
    let host = url.host_str().unwrap_or_default();
    let domain = AZURE_DOMAINS
        .into_iter()
        .find(|domain| host.ends_with(&format!(".{domain}")));
    format!(
        "https://cognitiveservices.{}/.default",
        domain.unwrap_or("azure.com")
    )
}

/// Trades the token that Azure Workload Identity mounts for one of Microsoft Entra's.
async fn azure_token(scope: &str) -> anyhow::Result<(HeaderValue, Instant)> {
    #[derive(Deserialize)]
    struct Issued {
        access_token: String,
        expires_in: u32,
    }
    let variable = |name| {
        std::env::var(name).with_context(|| {
            format!("{name} is not set; set apiKeySecretRef, or turn on Azure Workload Identity")
        })
    };
    let assertion = std::fs::read_to_string(variable("AZURE_FEDERATED_TOKEN_FILE")?)?;
    let form = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs([
            ("grant_type", "client_credentials"),
            ("scope", scope),
            ("client_id", &variable("AZURE_CLIENT_ID")?),
        ])
        .extend_pairs([
            (
                "client_assertion_type",
                "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            ),
            ("client_assertion", assertion.trim()),
        ])
        .finish();
    let url = format!(
        "{}/{}/oauth2/v2.0/token",
        variable("AZURE_AUTHORITY_HOST")?.trim_end_matches('/'),
        variable("AZURE_TENANT_ID")?
    );
    let response = exchange(
        http::Request::post(url)
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(form.into())?,
    )
    .await?;
    anyhow::ensure!(
        response.status().is_success(),
        "Microsoft Entra answered {}: {}",
        response.status(),
        String::from_utf8_lossy(response.body())
    );
    let issued: Issued = serde_json::from_slice(response.body())?;
    let mut header = HeaderValue::try_from(format!("Bearer {}", issued.access_token))?;
    header.set_sensitive(true);
    Ok((
        header,
        Instant::now() + Duration::from_secs(u64::from(issued.expires_in) * 3 / 4),
    ))
}

/// Tokens are fetched about once an hour, so no client is kept. Plain HTTP is the node's own agent,
/// which no proxy could reach.
async fn exchange(request: http::Request<Bytes>) -> anyhow::Result<http::Response<Bytes>> {
    let url = request.uri().to_string();
    let http = if url.starts_with("http://") {
        client::direct_client(Trust::Nobody)
    } else {
        client::client(&url, Trust::System, Default::default())
    }?;
    let mut request = reqwest::Request::try_from(request)?;
    *request.timeout_mut() = Some(TOKEN_TIMEOUT);
    let response = http.execute(request).await?;
    let status = response.status();
    let headers = response.headers().clone();
    let mut answer = http::Response::new(client::body_start(response, TOKEN_BYTES_MAX).await.into());
    (*answer.status_mut(), *answer.headers_mut()) = (status, headers);
    Ok(answer)
}

/// What reqsign needs from its host, on the libraries that are here already.
#[derive(Debug)]
struct System;

impl FileRead for System {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        std::fs::read(path)
            .map_err(|error| Error::unexpected(format!("cannot read {path}")).with_source(error))
    }
}

impl HttpSend for System {
    async fn http_send(&self, request: http::Request<Bytes>) -> reqsign_core::Result<http::Response<Bytes>> {
        exchange(request)
            .await
            .map_err(|error| Error::unexpected("cannot fetch credentials").with_source(error))
    }
}

fn sized<const N: usize>(bytes: &[u8]) -> reqsign_core::Result<[u8; N]> {
    bytes
        .try_into()
        .map_err(|_| Error::unexpected("a digest has the wrong length"))
}

impl CryptoProvider for System {
    fn sha1(&self, _: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        Err(Error::config_invalid("SHA-1 is not used"))
    }

    fn hmac_sha1(&self, _: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        self.sha1(input)
    }

    fn sha256(&self, input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        sized(digest::digest(&digest::SHA256, input).as_ref())
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input).as_ref())
    }

    fn rsa_pkcs1v15_sha256_sign(&self, pem: &[u8], message: &[u8]) -> reqsign_core::Result<Vec<u8>> {
        let key = jsonwebtoken::EncodingKey::from_rsa_pem(pem);
        let signature =
            key.and_then(|key| jsonwebtoken::crypto::sign(message, &key, jsonwebtoken::Algorithm::RS256));
        signature
            .ok()
            .and_then(|text| BASE64_URL_SAFE_NO_PAD.decode(text).ok())
            .ok_or_else(|| Error::credential_invalid("the private key is not RSA in PEM"))
    }
}

#[test]
fn each_of_azures_clouds_has_its_scope() {
    for domain in ["azure.us", "azure.cn", "azure.com"] {
        let url = format!("https://team.openai.{domain}/openai/v1").parse().unwrap();
        assert_eq!(
            azure_scope(&url),
            format!("https://cognitiveservices.{domain}/.default")
        );
    }
}
