//! `proofmark-engine serve`.

use serde_json::json;

use super::{print_json, print_line};
use crate::Result;
use crate::serve::{self, ServerOptions};
use crate::settings::Options;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: ServerOptions,
    /// Say where it listens as a JSON line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: Arguments) -> Result<()> {
    serve::run(&arguments.settings, &arguments.options, |url, model| match arguments.json {
        true => print_json(&json!({ "url": url, "model": model })),
        false => print_line(&format!("serving {model} at {url}/v1")),
    })
}
