//! From records to a verdict. No IO.

mod failures;
pub mod figures;
mod journal;
mod leg;
#[cfg(test)]
mod tests;

use proofmark_protocol::{Digest, Settings, Site};
use serde::Serialize;

pub use self::failures::NEVER_UNDONE;
use self::figures::{Comparison, Figures, Timed};
pub use self::journal::{Gate, Journal};
pub use self::leg::{MASKED_TOKENS, tokens};
use super::receipt::Statement;
use super::rules::{Checked, guard, switches};
use super::statistics::{Interval, median, order};
use super::unproven;
use super::verdict::Verdict;
use super::wording::Wording;
use crate::evidence::acceptance::{Attempt, Conclusion, Leg, Link, Standing, Start, Turn};
use crate::evidence::device::Hardware;
use crate::evidence::{Evidence, Status};
use crate::plan::{Acceptance, Obligation, Plan, Safeguard};

/// The share of a request's time by which its first token may come late. It raises a rate as much.
const MOST_LATENESS: f64 = 0.05;
const CORRECTNESS: &str = "correctness";
const MEND: &str = "mend the engine or its set-up, and start a new run";

#[derive(Serialize)]
pub struct Assessment {
    pub spec: String,
    /// The verifier that last worked on the series.
    pub verifier: Option<crate::evidence::Verifier>,
    pub hardware: Option<Hardware>,
    #[serde(flatten)]
    pub conclusion: Conclusion,
    pub claims: Vec<Verdict>,
    pub figures: Vec<Figures>,
    pub comparisons: Vec<Comparison>,
    /// A wrong token, a crash or a hang in this series.
    pub failure: Option<String>,
    /// The other attempts on the same binding.
    pub earlier: Vec<Attempt>,
    /// What today's verifier makes sure of, and the one that ran this series did not.
    pub predates: Vec<&'static str>,
}

/// What the series should do now.
pub enum Due {
    Gate,
    Leg(Turn),
    /// It has ended, or cannot go on.
    Nothing,
}

fn passes(links: &[Link]) -> bool {
    links.iter().all(|link| link.status == Status::Pass)
}

impl Journal {
    /// `None` for a folder in which nothing was started.
    pub fn assess(&self) -> Option<(Assessment, Due)> {
        let start = self.start.as_ref()?;
        let mut assessor = Assessor {
            journal: self,
            start,
            accept: start.plan.accept.as_ref()?,
            chain: start.links.clone(),
            claims: Vec::new(),
            figures: Vec::new(),
            comparisons: Vec::new(),
        };
        let mut due = if passes(&assessor.chain) { assessor.all() } else { Due::Nothing };
        let mut failure = None;
        if start.plan.has(Safeguard::EveryFailure) {
            failure = self.failure(assessor.accept);
            if !assessor.remember(failure.as_ref()) {
                due = Due::Nothing;
            }
        }
        let Assessor { chain, claims, figures, comparisons, .. } = assessor;
        let spec = start.plan.spec.clone();
        let hardware = start.hardware.clone();
        let conclusion = Conclusion::of(chain, start);
        Some((
            Assessment {
                spec,
                verifier: start.verifier.clone(),
                hardware,
                conclusion,
                claims,
                figures,
                comparisons,
                failure,
                earlier: self.earlier.clone(),
                predates: start.plan.predates(),
            },
            due,
        ))
    }
}

impl Conclusion {
    fn of(chain: Vec<Link>, start: &Start) -> Self {
        let status = Status::worst(chain.iter().map(|link| link.status));
        let (verdict, reason, next) = match chain.iter().find(|link| link.status == status) {
            Some(link) if status != Status::Pass => (
                if status == Status::Fail { Standing::NotAccepted } else { Standing::Pending },
                format!("{}: {}", link.stage, link.reason),
                link.next.clone().unwrap_or(format!("run `{}`", start.command)),
            ),
            _ => (
                Standing::Accepted,
                "every obligation is met, by engines that passed their gate".into(),
                "write the report, and publish it with the evidence".into(),
            ),
        };
        Self { verdict, reason, next, chain }
    }

