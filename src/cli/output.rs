//! `-o yaml` and `-o json`.

use std::io::{BufWriter, Write};

use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Yaml,
    Json,
}

pub fn documents<'a>(documents: impl IntoIterator<Item = &'a Value>, format: Format) -> anyhow::Result<()> {
    let mut out = BufWriter::new(std::io::stdout().lock());
    for document in documents {
        match format {
            Format::Yaml => write!(out, "---\n{}", serde_saphyr::to_string(document)?)?,
            Format::Json => writeln!(out, "{document:#}")?,
        }
    }
    Ok(out.flush()?)
}

/// In a form that `kubectl apply` takes.
pub fn objects(objects: &[Value], format: Format) -> anyhow::Result<()> {
    match format {
        Format::Yaml => documents(objects, format),
        Format::Json => documents([&json!({"apiVersion": "v1", "kind": "List", "items": objects})], format),
    }
}
