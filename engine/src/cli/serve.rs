//! `proofmark-engine serve`.

use serde_json::json;

use super::{print_json, print_line};
use crate::Result;
use crate::serve::{self, ServerOptions};
use crate::settings::{DEFAULT_SLOTS, Options, Switch};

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

pub fn run(mut arguments: Arguments) -> Result<()> {
    let options = &mut arguments.options;
    options.contexts = options.slots.unwrap_or(DEFAULT_SLOTS).into();
    if options.prefix_cache == Switch::Auto {
        options.prefix_cache = Switch::On;
    }
    serve::run(&arguments.settings, &arguments.options, |url, model| match arguments.json {
        true => print_json(&json!({ "url": url, "model": model })),
        false => print_line(&format!("serving {model} at {url}/v1")),
    })
}
