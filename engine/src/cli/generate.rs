//! `proofmark-engine generate`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use proofmark_protocol::{Completion, Job, Problem, Reply, Request};

use super::{print_json, print_line};
use crate::Result;
use crate::engine::Engine;
use crate::settings::{DEFAULT_SLOTS, Options};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct Arguments {
    /// The text to complete
    #[arg(long, group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A JSON-lines file with a request on each line
    #[arg(long, group = "input", value_name = "FILE")]
    requests: Option<PathBuf>,
    /// For requests that do not say [default: 128, or the number of forced ids]
    #[arg(long)]
    max_tokens: Option<usize>,
    /// How many requests to run at once
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    concurrency: u16,
    /// Keep going past an end-of-sequence token
    #[arg(long)]
    ignore_eos: bool,
    /// Print JSON lines
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub options: Options,
}

impl Arguments {
    pub fn start(mut self) -> Result<(Engine, Job)> {
        let mut requests = match &self.requests {
            Some(path) => read_requests(path)?,
            None => vec![Request { prompt: self.prompt, ..Request::default() }],
        };
        for request in &mut requests {
            request.max_tokens = request.max_tokens.or(self.max_tokens);
        }
        self.options.slots.get_or_insert(DEFAULT_SLOTS.max(self.concurrency));
        let (concurrency, ignore_eos) = (self.concurrency.into(), self.ignore_eos);
        let job = Job { requests, concurrency, ignore_eos, ..Job::default() };
        Ok((Engine::start(&self.options)?, job))
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut printer = Printer { json: arguments.json, ..Printer::default() };
    let (mut engine, job) = arguments.start()?;
    let started = Instant::now();
    engine.run(job, &mut |reply| match reply {
        Reply::Completion(completion) => printer.push(completion),
        _ => Ok(()),
    })?;
    let (seconds, device) = (started.elapsed().as_secs_f64(), &engine.hello.device);
    eprintln!("{} tokens in {seconds:.2} s on {device}", printer.tokens);
    if printer.errors.is_empty() { Ok(()) } else { Err(Problem::failed(printer.errors.join("\n"))) }
}

fn read_requests(path: &Path) -> Result<Vec<Request>> {
    let bad = |why: String| Problem::bad_input(format!("{}{why}", path.display()));
    let text = std::fs::read_to_string(path).map_err(|error| bad(format!(": {error}")))?;
    let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
    let requests = (lines.filter(|(line, _)| !line.trim().is_empty()))
        .map(|(line, number)| {
            serde_json::from_str(line).map_err(|why| bad(format!(":{number}: {why}")))
        })
        .collect::<Result<Vec<_>>>()?;
    if requests.is_empty() { Err(bad(": the file has no requests".into())) } else { Ok(requests) }
}

/// Prints completions in request order, each as soon as those before it are done.
#[derive(Default)]
struct Printer {
    json: bool,
    next: usize,
    early: BTreeMap<usize, Completion>,
    tokens: usize,
    errors: Vec<String>,
}

impl Printer {
    fn push(&mut self, completion: Completion) -> Result<()> {
        self.early.insert(completion.index, completion);
        while let Some(completion) = self.early.remove(&self.next) {
            if self.json {
                print_json(&completion)?;
            } else if completion.text.is_empty() {
                print_line(&format!("{:?}", completion.output_ids))?;
            } else {
                print_line(&completion.text)?;
            }
            self.errors.extend(completion.error.map(|why| format!("request {}: {why}", self.next)));
            self.tokens += completion.output_ids.len();
            self.next += 1;
        }
        Ok(())
    }
}
