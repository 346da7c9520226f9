//! What no contention, interruption or second try can undo: a wrong token, a crash or a hang.

use super::{Gate, Journal, leg};
use crate::evidence::acceptance::{Interruption, Link, Silence, Turn};
use crate::evidence::acceptance::{Leg, Phase};
use crate::evidence::{Evidence, JobAnswer, Status, Stop};
use crate::judge::rules::{self, Checked};
use crate::plan::Acceptance;

/// A silence is usual up to twice the longest in the arm's finished legs, and this much more.
const SLACK_S: f64 = 1.0;
/// One that lasts this many times the usual is a hang.
const HANG_FACTOR: f64 = 10.0;

pub const NEVER_UNDONE: &str = "mend the engine. If the machine was at fault, say how in the spec \
    and commit that, since no run on these very inputs can pass";

/// Whether the engine had stalled when its leg was interrupted.
enum Stall {
    No,
    /// No leg of its arm has finished yet, to show what is usual.
    NotYetKnown(String),
    CannotTell(String),
    Hang(String),
}

impl Journal {
    /// Returns the first wrong token, crash or hang. What ran on changed inputs is left out, since
    /// it says nothing of the binding.
    pub(super) fn failure(&self, accept: &Acceptance) -> Option<String> {
        let gate = &self.gates.last()?.evidence;
        let mut legs = self.legs.iter().filter(|leg| leg.changed.is_none());
        let in_leg = |leg: &Leg| {
            let timed = Vec::from_iter(leg.levels.iter().map(|level| &level.answer));
            let stop = leg.stop.as_ref().filter(|_| leg.absence().is_none());
            conduct(gate, accept, &leg.turn, &leg.warm_ups, &timed, stop).err()
        };
        let in_interrupted = |cut: &Interruption| {
            let timed = Vec::from_iter(&cut.timed);
            match conduct(gate, accept, &cut.turn, &cut.warm_ups, &timed, cut.stop.as_ref()) {
                Err(finding) => Some(finding.detail()),
                Ok(()) => match self.stall(&cut.turn, cut.silence) {
                    Stall::Hang(why) => Some(why),
                    _ => None,
                },
            }
        };
        let in_earlier = |(turn, silence): &(Turn, Silence)| match self.stall(turn, Some(*silence))
        {
            Stall::Hang(why) => Some(format!("in an earlier attempt, {why}")),
            _ => None,
        };
        (self.gates.iter().find_map(Gate::failure))
            .or_else(|| legs.find_map(in_leg).map(|finding| finding.detail()))
            .or_else(|| self.interrupted().find_map(in_interrupted))
            .or_else(|| self.earlier.iter().flat_map(|it| &it.silences).find_map(in_earlier))
    }

    /// Returns the interruptions that no finished leg of this series can yet explain.
    pub fn unexplained_silences(&self) -> Vec<(Turn, Silence)> {
        let silences = self.interrupted().filter_map(|cut| Some((cut.turn.clone(), cut.silence?)));
        silences
            .filter(|(turn, silence)| {
                matches!(self.stall(turn, Some(*silence)), Stall::NotYetKnown(_))
            })
            .collect()
    }

    /// Returns what else keeps the series from a pass, each with whether more legs may run.
    pub(super) fn objections(&self) -> Vec<(Link, bool)> {
        let mut objections = Vec::new();
        for attempt in &self.earlier {
            if let Some(failure) = &attempt.failure {
                let reason = format!("the attempt of {} failed: {failure}", attempt.started);
                objections.push((Link::fail("earlier attempts", reason, NEVER_UNDONE), false));
            }
        }
        let gated = self.gates.last().map(|gate| &gate.evidence.plan.comparator_files);
        let changed = |leg: &Leg| {
            let is_other = Some(&leg.comparator_files) != gated;
            leg.changed.clone().or(is_other.then(|| "a comparator's file".into()))
        };
        if let Some(what) = self.legs.iter().find_map(changed) {
            let reason = format!("{what} changed during the series");
            objections.push((Link::fail("inputs", reason, "start a new run"), false));
        }
        for cut in self.interrupted() {
            let (message, may_go_on) = match self.stall(&cut.turn, cut.silence) {
                Stall::No | Stall::Hang(_) => continue,
                Stall::NotYetKnown(why) => (why, true),
                Stall::CannotTell(why) => (
                    why + ", which may have been a hang: start a new run, with another --out",
                    false,
                ),
            };
            objections.push((Link::pending("interruption", &message), may_go_on));
        }
        objections
    }

    /// Whoever stops an engine that has been no more silent than usual cannot be reacting to a hang.
    fn stall(&self, turn: &Turn, silence: Option<Silence>) -> Stall {
        let name = &turn.arm.name;
        let Some(Silence { phase, seconds }) = silence else {
            return Stall::CannotTell(format!("a leg of `{name}` ended with no progress marks"));
        };
        let is_peer = |leg: &&Leg| leg.turn.arm == turn.arm && leg.void().is_none();
        let longest = |leg: &Leg| leg.silences.get(&phase).copied().unwrap_or(0.0);
        let longest = self.legs.iter().filter(is_peer).map(longest).reduce(f64::max);
        let usual = 2.0 * longest.unwrap_or(0.0) + SLACK_S;
        let why = format!("`{name}` was interrupted after {seconds:.1} s of silence in {phase}");
        // A cold disk can make a load many times slower, and so can a profiler any phase.
        let is_comparable = phase != Phase::Load && turn.round.is_some();
        if seconds <= usual {
            Stall::No
        } else if longest.is_none() {
            Stall::NotYetKnown(why)
        } else if is_comparable && seconds >= HANG_FACTOR * usual {
            Stall::Hang(format!("{why}, where {usual:.1} s is usual, so it hung"))
        } else {
            Stall::CannotTell(why)
        }
    }
}

impl Gate {
    fn failure(&self) -> Option<String> {
        let evidence = &self.evidence;
        let claims = evidence.plan.claims.iter().zip(&self.verdicts);
        let mut failed = claims.filter(|(_, verdict)| verdict.status == Status::Fail);
        let failure =
            failed.find_map(|(claim, _)| evidence.judge().engine_failure(claim, &evidence.shipped));
        failure.filter(|_| evidence.changed.is_none())
    }
}

/// Checks every answer that a leg got, and how it stopped.
fn conduct(
    gate: &Evidence,
    accept: &Acceptance,
    turn: &Turn,
    warm_ups: &[JobAnswer],
    timed: &[&JobAnswer],
    stop: Option<&Stop>,
) -> Checked<()> {
    for (index, level) in accept.levels().iter().enumerate() {
        let requests = gate.plan.workloads[level.workload].at(level.concurrency);
        let wave = &requests[..level.concurrency];
        if let Some(answer) = timed.get(index) {
            let asked = if turn.round.is_some() { requests } else { wave };
            leg::tokens(gate, &turn.arm, asked, answer)?;
        }
        if let Some(answer) = warm_ups.get(index) {
            leg::tokens(gate, &turn.arm, wave, answer)?;
        }
    }
    stop.map_or(Ok(()), |stop| Err(rules::stopped(&turn.arm.name, stop)))
}
