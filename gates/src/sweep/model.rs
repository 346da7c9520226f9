//! Draws a model: its shape, its `config.json`, and how it is saved.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::choices::{EXPERTS, GGUF, HYBRID, SEEDED};
use super::draw::Draw;
use super::experts::Experts;
use super::quantisation::{K_BLOCK, Quantisation};
use super::rope;
use super::served::TextFiles;

/// What `oracles/python/save.py` needs in order to save a model.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub storage: String,
    pub config: Value,
    /// Whether the config stays as it is here. Otherwise transformers writes it anew.
    keeps_spelling: bool,
    dtype: String,
    /// Whether the tensors take turns at every type, in place of `dtype`.
    mixes_types: bool,
    /// Whether a head is stored, although the config ties it. Its last row has been trained apart.
    stores_tied_head: bool,
    sharded: bool,
    /// Whether it is saved in shards first, which leaves their index behind.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_sharded: bool,
    /// Whether all the experts of a layer are stored in two tensors, as transformers holds them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    fused: bool,
    /// Whether tensors start at other offsets than the usual tools give them.
    repadded: bool,
    quantisation: Option<Quantisation>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text_files: Option<TextFiles>,
    seed: u64,
}

pub struct Shape {
    /// For each layer, whether it is a Gated DeltaNet and not attention.
    recurrent: Vec<bool>,
    hidden: usize,
    mlp: usize,
    pub heads: usize,
    kv_heads: usize,
    head_size: usize,
    pub vocab: usize,
    delta: Delta,
    experts: Option<Experts>,
}

struct Delta {
    key_heads: usize,
    value_heads: usize,
    key_size: usize,
    value_size: usize,
    taps: usize,
}

impl Shape {
    pub fn of(draw: &Draw) -> Self {
        // A GPU needs multiples of 32. The CPU also takes the odd multiples of 16.
        let is_ragged = draw.has(("alignment", "16"));
        let width = |axis, sizes: &[usize]| draw.size(axis, sizes) + if is_ragged { 16 } else { 0 };
        let kv_heads = match draw.level("kv-heads") {
            "one" => 1,
            _ => draw.size("kv-heads", &[2, 3, 4, 5, 8]),
        };
        let group = match draw.level("group") {
            "one" => 1,
            "even" => draw.size("group", &[2, 4, 6]),
            "odd" => draw.size("group", &[3, 5, 7]),
            _ => draw.size("group", &[8, 9, 16, 12]),
        };
        let heads = kv_heads * group;
        let head_size = match (draw.level("head-size"), is_ragged) {
            ("small", false) => 32,
            ("small", true) => 16,
            ("64", _) => 64,
            ("odd", false) => draw.size("head-size", &[96, 192, 96]),
            ("odd", true) => draw.size("head-size", &[48, 80, 112, 144, 160, 240]),
            _ => draw.size("head-size", &[128, 256, 128]),
        };
        let mut hidden = match draw.level("hidden") {
            "narrow" => width("hidden", &[32, 64, 128]),
            "odd" => width("hidden", &[96, 160, 224]),
            "as-heads" => heads * head_size,
            _ if draw.has(("wide-hidden", "thousands")) => width("hidden", &[2560, 4096]),
            _ => width("hidden", &[288, 320, 512, 576, 1024, 2048]),
        };
        let mut mlp = match draw.level("mlp") {
            "narrow" => width("mlp", &[32, 64, 128]),
            "odd" => width("mlp", &[96, 160, 352]),
            _ => width("mlp", &[544, 1056, 1536, 4864, 9728, 14336]),
        };
        let mut step = if is_ragged { 16 } else { 32 };
        if draw.has(("quantisation", "k-quants")) {
            mlp = mlp.next_multiple_of(K_BLOCK);
            step = if draw.has(("hidden", "wide")) { K_BLOCK } else { step };
        }
        // transformers refuses a Llama whose heads do not divide its hidden size.
        let divisor = if draw.has(("family", "llama")) { heads } else { 1 };
        hidden = hidden.next_multiple_of(step);
        while !hidden.is_multiple_of(divisor) {
            hidden += step;
        }
        let vocab = match draw.level("vocabulary") {
            "small" => draw.size("vocabulary", &[272, 512, 1024]),
            "odd" => draw.size("vocabulary", &[273, 1001, 4099, 8207, 32_003, 49_155]),
            _ => draw.size("vocabulary", &[70_001, 73_728, 128_256, 151_936, 248_320]),
        };
        let recurrent = recurrent_layers(draw);
        let delta = Delta::of(draw);
        let block = if draw.has(("quantisation", "k-quants")) { K_BLOCK } else { 32 };
        let experts = draw.has(EXPERTS).then(|| Experts::of(draw, block, is_ragged));
        Self { recurrent, hidden, mlp, heads, kv_heads, head_size, vocab, delta, experts }
    }

