//! `proofmark-engine tune`.

use super::{print_json, print_line};
use crate::Result;
use crate::settings::Options;
use crate::tools::tune::{Search, Tuned, tune};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    search: Search,
    /// Print a JSON line for each bucket
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    tune(&arguments.options, &arguments.search, &mut |tuned| {
        if arguments.json {
            return print_json(tuned);
        }
        let Tuned { phase, rows, candidates, before_us, after_us, choices, .. } = tuned;
        print_line(&format!(
            "{phase:?} of {rows} rows: from {before_us:.0} to {after_us:.0} us, in {candidates} trials"
        ))?;
        choices.iter().try_for_each(|(product, tiling)| {
            let is_fallback = product.fallback(&tuned.architecture, tuned.processors) == *tiling;
            let note = if is_fallback { " (the fallback)" } else { "" };
            print_line(&format!("  {product}: {tiling}{note}"))
        })
    })
}
