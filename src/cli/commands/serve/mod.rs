//! What runs in Cardinal's container of an agent's pod, and of a ToolServer's.

pub mod agent;
mod pod;
pub mod tools;
