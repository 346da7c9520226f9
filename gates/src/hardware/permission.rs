//! Why this process may not use an AMD GPU that the kernel has. No install of ROCm mends these.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::{Gid, Group};
use rustix::fs::{Access, access};
use rustix::io::Errno;

#[derive(Debug)]
pub struct Denial {
    pub cause: String,
    pub remedy: String,
}

/// ROCm opens a device for reading and writing. It is not opened here, since that would make this
/// process one of the driver's.
pub fn denial(node: &Path) -> Option<Denial> {
    let refusal = access(node, Access::READ_OK | Access::WRITE_OK).err()?;
    Some(explain(node, refusal, node.metadata().map_or(0, |node| node.gid())))
}

fn explain(node: &Path, refusal: Errno, group: u32) -> Denial {
    let node = node.display();
    let pass_in = "start the container with `--device /dev/kfd --device /dev/dri`";
    let (cause, remedy) = match refusal {
        Errno::NOENT => {
            (format!("the amdgpu driver is loaded, but there is no {node}"), pass_in.into())
        }
        Errno::PERM => (
            format!("the container or job may not use {node}"),
            format!("ask for the GPU in the job, or {pass_in}"),
        ),
        Errno::ACCESS => (format!("this user may not read and write {node}"), join(group)),
        other => (format!("{node} cannot be used ({other})"), "see what `dmesg` says".into()),
    };
    Denial { cause, remedy }
}

fn join(group: u32) -> String {
    if group == 0 {
        return "have a udev rule give it to the group `render`, and join that group".into();
    }
    let name = Group::from_gid(Gid::from_raw(group)).ok().flatten();
    let name = name.map_or(group.to_string(), |group| group.name);
    format!(
        "run `sudo usermod -aG {name} $USER` and log in again, or start the container with \
         `--group-add {group}`"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_has_its_own_cause_and_remedy() {
        for (refusal, group, cause, remedy) in [
            (Errno::ACCESS, 54321, "may not read and write /dev/kfd", "usermod -aG 54321 $USER"),
            (Errno::ACCESS, 0, "may not read and write /dev/kfd", "udev rule"),
            (Errno::PERM, 44, "container or job may not use /dev/kfd", "--device /dev/kfd"),
            (Errno::NOENT, 0, "there is no /dev/kfd", "--device /dev/kfd"),
        ] {
            let denial = explain(Path::new("/dev/kfd"), refusal, group);
            assert!(denial.cause.contains(cause) && denial.remedy.contains(remedy), "{denial:?}");
        }
    }
}
