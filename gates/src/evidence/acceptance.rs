//! What an acceptance writes down. Its verdict is a function of these alone.

use std::collections::BTreeMap;
use std::fmt;

use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};

use super::device::{Contention, Hardware, Sample, Window};
use super::timeline::Timeline;
use super::trace::{Analysis, WindowNs};
use super::{Binding, Evidence, Identity, JobAnswer, Status, Stop};
use crate::plan::{Plan, TrialId};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Start(Box<Start>),
    Gate(Box<Evidence>),
    /// Written before a leg runs, so that one that is killed still shows.
    Begun(Turn),
    Leg(Box<Leg>),
    /// Written by the next run, for a leg that was begun and never ended.
    Interrupted(Box<Interruption>),
    /// The other attempts on the same binding that the project knew of.
    Earlier(Vec<Attempt>),
    Verdict(Conclusion),
}

/// How an acceptance, or a gate or bench that failed, stood when it was last seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// When it began, in RFC 3339. This tells it from a later one in the same folder.
    pub started: String,
    /// A gate or a bench has none.
    pub folder: Option<String>,
    pub verdict: Standing,
    pub reason: String,
    /// Its own wrong token, crash or hang, which no later attempt can undo.
    pub failure: Option<String>,
    /// Where it was interrupted before any leg had shown what silence is usual. A later series may.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub silences: Vec<(Turn, Silence)>,
}

/// The part of a leg that the engine is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Load,
    WarmUp,
    Timed,
    Exit,
}

/// For how long the engine has owed a reply.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Silence {
    pub phase: Phase,
    pub seconds: f64,
}

/// What a leg's progress marks held when the verifier was stopped.
#[derive(Clone, Serialize, Deserialize)]
pub struct Interruption {
    pub turn: Turn,
    /// The answers that were whole, in the order of the levels.
    pub warm_ups: Vec<JobAnswer>,
    pub timed: Vec<JobAnswer>,
    pub stop: Option<Stop>,
    /// At the last mark. It is absent if the marks were lost.
    pub silence: Option<Silence>,
}

impl Interruption {
    pub fn unmarked(turn: Turn) -> Self {
        Self { turn, warm_ups: Vec::new(), timed: Vec::new(), stop: None, silence: None }
    }
}

/// One for each time that the command ran.
#[derive(Serialize, Deserialize)]
pub struct Start {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verifier: Option<super::Verifier>,
    /// What starts it again.
    pub command: String,
    /// In RFC 3339.
    #[serde(default)]
    pub started: String,
    pub plan: Plan,
    pub binding: Binding,
    pub hardware: Option<Hardware>,
    pub boot_id: String,
    /// What the preflight found.
    pub links: Vec<Link>,
}

/// A leg's place in the series.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    pub arm: TrialId,
    /// A leg under the profiler belongs to no round.
    pub round: Option<usize>,
}

/// One start of one engine: load, then a warm-up and a timed job at each level, then exit.
#[derive(Clone, Serialize, Deserialize)]
pub struct Leg {
    #[serde(rename = "slot")]
    pub turn: Turn,
    pub boot_id: String,
    pub engine_binary: Digest,
    pub identity: Option<Identity>,
    /// From the start of the process to the first token of the first warm-up.
    pub first_token_s: Option<f64>,
    /// In the order of the levels.
    #[serde(default)]
    pub warm_ups: Vec<JobAnswer>,
    pub levels: Vec<Level>,
    /// The longest that was seen in each phase, in seconds.
    #[serde(default)]
    pub silences: BTreeMap<Phase, f64>,
    /// As they were when the leg ended.
    #[serde(default)]
    pub comparator_files: BTreeMap<String, Digest>,
    /// An input that had changed by then, even if it had also been put back.
    #[serde(default)]
    pub changed: Option<String>,
    /// Why it did not end cleanly.
    pub stop: Option<Stop>,
    #[serde(rename = "company")]
    pub contention: Contention,
    /// The first was taken before the engine started.
    pub samples: Vec<Sample>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Level {
    pub concurrency: usize,
    pub workload: Digest,
    pub window: Window,
    pub window_ns: WindowNs,
    pub answer: JobAnswer,
    pub timeline: Timeline,
    pub trace: Option<Analysis>,
    /// How long a wave took to its end when it asked for one token a request. It is measured only
    /// where an obligation's rate starts at a first token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_tokens_s: Option<f64>,
}

/// One step in the chain of verdicts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub stage: String,
    pub status: Status,
    pub reason: String,
    pub next: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Standing {
    Accepted,
    Pending,
    NotAccepted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conclusion {
    pub verdict: Standing,
    pub reason: String,
    pub next: String,
    pub chain: Vec<Link>,
}

impl Link {
    pub fn pass(stage: &str, reason: impl Into<String>) -> Self {
        Self { stage: stage.into(), status: Status::Pass, reason: reason.into(), next: None }
    }

    pub fn fail(stage: &str, reason: impl Into<String>, next: &str) -> Self {
        Self { status: Status::Fail, next: Some(next.into()), ..Self::pass(stage, reason) }
    }

    /// Whatever is absent is reported as `what: remedy`.
    pub fn pending(stage: &str, message: &str) -> Self {
        let (reason, next) =
            message.rsplit_once(": ").map_or((message, None), |(r, n)| (r, Some(n)));
        Self { status: Status::Pending, next: next.map(Into::into), ..Self::pass(stage, reason) }
    }
}

impl Standing {
    pub fn status(self) -> Status {
        [Status::Pass, Status::Pending, Status::Fail][self as usize]
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["its load", "a warm-up", "a timed job", "its exit"][*self as usize])
    }
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["ACCEPTED", "PENDING", "NOT_ACCEPTED"][*self as usize])
    }
}
