//! Talks to one pod. Nothing that it says or fails to say may cost the controller much.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use kube::{Api, Client, api::PostParams};
use prometheus_client::metrics::counter::Counter;
use serde::Serialize;
use serde_json::Value;

use super::state::{Reading, ScrapeState};
use crate::{
    api::SHARED_PREFIX,
    bundle::{Audience, READY_PATH, REPORT_PATH, Report},
    compile::Installation,
    controller::{
        excerpt,
        key::{Key, Trigger},
        lock,
    },
    http::{self, Events, Trust, retry::backoff},
};

const REPORT_BYTES_MAX: usize = 256 << 10;
/// A shared model's pod is the platform's own, and has an account with every Budget.
const SHARED_REPORT_BYTES_MAX: usize = 16 << 20;
/// Of the part of a report that goes into status.
const TOTALS_BYTES_MAX: usize = 32 << 10;
const STORE_ID_BYTES_MAX: usize = 64;
/// A pod sends keep-alives three times as often.
const SILENCE_MAX: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
const TOKEN_REUSE: Duration = Duration::from_secs(300);
/// A pod that floods is read no faster than this.
const READ_INTERVAL_MIN: Duration = Duration::from_millis(50);
/// A new problem, bundle or store is written at once, so a pod may bring only a burst of those, and
/// then one in each interval.
const NEWS_INTERVAL: Duration = Duration::from_secs(3);
const NEWS_BURST: u32 = 8;
/// One broken connection is not yet news.
const FAILURES_TOLERATED: u32 = 2;

pub struct Connector {
    client: Client,
    http: reqwest::Client,
    installation: Installation,
    trigger: Trigger,
    /// By Agent, each with when it was minted.
    tokens: Mutex<HashMap<Key, (String, Instant)>>,
    counters: ScrapeCounters,
}

#[derive(Clone, Default)]
pub struct ScrapeCounters {
    pub reports: Counter,
    pub errors: Counter,
}

pub struct Target {
    pub agent: Key,
    pub address: SocketAddr,
    pub state: Arc<Mutex<ScrapeState>>,
}

impl Connector {
    pub fn new(client: Client, installation: Installation, trigger: Trigger) -> anyhow::Result<Self> {
        let http = http::direct_client(Trust::Nobody)?;
        Ok(Self {
            client,
            http,
            installation,
            trigger,
            tokens: Mutex::default(),
            counters: ScrapeCounters::default(),
        })
    }

    pub fn counters(&self) -> ScrapeCounters {
        self.counters.clone()
    }

    pub fn forget_token(&self, agent: &Key) {
        lock(&self.tokens).remove(agent);
    }

    /// Reads the pod's reports until it is dropped, and connects again whenever it must.
    pub async fn follow(self: Arc<Self>, target: Target) {
        let mut failures = 0;
        let mut news_spent_until = Instant::now();
        loop {
            let Err(error) = self
                .read_reports(&target, &mut failures, &mut news_spent_until)
                .await
            else {
                continue;
            };
            failures += 1;
            self.counters.errors.inc();
            if failures > FAILURES_TOLERATED {
                let reading = match self.why_keyless(target.address).await {
                    Some(why) => Reading::Keyless(why),
                    None => Reading::Unreachable(excerpt(&error.root_cause().to_string(), 300)),
                };
                if lock(&target.state).set_reading(reading) {
                    self.trigger.agent(&target.agent);
                }
            }
            tokio::time::sleep(backoff(
                failures - 1,
                Duration::from_millis(250),
                Duration::from_secs(5),
            ))
            .await;
        }
    }

    async fn why_keyless(&self, address: SocketAddr) -> Option<String> {
        let response = self
            .http
            .get(format!("http://{address}{READY_PATH}"))
            .timeout(2 * REQUEST_TIMEOUT)
            .send()
            .await
            .ok()?;
        let is_unready = response.status() == reqwest::StatusCode::SERVICE_UNAVAILABLE;
        let why = http::body_start(response, 300).await;
        (is_unready && !why.is_empty()).then(|| excerpt(&String::from_utf8_lossy(&why), 300))
    }

