//! A case: a model, its workloads and the claims about them. On disk it is an ordinary spec.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::claims::Claims;
use super::draw::{Draw, Scale};
use super::model::{Recipe, Shape};
use super::workloads::Workloads;
use crate::plan::Rule;
use crate::system::files;

/// What the engine under test can be asked.
#[derive(Clone, Copy, PartialEq)]
pub enum Interface {
    /// It takes every setting, and can be forced. With layers, a case needs no sound band.
    Full { with_ops: bool, with_layers: bool },
    /// It is sent prompts one at a time, and perhaps told its capacity.
    Plain { is_sized: bool, forced_rule: Option<Rule> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Case {
    pub format: u32,
    /// Those that are not the simplest of their axis.
    pub choices: BTreeSet<String>,
    pub model: Recipe,
    pub workloads: BTreeMap<String, Value>,
    #[serde(flatten)]
    pub claims: Claims,
}

impl Case {
    /// `attempt` changes the weights alone.
    pub fn of(draw: &Draw, attempt: usize, interface: Interface) -> Self {
        let shape = Shape::of(draw);
        let workloads = Workloads::of(draw, shape.vocab);
        let claims = match interface {
            Interface::Full { with_ops, .. } => Claims::full(draw, &workloads, with_ops),
            Interface::Plain { is_sized, forced_rule } => {
                Claims::plain(&workloads, is_sized, forced_rule)
            }
        };
        let is_run = |name: &str| claims.runs.values().any(|run| run["workload"] == name);
        let used = workloads.files().into_iter().filter(|(name, _)| is_run(name));
        Self {
            format: files::FORMAT,
            choices: draw.choices.notable(),
            model: Recipe::of(draw, &shape, workloads.longest(), attempt),
            workloads: used.map(|(name, file)| (name.into(), file)).collect(),
            claims,
        }
    }
}

/// Returns about how many multiply-adds one run of every workload takes.
pub fn cost(draw: &Draw) -> usize {
    // Loading a weight, or reading it for one row alone, takes as long as several multiply-adds.
    const LOAD: usize = 200;
    const DECODE: usize = 4;
    // So does the exponential of a score or of a logit.
    const EXPONENTIAL: usize = 100;
    let shape = Shape::of(draw);
    let workloads = Workloads::of(draw, shape.vocab);
    let weights = shape.layer_weights() + shape.table_weights();
    let pair = shape.attention_width() + EXPONENTIAL * shape.heads;
    LOAD * weights
        + workloads.prompt_tokens() * shape.layer_weights()
        + workloads.output_tokens() * (DECODE * weights + EXPONENTIAL * shape.vocab)
        + workloads.longest().pow(2) * pair
}

/// Returns the draw at the largest scale that stays within the budget, or else at the smallest.
pub fn within(mut draw: Draw, budget: usize) -> Draw {
    for scale in [Scale::Modest, Scale::Smallest] {
        if draw.scale > scale && cost(&draw) > budget {
            draw.scale = scale;
        }
    }
    draw
}
