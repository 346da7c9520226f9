//! Puts a case on disk: saves its model with the real tools, and has the oracle answer it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proofmark_oracles::{
    CaptureJob, Degenerate, GenerationJob, Located, Ratified, Worker, scripts_digest,
};
use proofmark_protocol::{Digest, list_files};
use serde::Serialize;
use serde_json::json;

use super::case::{Case, Interface};
use super::claims::ORACLE;
use super::draw::Draw;
use super::engine::Swept;
use super::render::{self, Folder};
use super::soundness::{NUDGED_RUNS, TAIL_DEVIATIONS, objections};
use crate::project::python;
use crate::spec::{text_files, workload, write};
use crate::system::files;

/// How many sets of weights a draw gets, for the oracle to find one whose band is sound.
const ATTEMPTS: usize = 4;
/// This is written last, so a folder that has it is complete.
pub const CASE: &str = "case.json";
/// In place of a case, this says why the oracle cannot judge it.
const UNSOUND: &str = "unsound.txt";

/// llama.cpp's converter and quantiser.
#[derive(Clone, Default, Serialize)]
pub struct LlamaCpp {
    pub source: PathBuf,
    pub quantise: PathBuf,
}

pub struct Preparer<'a> {
    pub engine: &'a Swept<'a>,
    pub python: &'a Path,
    pub llama_cpp: Option<&'a LlamaCpp>,
    pub interface: Interface,
    /// It starts when it is first needed.
    pub worker: Option<Worker>,
}

pub struct Prepared {
    pub case: Case,
    pub folder: Folder,
}

impl Preparer<'_> {
    /// Returns nothing if the oracle cannot judge the draw. The oracle alone decides that.
    pub fn prepare(&mut self, draw: &Draw) -> Result<Option<Prepared>> {
        let project = self.engine.project;
        let cases = Vec::from_iter((0..ATTEMPTS).map(|it| Case::of(draw, it, self.interface)));
        // Some choices, such as hundreds of experts, hardly ever have a sound band.
        let python = project.relative(&python::from_anywhere(self.python)?);
        let unband = |case: Case| Case { claims: case.claims.without_band(&python), ..case };
        let has_layers = matches!(self.interface, Interface::Full { with_layers: true, .. });
        let unbanded = cases.iter().filter(|_| has_layers).cloned().map(unband);
        let unbanded = Vec::from_iter(unbanded);
        for case in cases.into_iter().chain(unbanded) {
            let identity = json!([case, self.python, scripts_digest(), self.engine.declaration()]);
            let identity = match has_fp8_cache(&case) {
                true => json!([identity, TAIL_DEVIATIONS]),
                false => identity,
            };
            let name = Digest::of(identity.to_string());
            let path = project.output().join("sweep/cases").join(name.short());
            let folder = Folder(project.relative(&path));
            let _lock = files::lock(&path.with_extension("lock"))?;
            if !path.join(CASE).exists() && !path.join(UNSOUND).exists() {
                let choices = Vec::from_iter(case.choices.iter().cloned()).join(" ");
                (self.make(&case, &folder))
                    .with_context(|| format!("the oracle cannot make the case with {choices}"))?;
            }
            if path.join(CASE).exists() {
                let prepared = Prepared { case, folder };
                return prepared.write_spec(self.engine).map(|()| Some(prepared));
            }
        }
        Ok(None)
    }

    fn make(&mut self, case: &Case, folder: &Folder) -> Result<()> {
        let root = &self.engine.project.root;
        let worker = match &mut self.worker {
            Some(worker) => worker,
            none => none.insert(Worker::start_batch(self.python)?),
        };
        files::remove(&root.join(&folder.0))?;
        for (name, file) in &case.workloads {
            files::write(&root.join(folder.workload(name)), write::lines(file)?.as_bytes())?;
        }
        let model = root.join(folder.file("model"));
        let job = json!({ "folder": model, "recipe": case.model, "llama_cpp": self.llama_cpp });
        worker.save_model(job)?;
        let pinned = workload::load(root, &folder.workload("pinned"))?;
        let model = &Located { path: root.join(folder.model(case)), files: model_files(&model)? };
        let pin_folder = root.join(folder.file("pin"));
        let needs_band = case.claims.needs_band();
        let mut sound_pin = |nudged_runs| {
            let capture = CaptureJob {
                device: "cpu",
                model,
                revision: None,
                requests: &pinned.requests,
                workload: &pinned.digest,
                fp8_cache: has_fp8_cache(case),
                nudged_runs,
                with_names: false,
                command: format!("proofmark oracle capture SPEC --pin {ORACLE}"),
            };
            match capture.run(worker, &pin_folder) {
                Ok(captured) if !needs_band => anyhow::Ok(Ok(captured.pin)),
                Ok(captured) => match objections(&captured, has_fp8_cache(case))? {
                    objections if objections.is_empty() => Ok(Ok(captured.pin)),
                    objections => Ok(Err(objections.join("\n"))),
                },
                Err(error) => Ok(Err(error.downcast::<Degenerate>()?.to_string())),
            }
        };
        // The nudged runs take most of the time, and most unsound bands show without them.
        let found = match sound_pin(0)? {
            Ok(_) if needs_band => sound_pin(NUDGED_RUNS)?,
            found => found,
        };
        match found {
            Ok(pin) => {
                if needs_band {
                    files::write_json(&Ratified::path(&pin_folder, &pin), &Ratified::new(&pin)?)?;
                }
                if case.workloads.contains_key("served") {
                    pin_generations(root, folder, model, worker)?;
                }
                files::write_json(&root.join(folder.file(CASE)), case)
            }
            Err(objections) => {
                files::remove(&root.join(&folder.0))?;
                files::write(&root.join(folder.file(UNSOUND)), (objections + "\n").as_bytes())
            }
        }
    }
}