    /// Whether a stored conclusion says what `today` does.
    pub fn agrees_with(&self, today: &Self, wording: Wording) -> bool {
        let links = |(stored, today): (&Link, &Link)| {
            let [then, now] = [stored, today].map(|link| link.next.as_deref().unwrap_or_default());
            (&stored.stage, stored.status) == (&today.stage, today.status)
                && wording.agree(&stored.reason, &today.reason)
                && wording.agree(then, now)
        };
        (self.verdict, self.chain.len()) == (today.verdict, today.chain.len())
            && wording.agree(&self.reason, &today.reason)
            && wording.agree(&self.next, &today.next)
            && self.chain.iter().zip(&today.chain).all(links)
    }
}

struct Assessor<'r> {
    journal: &'r Journal,
    start: &'r Start,
    accept: &'r Acceptance,
    chain: Vec<Link>,
    claims: Vec<Verdict>,
    figures: Vec<Figures>,
    comparisons: Vec<Comparison>,
}

impl<'r> Assessor<'r> {
    fn all(&mut self) -> Due {
        let Some(Gate { evidence: gate, verdicts }) = self.journal.gates.last() else {
            self.chain.push(Link::pending(CORRECTNESS, "the gate has not run"));
            return Due::Gate;
        };
        self.claims = verdicts.clone();
        let link = self.correctness(gate);
        let status = link.status;
        self.chain.push(link);
        if status != Status::Pass {
            return if status == Status::Pending { Due::Gate } else { Due::Nothing };
        }
        for leg in self.timed_legs() {
            if let Err(finding) = leg::leg(gate, self.accept, leg) {
                self.chain.push(Link::fail("legs", finding.detail(), MEND));
                return Due::Nothing;
            }
        }
        let (rounds, due) = self.rounds();
        self.chain.push(self.progress(rounds.len()));
        for (index, level) in self.accept.levels().iter().enumerate() {
            if let Err(finding) = self.level(gate, &rounds, index) {
                self.chain.push(Link::fail(&level.name, finding.detail(), MEND));
            }
        }
        due
    }

    /// Adds what went wrong outside the timed levels, and says whether the series may go on. It
    /// counts whatever the last preflight found, and whatever came after it.
    fn remember(&mut self, failure: Option<&String>) -> bool {
        let gates = self.journal.gates.iter().filter_map(|gate| open_claim(&gate.verdicts));
        let failed = gates.filter(|link| link.status == Status::Fail);
        let failed = failed.chain(failure.map(|why| Link::fail("legs", why, NEVER_UNDONE)));
        let mut may_go_on = true;
        for (link, allows) in failed.map(|link| (link, false)).chain(self.journal.objections()) {
            may_go_on &= allows;
            match self.chain.iter_mut().find(|shown| shown.reason == link.reason) {
                Some(shown) => shown.next = link.next,
                // It comes before whatever is only not done yet, so that it gives the next action.
                None => {
                    let undone = self.chain.iter().position(|it| it.status == Status::Pending);
                    self.chain.insert(undone.unwrap_or(self.chain.len()), link);
                }
            }
        }
        may_go_on
    }

    fn correctness(&self, gate: &Evidence) -> Link {
        if let Some(link) = open_claim(&self.claims) {
            return link;
        }
        match Statement::issue(gate, self.claims.clone(), Digest::of("")) {
            Err(why) => Link::pending(CORRECTNESS, &format!("there is no receipt, since {why}")),
            Ok(receipt) if receipt.binding != self.start.binding => Link::fail(
                CORRECTNESS,
                "the gate ran on other inputs than this series",
                "start a new run",
            ),
            Ok(receipt) if receipt.device.site == Site::Simulated => Link::pending(
                CORRECTNESS,
                "a simulated device unlocks no speed figure: use a physical one",
            ),
            Ok(receipt) => {
                let count = self.claims.len();
                let kind = receipt.mutant_kind;
                let unproven = String::from_iter(
                    unproven::sentences(&receipt.unproven).map(|it| format!(". {it}")),
                );
                Link::pass(
                    CORRECTNESS,
                    format!("{count} claims hold, and caught their faults ({kind}){unproven}"),
                )
            }
        }
    }

