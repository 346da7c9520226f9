//! `proofmark-engine devices`.

use proofmark_protocol::Device;
use serde::Serialize;

use super::{print_json, print_line};
use crate::vendor::Vendor;
use crate::{Result, backend};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print a JSON line for each
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Facility {
    kind: &'static str,
    name: &'static str,
    usable: bool,
    /// What was found, or why nothing was.
    detail: String,
    devices: Vec<Device>,
}

fn facility(kind: &'static str, name: &'static str, found: Result<String>) -> Facility {
    let usable = found.is_ok();
    let detail = found.unwrap_or_else(|why| why.message);
    Facility { kind, name, usable, detail, devices: Vec::new() }
}

fn back_end(name: &'static str, devices: Result<Vec<Device>>) -> Facility {
    let describe = |it: &Device| format!("{} ({})", it.name, it.architecture);
    let listed = devices.clone().map(|all| Vec::from_iter(all.iter().map(describe)).join(", "));
    Facility { devices: devices.unwrap_or_default(), ..facility("back end", name, listed) }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut all = vec![back_end("cpu", Ok(vec![backend::host::device()]))];
    let vendors = [Vendor::Hip, Vendor::Cuda];
    all.extend(vendors.map(|it| back_end(it.choose("hip", "cuda"), backend::devices(it))));
    all.extend(vendors.map(|it| {
        let version = backend::compiler_version(it).map(|number| format!("version {number}"));
        facility("compiler", it.choose("hiprtc", "nvrtc"), version)
    }));
    all.iter().try_for_each(|it| match arguments.json {
        true => print_json(it),
        false => {
            let usable = if it.usable { "yes" } else { "no" };
            print_line(&format!("{:8}  {:6}  {usable:3}  {}", it.kind, it.name, it.detail))
        }
    })
}
