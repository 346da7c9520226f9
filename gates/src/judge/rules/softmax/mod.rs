//! The softmax rule: an engine's draws have the distribution that the oracle gives.
//!
//! It asks nothing of the random generator but that it is one, so it needs no reference sampler. In
//! BF16 a correct engine's chances differ from the oracle's by enough for a count to show. So the
//! engine's own row must lie within the band, and the draws must follow that row.

#[cfg(test)]
mod tests;

use proofmark_oracles::{TOP, Truth};
use proofmark_protocol::Request;

use super::oracle::{band, usable};
use super::{Cause, Checked, Finding, Judge, fail, guard, guards};
use crate::evidence::{Answer, Draws, Observations};
use crate::plan::{Assertion, TrialId};

const DRAWS: usize = 600;
/// A temperature, a top-k, and how many tokens top-p is set to keep. A pin has only the likeliest
/// tokens, so any temperature but 1 needs a top-k well within them.
const FILTERS: [(f32, Option<u32>, Option<usize>); 5] = [
    (2.0, Some(5), None),
    (0.6, Some(8), None),
    (3.0, Some(8), Some(4)),
    (1.0, None, Some(3)),
    (1.0, None, None),
];
/// All tokens are then equally likely.
const HOT: f32 = 1e9;
const HOT_REQUESTS: usize = 32;
const HOT_TOKENS: usize = 8;
const STEP_BINS: u32 = 4;
/// Pearson's statistic has its distribution only if each bin expects about this many.
const LEAST_EXPECTED: f64 = 10.0;
/// Enough for a bin of their own, also in an engine's row at the edge of its band.
const LEAST_RIVAL_DRAWS: f64 = 3.0 * LEAST_EXPECTED;
/// In standard deviations. A true distribution fails about once in a million times.
const QUANTILE: f64 = 4.75;

#[derive(Clone, Copy)]
pub struct Filter {
    temperature: f32,
    top_k: Option<u32>,
    top_p: Option<f32>,
    /// Of the pinned tokens, if that is not all of the vocabulary.
    kept: Option<usize>,
}

/// The pinned prompt whose next token is drawn.
pub struct Prompt<'t> {
    ids: &'t [u32],
    top_ids: &'t [u32],
    top_logprobs: &'t [f32],
}

impl<'t> Prompt<'t> {
    /// Takes the shortest one that leaves room for the hot requests, and whose next token is in doubt.
    pub fn of(truth: &'t Truth) -> Checked<Self> {
        let all = truth.sequences.iter().enumerate();
        let roomy = all.filter(|(_, sequence)| sequence.output_ids.len() >= HOT_TOKENS);
        let prompts = roomy.map(|(request, sequence)| {
            let (top_ids, top_logprobs) = truth.top(request, 0..1);
            Self { ids: &sequence.prompt_ids, top_ids, top_logprobs }
        });
        prompts.filter(Self::is_in_doubt).min_by_key(|it| it.ids.len()).ok_or_else(|| {
            Finding::Pending(format!(
                "no request suits this rule: give one {HOT_TOKENS} tokens, and a prompt that leaves the first in doubt"
            ))
        })
    }

    /// If nearly every draw were the likeliest token, all would share one bin, and no count could fail.
    fn is_in_doubt(&self) -> bool {
        self.filters(self.top_logprobs).into_iter().all(|filter| {
            let likeliest = chances(self.top_logprobs, filter)[0];
            (1.0 - likeliest) * DRAWS as f64 >= LEAST_RIVAL_DRAWS
        })
    }

    fn request(&self, max_tokens: usize) -> Request {
        let prompt_ids = Some(self.ids.into());
        Request { prompt_ids, max_tokens: Some(max_tokens), ..Request::default() }
    }

    /// Asks for the engine's own row.
    pub fn probe(&self) -> Request {
        Request { probe_ids: vec![self.top_ids.into()], ..self.request(1) }
    }

