//! Runs a plan's trials on a binary, and records what happens. It judges nothing itself.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use proofmark_mutations::{ACTIVE_VARIABLE, FIRED_VARIABLE};
use proofmark_oracles::{Pin, Ratified, TOP};
use proofmark_protocol::{Digest, Hello, Job, Problem, capability, hub};

use crate::builds::Binary;
use crate::command::{self, ENGINE_VARIABLE};
use crate::evidence::{Answer, Identity, Observation, Oracles, Pinned, Series, Stop};
use crate::plan::{Claim, Load, Model, Plan, Rule, Trial, Work};
use crate::project::Project;
use crate::receipt::{Binding, binding};
use crate::rules::{Finding, Judge, op_cases};
use crate::session::Session;
use crate::workload::Workload;
use crate::{adapters, scratch, shell};

/// Flags that say where to run, and are no part of a spec.
#[derive(clap::Args, Clone, Default)]
pub struct Placement {
    /// The back end [default: the first in each spec's scope]
    #[arg(long, value_parser = ["cpu", "hip", "cuda"])]
    pub backend: Option<String>,
    /// Which GPU
    #[arg(long)]
    pub device: Option<u16>,
    /// Run on a stand-in runtime of proofmark.toml, such as a simulator
    #[arg(long, conflicts_with = "backend")]
    pub runtime: Option<String>,
}

impl Placement {
    pub fn flags(&self) -> String {
        let flags = [
            ("backend", self.backend.clone()),
            ("device", self.device.map(|device| device.to_string())),
            ("runtime", self.runtime.clone()),
        ];
        flags
            .iter()
            .filter_map(|(name, value)| {
                Some(format!(" --{name} {}", shell::quote(value.as_ref()?)))
            })
            .collect()
    }
}

/// Which specs to run, and where.
#[derive(clap::Args)]
pub struct Targets {
    /// Spec files, or their names [default: the `default` suite]
    specs: Vec<String>,
    /// A suite of proofmark.toml
    #[arg(long)]
    suite: Option<String>,
    #[command(flatten)]
    pub placement: Placement,
}

impl Targets {
    pub fn open<'a>(&self, project: &'a Project) -> Result<Vec<Lab<'a>>> {
        let specs = project.select(&self.specs, self.suite.as_deref())?;
        specs.iter().map(|spec| Lab::open(project, spec, &self.placement)).collect()
    }
}

/// A binary, and the mutant to switch on in it.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub binary: &'a Binary,
    pub mutant: Option<&'a str>,
    /// A build of its own has no switch to report from: its edit is always in force.
    pub always_fires: bool,
}

impl<'a> From<&'a Binary> for Subject<'a> {
    fn from(binary: &'a Binary) -> Self {
        Self { binary, mutant: None, always_fires: false }
    }
}

pub struct Lab<'a> {
    pub project: &'a Project,
    pub plan: Plan,
    pub oracles: Oracles,
    device: Option<u16>,
    /// Of the stand-in runtime or the leased device, if there is one.
    environment: BTreeMap<String, String>,
    /// Each trial checks the model again, but a file is hashed again only if it was touched.
    digests: Mutex<BTreeMap<(PathBuf, u64, SystemTime), Digest>>,
}

impl<'a> Lab<'a> {
    pub fn open(project: &'a Project, spec: &str, placement: &Placement) -> Result<Self> {
        let runtime = placement.runtime.as_ref().map(|name| project.runtime(name)).transpose()?;
        let backend = runtime.map(|runtime| &runtime.backend).or(placement.backend.as_ref());
        let mut plan = crate::spec::compile(project, spec, backend.map(String::as_str))?;
        plan.runtime = placement.runtime.clone().or(plan.runtime);
        let mut environment = BTreeMap::new();
        if let Some(name) = &plan.runtime {
            let runtime = project.runtime(name)?;
            scratch::run_build(&runtime.setup, &project.root)?.map_err(|why| {
                Problem::absent(format!("cannot set up the runtime `{name}`: {why}"))
            })?;
            environment = runtime.environment.clone();
        }
        let mut oracles = Oracles::new();
        for (name, oracle) in &plan.oracles {
            let folder = project.root.join(&oracle.pin);
            if let Some(pin) = Pin::load(&folder)? {
                oracles
                    .insert(name.clone(), Pinned { ratified: Ratified::load(&folder, &pin)?, pin });
            }
        }
        Ok(Self {
            project,
            plan,
            oracles,
            device: placement.device,
            environment,
            digests: Mutex::default(),
        })
    }

