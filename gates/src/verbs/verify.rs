//! `proofmark verify`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{Format, print_verdicts};
use crate::receipt::Receipt;
use crate::table::plain;
use crate::verdict::Status;

#[derive(clap::Args)]
pub struct Arguments {
    /// An evidence folder that `gate` wrote
    folder: PathBuf,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    ensure!(arguments.folder.is_dir(), "{} is not a folder", arguments.folder.display());
    format.print(Receipt::verify(&arguments.folder)?.statement(), |statement| {
        println!("{}", plain(&format!("{} on {}", statement.spec, statement.device)));
        print_verdicts(&statement.verdicts);
        println!("The evidence bears the receipt out.");
    })?;
    Ok(Status::Pass)
}
