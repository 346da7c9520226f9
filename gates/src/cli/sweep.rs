//! `proofmark sweep`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use proofmark_protocol::Problem;
use serde_json::json;

use super::output::{Format, print_diagnosis};
use crate::evidence::Status;
use crate::messages::quote;
use crate::mutate::Shard;
use crate::project::Project;
use crate::project::python::OraclePython;
use crate::run::placement::Placement;
use crate::sweep::case::Case;
use crate::sweep::choices::{self, Choice, Excluded};
use crate::sweep::driver::{Scope, Sweep};
use crate::sweep::engine::Swept;
use crate::sweep::explainer::Explainer;
use crate::sweep::pool::Pool;
use crate::sweep::prepare::LlamaCpp;
use crate::sweep::{Report, keep};
use crate::system::{programs, terminal};

#[derive(clap::Args)]
pub struct Arguments {
    /// How many cases to draw
    #[arg(long, default_value = "20")]
    cases: NonZeroUsize,
    /// The same seed gives the same cases
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    python: OraclePython,
    #[command(flatten)]
    placement: Placement,
    /// Run one part of the cases
    #[arg(long, value_name = "K/N", default_value = "1/1")]
    shard: Shard,
    /// Cases to run at once
    #[arg(long, default_value = "1")]
    jobs: NonZeroUsize,
    /// Sweep this comparator of a spec [default: the engine of proofmark.toml]
    #[arg(long, value_name = "[SPEC:]NAME")]
    engine: Option<String>,
    /// Never make these choices, such as family=qwen3.5
    #[arg(long, value_name = "AXIS=LEVEL", value_delimiter = ',', value_parser = choices::parse)]
    without: Vec<Choice>,
    /// llama.cpp's source, whose converter writes the GGUF files [default: as proofmark.toml says]
    #[arg(long, value_name = "FOLDER")]
    llama_cpp: Option<PathBuf>,
    /// Switch on this mutant of the catalogue, to see whether the sweep finds it
    #[arg(long, value_name = "ID")]
    mutant: Option<String>,
    /// Also compare each case with the oracle layer by layer, as `explain` does
    #[arg(long)]
    explain: bool,
    /// Go on after a case has failed
    #[arg(long)]
    keep_going: bool,
    /// The most simpler cases to try after a failure
    #[arg(long, value_name = "N", default_value_t = 60)]
    shrink_steps: usize,
    /// Run nothing, and list the cases
    #[arg(long, group = "instead")]
    list: bool,
    /// Run nothing, and copy a case into the project as a spec with its pin
    #[arg(long, num_args = 2, value_names = ["CASE", "SPEC"], group = "instead")]
    keep: Vec<PathBuf>,
    /// Run nothing, and add to a set of specs until every pair of choices meets in one
    #[arg(long, value_name = "FOLDER", group = "instead", conflicts_with_all = ["engine", "without"])]
    covering: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let project = Project::find()?;
    let engine = Swept::find(&project, arguments.engine.as_deref())?;
    if let [case, target] = &arguments.keep[..] {
        return print_kept(&project, &[keep::keep(&engine, case, target)?], format);
    }
    let python = arguments.python.path();
    let mut sweep = Sweep {
        engine: &engine,
        placement: &arguments.placement,
        python: &python,
        llama_cpp: llama_cpp(&project, arguments, &python)?,
        seed: arguments.seed,
        jobs: arguments.jobs,
        interface: engine.interface(None),
        excluded: Excluded::new(),
        idle: Pool::new(),
        idle_layer_oracles: Pool::new(),
        explainer: arguments.explain.then(|| Explainer::new(&python)),
    };
    if let Some(folder) = &arguments.covering {
        sweep.llama_cpp.clone().map_err(Problem::absent)?;
        return print_kept(&project, &keep::write_covering(&sweep, folder)?, format);
    }
    let scope = Scope {
        cases: arguments.cases.get(),
        shard: arguments.shard,
        mutant: arguments.mutant.as_deref(),
        keep_going: arguments.keep_going,
        shrink_steps: arguments.shrink_steps,
    };
    if arguments.list {
        // A list needs no tools.
        sweep.llama_cpp = Ok(LlamaCpp::default());
    }
    sweep.exclude(&arguments.without)?;
    if arguments.list {
        let print = |case: &Case| println!("{}", Vec::from_iter(case.choices.clone()).join(" "));
        format.print(&sweep.list(&scope)?, |cases| cases.iter().for_each(print))?;
        return Ok(Status::Pass);
    }
    let report = sweep.run(&scope)?;
    format.print(&report, |report| print(&project, arguments, report))?;
    Ok(report.status)
}

