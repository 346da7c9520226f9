//! Explains a spec: chooses the claims to look into, and taps their runs until a fault shows.

use anyhow::{Context, Error, Result, ensure};
use proofmark_oracles::LayerOracle;
use proofmark_protocol::{Completion, Phase, Problem};

use super::bits::{self, Hashes};
use super::{Compared, Explanation, Fault, choice, tapped};
use crate::evidence::Observations;
use crate::judge::layers::{Comparison, Place, Precision};
use crate::judge::rules::Finding;
use crate::messages::suggest;
use crate::plan::{Claim, Plan, Role, Rule, TrialId};
use crate::run::lab::{Lab, Subject};
use crate::run::layers::Recording;

/// Without a `claim`, it looks into those that fail, and then into the runs that an oracle checks.
/// One `oracle` can serve any number of labs, and starts Python only if a run is compared with it.
pub fn explain_spec(
    lab: &Lab,
    claim: Option<&str>,
    subject: Subject,
    oracle: &mut LayerOracle,
) -> Result<Explanation> {
    let mut inquiry = Inquiry {
        lab,
        subject,
        oracle,
        observations: lab.observations(subject.binary),
        tapped: Vec::new(),
        compared: Vec::new(),
        notes: Vec::new(),
    };
    let fault = match claim {
        Some(id) => inquiry.one_claim(named(&lab.plan, id)?)?,
        None => inquiry.every_claim()?,
    };
    Ok(Explanation::new(fault, inquiry.compared, inquiry.notes))
}

fn has_runs(claim: &Claim) -> bool {
    !matches!(claim.rule, Rule::Ops | Rule::Command)
}

fn named<'p>(plan: &'p Plan, id: &str) -> Result<&'p Claim> {
    let claim = plan.claims.iter().find(|claim| claim.id == id).with_context(|| {
        let known = suggest(id, plan.claims.iter().map(|claim| &claim.id));
        format!("{} has no claim `{id}` on {}; {known}", plan.spec, plan.backend)
    })?;
    ensure!(
        has_runs(claim),
        "the claim `{id}` runs no requests, so it has no layers to explain: name another, or leave out --claim"
    );
    Ok(claim)
}

struct Inquiry<'a> {
    lab: &'a Lab<'a>,
    subject: Subject<'a>,
    oracle: &'a mut LayerOracle,
    /// The trials without taps, by which claims were decided.
    observations: Observations,
    /// The trials that have been compared with the oracle.
    tapped: Vec<TrialId>,
    compared: Vec<Compared>,
    notes: Vec<String>,
}

