//! Draws a mixture of experts, and the other fields that come with one.

use serde_json::Value;

use super::choices::GGUF;
use super::draw::Draw;

pub struct Experts {
    pub count: usize,
    chosen: usize,
    pub width: usize,
}

impl Experts {
    /// An expert's width is a multiple of `step`.
    pub fn of(draw: &Draw, step: usize, is_ragged: bool) -> Self {
        let count = match draw.level("experts") {
            "few" => draw.size("experts", &[4, 7, 8, 32, 40, 128]),
            _ => draw.size("experts", &[160, 256]),
        };
        let chosen = draw.size("chosen experts", &[3, 2, 4, 8, 1, 10]).min(count - 1);
        let width = draw.size("expert width", &[32, 64, 96, 160]).next_multiple_of(step);
        Self { count, chosen, width: width + if is_ragged { 16 } else { 0 } }
    }

    /// The config has the fields of a dense model of its family already.
    pub fn add_to(&self, draw: &Draw, config: &mut Value) {
        config["num_experts_per_tok"] = self.chosen.into();
        let mut dice = draw.dice("mixture");
        match draw.level("family") {
            "llama" => {
                config["num_local_experts"] = self.count.into();
                config["intermediate_size"] = self.width.into();
                let usual = config["head_dim"].as_f64().map_or(1.0, |size| size.sqrt().recip());
                config["attention_multiplier"] = (usual * dice.pick(&[0.5, 0.7, 1.5])).into();
                config["embedding_multiplier"] = dice.pick(&[1.5, 3.0, 12.0, 1.0]).into();
                config["residual_multiplier"] = dice.pick(&[0.22, 0.6, 1.3, 1.0]).into();
                config["logits_scaling"] = dice.pick(&[0.8, 1.25, 2.0, 1.0]).into();
                return;
            }
            "qwen3" => {
                // A GGUF file records none of these.
                let is_free = !draw.has(GGUF);
                let has_room = is_free && config["num_hidden_layers"].as_u64() > Some(2);
                config["norm_topk_prob"] = (!is_free || dice.flip()).into();
                config["decoder_sparse_step"] = (1 + usize::from(has_room && dice.flip())).into();
                config["mlp_only_layers"] =
                    Vec::from_iter((has_room && dice.flip()).then_some(2)).into();
            }
            _ => config["shared_expert_intermediate_size"] = config["intermediate_size"].clone(),
        }
        config["num_experts"] = self.count.into();
        config["moe_intermediate_size"] = self.width.into();
    }
}
