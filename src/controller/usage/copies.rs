//! The two copies of an Agent's month. The ClusterUsageRecord is the bill, and the UsageRecord what the team sees of it.

use jiff::Timestamp;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    accounting::utc_day,
    api::{
        ClusterUsageRecord, ClusterUsageRecordSpec, MONTH_LABEL, NAMESPACE_LABEL, UsageRecord,
        UsageRecordSpec, month_of,
    },
    compile::{AGENT_LABEL, MANAGED_BY_LABEL, MANAGER},
    controller::key::Key,
};

/// On a record that has a corrected row.
pub(super) const CORRECTED_LABEL: &str = "cardinal.dev/corrected";
/// The generation of a UsageRecord that its ClusterUsageRecord has all of.
const FILED_ANNOTATION: &str = "cardinal.dev/filed-generation";

#[derive(Clone)]
pub(super) struct Copies {
    agent: Key,
    team: UsageRecord,
    /// `None` where the controller has only Roles.
    cluster: Option<ClusterUsageRecord>,
}

impl Copies {
    /// A copy that does not exist is blank.
    pub async fn read(
        client: &Client,
        agent: &Key,
        month: &str,
        is_cluster_wide: bool,
    ) -> kube::Result<Self> {
        let blank = UsageRecordSpec {
            agent: agent.name.clone(),
            month: month.into(),
            ..UsageRecordSpec::default()
        };
        let name = format!("{}-{month}", agent.name);
        let team = async {
            let found = Api::namespaced(client.clone(), &agent.namespace)
                .get_opt(&name)
                .await?;
            Ok(found.unwrap_or_else(|| UsageRecord::new(&name, blank.clone())))
        };
        let cluster = async {
            if !is_cluster_wide {
                return Ok::<_, kube::Error>(None);
            }
            let name = format!("{}.{name}", agent.namespace);
            let spec = ClusterUsageRecordSpec {
                namespace: agent.namespace.clone(),
                usage: blank.clone(),
            };
            let found = Api::all(client.clone()).get_opt(&name).await?;
            Ok(Some(
                found.unwrap_or_else(|| ClusterUsageRecord::new(&name, spec)),
            ))
        };
        let (team, cluster) = futures::try_join!(team, cluster)?;
        Ok(Self {
            agent: agent.clone(),
            team,
            cluster,
        })
    }

    pub fn bill(&self) -> &UsageRecordSpec {
        self.cluster
            .as_ref()
            .map_or(&self.team.spec, |cluster| &cluster.spec.usage)
    }

    /// Makes the same change to both, once the bill has all that the team's copy has.
    pub fn amend(&mut self, change: impl Fn(&mut UsageRecordSpec)) {
        if let Some(cluster) = &mut self.cluster {
            cluster.spec.usage.absorb(&self.team.spec);
            change(&mut cluster.spec.usage);
        }
        change(&mut self.team.spec);
    }

    /// Writes the cluster's copy, if it differs from `before`'s. It must go first.
    pub async fn file(&mut self, client: &Client, before: &Self) -> kube::Result<()> {
        if let Some((cluster, old)) = self.cluster.as_mut().zip(before.cluster.as_ref())
            && cluster.spec != old.spec
        {
            label(&mut cluster.metadata, &cluster.spec.usage);
            cluster
                .labels_mut()
                .insert(NAMESPACE_LABEL.into(), self.agent.namespace.clone());
            put(Api::all(client.clone()), cluster).await?;
        }

        Ok(())
    }

    /// The same for the team's copy.
    pub async fn show(mut self, client: &Client, before: &Self) -> kube::Result<()> {
        let is_cluster_wide = self.cluster.is_some();
        let team = &mut self.team;
        let has_changed = team.spec != before.team.spec;
        let needs_mark = is_cluster_wide && team.metadata.generation.is_some() && !is_filed(&team.metadata);
        if !has_changed && !needs_mark {
            return Ok(());
        }
        label(&mut team.metadata, &team.spec);
        if is_cluster_wide {
            let generation = team.metadata.generation.unwrap_or(0) + i64::from(has_changed);
            team.annotations_mut()
                .insert(FILED_ANNOTATION.into(), generation.to_string());
        }
        match put(Api::namespaced(client.clone(), &self.agent.namespace), team).await {
            Err(kube::Error::Api(status))
                if is_cluster_wide
                    && (status.is_not_found() || status.message.contains("is being terminated")) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }
}

/// Whether a UsageRecord is as a controller that keeps the bill left it.
pub(super) fn is_filed(metadata: &ObjectMeta) -> bool {
    let filed = metadata
        .annotations
        .as_ref()
        .and_then(|annotations| annotations.get(FILED_ANNOTATION));
    filed.and_then(|generation| generation.parse().ok()) == metadata.generation
}

/// The next controller files it.
pub async fn mark_stale(client: &Client, agent: &Key, since: Timestamp) -> kube::Result<()> {
    let before = Copies::read(client, agent, &month_of(utc_day(since)), false).await?;
    let mut copies = before.clone();
    copies.amend(|record| _ = record.stale_since.get_or_insert(since));
    copies.show(client, &before).await
}

fn label(metadata: &mut ObjectMeta, record: &UsageRecordSpec) {
    let labels = metadata.labels.get_or_insert_default();
    for (key, value) in [
        (MANAGED_BY_LABEL, MANAGER),
        (AGENT_LABEL, &record.agent),
        (MONTH_LABEL, &record.month),
    ] {
        labels.insert(key.into(), value.into());
    }
    if record.rows.iter().any(|row| row.correction.is_some()) {
        labels.insert(CORRECTED_LABEL.into(), "true".into());
    } else {
        labels.remove(CORRECTED_LABEL);
    }
}

async fn put<K: Resource + Clone + Serialize + DeserializeOwned + std::fmt::Debug>(
    api: Api<K>,
    record: &mut K,
) -> kube::Result<()> {
    record.meta_mut().managed_fields = None;
    let params = PostParams {
        field_manager: Some(MANAGER.into()),
        ..PostParams::default()
    };
    match record.resource_version() {
        Some(_) => api.replace(&record.name_any(), &params, record).await.map(drop),
        None => api.create(&params, record).await.map(drop),
    }
}
