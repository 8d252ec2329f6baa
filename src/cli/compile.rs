use std::io::{BufWriter, Write};

use super::{
    controller::InstallationArgs,
    files::{Files, bundles},
};
use crate::compile::{self, Installation};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    installation: InstallationArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let manifests = args.files.read()?;
    let installation = Installation::from(args.installation);
    let mut output = BufWriter::new(std::io::stdout().lock());
    for (agent, bundle) in manifests.agents.iter().zip(bundles(&manifests, &installation, false)?) {
        for child in compile::children(agent, &bundle, &installation, &Default::default()) {
            write!(output, "---\n{}", serde_saphyr::to_string(&child.object)?)?;
        }
    }
    Ok(output.flush()?)
}
