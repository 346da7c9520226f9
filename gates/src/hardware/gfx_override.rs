//! `HSA_OVERRIDE_GFX_VERSION`, with which ROCm presents one chip as another.

use std::path::Path;

use proofmark_protocol::{Hello, Site};

use super::amdgpu;
use crate::evidence::device::{OVERRIDE_SETTING, OVERRIDE_VARIABLE, overridden};
use crate::system::process::Environment;

/// Writes an override into the handshake, as a setting and in the device's architecture. Whatever
/// compares or shows devices then cannot take the chip for the one that it poses as.
///
/// `environments` are the one that the engine was given, and then those of its processes, since a
/// wrapper may set the variable. A program that sets it for itself shows only by its handshake,
/// when that names an architecture which the driver does not list.
pub fn expose(root: &Path, ordinal: u16, environments: &[Environment], hello: &mut Hello) {
    if hello.device.site != Site::Physical {
        return;
    }
    // The ordinal counts within what the engine was given, and an adapter narrows that for its server.
    let chip = |environment: &Environment| {
        let variable = |name: &str| match name.starts_with(OVERRIDE_VARIABLE) {
            true => environment.get(name).cloned(),
            false => environments.first()?.get(name).cloned(),
        };
        amdgpu::find(root, ordinal, variable).ok().map(|unit| unit.hardware)
    };
    let variable = |environment: &Environment| match chip(environment) {
        Some(chip) => chip.architecture_override,
        None => environment.get(OVERRIDE_VARIABLE).filter(|value| !value.is_empty()).cloned(),
    };
    let claimed = &hello.device.architecture;
    let listed = amdgpu::architectures(root);
    let is_unlisted = claimed.starts_with("gfx")
        && !listed.is_empty()
        && !listed.iter().any(|name| claimed.split(':').next() == Some(name));
    let value = (hello.settings.get(OVERRIDE_SETTING).cloned())
        .or_else(|| environments.iter().find_map(variable))
        .or_else(|| is_unlisted.then(|| claimed.clone()));
    let Some(value) = value else { return };
    let real = environments.first().and_then(chip).map(|chip| chip.architecture);
    hello.device.architecture = overridden(real.as_deref().unwrap_or("a chip"), &value);
    hello.settings.insert(OVERRIDE_SETTING.into(), value);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The device is a gfx1151, which is node 10.
    fn exposed(claimed: &str, setting: Option<&str>, variables: &[(&str, &str)]) -> String {
        let mut hello: Hello = serde_json::from_value(json!({
            "protocol": 1, "engine": "e", "capabilities": [], "settings": {},
            "device": {"site": "physical", "name": "n", "architecture": claimed},
            "model": {"folder": ".", "files": []},
        }))
        .unwrap();
        hello.settings.extend(setting.map(|value| (OVERRIDE_SETTING.into(), value.into())));
        let child = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        expose(amdgpu::tests::machine().path(), 1, &[Environment::new(), child], &mut hello);
        let architecture = hello.device.architecture;
        assert_eq!(hello.settings.contains_key(OVERRIDE_SETTING), architecture != claimed);
        architecture
    }

    #[test]
    fn an_override_shows_by_a_setting_a_variable_or_an_architecture_that_the_driver_lacks() {
        let posing = "gfx1151 overridden to 11.0.0";
        assert_eq!(exposed("gfx1100", Some("11.0.0"), &[]), posing);
        assert_eq!(exposed("gfx1151", None, &[(OVERRIDE_VARIABLE, "11.0.0")]), posing);
        assert_eq!(exposed("gfx1100", None, &[("HSA_OVERRIDE_GFX_VERSION_10", "11.0.0")]), posing);
        let narrowed = [("ROCR_VISIBLE_DEVICES", "1"), ("HSA_OVERRIDE_GFX_VERSION_10", "11.0.0")];
        assert_eq!(exposed("gfx1151", None, &narrowed), posing);
        assert_eq!(exposed("gfx1101", None, &[]), "gfx1151 overridden to gfx1101");
    }

    #[test]
    fn an_override_of_another_gpu_is_none_of_this_one() {
        assert_eq!(
            exposed("gfx1151", None, &[("HSA_OVERRIDE_GFX_VERSION_2", "11.0.1")]),
            "gfx1151"
        );
        assert_eq!(exposed("gfx1151:xnack-", None, &[]), "gfx1151:xnack-");
    }
}
