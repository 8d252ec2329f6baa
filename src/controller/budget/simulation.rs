//! A seeded simulation of one Budget: the real division, accounts and reservations, with messages that
//! are late or lost, and a controller and agents that are killed.

use std::{collections::VecDeque, sync::Arc};

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};

use super::accounts::{StoreObservation, balance, grant};
use crate::{accounting::*, api::BudgetStatus, bundle::Demand};

const AGENTS: usize = 20;
const TASKS_AT_ONCE: usize = 200;
const TICK: SignedDuration = SignedDuration::from_millis(100);
const TICKS_OF_PATIENCE: u32 = 200;
/// Each day is cut short to this many ticks before midnight.
const TICKS_A_DAY: u32 = 2400;
const MAX_TOKENS: u64 = 2000;

#[derive(Default)]
struct Agent {
    charges: Charges,
    revision: u64,
    /// Each with the tick at which it ends, and what the provider bills for it.
    running: Vec<(u32, Call, Tokens)>,
    /// Each with the tick at which it came, and its input.
    waiting: VecDeque<(u32, u64)>,
    down_until: u32,
}

struct World {
    rng: Rng,
    unit: Unit,
    pricing: Pricing,
    agents: Vec<Agent>,
    status: BudgetStatus,
    observed: Vec<Option<StoreObservation>>,
    in_flight: Vec<(u32, usize, Grant)>,
    controller_down_until: u32,
    /// What the provider billed, and what was charged, by day.
    bills: std::collections::BTreeMap<jiff::civil::Date, (Amount, Amount)>,
}

impl World {
    fn reservation_request(&self, input_tokens: u64, is_patient: bool, now: Timestamp) -> ReservationRequest {
        ReservationRequest {
            number: 0,
            model: "m".into(),
            input_tokens,
            max_tokens: MAX_TOKENS,
            pricing: Some(self.pricing.clone()),
            budgets: [TeamBudget {
                id: "b".into(),
                kind: BudgetKind::Budget,
                name: "b".into(),
                currency: None,
                caps: Vec::new(),
            }]
            .into(),
            is_patient,
            attribution: Arc::new(Attribution {
                budgets: vec!["b".into()],
                ..Attribution::default()
            }),
            now,
            ..ReservationRequest::default()
        }
    }

    fn work(&mut self, index: usize, tick: u32, now: Timestamp, is_killed: bool) {
        let mut agent = std::mem::take(&mut self.agents[index]);
        for (_, mut call, tokens) in agent
            .running
            .extract_if(.., |(end, ..)| is_killed || *end <= tick)
        {
            let reported = if is_killed {
                Reported::default()
            } else {
                Reported::of(tokens, true)
            };
            call.settle(Bill::Due(reported), Some(&self.pricing), None);
            agent.charges.settle(&call);
            let (_, charged) = self.bills.entry(utc_day(call.opened_at)).or_default();
            *charged = charged.plus(self.unit.of(call.charge()));
        }
        if is_killed {
            agent.waiting = VecDeque::new();
            agent.down_until = tick + self.rng.u32(10..150);
        }
        while let Some(&(since, input)) = agent.waiting.front() {
            match self
                .reservation_request(input, tick - since < TICKS_OF_PATIENCE, now)
                .reserve(&mut agent.charges)
            {
                Err(shortfall) if shortfall.remedy.is_some() => break,
                Err(_) => {}
                Ok(Reservation { call, max_tokens, .. }) => {
                    let tokens = Tokens::of(
                        input * self.rng.u64(80..=100) / 100,
                        self.rng.u64(1..=MAX_TOKENS).min(max_tokens),
                        0,
                    );
                    let bill = Charge {
                        tokens: tokens.total_tokens,
                        cost: self.pricing.cost(&tokens, 0).amount,
                    };
                    let (billed, _) = self.bills.entry(utc_day(now)).or_default();
                    *billed = billed.plus(self.unit.of(bill));
                    agent.running.push((tick + self.rng.u32(5..60), call, tokens));
                }
            }
            agent.waiting.pop_front();
        }
        agent.revision += 1;
        self.agents[index] = agent;
    }

    fn observation(&self, index: usize) -> StoreObservation {
        let agent = &self.agents[index];
        let needs = agent
            .waiting
            .iter()
            .map(|(_, input)| Charge::at_most(*input, MAX_TOKENS, Some(&self.pricing)));
        StoreObservation {
            agent: index.to_string(),
            store: index.to_string(),
            revision: agent.revision,
            budget_account: agent
                .charges
                .budget_accounts
                .get("b")
                .cloned()
                .unwrap_or_default(),
            is_selected: true,
            is_reachable: true,
            demand: Demand {
                next: needs.clone().next().unwrap_or_default(),
                all: needs.fold(Charge::default(), Charge::plus),
            },
            smallest_call: Charge::at_most(100, OUTPUT_TOKENS_MIN, Some(&self.pricing)),
            ..StoreObservation::default()
        }
    }