    /// From here on, engines see only the device that these variables name.
    pub fn confine(&mut self, variables: BTreeMap<String, String>) {
        self.environment.extend(variables);
        self.device = None;
    }

    pub fn judge(&self) -> Judge<'_> {
        Judge { plan: &self.plan, oracles: &self.oracles, command: self.project.command() }
    }

    /// What a receipt would bind, as things stand.
    pub fn binding(&self) -> Result<Binding> {
        let (project, engine) = (self.project, self.project.engine()?);
        let binary = Digest::of_file(&project.root.join(&engine.path))?;
        Ok(binding(&self.plan, &self.oracles, &binary, &engine.build, &project.catalogue.digest))
    }

    pub fn series(&self, binary: &Binary) -> Series {
        Series::new(&self.plan.backend, &binary.build)
    }

    /// Adds the claim's trials to `series`, until its check is decided.
    pub fn decide(&self, claim: &Claim, subject: Subject, series: &mut Series) -> Result<Finding> {
        loop {
            match self.judge().check(claim, series) {
                Finding::Unobserved(name) => self.observe(&name, subject, series)?,
                finding => return Ok(finding),
            }
        }
    }

    /// The shipped engine. A command cannot tell a stale one as a handshake can, so for a plan
    /// with commands it is built first.
    pub fn shipped(&self) -> Result<Binary> {
        let project = self.project;
        if project.bundle.is_none()
            && self.plan.claims.iter().any(|claim| claim.rule == Rule::Command)
        {
            scratch::run_build(&project.config.engine.build, &project.root)?
                .map_err(Problem::failed)?;
        }
        project.engine()
    }

    pub fn observe(&self, name: &str, subject: Subject, series: &mut Series) -> Result<()> {
        let (trial, folder) = (&self.plan.trials[name], tempfile::tempdir()?);
        let marker = folder.path().join("fired");
        let run = |mut command: Command| {
            command
                .env(ACTIVE_VARIABLE, subject.mutant.unwrap_or_default())
                .env(FIRED_VARIABLE, &marker);
            if let Work::Command(_) = trial.work {
                return Ok((None, command::run(&mut command, self.timeout())?));
            }
            let mut session = Session::start(&mut command, self.timeout())?;
            Ok(match session.hello() {
                Ok(hello) => (
                    Some(self.identify(trial, hello.clone())?),
                    self.work(&mut session, trial, &hello),
                ),
                Err(stop) => (None, Err(stop)),
            })
        };
        let (identity, outcome) = match self.command(trial, subject.binary).and_then(run) {
            Ok(seen) => seen,
            Err(error) => (None, Err(Stop::Reported(error.downcast::<Problem>()?))),
        };
        series.trials.insert(
            name.into(),
            Observation { identity, outcome, fired: subject.always_fires || marker.exists() },
        );
        Ok(())
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.plan.timeout_s)
    }

    pub fn command(&self, trial: &Trial, binary: &Binary) -> Result<Command> {
        let (root, model) = (&self.project.root, self.plan.model_of(trial));
        if let Work::Command(script) = &trial.work {
            let mut command = Command::new(&script.run[0]);
            command.envs(&self.environment);
            command
                .args(&script.run[1..])
                .current_dir(root)
                .env(ENGINE_VARIABLE, root.join(&binary.path));
            return Ok(command);
        }
        let comparator = self.plan.comparator(trial);
        let mut command = match comparator {
            Some(comparator) => adapters::command(self.project, comparator)?,
            None => Command::new(root.join(&binary.path)),
        };
        command.envs(&trial.environment).envs(&self.environment).current_dir(root);
        command.args(["protocol", "--backend", &self.plan.backend, "--model"]);
        match (&model.revision, comparator) {
            (Some(revision), None) => command.args([&model.source, "--revision", revision]),
            (_, Some(_)) => command.arg(self.model_folder(model)?),
            (None, None) => command.arg(Path::new(".").join(&model.source)),
        };
        // A backtrace would push a panic's message out of the log's tail.
        command.env("RUST_BACKTRACE", "0");
        command.args(self.device.map(|device| format!("--device={device}")));
        command.args(trial.settings.iter().map(|(name, value)| format!("--{name}={value}")));
        Ok(command)
    }

    /// From the root. Fails as absent unless every pinned file is there.
    pub fn model_folder(&self, model: &Model) -> Result<PathBuf, Problem> {
        let Model { source, revision, files } = model;
        let (folder, remedy) = match revision {
            Some(revision) => (
                hub::model_cache(source).unwrap_or_default().join("snapshots").join(revision),
                format!("run `hf download {} --revision {revision}`", shell::quote(source)),
            ),
            None => (Path::new(".").join(model.folder()), "put them there".into()),
        };
        let missing =
            files.keys().filter(|name| !self.project.root.join(&folder).join(name).exists());
        match &Vec::from_iter(missing.map(String::as_str))[..] {
            [] => Ok(folder),
            names => Err(Problem::absent(format!(
                "the model {source} lacks {}: {remedy}",
                names.join(", ")
            ))),
        }
    }

    /// The files' digests. `folder` is from the root.
    pub fn hash<'n>(
        &self,
        folder: &Path,
        names: impl IntoIterator<Item = &'n String>,
    ) -> Result<BTreeMap<String, Digest>> {
        let mut digests = self.digests.lock().expect("no holder panics");
        let mut found = BTreeMap::new();
        for name in names {
            let path = self.project.root.join(folder).join(name);
            let metadata = path.metadata().map_err(|why| {
                Problem::failed(format!("cannot read the model's {}: {why}", path.display()))
            })?;
            let key = (path, metadata.len(), metadata.modified()?);
            if !digests.contains_key(&key) {
                digests.insert(key.clone(), Digest::of_file(&key.0)?);
            }
            found.insert(name.clone(), digests[&key].clone());
        }
        Ok(found)
    }

    pub fn identify(&self, trial: &Trial, hello: Hello) -> Result<Identity> {
        let model_files = self.hash(&hello.model.folder, &hello.model.files)?;
        Ok(Identity { hello, model_files, engine: trial.engine.clone() })
    }

    fn work(&self, session: &mut Session, trial: &Trial, hello: &Hello) -> Result<Answer, Stop> {
        let job = trial.load().map(|load| self.observed_job(load, trial, hello));
        let asks = |asked: fn(&Job) -> bool| job.as_ref().is_some_and(asked);
        for (asked, needed) in [
            (job.is_none(), capability::OPS),
            (asks(|job| job.digests), capability::LOGIT_DIGESTS),
            (asks(|job| job.requests[0].forced_ids.is_some()), capability::TEACHER_FORCING),
            (asks(|job| job.state), capability::STEP_STATE),
            (asks(|job| !job.events.is_empty()), capability::EVENTS),
        ] {
            if asked && !hello.capabilities.contains(needed) {
                return Err(Stop::Reported(Problem::lacks(
                    needed,
                    "its handshake does not list it",
                )));
            }
        }
        let answer = match job {
            Some(job) => Answer::Job(session.run(&job)?.0),
            None => {
                let cases = op_cases(&hello.model.shape).into_iter();
                Answer::Ops(
                    cases
                        .map(|call| session.op(&call).map(|out| (call, out)))
                        .collect::<Result<_, _>>()?,
                )
            }
        };
        session.close()?;
        Ok(answer)
    }

    /// The job as a user would send it.
    pub fn plain_job(&self, load: &Load) -> Job {
        let Workload { requests, events, .. } = self.plan.workloads[&load.workload].clone();
        Job { requests, events, concurrency: load.concurrency, ignore_eos: true, ..Job::default() }
    }

    fn observed_job(&self, load: &Load, trial: &Trial, hello: &Hello) -> Job {
        let mut job = self.plain_job(load);
        let Some(oracle) = &load.oracle else {
            let digests =
                trial.engine.is_none() || hello.capabilities.contains(capability::LOGIT_DIGESTS);
            return Job { digests, state: load.state, ..job };
        };
        let truth = &self.oracles[oracle].pin.truth;
        let mut probes = truth.top_ids.chunks(TOP).map(<[u32]>::to_vec);
        for (request, sequence) in job.requests.iter_mut().zip(&truth.sequences) {
            request.forced_ids = (!load.free).then(|| sequence.output_ids.clone());
            request.probe_ids = probes.by_ref().take(sequence.output_ids.len()).collect();
        }
        job
    }
}
