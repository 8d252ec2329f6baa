//! Every provider's adapter.

mod contract;
mod fallbacks;
mod identity;
mod real;
mod vendors;
