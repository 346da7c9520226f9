//! A kernel: a source file, specialised by compile-time constants.

use std::fmt;

use crate::ops::Matrix;

const MAX_DEFINES: usize = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Entry {
    Pack,
    Embed,
    LinearDirect,
    LinearStaged,
    LinearPipelined,
    Rope,
    AttendPrefill,
    AttendPipelined,
    AttendDecode,
    RopeAndAttend,
    Delta,
    Route,
    Dispatch,
    Combine,
    Gather,
    Tap,
    Pick,
    Sample,
}

/// A kernel has a fixed size, so that an eager step can look kernels up without allocating.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kernel {
    entry: Entry,
    defines: [Option<(&'static str, usize)>; MAX_DEFINES],
}

impl Kernel {
    pub fn new<const N: usize>(entry: Entry, defines: [(&'static str, usize); N]) -> Self {
        Self { entry, defines: [None; MAX_DEFINES] }.with(defines)
    }

    pub fn with<const N: usize>(mut self, defines: [(&'static str, usize); N]) -> Self {
        let taken = self.defines.iter().flatten().count();
        self.defines[taken..][..N].copy_from_slice(&defines.map(Some));
        self
    }

    /// Adds the constants that `weights.hip` needs to read this matrix.
    pub fn reading(self, matrix: Matrix) -> Self {
        let (bits, is_k) = matrix.quant.map_or((16, false), |quant| (quant.bits, quant.is_k()));
        let kernel =
            self.with([("INPUTS", matrix.columns), ("BITS", bits), ("K_TYPE", is_k.into())]);
        let Some(quant) = matrix.quant else { return kernel };
        let kernel = kernel.with([("SCALES", quant.scales as usize)]);
        let Some(levels) = quant.level_bytes() else { return kernel };
        let [a, b, c, d] = bytemuck::cast::<_, [u32; 4]>(levels).map(|word| word as usize);
        let words = [("LEVELS_0", a), ("LEVELS_4", b), ("LEVELS_8", c), ("LEVELS_12", d)];
        kernel.with(words).with([("DIVISOR", quant.divisor.into())])
    }

    /// The function's name, and the files that follow the common ones.
    fn parts(&self) -> (&'static str, Vec<&'static str>) {
        let linear = || include_str!("../../../kernels/linear.hip");
        let weights = || include_str!("../../../kernels/weights.hip");
        let cache = || include_str!("../../../kernels/cache.hip");
        let attention = || include_str!("../../../kernels/attention.hip");
        let spans = || include_str!("../../../kernels/spans.hip");
        let pipeline = || include_str!("../../../kernels/pipeline.hip");
        let rotary = || include_str!("../../../kernels/rotary.hip");
        let attend_decode = || include_str!("../../../kernels/attend_decode.hip");
        match self.entry {
            Entry::Pack => ("pack", vec![include_str!("../../../kernels/pack.hip")]),
            Entry::Embed => ("embed", vec![weights(), include_str!("../../../kernels/embed.hip")]),
            Entry::LinearDirect => (
                "linear_direct",
                vec![weights(), linear(), include_str!("../../../kernels/linear_direct.hip")],
            ),
            Entry::LinearStaged => (
                "linear_staged",
                vec![weights(), linear(), include_str!("../../../kernels/linear_staged.hip")],
            ),
            Entry::LinearPipelined => (
                "linear_pipelined",
                vec![
                    pipeline(),
                    weights(),
                    linear(),
                    include_str!("../../../kernels/linear_pipelined.hip"),
                ],
            ),
            Entry::Rope => {
                ("rope", vec![cache(), rotary(), include_str!("../../../kernels/rope.hip")])
            }
            Entry::AttendPrefill => (
                "attend_prefill",
                vec![
                    cache(),
                    attention(),
                    spans(),
                    include_str!("../../../kernels/attend_prefill.hip"),
                ],
            ),
            Entry::AttendPipelined => (
                "attend_pipelined",
                vec![
                    pipeline(),
                    cache(),
                    attention(),
                    spans(),
                    include_str!("../../../kernels/attend_pipelined.hip"),
                ],
            ),
            Entry::AttendDecode => ("attend_decode", vec![cache(), attention(), attend_decode()]),
            Entry::RopeAndAttend => {
                ("attend_decode", vec![cache(), rotary(), attention(), attend_decode()])
            }
            Entry::Delta => ("delta", vec![include_str!("../../../kernels/delta.hip")]),
            Entry::Route => ("route", vec![include_str!("../../../kernels/route.hip")]),
            Entry::Dispatch => ("dispatch", vec![include_str!("../../../kernels/dispatch.hip")]),
            Entry::Combine => ("combine", vec![include_str!("../../../kernels/combine.hip")]),
            Entry::Gather => ("gather", vec![include_str!("../../../kernels/gather.hip")]),
            Entry::Tap => ("tap", vec![include_str!("../../../kernels/tap.hip")]),
            Entry::Pick => ("pick", vec![include_str!("../../../kernels/pick.hip")]),
            Entry::Sample => ("sample", vec![include_str!("../../../kernels/sample.hip")]),
        }
    }

    pub fn function(&self) -> &'static str {
        self.parts().0
    }

    pub fn source(&self) -> String {
        let defines =
            self.defines.iter().flatten().map(|(name, value)| format!("#define {name} {value}\n"));
        let common = [
            include_str!("../../../kernels/primitives.hip"),
            include_str!("../../../kernels/group_products.hip"),
            include_str!("../../../kernels/common.hip"),
        ];
        String::from_iter(defines) + &common.concat() + &self.parts().1.concat()
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let defines = self
            .defines
            .iter()
            .flatten()
            .map(|(name, value)| format!("{}={value}", name.to_lowercase()));
        write!(f, "{}({})", self.function(), Vec::from_iter(defines).join(","))
    }
}
