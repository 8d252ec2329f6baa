//! The `-f` flag.

use std::{
    borrow::Cow,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use kube::ResourceExt;

use super::{kube::cluster::ClusterArgs, ui::printable};
use crate::{
    api::ReadyReason,
    bundle::Bundle,
    compile::{self, Compiled, Installation, ManifestError, Manifests},
};

const FILE_BYTES_MAX: u64 = 64 << 20;
const ERRORS_SHOWN_MAX: usize = 50;

#[derive(clap::Args)]
pub struct Files {
    /// Manifests: files, folders, or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true, num_args = 1..)]
    paths: Vec<PathBuf>,
    /// Also read the folders inside folders
    #[arg(short = 'R', long)]
    recursive: bool,
}

impl Files {
    /// Fails with every error in the files, not only the first. The shared models' stand-ins follow the Agents.
    pub fn read(&self, cluster: &ClusterArgs, installation: &Installation) -> anyhow::Result<Manifests> {
        let mut manifests = Manifests::default();
        let mut has_kagents = false;
        for (name, text) in self.texts()? {
            has_kagents |= text.contains("kagent.dev/v1");
            manifests.read(name, text, cluster.files_namespace());
        }
        if installation.has_shared_models_only {
            manifests.refuse_own_models();
        }
        report(&manifests.errors)?;
        for warning in &manifests.warnings {
            eprintln!("warning: {}", printable(&warning.to_string()));
        }
        let hint = if has_kagents {
            "; `cardinal import` converts kagent's"
        } else {
            ""
        };
        ensure!(
            !manifests.is_empty(),
            "the files hold no Agent of cardinal.dev{hint}"
        );
        let stand_ins = manifests
            .shared_models
            .iter()
            .map(|model| model.stand_in(&installation.controller_namespace));
        manifests.agents.extend(stand_ins);
        for agent in &mut manifests.agents {
            if let Cow::Owned(defaulted) = installation.agent_defaults.apply(agent, false) {
                *agent = defaulted;
            }
        }
        Ok(manifests)
    }

    /// Each file's name and text.
    pub fn texts(&self) -> anyhow::Result<Vec<(String, String)>> {
        let mut texts = Vec::new();
        self.paths
            .iter()
            .try_for_each(|path| self.read_path(path, &mut texts))
            .map(|()| texts)
    }

    fn read_path(&self, path: &Path, texts: &mut Vec<(String, String)>) -> anyhow::Result<()> {
        let name = if path == "-" {
            "standard input".into()
        } else {
            path.display().to_string()
        };
        if !path.is_dir() {
            let text = read_text(path).with_context(|| format!("cannot read {name}"))?;
            texts.push((name, text));
            return Ok(());
        }
        let entries = fs::read_dir(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let mut entries = entries.with_context(|| format!("cannot read {name}"))?;
        entries.sort_by_key(fs::DirEntry::path);
        for entry in entries {
            let path = entry.path();
            let is_manifest = path
                .extension()
                .is_some_and(|end| end == "yaml" || end == "yml" || end == "json");
            // A kustomization need not say what kind it is.
            let is_kustomization = path.file_stem().is_some_and(|stem| stem == "kustomization");
            if is_manifest && !is_kustomization && path.is_file() && holds_no_objects(&path) {
                eprintln!(
                    "note: {} holds no Kubernetes objects, and is skipped",
                    printable(&path.display().to_string())
                );
                continue;
            }
            // Links to folders are not followed, as they can loop.
            if (self.recursive && entry.file_type()?.is_dir())
                || (is_manifest && !is_kustomization && path.is_file())
            {
                self.read_path(&path, texts)?;
            }
        }
        Ok(())
    }
}

/// As a chart's `values.yaml` or `Chart.yaml`. A file that only looks like a manifest is read, and refused.
fn holds_no_objects(path: &Path) -> bool {
    let read =
        |text: String| crate::compile::read_objects(&text, serde_saphyr::DuplicateKeyPolicy::LastWins).ok();
    let is_other = |(_, object): &(_, serde_json::Value)| {
        ["kind", "metadata", "spec"]
            .iter()
            .all(|field| object[field].is_null())
    };
    let may_be_other = |text: &String| !text.lines().any(|line| line.starts_with("kind:"));
    let objects = read_text(path).ok().filter(may_be_other).and_then(read);
    objects.is_some_and(|objects| !objects.is_empty() && objects.iter().all(is_other))
}

/// Each Agent's bundle. An Agent that is delegated to may be in other files, unless `is_whole`.
pub fn bundles(
    manifests: &Manifests,
    installation: &Installation,
    is_whole: bool,
) -> anyhow::Result<Vec<Bundle>> {
    let mut bundles = Vec::new();
    let mut errors = Vec::new();
    for agent in &manifests.agents {
        let Compiled { bundle, broken } = compile::bundle(agent, manifests, installation, None);
        bundles.extend(bundle);
        if compile::has_idle_include(agent) {
            eprintln!(
                "warning: Agent {} has no promptSources, so its prompt includes nothing",
                agent.name_any()
            );
        }
        for broken in broken {
            match (broken.reason, is_whole) {
                (ReadyReason::AgentNotFound, false) => {
                    eprintln!(
                        "warning: {}",
                        printable(&manifests.locate(agent, broken).to_string())
                    )
                }
                _ => errors.push(manifests.locate(agent, broken)),
            }
        }
    }
    report(&errors).map(|()| bundles)
}

pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let source: Box<dyn Read> = if path == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let text = std::io::read_to_string(source.take(FILE_BYTES_MAX + 1))?;
    ensure!(
        text.len() as u64 <= FILE_BYTES_MAX,
        "it is larger than {} MiB",
        FILE_BYTES_MAX >> 20
    );
    Ok(text)
}

fn report(errors: &[ManifestError]) -> anyhow::Result<()> {
    match errors {
        [] => Ok(()),
        [error] => bail!("{error}"),
        _ => {
            let shown: Vec<_> = errors
                .iter()
                .take(ERRORS_SHOWN_MAX)
                .map(ToString::to_string)
                .collect();
            let more = if errors.len() > shown.len() { "\n  …" } else { "" };
            bail!(
                "{} problems in the manifests:\n  {}{more}",
                errors.len(),
                shown.join("\n  ")
            )
        }
    }
}
