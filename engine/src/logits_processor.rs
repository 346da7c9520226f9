//! Penalties, biases and a grammar. A row that has any is read back, and its token is drawn on the
//! host. The other rows of its batch are not touched.

use std::sync::Arc;

use crate::grammar::Grammar;
use crate::sampler::{Sampling, largest};

/// These apply in the order of their fields. All but OpenAI's two penalties are as in transformers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Adjustments {
    /// The last token of each sequence gets its bias where the others have just come.
    pub biases: Vec<(Vec<u32>, f32)>,
    /// This counts the prompt too.
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    /// No run of this many tokens may come twice. 0 allows any.
    pub no_repeat_ngram: usize,
    /// Each token is ruled out until so many have been generated.
    pub postponed: Vec<(u32, usize)>,
    pub min_p: f32,
}

impl Adjustments {
    fn apply(&self, logits: &mut [f32], tokens: &[u32], prompt_length: usize) {
        let generated = &tokens[prompt_length..];
        for (sequence, bias) in &self.biases {
            if let Some((last, before)) = sequence.split_last()
                && sequence.len() <= tokens.len()
                && tokens.ends_with(before)
            {
                logits[*last as usize] += bias;
            }
        }
        if let Some(penalty) = self.repetition_penalty {
            for (token, _) in counts(tokens) {
                let logit = &mut logits[token];
                *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
            }
        }
        for (token, count) in counts(generated) {
            logits[token] -= count as f32 * self.frequency_penalty + self.presence_penalty;
        }
        let runs = (self.no_repeat_ngram > 0).then(|| tokens.windows(self.no_repeat_ngram));
        let runs = runs.into_iter().flatten().filter_map(<[u32]>::split_last);
        let repeats = runs.filter(|(_, before)| tokens.ends_with(before)).map(|(last, _)| last);
        let early = self.postponed.iter().filter(|(_, until)| generated.len() < *until);
        for token in repeats.chain(early.map(|(token, _)| token)) {
            logits[*token as usize] = f32::NEG_INFINITY;
        }
    }
}

fn counts(tokens: &[u32]) -> Vec<(usize, usize)> {
    let mut sorted = tokens.to_vec();
    sorted.sort_unstable();
    sorted.chunk_by(|a, b| a == b).map(|same| (same[0] as usize, same.len())).collect()
}

pub struct LogitsProcessor {
    /// Every token that these name is in the vocabulary.
    pub adjustments: Arc<Adjustments>,
    pub grammar: Option<Grammar>,
    pub sampling: Sampling,
}

/// The token that a processor chose.
pub struct Chosen {
    pub token: u32,
    pub ends_grammar: bool,
}

impl LogitsProcessor {
    /// `tokens` are the prompt and the output so far. No logit is NaN.
    pub fn choose(
        &mut self,
        logits: &[f32],
        tokens: &[u32],
        prompt_length: usize,
    ) -> Result<Chosen, String> {
        let too_complex = |why| format!("the schema cannot be followed any further: {why}");
        let mut logits = logits.to_vec();
        self.adjustments.apply(&mut logits, tokens, prompt_length);
        // An extreme penalty can overflow.
        logits.iter_mut().for_each(|logit| *logit = logit.min(f32::MAX));
        if let Some(grammar) = &mut self.grammar {
            grammar.mask(&mut logits).map_err(too_complex)?;
        }
        let (likeliest, top) = largest(&logits, 1)[0];
        if !top.is_finite() {
            return Err("its penalties, biases and schema leave no token".into());
        }
        let draw = self.sampling.at(tokens.len() - prompt_length);
        let token = match draw.is_greedy() {
            true => likeliest,
            false => draw.token(&logits, top, self.adjustments.min_p) as u32,
        };
        let advanced = self.grammar.as_mut().map_or(Ok(false), |grammar| grammar.advance(token));
        Ok(Chosen { token, ends_grammar: advanced.map_err(too_complex)? })
    }
}
