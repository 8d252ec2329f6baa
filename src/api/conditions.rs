//! Why an Agent or a Budget is Ready, or is not. `docs/resources.md` and `docs/team-budgets.md` explain each.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadyReason {
    Serving,
    Suspended,

    // The normal course of things.
    Progressing,
    Reloading,
    ScaledToZero,
    Deleting,
    Paused,

    // The spec, and what it refers to.
    InvalidSpec,
    OutputSchemaInvalid,
    ModelConfigNotFound,
    ModelConfigInvalid,
    ModelAccessDenied,
    ModelUnavailable,
    PricingMissing,
    ToolServerNotFound,
    ToolServerInvalid,
    AgentNotFound,
    AgentAccessDenied,
    DelegationCycle,
    PromptSourceNotFound,
    PromptKeyNotFound,
    PromptInvalid,

    // The Agent's objects and pods.
    NameConflict,
    ApplyRefused,
    StorageClassNotFound,
    ClaimDeleted,
    PodRefused,
    Unschedulable,
    ImagePullFailed,
    ContainerFailed,
    PodCrashing,
    ProgressDeadlineExceeded,
    Unreachable,
    ApiServerUnreachable,

    // What a pod reports.
    SecretNotFound,
    SecretKeyNotFound,
    SecretInvalid,
    BundleInvalid,
    StoreUnavailable,
    ToolServerUnavailable,
    ToolNotFound,
    AgentUnavailable,
    // A team's own image.
    ImageCrashing,
    ImageNotListening,
    ImageNotA2A,
    ImageNotMCP,
    // A ToolServer's.
    Unused,

    // A Budget's.
    Enforced,
    SelectsNothing,
    NotYetEnforced,
    TooManyAgents,
    // A PriceCorrection's.
    Applied,
}

impl fmt::Display for ReadyReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}
