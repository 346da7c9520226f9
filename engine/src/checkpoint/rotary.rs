//! The rotary embedding's frequencies, as transformers derives them.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// Each pair of rotated dimensions has a frequency.
    pub frequencies: Vec<f32>,
    amplitude: f32,
    /// How many positions YaRN stretches to, which a config need not also state. Otherwise 0.
    pub reach: usize,
}

#[derive(Deserialize)]
struct Llama3 {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
}

#[derive(Deserialize)]
struct Yarn {
    factor: Option<f64>,
    attention_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
}

/// The fields that are implemented, and three that change nothing for text.
const KNOWN: &str = "rope_type type rope_theta partial_rotary_factor factor low_freq_factor \
    high_freq_factor original_max_position_embeddings attention_factor beta_fast beta_slow mscale \
    mscale_all_dim truncate mrope_section mrope_interleaved finetuned";

/// The older name counts, if both are there.
fn scaling_section(config: &Value) -> Result<&'static str, String> {
    let mut chosen = "rope_parameters";
    for section in [chosen, "rope_scaling"].into_iter().filter(|it| !config[it].is_null()) {
        let fields = config[section].as_object().ok_or(format!("`{section}` must be an object"))?;
        if let Some(name) = fields.keys().find(|name| KNOWN.split(' ').all(|it| it != *name)) {
            return Err(format!("`{section}.{name}` is not implemented"));
        } else if !fields.is_empty() {
            chosen = section;
        }
    }
    Ok(chosen)
}

impl Rotary {
    pub fn plain(theta: f32, dimensions: usize) -> Self {
        let frequency = |pair| 1.0 / theta.powf((2 * pair) as f32 / dimensions as f32);
        Self { frequencies: (0..dimensions / 2).map(frequency).collect(), amplitude: 1.0, reach: 0 }
    }

    /// `usual_share` of a head is rotated, unless the config says.
    pub fn parse(config: &Value, head_size: usize, usual_share: f64) -> Result<Self, String> {
        // Versions of transformers keep these fields in a section, or beside it.
        let section = scaling_section(config)?;
        let places = [&config[section], config];
        let field = |name: &str| places.iter().map(|place| &place[name]).find(|it| !it.is_null());
        let number = |name: &str, usual: f64| {
            let found = field(name).map_or(Some(usual), Value::as_f64).filter(|it| *it > 0.0);
            found.ok_or(format!("`{name}` must be a positive number"))
        };
        let theta = number("rope_theta", 1e4)?;
        let share = number("partial_rotary_factor", usual_share)?;
        for (name, taken) in [("rope_theta", theta), ("partial_rotary_factor", share)] {
            if config["rope_parameters"][name].as_f64().is_some_and(|meant| meant != taken) {
                return Err(format!(
                    "transformers ignores `rope_parameters.{name}` beside `rope_scaling`, and takes \
                     {taken}: put all the fields in one of the two"
                ));
            }
        }
        let dimensions = (head_size as f64 * share) as usize;
        if dimensions == 0 || dimensions > head_size || dimensions % 2 == 1 {
            return Err(format!(
                "`partial_rotary_factor` turns {dimensions} of {head_size} dimensions"
            ));
        }
        let context = number("max_position_embeddings", 1.0)?;
        let original = number("original_max_position_embeddings", context)?;
        let plain = Self::plain(theta as f32, dimensions);
        let given = &config[section];
        let key = if given["rope_type"].is_null() { "type" } else { "rope_type" };
        let rotary = match &given[key] {
            Value::Null if given["factor"].as_f64().is_some_and(|factor| factor != 1.0) => {
                return Err(format!("`{section}` has a `factor`, and no `rope_type`"));
            }
            kind if kind.is_null() || kind == "default" => Ok(plain),
            kind if kind == "llama3" => {
                Llama3::deserialize(given).map(|it| it.scale(plain, original))
            }
            kind if kind == "yarn" => {
                Yarn::deserialize(given).map(|it| it.scale(plain, theta, original, context))
            }
            kind => {
                return Err(format!(
                    "`{section}.{key}` is {kind}, and this engine implements only default, llama3 and yarn"
                ));
            }
        };
        let rotary = rotary.map_err(|why| format!("`{section}`: {why}"))?;
        let sound = rotary
            .frequencies
            .iter()
            .chain([&rotary.amplitude])
            .all(|it| it.is_finite() && *it > 0.0);
        sound.then_some(rotary).ok_or(format!("the factors of `{section}` must be positive"))
    }

    pub fn dimensions(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Moves each frequency by its `share` of the way to being `factor` times lower.
    fn slow(mut self, factor: f64, share: impl Fn(usize, f64) -> f64) -> Self {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = share(pair, f64::from(*frequency)).clamp(0.0, 1.0);
            *frequency = (f64::from(*frequency) * (1.0 - share + share / factor)) as f32;
        }
        self
    }

    /// Each position has its cosines and then its sines. The angles are F32 products.
    pub fn table(&self, positions: usize) -> Vec<f32> {
        let mut table = Vec::with_capacity(positions * self.dimensions());
        for position in 0..positions {
            let angles = self.frequencies.iter().map(|frequency| position as f32 * frequency);
            let turns = angles.clone().map(f32::cos).chain(angles.map(f32::sin));
            table.extend(turns.map(|turn| turn * self.amplitude));
        }
        table
    }
}

impl Llama3 {
    fn scale(self, plain: Rotary, original: f64) -> Rotary {
        let low = self.low_freq_factor;
        let high = self.high_freq_factor;
        plain.slow(self.factor, |_, frequency| (high - original * frequency / TAU) / (high - low))
    }
}

impl Yarn {
    fn scale(self, plain: Rotary, theta: f64, original: f64, context: f64) -> Rotary {
        let factor = self.factor.unwrap_or(context / original);
        let dimensions = plain.dimensions() as f64;
        let set = |field: Option<f64>| field.filter(|value| *value != 0.0);
        // The pair that turns so often within the original context.
        let pair = |turns: f64| dimensions * (original / (turns * TAU)).ln() / (2.0 * theta.ln());
        let mut low = pair(set(self.beta_fast).unwrap_or(32.0));
        let mut high = pair(set(self.beta_slow).unwrap_or(1.0));
        if self.truncate != Some(false) {
            low = low.floor();
            high = high.ceil();
        }
        let low = low.max(0.0);
        let high = high.min(dimensions - 1.0);
        let width = if high == low { 0.001 } else { high - low };
        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let weights = set(self.mscale).zip(set(self.mscale_all_dim));
        let usual = weights.map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
        let amplitude = self.attention_factor.unwrap_or(usual) as f32;
        Rotary {
            amplitude,
            reach: (original * factor) as usize,
            ..plain.slow(factor, |pair, _| (pair as f64 - low) / width)
        }
    }
}
