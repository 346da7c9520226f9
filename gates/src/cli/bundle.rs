//! `proofmark bundle`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use proofmark_protocol::{Digest, Problem, list_files};
use serde_json::json;

use super::output::Format;
use crate::evidence::Status;
use crate::mutate::generated::Bundled;
use crate::project::builds::{Binary, MutantBuilds};
use crate::project::{BUNDLE, Bundle, CONFIG, Project};
use crate::spec;
use crate::system::files;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder to write [default: target/bundle]
    #[arg(long)]
    out: Option<PathBuf>,
    /// Also build this back end's generated mutants, for `mutate --generated` on the host
    #[arg(long, value_name = "BACKEND")]
    generated: Option<String>,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let project = Project::find()?;
    ensure!(project.bundle.is_none(), "this is a bundle already: make a new one from the checkout");
    let out = arguments.out.clone().unwrap_or(project.root.join("target/bundle"));
    let vacant = out.read_dir().map_or(!out.exists(), |mut entries| entries.next().is_none());
    ensure!(vacant || out.join(BUNDLE).exists(), "{} is neither empty nor a bundle", out.display());
    ensure!(
        !out.join("target").exists(),
        "{} holds evidence in `target`: move that away first",
        out.display()
    );

    let data = data_files(&project)?;
    if let Some(why) = project.uncommitted(&data)? {
        return Err(Problem::absent(format!("a bundle needs a clean commit, and {why}")).into());
    }
    let config = project.engine_config()?;
    let why = "a bundle holds an engine of one file, and this one has several: copy the repository";
    ensure!(config.products().iter().all(|it| *it == config.binary), why);
    if !config.embeds_digest {
        project.build()?;
    }
    let mut engine = project.engine()?;
    let mut mutants = MutantBuilds::get(&project, |_| true)?;
    let backend = arguments.generated.as_deref();
    let mut generated = backend.map(|backend| Bundled::build(&project, backend)).transpose()?;

    // Where each file of the bundle comes from.
    let mut origins: BTreeMap<String, PathBuf> =
        data.into_iter().map(|name| (name.clone(), project.root.join(name))).collect();
    origins.insert("bin/proofmark".into(), std::env::current_exe()?);
    let mut pack = |binary: &mut Binary, name: String| {
        origins.insert(name.clone(), project.root.join(std::mem::replace(&mut binary.path, name)));
    };
    pack(&mut engine, "bin/proofmark-engine".into());
    let builds = mutants.mutants.values_mut().flatten().chain(&mut mutants.woven);
    for binary in builds.chain(generated.as_mut().map(|generated| &mut generated.binary)) {
        pack(binary, format!("bin/mutants-{}", binary.build.short()));
    }

    files::remove(&out)?;
    let mut digests = BTreeMap::new();
    for (name, origin) in origins {
        files::copy(&origin, &out.join(&name))?;
        digests.insert(name, Digest::of_file(&origin)?);
    }
    if let Some(generated) = generated {
        files::write_compact_json(&out.join(Bundled::FILE), &generated)?;
        digests.insert(Bundled::FILE.into(), Digest::of_file(&out.join(Bundled::FILE))?);
    }
    let commit = project.git().commit("HEAD")?;
    let result = json!({ "folder": out, "commit": commit, "files": digests.len() });
    let bundle = Bundle { format: files::FORMAT, commit, engine, mutants, files: digests };
    files::write_json(&out.join(BUNDLE), &bundle)?;
    format.print(&result, |_| {
        println!("Bundled {} files of {} in {}", bundle.files.len(), &bundle.commit[..12], project.relative(&out));
        println!("Next: copy that folder to the GPU host, and run there: bin/proofmark gate --backend hip|cuda");
    })?;
    Ok(Status::Pass)
}

/// What the specs of all suites read, apart from weights that git does not hold.
fn data_files(project: &Project) -> Result<Vec<String>> {
    let config = &project.config;
    let mut entries = vec![CONFIG.into(), config.red_records.clone()];
    entries.extend(
        config.catalogue.iter().chain(&config.reviews).chain(&config.generated.equivalent).cloned(),
    );
    let tracked = project.git().tracked().unwrap_or_default();
    for path in project.all_specs() {
        let plan = spec::compile(project, &path, None)?;
        let model = plan.model_files().map(|name| format!("{}/{name}", plan.model.folder()));
        entries.extend(model.filter(|path| tracked.contains(path)).chain(plan.sources()));
    }
    entries.retain(|entry| project.root.join(entry).exists());
    Ok(list_files(&project.root, &entries)?)
}
