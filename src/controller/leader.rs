//! Leader election on a Lease. Even one replica overlaps with its successor during a rollout.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, Client, ResourceExt, api::PostParams};
use tokio::time::{sleep, timeout, timeout_at};

use crate::api::kubernetes_time;

const LEASE_NAME: &str = "cardinal-controller";
const LEASE_DURATION: Duration = Duration::from_secs(12);
/// A Lease does not fence, so a leader stops well before anyone else may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(9);
const RENEW_INTERVAL: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Election {
    leases: Api<Lease>,
    identity: String,
    /// The Lease's version and when it was first seen, by our own clock, as nodes' clocks differ.
    seen: Option<(Option<String>, Instant)>,
    claimed_at: Instant,
}

impl Election {
    pub fn new(client: Client, namespace: &str, identity: String) -> Self {
        Self {
            leases: Api::namespaced(client, namespace),
            identity,
            seen: None,
            claimed_at: Instant::now(),
        }
    }

    /// Resolves on becoming the leader. Calls `on_standby` whenever another is found to be.
    pub async fn win(&mut self, on_standby: impl Fn()) {
        loop {
            match timeout(RENEW_DEADLINE, self.claim()).await {
                Ok(Ok(true)) => return tracing::info!(identity = self.identity, "leading"),
                Ok(Ok(false)) => on_standby(),
                Ok(Err(error)) => tracing::warn!(%error, "cannot claim the Lease"),
                Err(_) => tracing::warn!("the API server did not answer"),
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Renews the Lease, and resolves when leadership can no longer be counted on.
    pub async fn hold(&mut self) {
        loop {
            let deadline = self.claimed_at + RENEW_DEADLINE;
            let renew = async {
                sleep(RENEW_INTERVAL).await;
                loop {
                    match self.claim().await {
                        Ok(is_ours) => return is_ours,
                        Err(error) => tracing::warn!(%error, "cannot renew the Lease"),
                    }
                    sleep(RETRY_INTERVAL).await;
                }
            };
            if timeout_at(deadline.into(), renew).await != Ok(true) {
                return;
            }
        }
    }

    /// Lets a successor start at once.
    pub async fn resign(&self) {
        let release = async {
            let mut lease = self.leases.get(LEASE_NAME).await?;
            if lease.spec.get_or_insert_default().holder_identity.take().as_ref() == Some(&self.identity) {
                self.leases
                    .replace(LEASE_NAME, &PostParams::default(), &lease)
                    .await?;
            }
            Ok::<_, kube::Error>(())
        };
        let _ = timeout(RETRY_INTERVAL, release).await;
    }

    async fn claim(&mut self) -> kube::Result<bool> {
        let began = Instant::now();
        let found = self.leases.get_opt(LEASE_NAME).await?;
        let mut lease = found.clone().unwrap_or_default();
        let version = lease.resource_version();
        self.seen.take_if(|(seen, _)| *seen != version);
        let unchanged_for = self.seen.get_or_insert((version, Instant::now())).1.elapsed();

        let spec: &mut LeaseSpec = lease.spec.get_or_insert_default();
        let now = Some(MicroTime(kubernetes_time(Timestamp::now()).0));
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            if spec.holder_identity.is_some() && unchanged_for < LEASE_DURATION {
                return Ok(false);
            }
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(LEASE_DURATION.as_secs() as i32);
        lease.metadata.name = Some(LEASE_NAME.into());
        match found {
            Some(_) => {
                self.leases
                    .replace(LEASE_NAME, &PostParams::default(), &lease)
                    .await?
            }
            None => self.leases.create(&PostParams::default(), &lease).await?,
        };
        self.claimed_at = began;
        Ok(true)
    }
}
