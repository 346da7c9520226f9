//! The quantised types of GGUF files. A new one needs only its entry here.

use std::array::from_fn;
use std::sync::LazyLock;

use half::f16;

use super::{BlockType, Group, Scales, grids};

/// It is built at run time, so that mutants can be woven into it.
pub static TYPES: LazyLock<[BlockType; 15]> = LazyLock::new(types);

fn types() -> [BlockType; 15] {
    let non_linear = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    [
        linear("Q4_0", 18, 4, Scales::Step, |block, _| stepped(block, nibbles(&block[2..]))),
        linear("Q4_1", 20, 4, Scales::StepAndMinimum, |block, _| {
            offset(block, nibbles(&block[4..]))
        }),
        linear("Q5_0", 22, 5, Scales::Step, |block, _| stepped(block, five_bits(&block[2..]))),
        linear("Q5_1", 24, 5, Scales::StepAndMinimum, |block, _| {
            offset(block, five_bits(&block[4..]))
        }),
        linear("Q8_0", 34, 8, Scales::Step, |block, _| {
            stepped(block, from_fn(|i| block[2 + i] ^ 0x80))
        }),
        linear("Q2_K", 84, 2, Scales::NarrowFactors, |block, at| Group {
            codes: two_bits(&block[16..], at),
            own: [block[2 * at], block[2 * at + 1]],
            shared: [half(block, 80), half(block, 82)],
        }),
        linear("Q3_K", 110, 3, Scales::SignedFactors, |block, at| {
            let low = two_bits(&block[32..], at);
            let factor = |n: usize| {
                let top = block[104 + n % 4] >> (n / 4 * 2) & 3;
                (nibble(block[96 + n % 8], n / 8) | top << 4).wrapping_sub(32)
            };
            let codes = from_fn(|i| low[i] | (block[i] >> at & 1) << 2);
            signed(codes, [factor(2 * at), factor(2 * at + 1)], half(block, 108))
        }),
        linear("Q4_K", 144, 4, Scales::Factors, |block, at| {
            factored(block, at, bit_field(&block[16 + at / 2 * 32..], at % 2 * 4, 4))
        }),
        linear("Q5_K", 176, 5, Scales::Factors, |block, at| {
            let low = bit_field(&block[48 + at / 2 * 32..], at % 2 * 4, 4);
            let top = bit_field(&block[16..], at, 1);
            factored(block, at, from_fn(|i| low[i] | top[i] << 4))
        }),
        linear("Q6_K", 210, 6, Scales::SignedFactors, |block, at| {
            let top = two_bits(&block[128..], at);
            let low = bit_field(&block[at / 4 * 64 + at % 2 * 32..], at / 2 % 2 * 4, 4);
            let code = |i: usize| low[i] | top[i] << 4;
            signed(from_fn(code), [block[192 + 2 * at], block[193 + 2 * at]], half(block, 208))
        }),
        listed("IQ4_NL", 18, non_linear, Scales::Step, |block, _| {
            stepped(block, nibbles(&block[2..]))
        }),
        listed("IQ4_XS", 136, non_linear, Scales::SignedFactors, |block, at| {
            let top = block[2 + at / 4] >> (at % 4 * 2) & 3;
            let factor = (nibble(block[4 + at / 2], at % 2) | top << 4).wrapping_sub(32);
            signed(nibbles(&block[8 + 16 * at..]), [factor; 2], half(block, 0))
        }),
        listed(
            "IQ3_S",
            110,
            both_signs([1, 3, 5, 7, 9, 11, 13, 15]),
            Scales::SignedFactors,
            |block, at| {
                let entry = |quad: usize| {
                    let top = usize::from(block[66 + at] >> quad & 1);
                    grids::IQ3_S[usize::from(block[2 + 8 * at + quad]) | top << 8]
                };
                let codes = from_grid(entry, |eight| block[74 + 4 * at + eight]);
                signed(codes, [1 + 2 * nibble(block[106 + at / 2], at % 2); 2], half(block, 0))
            },
        ),
        BlockType {
            divisor: 4,
            ..listed(
                "IQ3_XXS",
                98,
                both_signs([4, 12, 20, 28, 36, 44, 52, 62]),
                Scales::SignedFactors,
                |block, at| {
                    let word = u32::from_le_bytes(from_fn(|byte| block[66 + 4 * at + byte]));
                    // The eighth sign makes the number of negative weights even.
                    let signs = |eight: usize| {
                        let seven = (word >> (7 * eight)) as u8 & 127;
                        seven | (seven.count_ones() as u8) << 7
                    };
                    let codes = from_grid(
                        |quad| grids::IQ3_XXS[usize::from(block[2 + 8 * at + quad])],
                        signs,
                    );
                    signed(codes, [1 + 2 * (word >> 28) as u8; 2], half(block, 0))
                },
            )
        },
        listed("MXFP4", 17, both_signs([0, 1, 2, 3, 4, 6, 8, 12]), Scales::WideStep, |block, _| {
            // The levels are twice those of E2M1, so the step is 2 to the exponent less 128.
            let exponent = u16::from(block[0]);
            let step = if exponent < 2 { 0x20 << exponent } else { (exponent - 1) << 7 };
            Group {
                codes: nibbles(&block[1..]),
                own: u16::to_le_bytes(step),
                shared: [f16::ZERO; 2],
            }
        }),
    ]
}