    fn control(&mut self, cap: Amount, tick: u32, now: Timestamp) {
        for index in 0..AGENTS {
            if self.agents[index].down_until > tick {
                // It takes a while to notice.
                self.observed[index]
                    .iter_mut()
                    .filter(|_| self.rng.u8(..10) == 0)
                    .for_each(|it| it.is_reachable = false);
            } else if self.rng.bool() {
                self.observed[index] = Some(self.observation(index));
            }
        }
        let observations = self.observed.iter().flatten().cloned().collect::<Vec<_>>();
        let mut status = self.status.clone();
        balance(
            &mut status,
            &[(Period::PerDay, self.unit, cap)],
            &observations,
            now,
        );
        // The write may fail, and the controller may die just after it.
        if self.rng.u8(..20) > 0 {
            self.status = status;
        }
        if self.rng.u16(..400) == 0 {
            (self.controller_down_until, self.observed) = (tick + self.rng.u32(10..150), vec![None; AGENTS]);
            return;
        }
        for account in &self.status.accounts {
            let index: usize = account.store.parse().unwrap();
            if self.observed[index]
                .as_ref()
                .is_some_and(|it| it.budget_account.grant.version < account.version)
                && self.rng.u8(..10) > 0
            {
                let delay = if self.rng.u8(..20) == 0 {
                    self.rng.u32(..100)
                } else {
                    0
                };
                self.in_flight.push((tick + delay, index, grant(account)));
            }
        }
    }
}

/// Runs three days, across a month's end, in which `busy` of the agents want far more than the cap.
fn simulate(seed: u64, busy: usize) {
    let mut rng = Rng::with_seed(seed);
    let unit = if rng.bool() { Unit::Tokens } else { Unit::Cost };
    let tokens = rng.u64(200_000..4_000_000);
    let cap = Amount::scaled(tokens, if unit == Unit::Cost { 5 } else { 0 });
    let prices = Prices {
        input_per_million: Amount::scaled(3, 0),
        output_per_million: Amount::scaled(15, 0),
        ..Prices::default()
    };
    let mut world = World {
        rng,
        unit,
        pricing: Pricing {
            currency: "USD".into(),
            prices,
            tiers: Vec::new(),
        },
        agents: (0..AGENTS).map(|_| Agent::default()).collect(),
        status: BudgetStatus::default(),
        observed: vec![None; AGENTS],
        in_flight: Vec::new(),
        controller_down_until: 0,
        bills: Default::default(),
    };
    let first_midnight: Timestamp = "2027-01-31T00:00:00Z".parse().unwrap();
    for tick in 0..3 * TICKS_A_DAY {
        // A day's first ticks follow its midnight, and the rest precede the next.
        let day = tick / TICKS_A_DAY;
        let of_day = tick % TICKS_A_DAY;
        let (midnight, ticks) = if of_day < 100 {
            (day, of_day as i32)
        } else {
            (day + 1, of_day as i32 - TICKS_A_DAY as i32)
        };
        let now = first_midnight + SignedDuration::from_hours(24 * i64::from(midnight)) + TICK * ticks;
        for (_, index, grant) in world.in_flight.extract_if(.., |(due, ..)| *due <= tick) {
            if world.agents[index].down_until <= tick {
                world.agents[index].charges.accept("b", &grant, utc_day(now));
            }
        }
        let open: usize = world
            .agents
            .iter()
            .map(|agent| agent.running.len() + agent.waiting.len())
            .sum();
        for _ in 0..TASKS_AT_ONCE.saturating_sub(open).min(8) {
            let agent = &mut world.agents[world.rng.usize(..busy)];
            let input = world.rng.u64(100..1500);
            agent
                .waiting
                .extend((agent.down_until <= tick).then_some((tick, input)));
        }
        for index in (0..AGENTS)
            .filter(|index| world.agents[*index].down_until <= tick)
            .collect::<Vec<_>>()
        {
            let is_killed = world.rng.u32(..5000) == 0;
            world.work(index, tick, now, is_killed);
        }
        if world.controller_down_until <= tick {
            world.control(cap, tick, now);
        }
    }
    assert_eq!(world.bills.len(), 3);
    for (day, (billed, charged)) in world.bills {
        assert!(
            billed <= cap && charged <= cap,
            "seed {seed}: {billed} of {cap} were billed on {day}"
        );
        assert!(
            charged.percent_of(cap) >= 95,
            "seed {seed}: only {charged} of {cap} were spent on {day}"
        );
    }
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SIMULATIONS").map_or(3, |count| count.parse().unwrap())
}

#[test]
fn twenty_agents_spend_nearly_all_of_a_cap_and_never_more() {
    seeds().for_each(|seed| simulate(seed, AGENTS));
}

#[test]
fn one_agent_of_twenty_can_spend_nearly_all_of_it() {
    seeds().for_each(|seed| simulate(seed, 1));
}
