//! What the audit does to the throwaway cluster.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use fastrand::Rng;
use futures::{FutureExt, future::LocalBoxFuture};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::{
    sync::{Mutex, MutexGuard},
    time::sleep,
};

use super::model::Bill;
use crate::support::{
    clock::{Clock, DAY},
    cluster::{Namespace, kill_container, state_dir},
    eventually,
    postgres::Postgres,
    process::{execute, signal, stdout},
    proxy::Relay,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillRuntime,
    CutDatabaseConnections,
    DeletePod,
    KillController,
    IsolatePod,
    CutProviderConnections,
    CrashDatabase,
    ForceDeletePod,
    KillApiServer,
    ProviderOutage,
    ClockAhead,
    ClockBehind,
    Rollout,
    DrainNode,
}

use Fault::*;

/// The first faults are one of each, and later ones are drawn by these weights.
const KINDS: [(Fault, usize); 14] = [
    (KillRuntime, 6),
    (CutDatabaseConnections, 3),
    (DeletePod, 3),
    (KillController, 2),
    (IsolatePod, 2),
    (CutProviderConnections, 3),
    (CrashDatabase, 2),
    (ForceDeletePod, 1),
    (KillApiServer, 1),
    (ProviderOutage, 2),
    (ClockAhead, 2),
    (ClockBehind, 2),
    (Rollout, 3),
    (DrainNode, 2),
];

pub struct Faults<'a> {
    namespace: &'a Namespace,
    /// The Agents, or shared models' stand-ins, whose pods are struck.
    victims: Vec<&'static str>,
    database: Mutex<Postgres>,
    bill: Bill,
    /// Those of the agents on volumes. It is locked while any clock is wrong.
    clocks: Mutex<Vec<Clock>>,
    to_provider: Relay,
    to_database: Relay,
    rng: RefCell<Rng>,
    struck: RefCell<Vec<(Fault, Timestamp)>>,
    isolations: RefCell<Vec<(Timestamp, Duration)>>,
}

impl<'a> Faults<'a> {
    pub fn new(
        (namespace, victims): (&'a Namespace, Vec<&'static str>),
        database: Postgres,
        bill: Bill,
        clocks: Vec<Clock>,
        to_provider: Relay,
        to_database: Relay,
        seed: u64,
    ) -> Self {
        let (database, rng) = (Mutex::new(database), RefCell::new(Rng::with_seed(seed)));
        Self {
            namespace,
            victims,
            database,
            bill,
            clocks: Mutex::new(clocks),
            to_provider,
            to_database,
            rng,
            struck: RefCell::default(),
            isolations: RefCell::default(),
        }
    }

