//! Teams' own images, with no cluster.

mod agents;
mod manifests;
mod tools;
