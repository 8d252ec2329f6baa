//! The shape of `src`, as `docs/architecture.md` describes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use syn::{ItemMod, ItemUse, UseTree, Visibility, visit::Visit};

/// A folder imports only from the rows below its own.
const LAYERS: &[&[&str]] = &[
    &["cli"],
    &["controller", "server"],
    &["runtime"],
    &["proxy"],
    &["metering"],
    &["model", "tools", "store", "compile"],
    &["telemetry"],
    &["http"],
    &["bundle"],
    &["api"],
    &["a2a"],
    &["conversation"],
    &["accounting", "memory"],
];
const ENTRIES_MAX: usize = 16;

/// From the crate's root.
type Name = Vec<String>;

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

fn folders(below: &Path) -> Vec<PathBuf> {
    let own = entries(below).into_iter().filter(|path| path.is_dir());
    own.flat_map(|folder| [folders(&folder), vec![folder]].concat())
        .collect()
}

fn name_of(path: &Path) -> Name {
    let path = path.strip_prefix(source()).unwrap().with_extension("");
    path.iter()
        .map(|part| part.to_str().unwrap().to_owned())
        .filter(|part| part != "mod")
        .collect()
}

/// Every name of this crate that a module mentions.
#[derive(Default)]
struct Imports {
    module: Name,
    mentions: BTreeSet<(Name, Name)>,
    reexports: BTreeMap<Name, Name>,
}

impl Imports {
    fn read() -> Self {
        let mut imports = Self::default();
        let files = folders(&source()).into_iter().flat_map(|folder| entries(&folder));
        for file in files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")) {
            imports.module = name_of(&file);
            imports.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
        }
        imports
    }

    fn absolute(&self, path: &[String]) -> Name {
        let mut name = self.module.clone();
        for part in path {
            match part.as_str() {
                "crate" => name.clear(),
                "super" => drop(name.pop()),
                "self" => {}
                _ => name.push(part.clone()),
            }
        }
        name
    }

    /// Each module with what it mentions, where that is defined.
    fn edges(&self) -> impl Iterator<Item = (&Name, &Name)> {
        self.mentions.iter().map(|(module, name)| {
            let mut name = name;
            while let Some(origin) = (1..=name.len()).find_map(|length| self.reexports.get(&name[..length])) {
                name = origin;
            }
            (module, name)
        })
    }
}

fn leaves(tree: &UseTree) -> Vec<Name> {
    match tree {
        UseTree::Path(path) => leaves(&path.tree)
            .into_iter()
            .map(|rest| [vec![path.ident.to_string()], rest].concat())
            .collect(),
        UseTree::Name(leaf) => vec![vec![leaf.ident.to_string()]],
        UseTree::Rename(leaf) => vec![vec![leaf.ident.to_string()]],
        UseTree::Glob(_) => vec![Vec::new()],
        UseTree::Group(group) => group.items.iter().flat_map(leaves).collect(),
    }
}

impl Visit<'_> for Imports {
    fn visit_item_use(&mut self, item: &ItemUse) {
        for name in leaves(&item.tree)
            .iter()
            .map(|path| self.absolute(path))
            .collect::<Vec<_>>()
        {
            let alias: Name = self.module.iter().chain(name.last()).cloned().collect();
            if !matches!(item.vis, Visibility::Inherited) && !name.starts_with(&alias) {
                self.reexports.insert(alias, name.clone());
            }
            self.mentions.insert((self.module.clone(), name));
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let parts: Name = path
            .segments
            .iter()
            .map(|segment| segment.ident.to_string())
            .collect();
        self.mentions.insert((self.module.clone(), self.absolute(&parts)));
        syn::visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        self.module.push(item.ident.to_string());
        syn::visit::visit_item_mod(self, item);
        self.module.pop();
    }
}

#[test]
fn a_folder_imports_only_from_the_layers_below_it() {
    let row = |name: &Name| {
        let row = LAYERS.iter().position(|row| row.contains(&name[0].as_str()));
        row.unwrap_or_else(|| panic!("{} is in no layer", name[0]))
    };
    let imports = Imports::read();
    let across: Vec<_> = imports
        .edges()
        .filter(|(from, to)| !to.is_empty() && from[0] != to[0])
        .collect();
    assert!(across.len() > 100, "the imports were not read");
    let upwards = across.iter().filter(|(from, to)| row(to) <= row(from));
    let upwards: Vec<_> = upwards
        .map(|(from, to)| format!("{} uses {}", from.join("::"), to.join("::")))
        .collect();
    assert!(upwards.is_empty(), "{upwards:#?}");
}

/// What a folder's `mod.rs` defines is shared by all of its entries, and is left out.
#[test]
fn no_folder_is_in_a_cycle_of_imports_with_its_neighbours() {
    let imports = Imports::read();
    let mut cycles = Vec::new();
    for folder in folders(&source()) {
        let name = name_of(&folder);
        let neighbours: Vec<Name> = entries(folder.parent().unwrap())
            .iter()
            .map(|path| name_of(path))
            .collect();
        let entry_of = |module: &Name| {
            neighbours
                .iter()
                .find(|entry| entry.len() == name.len() && module.starts_with(entry))
        };
        let edges: BTreeSet<_> = imports
            .edges()
            .filter_map(|(from, to)| entry_of(from).zip(entry_of(to)))
            .filter(|(from, to)| from != to)
            .collect();
        let mut seen = BTreeSet::new();
        let mut paths = vec![vec![&name]];
        while let Some(path) = paths.pop() {
            for (_, next) in edges.iter().filter(|(from, _)| path.last() == Some(from)) {
                let longer = [&path[..], &[*next]].concat();
                if **next == name {
                    cycles.push(
                        longer
                            .iter()
                            .map(|name| name.join("::"))
                            .collect::<Vec<_>>()
                            .join(" uses "),
                    );
                } else if seen.insert(*next) {
                    paths.push(longer);
                }
            }
        }
    }
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn a_folder_has_few_enough_entries_to_take_in() {
    let mut crowded = folders(&source());
    crowded.retain(|folder| entries(folder).len() > ENTRIES_MAX);
    assert!(crowded.is_empty(), "{crowded:?}");
}
