//! Holds Agents to their Budgets, from outside their tasks' path. Each store is granted a share of the
//! cap; a grant is in the Budget's status before it is sent, and is taken back only once the store confirms.

mod accounts;
mod charges;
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
    Api, Resource,
    api::{DynamicObject, Patch, PatchParams},
    core::ApiResource,
    runtime::{controller::Action, reflector::ObjectRef},
};
use serde_json::json;

use super::{
    USAGE_WRITE_INTERVAL, conditions::ConditionType, context::Context, key::Key, lock, metrics::Kind,
    watch::Watches,
};
use crate::{
    accounting::{Amount, BudgetKind, Currency, utc_day},
    api::{API_VERSION, Agent, AnyBudget, Budget, BudgetStatus, ClusterBudget, month_of},
    bundle::{GrantRequest, Statement},
    compile::MANAGER,
};

/// How long a new controller gives pods to be heard from, before it counts them as absent.
const STARTING_TIME: Duration = Duration::from_secs(5);
const CLUSTER_PASS_INTERVAL: Duration = Duration::from_millis(50);
const RESEND_INTERVAL: Duration = Duration::from_secs(1);
/// Often enough to grant the next period's shares in good time.
const CLOCK_INTERVAL: Duration = Duration::from_secs(300);

/// What the controller remembers about a Budget between passes.
#[derive(Default)]
struct Notes {
    id: String,
    /// The last write's time, resource version and status, which the watch may not have brought yet.
    written: Option<(Instant, Option<String>, BudgetStatus)>,
    /// The generation, the day and the count of uncharged spend as of which `carried` is known.
    carried_as_of: Option<(Option<i64>, Date, u64)>,
    /// The stores that did not take their last grant.
    deaf: HashSet<String>,
}

impl Notes {
    /// The resource version and the status.
    fn latest(&self, budget: &dyn AnyBudget) -> (Option<String>, BudgetStatus) {
        let number =
            |version: &Option<String>| version.as_ref().and_then(|version| version.parse::<u64>().ok());
        let cached = &budget.metadata().resource_version;
        match &self.written {
            Some((_, version, status)) if number(version) > number(cached) => {
                (version.clone(), status.clone())
            }
            _ => (cached.clone(), budget.status().cloned().unwrap_or_default()),
        }
    }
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

    pub async fn reconcile(&self, budget: &dyn AnyBudget) -> kube::Result<Action> {
        let started = Instant::now();
        let key = Key::of_metadata(budget.metadata());
        let mut notes = lock(&self.notes)
            .remove(&key)
            .filter(|it| it.id == budget.id())
            .unwrap_or_default();
        notes.id = budget.id().into();
        let is_starting = self.started_at.elapsed() < STARTING_TIME;
        let outcome = balance(&self.context, budget, &mut notes, is_starting).await;
        self.context
            .metrics
            .count_reconcile(Kind::Budget, started, outcome.as_ref().err());
        // After a failure, all is found out again.
        let wait = outcome?;
        lock(&self.notes).insert(key, notes);
        if budget.budget_kind() == BudgetKind::ClusterBudget {
            // Each of many Agents' reports asks for a pass over them all.
            tokio::time::sleep(CLUSTER_PASS_INTERVAL).await;
        }
        Ok(Action::requeue(wait))
    }

    pub fn forget(&self, budget: &Key) {
        if let Some(notes) = lock(&self.notes).remove(budget)
            && !self.context.watches.is_terminating(&budget.namespace)
        {
            self.context.open_shares.forget_budget(&notes.id);
        }
    }
}

