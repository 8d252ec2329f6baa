use std::{collections::BTreeMap, sync::LazyLock};

use jiff::{Timestamp, civil::Date};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Labels;
use crate::accounting::{Attribution, Charge, Cost, Spend};

/// On each record, as `2027-01`.
pub const MONTH_LABEL: &str = "cardinal.dev/month";

/// On each ClusterUsageRecord.
pub const NAMESPACE_LABEL: &str = "cardinal.dev/namespace";

/// The name of the sum of stores that are gone for good.
pub const RETIRED: &str = "retired";
const LOST_SUFFIX: &str = "-lost";

/// The name of what a restored backup of a store lacks.
pub fn lost_id(store: &str) -> String {
    format!("{store}{LOST_SUFFIX}")
}

pub fn month_of(day: Date) -> String {
    day.strftime("%Y-%m").to_string()
}

/// What the Agent's calls spent in the month.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "cardinal.dev",
    version = "v1alpha1",
    kind = "UsageRecord",
    namespaced,
    doc = "One Agent's spend in one UTC month. The controller writes it, and it outlives the Agent.",
    printcolumn(name = "Agent", type_ = "string", json_path = ".spec.agent"),
    printcolumn(name = "Month", type_ = "string", json_path = ".spec.month"),
    printcolumn(name = "Tokens", type_ = "integer", json_path = ".spec.total.totalTokens"),
    printcolumn(
        name = "Unreported",
        type_ = "integer",
        json_path = ".spec.total.unreportedCalls"
    ),
    printcolumn(name = "Stale", type_ = "date", json_path = ".spec.staleSince")
)]
#[serde(rename_all = "camelCase")]
pub struct UsageRecordSpec {
    /// The Agent's name.
    pub agent: String,
    /// The month, as `2027-01`.
    pub month: String,
    /// The sum of the rows, with their corrections.
    pub total: Spend,
    /// Since when the agent may have spent what the controller could not read or record.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub stale_since: Option<Timestamp>,
    /// The labels and Budgets that the Agent has had.
    #[serde(default)]
    pub attributions: Vec<Attribution>,
    /// The labels that the Agent's namespace has had, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespace_labels: Vec<DatedLabels>,
    /// Spend by day, model, attribution and store.
    #[serde(default)]
    pub rows: Vec<UsageRow>,
}

/// What a namespace's Agent spent in the month.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "cardinal.dev",
    version = "v1alpha1",
    kind = "ClusterUsageRecord",
    doc = "One Agent's spend in one UTC month. The controller writes it, and it outlives the namespace.",
    printcolumn(name = "Namespace", type_ = "string", json_path = ".spec.namespace"),
    printcolumn(name = "Agent", type_ = "string", json_path = ".spec.agent"),
    printcolumn(name = "Month", type_ = "string", json_path = ".spec.month"),
    printcolumn(name = "Tokens", type_ = "integer", json_path = ".spec.total.totalTokens"),
    printcolumn(name = "Stale", type_ = "date", json_path = ".spec.staleSince")
)]
pub struct ClusterUsageRecordSpec {
    /// The Agent's namespace, which may be gone.
    pub namespace: String,
    #[serde(flatten)]
    pub usage: UsageRecordSpec,
}

/// A namespace's labels, from one day on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DatedLabels {
    /// The first UTC day whose spend goes under them.
    #[schemars(with = "String")]
    pub since: Date,
    /// The labels.
    pub labels: Labels,
}

/// A row's cost at a PriceCorrection's prices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Correction {
    /// The PriceCorrection's name.
    pub name: String,
    /// The cost that is billed.
    pub cost: Cost,
}

/// What one model's calls spent in one day.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsageRow {
    /// The UTC day on which the calls began.
    #[schemars(with = "String")]
    pub day: Date,
    /// The model.
    pub model: String,
    /// A position in `attributions`.
    pub attribution: u64,
    /// The store that was read, named as in an Agent's `status.stores`.
    pub store: String,
    /// That store's revision at the reading.
    pub revision: u64,
    /// Whether the store ends with its pod.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ephemeral: bool,
    /// What the calls spent, at the prices of the time.
    pub spend: Spend,
    /// Set while a PriceCorrection covers the row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub correction: Option<Correction>,
}