    /// How many weights the layers have, near enough.
    pub fn layer_weights(&self) -> usize {
        let Delta { key_heads, value_heads, key_size, value_size, .. } = self.delta;
        let mixer = |is_recurrent: &bool| match is_recurrent {
            true => 2 * key_heads * key_size + 3 * value_heads * value_size,
            false => {
                let gates = usize::from(self.recurrent.contains(&true));
                ((2 + gates) * self.heads + 2 * self.kv_heads) * self.head_size
            }
        };
        let mlp = self.mlp + self.experts.as_ref().map_or(0, |it| it.count * it.width);
        self.recurrent.iter().map(|layer| (mixer(layer) + 3 * mlp) * self.hidden).sum()
    }

    pub fn table_weights(&self) -> usize {
        self.vocab * self.hidden
    }

    /// The multiply-adds that one pair of tokens costs in attention.
    pub fn attention_width(&self) -> usize {
        2 * self.recurrent.len() * self.heads * self.head_size
    }

    /// About how large the saved files are.
    pub fn saved_bytes(&self, draw: &Draw) -> usize {
        let has_head = draw.has(("head", "own")) || draw.has(("tied-head", "stored"));
        let tables = if has_head { 2 } else { 1 };
        let is_quantised = draw.has(GGUF) && !draw.has(("quantisation", "none"));
        let bytes = match draw.level("dtype") {
            _ if draw.has(SEEDED) => 0,
            _ if is_quantised => 1,
            _ if draw.has(("tensor-types", "mixed")) => 3,
            "f32" => 4,
            _ => 2,
        };
        bytes * (self.layer_weights() + tables * self.table_weights())
    }
}

fn recurrent_layers(draw: &Draw) -> Vec<bool> {
    let is_hybrid = draw.has(HYBRID);
    let layers = match draw.level("layers") {
        "fewest" => 1 + usize::from(is_hybrid),
        "few" => draw.size("layers", &[2, 3, 4]) + usize::from(is_hybrid),
        _ => draw.size("layers", &[5, 6, 11, 8, 12]),
    };
    let mut dice = draw.dice("layer-types");
    if draw.has(("layer-types", "listed")) {
        // The first is attention, which no interval gives, and one other is surely recurrent.
        let surely = dice.between(1, layers - 1);
        return (0..layers).map(|layer| layer == surely || layer > 0 && dice.flip()).collect();
    }
    let interval = if is_hybrid { dice.pick(&[2, 3, 4, 4]).min(layers) } else { 1 };
    (1..=layers).map(|layer| layer % interval != 0).collect()
}

impl Delta {
    fn of(draw: &Draw) -> Self {
        // A GGUF file drops a dimension of 1, and transformers does not put it back.
        let fewest = if draw.has(GGUF) { 2 } else { 1 };
        let (key_heads, sharing) = match draw.level("delta-heads") {
            "equal" => (draw.size("delta-heads", &[fewest, 2, 3, 16]), 1),
            _ => (draw.size("delta-heads", &[2, 3, 4, 8]), draw.size("sharing", &[3, 2, 4])),
        };
        let (key_sizes, value_sizes) = match draw.level("delta-sizes") {
            "small" => ([32, 64, 96], [32, 64, 96]),
            _ => ([128, 160, 256], [64, 128, 256]),
        };
        let fewer = if draw.has(("alignment", "16")) { 16 } else { 0 };
        let taps = match draw.level("delta-taps") {
            "four" => 4,
            _ => draw.dice("delta-taps").pick(&[2, 6, 8]),
        };
        Self {
            key_heads,
            value_heads: key_heads * sharing,
            key_size: draw.size("key size", &key_sizes),
            value_size: draw.size("value size", &value_sizes) - fewer,
            taps,
        }
    }
}

impl Recipe {
    /// `longest` is the most tokens that a request reaches. `attempt` changes the weights alone.
    pub fn of(draw: &Draw, shape: &Shape, longest: usize, attempt: usize) -> Self {
        let seed = draw.dice(&format!("weights {attempt}")).roll();
        let mut config = text_config(draw, shape, longest);
        // transformers would merge a scaling that was added by hand into the newer section.
        let is_edited = config.get("rope_scaling").is_some() && !draw.has(GGUF);
        if draw.has(SEEDED) {
            config["proofmark_seed"] = seed.into();
        } else if draw.has(("nesting", "with-vision")) {
            config = with_vision(draw, config);
        }
        Self {
            storage: draw.level("storage").into(),
            config,
            keeps_spelling: is_edited || !draw.has(("spelling", "current")),
            dtype: draw.level("dtype").into(),
            mixes_types: draw.has(("tensor-types", "mixed")),
            stores_tied_head: draw.has(("tied-head", "stored")),
            sharded: draw.has(("shards", "several")),
            was_sharded: draw.has(("shards", "formerly")),
            fused: draw.has(EXPERTS) && !draw.has(GGUF) && draw.dice("expert layout").flip(),
            repadded: draw.has(("header-padding", "other"))
                || draw.has(("tensor-padding", "other")),
            quantisation: Quantisation::of(draw, shape.recurrent.len(), shape.hidden),
            text_files: draw.is_served().then(|| TextFiles::of(draw)),
            seed,
        }
    }
}

