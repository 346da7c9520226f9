//! `proofmark new`.

use std::collections::BTreeSet;

use anyhow::Result;

use super::output::Format;
use crate::evidence::Status;
use crate::scaffold::{self, Options};
use crate::system::terminal::{self, plain};

pub fn run(options: &Options, format: Format) -> Result<Status> {
    let scaffold = scaffold::run(options)?;
    format.print(&scaffold, |scaffold| {
        scaffold.written.iter().for_each(|path| println!("wrote {path}"));
        println!("The prompts are now those of its prompts.toml.");
        println!("\nThe handshake of {} allows:", plain(&scaffold.engine));
        let rules =
            scaffold.rules.iter().map(|rule| [rule.name().into(), rule.cannot_see().into()]);
        terminal::print(["rule", "what it cannot see"], BTreeSet::from_iter(rules));
        let first =
            if scaffold.lacks_mutants { "name a mutant in each claim's `kills`, " } else { "" };
        println!(
            "\nNext: {first}commit these files, then run {} gate {}",
            scaffold.command, options.name
        );
    })?;
    Ok(Status::Pass)
}
