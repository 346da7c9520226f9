//! Small made-up evidence for the judge's unit tests. It is healthy until a test edits it.
//!
//! The workload `w` has two requests, with prompts of 1 and 2 tokens and 4 output tokens each. At
//! each position of the pin `o`, the token of rank `r` is `token(request, position, r)`, and it lies
//! `r / 4` nat below the top one. The band is 0.375 nat, so rank 1 is a near-tie and rank 2 is not.

use std::collections::BTreeMap;

use proofmark_oracles::{Manifest, Pin, Ratified, Rerun, Sequence, TOP, Truth};
use proofmark_protocol::{
    Completion, Device, Digest, Floats, Hello, ModelInfo, Request, Site, Step, Summary, capability,
    counter,
};
use serde_json::json;

use super::rules::{Cause, Finding};
use crate::evidence::{Answer, Evidence, Identity, JobAnswer, Observation, Observations, Pinned};
use crate::plan::{
    Adapter, CasePlan, Claim, Comparator, JobPlan, Role, Rule, Safeguard, Trial, TrialId, Work,
    Workload,
};

pub const REQUESTS: usize = 2;
pub const OUTPUT_TOKENS: usize = 4;

pub fn token(request: usize, position: usize, rank: usize) -> u32 {
    (1000 * request + 100 * position + 2 * rank) as u32
}

pub fn logprob(rank: usize) -> f32 {
    -1.0 - rank as f32 / 4.0
}

pub fn id(spelling: &str) -> TrialId {
    spelling.to_owned().into()
}

fn sequence(request: usize) -> Sequence {
    let output_ids = (0..OUTPUT_TOKENS).map(|position| token(request, position, 0)).collect();
    Sequence { prompt_ids: vec![7; request + 1], output_ids }
}

fn model_files() -> BTreeMap<String, Digest> {
    [("config.json".into(), Digest::of("model"))].into()
}

fn pinned() -> Pinned {
    let places = (0..REQUESTS).flat_map(|request| (0..OUTPUT_TOKENS).map(move |at| (request, at)));
    let tops = places.flat_map(|(request, at)| {
        (0..TOP).map(move |rank| (token(request, at, rank), logprob(rank)))
    });
    let (top_ids, logprobs): (Vec<u32>, Vec<f32>) = tops.unzip();
    let shifted = |by: f32| Rerun {
        logprobs: Floats(logprobs.iter().map(|logprob| logprob - by).collect()),
        choices: top_ids.iter().copied().step_by(TOP).collect(),
    };
    let shifts = [
        ("bf16-sdpa", 0.125),
        ("bf16-eager", 0.25),
        ("held-out", 0.25),
        ("control-position", 1.0),
        ("control-slot", 1.0),
    ];
    let manifest = Manifest {
        format: 1,
        tool: String::new(),
        device: String::new(),
        command: String::new(),
        revision: None,
        model_files: model_files(),
        workload: Digest::of("workload"),
        outputs: Digest::of("outputs"),
        kv_dtype: None,
    };
    let reruns = shifts.map(|(name, by)| (name.into(), shifted(by))).into();
    let sequences = (0..REQUESTS).map(sequence).collect();
    let truth = Truth { sequences, top_ids, top_logprobs: Floats(logprobs) };
    let pin = Pin { digest: Digest::of("pin"), manifest, truth, reruns };
    Pinned { ratified: Ratified::new(&pin).ok(), pin, names: None }
}

fn workload() -> Workload {
    let request = |index| Request {
        prompt_ids: Some(sequence(index).prompt_ids),
        max_tokens: Some(OUTPUT_TOKENS),
        ..Request::default()
    };
    Workload {
        path: "w.toml".into(),
        digest: Digest::of("workload"),
        requests: (0..REQUESTS).map(request).collect(),
        events: Vec::new(),
        version: None,
        cohorts: Vec::new(),
        chats: BTreeMap::new(),
        fields: Vec::new(),
    }
}

pub fn hello() -> Hello {
    let settings = [
        ("backend", "cpu"),
        ("graph", "on"),
        ("kv-dtype", "bf16"),
        ("kv-tokens", "64"),
        ("slots", "2"),
        ("version", "1.0"),
    ];
    Hello {
        protocol: 1,
        engine: "engine 1.0".into(),
        build: Digest::of("build"),
        capabilities: [capability::TEACHER_FORCING.into()].into(),
        settings: settings.map(|(name, value)| (name.into(), value.into())).into(),
        device: Device { site: Site::Cpu, name: "processor".into(), architecture: "x86_64".into() },
        model: ModelInfo {
            folder: ".".into(),
            files: model_files().into_keys().collect(),
            revision: None,
            shape: Default::default(),
        },
    }
}

