//! What the verifier saw of a device while an engine ran on it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// With this variable, ROCm presents one chip as another.
pub const OVERRIDE_VARIABLE: &str = "HSA_OVERRIDE_GFX_VERSION";
/// The setting of a handshake that holds that variable's value.
pub const OVERRIDE_SETTING: &str = "architecture.override";

/// Returns the architecture of a chip that poses as another. It is equal to no real one.
pub fn overridden(real: &str, value: &str) -> String {
    format!("{real} overridden to {value}")
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub name: String,
    pub architecture: String,
    /// A UUID or a PCI address.
    pub id: String,
    pub driver: String,
    /// Whether its memory in use counts GTT as well as VRAM.
    pub integrated: bool,
    /// The value of [`OVERRIDE_VARIABLE`] for this device, in the verifier's environment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub architecture_override: Option<String>,
}

impl Hardware {
    /// Returns the driver's name for the architecture, with any override.
    pub fn presented_architecture(&self) -> String {
        let real = &self.architecture;
        self.architecture_override.as_ref().map_or(real.clone(), |value| overridden(real, value))
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, id, driver, .. } = self;
        let architecture = self.presented_architecture();
        write!(f, "{name} ({architecture}, {id}), driver {driver}")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contention {
    /// Other compute processes. Any of them voids the leg.
    pub intruders: Vec<String>,
    /// Only recorded.
    pub display_clients: Vec<String>,
    /// The driver never listed the engine, so it ran somewhere else.
    pub engine_unseen: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    /// Seconds since the Unix epoch.
    pub timestamp: f64,
    pub busy_percent: Option<f64>,
    pub sclk_mhz: Option<f64>,
    /// The most that was seen in use since the sample before.
    pub device_bytes: Option<u64>,
    pub rss_bytes: u64,
    /// The sum of the kernel's high-water marks of the engine's processes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_rss_bytes: Option<u64>,
    /// The sum of the driver's high-water marks of the device's processes, if it keeps any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_device_bytes: Option<u64>,
}

/// In the samples' own time. It comes from the verifier's clock, never from the samples' values.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window(pub f64, pub f64);

impl Window {
    pub fn holds(&self, time: f64) -> bool {
        (self.0..=self.1).contains(&time)
    }
}
