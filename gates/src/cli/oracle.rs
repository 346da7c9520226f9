//! `proofmark oracle`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use proofmark_oracles::{Calibration, GenerationJob, Pin, Ratified, TextCapture, Worker};
use proofmark_protocol::Problem;

use super::output::Format;
use crate::evidence::Status;
use crate::messages::quote;
use crate::plan::Plan;
use crate::project::Project;
use crate::project::python::OraclePython;
use crate::run::pins;
use crate::spec::{self, Mutants};
use crate::system::progress::Heartbeat;
use crate::system::{files, terminal};

#[derive(clap::Args)]
pub struct Arguments {
    step: Step,
    spec: String,
    /// Only this oracle of the spec
    #[arg(long)]
    pin: Option<String>,
    #[command(flatten)]
    python: OraclePython,
    /// For a capture: the torch device
    #[arg(long, default_value = "cpu")]
    torch_device: String,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Step {
    /// Run transformers, and write the pin
    Capture,
    /// Show the band that the pin gives, and how the oracle's own runs fare in it
    Calibrate,
    /// Write that band, if the held-out run passes it and the corrupted runs fail it
    Ratify,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let project = Project::find()?;
    let plan =
        spec::compile_file(&project, &project.find_spec(&arguments.spec)?, None, Mutants::Ignored)?;
    let command = |step| format!("{} oracle {step} {}", project.command(), quote(&plan.spec));
    let mut calibrations = BTreeMap::new();
    let selected = |name: &&String| arguments.pin.as_ref().is_none_or(|only| only == *name);
    for (name, oracle) in plan.oracles.iter().filter(|(name, _)| selected(name)) {
        let folder = project.root.join(&oracle.pin);
        let pin = match arguments.step {
            Step::Capture => {
                let mut worker = Worker::start(&arguments.python.path())?;
                let model = pins::locate(&project, &plan, &mut worker)?;
                pins::capture(&project, &plan, name, &model, &mut worker, &arguments.torch_device)?
                    .pin
            }
            Step::Calibrate | Step::Ratify => Pin::load(&folder)?.ok_or_else(|| {
                Problem::absent(format!("`{name}` is not captured: run `{}`", command("capture")))
            })?,
        };
        let calibration = pin.calibrate()?;
        if arguments.step == Step::Ratify && calibration.objections.is_empty() {
            files::write_json(&Ratified::path(&folder, &pin), &Ratified::new(&pin)?)?;
        }
        calibrations.insert(&oracle.pin, calibration);
    }
    let texts = Vec::from_iter(plan.text_oracles.keys().filter(selected));
    if arguments.step == Step::Capture {
        texts.iter().try_for_each(|name| capture_text(&project, &plan, name, arguments))?;
    }
    let is_empty = calibrations.is_empty() && texts.is_empty();
    ensure!(!is_empty, "the selection matches no oracle of {}", plan.spec);
    let sound = calibrations.values().all(|calibration| calibration.objections.is_empty());
    format.print(&calibrations, |all| {
        all.iter().for_each(|(pin, calibration)| print(pin, calibration));
        match (sound, arguments.step) {
            (false, _) => println!("Next: use a longer or more varied workload, and capture again"),
            _ if all.is_empty() => {
                println!("A text pin has no band. Next: commit it, once it is captured")
            }
            (true, Step::Ratify) => println!("Next: commit the pin and its band"),
            (true, _) => println!("Next: {}", command("ratify")),
        }
    })?;
    Ok(if sound { Status::Pass } else { Status::Fail })
}

fn capture_text(project: &Project, plan: &Plan, name: &str, arguments: &Arguments) -> Result<()> {
    let oracle = &plan.text_oracles[name];
    let model = &plan.model;
    let workload = &plan.workloads[&oracle.workload];
    let python = arguments.python.path();
    let command = format!("proofmark oracle capture {} --pin {}", quote(&plan.spec), quote(name));
    let target = project.root.join(&oracle.pin);
    let _heartbeat = Heartbeat::start(format!("capturing `{name}`"));
    if workload.fields.is_empty() {
        let folder = project.root.join(model.folder()).to_string_lossy().into_owned();
        let capture = TextCapture {
            python: &python,
            model: if model.revision.is_some() { &model.source } else { &folder },
            revision: model.revision.as_deref(),
            files: &oracle.files,
            requests: &workload.requests,
            chats: serde_json::json!(workload.chats),
            workload: &workload.digest,
            command,
        };
        files::write_compact_json(&target, &capture.run()?)?;
    } else {
        let mut worker = Worker::start(&python)?;
        let located = pins::locate(project, plan, &mut worker)?;
        let job = GenerationJob {
            folder: &located.path,
            revision: model.revision.as_deref(),
            files: &oracle.files,
            requests: &workload.requests,
            fields: &workload.fields,
            workload: &workload.digest,
            command,
        };
        files::write_compact_json(&target, &job.run(&mut worker)?)?;
    }
    eprintln!("wrote {}", oracle.pin);
    Ok(())
}

fn print(pin: &str, calibration: &Calibration) {
    println!("{pin}: band {}", calibration.band);
    let rows = calibration.runs.iter().map(|(name, deviation)| {
        let place = if calibration.band.admits(deviation) { "inside" } else { "outside" };
        [name.to_string(), place.into(), deviation.to_string()]
    });
    terminal::print(["oracle run", "band", "nats from FP32"], rows);
    calibration.objections.iter().for_each(|objection| println!("  unsound: {objection}"));
}
