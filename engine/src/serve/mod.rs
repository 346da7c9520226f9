//! The HTTP server.
//!
//! The engine stays on the main thread, in `worker`. On another thread, `routes` parses a request's
//! `body`, and `submit` queues a sequence for each `choice` that it asks for. The tokens that come
//! back become `text`, and then an `answer`.

mod answer;
pub mod body;
pub mod chat;
mod choice;
mod error;
mod listen;
mod logprobs;
mod routes;
mod stops;
mod submit;
mod text;
mod worker;

use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use clap::builder::NonEmptyStringValueParser;
use proofmark_protocol::Digest;
use tokio::sync::{Semaphore, oneshot};

use self::chat::Chat;
use self::listen::Listener;
use self::submit::Server;
use self::worker::Gauge;
use crate::Result;
use crate::engine::Engine;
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
    /// How many requests may wait for a slot. Any more are answered with 429
    #[arg(long, default_value_t = 512)]
    queue: u16,
    /// The model's name in requests [default: --model, as it is given]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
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
    drop(checkpoint);
    let listener = Listener::open(socket)?;
    if settings.api_key.is_none() && !listener.address.ip().is_loopback() {
        eprintln!("warning: anyone who can reach {} can use it: set --api-key", listener.address);
    }
    let name = settings.served_model_name.as_ref().unwrap_or(&options.model);
    ready(&format!("http://{}", listener.address), name)?;

    let (submissions, queue) = mpsc::channel();
    let gauge = Arc::<Gauge>::default();
    let capacity = engine.slots + usize::from(settings.queue);
    let server = Server {
        name: name.clone(),
        key: settings.api_key.as_ref().map(Digest::of),
        hello: engine.hello.clone(),
        processor: engine.processor.clone(),
        chat,
        capacity,
        permits: Arc::new(Semaphore::new(capacity)),
        gauge: gauge.clone(),
        submissions,
        serial: 0.into(),
        started: answer::now(),
    };
    let (working, stopped) = oneshot::channel::<()>();
    let listening = std::thread::spawn(move || listener.serve(server, stopped));
    let worked = worker::work(&mut engine, queue, &gauge);
    drop(working);
    worked.and(listening.join().expect("the server's thread does not panic"))
}
