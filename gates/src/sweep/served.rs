//! Draws what only a server reads: a model's tokenizer and generation config, and requests with fields.
//!
//! Random weights seldom repeat a token. So most requests favour a few tokens, which then make up the
//! prompts and the answers, and are the ones that the model's defaults ban or bias.

use proofmark_protocol::Dice;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::draw::Draw;
use crate::spec::workload::LEFT_OUT;

pub const CONCURRENCY: usize = 3;
/// No request has more tokens, apart from the one that tries the context.
pub const LONGEST: usize = 120;
/// With roomy limits, one request may take this many tokens, which is more than a usual window holds.
pub const REACH: usize = 4200;
const END_TOKEN: usize = 0;
/// Every drawn tokenizer has this many tokens, and the first few are special.
const TEXT_TOKENS: std::ops::RangeInclusive<usize> = 3..=255;
const WORDS: [&str; 11] =
    ["the", " the", " rate", "  ", " é", "e\u{301}", "語本", " 🦀", "\n", "<|endoftext|>", " 12"];

/// What `oracles/python/save.py` writes beside the weights.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TextFiles {
    tokenizer_config: Value,
    generation_config: Value,
}

impl TextFiles {
    pub fn of(draw: &Draw) -> Self {
        let mut dice = draw.dice("tokenizer");
        let mut tokenizer_config = json!({ "tokenizer_class": match draw.level("tokenizer") {
            "gpt2" => "GPT2Tokenizer",
            "llama" => "LlamaTokenizerFast",
            "qwen" => "Qwen2Tokenizer",
            _ => "PreTrainedTokenizerFast",
        } });
        let is_rebuilt = !draw.has(("tokenizer", "own"));
        for name in ["legacy", "add_prefix_space"].into_iter().filter(|_| is_rebuilt) {
            if let Some(flag) = dice.pick(&[None, None, Some(true), Some(false)]) {
                tokenizer_config[name] = flag.into();
            }
        }
        Self { tokenizer_config, generation_config: generation_config(draw) }
    }
}

fn favoured(draw: &Draw) -> [usize; 6] {
    let first = draw.dice("favoured").between(*TEXT_TOKENS.start(), TEXT_TOKENS.end() - 40);
    std::array::from_fn(|index| first + 7 * index)
}

fn generation_config(draw: &Draw) -> Value {
    let mut config = json!({ "eos_token_id": END_TOKEN });
    if draw.has(("served", "no-defaults")) {
        return config;
    }
    let mut dice = draw.dice("generation config");
    let [first, second, third, fourth, fifth, sixth] = favoured(draw);
    let samples = draw.has(("served", "sampling-defaults"));
    config["do_sample"] = samples.into();
    if samples {
        config["temperature"] = dice.pick(&[0.6, 1.4, 2.5]).into();
        config["top_k"] = dice.pick(&[2, 3, 5]).into();
        config["top_p"] = dice.pick(&[0.7, 0.9]).into();
        config["min_p"] = dice.pick(&[0.02, 0.1]).into();
        // transformers once wrote this limit into every config.
        config["max_length"] = 20.into();
        config["begin_suppress_tokens"] = json!([first, second]);
        config["sequence_bias"] = json!([[[third], -1.5], [[fourth, fifth], 4.0]]);
    } else {
        config["max_new_tokens"] = dice.between(9, 24).into();
        config["no_repeat_ngram_size"] = dice.between(2, 3).into();
        config["suppress_tokens"] = json!([sixth]);
        config["bad_words_ids"] = json!([[first, second], [third, third], [END_TOKEN]]);
    }
    config["repetition_penalty"] = dice.pick(&[1.05, 1.2, 0.9]).into();
    config["min_new_tokens"] = dice.between(2, 5).into();
    config
}

/// Returns the workload, as its file has it.
pub fn workload(draw: &Draw, vocab: usize) -> Value {
    // The oracle sorts the whole vocabulary several times for each token that it samples.
    let count = if vocab > 10_000 { 9 } else { 27 };
    let mut dice = draw.dice("served");
    let favoured = favoured(draw);
    // Prompts that start alike give the prefix cache something to find.
    let shared = Vec::from_iter((0..40).map(|_| dice.pick(&favoured)));
    let mut request = |index: usize| {
        let mut request = match index % 3 {
            0 => {
                let words = (0..dice.between(1, 9)).map(|_| dice.pick(&WORDS));
                json!({ "prompt": String::from_iter(words) })
            }
            1 => json!({ "prompt_ids": shared[..dice.between(1, 19)] }),
            _ => json!({ "prompt_ids": shared[..dice.between(33, 40)] }),
        };
        request["fields"] = fields(&mut dice, index / 3, &favoured);
        request
    };
    let mut requests = Vec::from_iter((0..count).map(&mut request));
    // Answers with end tokens of their own are short, so they get requests of their own.
    for (index, least) in [6, 3, 0].into_iter().enumerate() {
        let mut stopped = request(index);
        stopped["fields"]["stop_token_ids"] = json!(favoured[index..][..4]);
        stopped["fields"]["min_tokens"] = least.into();
        requests.push(stopped);
    }
    if draw.has(("limits", "roomy")) {
        let fields =
            json!({ "logit_bias": { END_TOKEN.to_string(): 100 }, "max_tokens": REACH - 1 });
        requests.push(json!({ "prompt_ids": [vocab - 1], "fields": fields }));
    }
    json!({ "format": 1, "max_tokens": 12, "requests": requests })
}

/// Each `round` has a prompt of each kind. Three of them list log-probabilities, each in its own way.
fn fields(dice: &mut Dice, round: usize, favoured: &[usize]) -> Value {
    let choices = [
        ("temperature", json!([0, 0, 0.5, 1.7, 3.0])),
        ("top_k", json!([-1, 0, 1, 4, 30])),
        ("top_p", json!([1, 0.4, 0.85])),
        ("min_p", json!([0, 0.05, 0.3])),
        ("repetition_penalty", json!([1, 0.8, 1.1, 1.8])),
        ("presence_penalty", json!([-1.0, 0.7, 2.0])),
        ("frequency_penalty", json!([-0.4, 0.5, 1.5])),
        ("min_tokens", json!([0, 1, 6])),
        ("max_tokens", json!([LEFT_OUT, LEFT_OUT, 7, 30])),
        ("seed", json!([-5, 1u64 << 40])),
    ];
    let mut fields = json!({});
    for (name, values) in choices {
        let values = Vec::from_iter(values.as_array().into_iter().flatten());
        if dice.flip() {
            fields[name] = dice.pick(&values).clone();
        }
    }
    if round % 3 != 1 {
        let end = dice.flip().then_some((END_TOKEN, dice.between(12, 18)));
        let biases = favoured.iter().map(|token| (*token, dice.between(13, 17))).chain(end);
        fields["logit_bias"] = biases.map(|(token, bias)| (token.to_string(), bias)).collect();
    }
    let (echoes, listed) = match round {
        2 => (true, 0),
        4 => (true, 3),
        6 => (false, 2),
        _ => return fields,
    };
    fields["echo"] = echoes.into();
    fields["logprobs"] = listed.into();
    fields
}
