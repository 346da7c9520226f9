//! Whether decode steps use graphs, on the device that runs them.

use proofmark_protocol::{Device, Site};

use crate::checkpoint::Family;
use crate::settings::{Allowance, Switch};

/// Where the graph gates have passed on a physical device.
const PROVEN: &[(&str, Family)] =
    &[("sm_90", Family::Llama), ("sm_90", Family::Qwen3), ("sm_90", Family::Qwen35)];

pub fn uses_graphs(choice: Switch, allowed: &[Allowance], device: &Device, family: Family) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_policy_follows_the_flag_the_list_and_the_family() {
        use Switch::{Auto, Off, On};
        for (choice, allowed, architecture, expected) in [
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
                uses_graphs(choice, &[allowance], &device, Family::Qwen3),
                expected,
                "{choice:?} {allowed}"
            );
        }
        assert!(["gfx906", "gfx1151:mamba"].iter().all(|text| text.parse::<Allowance>().is_err()));
    }
}
