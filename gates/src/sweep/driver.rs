//! Runs a sweep: draws each case, judges the engine on it, and shrinks the first that fails.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use proofmark_protocol::{Dice, Digest, Hello, Problem};
use serde_json::json;

use super::case::{Case, Interface, cost, within};
use super::choices::{self, Choice, Choices, Excluded, GGUF, SEEDED, SERVED};
use super::draw::{Draw, Scale};
use super::engine::Swept;
use super::explainer::Explainer;
use super::journal::Journal;
use super::pool::Pool;
use super::prepare::{LlamaCpp, Prepared, Preparer};
use super::shrink::shrink;
use super::{Outcome, Report};
use crate::evidence::Status;
use crate::judge::rules::Finding;
use crate::messages::suggest;
use crate::mutate::Shard;
use crate::project::builds::{Binary, MutantBuilds};
use crate::run::lab::{Lab, LayerOracles, Subject};
use crate::run::mutants::in_parallel;
use crate::run::placement::Placement;
use crate::spec::Mutants;
use crate::system::terminal::{painted, plain};
use crate::system::version::this_verifier;

/// In the units of `case::cost`. It keeps a case to a few seconds on one core.
const BUDGET: usize = 4_000_000_000;
/// One case in this many may cost this many budgets, so that large sizes can meet.
const COSTLY: usize = 8;
/// How many draws a case gets, for the oracle to find one that it can judge.
const REDRAWS: usize = 20;

pub struct Sweep<'a> {
    pub engine: &'a Swept<'a>,
    pub placement: &'a Placement,
    pub python: &'a Path,
    pub llama_cpp: Result<LlamaCpp, String>,
    pub seed: u64,
    pub jobs: NonZeroUsize,
    pub interface: Interface,
    pub excluded: Excluded,
    pub idle: Pool<proofmark_oracles::Worker>,
    pub idle_layer_oracles: Pool<LayerOracles>,
    /// With one, a case passes only if no layer is at fault either.
    pub explainer: Option<Explainer>,
}

/// Which cases to run, and what to do about a failure.
pub struct Scope<'a> {
    pub cases: usize,
    pub shard: Shard,
    pub mutant: Option<&'a str>,
    pub keep_going: bool,
    pub shrink_steps: usize,
}

/// What an engine showed on the simplest case.
struct Greeting {
    hello: Hello,
    binary: Binary,
    /// It binds the run to the engine.
    digest: Digest,
    failure: Option<String>,
}

impl Scope<'_> {
    fn indices(&self) -> Vec<usize> {
        (1..=self.cases).skip(self.shard.index - 1).step_by(self.shard.count).collect()
    }
}

