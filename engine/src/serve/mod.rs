//! The HTTP server.
//!
//! The engine stays on the main thread, in `worker`. On another thread, `routes` parses a request's
//! `body`, a `chat` becomes a prompt, and `submit` queues a sequence for each `choice` that it asks
//! for. The tokens that come back become `text`, a chat's `message`, and then an `answer`.

mod access;
mod answer;
pub mod body;
mod chat;
mod choice;
mod connection;
mod conversation;
mod echo;
mod error;
pub mod fields;
pub mod jinja;
mod listen;
mod logprobs;
mod message;
mod metrics;
pub mod responses;
mod routes;
mod sampling;
mod stops;
mod structure;
mod submit;
mod text;
mod tools;
mod worker;

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use axum::http::HeaderValue;
use clap::builder::NonEmptyStringValueParser;
use proofmark_protocol::Digest;
use tokio::sync::{Semaphore, oneshot};

use self::access::Access;
use self::chat::Chat;
use self::listen::Listener;
use self::metrics::Metrics;
use self::sampling::Defaults;
use self::structure::Structures;
use self::submit::Server;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::engine::Engine;
use crate::request::InputProcessor;
use crate::settings::Options;

#[derive(clap::Args)]
pub struct ServerOptions {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Clients must send this as a bearer token
    #[arg(long, env = "PROOFMARK_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Let web pages of these origins use the server, such as http://localhost:3000
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = access::origin)]
    allow_origin: Vec<HeaderValue>,
    /// A client has this long to send a request's head, and as long again for its body
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    request_timeout: u16,
    /// How many requests may wait for a slot. Any more are answered with 429
    #[arg(long, default_value_t = 512)]
    queue: u16,
    /// The model's name in requests [default: --model, as it is given]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Take no temperature, filter, penalty or length from the model's generation_config.json
    #[arg(long)]
    ignore_sampling_defaults: bool,
}

/// Defaults that cannot be used keep no request from being served.
fn sampling_defaults(checkpoint: &Checkpoint, processor: &InputProcessor) -> Defaults {
    let config = checkpoint.generation_config().map_err(|why| why.message);
    config.and_then(|config| Defaults::new(config, processor)).unwrap_or_else(|why| {
        eprintln!("warning: the model's sampling defaults are ignored: {why}");
        Defaults::default()
    })
}

/// Returns once a signal has drained it. `ready` is told its URL and the model's name.
pub fn run(
    settings: &ServerOptions,
    options: &Options,
    ready: impl FnOnce(&str, &str) -> Result<()>,
) -> Result<()> {
    // A port that is taken is found out before the model loads.
    let socket = listen::bind(&settings.host, settings.port)?;
    let (mut engine, checkpoint) = Engine::start(options)?;
    let chat = Chat::open(&checkpoint, settings.chat_template.as_deref(), &engine.processor)?;
    let defaults = match settings.ignore_sampling_defaults {
        true => Defaults::default(),
        false => sampling_defaults(&checkpoint, &engine.processor),
    };
    let end_tokens = checkpoint.config.stop_tokens.clone();
    drop(checkpoint);
    let listener = Listener::open(socket)?;
    if settings.api_key.is_none() && !listener.address.ip().is_loopback() {
        eprintln!("warning: anyone who can reach {} can use it: set --api-key", listener.address);
    }
    let name = settings.served_model_name.as_ref().unwrap_or(&options.model);
    ready(&format!("http://{}", listener.address), name)?;

    let (submissions, queue) = mpsc::channel();
    let metrics = Arc::new(Metrics::new());
    let capacity = engine.slots + usize::from(settings.queue);
    let server = Server {
        name: name.clone(),
        hello: engine.hello.clone(),
        processor: engine.processor.clone(),
        structures: Structures::new(
            engine.processor.clone(),
            end_tokens.iter().copied().chain(chat.end_of_turn).collect(),
        ),
        chat,
        defaults,
        end_tokens,
        capacity,
        permits: Arc::new(Semaphore::new(capacity)),
        metrics: metrics.clone(),
        submissions,
        serial: 0.into(),
        started: answer::now(),
        request_timeout: Duration::from_secs(settings.request_timeout.into()),
    };
    let access = Access {
        key: settings.api_key.as_ref().map(Digest::of),
        origins: settings.allow_origin.clone(),
    };
    let (working, stopped) = oneshot::channel::<()>();
    let listening = std::thread::spawn(move || listener.serve(server, access, stopped));
    let worked = worker::work(&mut engine, queue, &metrics);
    drop(working);
    worked.and(listening.join().expect("the server's thread does not panic"))
}
