//! rocprofv3 traces: `read` streams the files, `completeness` decides whether they can be trusted,
//! and only then does `attribution` say where the time went.

mod attribution;
mod completeness;
mod read;
mod rocpd;
#[cfg(test)]
mod tests;

pub use self::read::{Trace, files_in};
use crate::evidence::trace::{Analysis, WindowNs};

const KERNELS_ONLY: &str = "there are no HIP calls, so the times are totals. They cannot show steps, \
    prefill apart from decode, allocations, synchronisations, or a launch whose kernel never ran";

impl Trace {
    pub fn analyse(&self, window: Option<&WindowNs>) -> Analysis {
        let gaps = completeness::gaps(self, window);
        let mut warnings = self.warnings.clone();
        if window.is_none() {
            warnings.push("with no window, files that end early together look complete".into());
        }
        if !self.has_calls && gaps.is_empty() {
            warnings.push(KERNELS_ONLY.into());
        }
        Analysis {
            rows: self.processes.iter().map(|p| p.kernels.len() + p.calls.len()).sum(),
            columns: self.columns.clone(),
            warnings,
            attribution: if gaps.is_empty() {
                Ok(attribution::attribute(self, window))
            } else {
                Err(gaps)
            },
        }
    }
}

fn inside(window: Option<&WindowNs>, row: &read::Row) -> bool {
    window.is_none_or(|window| window.contains(&row.start))
}

/// What a HIP call means for a step.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    GraphLaunch,
    KernelLaunch,
    Allocation,
    Synchronisation,
    Other,
}

impl Role {
    fn of(function: &str) -> Self {
        let has = |words: &[&str]| words.iter().any(|word| function.contains(word));
        if function.starts_with("hipGraphLaunch") {
            Self::GraphLaunch
        } else if !function.starts_with("hip") || function.starts_with("hipGraph") {
            Self::Other
        } else if has(&["LaunchKernel", "LaunchCooperativeKernel", "LaunchByPtr"]) {
            Self::KernelLaunch
        } else if has(&["Malloc", "Alloc", "Free", "MemCreate", "MemRelease"]) {
            Self::Allocation
        } else if has(&["Synchronize"]) || has(&["Memcpy"]) && !has(&["Async"]) {
            Self::Synchronisation
        } else {
            Self::Other
        }
    }

    fn launches(self) -> bool {
        matches!(self, Self::GraphLaunch | Self::KernelLaunch)
    }
}
