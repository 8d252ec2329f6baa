//! Holds one stream of reports to each agent's pod.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, ensure};
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use kube::{Api, Client, api::PostParams};
use tokio_util::task::AbortOnDropHandle;

use super::{Key, Trigger, books::Statement, excerpt, lock, pods::PodFacts};
use crate::{
    api::StoreTotals,
    bundle::{Audience, HALT_PATH, PORT, REPORT_PATH, Report},
    compile::Installation,
    http::{self, Events, Trust, retry::backoff},
};

const REPORT_BYTES_MAX: usize = 128 << 10;
const STORE_ID_BYTES_MAX: usize = 64;
/// A pod sends keep-alives three times as often.
const SILENCE_MAX: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A pod that floods is read no faster than this.
const READ_INTERVAL_MIN: Duration = Duration::from_millis(50);
/// One broken connection is not yet news.
const FAILURES_TOLERATED: u32 = 2;

/// What was last heard from a pod.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Reading {
    Connecting,
    Report(Arc<Report>),
    Unreachable(String),
}

struct Heard {
    reading: Reading,
    /// Outlasts the connection, and the pod, until status has it.
    totals: Option<Statement>,
}

struct Scrape {
    heard: Arc<Mutex<Heard>>,
    address: Option<SocketAddr>,
    /// `None` once the pod is gone.
    task: Option<AbortOnDropHandle<()>>,
}

pub(super) struct Scraper {
    connector: Arc<Connector>,
    /// By Agent, then by pod UID.
    scrapes: Mutex<HashMap<Key, HashMap<String, Scrape>>>,
}

#[derive(Default)]
pub(super) struct Scraped {
    /// By pod UID.
    pub readings: HashMap<String, Reading>,
    pub totals: Vec<Statement>,
    /// The stores of the pods that exist, or `None` while some pod's store is unknown.
    pub open_stores: Option<Vec<String>>,
}

impl Scraper {
    pub fn new(client: Client, installation: Installation, trigger: Trigger) -> anyhow::Result<Self> {
        let connector =
            Connector { http: http::direct_client(Trust::Nobody)?, client, installation, trigger };
        Ok(Self { connector: Arc::new(connector), scrapes: Mutex::default() })
    }

    /// Follows exactly these pods, and tells what they have said.
    pub fn follow(&self, agent: &Key, pods: &[Arc<PodFacts>]) -> Scraped {
        let mut all = lock(&self.scrapes);
        let scrapes = all.entry(agent.clone()).or_default();
        let addressed = || pods.iter().filter_map(|pod| Some((pod, pod.address?)));
        for (uid, scrape) in scrapes.iter_mut() {
            scrape.task.take_if(|_| addressed().all(|(pod, _)| pod.uid != *uid));
        }
        // A draining pod is not ready, but its last tasks still count.
        for (pod, address) in addressed().filter(|(pod, _)| pod.is_ready || pod.is_leaving) {
            let scrape = scrapes.entry(pod.uid.clone()).or_insert_with(|| Scrape {
                heard: Arc::new(Mutex::new(Heard { reading: Reading::Connecting, totals: None })),
                address: None,
                task: None,
            });
            let address = SocketAddr::new(address, PORT);
            if scrape.address != Some(address) || scrape.task.is_none() {
                let target = Target {
                    agent: agent.clone(),
                    address,
                    ephemeral: pod.has_ephemeral_store,
                    heard: scrape.heard.clone(),
                };
                scrape.address = Some(address);
                scrape.task =
                    Some(AbortOnDropHandle::new(tokio::spawn(self.connector.clone().follow(target))));
            }
        }

        let store_of = |uid: &String| Some(lock(&scrapes.get(uid)?.heard).totals.as_ref()?.row.id.clone());
        let mut scraped = Scraped {
            open_stores: pods.iter().map(|pod| store_of(&pod.uid)).collect(),
            ..Scraped::default()
        };
        for (uid, scrape) in scrapes.iter() {
            let heard = lock(&scrape.heard);
            scraped.readings.insert(uid.clone(), heard.reading.clone());
            scraped.totals.extend(heard.totals.clone());
        }
        scraped.totals.sort_by_key(|statement| statement.opening.at);
        scraped
    }

