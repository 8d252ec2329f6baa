use kube::ResourceExt;

use crate::{
    cli::{
        files::{Files, bundles},
        installation::InstallationArgs,
        kube::cluster::ClusterArgs,
        ui::output::{self, Format},
    },
    compile::{self, Installation},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    #[arg(short, long, value_enum, default_value = "yaml")]
    output: Format,
    /// Refuse ModelConfigs, as the chart's `sharedModelsOnly` policy does
    #[arg(long)]
    shared_models_only: bool,
    #[command(flatten)]
    installation: InstallationArgs,
}

pub fn run(args: Args, cluster: &ClusterArgs) -> anyhow::Result<()> {
    let installation = Installation {
        has_shared_models_only: args.shared_models_only,
        ..args.installation.into()
    };
    let manifests = args.files.read(cluster, &installation)?;
    let bundles = bundles(&manifests, &installation, false)?;
    let compiled = manifests.agents.iter().zip(&bundles);
    let owned_objects = compiled.flat_map(|(agent, bundle)| {
        compile::owned_objects(agent, bundle, &installation, &Default::default())
    });
    let of_tool_servers = manifests.hosted_tools().flat_map(|(server, spec)| {
        let stand_in = compile::tools_stand_in(server, &installation);
        let users = bundles.iter().filter(|bundle| {
            bundle.namespace == stand_in.namespace_name()
                && bundle.servers.iter().any(|used| used.name == server.name_any())
        });
        let bundle = compile::hosted_tools(server, users.map(|user| user.admin.clone()), &installation);
        compile::tool_server_objects(&stand_in, spec, &bundle, &installation, &Default::default())
    });
    output::objects(
        &owned_objects
            .chain(of_tool_servers)
            .map(|owned| owned.object)
            .collect::<Vec<_>>(),
        args.output,
    )
}