impl Inquiry<'_> {
    fn one_claim(&mut self, claim: &Claim) -> Result<Option<Fault>> {
        let id = &claim.id;
        match (self.decide(claim)?, claim.rule) {
            // Runs that give the same tokens, as such a claim may ask, need not have the same bits.
            (Some(Finding::Holds(_)), Rule::Exact(_)) => {
                self.notes.push(format!(
                    "The claim `{id}` holds, so nothing was tapped. Leave out --claim to compare with the oracle."
                ));
                Ok(None)
            }
            (Some(Finding::Pending(why)), Rule::Exact(_)) => Err(Problem::absent(why).into()),
            _ => self.look_into(claim),
        }
    }

    fn every_claim(&mut self) -> Result<Option<Fault>> {
        let plan = &self.lab.plan;
        let mut claims = Vec::from_iter(plan.claims.iter().filter(|claim| has_runs(claim)));
        ensure!(
            !claims.is_empty(),
            "{} runs no requests, so it has no layers to explain",
            plan.spec
        );
        // A comparator often has no taps, and is explained only if it is named or stands alone.
        if claims.iter().any(|claim| plan.can_mutate(claim)) {
            claims.retain(|claim| plan.can_mutate(claim));
        }
        for claim in &claims {
            if matches!(self.decide(claim)?, Some(Finding::Broken(..)))
                && let Some(fault) = self.look_into(claim)?
            {
                return Ok(Some(fault));
            }
        }
        // A part can be wrong by less than a claim notices.
        let has_oracle = |claim: &&Claim| {
            matches!(
                claim.rule,
                Rule::Precise | Rule::Distributional | Rule::Prefix { .. } | Rule::Layers
            )
        };
        if claims.iter().any(has_oracle) {
            claims.retain(has_oracle);
        }
        for claim in claims {
            if let Some(fault) = self.against_oracle(claim)? {
                return Ok(Some(fault));
            }
        }
        Ok(None)
    }

    /// Decides the claim as a gate would, and notes it if it does not hold.
    fn decide(&mut self, claim: &Claim) -> Result<Option<Finding>> {
        // Its check is the comparison that follows, so deciding it first would do that twice.
        if claim.rule == Rule::Layers {
            return Ok(None);
        }
        let id = &claim.id;
        let finding = self.lab.decide(claim, self.subject, &mut self.observations)?;
        self.notes.extend(match &finding {
            Finding::Holds(_) => None,
            Finding::Broken(_, why) => Some(format!("The claim `{id}` fails: {why}.")),
            open => Some(format!("The claim `{id}` is pending: {}.", open.detail())),
        });
        Ok(Some(finding))
    }

    fn look_into(&mut self, claim: &Claim) -> Result<Option<Fault>> {
        match claim.rule {
            Rule::Exact(_) => self.against_each_other(claim),
            _ => self.against_oracle(claim),
        }
    }

    fn against_each_other(&mut self, claim: &Claim) -> Result<Option<Fault>> {
        let tap = |id| {
            let mut hashes = Hashes::default();
            anyhow::Ok((tapped::run(self.lab, id, self.subject, &mut hashes)?, hashes))
        };
        let (first, others) = claim.trials.split_first().context("the claim has no run")?;
        let a = tap(first)?;
        for id in others {
            let b = tap(id)?;
            let Some(parting) = bits::first_parting([(&a.0, &a.1), (&b.0, &b.1)]) else { continue };
            let bits::Parting { place, row, step } = parting;
            let when = match row.phase {
                Some(Phase::Decode) => format!("in decode step {step}"),
                _ => format!("in a prefill pass before decode step {step}"),
            };
            let detail = format!("the bits part there from those of `{first}`, {when}, at {row}");
            return Ok(Some(Fault {
                step: Some(step),
                ..located(Fault::new(place, row, detail), claim, id)
            }));
        }
        self.notes.push(format!(
            "With taps, the runs of `{}` have the same bits at every place. They were not compared with the oracle for it.",
            claim.id
        ));
        Ok(None)
    }

    fn against_oracle(&mut self, claim: &Claim) -> Result<Option<Fault>> {
        for id in &claim.trials {
            // A retraced trial repeats the free one, and so does a tapped one.
            let is_repeat = id.repeated || matches!(id.role, Role::Retraced | Role::Tapped);
            if !is_repeat
                && !self.tapped.contains(id)
                && let Some(fault) = self.compare(id)?
            {
                return Ok(Some(located(fault, claim, id)));
            }
        }
        Ok(None)
    }

    fn compare(&mut self, id: &TrialId) -> Result<Option<Fault>> {
        let lab = self.lab;
        let mut recording = Recording::new(lab.project)?;
        let run = tapped::run(lab, id, self.subject, &mut recording)?;
        let model = lab.plan.engine(&lab.plan.trials[id]).model;
        let answered = (&run.answer, &run.spans[..]);
        let layers = recording.measure(lab.project, model, &run.hello, answered, self.oracle)?;
        let precision = Precision::of(&run.hello.settings);
        let comparison = Comparison::of(&layers, precision).map_err(Error::msg)?;
        let fault = match Fault::first_in(&comparison) {
            Some(fault) => Some(fault),
            None => choice::first_wrong(&run, &recording)?
                .map(|(row, why)| Fault::new(Place::CHOICE, row, format!("at {row}, {why}"))),
        };
        let differs = |(a, b): (&Completion, &Completion)| {
            a.output_ids != b.output_ids || a.logprobs.iter().zip(&b.logprobs).any(|(a, b)| a != b)
        };
        if let Some(untapped) = self.observations.job(id)
            && untapped.completions.iter().zip(&run.answer.completions).any(differs)
        {
            self.notes.push(format!(
                "`{id}` answered otherwise without taps. Look for a race, or for memory that is read before it is written."
            ));
        }
        self.tapped.push(id.clone());
        self.compared.push(Compared { name: id.to_string(), comparison });
        Ok(fault)
    }
}

fn located(fault: Fault, claim: &Claim, run: &TrialId) -> Fault {
    Fault { claim: Some(claim.id.clone()), run: Some(run.to_string()), ..fault }
}