    /// Tells a pod to cancel its running tasks.
    pub async fn halt(&self, agent: &Key, pod: IpAddr) -> anyhow::Result<()> {
        let request = self.connector.http.post(format!("http://{}{HALT_PATH}", SocketAddr::new(pod, PORT)));
        let token = self.connector.mint_token(agent).await?;
        request.bearer_auth(token).timeout(Duration::from_secs(1)).send().await?.error_for_status()?;
        Ok(())
    }

    /// Status now holds all that departed pods said.
    pub fn release_departed(&self, agent: &Key) {
        if let Some(scrapes) = lock(&self.scrapes).get_mut(agent) {
            scrapes.retain(|_, scrape| scrape.task.is_some());
        }
    }

    pub fn forget(&self, agent: &Key) {
        lock(&self.scrapes).remove(agent);
    }
}

struct Connector {
    client: Client,
    http: reqwest::Client,
    installation: Installation,
    trigger: Trigger,
}

struct Target {
    agent: Key,
    address: SocketAddr,
    ephemeral: bool,
    heard: Arc<Mutex<Heard>>,
}

impl Connector {
    async fn follow(self: Arc<Self>, target: Target) {
        let mut failures = 0;
        loop {
            let Err(error) = self.read_reports(&target, &mut failures).await;
            failures += 1;
            if failures > FAILURES_TOLERATED {
                let reading = Reading::Unreachable(excerpt(&error.root_cause().to_string(), 300));
                if std::mem::replace(&mut lock(&target.heard).reading, reading.clone()) != reading {
                    self.trigger.pull(&target.agent);
                }
            }
            tokio::time::sleep(backoff(failures - 1, Duration::from_millis(250), Duration::from_secs(5)))
                .await;
        }
    }

    async fn read_reports(
        &self,
        target: &Target,
        failures: &mut u32,
    ) -> anyhow::Result<std::convert::Infallible> {
        let token = self.mint_token(&target.agent).await?;
        let request = self.http.get(format!("http://{}{REPORT_PATH}", target.address)).bearer_auth(token);
        let response = tokio::time::timeout(CONNECT_TIMEOUT, request.send()).await??;
        ensure!(response.status().is_success(), "it answered HTTP {}", response.status());
        let mut events = Events::new(response, SILENCE_MAX, REPORT_BYTES_MAX);
        loop {
            let data = events.next().await?.context("it closed the stream")?;
            ensure!(data.len() <= REPORT_BYTES_MAX, "its report is too large");
            let report: Report = serde_json::from_str(&data)?;
            ensure!(report.store_id.len() <= STORE_ID_BYTES_MAX, "its store's id is too long");
            *failures = 0;
            let row = StoreTotals {
                opened_at: Some(report.opening.at),
                id: report.store_id.clone(),
                ephemeral: target.ephemeral,
                usage: report.totals.clone(),
                charged: report.charged,
            };
            let totals = Some(Statement { row, opening: report.opening.clone() });
            *lock(&target.heard) = Heard { reading: Reading::Report(Arc::new(report)), totals };
            self.trigger.pull(&target.agent);
            tokio::time::sleep(READ_INTERVAL_MIN).await;
        }
    }

    async fn mint_token(&self, agent: &Key) -> anyhow::Result<String> {
        let Installation { controller_namespace, controller_service_account, .. } = &self.installation;
        let audience = Audience::Report.of(&agent.namespace, &agent.name);
        mint_token(&self.client, controller_namespace, controller_service_account, audience).await
    }
}

/// A ten-minute token of a ServiceAccount, for one audience.
pub async fn mint_token(
    client: &Client,
    namespace: &str,
    account: &str,
    audience: String,
) -> anyhow::Result<String> {
    let spec =
        TokenRequestSpec { audiences: vec![audience], expiration_seconds: Some(600), ..Default::default() };
    let accounts: Api<ServiceAccount> = Api::namespaced(client.clone(), namespace);
    let issued = accounts
        .create_token_request(account, &PostParams::default(), &TokenRequest { spec, ..Default::default() })
        .await?;
    Ok(issued.status.context("the API server issued no token")?.token)
}
