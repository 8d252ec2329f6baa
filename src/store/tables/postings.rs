//! Changes to the books, summed. Those of different replicas can be posted in any order.

use serde::{Deserialize, Serialize};

use crate::accounting::{Call, Charge, Charges, RecentTask, Spend, Totals, utc_day};

/// Each call in it stands for all of those that the books would not tell apart.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Postings {
    holds: Vec<Call>,
    settlements: Vec<Call>,
    /// With their callers.
    bookings: Vec<(String, Call)>,
    /// Only the tasks.
    ended: Totals,
    /// Calls that ended after their tasks, by those tasks' ids.
    late_calls: Vec<(String, Spend)>,
    /// How many more tasks are stored, by caller and final state.
    tallies: Vec<(String, String, i64)>,
    /// The most that all of this adds to what any cap has spent and held.
    rise: Charge,
}

impl Postings {
    pub fn is_empty(&self) -> bool {
        self.holds.is_empty()
            && self.settlements.is_empty()
            && !self.changes_totals()
            && self.tallies.is_empty()
    }

    pub fn rise(&self) -> Charge {
        self.rise
    }

    pub fn hold(&mut self, call: &Call) {
        self.rise = self.rise.plus(call.reserved);
        add(&mut self.holds, call);
    }

    /// What it gives back is not taken off the rise, as it may belong to another period.
    pub fn settle(&mut self, call: &Call) {
        self.rise = self.rise.plus(call.charge().minus(call.reserved));
        add(&mut self.settlements, call);
    }

    pub fn book(&mut self, caller: &str, call: &Call) {
        match self
            .bookings
            .iter_mut()
            .find(|(known, sum)| known == caller && is_alike(sum, call))
        {
            Some((_, sum)) => absorb(sum, call),
            None => self.bookings.push((caller.into(), call.clone())),
        }
    }

    pub fn end_task(&mut self, task: RecentTask) {
        self.ended.record_task(task);
    }

    pub fn amend_task(&mut self, id: &str, late: &Spend) {
        self.late_calls.push((id.into(), late.clone()));
    }

    pub fn tally(&mut self, caller: &str, state: &str, change: i64) {
        match self
            .tallies
            .iter_mut()
            .find(|tally| tally.0 == caller && tally.1 == state)
        {
            Some((.., sum)) => *sum += change,
            None => self.tallies.push((caller.into(), state.into(), change)),
        }
    }

    /// Adds the later changes of the same replica.
    pub fn append(&mut self, later: Self) {
        later.holds.iter().for_each(|call| add(&mut self.holds, call));
        later
            .settlements
            .iter()
            .for_each(|call| add(&mut self.settlements, call));
        later
            .bookings()
            .for_each(|(caller, call)| self.book(caller, call));
        later
            .tallies()
            .for_each(|(caller, state, change)| self.tally(caller, state, change));
        self.ended.add(&later.ended);
        self.late_calls.extend(later.late_calls);
        self.rise = self.rise.plus(later.rise);
    }

    pub fn changes_charges(&self) -> bool {
        !self.holds.is_empty() || !self.settlements.is_empty()
    }

    pub fn changes_totals(&self) -> bool {
        !self.bookings.is_empty() || self.ended.tasks.total() > 0 || !self.late_calls.is_empty()
    }

    pub fn post_charges(&self, charges: &mut Charges) {
        self.holds.iter().for_each(|call| charges.hold(call));
        self.settlements.iter().for_each(|call| charges.settle(call));
    }

    pub fn post_tasks(&self, totals: &mut Totals) {
        totals.add(&self.ended);
        for (id, late) in &self.late_calls {
            totals.amend_task(id, late);
        }
    }

    pub fn bookings(&self) -> impl Iterator<Item = (&str, &Call)> {
        self.bookings.iter().map(|(caller, call)| (caller.as_str(), call))
    }

    pub fn tallies(&self) -> impl Iterator<Item = (&str, &str, i64)> {
        self.tallies
            .iter()
            .map(|(caller, state, change)| (caller.as_str(), state.as_str(), *change))
    }
}

fn add(sums: &mut Vec<Call>, call: &Call) {
    match sums.iter_mut().find(|sum| is_alike(sum, call)) {
        Some(sum) => absorb(sum, call),
        None => sums.push(call.clone()),
    }
}

fn is_alike(one: &Call, other: &Call) -> bool {
    one.spent.model == other.spent.model
        && one.currency == other.currency
        && one.attribution == other.attribution
        && utc_day(one.opened_at) == utc_day(other.opened_at)
}

fn absorb(sum: &mut Call, call: &Call) {
    sum.charged = Some(sum.charge().plus(call.charge()));
    sum.reserved = sum.reserved.plus(call.reserved);
    sum.spent.spend.add(&call.spent.spend);
    if let Some(more) = call.long_cache_write_tokens {
        sum.long_cache_write_tokens = Some(more.saturating_add(sum.long_cache_write_tokens.unwrap_or(0)));
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::accounting::{Bill, Reported, Tokens};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..Default::default() })]

        /// Each call is a replica's, on one of two days. It reserves, and may then be billed more or less.
        #[test]
        fn sums_post_as_their_calls_would_and_no_cap_rises_by_more_than_they_say(
            calls in prop::collection::vec((0..3usize, 0..2i64, 1..900u64, prop::option::of(1..1000u64)), 1..40),
        ) {
            let mut one_by_one = Charges::default();
            let mut replicas: [Postings; 3] = Default::default();
            for (replica, day, tokens, billed) in calls {
                let opened_at = Timestamp::from_second(day * 86_400).unwrap();
                let mut call = Call::open(0, "m", Charge { tokens, ..Charge::default() }, opened_at);
                let mut commit = Postings::default();
                one_by_one.hold(&call);
                commit.hold(&call);
                if let Some(billed) = billed {
                    call.settle(Bill::Due(Reported::of(Tokens::of(billed, 0, 0), true)), None, None);
                    one_by_one.settle(&call);
                    commit.settle(&call);
                }
                replicas[replica].append(commit);
            }
            let mut posted = Charges::default();
            replicas.iter().for_each(|postings| postings.post_charges(&mut posted));
            for day in [0, 1] {
                let day = utc_day(Timestamp::from_second(day * 86_400).unwrap());
                prop_assert_eq!(posted.own.as_of(day, None), one_by_one.own.as_of(day, None));
                let month = posted.own.as_of(day, None).month.unwrap();
                let rise: u64 = replicas.iter().map(|postings| postings.rise().tokens).sum();
                prop_assert!(month.spent.plus(month.held).tokens <= rise);
            }
        }
    }
}