pub(super) fn retry(budget: &Key, error: &kube::Error) -> Action {
    let is_conflict = matches!(error, kube::Error::Api(status) if status.is_conflict());
    if !is_conflict {
        tracing::warn!(namespace = budget.namespace, budget = budget.name, %error, "cannot reconcile");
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
    budget: &dyn AnyBudget,
    notes: &mut Notes,
    is_starting: bool,
) -> kube::Result<Duration> {
    let (version, old) = notes.latest(budget);
    // A status that came back with a backup is of another id, under which stores have no accounts.
    let own = Some(old.clone()).filter(|status| status.id.as_deref() == Some(budget.id()));
    let mut new = BudgetStatus {
        id: Some(budget.id().into()),
        ..own.unwrap_or_default()
    };
    let now = Timestamp::now();
    // The Budget's currency may have changed, and the clock may have stepped back.
    let accounts = new.accounts.iter_mut().map(|account| &mut account.charged);
    for period_charges in accounts.chain([&mut new.carried, &mut new.retired]) {
        *period_charges = period_charges.as_of(utc_day(now), Currency::of(&budget.limits().currency));
    }
    let as_of = Some((
        budget.metadata().generation,
        utc_day(now),
        context.records.uncharged_writes(budget),
    ));
    if notes.carried_as_of != as_of {
        carry(context, budget, &mut new, utc_day(now)).await?;
    }
    follow_corrections(context, budget, &mut new, utc_day(now));

    let Some((mut members, observations)) = survey::survey(context, budget, &notes.deaf, is_starting) else {
        return Ok(RESEND_INTERVAL);
    };
    accounts::balance(&mut new, &budget.limits().caps(), &observations, now);
    let with_account: HashSet<_> = new
        .accounts
        .iter()
        .map(|account| (&account.agent, &account.store))
        .collect();
    let left_out = observations
        .iter()
        .filter(|it| it.is_selected && !with_account.contains(&(&it.agent, &it.store)));
    members.left_out = left_out.map(|it| it.agent.clone()).collect();
    conditions::describe(&mut new, budget, &members, now);

    let mut wait = CLOCK_INTERVAL.min(until_midnight(now));
    let events = conditions::events(budget, &old, &new);
    let pause = notes
        .written
        .as_ref()
        .and_then(|(at, ..)| USAGE_WRITE_INTERVAL.checked_sub(at.elapsed()));
    match pause.filter(|_| events.is_empty() && !is_urgent(&old, &new)) {
        _ if old == new => {}
        Some(pause) => wait = pause,
        None => {
            let version = write(context, budget, version, &new).await?;
            notes.written = Some((Instant::now(), version, new.clone()));
        }
    }
    notes.carried_as_of = as_of;
    note_open_shares(context, budget, &new, utc_day(now));

    let sends = observations.iter().filter_map(|observation| {
        let account = new
            .accounts
            .iter()
            .find(|it| it.store == observation.store && it.agent == observation.agent)?;
        let address = observation
            .address
            .filter(|_| observation.budget_account.grant.version < account.version)?;
        let agent = survey::agent_of(budget, &account.agent);
        let request = GrantRequest {
            store_id: account.store.clone(),
            budget: budget.id().into(),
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
        let object = DynamicObject {
            types: None,
            metadata: budget.metadata().clone(),
            data: Default::default(),
        };
        context
            .events
            .announce(&object.object_ref(&resource(budget)), reason, &message)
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

async fn carry(
    context: &Context,
    budget: &dyn AnyBudget,
    status: &mut BudgetStatus,
    today: Date,
) -> kube::Result<()> {
    let records = context
        .records
        .of_month(budget.metadata().namespace.as_deref(), &month_of(today))
        .await?;
    // It never falls, so narrowing the selector gives nothing back.
    status
        .carried
        .add(&charges::carried(budget, &records, today).beyond(&status.carried));
    Ok(())
}

fn follow_corrections(context: &Context, budget: &dyn AnyBudget, status: &mut BudgetStatus, today: Date) {
    let (namespace, mut rows) = (budget.metadata().namespace.as_deref(), Vec::new());
    context
        .records
        .repricings()
        .each_of(namespace, &month_of(today), |repriced| {
            rows.push(repriced.clone())
        });
    charges::correct(status, budget, &rows, today);
}

/// Only for Agents that exist, as their notes go with them.
fn note_open_shares(context: &Context, budget: &dyn AnyBudget, status: &BudgetStatus, today: Date) {
    for account in &status.accounts {
        let key = survey::agent_of(budget, &account.agent);
        if let Some(guarded) = context
            .watches
            .agents
            .get(&ObjectRef::new(&key.name).within(&key.namespace))
        {
            let is_held = guarded
                .0
                .as_ref()
                .is_ok_and(|agent| context.watches.selects(budget, agent));
            let share = is_held.then(|| accounts::open_share(account, today));
            context.open_shares.note(key, &account.store, budget.id(), share);
        }
    }
}

fn resource(budget: &dyn AnyBudget) -> ApiResource {
    match budget.budget_kind() {
        BudgetKind::Budget => ApiResource::erase::<Budget>(&()),
        BudgetKind::ClusterBudget => ApiResource::erase::<ClusterBudget>(&()),
    }
}

/// The resource version keeps a deposed leader from granting what another has. Returns the next one.
async fn write(
    context: &Context,
    budget: &dyn AnyBudget,
    version: Option<String>,
    status: &BudgetStatus,
) -> kube::Result<Option<String>> {
    let resource = resource(budget);
    let metadata = budget.metadata();
    let object = json!({"apiVersion": API_VERSION, "kind": resource.kind, "metadata": {"resourceVersion": version}, "status": status});
    let budgets: Api<DynamicObject> = match &metadata.namespace {
        Some(namespace) => Api::namespaced_with(context.client.clone(), namespace, &resource),
        None => Api::all_with(context.client.clone(), &resource),
    };
    let name = metadata.name.as_deref().unwrap_or_default();
    let written = budgets
        .patch_status(name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(object))
        .await?;
    Ok(written.metadata.resource_version)
}

/// Names a Budget that selects the Agent and is spent, if there is one.
pub(super) fn exhaustion_for(watches: &Watches, agent: &Agent) -> Option<String> {
    let mut messages = Vec::new();
    watches.each_budget(agent.namespace_name(), |budget| {
        let exhaustion = budget
            .status()
            .and_then(|status| ConditionType::BudgetExhausted.find_true(&status.conditions));
        if let Some(condition) = exhaustion.filter(|_| watches.selects(budget, agent)) {
            messages.push(format!("{}: {}", budget.for_agents(), condition.message));
        }
    });
    messages.into_iter().min()
}

/// Whether every Budget's status has what this statement says was charged to it.
pub(super) fn have_entered(watches: &Watches, agent: &Key, statement: &Statement) -> bool {
    let mut have_all = true;
    watches.each_budget_of(agent, |budget| have_all &= has_entered(budget, agent, statement));
    have_all
}

fn has_entered(budget: &dyn AnyBudget, agent: &Key, statement: &Statement) -> bool {
    let Some(budget_account) = statement.budget_accounts.get(budget.id()) else {
        return true;
    };
    let name = survey::account_name(budget, agent);
    let mut accounts = budget.status().into_iter().flat_map(|status| &status.accounts);
    let Some(account) = accounts.find(|it| it.store == statement.store_id && it.agent == name) else {
        return budget_account.charges.is_empty();
    };
    let charged = budget_account
        .charges
        .as_of(utc_day(Timestamp::now()), Currency::of(&budget.limits().currency));
    account.charged == charged.settled()
        && (account.version != budget_account.grant.version
            || accounts::grant(account) == budget_account.grant)
}
