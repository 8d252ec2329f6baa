//! Enters a store's daily rows in a monthly record. They are totals, so one that is repeated or late
//! changes nothing.

use std::collections::BTreeMap;

use jiff::civil::Date;

use crate::{
    accounting::{DailySpend, Sku, Spend},
    api::{DatedLabels, Labels, RETIRED, SHARED_PREFIX, UsageRecordSpec, UsageRow, lost_id},
    controller::key::Key,
};

/// etcd takes 1.5 MiB.
const RECORD_BYTES_MAX: usize = 1 << 20;
/// An Agent's pod can fill its record, which must leave room for what a shared model says of it.
const WITH_SHARED_BYTES_MAX: usize = 1400 << 10;

#[derive(Clone, Debug)]
pub struct Entry {
    pub store: String,
    pub is_ephemeral: bool,
    pub row: DailySpend,
}

impl Entry {
    pub fn is_shared(&self) -> bool {
        self.store.starts_with(SHARED_PREFIX)
    }
}

/// A shared model's rows, for each caller's record. Their store gets a name that no Agent's pod may claim.
pub fn by_spender(entries: &[Entry], model: &Key) -> BTreeMap<Key, Vec<Entry>> {
    let mut by_spender = BTreeMap::<Key, Vec<Entry>>::new();
    for mut entry in entries.iter().cloned() {
        let spender = Sku::take_spender(&mut entry.row.attribution).unwrap_or_default();
        let key = match spender.split_once('/') {
            Some((namespace, name)) => Key {
                namespace: namespace.into(),
                name: name.into(),
            },
            None => model.clone(),
        };
        entry.store.insert_str(0, SHARED_PREFIX);
        by_spender.entry(key).or_default().push(entry);
    }
    by_spender
}

/// Returns whether the record had room for all of them.
pub fn enter(record: &mut UsageRecordSpec, entries: &[&Entry], open_stores: Option<&[String]>) -> bool {
    let size = |value: serde_json::Result<Vec<u8>>| value.map_or(0, |json| json.len());
    let mut bytes = size(serde_json::to_vec(record));
    let is_shared = entries.iter().any(|entry| entry.is_shared());
    let bytes_max = if is_shared {
        WITH_SHARED_BYTES_MAX
    } else {
        RECORD_BYTES_MAX
    };
    for Entry {
        store,
        is_ephemeral,
        row: daily,
    } in entries
    {
        let attribution = record
            .attributions
            .iter()
            .position(|known| *known == daily.attribution);
        let blank = UsageRow {
            day: daily.day,
            model: daily.model.clone(),
            attribution: attribution.unwrap_or(record.attributions.len()) as u64,
            store: store.clone(),
            revision: 0,
            ephemeral: *is_ephemeral,
            spend: Spend::default(),
            correction: None,
        };
        if position(record, &blank).is_none() {
            bytes += size(serde_json::to_vec(&(
                &blank,
                &daily.spend,
                attribution.is_none().then_some(&daily.attribution),
            )));
            if bytes > bytes_max {
                continue;
            }
        }
        record
            .attributions
            .extend(attribution.is_none().then(|| daily.attribution.clone()));
        let known = take(record, &blank);
        if daily.revision <= known.revision {
            record.rows.push(known);
            continue;
        }
        // All that was ever counted and that the store did not have when it was opened was lost to a restore.
        if daily.reopening().has_lost(
            known.revision,
            daily.at_opening.progress() < known.spend.progress(),
        ) {
            let mut lost = take(
                record,
                &UsageRow {
                    store: lost_id(store),
                    ephemeral: false,
                    ..blank.clone()
                },
            );
            lost.spend.add(&known.spend);
            lost.spend = lost.spend.beyond(&daily.at_opening);
            record
                .rows
                .extend((lost.spend.progress() > (0, 0)).then_some(lost));
        }
        record.rows.push(UsageRow {
            revision: daily.revision,
            spend: daily.spend.clone(),
            ..blank
        });
    }
    if let Some(open) = open_stores {
        retire(record, |store| {
            !open.contains(store) && entries.iter().all(|entry| entry.store != *store)
        });
    }
    record.tally();
    bytes <= bytes_max
}

