//! Cardinal beside a peer and a floor. Without the peer's programs, its column stays empty.

pub mod fleet;
pub mod floor;
pub mod installed;
mod kagent;
pub mod proxies;
pub mod runtimes;
mod tensorzero;

pub use kagent::Kagent;
