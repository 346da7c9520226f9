//! Makes a failing draw as simple as it can be while it still fails.

use anyhow::Result;

use super::choices::{AXES, Choice, Excluded};
use super::draw::{Draw, Scale};

/// `fails` is asked at most `steps` times. The last draw for which it holds is the result.
pub fn shrink(
    mut draw: Draw,
    excluded: &Excluded,
    mut steps: usize,
    mut fails: impl FnMut(&Draw) -> Result<bool>,
) -> Result<Draw> {
    let mut attempt = |draw: &mut Draw, simpler: Draw| {
        if steps > 0 && simpler != *draw && simpler.choices.can_meet() {
            steps -= 1;
            if fails(&simpler)? {
                *draw = simpler;
                return Ok(true);
            }
        }
        anyhow::Ok(false)
    };
    // Most choices have no part in a failure, so whole groups go first, and then their halves.
    let mut groups = vec![simplifications(&draw, excluded)];
    while let Some(group) = groups.pop() {
        let choices = group.iter().fold(draw.choices.clone(), |all, choice| all.with(*choice));
        let simpler = Draw { choices, ..draw.clone() };
        if !attempt(&mut draw, simpler)? && group.len() > 1 {
            groups.extend(group.chunks(group.len().div_ceil(2)).map(<[Choice]>::to_vec));
        }
    }
    for scale in [Scale::Smallest, Scale::Modest] {
        if scale < draw.scale {
            let simpler = Draw { scale, ..draw.clone() };
            attempt(&mut draw, simpler)?;
        }
    }
    Ok(draw)
}

/// Returns the simplest level of each axis on which the draw has another. That includes the axes that
/// mean nothing yet, since a simpler choice elsewhere can give them a meaning.
fn simplifications(draw: &Draw, excluded: &Excluded) -> Vec<Choice> {
    let simplest = AXES.iter().filter_map(|axis| {
        let choice = axis.choices().find(|choice| !excluded.contains_key(choice));
        choice.filter(|(name, level)| draw.choices.level(name) != *level)
    });
    simplest.collect()
}
