//! `proofmark-engine generate`.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::time::Instant;

use proofmark_protocol::{Completion, FinishReason, Job, Problem, Reply, Request, input};

use super::{print_json, print_line};
use crate::engine::Engine;
use crate::request::OutputOptions;
use crate::settings::{DEFAULT_SLOTS, Options};
use crate::{Result, progress};

/// How many requests' errors are repeated on standard error.
const SHOWN_ERRORS: usize = 10;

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

/// A request, or why its line is none.
type Line = std::result::Result<Request, String>;

impl Arguments {
    /// Starts the engine. The requests are returned beside the job, which has none.
    pub fn start(mut self) -> Result<(Engine, Job, Vec<Line>)> {
        let mut lines = match &self.requests {
            Some(path) => read_requests(path)?,
            None => vec![Ok(Request { prompt: self.prompt, ..Request::default() })],
        };
        for request in lines.iter_mut().flatten() {
            request.max_tokens = request.max_tokens.or(self.max_tokens);
        }
        self.options.slots.get_or_insert(DEFAULT_SLOTS.max(self.concurrency));
        self.options.contexts = 1;
        let concurrency = self.concurrency.into();
        let ignore_eos = self.ignore_eos;
        let job = Job { concurrency, ignore_eos, ..Job::default() };
        Ok((Engine::start(&self.options)?.0, job, lines))
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut printer = Printer { json: arguments.json, ..Printer::default() };
    let (mut engine, job, lines) = arguments.start()?;
    printer.has_text = engine.processor.tokenizer.is_some();
    let output_options = OutputOptions { ignore_eos: job.ignore_eos, ..OutputOptions::default() };
    let mut sequences = VecDeque::new();
    let mut refused = Vec::new();
    for (index, line) in lines.into_iter().enumerate() {
        match line.and_then(|request| engine.processor.accept(index, request, output_options)) {
            Ok(sequence) => sequences.push_back(sequence),
            Err(why) => {
                refused.push(refusal(index, why));
            }
        }
    }
    if sequences.is_empty() {
        return Err(Problem::bad_input(summary(refused.iter().filter_map(error))));
    }
    let verdict = if refused.is_empty() { Problem::failed } else { Problem::bad_input };
    printer.early.extend(refused.into_iter().map(|completion| (completion.index, completion)));

    let bar = progress::items("tokens", sequences.iter().map(|it| it.payload.max_tokens).sum());
    let started = Instant::now();
    let stream = !bar.is_hidden();
    engine.run_accepted(sequences, Job { stream, ..job }, &mut |reply| {
        match reply {
            Reply::Completion(completion) => bar.suspend(|| printer.push(completion))?,
            Reply::Tokens { indices } => bar.inc(indices.len() as u64),
            _ => bar.inc(1),
        }
        Ok(())
    })?;
    drop(bar);
    let seconds = started.elapsed().as_secs_f64();
    let device = &engine.hello.device;
    eprintln!("{} tokens in {seconds:.2} s on {device}", printer.tokens);
    if printer.errors.is_empty() { Ok(()) } else { Err(verdict(summary(printer.errors))) }
}

fn refusal(index: usize, why: String) -> Completion {
    let finish_reason = FinishReason::Error;
    Completion { index, finish_reason, error: Some(why), ..Completion::default() }
}

fn error(completion: &Completion) -> Option<String> {
    completion.error.as_ref().map(|why| format!("request {}: {why}", completion.index))
}

fn summary(errors: impl IntoIterator<Item = String>) -> String {
    let mut errors = errors.into_iter();
    let shown = Vec::from_iter(errors.by_ref().take(SHOWN_ERRORS)).join("\n");
    match errors.count() {
        0 => shown,
        more => format!("{shown}\nand {more} more"),
    }
}

fn read_requests(path: &Path) -> Result<Vec<Line>> {
    let file = path.display();
    let text = input::text(path, input::DATA_BYTES)
        .map_err(|why| Problem::bad_input(format!("{file}: {why}")))?;
    let lines = Vec::from_iter(input::filled_lines(&text).map(|(line, number)| {
        let request = match line.trim_start().starts_with('{') {
            true => {
                serde_json::from_str(line).map_err(|why| format!("{why}{}", field_at_fault(line)))
            }
            false => Err("each line must be one whole JSON object".into()),
        };
        request.map_err(|why| format!("{file}:{number}: {}", why.replace(" at line 1 ", " at ")))
    }));
    match lines.first() {
        None => Err(Problem::bad_input(format!("{file}: the file has no requests"))),
        Some(Err(why)) if lines.iter().all(Line::is_err) => Err(Problem::bad_input(why)),
        Some(_) => Ok(lines),
    }
}

fn field_at_fault(line: &str) -> String {
    let read = serde_path_to_error::deserialize::<_, Request>(
        &mut serde_json::Deserializer::from_str(line),
    );
    let error = read.err().filter(|error| error.inner().is_data());
    error.map(|error| format!(", in `{}`", error.path())).unwrap_or_default()
}

/// Prints completions in request order, each as soon as those before it are done.
#[derive(Default)]
struct Printer {
    json: bool,
    has_text: bool,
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
            } else if !self.has_text {
                print_line(&format!("{:?}", completion.output_ids))?;
            } else {
                print_line(&completion.text)?;
            }
            self.errors.extend(error(&completion));
            self.tokens += completion.output_ids.len();
            self.next += 1;
        }
        Ok(())
    }
}
