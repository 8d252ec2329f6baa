//! The custom resources. Their schema and CEL rules are the only validation that manifests get:
//! the API server runs them in a cluster, and `compile` runs them without one.

mod access;
mod agent;
mod budgets;
mod conditions;
mod crd;
mod model_config;
mod price_correction;
mod providers;
mod scalars;
mod shared_model;
mod status;
mod times;
mod tools;
mod usage_record;
mod workload;

pub use access::*;
pub use agent::*;
pub use budgets::*;
pub use conditions::ReadyReason;
pub use crd::definition;
pub(crate) use crd::each_child;
pub use model_config::*;
pub use price_correction::*;
pub use providers::*;
pub use scalars::*;
pub use shared_model::*;
pub use status::*;
pub use times::*;
pub use tools::*;
pub use usage_record::*;
pub use workload::*;

pub const GROUP: &str = "cardinal.dev";
pub const API_VERSION: &str = "cardinal.dev/v1alpha1";
