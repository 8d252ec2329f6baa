//! Grows an Agent's claim when it is nearly full, or says why it cannot.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::controller::workload::{observation::Observation, requeue::Requeue};
use crate::{
    api::{Agent, Quantity},
    bundle::Disk,
    controller::{conditions::Warning, context::Context, events::EventReason, excerpt},
};

/// On a claim. The size in the Agent's spec is then only the least.
const GROWN_ANNOTATION: &str = "cardinal.dev/grown-to";

/// Not the one that applies the claim, whose fields an apply would remove.
const GROWTH_MANAGER: &str = "cardinal-growth";

/// The reason of `StorageLow` that needs nobody yet.
pub(super) const GROWING: &str = "Growing";

const FREE_PERCENT_MIN: u64 = 20;

/// A class or a quota may be changed, and neither says so to this Agent.
const REFUSAL_RETRY: Duration = Duration::from_secs(30);

pub(super) fn grown_size(claim: &PersistentVolumeClaim) -> Option<Quantity> {
    claim.annotations().get(GROWN_ANNOTATION).cloned().map(Quantity)
}

/// In bytes.
#[derive(Clone, Copy)]
struct Sizes {
    requested: u64,
    provided: u64,
    most: u64,
}

#[derive(Debug, PartialEq)]
enum Need {
    Nothing,
    GrowTo(u64),
    /// It has been asked to grow.
    Patience,
    HigherMaxSize,
    /// Others have filled a disk that the claim is only a folder on.
    RoomOnSharedDisk,
}

fn need(disk: Disk, sizes: Sizes) -> Need {
    let is_own_disk = disk.capacity_bytes <= sizes.provided / 2 * 3;
    let (size, used) = if is_own_disk {
        (
            disk.capacity_bytes,
            disk.capacity_bytes.saturating_sub(disk.free_bytes),
        )
    } else {
        (sizes.provided, disk.store_bytes)
    };
    let free = size.saturating_sub(used).min(disk.free_bytes);
    if free > size / 100 * FREE_PERCENT_MIN {
        Need::Nothing
    } else if used < size / 2 {
        Need::RoomOnSharedDisk
    } else if sizes.requested > sizes.provided || used < sizes.provided / 2 {
        Need::Patience
    } else if sizes.provided >= sizes.most {
        Need::HigherMaxSize
    } else {
        Need::GrowTo(sizes.provided.saturating_mul(2).min(sizes.most))
    }
}

#[derive(Default)]
pub(super) struct Grower {
    /// When the API server last refused, and what it said.
    refusal: Option<(Instant, String)>,
}

/// What is known of the room on an Agent's volume.
pub(super) enum Room {
    /// No pod tells.
    Unknown,
    Enough,
    Low(Warning),
}

impl Grower {
    pub async fn keep_room(
        &mut self,
        context: &Context,
        agent: &Agent,
        observed: &Observation,
        requeue: &mut Requeue,
    ) -> Room {
        if !agent.has_claim() || agent.postgres().is_some() {
            return Room::Enough;
        }

        let Some((claim, sizes)) = context
            .watches
            .claim(agent)
            .and_then(|claim| sizes(agent, &claim).map(|sizes| (claim, sizes)))
        else {
            return Room::Unknown;
        };
        // A store that must be migrated cannot open on a full disk, and its pod's last words say so.
        let has_died_of_it = observed
            .pods()
            .filter_map(|pod| pod.trouble.as_ref())
            .any(|trouble| trouble.message.contains("disk is full"));
        let full = Disk {
            store_bytes: sizes.provided,
            free_bytes: 0,
            capacity_bytes: sizes.provided,
        };
        let reported = observed
            .reports()
            .find_map(|report| report.statement.as_ref()?.disk);
        let Some(disk) = reported.or((has_died_of_it && grown_size(&claim).is_none()).then_some(full)) else {
            return Room::Unknown;
        };
        let name = claim.name_any();
        let low = |reason: &str, remedy: &str| {
            let message = format!(
                "claim {name} is over {}% full, and new tasks are refused once it is full; {remedy}",
                100 - FREE_PERCENT_MIN
            );
            Room::Low(Warning {
                reason: reason.into(),
                message,
            })
        };
        let growing = || {
            low(
                GROWING,
                &format!("it is growing, and if that lasts see `kubectl describe pvc {name}`"),
            )
        };
        match need(disk, sizes) {
            Need::Nothing => Room::Enough,
            Need::Patience => growing(),
            Need::HigherMaxSize => low(
                "AtMaxSize",
                "raise spec.storage.volume.maxSize, or set spec.storage.retention",
            ),
            Need::RoomOnSharedDisk => low(
                "SharedDiskFull",
                "it shares its disk with others, so make room on that",
            ),
            Need::GrowTo(bytes) => match self.grow(context, agent, &claim, bytes).await {
                Ok(()) => growing(),
                Err(why) => {
                    requeue.within(REFUSAL_RETRY);
                    low(
                        "CannotGrow",
                        &format!(
                            "set spec.storage.retention, or move to PostgreSQL, as it cannot grow: {why}"
                        ),
                    )
                }
            },
        }
    }

