//! Joins neighbouring commands of a graph into one launch. No bit changes.

use proofmark_protocol::Phase;

use super::launch::{self, Launch};
use super::launch_plan::LaunchPlan;
use super::{attention, experts};
use crate::ops::{Command, Finish, Linear, Op};

/// Returns each launch of a graph, with the first of its commands.
pub fn launches(mut commands: &[Command], plan: &LaunchPlan) -> Vec<(Command, Launch)> {
    let mut launches = Vec::new();
    while let [command, rest @ ..] = commands {
        let fused = rest.first().and_then(|next| fused(command, next, plan));
        commands = &rest[usize::from(fused.is_some())..];
        launches.push((*command, fused.unwrap_or_else(|| launch::of(command, plan))));
    }
    launches
}

/// Returns the launches that these commands need, in a graph and out of one.
pub fn launches_either_way(commands: &[Command], plan: &LaunchPlan) -> Vec<Launch> {
    let apart = commands.iter().map(|command| launch::of(command, plan));
    apart.chain(launches(commands, plan).into_iter().map(|(_, launch)| launch)).collect()
}

fn fused(first: &Command, second: &Command, plan: &LaunchPlan) -> Option<Launch> {
    match (first.phase, &first.op, &second.op) {
        (Phase::Decode, Op::Rope(rope), Op::Attend(attend)) => {
            Some(attention::decode(attend, Some(rope), first.rows, plan))
        }
        (Phase::Decode, Op::Route(route), Op::Dispatch(dispatch)) => {
            experts::route_and_dispatch(route, dispatch, first.rows)
        }
        (Phase::Decode, Op::Linear(linear), Op::Linear(next)) if are_a_pair(linear, next) => {
            let Finish::Project { out, .. } = next.finish else { return None };
            let alone = launch::of(first, plan);
            let tiling = plan.tiling_of(first)?;
            let blocks = tiling.blocks(next.outputs(), first.rows, plan.processors);
            let kernel = alone.kernel.paired_with(next.weight)?;
            let launch = Launch { kernel, blocks: alone.blocks + blocks, ..alone };
            Some(launch.with(next.weight).with(next.outputs()).with(out).with(blocks))
        }
        _ => None,
    }
}

/// Whether both are quantised projections, of one operand with one norm, into the same rows.
fn are_a_pair(first: &Linear, second: &Linear) -> bool {
    let shared = |linear: &Linear| match (linear.finish, linear.weight.quant) {
        (Finish::Project { norm, stride, .. }, Some(_)) => Some((linear.operand, norm, stride)),
        _ => None,
    };
    shared(first).is_some() && shared(first) == shared(second)
}
