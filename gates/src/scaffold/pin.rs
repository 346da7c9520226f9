//! Captures a new spec's pin, at the first output length at which the oracle can judge an engine.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use proofmark_oracles::{
    Band, Captured, Degenerate, Located, Names, Pin, Ratified, TOP, View, Worker,
};
use proofmark_protocol::Problem;

use super::draft::{Draft, ORACLE};
use super::open;
use crate::judge::rules::LISTED_TOKENS;
use crate::plan::Rule;
use crate::project::Project;
use crate::run::pins;
use crate::system::files;
use crate::system::terminal::plain;

/// What a pin settles about its spec.
pub struct Facts {
    /// How many positions a healthy engine shares with the oracle, before ties may part them.
    pub sure_positions: usize,
    /// Whether swapping the first token for its neighbour is sure to be no near-tie.
    pub can_swap: bool,
    /// Whether some output is tokenized as itself behind its prompt.
    pub can_score: bool,
}

impl Default for Facts {
    fn default() -> Self {
        Self { sure_positions: 1, can_swap: true, can_score: true }
    }
}

pub fn capture(
    project: &Project,
    draft: &mut Draft,
    model: &Located,
    worker: &mut Worker,
) -> Result<Facts> {
    let mut objections = String::new();
    for length in draft.lengths() {
        draft.max_tokens = length;
        let plan = open(project, draft)?.plan;
        eprintln!("capturing the oracle's first {length} tokens for each prompt");
        let pin = pins::capture(project, &plan, ORACLE, model, worker, &draft.options.torch_device);
        let objection = match pin {
            Err(error) => error.downcast::<Degenerate>()?.to_string(),
            Ok(Captured { pin, names, .. }) => {
                require_unequal_prompts(&pin, draft.options.engine.concurrency)?;
                let view = view(draft, names.as_ref());
                let calibration = pin.calibrate_for(&view)?;
                let needs_band = plan.claims.iter().any(|it| !it.added && it.rule != Rule::Precise);
                let mut unsound = [calibration.objections, pin.calibrate()?.objections].concat();
                if unsound.is_empty() {
                    let folder = project.root.join(&plan.oracles[ORACLE].pin);
                    files::write_json(&Ratified::path(&folder, &pin), &Ratified::new(&pin)?)?;
                }
                match unsound.pop().filter(|_| needs_band) {
                    Some(why) => format!("the band is unsound, since {why}"),
                    None => {
                        warn_of_unseen_prompts(&draft.prompts, &pin, &view);
                        return facts(&pin, names.as_ref(), &view, &calibration.band);
                    }
                }
            }
        };
        eprintln!("at {length} tokens, {objection}");
        objections += &format!("\n  at {length} tokens, {objection}");
    }
    bail!(Problem::failed(format!(
        "these prompts cannot tell a wrong engine from a right one: add more, and more varied ones{objections}"
    )))
}

fn require_unequal_prompts(pin: &Pin, concurrency: usize) -> Result<()> {
    let lengths =
        BTreeSet::from_iter(pin.truth.sequences.iter().map(|it| it.prompt_ids.len())).len();
    ensure!(
        lengths >= concurrency,
        "concurrency {concurrency} needs as many prompts of unequal lengths, and these have {lengths}"
    );
    Ok(())
}

fn warn_of_unseen_prompts(prompts: &[String], pin: &Pin, view: &View) {
    for (prompt, sequence) in prompts.iter().zip(&pin.truth.sequences) {
        if sequence.output_ids.first().is_some_and(|id| view.hidden.contains(id)) {
            eprintln!(
                "warning: the answer to `{}` starts with an end token or part of a character, which a server \
                 cannot name, so none of it will be compared",
                plain(prompt)
            );
        }
    }
}

fn view(draft: &Draft, names: Option<&Names>) -> View {
    let listed =
        draft.hello.as_ref().and_then(|hello| hello.settings.get(LISTED_TOKENS)?.parse().ok());
    match names.zip(listed) {
        Some((names, ranks)) => View { ranks, hidden: names.nameless() },
        None => View::WHOLE,
    }
}

fn facts(pin: &Pin, names: Option<&Names>, view: &View, band: &Band) -> Result<Facts> {
    let mut sure_positions = 0;
    let mut can_swap = None;
    for (request, sequence) in pin.truth.sequences.iter().enumerate() {
        let (ids, logprobs) = pin.truth.top(request, 0..sequence.output_ids.len());
        for (ids, logprobs) in ids.chunks(TOP).zip(logprobs.chunks(TOP)) {
            let within = |nats: f64| {
                &ids[..logprobs.partition_point(|it| f64::from(logprobs[0] - it) <= nats)]
            };
            let tied = within(band.p99());
            if !view.hidden.contains(&ids[0]) {
                let near = within(band.max());
                can_swap.get_or_insert(near.iter().all(|id| !near.contains(&(id ^ 1))));
            }
            let is_named = tied.iter().all(|id| !view.hidden.contains(id));
            sure_positions += usize::from(is_named);
            if !is_named || tied.len() > 1 {
                break;
            }
        }
    }
    ensure!(
        sure_positions > 0,
        "each prompt is followed by a special token or part of a character, which a server cannot name: add others"
    );
    let round_trips = names.map(|names| names.round_trips.iter().sum::<usize>());
    Ok(Facts {
        sure_positions,
        can_swap: can_swap == Some(true),
        can_score: round_trips != Some(0),
    })
}
