//! The quantised blocks of a GGUF file, read a group at a time.

use std::array::from_fn;

use half::f16;
use proofmark_protocol::quant::{GROUP, Group, Quant};

pub fn bytes(quant: Quant) -> usize {
    match quant {
        Quant::Q4K => 144,
        Quant::Q5K => 176,
        Quant::Q6K => 210,
        Quant::Q5_0 => 22,
        Quant::Q8_0 => 34,
    }
}

/// The 6-bit factors of a step and a minimum. Those of the last four groups lie in two parts.
fn factors(scales: &[u8], at: usize) -> [u8; 2] {
    if at < 4 {
        return [scales[at] & 63, scales[at + 4] & 63];
    }
    let tops = [scales[at - 4] >> 6 << 4, scales[at] >> 6 << 4];
    [tops[0] | scales[at + 4] & 15, tops[1] | scales[at + 4] >> 4]
}

pub fn group(quant: Quant, row: &[u8], index: usize) -> Group {
    let groups = quant.block() / GROUP;
    let block = &row[index / groups * bytes(quant)..][..bytes(quant)];
    let at = index % groups;
    // One NaN for all: rounding another to BF16 could carry it into zero.
    let half = |start: usize| {
        Some(f16::from_le_bytes([block[start], block[start + 1]]))
            .filter(|it| !it.is_nan())
            .unwrap_or(f16::NAN)
    };
    let nibble = |byte: u8, upper: usize| byte >> (4 * upper) & 15;
    let codes = match quant {
        Quant::Q8_0 => from_fn(|i| block[2 + i] ^ 0x80),
        Quant::Q5_0 => from_fn(|i| {
            let fifth = block[2 + i / 8] >> (i % 8);
            nibble(block[6 + i % 16], i / 16) | (fifth & 1) << 4
        }),
        Quant::Q4K => from_fn(|i| nibble(block[16 + at / 2 * 32 + i], at % 2)),
        Quant::Q5K => from_fn(|i| {
            nibble(block[48 + at / 2 * 32 + i], at % 2) | (block[16 + i] >> at & 1) << 4
        }),
        Quant::Q6K => from_fn(|i| {
            let top = block[128 + at / 4 * 32 + i] >> (at % 4 * 2);
            nibble(block[at / 4 * 64 + at % 2 * 32 + i], at / 2 % 2) | (top & 3) << 4
        }),
    };
    let (own, shared) = match quant {
        Quant::Q8_0 | Quant::Q5_0 => (half(0).to_le_bytes(), [f16::ZERO; 2]),
        Quant::Q4K | Quant::Q5K => (factors(&block[4..16], at), [half(0), half(2)]),
        Quant::Q6K => ([block[192 + 2 * at], block[193 + 2 * at]], [half(208), f16::ZERO]),
    };
    Group { codes, own, shared }
}
