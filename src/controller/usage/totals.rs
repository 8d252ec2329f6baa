//! Projects the stores' totals onto an Agent's status.

use jiff::Timestamp;

use crate::{
    accounting::Totals,
    api::{RETIRED, StoreTotals, lost_id},
    bundle::Opening,
};

/// A volume may come back, so it keeps its own row until there are this many.
const STORES_MAX: usize = 16;

/// What a pod says of its store.
#[derive(Clone)]
pub struct StoreReading {
    pub row: StoreTotals,
    pub opening: Opening,
}

/// The rows and their sum after new `readings`. The sum only ever rises, so a reading that is
/// repeated, late or missed changes nothing. `open_stores` are those of pods that still exist.
pub fn project(
    known: &[StoreTotals],
    shown: Option<&Totals>,
    readings: &[StoreReading],
    open_stores: Option<&[String]>,
    now: Timestamp,
) -> (Vec<StoreTotals>, Totals) {
    let mut stores = known.to_vec();
    let mut sum = Totals::default();
    sum.add_recent(shown.map_or(&[], |totals| &totals.recent_tasks));
    for reading in readings {
        sum.add_recent(&reading.row.usage.recent_tasks);
        enter(&mut stores, reading);
    }
    if let Some(open) = open_stores {
        // A store that was just read stays a row, or the same reading would be counted again.
        let is_closed = |id: &String| {
            id != RETIRED && !open.contains(id) && readings.iter().all(|reading| reading.row.id != *id)
        };
        retire(&mut stores, is_closed);
    }
    for store in &mut stores {
        store.usage = std::mem::take(&mut store.usage).as_of(now);
        store.usage.recent_tasks.clear();
        store.usage.running = None;
        sum.add(&store.usage);
    }
    (stores, sum)
}

fn enter(stores: &mut Vec<StoreTotals>, StoreReading { row, opening }: &StoreReading) {
    let Some(store) = stores.iter_mut().find(|store| store.id == row.id) else {
        // Tasks from before it was first read may be a backup's, as when a whole cluster is restored.
        let is_old = opening.previous != Timestamp::UNIX_EPOCH && row.usage.running.is_some();
        return stores.push(StoreTotals {
            restored_at: is_old.then_some(opening.at),
            ..row.clone()
        });
    };
    if row.opened_at < store.opened_at {
        return;
    }
    let before_restore = is_restored(store, opening).then(|| store.clone());
    if before_restore.is_some() {
        store.restored_at = Some(opening.at);
        store.usage = opening.totals.clone();
        store.charged = opening.charged.settled();
    }
    // A revision that changes no figure is not worth a write.
    let is_news =
        before_restore.is_some() || store.opened_at != row.opened_at || !store.usage.follows(&row.usage);
    store.opened_at = row.opened_at;
    if row.usage.follows(&store.usage) {
        store.usage = row.usage.clone();
        store.charged = row.charged;
        store.has_ended |= row.has_ended;
        if is_news {
            store.revision = row.revision;
        }
    }
    // All that was ever counted for the store and is not in the backup gets a row of its own. A newer
    // backup takes some of that back.
    if let Some(mut counted) = before_restore {
        let id = lost_id(&row.id);
        stores
            .extract_if(.., |store| store.id == id)
            .for_each(|lost| absorb(&mut counted, &lost));
        let usage = counted.usage.beyond(&opening.totals);
        let charged = counted.charged.beyond(&opening.charged);
        stores.push(StoreTotals {
            id,
            usage,
            charged,
            ..StoreTotals::default()
        });
    }
}

fn is_restored(known: &StoreTotals, opening: &Opening) -> bool {
    let Some(last_opening) = known.opened_at else {
        return false;
    };
    let seen = known
        .revision
        .or(known.recorded)
        .unwrap_or(0)
        .max(last_opening.as_microsecond() as u64);
    let lacks_spend =
        !opening.totals.follows(&known.usage) || known.usage.beyond(&opening.totals).tasks.total() > 0;
    opening.reopening().has_lost(seen, lacks_spend)
}

/// Whether a store has been found to lack more than was known.
pub fn has_gone_back(old: &[StoreTotals], new: &[StoreTotals]) -> bool {
    let lost_tokens = |stores: &[StoreTotals], id: &str| {
        stores
            .iter()
            .find(|store| store.id == id)
            .map(|lost| lost.usage.usage.spend.tokens.total_tokens)
    };
    new.iter()
        .map(|store| lost_id(&store.id))
        .any(|id| lost_tokens(new, &id) > lost_tokens(old, &id))
}

