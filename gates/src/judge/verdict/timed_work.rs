//! Whether what will be timed is what was checked.
//!
//! The compiler has made sure that claims reach every arm. The lengths of prompts are known only
//! once a tokenizer has seen them, so they are judged here.

use proofmark_protocol::{Completion, FinishReason, Request, capability};

use crate::evidence::{Evidence, JobAnswer};
use crate::judge::rules::{Asked, Checked, Finding, Sight, pinned, switches};
use crate::plan::{Plan, Role, Safeguard, Transport, TrialId, Witness, is_sampled};

/// The longest prompt of some work, and its longest prompt and output together, in tokens.
#[derive(Clone, Copy, Default)]
struct Reach {
    prompt: usize,
    context: usize,
}

impl Reach {
    /// Takes the lengths of each request's prompt and output.
    fn of(lengths: impl Iterator<Item = (usize, usize)>) -> Self {
        lengths.fold(Self::default(), |reach, (prompt, output)| Self {
            prompt: reach.prompt.max(prompt),
            context: reach.context.max(prompt + output),
        })
    }
}

/// An arm's longest timed context, and the longest at which it was compared with an oracle.
struct Contexts {
    timed: usize,
    compared: usize,
}

fn pending<T>(why: String) -> Checked<T> {
    Err(Finding::Pending(why))
}

/// Returns what was found of every arm, or nothing for a plan that times none.
pub fn check(evidence: &Evidence) -> Option<Checked<String>> {
    let plan = &evidence.plan;
    let judge_all = || {
        let mut checked = Vec::new();
        for bench in &plan.benches {
            let arms = [&bench.baseline, &bench.candidate];
            for arm in arms {
                checked.push(tied(evidence, arm, Asked::of(plan, arm)?.requests)?);
            }
            gated_as_switched(evidence, arms, Some(&bench.witness))?;
        }
        for accept in plan.accept.iter() {
            for arm in accept.arms() {
                for workload in accept.timed_workloads() {
                    checked.push(tied(evidence, arm, &plan.workloads[workload].requests)?);
                }
            }
            for obligation in &accept.against {
                let arms = [&accept.candidate, &obligation.arm];
                switchable(evidence, arms, obligation.witness.as_ref())?;
                one_transport(&evidence.plan, arms)?;
                gated_as_switched(evidence, arms, obligation.witness.as_ref())?;
            }
        }
        let timed = checked.iter().map(|it| it.timed).max().unwrap_or(0);
        let short = checked.iter().filter(|it| it.compared < it.timed).map(|it| it.compared).min();
        Ok(match short {
            None => format!("an oracle has checked every arm, to a context of {timed} tokens"),
            Some(compared) => format!(
                "an oracle has checked every arm, to a context of {compared} of the {timed} tokens that are timed"
            ),
        })
    };
    (!plan.benches.is_empty() || plan.accept.is_some()).then(judge_all)
}

/// Two arms of one engine must say how they differ, and a witness must be there to show it.
fn switchable(evidence: &Evidence, arms: [&TrialId; 2], witness: Option<&Witness>) -> Checked<()> {
    let plan = &evidence.plan;
    let [first, second] = arms.map(|arm| plan.engine(&plan.trials[arm]));
    let names = format!("`{}` and `{}`", arms[0].name, arms[1].name);
    let has_counter = matches!(witness, Some(Witness::Counter(_)));
    if has_counter && [first, second].iter().any(|engine| engine.transport == Transport::Http) {
        return pending(format!(
            "a server reports no counter, so nothing shows that {names} differ as declared: name a `metric` or a `log` line"
        ));
    } else if witness.is_none() && (first.name, first.transport) == (second.name, second.transport)
    {
        return pending(format!("{names} are one engine: name their `switches` and a `counter`"));
    }
    let set_up = |arm| {
        let trial = &plan.trials[arm];
        (evidence.shipped.hello(arm).map(|hello| &hello.settings), &trial.environment, &trial.flags)
    };
    if first.name == second.name && witness.is_none() && set_up(arms[0]) != set_up(arms[1]) {
        return pending(format!(
            "{names} are one engine over two transports: give both the same settings and environment"
        ));
    }
    Ok(())
}

