//! The expected rule: a run's resolved settings, device and counters are what its `expect` says.
//!
//! Under any other rule the same facts are guards, which show that a scenario really happened.

use proofmark_protocol::Hello;

use super::guards::Asked;
use super::identity::{is_stale, pinned_model};
use super::{Checked, Judge, fail, guard, guards};
use crate::evidence::{JobAnswer, Observations};
use crate::plan::Safeguard;
use crate::plan::TrialId;
use crate::plan::{Assertion, Expect, Trial};

pub fn check(judge: &Judge, trials: &[TrialId], observations: &Observations) -> Checked<String> {
    let mut facts = 0;
    for name in trials {
        let trial = guards::trial(judge.plan, name)?;
        let hello = observations.hello(name).filter(|hello| {
            let engine = judge.plan.engine(trial);
            engine.has_source() && !is_stale(&engine, hello, observations)
        });
        // Before the guards, since some of those would report the same thing.
        if let Some(what) = hello
            .zip(observations.job(name))
            .and_then(|(hello, answer)| unmet(trial, hello, answer))
        {
            if judge.plan.has(Safeguard::OwnAssertion) {
                did_the_work(judge, name, observations)?;
            }
            return fail(Assertion::Unexpected, format!("`{name}`: {what}"));
        }
        judge.job(name, observations)?;
        guards::completed(judge.plan, name, observations)?;
        guard(!trial.expect.is_empty(), || format!("`{name}` expects nothing"))?;
        facts += trial.expect.len();
    }
    Ok(format!("{facts} facts in {} runs", trials.len()))
}

/// An engine that read another model, or gave up on its requests, misses every fact for that reason.
fn did_the_work(judge: &Judge, name: &TrialId, observations: &Observations) -> Checked<()> {
    let asked = Asked::of(judge.plan, name)?;
    let found = observations.trials.get(name).and_then(|seen| seen.identity.as_ref());
    found.into_iter().try_for_each(|found| pinned_model(&asked.engine, found))?;
    observations.job(name).into_iter().try_for_each(|answer| guards::whole(&asked, answer))
}

/// A fact that the engine does not report is never met.
pub fn unmet(trial: &Trial, hello: &Hello, answer: &JobAnswer) -> Option<String> {
    trial.expect.iter().find_map(|(name, expect)| {
        let count = answer.summary.counters.get(name);
        let found = match name.as_str() {
            "architecture" => Some(hello.device.architecture.clone()),
            _ => count.map(u64::to_string).or(hello.settings.get(name).cloned()),
        };
        let (met, wanted) = match expect {
            Expect::Text(text) => (found.as_ref() == Some(text), text.clone()),
            Expect::Count(exactly) => (found == Some(exactly.to_string()), exactly.to_string()),
            Expect::AtLeast { at_least } => {
                (count >= Some(at_least), format!("at least {at_least}"))
            }
        };
        (!met)
            .then(|| format!("{name} is {}, not {wanted}", found.unwrap_or("not reported".into())))
    })
}
