//! Prometheus metrics and OpenTelemetry traces. Neither holds any text of a prompt, an answer or a tool call.

pub mod metrics;
pub mod traces;
