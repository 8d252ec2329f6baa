//! Whose spend a call is, and which Budgets it is under.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use jiff::{Timestamp, civil::Date};

use super::{Refusal, RefusalKind, Spender};
use crate::{
    accounting::{Attribution, Sku, utc_day},
    api::Labels,
    bundle::{Directory, Tenant, service_account_spender, service_account_subject},
    metering::Limits,
};

/// Each name is a record, and each set of labels has rows in it. A tenant can make up both, so only so many are
/// told apart in a month, and a record always has room.
const NAMES_MAX: usize = 1000;
const LABEL_SETS_MAX: usize = 32;
const DAILY_LABEL_SETS_MAX: usize = 4;
const OTHER_ACCOUNTS: &str = "others";

/// Who calls, as far as that has been checked.
pub enum Client {
    ServiceAccount {
        namespace: String,
        name: String,
        issued_at: Timestamp,
    },
    /// A program on the machine of `cardinal run`.
    Local,
}

#[derive(Default)]
pub(super) struct Spenders(Mutex<State>);

#[derive(Default)]
struct State {
    directory: Option<Arc<Directory>>,
    /// Set once it is stored.
    fingerprint: Option<String>,
    month: Date,
    /// The sets of labels that have spent in that month, each with its last day, by namespace and name.
    seen: HashMap<String, HashMap<String, BTreeMap<Labels, Date>>>,
}

impl Spenders {
    pub fn set_directory(&self, directory: Arc<Directory>) {
        let mut state = self.state();
        state.directory = Some(directory);
        state.fingerprint = None;
    }

    pub fn mark_stored(&self, directory: &Arc<Directory>) {
        let mut state = self.state();
        if state
            .directory
            .as_ref()
            .is_some_and(|current| Arc::ptr_eq(current, directory))
        {
            state.fingerprint = Some(directory.fingerprint());
        }
    }

    /// Takes the stored one, unless the controller has been quicker.
    pub fn restore(&self, directory: Directory) {
        let mut state = self.state();
        if state.directory.is_none() {
            state.fingerprint = Some(directory.fingerprint());
            state.directory = Some(Arc::new(directory));
        }
    }

    pub fn has_directory(&self) -> bool {
        self.state().directory.is_some()
    }

    pub fn in_force(&self) -> (Vec<String>, Option<String>) {
        let state = self.state();
        let budgets = state
            .directory
            .iter()
            .flat_map(|directory| directory.budgets.keys());
        (budgets.cloned().collect(), state.fingerprint.clone())
    }

    /// `claimed` is `NAMESPACE/NAME`. It chooses only among the Agents that run as the client's ServiceAccount.
    pub fn find(&self, client: &Client, claimed: Option<&str>, model: &str) -> Result<Spender, Refusal> {
        let Client::ServiceAccount {
            namespace,
            name: account,
            issued_at,
        } = client
        else {
            let local = || "local".to_owned();
            return Ok(Spender {
                namespace: local(),
                name: local(),
                subject: local(),
                limits: Limits::default(),
            });
        };
        let mut state = self.state();
        let directory = state.directory.clone().ok_or_else(|| {
            RefusalKind::Unavailable
                .because("the shared model has yet to hear from the controller; try again")
        })?;
        let Tenant { created_at, budgets, agents } = directory.namespaces.get(namespace).ok_or_else(|| {
            RefusalKind::Forbidden.because(format!(
                "the namespaceSelector of ClusterModelConfig \"{model}\" does not select namespace {namespace}, or that is being deleted"
            ))
        })?;
        if issued_at < created_at {
            let why = format!("the token is older than namespace {namespace}; get a new one");
            return Err(RefusalKind::Unauthenticated.because(why));
        }
        let agents = agents.get(account).map_or(&[][..], Vec::as_slice);
        let claimed = claimed.and_then(|claimed| claimed.strip_prefix(namespace)?.strip_prefix('/'));
        let agent = agents
            .iter()
            .find(|agent| Some(&*agent.name) == claimed)
            .or(agents.first());
        let (name, labels, ids) = match agent {
            Some(agent) => (agent.name.clone(), agent.labels.clone(), &agent.budgets),
            None => (service_account_spender(account), Labels::new(), budgets),
        };
        let (name, labels, account) =
            match state.tell_apart(namespace, &name, &labels, utc_day(Timestamp::now())) {
                Distinction::Whole => (name, labels, &**account),
                Distinction::Name => (name, Labels::new(), &**account),
                Distinction::None => (
                    service_account_spender(OTHER_ACCOUNTS),
                    Labels::new(),
                    OTHER_ACCOUNTS,
                ),
            };
        let sku = Sku {
            spender: &format!("{namespace}/{name}"),
            ..Sku::default()
        };
        let limits = Limits {
            budgets: ids
                .iter()
                .filter_map(|id| directory.budgets.get(id).cloned())
                .collect(),
            attribution: Arc::new(sku.added_to(&Attribution {
                labels,
                budgets: ids.clone(),
            })),
            ..Limits::default()
        };
        Ok(Spender {
            namespace: namespace.clone(),
            name,
            subject: service_account_subject(namespace, account),
            limits,
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// How much of a spender the books tell apart.
#[derive(Debug, PartialEq)]
enum Distinction {
    Whole,
    Name,
    None,
}

impl State {
    fn tell_apart(&mut self, namespace: &str, name: &str, labels: &Labels, today: Date) -> Distinction {
        if std::mem::replace(&mut self.month, today.first_of_month()) != today.first_of_month() {
            self.seen.clear();
        }
        let names = self.seen.entry(namespace.into()).or_default();
        if names.len() >= NAMES_MAX && !names.contains_key(name) {
            return Distinction::None;
        }
        let sets = names.entry(name.into()).or_default();
        if sets.get(labels) != Some(&today) {
            let is_full = sets.len() >= LABEL_SETS_MAX && !sets.contains_key(labels);
            if is_full || sets.values().filter(|day| **day == today).count() >= DAILY_LABEL_SETS_MAX {
                return Distinction::Name;
            }
            sets.insert(labels.clone(), today);
        }
        Distinction::Whole
    }
}

#[test]
fn a_namespaces_made_up_names_and_labels_are_bounded_and_cost_no_other() {
    let mut state = State::default();
    let today = jiff::civil::date(2027, 1, 6);
    let labels = |number: usize| Labels::from([("version".into(), number.to_string())]);
    for number in 0..NAMES_MAX {
        let (name, labels) = (number.to_string(), labels(number % DAILY_LABEL_SETS_MAX));
        assert_eq!(state.tell_apart("a", &name, &labels, today), Distinction::Whole);
        assert_eq!(state.tell_apart("a", "0", &labels, today), Distinction::Whole);
    }
    assert_eq!(state.tell_apart("a", "0", &labels(99), today), Distinction::Name);
    assert_eq!(state.tell_apart("a", "new", &labels(0), today), Distinction::None);
    assert_eq!(
        state.tell_apart("b", "new", &labels(0), today),
        Distinction::Whole
    );
    let days = (0..100).map(|number| (number, jiff::civil::date(2027, 1, 7 + number as i8 / 4)));
    let told_apart =
        days.filter(|(number, day)| state.tell_apart("a", "0", &labels(*number), *day) == Distinction::Whole);
    assert_eq!(told_apart.count(), LABEL_SETS_MAX);
    assert_eq!(
        state.tell_apart("a", "new", &labels(0), jiff::civil::date(2027, 2, 1)),
        Distinction::Whole
    );
}
