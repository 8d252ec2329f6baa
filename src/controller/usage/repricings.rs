//! The corrected rows of all records, by which statuses and Budgets follow the bill.

use std::{collections::BTreeMap, sync::Mutex};

use crate::{
    accounting::{Attribution, CorrectedSpend, utc_day},
    api::{
        Agent, Labels, RETIRED, SHARED_PREFIX, Spender, StoreTotals, UsageRecordSpec, UsageRow, timestamp,
    },
    controller::{key::Key, lock},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Repriced {
    pub row: UsageRow,
    pub attribution: Attribution,
    namespace: String,
    namespace_labels: Labels,
}

impl Repriced {
    #[cfg(test)]
    pub fn of(row: UsageRow, attribution: Attribution) -> Self {
        Self {
            row,
            attribution,
            namespace: String::new(),
            namespace_labels: Labels::new(),
        }
    }

    pub fn spender(&self) -> Spender<'_> {
        Spender {
            namespace: &self.namespace,
            namespace_labels: &self.namespace_labels,
            labels: &self.attribution.labels,
        }
    }

    /// `None` unless the Agent's totals count this row. An earlier Agent of its name may have had other stores.
    pub fn in_totals_of(&self, agent: &Agent, stores: &[StoreTotals]) -> Option<CorrectedSpend<'_>> {
        let row = &self.row;
        let has = |id: &str| stores.iter().any(|store| store.id == id);
        let is_in_its_life = agent
            .metadata
            .creation_timestamp
            .as_ref()
            .is_none_or(|created| row.day >= utc_day(timestamp(created)));
        let is_counted = match row.store.strip_prefix(SHARED_PREFIX) {
            Some(store) if agent.stands_in_for().is_some() => has(store),
            Some(_) => is_in_its_life,
            None if row.ephemeral || row.store == RETIRED => {
                is_in_its_life && (has(&row.store) || has(RETIRED))
            }
            None => has(&row.store),
        };
        is_counted.then(|| CorrectedSpend {
            day: row.day,
            model: &row.model,
            original: row.original(),
            billed: row.billed(),
        })
    }
}

/// By Agent and month.
#[derive(Default)]
pub struct Repricings(Mutex<BTreeMap<Key, BTreeMap<String, Vec<Repriced>>>>);

impl Repricings {
    /// Returns whether the record's corrected rows have changed.
    pub(super) fn note(&self, agent: &Key, record: &UsageRecordSpec) -> bool {
        let corrected = record
            .attributed_rows()
            .filter(|(row, _)| row.correction.is_some());
        let rows: Vec<_> = corrected
            .map(|(row, attribution)| Repriced {
                row: row.clone(),
                attribution: attribution.clone(),
                namespace: agent.namespace.clone(),
                namespace_labels: record.namespace_labels_on(row.day).clone(),
            })
            .collect();
        let mut all = lock(&self.0);
        let months = all.entry(agent.clone()).or_default();
        let has_changed = months.remove(&record.month).unwrap_or_default() != rows;
        if !rows.is_empty() {
            months.insert(record.month.clone(), rows);
        } else if months.is_empty() {
            all.remove(agent);
        }
        has_changed
    }

    /// A shared model's are in its callers' records.
    pub fn of_agent(&self, agent: &Key) -> Vec<Repriced> {
        if agent.shared_model().is_some() {
            let mut rows = Vec::new();
            self.each(|it| rows.extend(it.row.store.starts_with(SHARED_PREFIX).then(|| it.clone())));
            return rows;
        }
        lock(&self.0)
            .get(agent)
            .into_iter()
            .flat_map(BTreeMap::values)
            .flatten()
            .cloned()
            .collect()
    }

    pub fn each(&self, visit: impl FnMut(&Repriced)) {
        lock(&self.0)
            .values()
            .flat_map(BTreeMap::values)
            .flatten()
            .for_each(visit);
    }

    /// Those of one month, and of one namespace if it is given.
    pub fn each_of(&self, namespace: Option<&str>, month: &str, visit: impl FnMut(&Repriced)) {
        let all = lock(&self.0);
        let agents = all
            .iter()
            .filter(|(agent, _)| namespace.is_none_or(|only| only == agent.namespace));
        agents
            .filter_map(|(_, months)| months.get(month))
            .flatten()
            .for_each(visit);
    }
}