/// Takes the ephemeral stores whose pods are gone for ended, and says whether any had not made its last report.
pub fn close_lost(stores: &mut [StoreTotals], living: &[String]) -> bool {
    let lost = stores
        .iter_mut()
        .filter(|store| store.ephemeral && !store.has_ended && !living.contains(&store.id));
    lost.map(|store| store.has_ended = true).count() > 0
}

fn absorb(sum: &mut StoreTotals, part: &StoreTotals) {
    sum.usage.add(&part.usage);
    sum.charged.add(&part.charged);
}

/// Folds the stores that cannot come back into one row, so that status stays small.
fn retire(stores: &mut Vec<StoreTotals>, is_closed: impl Fn(&String) -> bool) {
    let mut surplus = stores.len().saturating_sub(STORES_MAX);
    let retiring = stores.extract_if(.., |store| {
        let retires = is_closed(&store.id)
            && if store.ephemeral {
                store.has_ended
            } else {
                surplus > 0
            };
        surplus = surplus.saturating_sub(usize::from(retires));
        retires
    });
    for store in retiring.collect::<Vec<_>>() {
        match stores.iter_mut().find(|row| row.id == RETIRED) {
            Some(retired) => absorb(retired, &store),
            None => stores.insert(
                0,
                StoreTotals {
                    id: RETIRED.into(),
                    ephemeral: false,
                    opened_at: None,
                    revision: None,
                    has_ended: false,
                    recorded: None,
                    restored_at: None,
                    ..store
                },
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::accounting::{ModelSpend, Spend, Tokens};

    fn spend(store: &mut StoreReading, model: u64, total_tokens: u64) {
        let spend = Spend {
            tokens: Tokens {
                total_tokens,
                ..Tokens::default()
            },
            ..Spend::default()
        };
        store.row.usage.usage.record(&ModelSpend {
            model: model.to_string(),
            spend,
        });
        store.row.revision = store.row.revision.map(|revision| revision + 1);
    }

    fn open(row: StoreTotals, second: usize) -> StoreReading {
        let at = Timestamp::from_second(second as i64).unwrap();
        let opening = Opening {
            at,
            previous: row.opened_at.unwrap_or_default(),
            revision: row.revision,
            totals: row.usage.clone(),
            charged: row.charged,
            budget_accounts: Default::default(),
        };
        StoreReading {
            row: StoreTotals {
                opened_at: Some(at),
                revision: Some(at.as_microsecond() as u64),
                ..row
            },
            opening,
        }
    }

    fn total(totals: &Totals) -> u64 {
        totals.usage.spend.tokens.total_tokens
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

        /// Each step spends in a new ephemeral store, or in the volume, which may first be backed up,
        /// reopened or restored. It then scrapes in some way.
        #[test]
        fn status_never_falls_and_ends_at_the_bill(steps in prop::collection::vec((0..7u8, 1..500u64, 0..3u8), 1..60)) {
            let now = Timestamp::UNIX_EPOCH;
            let mut volume = open(StoreTotals { id: "volume".into(), ..Default::default() }, 0);
            let mut stores = Vec::new();
            let mut shown = Totals::default();
            let mut bill = 0;
            let mut backups = vec![volume.row.clone()];
            for (number, (event, tokens, scrape)) in steps.into_iter().enumerate() {
                let mut fresh = open(StoreTotals { id: format!("pod-{number}"), ephemeral: true, has_ended: true, ..Default::default() }, 0);
                let stale = volume.clone();
                let is_ephemeral = event < 2;
                let is_restored = event == 4;
                match event {
                    2 => backups.push(volume.row.clone()),
                    3 => volume = open(volume.row, number + 1),
                    4 => {
                        // What was never scraped, and is in no backup, is beyond anyone's reach.
                        (stores, shown) = project(&stores, Some(&shown), &[volume], Some(&[]), now);
                        volume = open(backups[tokens as usize % backups.len()].clone(), number + 1);
                    }
                    _ => {}
                }
                let store = if is_ephemeral { &mut fresh } else { &mut volume };
                spend(store, tokens % 3, tokens);
                bill += tokens;
                let readings = match scrape {
                    0 if !is_ephemeral && !is_restored => vec![],
                    1 => vec![store.clone(), stale, store.clone()],
                    _ => vec![store.clone()],
                };
                for _repeat in 0..2 {
                    let before = total(&shown);
                    (stores, shown) = project(&stores, Some(&shown), &readings, Some(&[]), now);
                    prop_assert!((before..=bill).contains(&total(&shown)));
                }
                prop_assert!(stores.len() <= 4);
            }
            let (_, shown) = project(&stores, Some(&shown), &[volume], Some(&[]), now);
            prop_assert_eq!(total(&shown), bill);
        }
    }
}
