//! Faults for an engine whose source is not at hand: edits of the replies that it gave.

use proofmark_oracles::TOP;

use super::{Fate, Outcome};
use crate::evidence::{Answer, JobAnswer, NAMELESS_TOKEN, Observations};
use crate::judge::rules::{Cause, Finding, Judge, Sight};
use crate::plan::{Claim, Corruption};

fn shift<T>(row: &mut [T], by: usize) {
    row.rotate_left(by.min(row.len()));
}

impl Corruption {
    pub fn id(self) -> &'static str {
        match self {
            Self::SwappedToken => "corruption:swapped-token",
            Self::ShiftedRow => "corruption:shifted-row",
            Self::DroppedRequest => "corruption:dropped-request",
        }
    }

    pub fn fault(self) -> &'static str {
        match self {
            Self::SwappedToken => "The first choice in the engine's replies is another token.",
            Self::ShiftedRow => "Each request's results lie one position early in the replies.",
            Self::DroppedRequest => "The last request's answer is taken out of the replies.",
        }
    }

    /// Forced tokens are no result of the engine's, and stay.
    /// `seen` says whether the check looks at a request's first token.
    fn apply(
        self,
        answer: &mut JobAnswer,
        forced: bool,
        swap: fn(u32) -> u32,
        seen: &dyn Fn(usize) -> bool,
    ) {
        let first =
            answer.completions.iter().position(|c| !c.output_ids.is_empty() && seen(c.index));
        for (index, c) in answer.completions.iter_mut().enumerate() {
            let choices = if forced { &mut c.top_ids } else { &mut c.output_ids };
            match self {
                Self::SwappedToken if Some(index) == first => {
                    choices.iter_mut().take(1).for_each(|token| *token = swap(*token));
                }
                Self::ShiftedRow => {
                    let ending = usize::from(choices.last() == Some(&NAMELESS_TOKEN));
                    let made = choices.len() - ending;
                    shift(&mut choices[..made], 1);
                    shift(&mut c.logprobs, 1);
                    shift(&mut c.digests, 1);
                    shift(&mut c.probes.0, TOP);
                }
                Self::SwappedToken | Self::DroppedRequest => {}
            }
        }
        if self == Self::DroppedRequest {
            answer.completions.pop();
        }
    }

    /// For the answers to a rule's own cases.
    fn apply_to_cases(self, answer: &mut Answer) {
        match (answer, self) {
            (Answer::Cases(answered), Self::DroppedRequest) => {
                drop(answered.drain(..1.min(answered.len())))
            }
            (Answer::Cases(answered), _) => {
                let outputs = answered.iter_mut().map(|(_, answer)| &mut answer.output_ids);
                match self {
                    Self::ShiftedRow => outputs.for_each(|ids| shift(ids, 1)),
                    _ => outputs.flatten().take(1).for_each(|token| *token ^= 1),
                }
            }
            (Answer::Draws(draws), Self::DroppedRequest) => drop(draws.hot.pop()),
            (Answer::Draws(draws), Self::ShiftedRow) => shift(&mut draws.logprobs.0, 1),
            // Any one draw might be a neighbour of the right token.
            (Answer::Draws(draws), Self::SwappedToken) => {
                draws.first_tokens.iter_mut().flatten().take(1).for_each(|token| *token = u32::MAX);
            }
            _ => {}
        }
    }

    /// What the claim's check makes of its last run, corrupted.
    pub fn finding(self, judge: &Judge, claim: &Claim, observations: &Observations) -> Finding {
        let sight = claim.trials.last().and_then(|name| Sight::of(judge, name, observations).ok());
        let seen = |request| sight.as_ref().is_none_or(|it| it.reach(request, &it.view.hidden) > 0);
        let mut observations = observations.clone();
        if let Some(name) = claim.trials.last()
            && let Some(Ok(Answer::Job(answer))) =
                observations.trials.get_mut(name).map(|t| &mut t.outcome)
        {
            let load = judge.plan.trials.get(name).and_then(|trial| trial.load());
            // A neighbour may be a near-tie, and no spec can choose another corruption for an added claim.
            let allows_ties = claim.added && load.is_some_and(|load| load.free);
            let swap: fn(u32) -> u32 = if allows_ties { |_| u32::MAX } else { |token| token ^ 1 };
            self.apply(
                answer,
                load.is_some_and(|load| load.oracle.is_some() && !load.free),
                swap,
                &seen,
            );
        }
        let last = claim.trials.last().and_then(|name| observations.trials.get_mut(name));
        last.into_iter().flat_map(|seen| &mut seen.outcome).for_each(|it| self.apply_to_cases(it));
        judge.check(claim, &observations)
    }

    pub fn fate(self, judge: &Judge, claim: &Claim, observations: &Observations) -> Fate {
        let finding = self.finding(judge, claim, observations);
        let outcome = match (&finding, self) {
            (Finding::Broken(Cause::Assertion(_), _), _)
            | (Finding::Broken(Cause::Guard, _), Self::DroppedRequest) => Outcome::Killed,
            (Finding::Broken(..), _) => Outcome::KilledByAnother,
            _ => Outcome::Survived,
        };
        Fate { outcome, satisfies: outcome == Outcome::Killed, detail: finding.detail() }
    }
}

#[cfg(test)]
mod tests {
    use proofmark_protocol::Floats;

    use super::*;
    use crate::evidence::{CaseAnswer, Draws, Status};
    use crate::judge::fixtures::{answer, claimed};
    use crate::plan::{Adapter, Compare, Role, Rule};

