//! Finds where the bits of two tapped runs first part. It needs no oracle.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hasher};

use proofmark_protocol::{Completion, Phase, Shape, Tap};

use super::tapped::Tapped;
use crate::judge::layers::{Place, Row};
use crate::run::taps::Sink;

/// A hash of each place of each row, by request. The values themselves may not fit in memory.
#[derive(Default)]
pub struct Hashes {
    hidden: usize,
    requests: BTreeMap<usize, Vec<HashedRow>>,
}

struct HashedRow {
    pass: usize,
    /// There is one for each tap, and then one for the logits if the row has them.
    places: Vec<u64>,
}

pub struct Parting {
    pub place: Place,
    pub row: Row,
    /// How many decode steps the second run had made before this pass.
    pub step: usize,
}

fn hash(values: &[f32]) -> u64 {
    let mut hasher = DefaultHasher::new();
    values.iter().for_each(|value| hasher.write_u32(value.to_bits()));
    hasher.finish()
}

impl Sink for Hashes {
    fn start(&mut self, shape: &Shape) {
        self.hidden = shape.hidden;
    }

    fn tap(&mut self, tap: &Tap) {
        let places = tap.values.0.chunks(self.hidden).map(hash).collect();
        self.requests.entry(tap.index).or_default().push(HashedRow { pass: tap.pass, places });
    }

    fn logits(&mut self, request: usize, values: &[f32]) {
        let newest = self.requests.get_mut(&request).and_then(|rows| rows.last_mut());
        newest.into_iter().for_each(|row| row.places.push(hash(values)));
    }
}

/// Returns the token that a row gave, with the bits of its log-probability.
fn choice(completion: &Completion, position: usize) -> Option<(u32, Option<u32>)> {
    let output = (position + 1).checked_sub(completion.prompt_ids.len())?;
    let logprob = completion.logprobs.get(output).map(|it| it.to_bits());
    Some((*completion.output_ids.get(output)?, logprob))
}

/// Returns the difference that the second run computed first: by pass, then by place, then by row.
/// Whatever that one read was still the same in both runs.
pub fn first_parting([a, b]: [(&Tapped, &Hashes); 2]) -> Option<Parting> {
    let layers = b.0.hello.model.shape.layers;
    let mut decode_passes = BTreeSet::new();
    let mut partings = Vec::new();
    for span in &b.0.spans {
        let [ours, theirs] = [b, a].map(|(_, hashes)| hashes.requests.get(&span.request));
        let [ours, theirs] = [ours, theirs].map(|rows| rows.map_or(&[][..], Vec::as_slice));
        for (position, own) in ours.iter().enumerate() {
            let row = Row::of(span, position);
            decode_passes.extend((row.phase == Some(Phase::Decode)).then_some(own.pass));
            let Some(other) = theirs.get(position) else { continue };
            let choices =
                [a, b].map(|(run, _)| choice(&run.answer.completions[span.request], position));
            match own.places.iter().zip(&other.places).position(|(own, other)| own != other) {
                Some(index) => partings.push((own.pass, index, Place::at(index, layers), row)),
                None if choices[0].zip(choices[1]).is_some_and(|(a, b)| a != b) => {
                    partings.push((own.pass, usize::MAX, Place::CHOICE, row));
                }
                None => {}
            }
        }
    }
    let (pass, _, place, row) = partings.into_iter().min_by_key(|it| (it.0, it.1))?;
    Some(Parting { place, row, step: decode_passes.range(..pass).count() })
}