impl Prepared {
    fn write_spec(&self, engine: &Swept) -> Result<()> {
        let root = &engine.project.root;
        let model_files = model_files(&root.join(self.folder.file("model")))?;
        let text = render::spec(&self.case, &self.folder, &model_files, engine)?;
        files::write(&root.join(self.folder.spec()), text.as_bytes())
    }

    /// Copies the case to a folder of the project, with a spec that names its files there.
    pub fn keep(&self, target: &Folder, engine: &Swept) -> Result<()> {
        let root = &engine.project.root;
        let source = root.join(&self.folder.0);
        for name in list_files(&source, &["."])?.iter().filter(|name| !name.ends_with(CASE)) {
            files::copy(&source.join(name), &root.join(target.file(name)))?;
        }
        Self { case: self.case.clone(), folder: target.clone() }.write_spec(engine)
    }
}

fn pin_generations(
    root: &Path,
    folder: &Folder,
    model: &Located,
    worker: &mut Worker,
) -> Result<()> {
    let served = workload::load(root, &folder.workload("served"))?;
    let mut pinned_files = model.files.clone();
    pinned_files.extend(text_files(&model.path)?);
    let job = GenerationJob {
        folder: &model.path,
        revision: None,
        files: &pinned_files,
        requests: &served.requests,
        fields: &served.fields,
        workload: &served.digest,
        command: format!("proofmark oracle capture SPEC --pin {ORACLE}"),
    };
    files::write_compact_json(&root.join(folder.generation_pin()), &job.run(worker)?)
}

fn has_fp8_cache(case: &Case) -> bool {
    case.claims.settings["kv-dtype"] == "fp8"
}

/// Returns the digests of the files that decide a model's results.
fn model_files(folder: &Path) -> Result<BTreeMap<String, Digest>> {
    let mut digests = BTreeMap::new();
    for entry in folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".gguf") || crate::run::adapters::is_model_file(folder, &name) {
            digests.insert(name.clone(), Digest::of_file(&folder.join(name))?);
        }
    }
    Ok(digests)
}