/// Returns the tools that write GGUF files, or what is missing. One that was named must be there.
fn llama_cpp(
    project: &Project,
    arguments: &Arguments,
    python: &Path,
) -> Result<Result<LlamaCpp, String>> {
    let configured = project.config.sweep.llama_cpp.as_ref().map(|path| project.root.join(path));
    let source = arguments.llama_cpp.clone().or(configured);
    let source = source.filter(|folder| folder.join("convert_hf_to_gguf.py").is_file());
    let beside_python = python.with_file_name("llama-quantize");
    let quantise = programs::find(Path::new("."), &beside_python.to_string_lossy())
        .or_else(|| programs::find(Path::new("."), "llama-quantize"));
    let found = match (source, quantise) {
        (Some(source), Some(quantise)) => Ok(LlamaCpp { source, quantise }),
        (None, _) => Err("llama.cpp's converter is not here: name its source with --llama-cpp"),
        (_, None) => Err("`llama-quantize` is neither beside the Python nor on the PATH"),
    };
    if let Err(why) = &found {
        ensure!(arguments.llama_cpp.is_none(), Problem::absent(*why));
    }
    Ok(found.map_err(Into::into))
}

fn print_kept(project: &Project, specs: &[String], format: Format) -> Result<Status> {
    format.print(&json!({ "specs": specs }), |_| {
        specs.iter().for_each(|spec| println!("wrote {spec}"));
        let gate = format!("{} gate {}", project.command(), quote(&specs[0]));
        println!("Next: list what is new in a suite of proofmark.toml, commit it, and run {gate}");
    })?;
    Ok(Status::Pass)
}

fn print(project: &Project, arguments: &Arguments, report: &Report) {
    report.left_out.iter().for_each(|(choice, why)| println!("left out {choice}: {why}"));
    let (passed, others): (Vec<_>, Vec<_>) =
        report.cases.iter().partition(|case| case.status == Status::Pass);
    for case in others {
        let claim = case.claim.as_deref().unwrap_or_default();
        let status = terminal::painted(case.status);
        println!("case {}: `{claim}` is {status}: {}", case.index, terminal::plain(&case.detail));
        println!("  {}", case.spec);
    }
    let device = report.cases.iter().find_map(|case| case.device.as_ref());
    let place = device.map(|it| terminal::plain(&format!(" on {it}"))).unwrap_or_default();
    let count = report.cases.len();
    println!("\n{} of {count} cases of seed {} pass{place}", passed.len(), report.seed);
    if let Some(case) = &report.shrunken {
        let command = project.command();
        let spec = quote(&case.spec);
        let choices = Vec::from_iter(case.choices.clone()).join(" ");
        println!("\nThe simplest case that fails as case {} does is {spec}", case.index);
        println!("  choices: {}", if choices.is_empty() { "all the simplest" } else { &choices });
        println!("  {}", terminal::plain(&case.detail));
        case.diagnosis.iter().for_each(print_diagnosis);
        let engine = arguments.engine.iter().map(|name| format!(" --engine {}", quote(name)));
        let engine = String::from_iter(engine);
        println!("\nTo keep it: {command} sweep --keep {spec} specs/NAME.md{engine}");
    }
    report.void.iter().for_each(|why| println!("{why}"));
    println!("\n{}", terminal::painted(report.status));
}