    /// Neither void nor under the profiler.
    fn timed_legs(&self) -> impl Iterator<Item = &'r Leg> + Clone + use<'r> {
        self.journal.legs.iter().filter(|leg| leg.turn.round.is_some() && leg.void().is_none())
    }

    /// The whole rounds, each a leg for each arm from one boot, and the next leg to run.
    fn rounds(&self) -> (Vec<Vec<&'r Leg>>, Due) {
        let arms = self.accept.arms();
        let mut whole = Vec::new();
        for round in 0..self.accept.pairs {
            let turn = |arm: usize| Turn { arm: arms[arm].clone(), round: Some(round) };
            let find = |arm, boot: &str| {
                self.timed_legs().find(|leg| leg.turn == turn(arm) && leg.boot_id == boot)
            };
            let in_boot = |leg: &Leg| (0..arms.len()).map(|arm| find(arm, &leg.boot_id)).collect();
            match self.timed_legs().find_map(in_boot) {
                Some(legs) => whole.push(legs),
                None => {
                    let next = order(round, arms.len())
                        .find(|arm| find(*arm, &self.start.boot_id).is_none());
                    return (whole, next.map_or(Due::Nothing, |arm| Due::Leg(turn(arm))));
                }
            }
        }
        (whole, Due::Nothing)
    }

    fn progress(&self, rounds: usize) -> Link {
        let Journal { legs, begun, .. } = self.journal;
        let void = legs.iter().filter_map(Leg::void).count();
        let pairs = self.accept.pairs;
        let cut = begun.saturating_sub(legs.len());
        let done =
            format!("{rounds} of {pairs} rounds, with {void} legs void and {cut} interrupted");
        match legs.last().and_then(Leg::void) {
            _ if rounds == pairs => Link::pass("legs", done),
            Some(why) => Link::pending("legs", &format!("{done}, since {why}")),
            None => Link::pending("legs", &done),
        }
    }

    /// A failure in any leg stays, even if that leg's round was later run again.
    fn level(&mut self, gate: &Evidence, rounds: &[Vec<&'r Leg>], index: usize) -> Checked<()> {
        let accept = self.accept;
        let planned = &accept.levels()[index];
        let timed = |leg: &'r Leg| {
            let found = leg::leg(gate, accept, leg)?;
            let level = &leg.levels[index];
            Ok(Timed { leg, level, times: leg::level(gate, planned, &leg.turn.arm, found, level)? })
        };
        self.timed_legs().try_for_each(|leg| timed(leg).map(drop))?;
        if rounds.len() < accept.pairs {
            return Ok(());
        }
        let arm =
            |arm: usize| rounds.iter().map(|legs| timed(legs[arm])).collect::<Checked<Vec<_>>>();
        let arms = (0..accept.arms().len()).map(arm).collect::<Checked<Vec<_>>>()?;
        let figures = arms.iter().filter_map(|runs| Figures::of(&gate.plan, planned, runs));
        let figures = Vec::from_iter(figures);
        if gate.plan.has(Safeguard::PromptFirstTokens) && accept.counts_from_a_first_token() {
            prompt_first_tokens(&arms[0])?;
        }
        for (at, obligation) in (1..).zip(&accept.against) {
            switched(&gate.plan, obligation, &arms[0], &arms[at])?;
            self.obligation(obligation, index, [&figures[0], &figures[at]]);
        }
        self.memory(&figures[0]);
        self.figures.extend(figures);
        Ok(())
    }

