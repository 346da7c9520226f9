//! The precise and distributional rules: teacher-forced runs against a pin.

use proofmark_oracles::{Band, Deviation, Rerun, Truth};

use super::{Cause, Checked, Finding, Judge, fail, guard, guards};
use crate::evidence::{JobAnswer, Observations, Pinned};
use crate::messages::quote;
use crate::plan::TrialId;
use crate::plan::{Assertion, Claim, Model, Rule};

pub const PRECISE_NATS: f64 = 0.001;

pub fn check(judge: &Judge, claim: &Claim, observations: &Observations) -> Checked<String> {
    let pinned = pinned(judge, &claim.trials[0])?;
    let truth = &pinned.pin.truth;
    let band = (claim.rule == Rule::Distributional).then(|| band(judge, pinned)).transpose()?;
    let mut deviations = Vec::new();
    for name in &claim.trials {
        let deviation = measure(judge, name, observations, truth, band.is_some())?;
        let (request, position) = truth.locate(deviation.worst_position);
        let place = format!("worst at request {request}, position {position}");
        match band {
            Some(band) if !band.admits(&deviation) => {
                return fail(
                    Assertion::OutOfBand,
                    format!("`{name}`: {deviation}; the band is {band}; {place}"),
                );
            }
            // Two errors of the bound can swap a pair of tokens that lie twice that far apart.
            None if deviation.max > PRECISE_NATS || deviation.gap > 2.0 * PRECISE_NATS => {
                let Deviation { max, gap, .. } = deviation;
                return fail(
                    Assertion::Imprecise,
                    format!("`{name}`: off by {max:.5} nat, gap {gap:.5}; {place}"),
                );
            }
            _ => deviations.push(deviation),
        }
    }
    let worst = deviations.into_iter().reduce(|a, b| if b.max > a.max { b } else { a });
    let worst = worst.expect("a check has a trial");
    Ok(match band {
        Some(band) => format!("{worst}; band {band}"),
        None => format!("max {:.6} nat; bound {PRECISE_NATS}", worst.max),
    })
}

/// The trial's pin, if it was captured for this model and workload.
pub fn pinned<'j>(judge: &Judge<'j>, trial: &TrialId) -> Checked<&'j Pinned> {
    let load = guards::load(judge.plan, trial)?;
    usable(judge, load.oracle.as_deref().unwrap_or_default(), &load.workload)
}

pub fn usable<'j>(judge: &Judge<'j>, name: &str, workload: &str) -> Checked<&'j Pinned> {
    let plan = judge.plan;
    let pending = |why| {
        Finding::Pending(format!(
            "the pin `{name}` {why}: run `{} oracle capture {}`",
            judge.command,
            quote(&plan.spec)
        ))
    };
    let pinned = judge.oracles.get(name).ok_or_else(|| pending("is not captured"))?;
    let manifest = &pinned.pin.manifest;
    let workload = &plan.workloads[workload];
    let sequences = &pinned.pin.truth.sequences;
    let lengths = sequences.iter().map(|sequence| Some(sequence.output_ids.len()));
    if manifest.workload != workload.digest
        || !lengths.eq(workload.requests.iter().map(|it| it.max_tokens))
    {
        return Err(pending("is of another workload"));
    }
    if Model::difference(&manifest.model_files, &plan.model.files).is_some()
        || manifest.revision != plan.model.revision
    {
        return Err(pending("is of another model"));
    }
    Ok(pinned)
}

pub fn band(judge: &Judge, pinned: &Pinned) -> Checked<Band> {
    let ratified = pinned.ratified.as_ref().ok_or_else(|| {
        let command = judge.command;
        let spec = quote(&judge.plan.spec);
        Finding::Pending(format!("the band is not ratified: run `{command} oracle ratify {spec}`"))
    })?;
    ratified.band(&pinned.pin).map_err(|why| Finding::Broken(Cause::Guard, why.to_string()))
}

/// A BF16 band is the narrowest, so any cache may be held to it, unless `is_strict`. An engine that
/// does not name its cache was asked for BF16.
pub fn band_fits_cache(
    judge: &Judge,
    name: &TrialId,
    observations: &Observations,
    is_strict: bool,
) -> Checked<()> {
    let named = observations.hello(name).and_then(|hello| hello.settings.get("kv-dtype"));
    let own = named.map_or(if is_strict { "none" } else { "bf16" }, String::as_str);
    let banded = pinned(judge, name)?.pin.manifest.kv_dtype();
    guard(own == banded || banded == "bf16" && !is_strict, || {
        format!("the band is for a {banded} cache, and `{name}` has {own}")
    })
}

pub fn same_prompts(name: &TrialId, answer: &JobAnswer, truth: &Truth) -> Checked<()> {
    answer.completions.iter().zip(&truth.sequences).try_for_each(|(completion, sequence)| {
        guard(completion.prompt_ids == sequence.prompt_ids, || {
            format!("`{name}` tokenized prompt {} otherwise than the oracle", completion.index)
        })
    })
}

fn measure(
    judge: &Judge,
    name: &TrialId,
    observations: &Observations,
    truth: &Truth,
    banded: bool,
) -> Checked<Deviation> {
    let answer = judge.job(name, observations)?;
    guards::completed(judge.plan, name, observations)?;
    if banded {
        let is_strict = judge.plan.engine(guards::trial(judge.plan, name)?).has_full_interface();
        band_fits_cache(judge, name, observations, is_strict)?;
    }
    same_prompts(name, answer, truth)?;
    let mut run = Rerun::default();
    for (completion, sequence) in answer.completions.iter().zip(&truth.sequences) {
        let index = completion.index;
        guard(completion.output_ids == sequence.output_ids, || {
            format!("`{name}` did not emit the forced tokens of request {index}")
        })?;
        run.logprobs.0.extend(&completion.probes.0);
        run.choices.extend(&completion.top_ids);
    }
    let incomplete =
        || Finding::Broken(Cause::Guard, format!("`{name}` lacks some pinned log-probabilities"));
    let deviation = truth.deviation(&run).ok_or_else(incomplete)?;
    // Users see `logprobs`, so it must be the same number as the probe that was just measured.
    let emitted = answer.completions.iter().flat_map(|c| c.output_ids.iter().zip(&c.logprobs));
    let probed = truth
        .top_ids
        .chunks(proofmark_oracles::TOP)
        .zip(run.logprobs.0.chunks(proofmark_oracles::TOP));
    for (position, ((token, logprob), (ids, probes))) in emitted.zip(probed).enumerate() {
        if !ids.iter().zip(probes).any(|pair| pair == (token, logprob)) {
            let (request, position) = truth.locate(position);
            let what = format!(
                "`{name}`, request {request}: the log-probability at {position} is not its token's"
            );
            return fail(if banded { Assertion::OutOfBand } else { Assertion::Imprecise }, what);
        }
    }
    Ok(deviation)
}
