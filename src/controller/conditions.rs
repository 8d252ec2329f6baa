//! The conditions in an Agent's or a Budget's status.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use kube::api::ObjectMeta;

use super::excerpt;
use crate::{
    api::{ReadyReason, kubernetes_time, timestamp},
    compile::{Broken, Mending},
};

/// A variant's name is the condition's type in status, so it must not change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ConditionType {
    Ready,
    Reconciling,
    Stalled,
    Suspended,
    BudgetExhausted,
    Degraded,
    StorageLow,
    SelectsNothing,
    PricesRaised,
    ImageExposed,
    CallsUnattributed,
}

impl ConditionType {
    pub fn find(self, conditions: &[Condition]) -> Option<&Condition> {
        let name = format!("{self:?}");
        conditions.iter().find(|condition| condition.type_ == name)
    }

    pub fn find_true(self, conditions: &[Condition]) -> Option<&Condition> {
        self.find(conditions)
            .filter(|condition| condition.status == "True")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Ready,
    /// It may mend unaided.
    Reconciling,
    /// It needs a person. GitOps tools give up on this.
    Stalled,
}

/// Whether an object is Ready, and why.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Health {
    pub phase: Phase,
    pub reason: ReadyReason,
    pub message: String,
}

impl Health {
    pub fn ready(reason: ReadyReason, message: impl Into<String>) -> Self {
        Self {
            phase: Phase::Ready,
            reason,
            message: message.into(),
        }
    }

    pub fn reconciling(reason: ReadyReason, message: impl Into<String>) -> Self {
        Self {
            phase: Phase::Reconciling,
            reason,
            message: message.into(),
        }
    }

    pub fn stalled(reason: ReadyReason, message: impl Into<String>) -> Self {
        Self {
            phase: Phase::Stalled,
            reason,
            message: message.into(),
        }
    }

    pub fn of_broken(broken: &Broken) -> Self {
        let message = excerpt(&broken.message, 900);
        match broken.mending {
            Mending::AnotherObject => Self::reconciling(broken.reason, message),
            Mending::Correction => Self::stalled(broken.reason, message),
        }
    }

    /// Whether this is the normal course of things.
    pub fn is_routine(&self) -> bool {
        use ReadyReason::{Deleting, Progressing, Reloading, ScaledToZero};
        self.phase == Phase::Ready || matches!(self.reason, Progressing | Reloading | ScaledToZero | Deleting)
    }
}

/// Why a condition that leaves Ready alone is true.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Warning {
    pub reason: String,
    pub message: String,
}

/// Those of an object whose spec cannot be read.
pub(super) fn of_unreadable(meta: &ObjectMeta, error: &str) -> Vec<Condition> {
    let health = Health::stalled(
        ReadyReason::InvalidSpec,
        format!("the spec cannot be read; correct it: {}", excerpt(error, 500)),
    );
    // A fixed time makes a repeated write change nothing.
    let since = meta
        .creation_timestamp
        .as_ref()
        .map_or(Timestamp::UNIX_EPOCH, timestamp);
    Conditions::new(&health, &[], meta.generation, since).into_list()
}

/// Builds a list of conditions. One whose status is as before keeps its time.
pub(super) struct Conditions<'a> {
    previous: &'a [Condition],
    generation: Option<i64>,
    now: Timestamp,
    list: Vec<Condition>,
}

impl<'a> Conditions<'a> {
    /// Begins with Ready, and with Reconciling or Stalled if it is false.
    pub fn new(health: &Health, previous: &'a [Condition], generation: Option<i64>, now: Timestamp) -> Self {
        let mut conditions = Self {
            previous,
            generation,
            now,
            list: Vec::new(),
        };
        let reason = health.reason.to_string();
        conditions.add(
            ConditionType::Ready,
            health.phase == Phase::Ready,
            &reason,
            &health.message,
        );
        match health.phase {
            Phase::Ready => {}
            Phase::Reconciling => conditions.add(ConditionType::Reconciling, true, &reason, &health.message),
            Phase::Stalled => conditions.add(ConditionType::Stalled, true, &reason, &health.message),
        }
        conditions
    }

    /// Adds a true condition, whose reason is its type.
    pub fn raise(&mut self, type_: ConditionType, message: &str) {
        self.add(type_, true, &format!("{type_:?}"), message);
    }

    pub fn warn(&mut self, type_: ConditionType, warning: &Warning) {
        self.add(type_, true, &warning.reason, &warning.message);
    }

    /// Adds the condition as it was, if it was true.
    pub fn keep(&mut self, type_: ConditionType) {
        if let Some(old) = type_.find_true(self.previous) {
            self.add(type_, true, &old.reason, &old.message);
        }
    }

    /// Adds a condition that is asked for, and is not true yet.
    pub fn expect(&mut self, type_: ConditionType, message: &str) {
        self.add(type_, false, "Pending", message);
    }

    pub fn into_list(self) -> Vec<Condition> {
        self.list
    }

    fn add(&mut self, type_: ConditionType, holds: bool, reason: &str, message: &str) {
        let status = if holds { "True" } else { "False" };
        let unchanged = type_.find(self.previous).filter(|old| old.status == status);
        self.list.push(Condition {
            type_: format!("{type_:?}"),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
            observed_generation: self.generation,
            last_transition_time: unchanged
                .map_or(kubernetes_time(self.now), |old| old.last_transition_time.clone()),
        });
    }
}