    /// Returns `Ok` to be called again at once.
    async fn read_reports(
        &self,
        target: &Target,
        failures: &mut u32,
        news_spent_until: &mut Instant,
    ) -> anyhow::Result<()> {
        let token = self.mint_token(&target.agent).await?;
        let mut url = reqwest::Url::parse(&format!("http://{}{REPORT_PATH}", target.address))?;
        let recorded = lock(&target.state).recorded().clone();
        url.query_pairs_mut()
            .append_pair("heard", &serde_json::to_string(&recorded)?);
        let response =
            tokio::time::timeout(CONNECT_TIMEOUT, self.http.get(url).bearer_auth(token).send()).await??;
        ensure!(
            response.status().is_success(),
            "it answered HTTP {}",
            response.status()
        );
        let is_shared = target.agent.shared_model().is_some();
        let bytes_max = if is_shared {
            SHARED_REPORT_BYTES_MAX
        } else {
            REPORT_BYTES_MAX
        };
        let mut events = Events::new(response, SILENCE_MAX, bytes_max);
        let mut has_dropped_rows = false;
        loop {
            let data = tokio::select! {
                data = events.next() => data?.context("it closed the stream")?,
                () = tokio::time::sleep(Duration::from_secs(1)), if has_dropped_rows => {
                    if lock(&target.state).is_all_recorded() { return Ok(()) } else { continue }
                }
            };
            let mut report = if is_shared {
                serde_json::from_str(&data)?
            } else if target.agent.hosted_tools().is_some() {
                Report {
                    statement: None,
                    ..serde_json::from_str(&data)?
                }
            } else {
                checked(&data)?
            };
            let is_news = {
                let mut state = lock(&target.state);
                if has_dropped_rows && state.is_all_recorded() {
                    return Ok(());
                }
                state.take_rows(report.statement.as_mut(), &mut has_dropped_rows);
                state.last().is_none_or(|last| {
                    headline(last) != headline(&report)
                        || (report.discovery.is_some() && report.discovery != last.discovery)
                })
            };
            if is_news && !is_shared {
                *news_spent_until = Instant::now().max(*news_spent_until) + NEWS_INTERVAL;
                let in_debt =
                    news_spent_until.saturating_duration_since(Instant::now() + NEWS_INTERVAL * NEWS_BURST);
                tokio::time::sleep(in_debt).await;
            }
            *failures = 0;
            self.counters.reports.inc();
            lock(&target.state).add_report(report);
            self.trigger.agent(&target.agent);
            tokio::time::sleep(READ_INTERVAL_MIN).await;
        }
    }

    pub async fn post(
        &self,
        agent: &Key,
        address: SocketAddr,
        path: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<()> {
        // A token is kept only while it works.
        let kept = lock(&self.tokens)
            .remove(agent)
            .filter(|(_, minted)| minted.elapsed() < TOKEN_REUSE);
        let token = match kept {
            Some(kept) => kept,
            None => (self.mint_token(agent).await?, Instant::now()),
        };
        let request = self
            .http
            .post(format!("http://{address}{path}"))
            .bearer_auth(&token.0);
        request
            .json(body)
            .timeout(REQUEST_TIMEOUT)
            .send()
            .await?
            .error_for_status()?;
        lock(&self.tokens).insert(agent.clone(), token);
        Ok(())
    }

    async fn mint_token(&self, agent: &Key) -> anyhow::Result<String> {
        let Installation {
            controller_namespace,
            controller_service_account,
            ..
        } = &self.installation;
        let audience = Audience::Report.of(&agent.namespace, &agent.name);
        mint_token(
            &self.client,
            controller_namespace,
            controller_service_account,
            audience,
        )
        .await
    }
}

fn headline(report: &Report) -> impl PartialEq {
    (
        &report.bundle,
        &report.problem,
        &report.budgets,
        report.has_unattributed_calls,
        report.statement.as_ref().map(|it| &it.store_id),
    )
}

fn checked(data: &str) -> anyhow::Result<Report> {
    fn fits_kubernetes(value: &Value) -> bool {
        match value {
            Value::Number(number) => number.is_i64(),
            Value::Array(items) => items.iter().all(fits_kubernetes),
            Value::Object(fields) => fields.values().all(fits_kubernetes),
            _ => true,
        }
    }
    ensure!(data.len() <= REPORT_BYTES_MAX, "its report is too large");
    let json: Value = serde_json::from_str(data)?;
    ensure!(
        fits_kubernetes(&json),
        "its report has a number that is out of range"
    );
    let totals_bytes = [&json["totals"], &json["opening"]].map(|totals| totals.to_string().len());
    ensure!(
        totals_bytes.iter().all(|bytes| *bytes <= TOTALS_BYTES_MAX),
        "its totals are too large"
    );
    let report: Report = serde_json::from_value(json)?;
    ensure!(
        report.statement.as_ref().is_none_or(
            |it| it.store_id.len() <= STORE_ID_BYTES_MAX && !it.store_id.starts_with(SHARED_PREFIX)
        ),
        "its store's id is too long, or a shared model's"
    );
    ensure!(
        report.statement.is_some() || report.problem.is_some(),
        "its report has no totals"
    );
    Ok(report)
}

/// A ten-minute token of a ServiceAccount, for one audience.
pub async fn mint_token(
    client: &Client,
    namespace: &str,
    account: &str,
    audience: String,
) -> anyhow::Result<String> {
    let spec = TokenRequestSpec {
        audiences: vec![audience],
        expiration_seconds: Some(600),
        ..Default::default()
    };
    let accounts: Api<ServiceAccount> = Api::namespaced(client.clone(), namespace);
    let issued = accounts
        .create_token_request(
            account,
            &PostParams::default(),
            &TokenRequest {
                spec,
                ..Default::default()
            },
        )
        .await?;
    Ok(issued.status.context("the API server issued no token")?.token)
}
