//! `proofmark clocks`.

use std::path::PathBuf;

use anyhow::Result;

use super::output::Format;
use crate::evidence::Status;
use crate::evidence::device::Window;
use crate::judge::clocks::Clocks;
use crate::timing::clock_file;

#[derive(clap::Args)]
pub struct Arguments {
    /// JSON lines with `timestamp`, `busy_percent`, and `sclk_mhz` or `sclk_raw`
    samples: PathBuf,
    /// A warm generate interval, in the samples' own time or in RFC 3339. May be repeated
    #[arg(long, value_name = "START..END", value_parser = clock_file::window)]
    window: Vec<Window>,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let clocks = Clocks::of(clock_file::read(&arguments.samples)?.iter(), &arguments.window);
    let has_figure = clocks.generating.busy_percent.or(clocks.generating.sclk_mhz).is_some();
    format.print(&clocks, |clocks| {
        println!("generating:                {}", clocks.generating);
        println!("whole leg, including load: {}", clocks.including_load);
        if !has_figure {
            println!("Next: give the generate intervals with --window, and sample for longer");
        }
    })?;
    Ok(if has_figure { Status::Pass } else { Status::Pending })
}
