//! `proofmark rehash`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use proofmark_protocol::{Digest, Problem};
use serde_json::json;

use super::output::Format;
use crate::evidence::Status;
use crate::messages::quote;
use crate::plan::Model;
use crate::project::Project;
use crate::run::adapters::is_model_file;
use crate::spec;
use crate::system::progress::Heartbeat;
use crate::system::{files, terminal};

#[derive(clap::Args)]
pub struct Arguments {
    /// A spec file, or its name
    spec: String,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let project = Project::find()?;
    let path = project.find_spec(&arguments.spec)?;
    let before = files::read_text(&project.root.join(&path))?;
    let mut pinned = BTreeMap::new();
    let after = spec::rehashed(&path, &before, |model| {
        let files = hash(&project, model)?;
        pinned.insert(model.source.clone(), files.clone());
        Ok(files)
    })?;
    ensure!(!pinned.is_empty(), "{path} names no model");
    let has_changed = after != before;
    if has_changed {
        files::write(&project.root.join(&path), after.as_bytes())?;
    }
    format.print(&json!({ "spec": path, "changed": has_changed, "models": pinned }), |_| {
        let rows = pinned.iter().flat_map(|(model, files)| {
            files.iter().map(|(name, digest)| [model.clone(), name.clone(), digest.to_string()])
        });
        terminal::print(["model", "file", "SHA-256"], rows);
        let capture = format!("{} oracle capture {}", project.command(), quote(&path));
        match has_changed {
            true => {
                println!("Wrote {path}. Next: if the weights or the config changed, run {capture}")
            }
            false => println!("{path} has these already."),
        }
    })?;
    Ok(Status::Pass)
}

/// Hashes the files that decide a model's results, and any other that the spec pins.
fn hash(project: &Project, model: &Model) -> Result<BTreeMap<String, Digest>> {
    let folder = project.model_folder(&Model { files: BTreeMap::new(), ..model.clone() })?;
    let folder = project.root.join(folder);
    let is_one_file = model.folder() != model.source;
    let mut names = BTreeSet::from_iter(model.files.keys().cloned());
    for entry in folder.read_dir().into_iter().flatten() {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let is_meant = match is_one_file {
            true => {
                folder.join(&name).file_name() == std::path::Path::new(&model.source).file_name()
            }
            false => {
                is_model_file(&folder, &name)
                    || name.ends_with(".gguf") && !folder.join("config.json").exists()
            }
        };
        names.extend(is_meant.then_some(name));
    }
    let mut digests = BTreeMap::new();
    for name in names.into_iter().filter(|name| folder.join(name).is_file()) {
        let _heartbeat = Heartbeat::start(format!("hashing {name}"));
        digests.insert(name.clone(), Digest::of_file(&folder.join(name))?);
    }
    if digests.is_empty() {
        project.model_folder(&Model {
            files: [("config.json".into(), Digest::of(""))].into(),
            ..model.clone()
        })?;
        anyhow::bail!(Problem::absent(format!("there is no model at {}", model.source)));
    }
    Ok(digests)
}
