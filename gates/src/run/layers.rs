//! Keeps a job's taps on disk, since they can be larger than memory, and has the oracle measure them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proofmark_oracles::{LayerOracle, RecordedSequence, TapsJob, TapsSource};
use proofmark_protocol::{Completion, Hello, Job, Problem, Tap};
use tempfile::TempDir;

use super::lab::Lab;
use super::session::Session;
use super::taps::{self, Sink};
use crate::evidence::layers::{Layers, Span};
use crate::evidence::{JobAnswer, Stop};
use crate::plan::{Model, Python, Trial};
use crate::project::Project;
use crate::system::progress::Heartbeat;

pub struct Recording {
    folder: TempDir,
    /// The first write that failed.
    failure: Option<io::Error>,
}

impl Recording {
    /// It lies with the project's other output, since the system's temporary folder may be memory.
    pub fn new(project: &Project) -> Result<Self> {
        let parent = project.output();
        let folder = fs::create_dir_all(&parent)
            .and_then(|()| tempfile::Builder::new().prefix("taps-").tempdir_in(&parent))
            .with_context(|| format!("cannot keep taps in {}", parent.display()))?;
        Ok(Self { folder, failure: None })
    }

    fn taps_path(&self, request: usize) -> PathBuf {
        self.folder.path().join(format!("{request}.taps"))
    }

    /// This file has each of the request's rows of logits, as little-endian F32.
    pub fn logits_path(&self, request: usize) -> PathBuf {
        self.folder.path().join(format!("{request}.logits"))
    }

    fn append(&mut self, path: &Path, values: &[f32]) {
        let bytes = Vec::from_iter(values.iter().map(|value| value.to_le_bytes()));
        let file = File::options().create(true).append(true).open(path);
        let written = file.and_then(|mut file| file.write_all(bytes.as_flattened()));
        self.failure = self.failure.take().or(written.err());
    }

    fn sequence(&self, span: &Span, completion: &Completion) -> RecordedSequence {
        let tokens = completion.prompt_ids.iter().chain(&completion.output_ids);
        RecordedSequence {
            ids: tokens.take(span.rows).copied().collect(),
            taps: self.taps_path(span.request),
            outputs: span.outputs(),
            logits: self.logits_path(span.request),
        }
    }

    /// `model` is the one that the trial's engine ran, and `answer` and `spans` are what it gave.
    pub fn measure(
        &self,
        project: &Project,
        model: &Model,
        hello: &Hello,
        (answer, spans): (&JobAnswer, &[Span]),
        oracle: &mut LayerOracle,
    ) -> Result<Layers> {
        if let Some(why) = &self.failure {
            let folder = self.folder.path().display();
            return Err(Problem::absent(format!("cannot keep taps in {folder}: {why}")).into());
        }
        anyhow::ensure!(!spans.is_empty(), "the run has no row to compare");
        let sequence = |span: &Span| {
            let completion = answer.completions.iter().find(|it| it.index == span.request);
            self.sequence(span, completion.expect("a span is of a completion"))
        };
        let path = match model.revision {
            Some(_) => project.root.join(project.model_folder(model)?),
            None => project.root.join(&model.source),
        };
        let job = TapsJob {
            model: &path.to_string_lossy(),
            revision: None,
            kv_dtype: hello.settings.get("kv-dtype").map_or("f32", String::as_str),
            taps: TapsSource::Recorded(spans.iter().map(sequence).collect()),
        };
        let _heartbeat = Heartbeat::start("comparing each part with the oracle's".into());
        Ok(Layers { spans: spans.into(), distances: oracle.measure(&job)? })
    }
}

impl Sink for Recording {
    fn tap(&mut self, tap: &Tap) {
        self.append(&self.taps_path(tap.index), &tap.values.0);
    }

    fn logits(&mut self, request: usize, values: &[f32]) {
        self.append(&self.logits_path(request), values);
    }
}

impl Lab<'_> {
    /// Runs a trial of the layers rule. A failure of the oracle says nothing of the engine, so it
    /// leaves the claim pending.
    pub(super) fn measured_job(
        &self,
        session: &mut Session,
        trial: &Trial,
        hello: &Hello,
        job: &Job,
        python: &Python,
    ) -> Result<JobAnswer, Stop> {
        let pending = |why: anyhow::Error| Stop::Reported(Problem::absent(format!("{why:#}")));
        let mut recording = Recording::new(self.project).map_err(pending)?;
        let (answer, spans) = taps::run(session, hello, job, &mut recording)?;
        let mut oracles = self.layer_oracles.lock().expect("no holder panics");
        let oracle = oracles.entry(python.clone()).or_insert_with(|| {
            // A bare name is looked for on the path, and anything else from the project's root.
            let is_path = python.program.contains('/');
            let root = if is_path { &self.project.root } else { Path::new("") };
            let oracle = LayerOracle::new(&root.join(&python.program), &python.torch_device);
            if self.project.is_generated(&self.plan.spec) {
                oracle.with_one_thread()
            } else {
                oracle
            }
        });
        let model = self.plan.engine(trial).model;
        let layers = recording.measure(self.project, model, hello, (&answer, &spans), oracle);
        Ok(JobAnswer { layers: Some(layers.map_err(pending)?), ..answer })
    }
}
