//! A Budget's books: what its stores have been charged, and what each may spend next.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp, civil::Date};

use super::division::{self, Presence, Shareholder};
use crate::{
    accounting::{
        Amount, BudgetAccount, Cap, CapPeriod, Charge, Currency, Grant, Period, PeriodCharges, Reopening,
        Share, Unit, utc_day,
    },
    api::{Account, Allocation, BudgetStatus, CapStatus, stands_in_for},
    bundle::Demand,
};

/// The next period's shares go out this early, so that midnight stops nobody.
pub(super) const FORESIGHT: SignedDuration = SignedDuration::from_mins(30);
/// So that the status fits in etcd.
pub(super) const ACCOUNTS_MAX: usize = 1200;

/// Of a ClusterBudget's, so that one team's churn leaves room for the others.
pub(super) const NAMESPACE_ACCOUNTS_MAX: usize = 200;
const LOST_PERCENT_MAX: u64 = 5;

/// What was last heard of one store.
#[derive(Clone, Debug, Default)]
pub(super) struct StoreObservation {
    pub agent: String,
    pub store: String,
    pub revision: u64,
    pub budget_account: BudgetAccount,
    /// The Budget's.
    pub currency: Option<Currency>,
    /// The store's last opening, and what the Budget had been charged by then.
    pub reopening: Reopening,
    pub charged_at_opening: Option<PeriodCharges>,
    pub is_selected: bool,
    /// A pod that is up, and whether it took the last grant.
    pub address: Option<std::net::SocketAddr>,
    pub is_reachable: bool,
    pub is_ephemeral: bool,
    pub has_stopped: bool,
    /// Whether no pod of the agent is staying.
    pub is_stopping: bool,
    pub demand: Demand,
    pub smallest_call: Charge,
}

impl StoreObservation {
    /// What the store has spent of a cap in its period, and what it holds.
    fn taken(&self, cap_period: CapPeriod) -> (Amount, Amount) {
        cap_period.taken(&self.budget_account.charges.as_of(cap_period.date, self.currency))
    }
}

/// Enters the sightings and decides the next grants, which may be sent once `status` is stored.
pub(super) fn balance(
    status: &mut BudgetStatus,
    caps: &[(Period, Unit, Amount)],
    observations: &[StoreObservation],
    now: Timestamp,
) {
    let mut cap_periods: Vec<(CapPeriod, Amount)> = Vec::new();
    for day in [now, now + FORESIGHT].map(utc_day) {
        cap_periods.extend(caps.iter().map(|&(period, unit, cap)| {
            (
                CapPeriod {
                    period,
                    unit,
                    date: period.first_day(day),
                },
                cap,
            )
        }));
    }
    cap_periods.sort();
    cap_periods.dedup();
    observations
        .iter()
        .for_each(|observation| enter(status, observation, utc_day(now)));
    let by_store: HashMap<_, _> = observations
        .iter()
        .map(|it| ((&it.agent, &it.store), it))
        .collect();
    let seen = |account: &Account| by_store.get(&(&account.agent, &account.store)).copied();
    close_accounts(status, |account| seen(account).is_some(), now);
    let seen: Vec<_> = status.accounts.iter().map(seen).collect();

    let mut allocations = vec![Vec::new(); seen.len()];
    status.caps.clear();
    for (cap_period, cap) in cap_periods {
        let is_current = cap_period.date <= utc_day(now);
        let claim = |(account, seen): (&Account, &Option<&StoreObservation>)| {
            shareholder(account, *seen, cap_period, is_current)
        };
        let mut shareholders: Vec<_> = status.accounts.iter().zip(&seen).map(claim).collect();
        ration(&status.accounts, &mut shareholders, cap);
        let [carried, retired, debited, credited] = [
            &status.carried,
            &status.retired,
            &status.debited,
            &status.credited,
        ]
        .map(|it| cap_period.taken(it).0);
        let outside = carried.plus(retired).plus(debited);
        let available = cap.plus(credited).minus(outside);
        division::divide(available, &mut shareholders);
        allocations
            .iter_mut()
            .zip(&shareholders)
            .for_each(|(allocations, shareholder)| allocations.push(shareholder.allocation));

        let used = outside
            .plus(shareholders.iter().map(|it| it.spent).sum())
            .minus(credited);
        let left = division::left(available, &shareholders);
        let absent = shareholders.iter().filter(|it| it.presence == Presence::Absent);
        let members = shareholders.iter().filter(|it| it.presence == Presence::Member);
        let smallest_call = members.map(|it| it.smallest_call).min().unwrap_or_default();
        status.caps.extend(is_current.then(|| CapStatus {
            cap_period,
            cap,
            used,
            unconfirmed: absent.map(|it| it.allocation.out.minus(it.spent)).sum(),
            exhausted: left < smallest_call || used >= cap,
        }));
    }
    for ((account, allocations), seen) in status.accounts.iter_mut().zip(allocations).zip(seen) {
        let before = grant(account);
        account.allocations = allocations;
        let in_store = seen.map_or(0, |seen| seen.budget_account.grant.version);
        if grant(account) != before || in_store > account.version {
            account.version = (account.version.max(in_store).saturating_add(1))
                .max(now.as_microsecond() as u64)
                .min(i64::MAX as u64);
        }
    }
}

