//! Runs a plan's trials on a binary, and records what happens. It judges nothing itself.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use proofmark_mutations::{ACTIVE_VARIABLE, FIRED_VARIABLE};
use proofmark_oracles::{LayerOracle, Names, Pin, Ratified};
use proofmark_protocol::{Digest, Hello, Problem};

use super::command::DeadEngineRuns;
use super::comparator_files;
use super::placement::Placement;
use super::session::Session;
use crate::evidence::{Binding, Identity, Observation, Observations, Oracles, Pinned, Stop};
use crate::hardware::gfx_override;
use crate::judge::receipt::binding;
use crate::judge::rules::{Finding, Judge};
use crate::plan::{Claim, Plan, Python, Rule, Trial, TrialId, Work};
use crate::project::attempts::{self, Attempts};
use crate::project::builds::Binary;
use crate::project::{Project, builds};
use crate::spec::{Mutants, compile_file};
use crate::system::files::{self, Stamp};
use crate::system::process::{self, Member};
use crate::system::progress::Heartbeat;

/// A binary, and the mutant to switch on in it.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub binary: &'a Binary,
    pub mutant: Option<&'a str>,
    /// A build of its own has no switch to report from: its edit is always in force.
    pub always_fires: bool,
    /// A silence that counts as a hang, if it is shorter than the plan allows. On a GPU it counts only after the
    /// handshake, since a mutant's kernels are compiled before that.
    pub hang_s: Option<u64>,
}

impl<'a> From<&'a Binary> for Subject<'a> {
    fn from(binary: &'a Binary) -> Self {
        Self { binary, mutant: None, always_fires: false, hang_s: None }
    }
}

/// Each serves every trial of the layers rule that names it, mutants' included.
pub type LayerOracles = Mutex<BTreeMap<Python, LayerOracle>>;

pub struct Lab<'a> {
    pub project: &'a Project,
    pub plan: Plan,
    pub oracles: Oracles,
    pub(super) device: Option<u16>,
    /// Of the stand-in runtime or the leased device, if there is one.
    pub(super) environment: BTreeMap<String, String>,
    /// Each trial checks the model again, but a file is hashed again only if it was touched.
    digests: Mutex<BTreeMap<(PathBuf, Stamp), Digest>>,
    pub(super) dead_engine_runs: DeadEngineRuns,
    pub layer_oracles: LayerOracles,
}

impl<'a> Lab<'a> {
    pub fn open(project: &'a Project, spec: &str, placement: &Placement) -> Result<Self> {
        // A sweep's case must reproduce, even if `[sweep.kills]` names no mutant for it.
        let mutants =
            if project.is_generated(spec) { Mutants::Optional } else { Mutants::Required };
        Self::open_with(project, spec, placement, mutants)
    }

    pub fn open_with(
        project: &'a Project,
        spec: &str,
        placement: &Placement,
        mutants: Mutants,
    ) -> Result<Self> {
        let runtime = placement.runtime.as_ref().map(|name| project.runtime(name)).transpose()?;
        let backend = runtime.map(|runtime| &runtime.backend).or(placement.backend.as_ref());
        let mut plan = compile_file(project, spec, backend.map(String::as_str), mutants)?;
        plan.runtime = placement.runtime.clone().or(plan.runtime);
        plan.comparator_files = comparator_files::digests(project, &plan)?;
        let mut environment = BTreeMap::new();
        if let Some(name) = &plan.runtime {
            let runtime = project.runtime(name)?;
            builds::run(&runtime.setup, &project.root)?.map_err(|failure| {
                let why = failure.complaint();
                Problem::absent(format!("cannot set up the runtime `{name}`: {why}"))
            })?;
            environment = runtime.environment.clone();
        }
        Ok(Self { device: placement.device, environment, ..Self::with_plan(project, plan)? })
    }

