//! A team's own image, as Cardinal sees it from the same pod.

mod agent;
mod endpoint;
mod stdio;
mod tools;

pub use self::{
    agent::{Contact, ImageAgent},
    endpoint::ImageEndpoint,
    stdio::{Pipes, StdioReply, StdioServer, refusal_of},
    tools::ImageTools,
};