/// What an engine that agrees with the oracle answers in this role, at concurrency 1 or 2.
pub fn answer(role: &Role, concurrency: usize) -> JobAnswer {
    let completion = |index| {
        let Sequence { prompt_ids, output_ids } = sequence(index);
        let probed = match role {
            Role::ForcedBy(_) | Role::FreeBeside(_) | Role::Scoring(_) => TOP,
            Role::Retraced => 1,
            _ => 0,
        };
        Completion {
            index,
            logprobs: vec![logprob(0); OUTPUT_TOKENS],
            top_ids: if probed > 0 { output_ids.clone() } else { Vec::new() },
            probes: Floats(Vec::from_iter((0..probed).map(logprob)).repeat(OUTPUT_TOKENS)),
            digests: output_ids.iter().map(u32::to_string).collect(),
            prompt_ids,
            output_ids,
            ..Completion::default()
        }
    };
    let count = REQUESTS * (OUTPUT_TOKENS - 1) / concurrency;
    let steps = vec![Step { live: concurrency, padded: concurrency, state: None }; count];
    JobAnswer {
        completions: (0..REQUESTS).map(completion).collect(),
        summary: Summary {
            counters: [(counter::GRAPH_REPLAYS.into(), count as u64)].into(),
            steps,
        },
        overlap: Some(concurrency),
        draws: BTreeMap::new(),
        layers: None,
    }
}

/// Returns evidence with every safeguard, and with no trial or claim yet.
pub fn evidence() -> Evidence {
    let safeguards = Vec::from_iter(Safeguard::ALL.iter().map(|(safeguard, _)| safeguard));
    let plan = json!({
        "spec": "s.md", "digest": Digest::of("spec"), "backend": "cpu", "architectures": [], "timeout_s": 1,
        "model": {"source": "model", "files": model_files()}, "oracles": {"o": {"pin": "pin", "workload": "w"}},
        "workloads": {"w": workload()}, "trials": {}, "claims": [], "benches": [], "safeguards": safeguards,
    });
    let evidence = json!({
        "format": 1, "command": "proofmark", "plan": plan, "oracles": {}, "mutants": {}, "red": {},
        "engine_binary": Digest::of("binary"), "catalogue": Digest::of("catalogue"),
        "shipped": Observations::new("cpu", &Digest::of("build")),
    });
    Evidence {
        verifier: None,
        oracles: [("o".into(), pinned())].into(),
        ..serde_json::from_value(evidence).unwrap()
    }
}

/// Returns evidence with one claim, whose trials all ran at concurrency 2.
pub fn claimed(rule: Rule, trials: &[&str]) -> Evidence {
    let mut evidence = evidence();
    evidence.add_claim(rule, trials);
    evidence
}

impl Evidence {
    /// Adds a trial of the built engine, and its healthy answer.
    pub fn add_trial(&mut self, spelling: &str, concurrency: usize) {
        let id = id(spelling);
        let oracle = matches!(id.role, Role::ForcedBy(_) | Role::FreeBeside(_) | Role::Scoring(_))
            .then(|| "o".into());
        let job = JobPlan {
            workload: "w".into(),
            concurrency,
            oracle,
            free: matches!(id.role, Role::FreeBeside(_)),
            state: id.role == Role::WithState,
            retraces: (id.role == Role::Retraced).then(|| id.in_role(Role::Free)),
            taps: None,
            warm_ups: None,
        };
        let identity = json!({"hello": hello(), "model_files": model_files()});
        let observation = json!({"identity": identity, "fired": false, "outcome": {"Ok": Answer::Job(answer(&id.role, concurrency))}});
        self.plan.trials.insert(id.clone(), Trial::new(BTreeMap::new(), Work::Job(job)));
        self.shipped.trials.insert(id, serde_json::from_value(observation).unwrap());
    }