pub(super) fn grant(account: &Account) -> Grant {
    let share = |&Allocation {
                     cap_period,
                     limit,
                     is_last,
                     ..
                 }: &Allocation| Share {
        cap_period,
        limit,
        is_last,
    };
    Grant {
        version: account.version,
        shares: account.allocations.iter().map(share).collect(),
    }
}

fn enter(status: &mut BudgetStatus, observation: &StoreObservation, today: Date) {
    let StoreObservation {
        agent,
        store,
        revision,
        budget_account,
        ..
    } = observation;
    let known = status
        .accounts
        .iter()
        .position(|account| account.store == *store && account.agent == *agent);
    let is_wanted = observation.is_selected || !budget_account.charges.is_empty();
    if known.is_none() {
        if !is_wanted || !has_room(&status.accounts, agent) {
            return;
        }
        status.accounts.push(Account {
            agent: agent.clone(),
            store: store.clone(),
            ..Account::default()
        });
    }
    let index = known.unwrap_or(status.accounts.len() - 1);
    let account = &mut status.accounts[index];
    if *revision < account.revision {
        return;
    }
    let charged = budget_account
        .charges
        .as_of(today, observation.currency)
        .settled();
    let at_opening = observation.charged_at_opening.map_or(charged, |period_charges| {
        period_charges.as_of(today, observation.currency)
    });
    let is_restored = observation
        .reopening
        .has_lost(account.revision, account.charged.exceeds(&at_opening));
    if is_restored {
        status.retired.add(&account.charged.beyond(&at_opening));
    }
    if is_restored || charged != account.charged {
        account.charged = charged;
        account.revision = *revision;
    }
    account.has_ended = observation.is_ephemeral && observation.has_stopped;
    for allocation in &mut account.allocations {
        let (spent, held) = observation.taken(allocation.cap_period);
        let in_force = budget_account
            .grant
            .shares
            .iter()
            .find(|share| share.cap_period == allocation.cap_period);
        if let Some(share) = in_force
            && budget_account.grant.version == account.version
        {
            // A pod that stops lowers its own limits.
            allocation.limit = allocation.limit.min(share.limit);
            allocation.is_last = share.is_last;
            allocation.out = allocation.limit;
        }
        allocation.out = allocation.out.max(spent.plus(held));
    }
}

fn has_room(accounts: &[Account], agent: &str) -> bool {
    // Teams' churn must not shut the platform's own models out.
    if is_shared_models(agent) {
        return true;
    }
    let namespace = namespace_of(agent);
    let neighbours = accounts
        .iter()
        .filter(|account| namespace.is_some() && namespace_of(&account.agent) == namespace)
        .count();
    accounts.len() < ACCOUNTS_MAX && neighbours < NAMESPACE_ACCOUNTS_MAX
}

/// What the store may have spent beyond what it has been charged.
pub(super) fn open_share(account: &Account, today: Date) -> Cap {
    let current = account
        .allocations
        .iter()
        .filter(|it| it.cap_period.date == it.cap_period.period.first_day(today));
    let open = |it: &Allocation| {
        it.cap_period
            .unit
            .cap(it.out.minus(it.cap_period.taken(&account.charged).0))
    };
    current.map(open).fold(Cap::default(), Cap::tighter)
}

/// What a lost store held is lost for the period. So a namespace that has lost much of a ClusterBudget's cap is granted
/// only what its calls ask for.
fn ration(accounts: &[Account], shareholders: &mut [Shareholder], cap: Amount) {
    let mut lost = HashMap::<&str, Amount>::new();
    for (account, shareholder) in accounts.iter().zip(&*shareholders) {
        if let (Some(namespace), Presence::Absent) = (namespace_of(&account.agent), shareholder.presence) {
            let sum = lost.entry(namespace).or_default();
            *sum = sum.plus(shareholder.allocation.out.minus(shareholder.spent));
        }
    }
    for (account, shareholder) in accounts.iter().zip(shareholders) {
        let lost = namespace_of(&account.agent).and_then(|namespace| lost.get(namespace));
        shareholder.is_stopping |= lost.is_some_and(|lost| lost.percent_of(cap) >= LOST_PERCENT_MAX);
    }
}

