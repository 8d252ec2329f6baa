//! What one pod has reported, kept until status and the records have it.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    api::StoreTotals,
    bundle::{Report, Statement},
    controller::usage::Entry,
};

/// Rows past this size are asked for again once the others are on record.
const UNRECORDED_BYTES_MAX: usize = 256 << 10;

/// What was last heard from a pod.
#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    Connecting,
    Report(Arc<Report>),
    Unreachable(String),
    /// It cannot check the controller's token or anyone's, for this reason.
    Keyless(String),
}

pub struct ScrapeState {
    reading: Reading,
    is_ephemeral: bool,
    last: Option<Arc<Report>>,
    /// The last report that had a statement. It outlasts the connection, and the pod, until status has it.
    last_with_statement: Option<Arc<Report>>,
    /// The daily rows that are not in a record yet, oldest first, with their sizes.
    unrecorded: Vec<(Entry, usize)>,
    has_dropped_rows: bool,
    /// The revision up to which each store's rows are in the records.
    recorded: BTreeMap<String, u64>,
}

impl ScrapeState {
    pub fn new(is_ephemeral: bool) -> Self {
        Self {
            reading: Reading::Connecting,
            is_ephemeral,
            last: None,
            last_with_statement: None,
            unrecorded: Vec::new(),
            has_dropped_rows: false,
            recorded: BTreeMap::new(),
        }
    }

    pub fn reading(&self) -> &Reading {
        &self.reading
    }

    /// Returns whether it is of another kind than the last.
    pub fn set_reading(&mut self, reading: Reading) -> bool {
        let is_other = std::mem::discriminant(&reading) != std::mem::discriminant(&self.reading);
        self.reading = reading;
        is_other
    }

    pub fn is_ephemeral(&self) -> bool {
        self.is_ephemeral
    }

    pub fn last(&self) -> Option<&Report> {
        self.last.as_deref()
    }

    pub fn last_with_statement(&self) -> Option<&Arc<Report>> {
        self.last_with_statement.as_ref()
    }

    pub fn statement(&self) -> Option<&Statement> {
        self.last_with_statement.as_ref()?.statement.as_ref()
    }

    pub fn add_report(&mut self, mut report: Report) {
        report.discovery = report.discovery.or_else(|| self.last.as_ref()?.discovery.clone());
        let report = Arc::new(report);
        if report.statement.is_some() {
            self.last_with_statement = Some(report.clone());
        }
        self.last = Some(report.clone());
        self.reading = Reading::Report(report);
    }

    /// Moves the statement's daily rows here. `has_dropped_rows` belongs to the stream: once one of its rows is
    /// dropped, so are all later ones, or the records would skip it.
    pub fn take_rows(&mut self, statement: Option<&mut Statement>, has_dropped_rows: &mut bool) {
        if let Some(statement) = statement {
            for row in std::mem::take(&mut statement.daily) {
                let bytes: usize = self.unrecorded.iter().map(|(_, bytes)| bytes).sum();
                *has_dropped_rows |= bytes > UNRECORDED_BYTES_MAX;
                if !*has_dropped_rows {
                    self.keep(Entry {
                        store: statement.store_id.clone(),
                        is_ephemeral: self.is_ephemeral,
                        row,
                    });
                }
            }
        }
        self.has_dropped_rows = *has_dropped_rows;
    }

    pub fn has_dropped_rows(&self) -> bool {
        self.has_dropped_rows
    }

    pub fn unrecorded(&self) -> impl Iterator<Item = &Entry> {
        self.unrecorded.iter().map(|(entry, _)| entry)
    }

    pub fn is_all_recorded(&self) -> bool {
        self.unrecorded.is_empty()
    }

    pub fn recorded(&self) -> &BTreeMap<String, u64> {
        &self.recorded
    }

    /// Takes from status how far the records go.
    pub fn set_recorded(&mut self, stores: &[StoreTotals]) {
        self.recorded = stores
            .iter()
            .filter_map(|store| Some((store.id.clone(), store.recorded?)))
            .collect();
    }

    pub fn mark_recorded(&mut self, entries: &[Entry]) {
        for entry in entries {
            self.unrecorded
                .retain(|(kept, _)| kept.row.revision != entry.row.revision || kept.store != entry.store);
            let revision = self.recorded.entry(entry.store.clone()).or_default();
            *revision = entry.row.revision.max(*revision);
        }
    }

    fn keep(&mut self, entry: Entry) {
        let Entry { store, row, .. } = &entry;
        // A row of an earlier opening says what a restore has lost, so it is not replaced.
        self.unrecorded.retain(|(old, _)| {
            (
                &old.store,
                old.row.day,
                &old.row.model,
                &old.row.attribution,
                old.row.opened_at,
            ) != (store, row.day, &row.model, &row.attribution, row.opened_at)
        });
        let bytes = serde_json::to_vec(row).map_or(0, |json| json.len());
        self.unrecorded.push((entry, bytes));
    }
}
