//! A kernel: a source file, specialised by compile-time constants.

use std::fmt;

use crate::checkpoint::quant::BlockType;
use crate::ops::Matrix;

const MAX_DEFINES: usize = 12;

type Define = (&'static str, usize);
/// The quantised type of a matrix, or `None` for BF16.
type Quant = Option<&'static BlockType>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Entry {
    Pack,
    Embed,
    LinearDirect,
    LinearPaired,
    LinearStaged,
    LinearPipelined,
    Rope,
    AttendPrefill,
    AttendPipelined,
    AttendDecode,
    RopeAndAttend,
    DeltaPrefill,
    DeltaDecode,
    Route,
    Dispatch,
    RouteAndDispatch,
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
    defines: [Option<Define>; MAX_DEFINES],
    /// The types of the matrices that it reads through `weights.hip`.
    matrices: [Option<Quant>; 2],
}

impl Kernel {
    pub fn new<const N: usize>(entry: Entry, defines: [Define; N]) -> Self {
        Self { entry, defines: [None; MAX_DEFINES], matrices: [None; 2] }.with(defines)
    }

    pub fn with<const N: usize>(mut self, defines: [Define; N]) -> Self {
        let taken = self.defines.iter().flatten().count();
        self.defines[taken..][..N].copy_from_slice(&defines.map(Some));
        self
    }

    pub fn reading(self, matrix: Matrix) -> Self {
        Self { matrices: [Some(matrix.quant), None], ..self.with([("INPUTS", matrix.columns)]) }
    }

    /// Returns the kernel that also multiplies by this matrix, if this one is a direct product.
    pub fn paired_with(self, matrix: Matrix) -> Option<Self> {
        let matrices = [self.matrices[0], Some(matrix.quant)];
        let paired = Self { entry: Entry::LinearPaired, matrices, ..self.with([("PAIRED", 1)]) };
        (self.entry == Entry::LinearDirect).then_some(paired)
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
        let delta = || include_str!("../../../kernels/delta.hip");
        let choose = || include_str!("../../../kernels/choose.hip");
        match self.entry {
            Entry::Pack => ("pack", vec![include_str!("../../../kernels/pack.hip")]),
            Entry::Embed => ("embed", vec![weights(), include_str!("../../../kernels/embed.hip")]),
            Entry::LinearDirect => (
                "linear_direct",
                vec![weights(), linear(), include_str!("../../../kernels/linear_direct.hip")],
            ),
            Entry::LinearPaired => {
                ("linear_paired", vec![include_str!("../../../kernels/linear_paired.hip")])
            }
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
            Entry::DeltaPrefill => {
                ("delta_prefill", vec![delta(), include_str!("../../../kernels/delta_prefill.hip")])
            }
            Entry::DeltaDecode => {
                ("delta_decode", vec![delta(), include_str!("../../../kernels/delta_decode.hip")])
            }
            Entry::Route => ("route", vec![choose(), include_str!("../../../kernels/route.hip")]),
            Entry::RouteAndDispatch => (
                "route_and_dispatch",
                vec![choose(), include_str!("../../../kernels/route_and_dispatch.hip")],
            ),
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
        let common = [
            include_str!("../../../kernels/primitives.hip"),
            include_str!("../../../kernels/group_products.hip"),
            include_str!("../../../kernels/common.hip"),
        ];
        let [common, own] = [common.concat(), self.parts().1.concat()];
        if self.entry != Entry::LinearPaired {
            return defined(&self.all_defines()) + &common + &own;
        }
        let direct = Self { entry: Entry::LinearDirect, ..*self }.parts().1.concat();
        let mut source = defined(&Vec::from_iter(self.defines.into_iter().flatten())) + &common;
        for (name, quant) in ["first", "second"].iter().zip(self.matrices.into_iter().flatten()) {
            let defines = weight_defines(quant);
            source += &format!("namespace {name} {{\n{}{direct}}}\n", defined(&defines));
            source.extend(defines.iter().map(|(name, _)| format!("#undef {name}\n")));
        }
        source + &own
    }

    fn all_defines(&self) -> Vec<Define> {
        let of_weights = self.matrices.into_iter().flatten().flat_map(weight_defines);
        self.defines.into_iter().flatten().chain(of_weights).collect()
    }
}

/// Returns the constants that `weights.hip` needs to read a matrix of this type.
fn weight_defines(quant: Quant) -> Vec<Define> {
    let Some(quant) = quant else { return vec![("BITS", 16), ("K_TYPE", 0)] };
    let mut defines = vec![
        ("BITS", quant.bits),
        ("K_TYPE", quant.is_k().into()),
        ("SCALES", quant.scales as usize),
    ];
    if let Some(levels) = quant.level_bytes() {
        let words = bytemuck::cast::<_, [u32; 4]>(levels).map(|word| word as usize);
        defines.extend(["LEVELS_0", "LEVELS_4", "LEVELS_8", "LEVELS_12"].into_iter().zip(words));
        defines.push(("DIVISOR", quant.divisor.into()));
    }
    defines
}

fn defined(defines: &[Define]) -> String {
    defines.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect()
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let defines = self.all_defines().into_iter();
        let defines = defines.map(|(name, value)| format!("{}={value}", name.to_lowercase()));
        write!(f, "{}({})", self.function(), Vec::from_iter(defines).join(","))
    }
}
