//! `make bench` runs this once for each section, those of a cluster each in a fresh one.
//!
//! The arguments are the section, then any of `--kagent-runtime=FILE`, `--kagent-controller=FILE`,
//! `--kagent-crds=DIR`, `--tensorzero=PYTHON` and `--valkey=FILE`.
//! For `speed` and `proxy`, one more word keeps only the works that have it in their name.

mod bill;
mod budgets;
mod commands;
mod conformance;
mod containers;
mod growth;
mod idle;
mod interfaces;
mod load;
mod measure;
mod pods;
mod rig;
mod storage;
#[allow(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/system/support/mod.rs"]
mod support;
mod versus;

use versus::fleet::Maker;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (flags, words): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|arg| arg.starts_with('-'));
    let path = |name| {
        let given = flags
            .iter()
            .find_map(|flag| flag.strip_prefix(&format!("--{name}=")))?;
        (!given.is_empty()).then(|| std::path::absolute(given).expect(given).display().to_string())
    };
    let kagent = versus::Kagent {
        runtime: path("kagent-runtime"),
        controller: path("kagent-controller"),
        crds: path("kagent-crds"),
    };
    let word = |index: usize| words.get(index).map_or("", String::as_str);
    match word(0) {
        "speed" => versus::runtimes::speed(&kagent, word(1)).await,
        "memory" => versus::runtimes::memory(&kagent).await,
        "proxy" => versus::proxies::run(path("tensorzero").zip(path("valkey")), word(1)).await,
        "growth" => growth::run().await,
        "storage" => storage::size().await,
        "replicas" => storage::replicas().await,
        "interfaces" => interfaces::run().await,
        "tokenizer" => budgets::tokenizer().await,
        "trees" => budgets::trees().await,
        "commands" => commands::run().await,
        "containers" => containers::run().await,
        "installed" => versus::installed::run(&kagent).await,
        "fleet" => versus::fleet::run(&kagent).await,
        "fleet-growth" => versus::fleet::growth(Maker::Cardinal, &kagent).await,
        "floor-growth" => versus::fleet::growth(Maker::PlainClient, &kagent).await,
        "idle" => idle::run().await,
        "bill" => bill::run().await,
        "pods" => pods::run().await,
        "pass-through" => versus::floor::pass_through(word(1)).await,
        "conformance" => conformance::run(word(1)).await,
        other => panic!("there is no section \"{other}\"; use `make bench`"),
    }
}