    /// Each top-p lies halfway through a token's weight, so that no rounding changes what it keeps.
    /// A row that is not whole and finite has no filters.
    pub fn filters(&self, logprobs: &[f32]) -> Vec<Filter> {
        if logprobs.len() != TOP || !logprobs.iter().all(|it| it.is_finite()) {
            return Vec::new();
        }
        let filter = |(temperature, top_k, nucleus): (f32, Option<u32>, Option<usize>)| {
            let kept = top_k.map(|count| count as usize);
            let unfiltered = Filter { temperature, top_k, top_p: None, kept };
            let mut chances = chances(logprobs, unfiltered)[..TOP].to_vec();
            chances.sort_by(|a, b| b.total_cmp(a));
            let top_p = nucleus.map(|count| {
                (chances[..count].iter().sum::<f64>() - chances[count - 1] / 2.0).min(1.0) as f32
            });
            Filter { top_p, kept: nucleus.or(kept), ..unfiltered }
        };
        FILTERS.map(filter).into()
    }

    pub fn first_tokens(&self, Filter { temperature, top_k, top_p, .. }: Filter) -> Vec<Request> {
        let request = Request { temperature: Some(temperature), top_k, top_p, ..self.request(1) };
        (0..DRAWS as u64).map(|seed| Request { seed: Some(seed), ..request.clone() }).collect()
    }

    pub fn hot(&self, seeded: bool) -> Vec<Request> {
        let request = Request { temperature: Some(HOT), ..self.request(HOT_TOKENS) };
        let seeds = (0..HOT_REQUESTS as u64).map(|seed| seeded.then_some(seed));
        seeds.map(|seed| Request { seed, ..request.clone() }).collect()
    }
}

