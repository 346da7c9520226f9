//! The greedy choice and the softmax denominator.

use rayon::prelude::*;

use super::State;
use crate::batch::{NONE, Output};
use crate::ops::{Pick, Picked};

pub fn pick(state: &State, op: &Pick, rows: usize) {
    let outputs: &[Output] = &state.arena.read(op.outputs);
    let logits: &[f32] = &state.arena.read(op.logits);
    let picks = &mut state.arena.write::<Picked>(op.picks)[..rows];
    picks.par_iter_mut().enumerate().for_each(|(row, picked)| {
        let logits = &logits[row * op.vocab..][..op.vocab];
        let (mut top, mut top_logit) = (0, f32::NEG_INFINITY);
        for (token, &logit) in logits.iter().enumerate() {
            if logit > top_logit {
                (top, top_logit) = (token as u32, logit);
            }
        }
        // Summing in runs keeps small terms from vanishing against a large total.
        let run_mass = |run: &[f32]| run.iter().map(|logit| (logit - top_logit).exp()).sum::<f32>();
        let mass = logits.chunks(256).map(run_mass).sum();
        let forced = outputs[row].forced;
        let forced_logit = if forced == NONE { top_logit } else { logits[forced as usize] };
        *picked = Picked { top, top_logit, mass, forced_logit };
    });
}