fn text_config(draw: &Draw, shape: &Shape, longest: usize) -> Value {
    let model_type = match (draw.level("family"), shape.experts.is_some()) {
        ("llama", false) => draw.level("relative"),
        ("llama", true) => "granitemoe",
        ("qwen3", false) => "qwen3",
        ("qwen3", true) => "qwen3_moe",
        (_, false) => "qwen3_5_text",
        (_, true) => "qwen3_5_moe_text",
    };
    // The norms of a head see values near 1, and only a large epsilon changes those.
    let epsilons: &[f64] = match draw.level("epsilon") {
        "usual" => &[1e-6, 1e-5, 1e-5, 5e-6],
        _ => &[1e-3, 2e-3, 5e-3],
    };
    // A Mistral's window can end its context too.
    let is_exact = draw.has(("limits", "exact"));
    let has_window = is_exact && model_type == "mistral" && draw.dice("window").flip();
    let context = match is_exact && !has_window {
        true => longest,
        false => draw.dice("limits").pick(&[8192, 32_768, 40_960, 131_072, 262_144]),
    };
    let mut config = json!({
        "model_type": model_type,
        "num_hidden_layers": shape.recurrent.len(),
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocab,
        "max_position_embeddings": context,
        "rms_norm_eps": draw.dice("epsilon").pick(epsilons),
        "tie_word_embeddings": draw.has(("head", "tied")),
        "eos_token_id": 0,
    });
    rope::add(draw, &mut config);
    shape.experts.iter().for_each(|experts| experts.add_to(draw, &mut config));
    if model_type == "mistral" {
        config["sliding_window"] = has_window.then_some(longest).into();
    }
    if draw.has(HYBRID) {
        add_delta(draw, shape, &mut config);
    }
    if draw.has(("spelling", "terse")) {
        let defaults = defaults(model_type, shape);
        let fields = config.as_object_mut().expect("a config is an object");
        fields.retain(|name, value| defaults.get(name) != Some(value));
    }
    config
}

/// Returns what transformers takes a field to be, where a config leaves it out.
fn defaults(model_type: &str, shape: &Shape) -> Value {
    let shared_out = shape.hidden / shape.heads;
    let (head_size, kv_heads) = match model_type {
        "mistral" => (shared_out, 8),
        "qwen2" => (shared_out, 32),
        "qwen3" => (128, 32),
        "qwen3_moe" => (shared_out, 4),
        "qwen3_5_text" => (256, 4),
        "qwen3_5_moe_text" => (256, 2),
        _ => (shared_out, shape.heads),
    };
    json!({
        "head_dim": head_size, "num_key_value_heads": kv_heads, "tie_word_embeddings": false,
        "rope_theta": 1e4, "full_attention_interval": 4, "partial_rotary_factor": 0.25,
        "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": [],
        "embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0,
    })
}

fn add_delta(draw: &Draw, shape: &Shape, config: &mut Value) {
    config["linear_num_key_heads"] = shape.delta.key_heads.into();
    config["linear_num_value_heads"] = shape.delta.value_heads.into();
    config["linear_key_head_dim"] = shape.delta.key_size.into();
    config["linear_value_head_dim"] = shape.delta.value_size.into();
    config["linear_conv_kernel_dim"] = shape.delta.taps.into();
    if draw.has(("layer-types", "listed")) {
        let kind = |it: &bool| if *it { "linear_attention" } else { "full_attention" };
        config["layer_types"] = shape.recurrent.iter().map(kind).collect();
    } else {
        let recurrent = shape.recurrent.iter().take_while(|it| **it).count();
        config["full_attention_interval"] = (recurrent + 1).into();
    }
}

/// As a published Qwen3.5 is, with the smallest vision model that transformers will build.
fn with_vision(draw: &Draw, text: Value) -> Value {
    let mut config = json!({
        "model_type": text["model_type"].as_str().map(|name| name.trim_end_matches("_text")),
        "vision_config": {
            "depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2,
            "out_hidden_size": 8, "num_position_embeddings": 4,
        },
        "text_config": text,
    });
    if !draw.has(("spelling", "terse")) {
        config["tie_word_embeddings"] = draw.has(("head", "tied")).into();
    }
    config
}
