//! The choice of a token, and the softmax denominator.

use rayon::prelude::*;

use super::State;
use super::simd::{self, exp};
use crate::batch::{NONE, Output};
use crate::ops::{Pick, Picked};

pub fn pick(state: &State, op: &Pick, rows: usize) {
    let outputs: &[Output] = &state.arena.read(op.outputs);
    let logits: &[f32] = &state.arena.read(op.logits);
    let picks = &mut state.arena.write::<Picked>(op.picks)[..rows];
    let simd = state.simd;
    picks.par_iter_mut().enumerate().for_each(|(row, picked)| {
        let logits = &logits[row * op.vocab..][..op.vocab];
        let mut top = 0;
        let mut top_logit = f32::NEG_INFINITY;
        for (first, run) in (0..).step_by(32).zip(logits.chunks(32)) {
            // Few runs hold a new top, and this test vectorises.
            if run.iter().fold(false, |any, logit| any | (*logit >= top_logit)) {
                for (token, &logit) in (first..).zip(run) {
                    if logit > top_logit {
                        top = token;
                        top_logit = logit;
                    }
                }
            }
        }
        // Summing in runs keeps small terms from vanishing against a large total.
        let run_mass = |run: &[f32]| {
            let mut terms = [0.0; 256];
            simd.run(
                #[inline(always)]
                || {
                    for (term, logit) in terms.iter_mut().zip(run) {
                        *term = exp(logit - top_logit);
                    }
                    simd::sum(&terms, |term| term)
                },
            )
        };
        let mass = logits.chunks(256).map(run_mass).sum();
        let forced = outputs[row].forced;
        let forced_logit = if forced == NONE { top_logit } else { logits[forced as usize] };
        *picked = Picked { top, top_logit, mass, forced_logit };
    });
}

pub fn sample(state: &State, op: &Pick, rows: usize) {
    let logits = &state.arena.read(op.logits)[..rows * op.vocab];
    let picks = &mut state.arena.write(op.picks)[..rows];
    crate::sampler::sample(&state.arena.read(op.outputs), logits, picks);
}