impl UsageRow {
    /// At the prices of the time, without what only prices and Budgets need.
    pub fn original(&self) -> Spend {
        Spend {
            long_cache_write_tokens: 0,
            surcharge: Charge::default(),
            ..self.spend.clone()
        }
    }

    pub fn billed(&self) -> Spend {
        match &self.correction {
            Some(correction) => self.original().costing(correction.cost.clone()),
            None => self.original(),
        }
    }

    /// Spend moves among the rows of one family, as stores are retired or restored, and never out of it.
    fn family(&self) -> &str {
        match self.ephemeral {
            true => RETIRED,
            false => self.store.strip_suffix(LOST_SUFFIX).unwrap_or(&self.store),
        }
    }
}

/// The rows of one day, model, attribution and family.
type Families = BTreeMap<(Date, String, Attribution, String), Vec<UsageRow>>;

impl UsageRecordSpec {
    pub fn attributed_rows(&self) -> impl Iterator<Item = (&UsageRow, &Attribution)> {
        static NOBODY: LazyLock<Attribution> = LazyLock::new(Attribution::default);
        self.rows.iter().map(|row| {
            (
                row,
                self.attributions.get(row.attribution as usize).unwrap_or(&NOBODY),
            )
        })
    }

    /// The first labels on record stand for earlier days too.
    pub fn namespace_labels_on(&self, day: Date) -> &Labels {
        static NONE: Labels = Labels::new();
        let all = &self.namespace_labels;
        let dated = all.iter().rfind(|dated| dated.since <= day).or(all.first());
        dated.map_or(&NONE, |dated| &dated.labels)
    }

    /// Puts the rows in order, and sums them.
    pub fn tally(&mut self) {
        self.rows.sort_by(|a, b| {
            (a.day, &a.model, a.attribution, &a.store).cmp(&(b.day, &b.model, b.attribution, &b.store))
        });
        self.total = Spend::default();
        self.rows.iter().for_each(|row| self.total.add(&row.billed()));
    }

    /// Takes what another record of the same Agent and month has beyond this one. Nothing is counted twice.
    pub fn absorb(&mut self, other: &Self) {
        if self == other {
            return;
        }
        let progress = |rows: &[UsageRow]| {
            let mut sum = Spend::default();
            rows.iter().for_each(|row| sum.add(&row.spend));
            sum.progress()
        };
        let mut families = self.families();
        for (key, theirs) in other.families() {
            let ours = families.entry(key).or_default();
            if ours.is_empty() || progress(&theirs) > progress(ours) {
                *ours = theirs;
            }
        }
        self.rows.clear();
        for ((_, _, attribution, _), rows) in families {
            let known = self.attributions.iter().position(|known| *known == attribution);
            let position = known.unwrap_or(self.attributions.len()) as u64;
            self.attributions.extend(known.is_none().then_some(attribution));
            self.rows.extend(rows.into_iter().map(|row| UsageRow {
                attribution: position,
                ..row
            }));
        }
        if self.namespace_labels.is_empty() {
            self.namespace_labels.clone_from(&other.namespace_labels);
        }
        self.stale_since = self.stale_since.or(other.stale_since);
        self.tally();
    }

    fn families(&self) -> Families {
        let mut families = Families::new();
        for (row, attribution) in self.attributed_rows() {
            let key = (
                row.day,
                row.model.clone(),
                attribution.clone(),
                row.family().into(),
            );
            families.entry(key).or_default().push(row.clone());
        }
        families
    }
}

/// Each Agent's months, once. A UsageRecord has more than the cluster's only if no controller has filed it.
pub fn merge_records(filed: Vec<ClusterUsageRecord>, teams: Vec<UsageRecord>) -> Vec<ClusterUsageRecordSpec> {
    let teams = teams.into_iter().map(|record| ClusterUsageRecordSpec {
        namespace: record.metadata.namespace.unwrap_or_default(),
        usage: record.spec,
    });
    let mut merged = BTreeMap::<_, ClusterUsageRecordSpec>::new();
    for record in filed.into_iter().map(|record| record.spec).chain(teams) {
        let key = (
            record.namespace.clone(),
            record.usage.agent.clone(),
            record.usage.month.clone(),
        );
        merged
            .entry(key)
            .and_modify(|known| known.usage.absorb(&record.usage))
            .or_insert(record);
    }
    merged.into_values().collect()
}
