//! Kubernetes events about Agents and Budgets.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Client,
    runtime::events::{Event, EventType, Recorder},
};

use super::{conditions::Health, excerpt};
use crate::compile::MANAGER;

/// The reasons of events, beside those of the Ready condition. Users see the variants' names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum EventReason {
    BudgetNearlySpent,
    BudgetExhausted,
    BudgetAvailable,
    UsageNotRecorded,
    UsageLost,
    StoreRolledBack,
    Degraded,
    Recovered,
    StorageLow,
    VolumeGrowing,
}

pub(super) struct Events(Recorder);

impl Events {
    pub fn new(client: Client) -> Self {
        Self(Recorder::new(client, MANAGER.into()))
    }

    pub async fn announce(&self, object: &ObjectReference, reason: EventReason, message: &str) {
        let is_routine = matches!(
            reason,
            EventReason::BudgetAvailable | EventReason::Recovered | EventReason::VolumeGrowing
        );
        self.publish(object, is_routine, format!("{reason:?}"), message)
            .await;
    }

    pub async fn announce_health(&self, object: &ObjectReference, health: &Health) {
        self.publish(
            object,
            health.is_routine(),
            health.reason.to_string(),
            &health.message,
        )
        .await;
    }

    async fn publish(&self, object: &ObjectReference, is_routine: bool, reason: String, message: &str) {
        let ObjectReference {
            namespace,
            kind,
            name,
            ..
        } = object;
        tracing::info!(namespace, kind, name, reason, detail = message, "changed");
        let event = Event {
            type_: if is_routine {
                EventType::Normal
            } else {
                EventType::Warning
            },
            reason,
            note: Some(excerpt(message, 1000)),
            action: "Reconcile".into(),
            secondary: None,
        };
        if let Err(error) = self.0.publish(&event, object).await {
            tracing::warn!(%error, "cannot publish an event");
        }
    }
}