impl Sweep<'_> {
    /// Leaves out what the user, the tools, the back end and the engine's adapter rule out.
    pub fn exclude(&mut self, unwanted: &[Choice]) -> Result<()> {
        let runtime = self.placement.runtime.as_ref();
        let runtime = runtime.map(|name| self.engine.project.runtime(name)).transpose()?;
        let backend = runtime.map(|it| &it.backend).or(self.placement.backend.as_ref());
        let excluded = &mut self.excluded;
        excluded.insert(SEEDED, "only the covering set has such models".into());
        excluded.extend(unwanted.iter().map(|choice| (*choice, "--without names it".into())));
        if backend.is_some_and(|backend| backend != "cpu") {
            let choices = [("alignment", "16"), ("kv-dtype", "f32")].into_iter();
            let choices = choices.chain(SERVED.iter().copied());
            excluded.extend(choices.map(|choice| (choice, "it is for the CPU".into())));
        }
        if let Err(why) = &self.llama_cpp {
            excluded.entry(GGUF).or_insert(why.clone());
        }
        self.engine.exclude_by_adapter(excluded);
        Ok(())
    }

    fn draw(&self, index: usize, redraw: usize) -> Result<Draw> {
        let mut dice = Dice::new(self.seed, &format!("case {index} {redraw}"));
        let budget = if index.is_multiple_of(COSTLY) { COSTLY * BUDGET } else { BUDGET };
        // `--without` may leave only costly cases, so the search for a cheap one ends.
        let mut tries = 0..100;
        loop {
            let seed = dice.roll();
            let choices =
                Choices::random(seed, &self.excluded).map_err(|why| self.impossible(why))?;
            let draw = within(Draw { choices, seed, scale: Scale::Full }, budget);
            if cost(&draw) <= budget || tries.next().is_none() {
                return Ok(draw);
            }
        }
    }

    fn impossible(&self, why: String) -> Error {
        let reasons = self.left_out().into_iter().map(|(it, why)| format!("\n  {it}: {why}"));
        anyhow!("{why}{}", String::from_iter(reasons))
    }

    fn left_out(&self) -> std::collections::BTreeMap<String, String> {
        let excluded = self.excluded.iter().filter(|(choice, _)| **choice != SEEDED);
        excluded.map(|(choice, why)| (choices::spell(*choice), why.clone())).collect()
    }

    /// Returns the cases as they are first drawn, and runs nothing.
    pub fn list(&self, scope: &Scope) -> Result<Vec<Case>> {
        let case = |index| Ok(Case::of(&self.draw(index, 0)?, 0, self.interface));
        scope.indices().into_iter().map(case).collect()
    }

    pub(super) fn prepare(&self, draw: &Draw) -> Result<Option<Prepared>> {
        let mut preparer = Preparer {
            engine: self.engine,
            python: self.python,
            llama_cpp: self.llama_cpp.as_ref().ok(),
            interface: self.interface,
            worker: self.idle.take(),
        };
        let prepared = preparer.prepare(draw)?;
        self.idle.give_back(preparer.worker);
        Ok(prepared)
    }

    /// Returns the first of the draws that the oracle can judge.
    pub(super) fn first_sound(
        &self,
        draw: impl Fn(usize) -> Result<Draw>,
    ) -> Result<(Draw, Prepared)> {
        for redraw in 0..REDRAWS {
            let draw = draw(redraw)?;
            if let Some(prepared) = self.prepare(&draw)? {
                return Ok((draw, prepared));
            }
        }
        let choices = Vec::from_iter(draw(0)?.choices.notable()).join(" ");
        bail!(Problem::absent(format!(
            "the oracle finds no sound band for the case with {choices}"
        )))
    }

    fn lab(&self, prepared: &Prepared) -> Result<Lab<'_>> {
        Lab::open_with(
            self.engine.project,
            &prepared.folder.spec(),
            self.placement,
            Mutants::Optional,
        )
    }

    /// Starts the engine on the simplest case.
    fn greet(&self) -> Result<Greeting> {
        let choices = Choices::simplest(&self.excluded).map_err(|why| self.impossible(why))?;
        let draw =
            |seed| Ok(Draw { choices: choices.clone(), seed: seed as u64, scale: Scale::Smallest });
        let lab = self.lab(&self.first_sound(draw)?.1)?;
        let binary = lab.shipped()?;
        let mut observations = lab.observations(&binary);
        let finding = lab.decide(&lab.plan.claims[0], (&binary).into(), &mut observations)?;
        let hello = match (observations.identity(), &finding) {
            (Some(identity), Finding::Holds(_) | Finding::Broken(..)) => identity.hello.clone(),
            (_, Finding::Broken(_, why)) => bail!(Problem::failed(format!(
                "the engine does not start on the simplest case, {}: {why}",
                lab.plan.spec
            ))),
            _ => bail!(Problem::absent(finding.detail())),
        };
        let run = json!([lab.binding()?, hello, self.placement.flags(), this_verifier()]);
        let failure = lab.judge().engine_failure(&lab.plan.claims[0], &observations);
        let failure = failure.map(|why| format!("{}: {why}", lab.plan.spec));
        Ok(Greeting { hello, binary, digest: Digest::of(run.to_string()), failure })
    }

    fn judge(&self, index: usize, prepared: &Prepared, subject: Subject) -> Result<Outcome> {
        let mut lab = self.lab(prepared)?;
        lab.layer_oracles = self.idle_layer_oracles.take().unwrap_or_default();
        let mut observations = lab.observations(subject.binary);
        let mut findings = Vec::new();
        for claim in &lab.plan.claims {
            findings.push((claim, lab.decide(claim, subject, &mut observations)?));
            if !matches!(findings.last(), Some((_, Finding::Holds(_)))) {
                findings.reverse();
                break;
            }
        }
        let (claim, finding) = findings.first().context("a case has no claim")?;
        let status = Status::of(finding);
        let outcome = Outcome {
            index,
            spec: lab.plan.spec.clone(),
            choices: prepared.case.choices.clone(),
            device: observations.device(),
            status,
            claim: (status != Status::Pass).then(|| claim.id.clone()),
            detail: finding.detail(),
            is_engines_failure: lab.judge().engine_failure(claim, &observations).is_some(),
            diagnosis: lab.judge().diagnose(claim, &observations),
        };
        let outcome = match self.explainer.as_ref().filter(|_| status == Status::Pass) {
            Some(explainer) => explainer.examine(&lab, subject, outcome)?,
            None => outcome,
        };
        self.idle_layer_oracles.give_back(Some(lab.layer_oracles));
        Ok(outcome)
    }

    pub fn run(mut self, scope: &Scope) -> Result<Report> {
        let indices = scope.indices();
        ensure!(!indices.is_empty(), "this shard has none of the {} cases", scope.cases);
        let mutant = scope.mutant.map(|id| self.mutant(id)).transpose()?;
        let greeted = self.interface;
        let Greeting { hello, binary: shipped, digest: engine_digest, failure } = self.greet()?;
        self.engine.exclude_by_capability(&hello, &mut self.excluded);
        self.interface = self.engine.interface(Some(&hello));
        let subject = match scope.mutant.zip(mutant.as_ref()) {
            Some((id, (builds, binary))) => builds.subject(id, binary),
            None => (&shipped).into(),
        };
        let run = json!([engine_digest, self.seed, scope.shard, scope.mutant, self.left_out()]);
        let run = json!([run, self.explainer.is_some()]);
        let journal = Journal::of(self.engine.project, &Digest::of(run.to_string()));
        let has_stopped = AtomicBool::new(false);
        let results = in_parallel(&indices, self.jobs, |&index| {
            if has_stopped.load(Ordering::Relaxed) {
                return Ok(None);
            }
            let result = self.run_case(index, subject, &journal);
            let has_passed = matches!(&result, Ok((_, it)) if it.status == Status::Pass);
            has_stopped
                .fetch_or(result.is_err() || !has_passed && !scope.keep_going, Ordering::Relaxed);
            result.map(Some)
        })?;
        let results = Vec::from_iter(results.into_iter().flatten());
        let failed = results.iter().find(|(_, outcome)| outcome.status == Status::Fail);
        let shrunken = failed
            .map(|(draw, outcome)| self.shrink(draw, outcome, subject, scope.shrink_steps))
            .transpose()?;
        let left_out = self.left_out();
        self.interface = greeted;
        let afterwards = self.greet()?;
        let void = (afterwards.digest != engine_digest).then(|| {
            "the engine changed during the sweep: leave it alone, and run it again".into()
        });
        let cases = Vec::from_iter(results.into_iter().map(|(_, outcome)| outcome));
        let statuses = cases.iter().map(|outcome| outcome.status);
        let status = Status::worst(statuses.chain(void.as_ref().map(|_| Status::Pending)));
        if let Some(why) = failure.or(afterwards.failure).filter(|_| status == Status::Pass) {
            bail!(Problem::failed(format!("the engine fails the simplest case, {why}")));
        }
        if status == Status::Pass || void.is_some() {
            journal.close()?;
        }
        Ok(Report { status, seed: self.seed, left_out, cases, shrunken, void })
    }

    fn run_case(
        &self,
        index: usize,
        subject: Subject,
        journal: &Journal,
    ) -> Result<(Draw, Outcome)> {
        let (draw, prepared) = self.first_sound(|redraw| self.draw(index, redraw))?;
        let earlier = journal.outcome(index, &prepared.folder.spec());
        let mut outcome = match earlier.clone().filter(|it| it.status == Status::Pass) {
            Some(passed) => passed,
            None => self.judge(index, &prepared, subject)?,
        };
        match earlier.filter(|it| it.status == Status::Fail && outcome.status != Status::Fail) {
            Some(failed) => {
                let detail = format!("in an earlier run of this sweep, {}", failed.detail);
                outcome = Outcome { detail, ..failed };
            }
            None if outcome.status == Status::Pass || outcome.is_engines_failure => {
                journal.note(&outcome)?;
            }
            None => {}
        }
        eprintln!("case {index}: {}  {}", painted(outcome.status), plain(&outcome.detail));
        Ok((draw, outcome))
    }

    fn shrink(
        &self,
        draw: &Draw,
        failed: &Outcome,
        subject: Subject,
        steps: usize,
    ) -> Result<Outcome> {
        let mut simplest = failed.clone();
        shrink(draw.clone(), &self.excluded, steps, |simpler| {
            let Some(prepared) = self.prepare(simpler)? else { return Ok(false) };
            let outcome = self.judge(failed.index, &prepared, subject)?;
            let fails = outcome.status == Status::Fail && outcome.claim == failed.claim;
            if fails {
                eprintln!(
                    "case {} still fails with {} choices",
                    failed.index,
                    outcome.choices.len()
                );
                simplest = outcome;
            }
            Ok(fails)
        })?;
        Ok(simplest)
    }

    fn mutant(&self, id: &str) -> Result<(MutantBuilds, Binary)> {
        let project = self.engine.project;
        let known = &project.catalogue.mutants;
        ensure!(self.engine.has_source(), "no mutant can change a comparator: leave out --mutant");
        ensure!(known.contains_key(id), "there is no mutant `{id}`; {}", suggest(id, known.keys()));
        let builds = MutantBuilds::get(project, |other| other == id)?;
        let built = builds.mutants.get(id).cloned().unwrap_or(Err("it was not built".into()));
        let binary = built.map_err(|why| anyhow!("the mutant `{id}` is invalid: {why}"))?;
        Ok((builds, binary))
    }
}
