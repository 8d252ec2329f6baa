//! Kubernetes' types hold their times in an earlier release of jiff than ours.

use jiff::Timestamp;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff as earlier};

pub fn timestamp(time: &Time) -> Timestamp {
    Timestamp::from_nanosecond(time.0.as_nanosecond()).unwrap_or_default()
}

pub fn kubernetes_time(time: Timestamp) -> Time {
    Time(earlier::Timestamp::from_nanosecond(time.as_nanosecond()).unwrap_or_default())
}
