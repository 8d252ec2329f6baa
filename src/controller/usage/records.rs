//! Keeps each Agent's spend in monthly records, which have no owner and so outlive it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use futures::{StreamExt, stream};
use jiff::{Timestamp, ToSpan, civil::Date};
use kube::{Api, Client, api::ListParams};

use super::{
    copies::Copies,
    corrections,
    entries::{self, Entry},
    repricings::Repricings,
};
use crate::{
    accounting::utc_day,
    api::{
        AnyBudget, ClusterUsageRecordSpec, MONTH_LABEL, NAMESPACE_LABEL, Spender, UsageRecordSpec, UsageRow,
        merge_records, month_of,
    },
    controller::{
        key::{Key, Trigger},
        lock,
        watch::Scope,
        watch::Watches,
    },
};

/// A pod that claims to have spent further than this from now makes no record.
const MONTHS_AWAY_MAX: u16 = 36;

const RECORDS_AT_ONCE: usize = 8;

/// What to do to an Agent's records.
#[derive(Default)]
pub struct Update<'a> {
    pub entries: &'a [Entry],
    /// The stores that may yet be read, if they are all known.
    pub open_stores: Option<&'a [String]>,
    /// Since when the agent was stale, and since when it is.
    pub was_stale: Option<Timestamp>,
    pub is_stale: Option<Timestamp>,

    /// Set if what was spent since then has just been found lost for good.
    pub lost_since: Option<Timestamp>,
}

pub struct Records {
    client: Client,
    scope: Scope,
    /// Before the current one. `None` is all.
    months_kept: Option<u16>,
    watches: Arc<Watches>,
    trigger: Trigger,
    repricings: Repricings,
    /// By a Budget's id.
    uncharged: Mutex<HashMap<String, u64>>,
    /// A sweep and a reconcile take turns at an Agent's records.
    turns: Mutex<HashMap<Key, Arc<tokio::sync::Mutex<()>>>>,
}

impl Records {
    pub fn new(
        client: Client,
        scope: Scope,
        months_kept: Option<u16>,
        watches: Arc<Watches>,
        trigger: Trigger,
    ) -> Self {
        Self {
            client,
            scope,
            months_kept,
            watches,
            trigger,
            repricings: Repricings::default(),
            uncharged: Mutex::default(),
            turns: Mutex::default(),
        }
    }

    pub fn repricings(&self) -> &Repricings {
        &self.repricings
    }

    /// How often spend has gone on record that the Budget selects and was not charged.
    pub fn uncharged_writes(&self, budget: &dyn AnyBudget) -> u64 {
        lock(&self.uncharged).get(budget.id()).copied().unwrap_or(0)
    }

    /// `None` if all are kept.
    pub(super) fn first_month_kept(&self) -> Option<String> {
        self.months_kept
            .map(|months| month_of(first_kept(Timestamp::now(), months)))
    }

    /// A shared model's rows go to its callers' records. Its own record only says when some may be missing.
    pub async fn write(&self, agent: &Key, update: Update<'_>) -> kube::Result<()> {
        if agent.shared_model().is_none() {
            return self.write_one(agent, update).await;
        }
        let write = async |(spender, entries): (Key, Vec<Entry>)| {
            self.write_one(
                &spender,
                Update {
                    entries: &entries,
                    ..Update::default()
                },
            )
            .await
        };
        let writes: Vec<_> = entries::by_spender(update.entries, agent)
            .into_iter()
            .map(write)
            .collect();
        let outcomes: Vec<_> = stream::iter(writes)
            .buffer_unordered(RECORDS_AT_ONCE)
            .collect()
            .await;
        // One team's record that can take no more must not hold up the bill of all the others.
        let (unfit, outcomes): (Vec<_>, Vec<_>) = outcomes
            .into_iter()
            .partition(|outcome| outcome.as_ref().is_err_and(is_too_large));
        let lost_since = update.lost_since.or((!unfit.is_empty()).then(Timestamp::now));
        let own = self
            .write_one(
                agent,
                Update {
                    entries: &[],
                    lost_since,
                    ..update
                },
            )
            .await;
        outcomes.into_iter().fold(own, Result::and)
    }

