//! Starts an engine so that it speaks the protocol. For a server, a child process relays it.

mod attached;
mod cases;
mod comparator;
pub mod dialect;
mod ggml_build;
mod listing;
mod llama_cpp;
mod metrics;
mod openai;
mod relay;
mod scoring;
mod served;
mod server;
mod setup;
mod vocabulary;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use proofmark_protocol::{Problem, ProblemKind, Reply, capability, input};
use serde_json::{Value, json};

pub use self::cases::CaseJob;
pub use self::comparator::is_model_file;
use self::dialect::Profile;
pub use self::openai::PORT;
use self::openai::TextServer;
use self::relay::{Client, Relay};
use self::setup::Product;
pub use self::vocabulary::Vocabulary;
use crate::plan::{Adapter, Engine, Witness, has_prefix_cache};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Kind {
    Vllm,
    Sglang,
    LlamaCpp,
    Proofmark,
    Openai,
}

impl Kind {
    /// Returns what any such server can do, before it has been asked.
    fn capabilities(self) -> BTreeSet<String> {
        let names: &[&str] = match self {
            Self::Vllm => &[capability::TOKEN_STREAM, capability::PROMPT_SCORING],
            Self::Sglang => &[capability::TOKEN_STREAM],
            Self::Proofmark => &[capability::TOKEN_STREAM, capability::SAMPLING],
            Self::LlamaCpp | Self::Openai => &[],
        };
        names.iter().map(|&name| name.into()).collect()
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long)]
    profile: Kind,
    /// One word of the server's command. Repeat it for each
    #[arg(long, required_unless_present = "url", allow_hyphen_values = true)]
    server: Vec<String>,
    /// One word of the run's own flags, which come last in that command
    #[arg(long)]
    own_flag: Vec<String>,
    /// Of a server that is running already
    #[arg(long)]
    url: Option<String>,
    #[arg(long)]
    key_variable: Option<String>,
    /// A JSON object, which each request to an `openai` server starts from
    #[arg(long, default_value = "{}", value_parser = |text: &str| text.parse::<Value>())]
    fields: Value,
    #[command(flatten)]
    extras: Extras,
    #[arg(value_parser = ["protocol"])]
    verb: String,
    /// As for `proofmark-engine protocol`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<String>,
}

/// What an adapter is told beside how to reach its server.
#[derive(Default, clap::Args)]
pub struct Extras {
    /// Ask for each completion in one request
    #[arg(long)]
    timed: bool,
    /// Let the server use the model's own defaults for sampling
    #[arg(long)]
    pub model_defaults: bool,
    /// Report this metric as a counter. Repeat it for each
    #[arg(long = "metric")]
    metrics: Vec<String>,
    /// Give the server this many seconds to stop, since a profiler writes its trace then
    #[arg(long)]
    pub stop_seconds: Option<u64>,
    /// The pins' tokens, for a server that knows them by their text
    #[arg(long)]
    pub vocabulary: Option<PathBuf>,
}

impl Extras {
    pub fn watching(witnesses: &[&Witness]) -> Self {
        let metrics = witnesses.iter().filter_map(|witness| match witness {
            Witness::Metric(name) => Some(name.clone()),
            Witness::Counter(_) | Witness::Log(_) => None,
        });
        Self { metrics: metrics.collect(), ..Self::default() }
    }

    pub fn timed(self) -> Self {
        Self { timed: true, ..self }
    }
}