/// A path may be taken only where no log-probabilities are asked for. The prefix rule would then
/// have checked the other path in both arms, and no exact comparison ties the timed one to it.
fn gated_as_switched(
    evidence: &Evidence,
    arms: [&TrialId; 2],
    witness: Option<&Witness>,
) -> Checked<()> {
    let witness = witness.filter(|_| arms.iter().any(|arm| arm.role != Role::Free));
    let (Some(witness), [Some(first), Some(second)]) =
        (witness, arms.map(|arm| evidence.shipped.job(arm)))
    else {
        return Ok(());
    };
    switches::took_effect(witness, [&first.summary, &second.summary]).or_else(|finding| {
        pending(format!(
            "in the gate, {}: see that the witness is spelt as the engine gives it, and that the switch \
             works while log-probabilities are asked for",
            finding.detail()
        ))
    })
}

/// HTTP costs a server time that a pipe does not cost the candidate.
fn one_transport(plan: &Plan, arms: [&TrialId; 2]) -> Checked<()> {
    let [candidate, other] = arms.map(|arm| plan.engine(&plan.trials[arm]));
    let is_favoured =
        (candidate.transport, other.transport) == (Transport::Protocol, Transport::Http);
    if is_favoured && candidate.name != other.name && plan.has(Safeguard::OneTransport) {
        return pending(format!(
            "`{}` would be timed over a pipe, and `{}` over HTTP: make the candidate a run with `served = true`",
            arms[0].name, arms[1].name
        ));
    }
    Ok(())
}

/// A server that speaks text must stream, and cannot be made to go on past an end token.
fn can_be_timed_by_text(evidence: &Evidence, arm: &TrialId, gated: &JobAnswer) -> Checked<()> {
    let name = &arm.name;
    let hello = evidence.shipped.hello(arm);
    if !hello.is_some_and(|hello| hello.capabilities.contains(capability::TOKEN_STREAM)) {
        return pending(format!(
            "`{name}` does not stream its tokens with their log-probabilities, so it cannot be timed: make it do so"
        ));
    }
    match gated.completions.iter().find(|it| it.finish_reason == FinishReason::Stop) {
        None => Ok(()),
        Some(Completion { index, output_ids, .. }) => pending(format!(
            "`{name}` ends request {index} at token {}, and a timed request must run to its length: \
             replace that prompt, lower its `max_tokens`, or give the server `fields` that make it go on",
            output_ids.len()
        )),
    }
}

/// Returns how far the prefix rule compared an arm, which must be past its longest timed prompt.
fn compared_by_prefix(
    evidence: &Evidence,
    arm: &TrialId,
    gated: &JobAnswer,
    wanted: Reach,
) -> Checked<usize> {
    let sight = Sight::of(&evidence.judge(), arm, &evidence.shipped)?;
    let sequences = gated.completions.iter().zip(&sight.truth.sequences).enumerate();
    let lengths = sequences.filter_map(|(request, (completion, sequence))| {
        let count = sight.near_tie(request, completion, &sight.view.hidden).ok()?;
        (count > 0).then_some((sequence.prompt_ids.len(), count))
    });
    let seen = Reach::of(lengths);
    if seen.prompt < wanted.prompt {
        return pending(format!(
            "`{}` is timed on a prompt of {} tokens, and was compared with the oracle only behind one of {}: \
             replace the longest prompt with one whose answer starts with an ordinary token",
            arm.name, wanted.prompt, seen.prompt
        ));
    }
    Ok(seen.context)
}

