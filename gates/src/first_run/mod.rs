//! A machine's first run: one spec is tuned, gated and timed, and the results go into one file.
//!
//! Tuning comes first, since a receipt holds for one launch plan. The gate and the timing are this
//! verifier's own verbs, run as children: they apply their usual rules, and their logs can be kept.

mod child;
mod machine;
mod pack;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use proofmark_protocol::{Problem, exit, hub};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::child::Ended;
use self::pack::Pack;
use crate::evidence::{Status, Verifier};
use crate::hardware::{Lease, Unit};
use crate::judge::metrics::Rates;
use crate::plan::{Bench, Trial};
use crate::project::receipt::{EVIDENCE, RECEIPT};
use crate::project::{Project, attempts};
use crate::run::lab::Lab;
use crate::run::placement::Placement;
use crate::system::{files, process, version};

#[derive(clap::Args)]
pub struct Options {
    /// A spec with a [[bench]], or its name
    #[arg(long, default_value = "qwen3-4b-shape")]
    spec: String,
    #[command(flatten)]
    placement: Placement,
    /// The file to write [default: target/proofmark/first-run.tar.gz]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Stop tuning after this long. With 0, nothing is tuned
    #[arg(long, value_name = "SECONDS", default_value_t = 180)]
    tune_seconds: u64,
    /// How long to wait for another run's lease
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    wait: u64,
}

/// The content of `summary.json`.
#[derive(Serialize)]
pub struct Summary {
    format: u32,
    verifier: Verifier,
    commit: Option<String>,
    started: String,
    pub spec: String,
    pub device: String,
    /// It is never a pass before the last step has ended.
    pub status: Status,
    pub steps: Vec<Step>,
    pub figures: Vec<Figure>,
    pub file: PathBuf,
}

#[derive(Serialize)]
pub struct Step {
    pub name: &'static str,
    pub status: Status,
    pub seconds: f64,
    pub detail: String,
}

#[derive(Serialize)]
pub struct Figure {
    pub arm: String,
    /// As `bench` gave it: `GATED` or `NOT_ACCEPTED`.
    pub standing: String,
    #[serde(flatten)]
    pub rates: Rates,
}

/// The part of what `bench --json` prints that a figure needs.
#[derive(Deserialize)]
struct BenchReport {
    bench: Bench,
    standing: String,
    baseline: Rates,
    candidate: Rates,
}

/// A step's status, and what to say of it.
type Outcome = (Status, String);

struct FirstRun<'a> {
    lab: &'a Lab<'a>,
    options: &'a Options,
    pack: Pack,
    summary: Summary,
}

pub fn run(project: &Project, options: &Options) -> Result<Summary> {
    let lab = Lab::open(project, &project.find_spec(&options.spec)?, &options.placement)?;
    let no_bench = || format!("{} has no [[bench]] to time: give another --spec", lab.plan.spec);
    let tuned = &lab.plan.trials[&lab.plan.benches.last().with_context(no_bench)?.candidate];
    let bundled = project.bundle.as_ref().map(|bundle| bundle.commit.clone());
    let summary = Summary {
        format: files::FORMAT,
        verifier: version::this_verifier(),
        commit: bundled.or_else(|| project.git().commit("HEAD").ok()),
        started: attempts::now(),
        spec: lab.plan.spec.clone(),
        device: lab.plan.backend.clone(),
        status: Status::Pending,
        steps: Vec::new(),
        figures: Vec::new(),
        file: options.out.clone().unwrap_or(project.output().join("first-run.tar.gz")),
    };
    let pack = Pack::new(&process::own_environment());
    let mut run = FirstRun { lab: &lab, options, pack, summary };
    run.pack.add_json("machine.json", &machine::describe(project))?;

    let mut lease = None;
    run.step("device", |run| run.take_device(&mut lease))?;
    if let Some(lease) = lease {
        let mut has_receipt = false;
        run.step("tune", |run| run.tune(tuned, &lease.unit))?;
        run.step("gate", |run| run.gate(&mut has_receipt))?;
        // `bench` takes the lease itself.
        drop(lease);
        run.step("time", |run| run.time(has_receipt))?;
    }
    run.summary.status = Status::worst(run.summary.steps.iter().map(|step| step.status));
    run.save()?;
    Ok(run.summary)
}