/// Returns the chance of each pinned token, and last that of all the others together.
fn chances(logprobs: &[f32], filter: Filter) -> Vec<f64> {
    let mut falling = logprobs.to_vec();
    falling.sort_by(|a, b| b.total_cmp(a));
    // Tokens that tie with the last one kept are kept too.
    let lowest = filter.kept.map_or(f32::NEG_INFINITY, |count| falling[count - 1]);
    let weigh = |logprob: &f32| match *logprob >= lowest {
        true => (f64::from(*logprob) / f64::from(filter.temperature)).exp(),
        false => 0.0,
    };
    let mut weights = Vec::from_iter(logprobs.iter().map(weigh));
    let others = (1.0 - weights.iter().sum::<f64>()).max(f64::MIN_POSITIVE);
    weights.push(if filter.kept.is_none() { others } else { 0.0 });
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

pub fn check(judge: &Judge, trials: &[TrialId], observations: &Observations) -> Checked<String> {
    let mut worst: f64 = 0.0;
    for name in trials {
        let plan = guards::cases(judge.plan, name)?;
        let pinned = usable(judge, &plan.oracle, &plan.workload)?;
        let bound = band(judge, pinned)?.max();
        let prompt = Prompt::of(&pinned.pin.truth)?;
        let Answer::Draws(draws) = judge.answer(name, observations)? else {
            return Err(Finding::Broken(Cause::Guard, format!("`{name}` made no draws")));
        };
        worst = worst.max(judge_draws(name, &prompt, bound, draws)?);
    }
    let count = trials.len() * FILTERS.len() * DRAWS;
    Ok(format!("{count} first tokens; chi-squared is at most {worst:.2} of its bound"))
}

pub fn is_whole(draws: &Draws) -> bool {
    let logprobs = &draws.logprobs.0;
    logprobs.len() == TOP
        && logprobs.iter().all(|it| it.is_finite())
        && draws.first_tokens.iter().map(Vec::len).eq([DRAWS; FILTERS.len()])
        && draws.hot.iter().map(Vec::len).eq([HOT_TOKENS; HOT_REQUESTS])
}

/// Returns the largest share of its bound that a statistic reached.
fn judge_draws(name: &TrialId, prompt: &Prompt, bound_nats: f64, draws: &Draws) -> Checked<f64> {
    let wrong = |what: String| {
        Finding::Broken(Cause::Assertion(Assertion::WrongDistribution), format!("`{name}`: {what}"))
    };
    let logprobs = &draws.logprobs.0;
    let filters = prompt.filters(logprobs);
    guard(is_whole(draws), || format!("`{name}` lacks some tokens or log-probabilities"))?;
    let errors = logprobs.iter().zip(prompt.top_logprobs).map(|(a, b)| f64::from((a - b).abs()));
    let error = errors.fold(0.0, f64::max);
    if error > bound_nats {
        let what = format!("its row is off by {error:.3} nat, and the band is {bound_nats:.3}");
        return fail(Assertion::OutOfBand, format!("`{name}`: {what}"));
    }

    let mut worst: f64 = 0.0;
    for (filter, tokens) in filters.iter().zip(&draws.first_tokens) {
        let rank = |token: &u32| prompt.top_ids.iter().position(|id| id == token).unwrap_or(TOP);
        let share = fit(&chances(logprobs, *filter), tokens.iter().map(rank));
        worst = worst.max(share.map_err(|why| wrong(format!("at {filter}, {why}")))?);
    }
    // A draw that does not change with the position makes every step 0.
    let pairs = draws.hot.iter().flat_map(|tokens| tokens.windows(2));
    let steps = pairs.map(|pair| (pair[1].wrapping_sub(pair[0]) % STEP_BINS) as usize);
    let share = fit(&[1.0 / f64::from(STEP_BINS); STEP_BINS as usize], steps);
    let dependent = |why| wrong(format!("a hot token depends on the one before it: {why}"));
    worst = worst.max(share.map_err(dependent)?);
    match draws.distinct_unseeded {
        HOT_REQUESTS => Ok(worst),
        count => Err(wrong(format!("{HOT_REQUESTS} requests without a seed gave {count} outputs"))),
    }
}

/// Pearson's test. Returns the statistic as a share of its bound, or why the draws fail.
fn fit(chances: &[f64], bins: impl Iterator<Item = usize>) -> Result<f64, String> {
    let mut counts = vec![0.0; chances.len()];
    bins.for_each(|bin| counts[bin] += 1.0);
    let total: f64 = counts.iter().sum();
    let mut cells = Vec::from_iter(chances.iter().map(|chance| chance * total).zip(counts));
    let strays: f64 = cells.iter().filter(|(expected, _)| *expected == 0.0).map(|it| it.1).sum();
    if strays > 0.0 {
        return Err(format!("{strays} draws are of tokens that the filters leave out"));
    }
    cells.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut pooled: Vec<(f64, f64)> = Vec::new();
    for (expected, count) in cells {
        match pooled.last_mut().filter(|last| last.0 < LEAST_EXPECTED) {
            Some(last) => *last = (last.0 + expected, last.1 + count),
            None => pooled.push((expected, count)),
        }
    }
    let terms = pooled.iter().map(|(expected, count)| (count - expected).powi(2) / expected);
    let statistic: f64 = terms.sum();
    // Wilson and Hilferty's approximation of the quantile.
    let freedom = (pooled.len() as f64 - 1.0).max(1.0);
    let variance = 2.0 / (9.0 * freedom);
    let bound = freedom * (1.0 - variance + QUANTILE * variance.sqrt()).powi(3);
    match statistic <= bound {
        true => Ok(statistic / bound),
        false => Err(format!("chi-squared is {statistic:.1}, and its bound {bound:.1}")),
    }
}

impl std::fmt::Display for Filter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "temperature {}", self.temperature)?;
        self.top_k.iter().try_for_each(|top_k| write!(f, " with top-k {top_k}"))?;
        self.top_p.iter().try_for_each(|top_p| write!(f, " with top-p {top_p:.3}"))
    }
}