/// Notes the labels that the namespace has as the spend of `day` is entered. A record with none gets them for all its days.
pub fn note_namespace(record: &mut UsageRecordSpec, labels: &Labels, day: Option<Date>) {
    let all = &mut record.namespace_labels;
    let since = match (all.last(), day) {
        (None, _) => record.rows.iter().map(|row| row.day).min(),
        (Some(last), Some(day)) if last.since <= day && last.labels != *labels => Some(day),
        _ => None,
    };
    if let Some(since) = since {
        all.retain(|dated| dated.since < since);
        all.push(DatedLabels {
            since,
            labels: labels.clone(),
        });
    }
}

/// Folds the rows of ephemeral stores that are gone, of which there is one for every pod.
fn retire(record: &mut UsageRecordSpec, is_closed: impl Fn(&String) -> bool) {
    for row in record
        .rows
        .extract_if(.., |row| row.ephemeral && is_closed(&row.store))
        .collect::<Vec<_>>()
    {
        let blank = UsageRow {
            store: RETIRED.into(),
            revision: 0,
            ephemeral: false,
            spend: Spend::default(),
            ..row
        };
        let mut retired = take(record, &blank);
        retired.spend.add(&row.spend);
        record.rows.push(retired);
    }
}

fn key(row: &UsageRow) -> impl Ord {
    (row.day, &row.model, row.attribution, &row.store)
}

fn position(record: &UsageRecordSpec, like: &UsageRow) -> Option<usize> {
    record.rows.iter().position(|row| key(row) == key(like))
}

fn take(record: &mut UsageRecordSpec, blank: &UsageRow) -> UsageRow {
    position(record, blank).map_or_else(|| blank.clone(), |index| record.rows.swap_remove(index))
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::accounting::Tokens;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

        /// Each step spends in a store that may first be backed up, restored, or reopened after unread spend, or in an
        /// ephemeral one. Its row is then entered, perhaps twice and beside an old one.
        #[test]
        fn a_record_ends_at_the_bill(steps in prop::collection::vec((0..6u8, 1..500u64, any::<bool>()), 1..60)) {
            let day = jiff::civil::date(2027, 1, 2);
            let spend = Spend::default();
            let row = DailySpend { day, model: "m".into(), attribution: Default::default(), at_opening: spend.clone(), spend, opened_at: Timestamp::UNIX_EPOCH, revision_at_opening: 0, revision: 0 };
            let mut volume = Entry { store: "volume".into(), is_ephemeral: false, row };
            let blank = volume.clone();
            let mut record = UsageRecordSpec::default();
            let mut filed = UsageRecordSpec::default();
            let mut bill = 0;
            let mut backups = vec![blank.clone()];
            for (number, (event, tokens, repeats)) in steps.into_iter().enumerate() {
                let now = 10 * (number as u64 + 1);
                let stale = volume.clone();
                let mut fresh = Entry { store: format!("pod-{number}"), is_ephemeral: true, ..blank.clone() };
                match event {
                    1 => backups.push(volume.clone()),
                    2 => volume = backups[tokens as usize % backups.len()].clone(),
                    3 if volume.row.revision > 0 => {
                        volume.row.spend.add(&Spend { tokens: Tokens::of(tokens, 0, 0), ..Spend::default() });
                        volume.row.revision = now - 1;
                        bill += tokens;
                    }
                    _ => {}
                }
                if matches!(event, 2 | 3) {
                    volume.row.revision_at_opening = volume.row.revision;
                    volume.row.opened_at = Timestamp::from_microsecond(now as i64).unwrap();
                    volume.row.at_opening = volume.row.spend.clone();
                }
                let entry = if event == 0 { &mut fresh } else { &mut volume };
                entry.row.spend.add(&Spend { tokens: Tokens::of(tokens, 0, 0), ..Spend::default() });
                entry.row.revision = now + 1;
                bill += tokens;
                let entries = if repeats { vec![&*entry, &stale, &*entry] } else { vec![&*entry] };
                prop_assert!(enter(&mut record, &entries, Some(&[])));
                prop_assert_eq!(record.total.tokens.total_tokens, bill);
                prop_assert!(record.rows.len() <= 4);
                // A controller that was rolled back writes only the team's record.
                if tokens % 3 > 0 {
                    filed.absorb(&record);
                    enter(&mut filed, &entries, Some(&[]));
                    prop_assert_eq!(&filed.rows, &record.rows);
                }
            }
        }
    }
}
