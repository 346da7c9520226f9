//! A failed claim's diagnosis as named facts, for the terminal and for the page.

use proofmark_protocol::Phase;

use crate::judge::diagnosis::{Choice, Diagnosis, Excess, Place, Reference, Statistic};

/// A longer prompt or output loses its middle. The JSON has all of it.
const SHOWN_IDS: usize = 16;
const SHOWN_CHARACTERS: usize = 200;

pub fn facts(diagnosis: &Diagnosis) -> Vec<(&'static str, String)> {
    let mut facts = diagnosis.first_bad.as_ref().map(of_place).unwrap_or_default();
    facts.push(("reproduce", diagnosis.reproduce.clone()));
    facts.extend(diagnosis.explain.clone().map(|command| ("explain", command)));
    facts
}

fn of_place(place: &Place) -> Vec<(&'static str, String)> {
    let Place { trial, request, position, .. } = place;
    let phase = match place.phase {
        Phase::Prefill => "prefill: the first token's row is already wrong",
        Phase::Decode => "decode: no request's first token, which prefill makes, shows it",
    };
    let reference = match &place.reference {
        Reference::Oracle(name) => format!("the oracle `{name}`"),
        Reference::Trial(trial) => format!("`{trial}`"),
        Reference::Sampler(_) => "the reference sampler".into(),
    };
    let prompt = match &place.prompt {
        Some(text) => format!("{}, {}", quoted(text), ids(&place.prompt_ids)),
        None => ids(&place.prompt_ids),
    };
    let mut facts = vec![
        ("first bad", format!("position {position} of request {request}, in `{trial}`")),
        ("phase", phase.into()),
        ("prompt", prompt),
    ];
    facts.extend((*position > 0).then(|| ("output", ids(&place.output_ids))));
    facts.push(("expected", format!("{}, by {reference}", choice(place.expected))));
    facts.push(("found", choice(place.found)));
    match place.excess {
        Some(excess) => facts.push(("error", error(excess))),
        None if place.expected == place.found => {
            facts.push(("error", "other logits of this position differ".into()));
        }
        None => {}
    }
    facts
}

fn choice(Choice { token, logprob }: Choice) -> String {
    match (token, logprob) {
        (Some(token), Some(logprob)) => format!("token {token} with log-probability {logprob}"),
        (Some(token), None) => format!("token {token}"),
        (None, _) => "the end of the output".into(),
    }
}

fn error(Excess { statistic, nats, bound_nats }: Excess) -> String {
    let (what, bound) = match statistic {
        Statistic::Gap if nats.is_infinite() => {
            return "the engine's choice is not among the oracle's 20 likeliest".into();
        }
        Statistic::Gap => ("the oracle puts the engine's choice below its own by", "the bound"),
        Statistic::Max => ("a pinned log-probability is off by", "the bound"),
        Statistic::P99 => ("a pinned log-probability is off by", "the band's p99"),
        Statistic::Mean => ("the pinned log-probabilities are off by a mean of", "the band's mean"),
    };
    format!("{what} {nats:.5} nat, and {bound} is {bound_nats:.3}")
}

fn ids(all: &[u32]) -> String {
    let listed = |ids: &[u32]| Vec::from_iter(ids.iter().map(u32::to_string)).join(" ");
    match all.len() {
        1 => format!("1 token: {}", listed(all)),
        count if count <= SHOWN_IDS => format!("{count} tokens: {}", listed(all)),
        count => {
            let start = listed(&all[..SHOWN_IDS / 2]);
            let end = listed(&all[count - SHOWN_IDS / 2..]);
            format!("{count} tokens: {start} … {end}")
        }
    }
}

fn quoted(text: &str) -> String {
    let count = text.chars().count();
    if count <= SHOWN_CHARACTERS {
        return format!("{text:?}");
    }
    let start = String::from_iter(text.chars().take(SHOWN_CHARACTERS / 2));
    let end = String::from_iter(text.chars().skip(count - SHOWN_CHARACTERS / 2));
    format!("{start:?} … {end:?}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::judge::fixtures::claimed;
    use crate::plan::Rule;

    #[test]
    fn a_diagnosis_reads_as_its_facts() {
        let forced = "a (forced by o)";
        let mut evidence = claimed(Rule::Precise, &[forced]);
        evidence.workload_mut().requests[1].prompt = Some("Hi\n\u{1b}".into());
        evidence.completion_mut(forced, 1).top_ids[2] = 1202;
        let facts = facts(&evidence.diagnoses()[0]);
        assert_eq!(
            Vec::from_iter(facts.iter().map(|(name, fact)| format!("{name}: {fact}"))),
            [
                "first bad: position 2 of request 1, in `a (forced by o)`",
                "phase: decode: no request's first token, which prefill makes, shows it",
                r#"prompt: "Hi\n\u{1b}", 2 tokens: 7 7"#,
                "output: 2 tokens: 1000 1100",
                "expected: token 1200 with log-probability -1, by the oracle `o`",
                "found: token 1202 with log-probability -1.25",
                "error: the oracle puts the engine's choice below its own by 0.25000 nat, and the bound is 0.002",
                "reproduce: proofmark gate s.md",
                "explain: proofmark explain s.md --claim claim-0",
            ]
        );
    }

    #[test]
    fn a_long_prompt_keeps_its_ends() {
        let long = ids(&Vec::from_iter(0..99));
        assert_eq!(long, "99 tokens: 0 1 2 3 4 5 6 7 … 91 92 93 94 95 96 97 98");
        let text = quoted(&format!("a{}z", "é".repeat(999)));
        assert!(text.starts_with("\"aé") && text.ends_with("éz\"") && text.len() < 500);
    }
}
