//! Holds Agents to their Budgets, from outside their tasks' path. Each store is granted a share of the
//! cap; a grant is in the Budget's status before it is sent, and is taken back only once the store confirms.

mod accounts;
mod conditions;
mod division;
#[cfg(test)]
mod simulation;
mod survey;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::future::join_all;
use jiff::{Timestamp, civil::Date};
use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, Patch, PatchParams},
    runtime::controller::Action,
};
use serde_json::json;

use super::{
    USAGE_WRITE_INTERVAL,
    conditions::ConditionType,
    context::Context,
    key::{GuardedBudget, Key},
    lock,
    metrics::Kind,
    watch::Watches,
};
use crate::{
    accounting::{Amount, Currency, utc_day},
    api::{API_VERSION, Agent, Budget, BudgetStatus, MONTH_LABEL, UsageRecord, month_of},
    bundle::{GrantRequest, Statement},
    compile::MANAGER,
};

/// How long a new controller gives pods to be heard from, before it counts them as absent.
const STARTING_TIME: Duration = Duration::from_secs(5);
const RESEND_INTERVAL: Duration = Duration::from_secs(1);
/// Often enough to grant the next period's shares in good time.
const CLOCK_INTERVAL: Duration = Duration::from_secs(300);

/// What the controller remembers about a Budget between passes.
#[derive(Default)]
struct Notes {
    uid: Option<String>,
    /// The Budget as it was last written, which the watch may not have brought yet.
    written: Option<(Instant, Budget)>,
    /// The generation, the day and the count of uncharged spend as of which `carried` is known.
    carried_as_of: Option<(Option<i64>, Date, u64)>,
    /// The stores that did not take their last grant.
    deaf: HashSet<String>,
}

pub(super) struct BudgetReconciler {
    context: Arc<Context>,
    notes: Mutex<HashMap<Key, Notes>>,
    started_at: Instant,
}

impl BudgetReconciler {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            notes: Mutex::default(),
            started_at: Instant::now(),
        }
    }

    pub async fn reconcile(&self, guarded: &GuardedBudget) -> kube::Result<Action> {
        let Ok(cached) = &guarded.0 else {
            return Ok(Action::await_change());
        };
        let started = Instant::now();
        let key = Key::of(cached);
        let mut notes = lock(&self.notes)
            .remove(&key)
            .filter(|it| it.uid == cached.uid())
            .unwrap_or_default();
        notes.uid = cached.uid();
        let version = |budget: &Budget| {
            budget
                .resource_version()
                .and_then(|version| version.parse::<u64>().ok())
        };
        let budget = match &notes.written {
            Some((_, written)) if version(written) > version(cached) => written.clone(),
            _ => cached.clone(),
        };
        let is_starting = self.started_at.elapsed() < STARTING_TIME;
        let outcome = balance(&self.context, &budget, &mut notes, is_starting).await;
        self.context
            .metrics
            .count_reconcile(Kind::Budget, started, outcome.as_ref().err());
        // After a failure, all is found out again.
        let wait = outcome?;
        lock(&self.notes).insert(key, notes);
        Ok(Action::requeue(wait))
    }

    pub fn forget(&self, budget: &Key) {
        lock(&self.notes).remove(budget);
    }
}

pub(super) fn retry(budget: &GuardedBudget, error: &kube::Error) -> Action {
    let is_conflict = matches!(error, kube::Error::Api(status) if status.is_conflict());
    if !is_conflict {
        tracing::warn!(namespace = budget.namespace(), budget = budget.name_any(), %error, "cannot reconcile");
    }
    Action::requeue(if is_conflict {
        RESEND_INTERVAL / 10
    } else {
        RESEND_INTERVAL
    })
}