    pub async fn database(&self) -> MutexGuard<'_, Postgres> {
        self.database.lock().await
    }

    pub fn tally(&self) -> BTreeMap<Fault, usize> {
        let mut tally = BTreeMap::new();
        self.struck
            .borrow()
            .iter()
            .for_each(|(fault, _)| *tally.entry(*fault).or_default() += 1);
        tally
    }

    /// When each cut of the connections to the provider could be felt. A pod that is isolated meanwhile
    /// learns of it from a retransmission, or when it next uses a connection.
    pub fn broken_connections(&self) -> Vec<(Timestamp, Timestamp)> {
        let (struck, isolations) = (self.struck.borrow(), self.isolations.borrow());
        let felt = |at: Timestamp| {
            let meanwhile = isolations
                .iter()
                .filter(|(from, length)| (*from..*from + *length).contains(&at));
            (
                at,
                meanwhile
                    .map(|(from, length)| *from + *length * 2)
                    .max()
                    .unwrap_or(at),
            )
        };
        struck
            .iter()
            .filter(|(fault, _)| *fault == CutProviderConnections)
            .map(|(_, at)| felt(*at))
            .collect()
    }

    /// When a pod may have died with no drain, or have been taken for dead.
    pub fn crashes(&self) -> Vec<(Timestamp, Timestamp)> {
        let felt_for = |fault| match fault {
            KillRuntime => Some(0),
            ForceDeletePod | ClockAhead | ClockBehind => Some(4),
            _ => None,
        };
        let struck = self.struck.borrow();
        let instant = struck
            .iter()
            .filter_map(|(fault, at)| Some((*at, *at + Duration::from_secs(felt_for(*fault)?))));
        instant
            .chain(
                self.isolations
                    .borrow()
                    .iter()
                    .map(|(from, length)| (*from, *from + *length * 2)),
            )
            .collect()
    }

    /// Returns once the fault has struck, with what mends it.
    pub async fn strike(&self, number: u64) -> LocalBoxFuture<'_, ()> {
        let weighted: Vec<_> = KINDS
            .iter()
            .flat_map(|(fault, weight)| vec![*fault; *weight])
            .collect();
        let drawn = self.rng.borrow_mut().choice(weighted).unwrap();
        let fault = KINDS.get(number as usize).map_or(drawn, |(fault, _)| *fault);
        let mending = eventually(&format!("a chance to {fault:?}"), async || {
            self.attempt(fault, number).await
        })
        .await;
        self.struck.borrow_mut().push((fault, Timestamp::now()));
        mending
    }

    async fn attempt(&self, fault: Fault, number: u64) -> Option<LocalBoxFuture<'_, ()>> {
        let has_struck = match fault {
            KillRuntime => kill_container(&self.victim().await?, "KILL").await,
            KillController => {
                kill_container(
                    &self
                        .running_pod("cardinal-system", "app.kubernetes.io/name=cardinal")
                        .await?,
                    "KILL",
                )
                .await
            }
            DeletePod | ForceDeletePod => {
                let pod = self.victim().await?;
                let how = if fault == DeletePod {
                    "--wait=false"
                } else {
                    "--force"
                };
                self.namespace
                    .try_kubectl(&["delete", "pod", pod["metadata"]["name"].as_str()?, how], "")
                    .await
                    .status
                    .success()
            }
            Rollout => {
                let pod = self.victim().await?;
                let name = pod["metadata"]["labels"]["cardinal.dev/agent"].as_str()?;
                let agent = name
                    .strip_prefix("model.")
                    .map_or(format!("agent/{name}"), |name| {
                        format!("clustermodelconfig/{name}")
                    });
                let patch =
                    json!({"spec": {"deployment": {"labels": {"rollout": number.to_string()}}}}).to_string();
                self.namespace
                    .try_kubectl(&["patch", &agent, "--type=merge", "-p", &patch], "")
                    .await
                    .status
                    .success()
            }
            // The cluster has one node, so only one pod is taken off it.
            DrainNode => {
                let pod = self.victim().await?;
                let label = format!("drain={number}");
                let labelled = self
                    .namespace
                    .try_kubectl(&["label", "pod", pod["metadata"]["name"].as_str()?, &label], "")
                    .await;
                labelled.status.success().then_some(())?;
                let drain = async move {
                    let args = [
                        "drain",
                        "node",
                        "--pod-selector",
                        &label,
                        "--delete-emptydir-data",
                        "--timeout=8s",
                    ];
                    self.namespace.try_kubectl(&args, "").await;
                    let uncordon = async || {
                        self.namespace
                            .try_kubectl(&["uncordon", "node"], "")
                            .await
                            .status
                            .success()
                            .then_some(())
                    };
                    eventually("the node", uncordon).await;
                };
                return Some(drain.boxed_local());
            }
            CutDatabaseConnections | CutProviderConnections => {
                if fault == CutDatabaseConnections {
                    self.to_database.cut()
                } else {
                    self.to_provider.cut()
                };
                true
            }
            ProviderOutage => {
                self.bill.set_outage(true);
                let length = Duration::from_millis(self.rng.borrow_mut().u64(300..2000));
                return Some(sleep(length).map(|()| self.bill.set_outage(false)).boxed_local());
            }
            ClockAhead | ClockBehind => {
                let (clocks, database) = (self.clocks.try_lock().ok()?, self.database.try_lock().ok()?);
                let size = if number < KINDS.len() as u64 {
                    DAY
                } else {
                    self.rng.borrow_mut().choice([10, 50, DAY])?
                };
                let set = move |seconds| {
                    clocks
                        .iter()
                        .chain([&database.clock])
                        .for_each(|clock| clock.set_offset(seconds))
                };
                set(if fault == ClockAhead { size } else { -size });
                return Some(sleep(Duration::from_secs(2)).map(move |()| set(0)).boxed_local());
            }
            KillApiServer => {
                self.victim().await?;
                let pid = std::fs::read_to_string(format!("{}/kube-apiserver.pid", state_dir())).unwrap();
                signal(pid.trim().parse().unwrap(), "KILL");
                true
            }
            CrashDatabase => {
                let mut database = self.database.try_lock().ok()?;
                database.crash();
                return Some(async move { database.start().await }.boxed_local());
            }
            IsolatePod => {
                let pod = self.victim().await?;
                // Some outlast the replica's lease.
                let seconds = if number < KINDS.len() as u64 {
                    14
                } else {
                    self.rng.borrow_mut().u64(1..16)
                };
                self.isolations
                    .borrow_mut()
                    .push((Timestamp::now(), Duration::from_secs(seconds + 1)));
                let (address, table) = (
                    pod["status"]["podIP"].as_str()?,
                    format!("table inet isolation{number}"),
                );
                let chain = |hook| {
                    format!(
                        "chain {hook} {{ type filter hook {hook} priority 0; ip saddr {address} drop; ip daddr {address} drop; }};"
                    )
                };
                stdout(
                    &execute(
                        "nft",
                        &["-f", "-"],
                        &format!(
                            "{table} {{ {} }}",
                            ["input", "output", "forward"].map(chain).join(" ")
                        ),
                    )
                    .await,
                );
                return Some(
                    async move {
                        sleep(Duration::from_secs(seconds)).await;
                        stdout(&execute("nft", &["-f", "-"], &format!("delete {table}")).await);
                    }
                    .boxed_local(),
                );
            }
        };
        has_struck.then(|| async {}.boxed_local())
    }

    async fn victim(&self) -> Option<Value> {
        let name = self.rng.borrow_mut().choice(&self.victims)?;
        self.running_pod(&self.namespace.name, &format!("cardinal.dev/agent={name}"))
            .await
    }

    async fn running_pod(&self, namespace: &str, selector: &str) -> Option<Value> {
        let output = execute(
            "kubectl",
            &["get", "pods", "-n", namespace, "-l", selector, "-o", "json"],
            "",
        )
        .await;
        let pods: Value = serde_json::from_slice(&output.stdout).ok()?;
        let is_ready = |pod: &&Value| {
            pod["status"]["containerStatuses"][0]["ready"] == true
                && pod["metadata"]["deletionTimestamp"].is_null()
        };
        self.rng
            .borrow_mut()
            .choice(
                pods["items"]
                    .as_array()?
                    .iter()
                    .filter(is_ready)
                    .collect::<Vec<_>>(),
            )
            .cloned()
    }
}
