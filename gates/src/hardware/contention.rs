//! Who else used the device during a leg.

use std::collections::{BTreeMap, BTreeSet};

use super::{Reading, Unit, holds};
use crate::evidence::device::Contention;
use crate::system::process;
use crate::system::process::Member;

#[derive(Default)]
pub struct Watch {
    /// With their names, if they have one here.
    computing: BTreeMap<u32, Option<String>>,
    ours: BTreeSet<u32>,
    /// Those of ours that had the device open.
    attached: BTreeSet<u32>,
    /// Whether the driver ever failed to list its processes.
    blind: bool,
}

fn describe(pid: u32, name: Option<&String>) -> String {
    format!("{} ({pid})", name.map_or("a process", String::as_str))
}

impl Watch {
    pub fn note(&mut self, unit: &Unit, reading: &Reading, members: &[Member]) {
        self.blind |= unit.is_gpu() && reading.computing.is_none();
        for pid in reading.computing.iter().flatten() {
            self.computing.entry(*pid).or_insert_with(|| process::name(*pid));
        }
        for Member { pid, .. } in members {
            self.ours.insert(*pid);
            if unit.is_gpu() && !self.attached.contains(pid) && holds(*pid, &unit.node) {
                self.attached.insert(*pid);
            }
        }
    }

    pub fn contention(&self, unit: &Unit) -> Contention {
        let (intruders, seen) = self.strangers();
        let clients = unit.probe.iter().flat_map(|probe| probe.display_clients());
        let clients = clients.filter(|pid| *pid != std::process::id() && !self.ours.contains(pid));
        Contention {
            intruders,
            display_clients: clients
                .map(|pid| describe(pid, process::name(pid).as_ref()))
                .collect(),
            engine_unseen: unit.is_gpu() && !seen,
        }
    }

    /// And whether the engine itself was listed. In a container the driver gives the host's ids,
    /// which match none of ours. There, as many nameless processes as we attached are ours.
    fn strangers(&self) -> (Vec<String>, bool) {
        let listed = self.ours.iter().any(|pid| self.computing.contains_key(pid));
        let others = self.computing.iter().filter(|(pid, _)| !self.ours.contains(pid));
        let nameless = others.clone().filter(|(_, name)| name.is_none()).count();
        let contained = !listed && (1..=self.attached.len()).contains(&nameless);
        let strangers = others.filter(|(_, name)| name.is_some() || !contained);
        let blind = self.blind.then(|| "whatever the driver failed to list".into());
        let names = strangers.map(|(pid, name)| describe(*pid, name.as_ref())).chain(blind);
        (names.collect(), listed || contained)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Our processes are 1 and 2, and 2 has the device open. Those above 99 have no name here.
    fn strangers(computing: &[u32]) -> (String, bool) {
        let computing = computing.iter().map(|pid| (*pid, (*pid < 100).then(|| "x".into())));
        let ours = [1, 2].into();
        let attached = [2].into();
        let seen = Watch { computing: computing.collect(), ours, attached, blind: false };
        let (names, listed) = seen.strangers();
        (names.join(", "), listed)
    }

    #[test]
    fn only_the_engines_own_processes_are_no_intruders() {
        assert_eq!(strangers(&[2]), ("".into(), true));
        assert_eq!(strangers(&[2, 3]), ("x (3)".into(), true));
        assert_eq!(strangers(&[2, 100]), ("a process (100)".into(), true));
        assert_eq!(strangers(&[]), ("".into(), false));
    }

    #[test]
    fn in_a_container_processes_are_counted() {
        assert_eq!(strangers(&[100]), ("".into(), true));
        assert_eq!(strangers(&[100, 101]).0, "a process (100), a process (101)");
    }

    #[test]
    fn a_driver_that_lists_nothing_clears_nobody() {
        assert_eq!(Watch { blind: true, ..Watch::default() }.strangers().0.len(), 1);
    }
}
