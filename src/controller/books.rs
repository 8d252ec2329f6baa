//! Projects the stores' totals onto an Agent's status.

use jiff::Timestamp;

use crate::{accounting::Totals, api::StoreTotals};

const RETIRED: &str = "retired";
/// A volume may come back, so it keeps its own row until there are this many.
const STORES_MAX: usize = 16;

/// The rows and their sum after new `readings`. A store's row only ever rises, so a reading that is
/// repeated, late or missed changes nothing. `open_stores` are those of pods that still exist.
pub(super) fn project(
    known: &[StoreTotals],
    shown: Option<&Totals>,
    readings: &[StoreTotals],
    open_stores: Option<&[String]>,
    now: Timestamp,
) -> (Vec<StoreTotals>, Totals) {
    let mut stores = known.to_vec();
    let mut sum = Totals::default();
    sum.add_recent(shown.map_or(&[], |totals| &totals.recent_tasks));
    for reading in readings {
        sum.add_recent(&reading.usage.recent_tasks);
        match stores.iter_mut().find(|store| store.id == reading.id) {
            Some(store) if reading.usage.follows(&store.usage) => {
                (store.usage, store.charged) = (reading.usage.clone(), reading.charged)
            }
            Some(_) => {}
            None => stores.push(reading.clone()),
        }
    }
    if let Some(open) = open_stores {
        // A store that was just read stays a row, or the same reading would be counted again.
        let is_closed = |id: &String| {
            id != RETIRED && !open.contains(id) && readings.iter().all(|reading| reading.id != *id)
        };
        retire(&mut stores, is_closed);
    }
    for store in &mut stores {
        store.usage = std::mem::take(&mut store.usage).as_of(now);
        store.usage.recent_tasks.clear();
        sum.add(&store.usage);
    }
    (stores, sum)
}

/// Folds the stores that cannot come back into one row, so that status stays small.
fn retire(stores: &mut Vec<StoreTotals>, is_closed: impl Fn(&String) -> bool) {
    let mut surplus = stores.len().saturating_sub(STORES_MAX);
    let retiring = stores.extract_if(.., |store| {
        let retires = is_closed(&store.id) && (store.ephemeral || surplus > 0);
        surplus = surplus.saturating_sub(usize::from(retires));
        retires
    });
    for store in retiring.collect::<Vec<_>>() {
        match stores.iter_mut().find(|row| row.id == RETIRED) {
            Some(retired) => {
                retired.usage.add(&store.usage);
                retired.charged.add(&store.charged);
            }
            None => stores.insert(0, StoreTotals { id: RETIRED.into(), ephemeral: false, ..store }),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::accounting::{ModelSpend, Spend, Tokens};

    fn spend(store: &mut StoreTotals, total_tokens: u64) {
        let spend = Spend { tokens: Tokens { total_tokens, ..Tokens::default() }, ..Spend::default() };
        store.usage.usage.record(&ModelSpend { model: "m".into(), spend });
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

        /// Each step spends in the volume or in a new ephemeral store, and scrapes it in some way.
        #[test]
        fn status_never_falls_and_ends_at_the_bill(steps in prop::collection::vec((any::<bool>(), 1..500u64, 0..3u8), 1..60)) {
            let now = Timestamp::UNIX_EPOCH;
            let mut volume = StoreTotals { id: "volume".into(), ephemeral: false, usage: Totals::default(), charged: Default::default() };
            let (mut stores, mut shown, mut bill) = (Vec::new(), Totals::default(), 0);
            for (number, (is_ephemeral, tokens, scrape)) in steps.into_iter().enumerate() {
                let mut fresh = StoreTotals { id: format!("pod-{number}"), ephemeral: true, usage: Totals::default(), charged: Default::default() };
                let store = if is_ephemeral { &mut fresh } else { &mut volume };
                let stale = store.clone();
                spend(store, tokens);
                bill += tokens;
                let readings = match scrape {
                    0 if !is_ephemeral => vec![],
                    1 => vec![store.clone(), stale, store.clone()],
                    _ => vec![store.clone()],
                };
                for _repeat in 0..2 {
                    let before = shown.usage.spend.tokens.total_tokens;
                    (stores, shown) = project(&stores, Some(&shown), &readings, Some(&[]), now);
                    prop_assert!((before..=bill).contains(&shown.usage.spend.tokens.total_tokens));
                }
                prop_assert!(stores.len() <= 3);
            }
            let (_, shown) = project(&stores, Some(&shown), &[volume], Some(&[]), now);
            prop_assert_eq!(shown.usage.spend.tokens.total_tokens, bill);
        }
    }
}
