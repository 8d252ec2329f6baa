use anyhow::ensure;

use crate::cli::{
    files::{Files, bundles},
    installation::InstallationArgs,
    kube::cluster::ClusterArgs,
    ui::output::{self, Format},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// Print only this Agent's card
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    #[arg(short, long, value_enum, default_value = "json")]
    output: Format,
    #[command(flatten)]
    installation: InstallationArgs,
}

pub fn run(args: Args, cluster: &ClusterArgs) -> anyhow::Result<()> {
    let installation = args.installation.into();
    let mut bundles = bundles(&args.files.read(cluster, &installation)?, &installation, false)?;
    bundles.retain(|bundle| bundle.sharing.is_none());
    ensure!(!bundles.is_empty(), "the files hold no Agent");
    if let Some(name) = args.agent {
        bundles.retain(|bundle| bundle.name == name);
        ensure!(!bundles.is_empty(), "the files hold no Agent \"{name}\"");
    }
    let cards = bundles
        .iter()
        .map(|it| serde_json::json!(it.cards.public.as_ref().unwrap_or(&it.cards.inside)));
    output::documents(&cards.collect::<Vec<_>>(), args.output)
}