/// Returns how soon the Budget needs another look.
async fn balance(
    context: &Context,
    budget: &Budget,
    notes: &mut Notes,
    is_starting: bool,
) -> kube::Result<Duration> {
    let namespace = budget.namespace().unwrap_or_default();
    let old = budget.status.clone().unwrap_or_default();
    // A status that came back with a backup is of another id, under which stores have no accounts.
    let own = Some(old.clone()).filter(|status| status.id == Some(budget.id()));
    let mut new = BudgetStatus {
        id: Some(budget.id()),
        ..own.unwrap_or_default()
    };
    let now = Timestamp::now();
    // The Budget's currency may have changed, and the clock may have stepped back.
    let accounts = new.accounts.iter_mut().map(|account| &mut account.charged);
    for period_charges in accounts.chain([&mut new.carried, &mut new.retired]) {
        *period_charges = period_charges.as_of(utc_day(now), Currency::of(&budget.spec.currency));
    }
    let as_of = Some((
        budget.metadata.generation,
        utc_day(now),
        context.records.uncharged_writes(&namespace),
    ));
    if notes.carried_as_of != as_of {
        let this_month = ListParams::default().labels(&format!("{MONTH_LABEL}={}", month_of(utc_day(now))));
        let records = Api::<UsageRecord>::namespaced(context.client.clone(), &namespace)
            .list(&this_month)
            .await?;
        let found = conditions::carried(budget, &records.items, now);
        // It never falls, so narrowing the selector gives nothing back.
        new.carried.add(&found.beyond(&new.carried));
    }
    let Some((members, observations)) = survey::survey(context, budget, &notes.deaf, is_starting) else {
        return Ok(RESEND_INTERVAL);
    };
    accounts::balance(&mut new, &budget.caps(), &observations, now);
    conditions::describe(&mut new, budget, &members, now);

    let mut wait = CLOCK_INTERVAL.min(until_midnight(now));
    let events = conditions::events(budget, &old, &new);
    let pause = notes
        .written
        .as_ref()
        .and_then(|(at, _)| USAGE_WRITE_INTERVAL.checked_sub(at.elapsed()));
    match pause.filter(|_| events.is_empty() && !is_urgent(&old, &new)) {
        _ if old == new => {}
        Some(pause) => wait = pause,
        None => notes.written = Some((Instant::now(), write(context, budget, &new).await?)),
    }
    notes.carried_as_of = as_of;

    let sends = observations.iter().filter_map(|observation| {
        let account = new
            .accounts
            .iter()
            .find(|it| it.store == observation.store && it.agent == observation.agent)?;
        let address = observation
            .address
            .filter(|_| observation.budget_account.grant.version < account.version)?;
        let agent = Key {
            namespace: namespace.clone(),
            name: account.agent.clone(),
        };
        let request = GrantRequest {
            store_id: account.store.clone(),
            budget: budget.id(),
            grant: accounts::grant(account),
        };
        Some(async move {
            context
                .scraper
                .grant(&agent, address, &request)
                .await
                .err()
                .map(|_| request.store_id)
        })
    });
    let deaf: HashSet<_> = join_all(sends).await.into_iter().flatten().collect();
    if !deaf.is_empty() || !notes.deaf.is_empty() {
        wait = wait.min(RESEND_INTERVAL);
    }
    notes.deaf = deaf;
    for (reason, message) in events {
        context
            .events
            .announce(&budget.object_ref(&()), reason, &message)
            .await;
    }
    Ok(wait)
}

/// Whether the change is more than one of what has been used.
fn is_urgent(old: &BudgetStatus, new: &BudgetStatus) -> bool {
    let grants = |status: &BudgetStatus| {
        let is_settled = |account: &crate::api::Account| {
            account.allocations.iter().all(|it| it.limit == Amount::default())
        };
        let key =
            |account: &crate::api::Account| (account.version, is_settled(account).then(|| account.clone()));
        status.accounts.iter().map(key).collect::<Vec<_>>()
    };
    grants(old) != grants(new) || old.conditions != new.conditions || old.carried != new.carried
}

fn until_midnight(now: Timestamp) -> Duration {
    Duration::from_secs((86_400 - now.as_second() % 86_400) as u64)
}

/// The resource version keeps a deposed leader from granting what another has.
async fn write(context: &Context, budget: &Budget, status: &BudgetStatus) -> kube::Result<Budget> {
    let metadata = json!({"resourceVersion": budget.resource_version()});
    let object = json!({"apiVersion": API_VERSION, "kind": "Budget", "metadata": metadata, "status": status});
    let budgets = Api::<Budget>::namespaced(context.client.clone(), &budget.namespace().unwrap_or_default());
    budgets
        .patch_status(
            &budget.name_any(),
            &PatchParams::apply(MANAGER).force(),
            &Patch::Apply(object),
        )
        .await
}

/// Names a Budget that selects the Agent and is spent, if there is one.
pub(super) fn exhaustion_for(watches: &Watches, agent: &Agent) -> Option<String> {
    let budgets = watches.budgets_in(agent.namespace_name());
    let selecting = budgets
        .iter()
        .filter_map(|budget| budget.0.as_ref().ok())
        .filter(|budget| budget.selects(agent.labels()));
    let messages = selecting.filter_map(|budget| {
        let condition = ConditionType::BudgetExhausted.find_true(&budget.status.as_ref()?.conditions)?;
        Some(format!("Budget \"{}\": {}", budget.name_any(), condition.message))
    });
    messages.min()
}

/// Whether every Budget's status has what this statement says was charged to it.
pub(super) fn have_entered(watches: &Watches, agent: &Key, statement: &Statement) -> bool {
    watches
        .budgets_in(&agent.namespace)
        .iter()
        .filter_map(|budget| budget.0.as_ref().ok())
        .all(|budget| {
            let Some(budget_account) = statement.budget_accounts.get(&budget.id()) else {
                return true;
            };
            let mut accounts = budget.status.iter().flat_map(|status| &status.accounts);
            let account = accounts.find(|it| it.store == statement.store_id && it.agent == agent.name);
            account.map_or(budget_account.charges.is_empty(), |account| {
                account.charged
                    == budget_account
                        .charges
                        .as_of(utc_day(Timestamp::now()), Currency::of(&budget.spec.currency))
                        .settled()
                    && (account.version != budget_account.grant.version
                        || accounts::grant(account) == budget_account.grant)
            })
        })
}