    async fn write_one(&self, agent: &Key, update: Update<'_>) -> kube::Result<()> {
        let now = Timestamp::now();
        let Update {
            was_stale, is_stale, ..
        } = update;
        let kept = first_kept(now, self.months_kept.unwrap_or(u16::MAX).min(MONTHS_AWAY_MAX));
        let mut by_month = BTreeMap::<String, Vec<&Entry>>::new();
        let credible = first_kept(now, MONTHS_AWAY_MAX)
            ..=utc_day(now).saturating_add(i32::from(MONTHS_AWAY_MAX).months());
        let mut lost_since = update.lost_since;
        for entry in update.entries {
            if !credible.contains(&entry.row.day) {
                lost_since.get_or_insert(now);
            } else if entry.row.day >= kept {
                by_month.entry(month_of(entry.row.day)).or_default().push(entry);
            }
        }
        // Every month since the agent was last read may lack something.
        if let Some(since) = was_stale.or(is_stale).into_iter().chain(lost_since).min() {
            let firsts = utc_day(since).first_of_month().max(kept).series(1.month());
            firsts
                .take_while(|first| *first <= utc_day(now))
                .for_each(|first| _ = by_month.entry(month_of(first)).or_default());
        }
        for (month, entries) in by_month {
            let last_day = entries.iter().map(|entry| entry.row.day).max();
            let change = |record: &mut UsageRecordSpec| {
                let is_whole = entries::enter(record, &entries, update.open_stores);
                // A mark that is not this Agent's own, as one from before it was deleted, stays.
                let lasting = record
                    .stale_since
                    .filter(|since| Some(since.as_second()) != was_stale.map(|it| it.as_second()));
                let own = lost_since
                    .or(is_stale)
                    .filter(|since| month_of(utc_day(*since)) <= month);
                record.stale_since = lasting.or(own).or((!is_whole).then_some(now));
            };
            match self.amend(agent, &month, last_day, change).await? {
                // One team's copy must not hold up the bill of all the others.
                Err(error) if entries.iter().any(|entry| entry.is_shared()) => {
                    tracing::warn!(namespace = agent.namespace, agent = agent.name, %error, "cannot write a team's usage record");
                }
                shown => shown?,
            }
        }
        Ok(())
    }

    /// Files a record, and gives it the corrections that now cover it.
    pub(super) async fn refresh(&self, agent: &Key, month: &str) -> kube::Result<()> {
        self.amend(agent, month, None, |_| {}).await?
    }

    /// Of one namespace, or of all.
    pub async fn of_month(
        &self,
        namespace: Option<&str>,
        month: &str,
    ) -> kube::Result<Vec<ClusterUsageRecordSpec>> {
        let this_month = format!("{MONTH_LABEL}={month}");
        let mut teams = Vec::new();
        if let Some(namespace) = namespace {
            let api = Api::namespaced(self.client.clone(), namespace);
            teams = api.list(&ListParams::default().labels(&this_month)).await?.items;
        }
        let mut filed = Vec::new();
        if self.scope.is_cluster_wide() {
            let selector = namespace.map_or(this_month.clone(), |only| {
                format!("{this_month},{NAMESPACE_LABEL}={only}")
            });
            filed = Api::all(self.client.clone())
                .list(&ListParams::default().labels(&selector))
                .await?
                .items;
        }
        Ok(merge_records(filed, teams))
    }

    /// The locks that nobody holds or waits for are dropped.
    fn turn_at(&self, agent: &Key) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = lock(&self.turns);
        turns.retain(|_, turn| Arc::strong_count(turn) > 1);
        turns.entry(agent.clone()).or_default().clone()
    }

    /// `day` is the last on which the change has spend. The inner error is that of the team's copy.
    async fn amend(
        &self,
        agent: &Key,
        month: &str,
        day: Option<Date>,
        change: impl Fn(&mut UsageRecordSpec),
    ) -> kube::Result<kube::Result<()>> {
        let _turn = self.turn_at(agent).lock_owned().await;
        let before = Copies::read(&self.client, agent, month, self.scope.is_cluster_wide()).await?;
        let corrections = self.watches.corrections();
        let namespace_labels = self.watches.namespace_labels(&agent.namespace);
        let mut copies = before.clone();
        copies.amend(|record| {
            change(record);
            if let Some(labels) = &namespace_labels {
                entries::note_namespace(record, labels, day);
            }
            corrections::apply(record, &agent.namespace, &corrections);
        });
        let bill = copies.bill().clone();
        copies.file(&self.client, &before).await?;
        let outcome = copies.show(&self.client, &before).await;

        // The bill counts, also if the team's copy could not be written.
        let mut has_news = false;
        self.watches.each_budget(&agent.namespace, |budget| {
            let uncharged = |record| uncharged_rows(budget, &agent.namespace, record).map(|row| &row.spend);
            if uncharged(before.bill()).ne(uncharged(&bill)) {
                *lock(&self.uncharged).entry(budget.id().into()).or_default() += 1;
                has_news = true;
            }
        });
        if self.repricings.note(agent, &bill) {
            self.trigger.agent(agent);
            self.watches
                .stand_in_keys()
                .iter()
                .for_each(|model| self.trigger.agent(model));
            has_news = true;
        }
        if has_news {
            self.watches
                .each_budget(&agent.namespace, |budget| self.trigger.budget(budget));
        }
        Ok(outcome)
    }
}

/// The rows that a Budget selects, and was not charged for.
pub fn uncharged_rows<'a>(
    budget: &'a dyn AnyBudget,
    namespace: &'a str,
    record: &'a UsageRecordSpec,
) -> impl Iterator<Item = &'a UsageRow> {
    record.attributed_rows().filter_map(move |(row, attribution)| {
        let spender = Spender {
            namespace,
            namespace_labels: record.namespace_labels_on(row.day),
            labels: &attribution.labels,
        };
        (budget.selects(spender) && !attribution.is_charged_to(budget.id())).then_some(row)
    })
}

/// etcd's own refusal comes as an internal error.
fn is_too_large(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 413 || status.message.contains("too large"))
}

/// The first day of the month that is this many before the current one.
fn first_kept(now: Timestamp, months: u16) -> Date {
    utc_day(now)
        .first_of_month()
        .saturating_sub(i32::from(months).months())
}
