//! How a request's tokens are chosen: by its own fields, or else by the model's defaults.

use proofmark_protocol::Request;

use super::body::Body;
use super::error::Checked;
use crate::checkpoint::GenerationConfig;
use crate::logits_processor::Adjustments;
use crate::request::InputProcessor;
use crate::sampler::Sampling;

/// OpenAI's defaults. A chat may fill the context.
const COMPLETION_TOKENS: usize = 16;
const TEMPERATURE: f32 = 1.0;

#[derive(Default)]
pub struct Defaults(GenerationConfig);

fn within(name: &str, value: f32, least: f32, most: f32) -> Checked<f32> {
    match (least..=most).contains(&value) {
        true => Ok(value),
        false => Err(format!("`{name}` is {value}, and must be from {least} to {most}")),
    }
}

impl Defaults {
    /// Fails if a request that gives no field of its own would.
    pub fn new(config: GenerationConfig, processor: &InputProcessor) -> Checked<Self> {
        let defaults = Self(config);
        defaults.adjustments(&Body::default(), &[], processor)?;
        Sampling::of(&defaults.request(&Body::default(), 0))?;
        Ok(defaults)
    }

    pub fn stops(&self) -> Vec<String> {
        self.0.stop_strings.iter().filter(|stop| !stop.is_empty()).cloned().collect()
    }

    pub fn max_tokens(&self, is_chat: bool, prompt_length: usize, context: usize) -> usize {
        let room = context.saturating_sub(prompt_length).max(1);
        let to_max_length = self.0.max_length.and_then(|most| most.checked_sub(prompt_length));
        let to_max_length = to_max_length.filter(|count| *count > 0).unwrap_or(room);
        let usual = if is_chat { to_max_length } else { COMPLETION_TOKENS.min(to_max_length) };
        self.0.max_new_tokens.unwrap_or(usual).clamp(1, room)
    }

    /// Returns a request that has no prompt yet, for one of the `n` repeats.
    pub fn request(&self, body: &Body, repeat: usize) -> Request {
        let greedy = (self.0.do_sample == Some(false)).then_some(0.0);
        Request {
            temperature: body.temperature.or(greedy).or(self.0.temperature).or(Some(TEMPERATURE)),
            // Clients of vLLM send -1 for all.
            top_k: body.top_k.or(self.0.top_k).and_then(|count| u32::try_from(count).ok()),
            top_p: body.top_p.or(self.0.top_p),
            seed: body.seed.map(|seed| seed as u64).map(|seed| seed.wrapping_add(repeat as u64)),
            ..Request::default()
        }
    }

    /// `min_tokens` holds back the `end_tokens`.
    pub fn adjustments(
        &self,
        body: &Body,
        end_tokens: &[u32],
        processor: &InputProcessor,
    ) -> Checked<Adjustments> {
        let config = &self.0;
        let mut biases = config.sequence_bias.clone();
        for (token, bias) in &body.logit_bias {
            biases.push((vec![*token], within("logit_bias", *bias, -100.0, 100.0)?));
        }
        let is_an_end = |word: &[u32]| matches!(word, [token] if end_tokens.contains(token));
        let bad_words = config.bad_words_ids.iter().filter(|word| !is_an_end(word));
        biases.extend(bad_words.map(|word| (word.clone(), f32::NEG_INFINITY)));

        let least = body.min_tokens.or(config.min_new_tokens).unwrap_or(0);
        let ends =
            end_tokens.iter().filter(|token| least > 0 && (**token as usize) < processor.vocab);
        let mut postponed = Vec::from_iter(ends.map(|token| (*token, least)));
        postponed.extend(config.begin_suppress_tokens.iter().map(|token| (*token, 1)));
        postponed.extend(config.suppress_tokens.iter().map(|token| (*token, usize::MAX)));
        let biased = biases.iter().flat_map(|(sequence, _)| sequence);
        processor.check_ids(biased.chain(postponed.iter().map(|(token, _)| token)))?;

        let repetition_penalty = body.repetition_penalty.or(config.repetition_penalty);
        if repetition_penalty.is_some_and(|penalty| !(penalty > 0.0 && penalty.is_finite())) {
            return Err("`repetition_penalty` must be a number above 0".into());
        }
        Ok(Adjustments {
            biases,
            repetition_penalty: repetition_penalty.filter(|penalty| *penalty != 1.0),
            frequency_penalty: within("frequency_penalty", body.frequency_penalty, -2.0, 2.0)?,
            presence_penalty: within("presence_penalty", body.presence_penalty, -2.0, 2.0)?,
            no_repeat_ngram: config.no_repeat_ngram_size,
            postponed,
            min_p: within("min_p", body.min_p.or(config.min_p).unwrap_or(0.0), 0.0, 1.0)?,
        })
    }
}