/// Returns the words of a program that speaks the protocol for a server.
pub fn relay_command(
    engine: &Engine,
    server: Vec<OsString>,
    own_flags: &[&String],
    extras: &Extras,
) -> Result<Vec<OsString>> {
    let profile = match engine.adapter {
        Adapter::Vllm => "vllm",
        Adapter::Sglang => "sglang",
        Adapter::LlamaCpp => "llama-cpp",
        Adapter::Openai => "openai",
        Adapter::Proofmark | Adapter::Protocol | Adapter::Pytorch => "proofmark",
    };
    let mut words = vec![std::env::current_exe()?.into(), "adapter".into()];
    let mut add = |flag: &str, value: OsString| {
        words.push(OsString::from_iter([format!("--{flag}=").into(), value]));
    };
    add("profile", profile.into());
    add("fields", json!(engine.fields()).to_string().into());
    server.into_iter().for_each(|word| add("server", word));
    own_flags.iter().for_each(|word| add("own-flag", word.into()));
    if let Some(comparator) = engine.comparator() {
        comparator.url.iter().for_each(|url| add("url", url.into()));
        comparator.key_variable.iter().for_each(|name| add("key-variable", name.into()));
    }
    extras.metrics.iter().for_each(|name| add("metric", name.into()));
    extras.vocabulary.iter().for_each(|path| add("vocabulary", path.into()));
    extras.stop_seconds.iter().for_each(|seconds| add("stop-seconds", seconds.to_string().into()));
    words.extend(extras.model_defaults.then(|| "--model-defaults".into()));
    words.extend(extras.timed.then(|| "--timed".into()));
    Ok(words)
}

/// `proofmark adapter`: the protocol on standard input and output, answered by a server.
pub fn run(arguments: &Arguments) -> Result<(), Problem> {
    converse(arguments).inspect_err(|problem| {
        // A failure goes out as an exit, so that the verifier shows the server's last words too.
        if problem.kind != ProblemKind::Failed {
            let _ = emit(&Reply::Error(problem.clone()));
        }
    })
}

fn converse(arguments: &Arguments) -> Result<(), Problem> {
    let (profile, product) = match arguments.profile {
        Kind::Vllm => (Some(Profile::Vllm), Some(Product::Vllm)),
        Kind::Sglang => (Some(Profile::Sglang), Some(Product::Sglang)),
        Kind::LlamaCpp => (Some(Profile::LlamaCpp), Some(Product::LlamaCpp)),
        Kind::Proofmark => (Some(Profile::Proofmark), None),
        Kind::Openai => (None, None),
    };
    let (server, mut hello) = match (&arguments.url, product, profile) {
        (Some(url), ..) => attached::attach(url, arguments)?,
        (None, Some(product), _) => comparator::start(product, arguments)?,
        (None, None, Some(_)) => served::start(arguments)?,
        (None, None, None) => openai::start(arguments)?,
    };
    let client = match profile {
        Some(profile) => Client::ByIds(profile),
        None => Client::ByText(Box::new(TextServer::survey(&server, arguments, &mut hello)?)),
    };
    if profile == Some(Profile::LlamaCpp) && arguments.url.is_none() {
        llama_cpp::name_masked_tokens(&server, &mut hello)?;
    }
    let cache_reset =
        profile.and_then(Profile::cache_reset).filter(|_| has_prefix_cache(&hello.settings));
    let relay = Relay { client, server: &server, extras: &arguments.extras, cache_reset };
    let parts_thinking = hello.capabilities.contains(capability::REASONING);
    metrics::read(&server, &arguments.extras.metrics).map_err(|why| {
        Problem::absent(format!("{why}; make it serve its metrics, or name a `log` line instead"))
    })?;
    emit(&Reply::Hello(hello))?;
    for line in input::lines(std::io::stdin().lock()) {
        let line = line.map_err(|why| Problem::bad_input(why.to_string()))?;
        match serde_json::from_slice(&line) {
            Ok(proofmark_protocol::Command::Run(job)) => relay.run(&job)?,
            _ => match serde_json::from_slice(&line) {
                Ok(job) => cases::run(&server, &job, parts_thinking)?,
                Err(_) => return Err(Problem::bad_input("this adapter answers only `run`")),
            },
        }
    }
    match server.stop(arguments.extras.stop_seconds.map(Duration::from_secs))? {
        Some(status) if arguments.profile == Kind::Proofmark && !status.success() => {
            Err(Problem::failed(format!("the server did not drain: it ended with {status}")))
        }
        _ => Ok(()),
    }
}

fn emit(reply: &impl serde::Serialize) -> Result<(), Problem> {
    let line = serde_json::to_string(reply).expect("replies have string keys") + "\n";
    let mut out = std::io::stdout().lock();
    (out.write_all(line.as_bytes()).and_then(|()| out.flush()))
        .map_err(|why| Problem::failed(format!("cannot write to standard output: {why}")))
}
