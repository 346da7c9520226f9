//! A made-up series that is accepted until a test edits it.
//!
//! The candidate `a` is a built engine, and must repeat its gated tokens. It is exactly twice as fast
//! as the comparator `b`, which the prefix rule qualified. Each leg is at concurrency 1, then 2.

mod failures;
mod figures;
mod legs;
mod series;

use proofmark_protocol::Digest;
use serde_json::json;

use super::*;
use crate::evidence::acceptance::Standing::{Accepted, NotAccepted, Pending};
use crate::evidence::acceptance::{Entry, Level};
use crate::evidence::device::{Sample, Window};
use crate::evidence::timeline::tests::timeline;
use crate::judge::fixtures::{self, id};
use crate::plan::{Adapter, Metric};

const B: &str = "b (free beside o)";

fn verdict(status: Status) -> Verdict {
    let verdict = json!({"claim": "c", "status": status, "detail": "so it is", "mutants": {}});
    serde_json::from_value(verdict).unwrap()
}

fn gate() -> Gate {
    let mut evidence = fixtures::evidence();
    evidence.add_trial("a", 2);
    evidence.add_trial(B, 2);
    evidence.install(B, "b", Adapter::Protocol);
    let against =
        json!({"arm": B, "at_least": [2, 2], "metrics": [Metric::Aggregate], "switches": []});
    let accept = json!({"workload": "w", "concurrencies": [1, 2], "pairs": 6, "candidate": "a", "against": [against]});
    evidence.plan.accept = serde_json::from_value(accept).unwrap();
    Gate { evidence: Box::new(evidence), verdicts: vec![verdict(Status::Pass)] }
}

fn turn(arm: &str, round: usize) -> Turn {
    Turn { arm: id(arm), round: Some(round) }
}

/// Its levels run from second 10 to 20, and from 30 to 40.
fn leg(gate: &Evidence, turn: Turn) -> Leg {
    let level = |concurrency: usize, words| {
        let mut timeline = timeline(words);
        timeline.0.iter_mut().for_each(|it| it.0 *= if turn.arm == id(B) { 2 } else { 1 });
        Level {
            concurrency,
            workload: Digest::of("workload"),
            window: Window(20.0 * concurrency as f64 - 10.0, 20.0 * concurrency as f64),
            window_ns: 0..=0,
            answer: fixtures::answer(&turn.arm.role, concurrency),
            timeline,
            trace: None,
            first_tokens_s: None,
        }
    };
    let levels = vec![level(1, "f0 e0 f1 e1"), level(2, "f0,1 e0,1")];
    let mut warm_ups = Vec::from_iter(levels.iter().map(|level| level.answer.clone()));
    warm_ups[0].completions.pop();
    Leg {
        boot_id: "boot".into(),
        engine_binary: gate.engine_binary.clone(),
        identity: gate.shipped.trials[&turn.arm].identity.clone(),
        first_token_s: None,
        warm_ups,
        levels,
        silences: Default::default(),
        comparator_files: Default::default(),
        changed: None,
        stop: None,
        contention: Default::default(),
        samples: vec![Sample::default()],
        turn,
    }
}

fn start(gate: &Gate) -> Box<Start> {
    let receipt = Statement::issue(&gate.evidence, gate.verdicts.clone(), Digest::of(""));
    Box::new(Start {
        verifier: None,
        command: "again".into(),
        started: "today".into(),
        plan: gate.evidence.plan.clone(),
        binding: receipt.unwrap().binding,
        hardware: None,
        boot_id: "boot".into(),
        links: vec![Link::pass("device", "it is there")],
    })
}

/// Its legs are `a`, `b`, `b`, `a`, and so on.
fn accepted() -> Journal {
    let mut journal = Journal::default();
    let gate = gate();
    journal.push(Entry::Start(start(&gate)));
    journal.gates.push(gate);
    for round in 0..6 {
        for arm in order(round, 2) {
            journal.run(turn(["a", B][arm], round));
        }
    }
    journal
}

impl Journal {
    fn run(&mut self, turn: Turn) -> &mut Leg {
        self.push(Entry::Begun(turn.clone()));
        self.push(Entry::Leg(Box::new(leg(&self.gates[0].evidence, turn))));
        self.legs.last_mut().unwrap()
    }

    fn keep_legs(&mut self, count: usize) {
        self.legs.truncate(count);
        self.begun = count;
    }

    fn gate(&mut self) -> &mut Evidence {
        &mut self.gates[0].evidence
    }

    fn start(&mut self) -> &mut Start {
        self.start.as_mut().unwrap()
    }

    fn accept(&mut self) -> &mut Acceptance {
        self.start().plan.accept.as_mut().unwrap()
    }

    fn predate(&mut self, safeguard: Safeguard) {
        self.start().plan.safeguards.remove(&safeguard);
        self.gate().plan.safeguards.remove(&safeguard);
    }

    /// Changes a setting of an arm, in the gate and in every leg.
    fn resolve(&mut self, arm: &str, setting: &str, value: &str) {
        self.gate().resolve(arm, setting, value);
        for leg in self.legs.iter_mut().filter(|leg| leg.turn.arm == id(arm)) {
            leg.resolve(setting, value);
        }
    }

    fn assessment(&self) -> Assessment {
        self.assess().unwrap().0
    }

    fn due(&self) -> String {
        match self.assess().unwrap().1 {
            Due::Gate => "gate".into(),
            Due::Leg(Turn { arm, round }) => format!("{} in {}", arm.name, round.unwrap()),
            Due::Nothing => "nothing".into(),
        }
    }
}

impl Leg {
    fn hello(&mut self) -> &mut proofmark_protocol::Hello {
        &mut self.identity.as_mut().unwrap().hello
    }

    fn resolve(&mut self, setting: &str, value: &str) {
        self.hello().settings.insert(setting.into(), value.into());
    }

    fn share(&mut self) -> &mut Self {
        self.contention.intruders.push("python (7)".into());
        self
    }
}

/// An edit, the verdict that it gives, and words that its reason and next action must hold.
type Case = (fn(&mut Journal), Standing, &'static str);

/// The series must also have `due` to do next.
#[track_caller]
fn check(due: &str, cases: &[Case]) {
    for (edit, standing, words) in cases {
        let mut journal = accepted();
        edit(&mut journal);
        let Conclusion { verdict, reason, next, .. } = journal.assessment().conclusion;
        let said = format!("{reason}. Next: {next}");
        assert!(
            verdict == *standing && said.contains(words),
            "wanted `{words}`: {verdict}, {said}"
        );
        assert_eq!(journal.due(), due, "{said}");
    }
}