    /// With its pins, and nothing set up.
    pub fn with_plan(project: &'a Project, plan: Plan) -> Result<Self> {
        let mut oracles = Oracles::new();
        for (name, oracle) in &plan.oracles {
            let folder = project.root.join(&oracle.pin);
            if let Some(pin) = Pin::load(&folder)? {
                let ratified = Ratified::load(&folder, &pin)?;
                let names = Names::load(&folder)?;
                oracles.insert(name.clone(), Pinned { pin, ratified, names });
            }
        }
        let (device, environment, digests, dead_engine_runs) = Default::default();
        Ok(Self {
            project,
            plan,
            oracles,
            device,
            environment,
            digests,
            dead_engine_runs,
            layer_oracles: Mutex::default(),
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
        let project = self.project;
        let engine = self.project.engine()?;
        let binary = project.engine_digest()?;
        Ok(binding(&self.plan, &self.oracles, &binary, &engine.build, &project.catalogue.digest))
    }

    pub fn observations(&self, binary: &Binary) -> Observations {
        Observations::new(&self.plan.backend, &binary.build)
    }

    /// Adds the claim's trials to `observations`, until its check is decided.
    pub fn decide(
        &self,
        claim: &Claim,
        subject: Subject,
        observations: &mut Observations,
    ) -> Result<Finding> {
        loop {
            match self.judge().check(claim, observations) {
                Finding::Unobserved(name) => self.observe(&name, subject, observations)?,
                finding => return Ok(finding),
            }
        }
    }

    /// Decides a claim of the shipped engine, and lists a failure of the engine's own at once.
    pub fn decide_shipped(
        &self,
        claim: &Claim,
        engine: &Binary,
        observations: &mut Observations,
    ) -> Result<Finding> {
        let binding = self.binding()?;
        let finding = self.decide(claim, engine.into(), observations)?;
        // What stops a command, a simulator or an engine's start is often the machine's set-up.
        let mut seen = claim.trials.iter().filter_map(|id| observations.trials.get(id));
        if matches!(finding, Finding::Broken(..))
            && seen.all(|seen| seen.identity.is_some())
            && self.plan.runtime.is_none()
            && let Some(failure) = self.judge().engine_failure(claim, observations)
            && self.binding()? == binding
        {
            Attempts::on(self.project, &binding, &self.plan.backend)?
                .save_failure(&attempts::now(), &failure)?;
        }
        Ok(finding)
    }

    /// Returns the shipped engine, built afresh unless its handshake can show that it is stale. A
    /// command has no handshake, and a plan about comparators only needs the engine to exist.
    pub fn shipped(&self) -> Result<Binary> {
        let plan = &self.plan;
        let has_commands = plan.claims.iter().any(|claim| claim.rule == Rule::Command);
        let must_build = match plan.claims.iter().any(|claim| plan.can_mutate(claim)) {
            true => has_commands || !plan.source_engine.embeds_digest,
            false => self.project.engine().is_err(),
        };
        if must_build {
            self.project.build()?;
        }
        self.project.engine()
    }

    pub fn observe(
        &self,
        name: &TrialId,
        subject: Subject,
        observations: &mut Observations,
    ) -> Result<()> {
        let folder = tempfile::tempdir()?;
        self.observe_marking(name, subject, observations, &folder.path().join("fired"))
    }

    /// A woven engine writes to `marker` when it reaches a mutant.
    pub fn observe_marking(
        &self,
        name: &TrialId,
        subject: Subject,
        observations: &mut Observations,
        marker: &Path,
    ) -> Result<()> {
        self.observe_if(name, subject, observations, marker, |_| true)
    }

    /// `goes_on` is shown the engine's handshake. If it declines, the trial stays unobserved.
    pub(super) fn observe_if(
        &self,
        name: &TrialId,
        subject: Subject,
        observations: &mut Observations,
        marker: &Path,
        goes_on: impl FnOnce(&Identity) -> bool,
    ) -> Result<()> {
        let trial = &self.plan.trials[name];
        let _heartbeat = Heartbeat::start(format!("running `{name}`"));
        let hang = self.timeout().min(subject.hang_s.map_or(Duration::MAX, Duration::from_secs));
        let timeout = if self.plan.backend == "cpu" { hang } else { self.timeout() };
        let run = |mut command: Command| {
            command
                .env(ACTIVE_VARIABLE, subject.mutant.unwrap_or_default())
                .env(FIRED_VARIABLE, marker);
            if let Work::Command(script) = &trial.work {
                let engine = self.project.root.join(&subject.binary.path);
                return Ok(Some((None, self.run_script(name, script, command, &engine, timeout)?)));
            }
            let mut session = self.start(name, &mut command, timeout)?;
            let identity = match session.hello() {
                Ok(hello) => self.identify(trial, &session, hello)?,
                Err(stop) => return Ok(Some((None, Err(stop)))),
            };
            session.timeout = hang;
            let outcome = match self.objection(name, &identity, observations) {
                Some(stop) => Err(stop),
                None if goes_on(&identity) => {
                    self.work(&mut session, name, &identity.hello, observations)
                }
                None => return Ok(None),
            };
            Ok(Some((Some(identity), outcome)))
        };
        let (identity, outcome) = match self.gated_command(name, subject.binary).and_then(run) {
            Ok(Some(seen)) => seen,
            Ok(None) => return Ok(()),
            Err(error) => (None, Err(Stop::Reported(error.downcast::<Problem>()?))),
        };
        observations.trials.insert(
            name.clone(),
            Observation { identity, outcome, fired: subject.always_fires || marker.exists() },
        );
        Ok(())
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.plan.timeout_s)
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
            let stamp = files::stamp(&path).map_err(|why| {
                Problem::failed(format!("cannot read the model's {}: {why}", path.display()))
            })?;
            let key = (path, stamp);
            if !digests.contains_key(&key) {
                let _heartbeat = Heartbeat::start(format!("hashing {name}"));
                digests.insert(key.clone(), Digest::of_file(&key.0)?);
            }
            found.insert(name.clone(), digests[&key].clone());
        }
        Ok(found)
    }

    /// Returns the handshake, with what the verifier itself finds of the model and the chip.
    pub fn identify(&self, trial: &Trial, session: &Session, mut hello: Hello) -> Result<Identity> {
        if self.plan.backend == "hip" {
            let mut given = process::own_environment();
            for variables in
                [self.plan.engine(trial).launch().1, &trial.environment, &self.environment]
            {
                given.extend(variables.clone());
            }
            let mut environments = vec![given];
            environments.extend(session.group.family.members().iter().map(Member::environment));
            let ordinal = self.device.unwrap_or(0);
            gfx_override::expose(Path::new("/"), ordinal, &environments, &mut hello);
        }
        let model_files = self.hash(&hello.model.folder, &hello.model.files)?;
        Ok(Identity { hello, model_files, engine: trial.engine.clone() })
    }
}