pub(super) fn is_shared_models(account_name: &str) -> bool {
    account_name.rsplit('/').next().and_then(stands_in_for).is_some()
}

/// The team's. Only a ClusterBudget's accounts name one.
fn namespace_of(account_name: &str) -> Option<&str> {
    let (namespace, _) = account_name.split_once('/')?;
    (!is_shared_models(account_name)).then_some(namespace)
}

/// Drops the accounts of stores that are out of sight and have nothing more to say this month.
fn close_accounts(status: &mut BudgetStatus, is_seen: impl Fn(&Account) -> bool, now: Timestamp) {
    let today = utc_day(now);
    let is_current = |period_charges: &PeriodCharges| {
        period_charges
            .month
            .is_some_and(|period_charge| period_charge.date >= today.first_of_month())
    };
    let has_unspent_grant = |account: &Account| {
        let is_open = |allocation: &Allocation| {
            allocation.cap_period.date >= allocation.cap_period.period.first_day(today)
        };
        account.allocations.iter().any(|allocation| {
            is_open(allocation) && allocation.out > allocation.cap_period.taken(&account.charged).0
        })
    };
    let is_closed = |account: &mut Account| {
        !is_seen(account)
            && !has_unspent_grant(account)
            && (account.has_ended || !is_current(&account.charged))
    };
    status
        .accounts
        .extract_if(.., is_closed)
        .for_each(|account| status.retired.add(&account.charged));
}

fn shareholder(
    account: &Account,
    seen: Option<&StoreObservation>,
    cap_period: CapPeriod,
    is_current: bool,
) -> Shareholder {
    let zero = Amount::default();
    let spent = cap_period.taken(&account.charged).0;
    let present = seen.filter(|seen| seen.is_reachable);
    let held = seen.map_or(zero, |seen| seen.taken(cap_period).1);
    let known = account
        .allocations
        .iter()
        .find(|allocation| allocation.cap_period == cap_period)
        .copied();
    let mut allocation = known.unwrap_or(Allocation {
        cap_period,
        limit: zero,
        out: spent.plus(held),
        is_last: false,
    });
    allocation.out = allocation.out.max(spent);
    let demand = present
        .filter(|_| is_current)
        .map(|seen| seen.demand)
        .unwrap_or_default();
    Shareholder {
        presence: match present {
            Some(seen) if seen.is_selected => Presence::Member,
            Some(_) => Presence::Leaver,
            None => Presence::Absent,
        },
        is_ephemeral: seen.is_some_and(|seen| seen.is_ephemeral),
        is_stopping: seen.is_some_and(|seen| seen.is_stopping),
        allocation,
        spent,
        held,
        next: cap_period.unit.of(demand.next),
        waiting: cap_period.unit.of(demand.all),
        smallest_call: present.map_or(zero, |seen| cap_period.unit.of(seen.smallest_call)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_namespace_s_churn_leaves_accounts_and_most_of_the_cap_for_another() {
        let store = |agent: &str, number: usize| StoreObservation {
            agent: agent.into(),
            store: number.to_string(),
            is_selected: true,
            is_reachable: true,
            ..Default::default()
        };
        let caps = [(Period::PerDay, Unit::Tokens, Amount::scaled(1_000_000, 0))];
        let mut status = BudgetStatus::default();
        for number in 0..2 * NAMESPACE_ACCOUNTS_MAX {
            balance(
                &mut status,
                &caps,
                &[store("churn/a", number), store("steady/a", 0)],
                Timestamp::UNIX_EPOCH,
            );
        }
        assert!(
            status.caps[0].unconfirmed <= Amount::scaled(125_000, 0),
            "{}",
            status.caps[0].unconfirmed
        );

        let crowd = (0..ACCOUNTS_MAX).map(|number| store("churn/b", number));
        balance(
            &mut status,
            &caps,
            &Vec::from_iter(crowd.chain([store("churn-2/a", 0)])),
            Timestamp::UNIX_EPOCH,
        );
        let last = status.accounts.last().unwrap();
        assert!(status.accounts.len() <= NAMESPACE_ACCOUNTS_MAX + 2 && last.agent == "churn-2/a");
        assert!(open_share(last, utc_day(Timestamp::UNIX_EPOCH)).tokens > Some(0));
    }
}
