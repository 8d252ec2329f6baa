//! A meter's calls, and how much the store knows of each.

use crate::{
    accounting::{Call, Charge, Spend, Usage},
    store::Settlement,
};

#[derive(Default)]
pub(super) struct Calls {
    /// By their numbers.
    all: Vec<Call>,
    /// How many of the first are in the totals.
    booked: usize,
    /// The numbers of those whose settlement the store has yet to hear.
    unwritten: Vec<u32>,
}

impl Calls {
    /// A call that is still open was cut off, and is charged its reservation.
    pub fn stored(mut all: Vec<Call>, booked: usize) -> Self {
        let booked = booked.min(all.len());
        for call in &mut all[booked..] {
            call.charged = Some(call.charge());
        }
        Self {
            unwritten: all[booked..].iter().map(|call| call.number).collect(),
            all,
            booked,
        }
    }

    pub fn all(&self) -> &[Call] {
        &self.all
    }

    /// Those that may have been billed.
    pub fn billable(&self) -> impl Iterator<Item = &Call> {
        self.all.iter().filter(|call| !call.is_free())
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        self.billable().for_each(|call| usage.record(&call.spent));
        usage
    }

    /// What the running calls have reserved.
    pub fn held(&self) -> Charge {
        self.running()
            .fold(Charge::default(), |sum, call| sum.plus(call.reserved))
    }

    pub fn running(&self) -> impl Iterator<Item = &Call> {
        self.all[self.booked..]
            .iter()
            .filter(|call| call.charged.is_none())
    }

    pub fn open(&mut self, call: Call) {
        self.all.push(call);
    }

    pub fn settle(&mut self, call: Call) {
        let number = call.number;
        self.all[number as usize] = call;
        self.unwritten.push(number);
    }

    pub fn unwritten(&self) -> impl Iterator<Item = &Call> {
        self.unwritten.iter().map(|number| &self.all[*number as usize])
    }

    /// What the next commit must tell the store.
    pub fn settlement(&self) -> Settlement {
        let mut spent = Spend::default();
        for call in self.billable().filter(|call| call.charged.is_some()) {
            spent.add(&call.spent.spend);
        }
        if self.unwritten.is_empty() {
            return Settlement {
                spent,
                ..Settlement::default()
            };
        }
        let unbooked = &self.all[self.booked..];
        Settlement {
            calls: unbooked
                .iter()
                .filter(|call| call.charged.is_some())
                .cloned()
                .collect(),
            bookable: unbooked.iter().take_while(|call| call.charged.is_some()).count(),
            spent,
        }
    }

    /// A settlement that had these numbers, and booked so many, is stored.
    pub fn mark_written(&mut self, numbers: &[u32], bookable: usize) {
        self.booked += bookable;
        self.unwritten.retain(|number| !numbers.contains(number));
    }

    /// Gives the calls that are not booked yet, for a last commit. One that is still open is charged
    /// its reservation, unless its number is among those `still_running`.
    pub fn close(&mut self, still_running: &[u32]) -> Vec<Call> {
        let mut closing = Vec::new();
        for call in &mut self.all[self.booked..] {
            if !still_running.contains(&call.number) {
                call.charged = Some(call.charge());
                closing.push(call.clone());
            }
        }
        self.unwritten.clear();
        closing
    }
}
