//! The two GPU vendors, and which architectures belong to each.

use proofmark_protocol::Problem;

use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vendor {
    Hip,
    Cuda,
}

impl Vendor {
    pub fn choose<T>(self, hip: T, cuda: T) -> T {
        if self == Self::Hip { hip } else { cuda }
    }

    /// The vendor of an architecture that the kernels are written for.
    pub fn of(architecture: &str) -> Result<Self> {
        let number = |prefix| architecture.strip_prefix(prefix)?.parse::<u32>().ok();
        match (number("gfx"), number("sm_")) {
            (Some(1100..1250), _) => Ok(Self::Hip),
            (_, Some(80..)) => Ok(Self::Cuda),
            _ => Err(Problem::bad_input(format!(
                "unknown architecture `{architecture}`: the kernels are for RDNA 3 and 4 (such as \
                 gfx1100, gfx1151 and gfx1200), and for NVIDIA sm_80 and later"
            ))),
        }
    }
}