    fn obligation(&mut self, obligation: &Obligation, index: usize, [ours, theirs]: [&Figures; 2]) {
        let concurrency = ours.concurrency;
        let at_least = obligation.at_least[index];
        let stage = &ours.level;
        let against = &obligation.arm.name;
        for &metric in &obligation.metrics {
            let ratios = ours.rounds.iter().zip(&theirs.rounds).map(|(a, b)| metric.ratio(a, b));
            let ratios = Vec::from_iter(ratios);
            let name = metric.name();
            let Some(interval @ Interval { median, low, high, .. }) = Interval::of(&ratios) else {
                self.chain.push(Link::fail(
                    stage,
                    format!("{name} is undefined"),
                    "use longer outputs",
                ));
                continue;
            };
            let reason = format!(
                "{name} is {median:.3} times that of `{against}` ({low:.3} to {high:.3}), and must be at least {at_least}"
            );
            self.chain.push(match (interval.reaches(at_least), high < at_least) {
                (true, _) => Link::pass(stage, reason),
                (_, true) => {
                    Link::fail(stage, reason, "make the candidate faster, and start a new run")
                }
                _ => Link::fail(
                    stage,
                    reason + "; that is inconclusive",
                    "commit more `pairs`, and start a new run",
                ),
            });
            let against = against.into();
            self.comparisons.push(Comparison {
                against,
                level: stage.clone(),
                concurrency,
                metric,
                at_least,
                ratios,
                interval,
            });
        }
    }

    fn memory(&mut self, ours: &Figures) {
        let stage = &ours.level;
        for (what, most, peak) in [
            ("device memory", self.accept.most_device_bytes, ours.peak_device_bytes),
            ("host RSS", self.accept.most_rss_bytes, ours.peak_rss_bytes),
        ] {
            let Some(most) = most else { continue };
            let bytes = peak.map_or("unknown".into(), |peak| format!("{peak} bytes"));
            let reason = format!("peak {what} is {bytes}, and must be at most {most}");
            self.chain.push(match peak.is_some_and(|peak| peak <= most) {
                true => Link::pass(stage, reason),
                false => {
                    Link::fail(stage, reason, "make the candidate smaller, and start a new run")
                }
            });
        }
    }
}

/// Returns the link for the worst claim, unless they all pass.
fn open_claim(claims: &[Verdict]) -> Option<Link> {
    let claim = claims.iter().rev().max_by_key(|claim| claim.status)?;
    let reason = format!("the claim `{}` is {}, since {}", claim.claim, claim.status, claim.detail);
    match claim.status {
        Status::Pass => None,
        Status::Pending => Some(Link::pending(CORRECTNESS, &reason)),
        Status::Fail => Some(Link::fail(CORRECTNESS, reason, MEND)),
    }
}

/// An engine that holds its replies back would seem to decode in no time. So its earliest first
/// token must come by the time at which a wave of first tokens alone had ended.
fn prompt_first_tokens(runs: &[Timed]) -> Checked<()> {
    let lateness = |run: &Timed| {
        let first = run.times.iter().map(|times| times.tokens[0]).fold(f64::INFINITY, f64::min);
        let end = run.times.iter().map(|times| times.end).fold(f64::INFINITY, f64::min);
        (first - run.level.first_tokens_s.unwrap_or(0.0)) / end
    };
    let lateness = median(&Vec::from_iter(runs.iter().map(lateness)));
    guard(lateness <= MOST_LATENESS, || {
        let percent = 100.0 * lateness;
        format!(
            "the candidate reports its first token {percent:.0}% of a request late, which would raise its rate; it must flush each reply"
        )
    })
}

/// Two arms of one binary resolved to differ in their switches only, and those took effect.
fn switched(plan: &Plan, obligation: &Obligation, ours: &[Timed], theirs: &[Timed]) -> Checked<()> {
    let Some(witness) = &obligation.witness else { return Ok(()) };
    let unknown = Settings::new();
    for (a, b) in ours.iter().zip(theirs) {
        switches::took_effect(witness, [a, b].map(|run| &run.level.answer.summary))?;
        let settings = [a, b].map(|run| run.leg.identity.as_ref().map(|it| &it.hello.settings));
        let arms = [a, b].map(|run| &run.leg.turn.arm);
        switches::alone_differ(
            plan,
            arms,
            settings.map(|it| it.unwrap_or(&unknown)),
            &obligation.switches,
        )?;
    }
    Ok(())
}
