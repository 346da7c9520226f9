//! What of a pin an engine can be compared with. A server that knows tokens by their text lists
//! few of them, and cannot name some at all.

use std::collections::BTreeSet;

use proofmark_oracles::{Band, Deviation, Rerun, TOP, Truth, View};
use proofmark_protocol::Completion;

use super::oracle::{band, pinned};
use super::{Cause, Checked, Finding, Judge, guards};
use crate::evidence::{NAMELESS_TOKEN, Observations};
use crate::messages::quote;
use crate::plan::TrialId;

/// The setting in which the `openai` adapter says how many tokens the server lists at a position.
pub const LISTED_TOKENS: &str = "top-logprobs";

pub struct Sight<'p> {
    pub truth: &'p Truth,
    pub view: View,
    /// From the oracle's own runs, in that view.
    pub band: Band,
}

impl<'p> Sight<'p> {
    pub fn of(judge: &Judge<'p>, name: &TrialId, observations: &Observations) -> Checked<Self> {
        let pinned = pinned(judge, name)?;
        let truth = &pinned.pin.truth;
        let whole = band(judge, pinned)?;
        if !judge.plan.engine(guards::trial(judge.plan, name)?).speaks_text() {
            return Ok(Self { truth, view: View::WHOLE, band: whole });
        }
        let capture = format!("`{} oracle capture {}`", judge.command, quote(&judge.plan.spec));
        let names = pinned.names.as_ref().ok_or_else(|| {
            Finding::Pending(format!("the pin lacks the text of its tokens: run {capture}"))
        })?;
        // Until the server has said, the band is that of all that the pin has.
        let listed = observations.hello(name).and_then(|it| it.settings.get(LISTED_TOKENS));
        let Some(ranks) = listed.and_then(|count| count.parse().ok()) else {
            return Ok(Self { truth, view: View::WHOLE, band: whole });
        };
        let view = View { ranks, hidden: names.nameless() };
        let calibration = (pinned.pin.calibrate_for(&view))
            .map_err(|why| Finding::Broken(Cause::Guard, why.to_string()))?;
        match calibration.objections.first() {
            None => Ok(Self { truth, view, band: calibration.band }),
            Some(why) => Err(Finding::Pending(format!(
                "the server lists {ranks} tokens, whose band is unsound, since {why}: add prompts, and run {capture}"
            ))),
        }
    }

    /// Returns how many of the oracle's output tokens come before the first of the `hidden` ones.
    pub fn reach(&self, request: usize, hidden: &BTreeSet<u32>) -> usize {
        let output = self.truth.sequences.get(request).into_iter().flat_map(|it| &it.output_ids);
        output.take_while(|id| !hidden.contains(id)).count()
    }

    /// A token with no name counts as the likeliest such token at its position.
    pub fn choice(&self, request: usize, position: usize, token: u32) -> u32 {
        let (ids, _) = self.truth.top(request, position..position + 1);
        let likeliest = ids.iter().find(|id| self.view.hidden.contains(id));
        likeliest.filter(|_| token == NAMELESS_TOKEN).copied().unwrap_or(token)
    }

    /// Returns how many positions had the oracle's context, if the choice at the last was at worst a
    /// near-tie. The comparison ends where the oracle takes one of the `hidden` tokens.
    pub fn near_tie(
        &self,
        request: usize,
        completion: &Completion,
        hidden: &BTreeSet<u32>,
    ) -> Result<usize, String> {
        let ours = &completion.output_ids;
        let theirs = &self.truth.sequences[request].output_ids[..self.reach(request, hidden)];
        let Some(at) = ours.iter().zip(theirs).position(|(a, b)| a != b) else {
            return Ok(ours.len().min(theirs.len()));
        };
        let gap = self.truth.gap(request, at, self.choice(request, at, ours[at]));
        let why = format!(
            "request {} leaves the oracle's tokens at position {at}, by {gap:.3} nat, which is no near-tie",
            completion.index
        );
        if self.band.admits_gap(gap) { Ok(at + 1) } else { Err(why) }
    }

    /// Takes, for each request, the engine's choices at its first positions, and its probes.
    pub fn deviation<'a>(
        &self,
        name: &TrialId,
        requests: impl Iterator<Item = (&'a [u32], &'a [f32])>,
    ) -> Checked<Deviation> {
        let mut shared = Truth::default();
        let mut run = Rerun::default();
        for (request, (choices, probes)) in requests.enumerate() {
            let (ids, logprobs) = self.truth.top(request, 0..choices.len());
            shared.top_ids.extend(ids);
            shared.top_logprobs.0.extend(logprobs);
            run.logprobs.0.extend(probes.iter().take(choices.len() * TOP));
            run.choices.extend((0..).zip(choices).map(|(at, id)| self.choice(request, at, *id)));
        }
        let incomplete =
            || Finding::Broken(Cause::Guard, format!("`{name}` lacks some log-probabilities"));
        shared.deviation_for(&run, &self.view).ok_or_else(incomplete)
    }

    /// Returns the band, and how many tokens it is for if that is not all of them.
    pub fn describe(&self) -> String {
        match self.view.ranks {
            TOP => format!("band {}", self.band),
            ranks => format!("band of the top {ranks}: {}", self.band),
        }
    }
}