/// Fails unless an oracle has checked the arm on work of the timed kind.
fn tied(evidence: &Evidence, arm: &TrialId, timed: &[Request]) -> Checked<Contexts> {
    let plan = &evidence.plan;
    let name = &arm.name;
    let gated = evidence.shipped.job(arm).ok_or_else(|| Finding::Unobserved(arm.clone()))?;
    let Asked { workload, engine, .. } = Asked::of(plan, arm)?;
    if engine.speaks_text() {
        can_be_timed_by_text(evidence, arm, gated)?;
    }
    let lengths = timed.iter().map(|request| {
        let completion = gated.completions.get(workload.covering(request)?)?;
        Some((completion.prompt_ids.len(), request.max_tokens?))
    });
    let Some(lengths) = lengths.collect::<Option<Vec<_>>>() else {
        return pending(format!(
            "`{name}` did not answer every timed prompt: see the claims above"
        ));
    };
    let wanted = Reach::of(lengths.into_iter());
    // Under the prefix rule, the timed prompts are the pin's own.
    if arm.role != Role::Free {
        if timed.iter().any(is_sampled) {
            return pending(format!(
                "`{name}` samples, and the prefix rule sees only greedy tokens: check it by the distributional rule"
            ));
        }
        let compared = compared_by_prefix(evidence, arm, gated, wanted)?;
        return Ok(Contexts { timed: wanted.context, compared });
    }
    let claims = plan.checked();
    let mut ties = claims.ties(name);
    // A fault of wide batches would be in the free trial, and in no forced one.
    ties.retain(|tie| claims.concurrency(&tie.free) <= claims.concurrency(tie.forced));
    if ties.is_empty() {
        return pending(format!(
            "`{name}` is tied to an oracle only at a lower concurrency: compare it exactly with a run of that concurrency"
        ));
    }
    let mut seen = Reach::default();
    for tie in ties {
        let sequences = &pinned(&evidence.judge(), tie.forced)?.pin.truth.sequences;
        let reach =
            Reach::of(sequences.iter().map(|it| (it.prompt_ids.len(), it.output_ids.len())));
        seen = Reach {
            prompt: seen.prompt.max(reach.prompt),
            context: seen.context.max(reach.context),
        };
    }
    if seen.prompt < wanted.prompt || seen.context < wanted.context {
        return pending(format!(
            "`{name}` is timed on prompts of {} tokens and contexts of {}, and its oracle saw {} and {}: \
             add an oracle for {} with a distributional claim, and run `{} oracle capture {}`",
            wanted.prompt,
            wanted.context,
            seen.prompt,
            seen.context,
            workload.path,
            evidence.command,
            crate::messages::quote(&plan.spec)
        ));
    }
    Ok(Contexts { timed: wanted.context, compared: wanted.context })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::evidence::Status;
    use crate::judge::fixtures::Wanted::{Holds, Pending};
    use crate::judge::fixtures::{Case, claimed, id, token};
    use crate::judge::rules::LISTED_TOKENS;
    use crate::plan::{Adapter, Claims, Compare, Corruption, Rule, Work};

    /// Times `a` and `b` on the workload `timed`. Only `checked` has met the oracle, on `w`.
    fn bench() -> Evidence {
        let mut evidence = claimed(Rule::Distributional, &["checked (forced by o)"]);
        evidence.add_claim(Rule::Exact(Compare::Tokens), &["a", "b"]);
        let timed = evidence.workload_mut().clone();
        evidence.plan.workloads.insert("timed".into(), timed);
        for arm in ["a", "b"] {
            let Work::Job(job) = &mut evidence.trial_mut(arm).work else { unreachable!() };
            job.workload = "timed".into();
        }
        evidence.trial_mut("b").settings.insert("graph".into(), "on".into());
        let bench = json!({"id": "", "baseline": "a", "candidate": "b", "switches": [], "counter": "", "pairs": 6});
        evidence.plan.benches.push(serde_json::from_value(bench).unwrap());
        evidence
    }

    /// Times two comparators that the prefix rule has checked.
    fn acceptance() -> Evidence {
        let arms = ["a (free beside o)", "b (free beside o)"];
        let mut evidence = claimed(Rule::Prefix { least_positions: 1 }, &arms);
        evidence.install(arms[0], "x", Adapter::Protocol);
        evidence.install(arms[1], "y", Adapter::Protocol);
        let against = json!([{"arm": arms[1], "at_least": [1], "metrics": [], "switches": []}]);
        let accept = json!({"workload": "w", "concurrencies": [2], "pairs": 6, "candidate": arms[0], "against": against});
        evidence.plan.accept = serde_json::from_value(accept).unwrap();
        evidence
    }

    #[test]
    fn an_arm_is_qualified_by_its_tie_or_else_by_its_own_prefix_claim() {
        let qualifying = |evidence: &Evidence, run| {
            let plan = &evidence.plan;
            Claims { claims: &plan.claims, trials: &plan.trials }.qualifying(run)
        };
        assert_eq!(qualifying(&bench(), "b"), Some(id("b")));
        assert_eq!(qualifying(&bench(), "unlinked"), None);
        assert_eq!(qualifying(&acceptance(), "b"), Some(id("b (free beside o)")));
    }

    #[track_caller]
    fn judged(healthy: fn() -> Evidence, cases: &[Case]) {
        for (edit, wanted) in cases {
            let mut evidence = healthy();
            edit(&mut evidence);
            wanted
                .assert(&check(&evidence).unwrap().map_or_else(|finding| finding, Finding::Holds));
        }
    }

    fn time(evidence: &mut Evidence, prompt: usize, output: usize) {
        evidence.completion_mut("b", 0).prompt_ids = vec![7; prompt];
        evidence.plan.workloads.get_mut("timed").unwrap().requests[0].max_tokens = Some(output);
    }

    fn name_a_counter(evidence: &mut Evidence) {
        evidence.plan.accept.as_mut().unwrap().against[0].witness =
            Some(Witness::Counter("fast".into()));
        evidence.answer_mut(ARMS[0]).summary.counters.insert("fast".into(), 1);
    }

    #[test]
    fn the_oracle_must_have_seen_as_long_a_prompt_and_as_long_a_context() {
        judged(
            bench,
            &[
                (|_| {}, Holds("to a context of 6 tokens")),
                (|e| time(e, 1, 5), Holds("to a context of 6 tokens")),
                (
                    |e| time(e, 1, 6),
                    Pending(
                        "`a` is timed on prompts of 2 tokens and contexts of 7, and its oracle saw 2 and 6",
                    ),
                ),
                (
                    |e| time(e, 3, 1),
                    Pending("`b` is timed on prompts of 3 tokens and contexts of 6"),
                ),
                (|e| e.oracles.clear(), Pending("is not captured")),
                (
                    |e| drop(e.answer_mut("b").completions.pop()),
                    Pending("`b` did not answer every timed prompt"),
                ),
                (|e| drop(e.shipped.trials.remove(&id("b"))), Pending("the trial `b` was not run")),
            ],
        );
    }

    #[test]
    fn an_arm_that_is_wider_than_the_oracles_run_needs_a_narrow_twin() {
        fn narrow_oracle() -> Evidence {
            let mut evidence = bench();
            evidence.add_trial("checked (forced by o)", 1);
            evidence.add_trial("alone", 1);
            evidence
        }
        judged(
            narrow_oracle,
            &[
                (|_| {}, Pending("`a` is tied to an oracle only at a lower concurrency")),
                (|e| e.add_claim(Rule::Exact(Compare::Tokens), &["alone", "b"]), Holds("")),
                (
                    |e| {
                        e.add_claim(Rule::Exact(Compare::Tokens), &["alone", "b"]);
                        e.trial_mut("alone").served = true
                    },
                    Pending("lower concurrency"),
                ),
            ],
        );
    }

    #[test]
    fn the_prefix_rule_does_not_qualify_sampled_work() {
        judged(
            acceptance,
            &[
                (
                    |e| e.workload_mut().requests[1].temperature = Some(0.0),
                    Holds("to a context of 6 tokens"),
                ),
                (|e| e.workload_mut().requests[1].temperature = Some(0.5), Pending("`a` samples")),
            ],
        );
    }

    #[test]
    fn two_arms_of_one_engine_need_a_counter_that_both_can_report() {
        judged(
            acceptance,
            &[
                (
                    |e| e.install("b (free beside o)", "x", Adapter::Protocol),
                    Pending("`a` and `b` are one engine"),
                ),
                (
                    |e| {
                        e.install("b (free beside o)", "x", Adapter::Protocol);
                        name_a_counter(e)
                    },
                    Holds(""),
                ),
                (
                    |e| {
                        e.install("b (free beside o)", "y", Adapter::Vllm);
                        name_a_counter(e)
                    },
                    Pending("a server reports no counter"),
                ),
            ],
        );
    }

    #[test]
    fn under_the_prefix_rule_the_gate_itself_must_see_a_switch_take_effect() {
        fn switched() -> Evidence {
            let mut evidence = acceptance();
            evidence.install(ARMS[1], "x", Adapter::Protocol);
            name_a_counter(&mut evidence);
            evidence
        }
        let unseen = Pending("in the gate, the switch had no effect: `fast` was 0 and 0");
        judged(
            switched,
            &[(|_| {}, Holds("")), (|e| e.answer_mut(ARMS[0]).summary.counters.clear(), unseen)],
        );
    }

    const ARMS: [&str; 2] = ["a (free beside o)", "b (free beside o)"];

    #[test]
    fn a_candidate_on_a_pipe_is_not_timed_against_a_server() {
        fn against_a_server() -> Evidence {
            let mut evidence = acceptance();
            evidence.install(ARMS[1], "y", Adapter::Vllm);
            evidence
        }
        judged(
            against_a_server,
            &[
                (|_| {}, Pending("`a` would be timed over a pipe, and `b` over HTTP")),
                (|e| e.plan.safeguards.clear(), Holds("")),
                (|e| e.install(ARMS[0], "x", Adapter::Sglang), Holds("")),
                (
                    |e| {
                        e.install(ARMS[0], "x", Adapter::Sglang);
                        e.install(ARMS[1], "y", Adapter::Protocol)
                    },
                    Holds(""),
                ),
            ],
        );
    }

    #[test]
    fn a_server_that_speaks_text_is_timed_only_if_it_streams_to_the_full_length() {
        fn unname(evidence: &mut Evidence, position: usize) {
            let names = evidence.pinned_mut().names.as_mut().unwrap();
            names.spellings.extend([0, 1].map(|request| (token(request, position, 0), Vec::new())));
        }
        fn streaming() -> Evidence {
            let mut evidence = acceptance();
            evidence.install(ARMS[0], "x", Adapter::Openai);
            evidence.hello_mut(ARMS[0]).capabilities.insert(capability::TOKEN_STREAM.into());
            evidence.resolve(ARMS[0], LISTED_TOKENS, "3");
            evidence.pinned_mut().names = Some(Default::default());
            evidence
        }
        judged(
            streaming,
            &[
                (|_| {}, Holds("")),
                (|e| e.hello_mut(ARMS[0]).capabilities.clear(), Pending("does not stream")),
                (
                    |e| e.completion_mut(ARMS[0], 1).finish_reason = FinishReason::Stop,
                    Pending("`a` ends request 1 at token 4"),
                ),
                (|e| unname(e, 2), Holds("to a context of 4 of the 6 tokens that are timed")),
                (|e| unname(e, 1), Holds("to a context of 3 of the 6 tokens")),
                (|e| unname(e, 0), Pending("compared with the oracle only behind one of 0")),
            ],
        );
    }

    #[test]
    fn one_engine_over_two_transports_must_be_set_up_alike() {
        const SERVED: &str = "b (free beside o)";
        fn served() -> Evidence {
            let mut evidence = acceptance();
            evidence.install("a (free beside o)", "x", Adapter::Proofmark);
            evidence.install(SERVED, "x", Adapter::Proofmark);
            evidence.trial_mut(SERVED).served = true;
            evidence
        }
        judged(
            served,
            &[
                (|_| {}, Holds("")),
                (|e| e.resolve(SERVED, "graph", "off"), Pending("give both the same settings")),
                (
                    |e| drop(e.trial_mut(SERVED).flags.insert("--slow".into(), None)),
                    Pending("two transports"),
                ),
                (
                    |e| drop(e.trial_mut(SERVED).environment.insert("SLOW".into(), "1".into())),
                    Pending("two transports"),
                ),
                (
                    |e| {
                        e.install(SERVED, "y", Adapter::Proofmark);
                        e.trial_mut(ARMS[0]).served = true;
                        e.resolve(SERVED, "slots", "9")
                    },
                    Holds(""),
                ),
            ],
        );
    }

    #[test]
    fn only_a_plan_that_times_something_and_has_the_safeguard_gets_this_verdict() {
        let has_verdict = |evidence: &Evidence| {
            evidence.verdicts().iter().any(|verdict| verdict.claim == "(timed-work)")
        };
        let mut evidence = bench();
        assert!(has_verdict(&evidence));
        assert!(evidence.verdicts()[2].detail.contains("rests on the claims above"));
        evidence.plan.claims.iter_mut().for_each(|claim| {
            claim.added = true;
            claim.corruptions = vec![Corruption::ShiftedRow];
        });
        assert_eq!(evidence.verdicts()[2].status, Status::Pass);
        evidence.plan.safeguards.clear();
        assert!(!has_verdict(&evidence));
        assert!(!has_verdict(&claimed(Rule::Expected, &["a"])));
    }
}
