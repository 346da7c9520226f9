//! Runs the cases that a rule makes. Later ones follow from the answers to the first.

use std::collections::BTreeSet;

use proofmark_protocol::{Completion, Hello, Job, Problem, Request, capability};

use super::adapters::CaseJob;
use super::lab::Lab;
use super::session::Session;
use crate::evidence::{Answer, CaseAnswer, Draws, Stop};
use crate::judge::rules::generation::Generations;
use crate::judge::rules::softmax::Prompt;
use crate::judge::rules::text::Texts;
use crate::judge::rules::{Finding, usable};
use crate::plan::{Case, CasePlan, Rule, Trial, Workload};

impl Lab<'_> {
    pub(super) fn cases(
        &self,
        session: &mut Session,
        trial: &Trial,
        plan: &CasePlan,
        hello: &Hello,
    ) -> Result<Answer, Stop> {
        let judge = self.judge();
        let unready = |finding: Finding| Stop::Reported(Problem::absent(finding.detail()));
        let mut ask = |workload: &Workload, cases: Vec<Case>| {
            let job = CaseJob { workload: workload.clone(), cases, concurrency: plan.concurrency };
            let answers = match trial.served {
                true => session.run_cases(&job)?,
                false => over_protocol(session, &job)?,
            };
            Ok::<_, Stop>(Vec::from_iter(job.cases.into_iter().zip(answers)))
        };
        let answer = if plan.rule == Rule::Generation {
            let generations = Generations::of(&judge, plan).map_err(unready)?;
            Answer::Cases(ask(generations.workload, generations.cases())?)
        } else if plan.rule == Rule::Softmax {
            let pinned = usable(&judge, &plan.oracle, &plan.workload).map_err(unready)?;
            let prompt = Prompt::of(&pinned.pin.truth).map_err(unready)?;
            Answer::Draws(draws(session, &prompt, plan.concurrency)?)
        } else {
            let texts = Texts::of(&judge, trial, plan).map_err(unready)?;
            let mut answered = ask(texts.workload, texts.unstopped())?;
            let mut variations = texts.variations(&answered);
            if !hello.capabilities.contains(capability::TEACHER_FORCING) {
                variations.retain(|case| case.forced_ids.is_none() && case.probe_ids.is_empty());
            }
            answered.extend(ask(texts.workload, variations)?);
            Answer::Cases(answered)
        };
        session.close().map(|()| answer)
    }
}

/// Returns one completion for each request, in their order.
fn run(session: &mut Session, job: Job) -> Result<Vec<Completion>, Stop> {
    let completions = session.run(&job)?.0.completions;
    match completions.iter().map(|completion| completion.index).eq(0..job.requests.len()) {
        true => Ok(completions),
        false => Err(Stop::Crashed("it did not answer each request once".into())),
    }
}

/// A job either ignores end tokens or does not, so each stretch of like cases is one job.
fn over_protocol(session: &mut Session, job: &CaseJob) -> Result<Vec<CaseAnswer>, Stop> {
    let Workload { requests, .. } = &job.workload;
    let request = |case: &Case| Request {
        max_tokens: Some(case.max_tokens),
        forced_ids: case.forced_ids.clone(),
        probe_ids: case.probe_ids.iter().map(|token| vec![*token]).collect(),
        ..requests[case.request].clone()
    };
    let mut answers = Vec::new();
    for cases in job.cases.chunk_by(|a, b| a.ignore_eos == b.ignore_eos) {
        let job = Job {
            requests: cases.iter().map(request).collect(),
            concurrency: job.concurrency,
            ignore_eos: cases[0].ignore_eos,
            ..Job::default()
        };
        answers.extend(run(session, job)?.into_iter().map(CaseAnswer::from));
    }
    Ok(answers)
}

fn draws(session: &mut Session, prompt: &Prompt, concurrency: usize) -> Result<Draws, Stop> {
    let mut ask = |requests: Vec<Request>| {
        run(session, Job { requests, concurrency, ignore_eos: true, ..Job::default() })
    };
    let outputs = |all: Vec<Completion>| all.into_iter().map(|completion| completion.output_ids);
    let logprobs = ask(vec![prompt.probe()])?.remove(0).probes;
    let mut first_tokens = Vec::new();
    for filter in prompt.filters(&logprobs.0) {
        first_tokens.push(outputs(ask(prompt.first_tokens(filter))?).flatten().collect());
    }
    Ok(Draws {
        logprobs,
        first_tokens,
        hot: outputs(ask(prompt.hot(true))?).collect(),
        distinct_unseeded: BTreeSet::from_iter(outputs(ask(prompt.hot(false))?)).len(),
    })
}
