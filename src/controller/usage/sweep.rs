//! The work on records that no Agent's report calls for: filing, correcting and expiring them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    time::Duration,
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{
    copies::{CORRECTED_LABEL, is_filed},
    corrections,
    records::Records,
};
use crate::{
    api::{API_VERSION, ClusterUsageRecord, MONTH_LABEL, NAMESPACE_LABEL, PriceCorrection, UsageRecord},
    compile::{AGENT_LABEL, MANAGER},
    controller::{key::Key, watch::Scope, watch::Watches},
    http::retry::backoff,
};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(3600);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// A correction may cover days that are still being spent in.
const STATUS_INTERVAL: Duration = Duration::from_secs(30);
const RECORDS_AT_ONCE: usize = 16;
const PAGE_SIZE: u32 = 500;

/// Months, and their Agents.
type Due = BTreeSet<(String, Key)>;

pub struct Sweeper<'a> {
    pub client: &'a Client,
    pub scope: &'a Scope,
    pub records: &'a Records,
    pub watches: &'a Watches,
}

impl Sweeper<'_> {
    /// Until this is done, a status would lose its corrections.
    pub async fn load_corrections(&self) {
        if !self.scope.is_cluster_wide() {
            return;
        }
        let api = Api::<ClusterUsageRecord>::all(self.client.clone());
        let corrected = loop {
            match api.list(&ListParams::default().labels(CORRECTED_LABEL)).await {
                Ok(list) => break list,
                Err(error) => tracing::warn!(%error, "cannot read the corrected usage records"),
            }
            sleep(RETRY_INTERVAL).await;
        };
        for ClusterUsageRecord { spec, .. } in corrected {
            let agent = Key {
                namespace: spec.namespace,
                name: spec.usage.agent.clone(),
            };
            self.records.repricings().note(&agent, &spec.usage);
        }
    }

    /// Never returns.
    pub async fn run(&self) {
        tokio::join!(self.follow_corrections(), self.expire());
        std::future::pending().await
    }

    async fn follow_corrections(&self) {
        if !self.scope.is_cluster_wide() {
            return;
        }
        let mut surveyed = None;
        let mut due = Due::new();
        let mut failures = 0;
        loop {
            let corrections = self.watches.corrections();
            let versions =
                BTreeSet::from_iter(corrections.iter().map(|it| (it.uid(), it.metadata.generation)));
            let pass = async {
                if surveyed.as_ref() != Some(&versions) {
                    due.append(&mut self.survey(&corrections).await?);
                    surveyed = Some(versions);
                }
                let refreshed = self.refresh(&mut due).await;
                self.write_statuses(&corrections).await.and(refreshed)
            };
            let wait = match pass.await {
                Ok(()) => {
                    failures = 0;
                    STATUS_INTERVAL
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot bring the usage records up to date");
                    failures += 1;
                    backoff(failures, Duration::from_secs(1), STATUS_INTERVAL)
                }
            };
            let _ = timeout(wait, self.watches.corrections_changed()).await;
        }
    }

    /// Finds the records that are not filed, or whose corrections may change.
    async fn survey(&self, corrections: &[PriceCorrection]) -> kube::Result<Due> {
        let mut due = BTreeSet::new();
        let mut consider = |metadata: ObjectMeta, is_unfiled: bool| {
            let label = |key| {
                metadata
                    .labels
                    .as_ref()
                    .and_then(|labels| labels.get(key))
                    .cloned()
            };
            let (Some(namespace), Some(name), Some(month)) = (
                metadata.namespace.clone().or(label(NAMESPACE_LABEL)),
                label(AGENT_LABEL),
                label(MONTH_LABEL),
            ) else {
                return;
            };
            let may_be_covered = corrections
                .iter()
                .any(|it| corrections::may_cover(it, &namespace, &month));
            if self.scope.includes(&namespace)
                && (is_unfiled || may_be_covered || label(CORRECTED_LABEL).is_some())
            {
                due.insert((month, Key { namespace, name }));
            }
        };
        each_record(self.scope.api::<UsageRecord>(self.client), |metadata| {
            let is_unfiled = !is_filed(&metadata);
            consider(metadata, is_unfiled)
        })
        .await?;
        each_record(Api::<ClusterUsageRecord>::all(self.client.clone()), |metadata| {
            consider(metadata, false)
        })
        .await?;

        Ok(due)
    }

    /// Those that fail stay due, and hold up no other. The latest month goes first, as Budgets go by it.
    async fn refresh(&self, due: &mut Due) -> kube::Result<()> {
        let refresh = async |(month, agent): (String, Key)| {
            (self.records.refresh(&agent, &month).await, (month, agent))
        };
        let mut outcomes = stream::iter(std::mem::take(due).into_iter().rev().map(refresh))
            .buffer_unordered(RECORDS_AT_ONCE);
        let mut last_failure = Ok(());
        while let Some((outcome, record)) = outcomes.next().await {
            if outcome.is_err() {
                due.insert(record);
                last_failure = outcome;
            }
        }
        last_failure
    }

    async fn write_statuses(&self, corrections: &[PriceCorrection]) -> kube::Result<()> {
        let mut rows = BTreeMap::<String, Vec<_>>::new();
        self.records.repricings().each(|repriced| {
            if let Some(correction) = &repriced.row.correction {
                rows.entry(correction.name.clone())
                    .or_default()
                    .push(repriced.clone());
            }
        });
        for correction in corrections {
            let name = correction.name_any();
            let status = corrections::status(
                correction,
                &rows.remove(&name).unwrap_or_default(),
                Timestamp::now(),
            );
            if correction.status.as_ref() != Some(&status) {
                let object = json!({"apiVersion": API_VERSION, "kind": "PriceCorrection", "status": status});
                Api::<PriceCorrection>::all(self.client.clone())
                    .patch_status(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(object))
                    .await?;
            }
        }
        Ok(())
    }

    async fn expire(&self) {
        while let Some(kept) = self.records.first_month_kept() {
            if let Err(error) = self.delete_before(&kept).await {
                tracing::warn!(%error, "cannot delete old usage records");
            }
            sleep(EXPIRY_INTERVAL).await;
        }
    }

    async fn delete_before(&self, kept: &str) -> kube::Result<()> {
        let mut old = Vec::new();
        let mut consider = |metadata: ObjectMeta| {
            let month = metadata
                .labels
                .as_ref()
                .and_then(|labels| labels.get(MONTH_LABEL));
            let is_ours = metadata
                .namespace
                .as_deref()
                .is_none_or(|namespace| self.scope.includes(namespace));
            if is_ours && month.is_some_and(|month| month.as_str() < kept) {
                old.push((metadata.namespace, metadata.name.unwrap_or_default()));
            }
        };
        each_record(self.scope.api::<UsageRecord>(self.client), &mut consider).await?;
        let filed = Api::<ClusterUsageRecord>::all(self.client.clone());
        if self.scope.is_cluster_wide() {
            each_record(filed.clone(), &mut consider).await?;
        }
        let params = DeleteParams::default();
        for (namespace, name) in old {
            match namespace {
                Some(namespace) => drop(
                    Api::<UsageRecord>::namespaced(self.client.clone(), &namespace)
                        .delete(&name, &params)
                        .await?,
                ),
                None => drop(filed.delete(&name, &params).await?),
            }
        }
        Ok(())
    }
}

async fn each_record<K: Resource + Clone + DeserializeOwned + Debug>(
    api: Api<K>,
    mut visit: impl FnMut(ObjectMeta),
) -> kube::Result<()> {
    let mut params = ListParams::default().labels(MONTH_LABEL).limit(PAGE_SIZE);
    loop {
        let page = api.list_metadata(&params).await?;
        page.items.into_iter().for_each(|record| visit(record.metadata));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}
