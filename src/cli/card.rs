use std::io::{BufWriter, Write};

use anyhow::ensure;

use super::{
    controller::InstallationArgs,
    files::{Files, bundles},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// Print only this Agent's card
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    #[command(flatten)]
    installation: InstallationArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut bundles = bundles(&args.files.read()?, &args.installation.into(), false)?;
    if let Some(name) = args.agent {
        bundles.retain(|bundle| bundle.name == name);
        ensure!(!bundles.is_empty(), "the files hold no Agent \"{name}\"");
    }
    let mut output = BufWriter::new(std::io::stdout().lock());
    for bundle in bundles {
        writeln!(output, "{:#}", bundle.cards.public.unwrap_or(bundle.cards.inside))?;
    }
    Ok(output.flush()?)
}