    /// The API server knows whether the class and the quota allow it.
    async fn grow(
        &mut self,
        context: &Context,
        agent: &Agent,
        claim: &PersistentVolumeClaim,
        bytes: u64,
    ) -> Result<(), String> {
        if let Some((refused_at, why)) = &self.refusal
            && refused_at.elapsed() < REFUSAL_RETRY
        {
            return Err(why.clone());
        }
        let size = match bytes {
            _ if bytes.is_multiple_of(1 << 30) => format!("{}Gi", bytes >> 30),
            _ if bytes.is_multiple_of(1 << 20) => format!("{}Mi", bytes >> 20),
            _ => bytes.to_string(),
        };
        let patch = json!({
            "metadata": {"resourceVersion": claim.resource_version(), "annotations": {GROWN_ANNOTATION: size}},
            "spec": {"resources": {"requests": {"storage": size}}},
        });
        let claims = Api::<PersistentVolumeClaim>::namespaced(context.client.clone(), agent.namespace_name());
        let params = PatchParams {
            field_manager: Some(GROWTH_MANAGER.into()),
            ..PatchParams::default()
        };
        let why = match claims
            .patch(&claim.name_any(), &params, &Patch::Merge(patch))
            .await
        {
            Ok(_) => {
                let message = format!("claim {} is nearly full, and grows to {size}", claim.name_any());
                context
                    .events
                    .announce(&agent.reference(), EventReason::VolumeGrowing, &message)
                    .await;
                return Ok(());
            }
            // The watch has yet to bring the claim as it is.
            Err(kube::Error::Api(status)) if status.is_conflict() => return Ok(()),
            Err(kube::Error::Api(status)) => excerpt(&status.message, 400),
            Err(error) => excerpt(&error.to_string(), 400),
        };
        self.refusal = Some((Instant::now(), why.clone()));
        Err(why)
    }
}

/// `None` until the claim is bound.
fn sizes(agent: &Agent, claim: &PersistentVolumeClaim) -> Option<Sizes> {
    let bytes = |quantity: &str| Quantity(quantity.into()).amount().floor();
    let requests = claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?;
    let max_size = agent
        .spec
        .storage
        .as_ref()
        .and_then(|storage| storage.volume.as_ref()?.max_size.as_ref());
    Some(Sizes {
        requested: bytes(&requests.get("storage")?.0),
        provided: bytes(&claim.status.as_ref()?.capacity.as_ref()?.get("storage")?.0),
        most: max_size.map_or(u64::MAX, |size| size.amount().floor()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_doubles_once_and_only_if_that_would_help() {
        for (store_bytes, free_bytes, capacity_bytes, requested, provided, expected) in [
            (700, 250, 970, 1000, 1000, Need::Nothing),
            (760, 170, 970, 1000, 1000, Need::GrowTo(2000)),
            (10, 170, 970, 1000, 1000, Need::GrowTo(2000)),
            (760, 170, 970, 2000, 1000, Need::Patience),
            // The pod has yet to see the larger disk.
            (760, 170, 970, 2000, 2000, Need::Patience),
            (1700, 200, 1940, 2000, 2000, Need::GrowTo(3000)),
            (2700, 200, 2940, 3000, 3000, Need::HigherMaxSize),
            (100, 5000, 90_000, 1000, 1000, Need::Nothing),
            (810, 5000, 90_000, 1000, 1000, Need::GrowTo(2000)),
            (100, 150, 90_000, 1000, 1000, Need::RoomOnSharedDisk),
        ] {
            let disk = Disk {
                store_bytes,
                free_bytes,
                capacity_bytes,
            };
            assert_eq!(
                need(
                    disk,
                    Sizes {
                        requested,
                        provided,
                        most: 3000
                    }
                ),
                expected,
                "{disk:?}"
            );
        }
    }
}