    /// Returns each corruption's id and what the check made of it, for a comparator's trials.
    fn fates(rule: Rule, trials: &[&str]) -> Vec<String> {
        let mut evidence = claimed(rule, trials);
        trials.iter().for_each(|trial| evidence.install(trial, "x", Adapter::Protocol));
        evidence.plan.claims[0].corruptions =
            vec![Corruption::SwappedToken, Corruption::ShiftedRow, Corruption::DroppedRequest];
        let fates = evidence.verdicts().remove(0).mutants;
        fates.iter().map(|(id, fate)| format!("{id} {}: {}", fate.outcome, fate.detail)).collect()
    }

    #[test]
    fn each_corruption_edits_the_last_trial_in_its_own_way() {
        assert_eq!(
            fates(Rule::Exact(Compare::Tokens), &["a", "b"]),
            [
                "corruption:dropped-request killed: `b` has 2 requests, and the answers are to [0]",
                "corruption:shifted-row killed: `a` and `b`, request 0: tokens 0 and 100 at position 0",
                "corruption:swapped-token killed: `a` and `b`, request 0: tokens 0 and 1 at position 0",
            ]
        );
    }

    #[test]
    fn a_forced_trial_keeps_its_tokens_and_has_its_choices_edited() {
        let forced = fates(Rule::Distributional, &["a (forced by o)"]);
        assert!(forced[1].contains("killed: ") && forced[2].contains("gap inf"), "{forced:?}");
        let free = fates(Rule::Prefix { least_positions: 1 }, &["a (free beside o)"]);
        assert!(free[2].contains("killed: `a (free beside o)`: request 0 leaves"), "{free:?}");
    }

    #[test]
    fn only_a_dropped_request_is_killed_by_a_guard() {
        let mut evidence = claimed(Rule::Exact(Compare::Tokens), &["a", "b"]);
        evidence.answer_mut("a").completions.clear();
        let claim = &evidence.plan.claims[0];
        let fate = Corruption::ShiftedRow.fate(&evidence.judge(), claim, &evidence.shipped);
        assert_eq!((fate.outcome, fate.satisfies), (Outcome::KilledByAnother, false));
    }

    #[test]
    fn a_swap_changes_one_token_and_no_other() {
        let mut answer = answer(&Role::Free, 2);
        Corruption::SwappedToken.apply(&mut answer, false, |token| token + 1, &|_| true);
        let outputs = Vec::from_iter(answer.completions.iter().map(|it| &it.output_ids[..2]));
        assert_eq!(outputs, [[1, 100], [1000, 1100]]);
    }

    #[test]
    fn an_odd_token_is_swapped_too_and_only_an_added_claim_gets_no_neighbour() {
        let mut evidence = claimed(Rule::Exact(Compare::Tokens), &["a", "b"]);
        ["a", "b"].iter().for_each(|run| evidence.completion_mut(run, 0).output_ids[0] = 7);
        evidence.plan.claims[0].added = true;
        let claim = &evidence.plan.claims[0];
        let found = Corruption::SwappedToken.finding(&evidence.judge(), claim, &evidence.shipped);
        assert!(found.detail().contains("tokens 7 and 6"), "{}", found.detail());

        let odd = CaseAnswer { output_ids: vec![7, 7], ..CaseAnswer::default() };
        let mut answer = Answer::Cases(vec![(Default::default(), odd)]);
        Corruption::SwappedToken.apply_to_cases(&mut answer);
        let Answer::Cases(answered) = answer else { panic!() };
        assert_eq!(answered[0].1.output_ids, [6, 7]);
    }

    #[test]
    fn each_corruption_describes_its_own_fault() {
        assert!(Corruption::SwappedToken.fault().contains("another token"));
        assert!(Corruption::ShiftedRow.fault().contains("one position early"));
        assert!(Corruption::DroppedRequest.fault().contains("taken out"));
    }

    #[test]
    fn each_corruption_edits_draws_in_its_own_way() {
        for (corruption, wanted) in [
            (Corruption::SwappedToken, "[-1.0, -2.0] [[4294967295, 4]] [[5], [6]]"),
            (Corruption::ShiftedRow, "[-2.0, -1.0] [[3, 4]] [[5], [6]]"),
            (Corruption::DroppedRequest, "[-1.0, -2.0] [[3, 4]] [[5]]"),
        ] {
            let mut answer = Answer::Draws(Draws {
                logprobs: Floats(vec![-1.0, -2.0]),
                first_tokens: vec![vec![3, 4]],
                hot: vec![vec![5], vec![6]],
                distinct_unseeded: 2,
            });
            corruption.apply_to_cases(&mut answer);
            let Answer::Draws(Draws { logprobs, first_tokens, hot, .. }) = answer else { panic!() };
            assert_eq!(format!("{:?} {first_tokens:?} {hot:?}", logprobs.0), wanted);
        }
    }

    #[test]
    fn a_corruption_does_not_stand_in_for_a_mutant_that_could_be_built() {
        let mut evidence = claimed(Rule::Exact(Compare::Tokens), &["a", "b"]);
        evidence.plan.claims[0].corruptions = vec![Corruption::SwappedToken];
        let verdict = evidence.verdicts().remove(0);
        assert_eq!(
            (verdict.status, &*verdict.detail),
            (Status::Fail, "no mutant shows that this check can fail")
        );
    }
}