impl FirstRun<'_> {
    fn save(&mut self) -> Result<()> {
        self.pack.add_json("summary.json", &self.summary)?;
        self.pack.write(&self.summary.file)
    }

    /// The file is written before each step, so that a run which is killed, or takes the machine
    /// down, leaves all that came before. An error in a step is only that step's result.
    fn step(
        &mut self,
        name: &'static str,
        work: impl FnOnce(&mut Self) -> Result<Outcome>,
    ) -> Result<()> {
        let detail = "it did not end".into();
        self.summary.steps.push(Step { name, status: Status::Pending, seconds: 0.0, detail });
        self.save()?;
        eprintln!("first run: {name}");
        let started = Instant::now();
        let (status, detail) = work(self).unwrap_or_else(|error| {
            let code = error.downcast_ref().map(Problem::exit_code);
            (
                if code == Some(exit::PENDING) { Status::Pending } else { Status::Fail },
                format!("{error:#}"),
            )
        });
        self.summary.steps.pop();
        self.summary.steps.push(Step {
            name,
            status,
            seconds: started.elapsed().as_secs_f64(),
            detail,
        });
        Ok(())
    }

    fn take_device(&mut self, lease: &mut Option<Lease>) -> Result<Outcome> {
        let plan = &self.lab.plan;
        // A simulated device runs on the CPU.
        let backend = if plan.runtime.is_some() { "cpu" } else { &plan.backend };
        let unit = Unit::find(backend, self.options.placement.device.unwrap_or(0))?;
        self.summary.device = unit.hardware.to_string();
        let free = unit
            .read()
            .free_bytes
            .map(|bytes| format!(", with {bytes} bytes of {} free", unit.pool()));
        *lease = Some(Lease::take(unit, Duration::from_secs(self.options.wait))?);
        Ok((Status::Pass, format!("leased{}", free.unwrap_or_default())))
    }

    /// Tunes the decode steps, which are nearly all of a bench's time. Any plan is a right one, so
    /// only a tuner that fails counts against the run.
    fn tune(&mut self, trial: &Trial, unit: &Unit) -> Result<Outcome> {
        let seconds = self.options.tune_seconds;
        let has_own_plan = trial.settings.get("plan").is_some_and(|plan| plan != "auto");
        if seconds == 0 || has_own_plan || !self.lab.plan.engine(trial).has_full_interface() {
            let why = if seconds == 0 { "as asked" } else { "since the run takes no tuned plan" };
            return Ok((Status::Pass, format!("skipped, {why}")));
        }
        let mut command = self.lab.tune_command(trial, &self.lab.shipped()?)?;
        command.args(["--json", "--phase=decode", "--rounds=1"]);
        let ended = child::run(&mut command, Duration::from_secs(seconds))?;
        self.keep("tune", "jsonl", &ended);
        let plans = hub::user_cache().unwrap_or_default().join("proofmark/plans");
        for plan in plans.read_dir().into_iter().flatten().flatten() {
            let name = format!("plans/{}", plan.file_name().display());
            self.pack.add_file(&name, &plan.path())?;
        }
        let buckets = ended.output.lines().count();
        Ok(match ended.code() {
            _ if ended.status.is_none() => (
                Status::Pass,
                format!("stopped after {seconds} s, with {buckets} batch sizes tuned"),
            ),
            Some(exit::PASS) => (Status::Pass, format!("{buckets} batch sizes tuned")),
            Some(exit::PENDING) if !unit.is_gpu() => {
                (Status::Pass, "skipped, since this is no GPU".into())
            }
            _ => ended.failure(),
        })
    }

    fn gate(&mut self, has_receipt: &mut bool) -> Result<Outcome> {
        let ended = self.verb("gate", &[])?;
        let report: Value = serde_json::from_str(&ended.output).unwrap_or_default();
        let spec = &report["specs"][0];
        // Without a report, whatever lies in the evidence folder is of an earlier gate.
        let Some(folder) = spec["evidence"].as_str() else { return Ok(ended.failure()) };
        let folder = self.lab.project.root.join(folder);
        self.pack.add_file(&format!("evidence/{EVIDENCE}"), &folder.join(EVIDENCE))?;
        let mut verdicts = spec["verdicts"].as_array().into_iter().flatten();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        if spec["receipt"].is_string() {
            self.pack.add_file(&format!("evidence/{RECEIPT}"), &folder.join(RECEIPT))?;
            *has_receipt = true;
            return Ok((Status::Pass, format!("{} claims hold, with a receipt", verdicts.count())));
        }
        Ok(match verdicts.find(|it| it["status"] == spec["status"] && it["status"] != "PASS") {
            Some(open) => (
                ended.failure().0,
                format!("the claim `{}`: {}", text(&open["claim"]), text(&open["detail"])),
            ),
            None => (Status::Pending, format!("no receipt, since {}", text(&spec["no_receipt"]))),
        })
    }

    /// The rates of an engine that has no receipt still help to find out what is wrong with it.
    fn time(&mut self, has_receipt: bool) -> Result<Outcome> {
        let wait = format!("--wait={}", self.options.wait);
        let mut flags = vec!["--brief", &wait];
        flags.extend((!has_receipt).then_some("--diagnostic"));
        let ended = self.verb("bench", &flags)?;
        if ended.code() != Some(exit::PASS) {
            return Ok(ended.failure());
        }
        let reports: Vec<BenchReport> = serde_json::from_str(&ended.output)?;
        for BenchReport { bench, standing, baseline, candidate } in reports {
            for (arm, rates) in [(bench.baseline, baseline), (bench.candidate, candidate)] {
                self.summary.figures.push(Figure {
                    arm: arm.name,
                    standing: standing.clone(),
                    rates,
                });
            }
        }
        Ok(match has_receipt {
            true => (
                Status::Pass,
                "each arm gave its gated tokens. These are no pairs, so no ratio".into(),
            ),
            false => {
                (Status::Pending, "there is no receipt, so the figures are NOT_ACCEPTED".into())
            }
        })
    }

    /// Runs a verb of this verifier on the spec. The spec's own timeout bounds each wait in it.
    fn verb(&mut self, verb: &str, flags: &[&str]) -> Result<Ended> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([verb, "--json"]).args(flags).current_dir(&self.lab.project.root);
        command
            .args(self.options.placement.pairs().map(|(name, value)| format!("--{name}={value}")));
        let ended = child::run(command.arg("--").arg(&self.lab.plan.spec), Duration::MAX)?;
        self.keep(verb, "json", &ended);
        Ok(ended)
    }

    fn keep(&mut self, name: &str, extension: &str, ended: &Ended) {
        self.pack.add(&format!("{name}.{extension}"), &ended.output);
        self.pack.add(&format!("{name}.log"), &ended.log);
    }
}