type Codes = [u8; super::GROUP];
type Read = fn(&[u8], usize) -> Group;

fn linear(name: &'static str, bytes: usize, bits: usize, scales: Scales, read: Read) -> BlockType {
    BlockType { name, bytes, bits, scales, levels: None, divisor: 1, read }
}

fn listed(
    name: &'static str,
    bytes: usize,
    levels: [i8; 16],
    scales: Scales,
    read: Read,
) -> BlockType {
    BlockType { levels: Some(levels), ..linear(name, bytes, 4, scales, read) }
}

/// The top bit of a code is its sign.
fn both_signs([a, b, c, d, e, f, g, h]: [i8; 8]) -> [i8; 16] {
    [a, b, c, d, e, f, g, h, -a, -b, -c, -d, -e, -f, -g, -h]
}

/// There is one NaN for all, since rounding another to BF16 could carry it into zero.
fn half(block: &[u8], start: usize) -> f16 {
    let value = f16::from_le_bytes([block[start], block[start + 1]]);
    if value.is_nan() { f16::NAN } else { value }
}

fn nibble(byte: u8, upper: usize) -> u8 {
    byte >> (4 * upper) & 15
}

/// Sixteen bytes hold the first half of the codes in their low bits.
fn nibbles(bytes: &[u8]) -> Codes {
    from_fn(|i| nibble(bytes[i % 16], i / 16))
}

/// The fifth bits come first.
fn five_bits(bytes: &[u8]) -> Codes {
    let low = nibbles(&bytes[4..]);
    from_fn(|i| low[i] | (bytes[i / 8] >> (i % 8) & 1) << 4)
}

/// Each 32 bytes hold four groups.
fn two_bits(bytes: &[u8], at: usize) -> Codes {
    bit_field(&bytes[at / 4 * 32..], at % 4 * 2, 2)
}

/// Returns so many bits, from the `first`, of each of 32 bytes. It takes eight bytes at once.
fn bit_field(bytes: &[u8], first: usize, count: usize) -> Codes {
    let words: [u64; 4] = bytemuck::pod_read_unaligned(&bytes[..size_of::<Codes>()]);
    let mask = u64::from_ne_bytes([(1 << count) - 1; 8]);
    bytemuck::cast(words.map(|word| word >> first & mask))
}

/// Takes the grid's entry for each four weights, and a byte of signs for each eight.
fn from_grid(entry: impl Fn(usize) -> u16, signs: impl Fn(usize) -> u8) -> Codes {
    from_fn(|i| (entry(i / 4) >> (i % 4 * 3)) as u8 & 7 | (signs(i / 8) >> (i % 8) & 1) << 3)
}

fn stepped(block: &[u8], codes: Codes) -> Group {
    Group { codes, own: half(block, 0).to_le_bytes(), shared: [f16::ZERO; 2] }
}

/// The file adds its second number to every weight.
fn offset(block: &[u8], codes: Codes) -> Group {
    Group { codes, own: [0; 2], shared: [half(block, 0), -half(block, 2)] }
}

fn signed(codes: Codes, own: [u8; 2], step: f16) -> Group {
    Group { codes, own, shared: [step, f16::ZERO] }
}

/// The factors have six bits. Those of the last four groups lie in two parts.
fn factored(block: &[u8], at: usize, codes: Codes) -> Group {
    let scales = &block[4..16];
    let own = if at < 4 {
        [scales[at] & 63, scales[at + 4] & 63]
    } else {
        let tops = [scales[at - 4] >> 6 << 4, scales[at] >> 6 << 4];
        [tops[0] | scales[at + 4] & 15, tops[1] | scales[at + 4] >> 4]
    };
    Group { codes, own, shared: [half(block, 0), half(block, 2)] }
}
