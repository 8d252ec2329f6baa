//! Cardinal beside kagent v0.10 and a floor. Without kagent's programs, its column stays empty.

pub mod fleet;
pub mod floor;
pub mod installed;
mod kagent;
pub mod runtimes;

pub use kagent::Kagent;
