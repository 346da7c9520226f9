//! Whether decode steps use graphs, on the device that runs them.

use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;
use proofmark_protocol::{Device, Site};

use crate::checkpoint::Family;
use crate::settings::{Switch, spelling};

/// Where the graph gates have passed on a physical device.
const PROVEN: &[(&str, Family)] =
    &[("sm_90", Family::Llama), ("sm_90", Family::Qwen3), ("sm_90", Family::Qwen35)];

/// An operator's addition to that list: `ARCH`, or `ARCH:FAMILY`.
#[derive(Clone, Debug)]
pub struct Allowance {
    architecture: String,
    family: Option<Family>,
}

pub fn admits(choice: Switch, allowed: &[Allowance], device: &Device, family: Family) -> bool {
    if choice == Switch::Off {
        return false;
    }
    let covers = |entry: &Allowance| {
        entry.architecture == device.architecture && entry.family.is_none_or(|only| only == family)
    };
    choice == Switch::On
        || device.site == Site::Cpu
        || PROVEN.contains(&(&device.architecture, family))
        || allowed.iter().any(covers)
}

impl FromStr for Allowance {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (architecture, family) =
            text.split_once(':').map_or((text, None), |(a, f)| (a, Some(f)));
        crate::backend::Vendor::of(architecture).map_err(|why| why.message)?;
        let unknown = |_| "the model family must be llama, qwen3 or qwen3.5";
        let family =
            family.map(|name| Family::from_str(name, false).map_err(unknown)).transpose()?;
        Ok(Self { architecture: architecture.into(), family })
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.architecture)?;
        self.family.map_or(Ok(()), |family| write!(f, ":{}", spelling(family)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn admission_follows_the_flag_the_list_and_the_family() {
        use Switch::{Auto, Off, On};
        for (choice, allowed, architecture, admitted) in [
            (Auto, "gfx1200", "gfx1151", false),
            (Auto, "gfx1151", "gfx1151", true),
            (Auto, "gfx1151:qwen3", "gfx1151", true),
            (Auto, "gfx1151:llama", "gfx1151", false),
            (Auto, "gfx1200", "sm_90", true),
            (On, "gfx1200", "gfx1151", true),
            (Off, "sm_90", "sm_90", false),
        ] {
            let device = Device {
                site: Site::Physical,
                name: String::new(),
                architecture: architecture.into(),
            };
            let allowance: Allowance = allowed.parse().unwrap();
            assert_eq!(allowance.to_string(), allowed);
            assert_eq!(
                admits(choice, &[allowance], &device, Family::Qwen3),
                admitted,
                "{choice:?} {allowed}"
            );
        }
        assert!(["gfx906", "gfx1151:mamba"].iter().all(|text| text.parse::<Allowance>().is_err()));
    }
}
