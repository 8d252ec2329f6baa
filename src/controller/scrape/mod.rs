//! Holds one stream of reports to each agent's pod, and what was last heard on it.

mod connector;
mod state;

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

pub(super) use connector::ScrapeCounters;
pub use connector::mint_token;
use kube::Client;
pub(super) use state::Reading;
use tokio_util::task::AbortOnDropHandle;

use self::{
    connector::{Connector, Target},
    state::ScrapeState,
};
use super::{
    key::{Key, Trigger},
    lock,
    usage::{Entry, StoreReading},
    watch::PodFacts,
};
use crate::{
    api::StoreTotals,
    bundle::{
        CLEARANCE_PATH, Clearance, DIRECTORY_PATH, Directory, GRANT_PATH, GrantRequest, HALT_PATH, Report,
    },
    compile::Installation,
};

/// A pod's last reports may be read after it has gone, and Budgets take them up in their own time.
const RETAIN_AFTER_DELETE: Duration = Duration::from_secs(30);
/// How long after a pod has gone its stream is still read.
pub(super) const LAST_WORDS_WAIT: Duration = Duration::from_secs(1);

struct Scrape {
    state: Arc<Mutex<ScrapeState>>,
    /// The address, and whether the pod was ready when the stream was opened.
    target: Option<(SocketAddr, bool)>,
    task: Option<AbortOnDropHandle<()>>,
    gone_at: Option<Instant>,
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
    pub totals: Vec<StoreReading>,
    /// Oldest first.
    pub unrecorded: Vec<Entry>,
    /// Whether a stream has more to bring: rows that were left out, or a stopped pod's last report.
    pub is_awaiting_rows: bool,
    /// Whether rows are known to exist that have not been taken.
    pub has_backlog: bool,
    /// The stores of the pods that exist, or `None` while some pod's store is unknown.
    pub open_stores: Option<Vec<String>>,
    /// The same, but of the stores that can still be heard from.
    pub living_stores: Option<Vec<String>>,
}

/// A pod's last report of its store.
pub(super) struct PodReport {
    pub report: Arc<Report>,
    pub is_ephemeral: bool,
    /// Set while the pod and its store can be reached.
    pub address: Option<SocketAddr>,
}

impl Scraper {
    pub fn new(client: Client, installation: Installation, trigger: Trigger) -> anyhow::Result<Self> {
        let connector = Connector::new(client, installation, trigger)?;
        Ok(Self {
            connector: Arc::new(connector),
            scrapes: Mutex::default(),
        })
    }

    pub fn counters(&self) -> ScrapeCounters {
        self.connector.counters()
    }

    /// Follows exactly these pods, and tells what they have said. `known` are the stores in status.
    pub fn follow(&self, agent: &Key, pods: &[Arc<PodFacts>], known: &[StoreTotals]) -> Scraped {
        let mut all = lock(&self.scrapes);
        let scrapes = all.entry(agent.clone()).or_default();
        let addressed = || pods.iter().filter_map(|pod| Some((pod, pod.address?)));
        for (_, scrape) in scrapes
            .iter_mut()
            .filter(|(uid, _)| addressed().all(|(pod, _)| pod.uid != **uid))
        {
            let has_ended = lock(&scrape.state).last().is_none_or(|report| report.is_final);
            if has_ended || scrape.gone_at.get_or_insert_with(Instant::now).elapsed() > LAST_WORDS_WAIT {
                scrape.task = None;
                scrape.gone_at = scrape.gone_at.or(Some(Instant::now()));
            }
        }
        // A draining pod is not ready, but its last tasks still count. One that cannot reach its
        // database or the API server is not ready either, and says why.
        let is_worth_reading = |pod: &PodFacts| pod.is_ready || pod.is_leaving || pod.is_running;
        for (pod, address) in addressed().filter(|(pod, _)| is_worth_reading(pod)) {
            let scrape = scrapes.entry(pod.uid.clone()).or_insert_with(|| Scrape {
                state: Arc::new(Mutex::new(ScrapeState::new(pod.has_ephemeral_store))),
                target: None,
                task: None,
                gone_at: None,
            });
            let mut state = lock(&scrape.state);
            state.set_recorded(known);
            let has_become_ready = pod.is_ready && scrape.target.is_some_and(|(_, was_ready)| !was_ready);
            let has_reported = matches!(state.reading(), Reading::Report(_));
            if scrape.task.is_none()
                || scrape.target.is_none_or(|(old, _)| old != address)
                || (has_become_ready && !has_reported)
            {
                state.set_reading(Reading::Connecting);
                let target = Target {
                    agent: agent.clone(),
                    address,
                    state: scrape.state.clone(),
                };
                scrape.task = Some(AbortOnDropHandle::new(tokio::spawn(
                    self.connector.clone().follow(target),
                )));
            }
            scrape.target = Some((address, pod.is_ready));
            scrape.gone_at = None;
        }
        gather(scrapes, pods)
    }

