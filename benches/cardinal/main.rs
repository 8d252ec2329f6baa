//! `make bench`. The first argument picks `local` or `cluster`; a second keeps only the sections
//! whose name contains it. `make conformance` passes `conformance` and the kit's folder.

mod budgets;
mod cluster;
mod commands;
mod conformance;
mod footprint;
mod interfaces;
mod measure;
mod rounds;
#[allow(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/system/support/mod.rs"]
mod support;
mod tasks;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut args = std::env::args().skip(1).filter(|arg| !arg.starts_with('-'));
    let (place, filter) = (args.next().unwrap_or("local".into()), args.next().unwrap_or_default());
    let wanted = |section: &str| section.contains(&filter);
    if place == "conformance" {
        return conformance::run(&filter).await;
    }
    if place == "cluster" {
        if wanted("cluster") {
            cluster::run().await;
        }
        return;
    }
    if wanted("tasks") {
        tasks::run().await;
    }
    if wanted("interfaces") {
        interfaces::run().await;
    }
    if wanted("rounds") {
        rounds::run().await;
    }
    if wanted("tokenizer") {
        budgets::tokenizer().await;
    }
    if wanted("trees") {
        budgets::trees().await;
    }
    if wanted("footprint") {
        footprint::run().await;
    }
    if wanted("commands") {
        commands::run().await;
    }
}