    /// Adds a claim with no mutants, and at concurrency 2 those of its trials that are new.
    pub fn add_claim(&mut self, rule: Rule, trials: &[&str]) {
        for spelling in trials {
            if !self.plan.trials.contains_key(&id(spelling)) {
                self.add_trial(spelling, 2);
            }
        }
        let id = format!("claim-{}", self.plan.claims.len());
        let claim: Claim = serde_json::from_value(
            json!({"id": id, "says": "", "rule": rule, "trials": trials, "kills": []}),
        )
        .unwrap();
        self.plan.claims.push(claim);
    }

    /// Makes a trial one of the comparator `name`, which is pinned at the version that it reports.
    pub fn install(&mut self, spelling: &str, name: &str, adapter: Adapter) {
        let comparator: Comparator = serde_json::from_value(
            json!({"adapter": adapter, "version": "1.0", "command": [name], "environment": {}}),
        )
        .unwrap();
        self.plan.comparators.insert(name.into(), comparator);
        self.trial_mut(spelling).engine = Some(name.into());
        self.identity_mut(spelling).engine = Some(name.into());
        self.hello_mut(spelling).build = Digest::of(name);
    }

    /// Makes a trial one of the first claim's own cases, with this answer.
    pub fn answer_cases(&mut self, spelling: &str, answer: Answer) {
        let rule = self.plan.claims[0].rule;
        let cases = CasePlan { rule, workload: "w".into(), concurrency: 2, oracle: "o".into() };
        self.trial_mut(spelling).work = Work::Cases(cases);
        self.observation_mut(spelling).outcome = Ok(answer);
    }

    pub fn trial_mut(&mut self, spelling: &str) -> &mut Trial {
        self.plan.trials.get_mut(&id(spelling)).unwrap()
    }

    pub fn workload_mut(&mut self) -> &mut Workload {
        self.plan.workloads.get_mut("w").unwrap()
    }

    pub fn pinned_mut(&mut self) -> &mut Pinned {
        self.oracles.get_mut("o").unwrap()
    }

    pub fn observation_mut(&mut self, spelling: &str) -> &mut Observation {
        self.shipped.trials.get_mut(&id(spelling)).unwrap()
    }

    pub fn identity_mut(&mut self, spelling: &str) -> &mut Identity {
        self.observation_mut(spelling).identity.as_mut().unwrap()
    }

    pub fn hello_mut(&mut self, spelling: &str) -> &mut Hello {
        &mut self.identity_mut(spelling).hello
    }

    /// Changes a setting that the trial's engine resolved.
    pub fn resolve(&mut self, spelling: &str, setting: &str, value: &str) {
        self.hello_mut(spelling).settings.insert(setting.into(), value.into());
    }

    pub fn answer_mut(&mut self, spelling: &str) -> &mut JobAnswer {
        let Ok(Answer::Job(answer)) = &mut self.observation_mut(spelling).outcome else {
            panic!("`{spelling}` ran no job")
        };
        answer
    }

    pub fn completion_mut(&mut self, spelling: &str, request: usize) -> &mut Completion {
        &mut self.answer_mut(spelling).completions[request]
    }

    /// Returns what the first claim's check finds of the shipped engine.
    pub fn finding(&self) -> Finding {
        self.judge().check(&self.plan.claims[0], &self.shipped)
    }
}

/// What a finding must be, with words that its detail must hold.
#[derive(Debug)]
pub enum Wanted {
    Holds(&'static str),
    Broken(Cause, &'static str),
    Guard(&'static str),
    Pending(&'static str),
}

impl Wanted {
    #[track_caller]
    pub fn assert(&self, finding: &Finding) {
        let words = match (self, finding) {
            (Self::Holds(words), Finding::Holds(_))
            | (Self::Guard(words), Finding::Broken(Cause::Guard, _))
            | (Self::Pending(words), Finding::Pending(_) | Finding::Unobserved(_)) => Some(words),
            (Self::Broken(wanted, words), Finding::Broken(cause, _)) if wanted == cause => {
                Some(words)
            }
            _ => None,
        };
        assert!(
            words.is_some_and(|words| finding.detail().contains(words)),
            "wanted {self:?}, and found {finding:?}"
        );
    }
}

/// An edit of healthy evidence, and what the first claim's check must then find.
pub type Case = (fn(&mut Evidence), Wanted);

#[track_caller]
pub fn check(healthy: fn() -> Evidence, cases: &[Case]) {
    for (edit, wanted) in cases {
        let mut evidence = healthy();
        edit(&mut evidence);
        wanted.assert(&evidence.finding());
    }
}