    /// By pod UID, departed pods included.
    pub fn pod_reports(&self, agent: &Key) -> HashMap<String, PodReport> {
        let pod_report = |(uid, scrape): (&String, &Scrape)| {
            let state = lock(&scrape.state);
            let is_live = matches!(state.reading(), Reading::Report(report) if report.statement.is_some() && !report.is_final);
            let address = scrape
                .target
                .filter(|_| is_live && scrape.gone_at.is_none())
                .map(|(address, _)| address);
            Some((
                uid.clone(),
                PodReport {
                    report: state.last_with_statement()?.clone(),
                    is_ephemeral: state.is_ephemeral(),
                    address,
                },
            ))
        };
        lock(&self.scrapes)
            .get(agent)
            .into_iter()
            .flatten()
            .filter_map(pod_report)
            .collect()
    }

    /// Tells a pod to cancel its running tasks.
    pub async fn halt(&self, agent: &Key, pod: SocketAddr) -> anyhow::Result<()> {
        self.connector.post(agent, pod, HALT_PATH, &()).await
    }

    pub async fn clear(&self, agent: &Key, pod: SocketAddr, clearance: &Clearance) -> anyhow::Result<()> {
        self.connector.post(agent, pod, CLEARANCE_PATH, clearance).await
    }

    pub async fn direct(&self, model: &Key, pod: SocketAddr, directory: &Directory) -> anyhow::Result<()> {
        self.connector.post(model, pod, DIRECTORY_PATH, directory).await
    }

    pub async fn grant(&self, agent: &Key, pod: SocketAddr, request: &GrantRequest) -> anyhow::Result<()> {
        self.connector.post(agent, pod, GRANT_PATH, request).await
    }

    /// Status now holds all that departed pods said, and the records hold `recorded`.
    pub fn release(&self, agent: &Key, recorded: &[Entry]) {
        let mut all = lock(&self.scrapes);
        let Some(scrapes) = all.get_mut(agent) else { return };
        scrapes.retain(|_, scrape| {
            let mut state = lock(&scrape.state);
            state.mark_recorded(recorded);
            !state.is_all_recorded() || scrape.gone_at.is_none_or(|at| at.elapsed() < RETAIN_AFTER_DELETE)
        });
    }

    pub fn forget(&self, agent: &Key) {
        lock(&self.scrapes).remove(agent);
        self.connector.forget_token(agent);
    }
}

fn gather(scrapes: &HashMap<String, Scrape>, pods: &[Arc<PodFacts>]) -> Scraped {
    let store_of = |uid: &String| Some(lock(&scrapes.get(uid)?.state).statement()?.store_id.clone());
    let open_stores: Option<Vec<_>> = pods.iter().map(|pod| store_of(&pod.uid)).collect();
    let mut scraped = Scraped {
        living_stores: open_stores.clone(),
        open_stores,
        ..Scraped::default()
    };
    for (uid, scrape) in scrapes {
        let state = lock(&scrape.state);
        scraped.readings.insert(uid.clone(), state.reading().clone());
        scraped.unrecorded.extend(state.unrecorded().cloned());
        scraped.is_awaiting_rows |=
            scrape.task.is_some() && (state.has_dropped_rows() || scrape.gone_at.is_some());
        let Some(statement) = state.statement() else {
            continue;
        };
        scraped.has_backlog |= state.has_dropped_rows() || statement.has_more_daily;
        let row = StoreTotals {
            opened_at: Some(statement.opening.at),
            id: statement.store_id.clone(),
            ephemeral: state.is_ephemeral(),
            usage: statement.totals.clone(),
            charged: statement.charged,
            revision: Some(statement.revision),
            has_ended: state.is_ephemeral()
                && statement.working_tasks == 0
                && state.last_with_statement().is_some_and(|report| report.is_final),
            recorded: None,
            restored_at: None,
        };
        scraped.totals.push(StoreReading {
            row,
            opening: statement.opening.clone(),
        });
        scraped
            .open_stores
            .iter_mut()
            .for_each(|open| open.push(statement.store_id.clone()));
        if scrape.task.is_some() {
            scraped
                .living_stores
                .iter_mut()
                .for_each(|living| living.push(statement.store_id.clone()));
        }
    }
    scraped
        .totals
        .sort_by_key(|statement| (statement.opening.at, statement.row.revision));
    scraped.unrecorded.sort_by_key(|entry| entry.row.revision);
    scraped
}
