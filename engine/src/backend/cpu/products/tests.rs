use proofmark_protocol::Seeded;

use super::*;
use crate::backend::Element;
use crate::backend::cpu::arena::map_anonymous;
use crate::backend::cpu::compressed::{Compressed, GROUP_COLUMNS, compress, most_panel_bytes};
use crate::backend::cpu::panel::place;
use crate::backend::cpu::unpack::{self, Tile};
use crate::backend::cpu::vectors::{Avx2, Avx512};
use crate::backend::packed::Strip;
use crate::checkpoint::quant::{GROUP, TYPES};

const COLUMNS: usize = 512;
const PANELS: usize = 7;

fn check(vectors: impl Vectors) {
    let seeded = Seeded::centred(1, "dot", 1.0);
    let operand = Vec::from_iter((0..25 * COLUMNS).map(|at| seeded.value(at)));
    for quant in TYPES.iter() {
        let strip = Strip::new(quant, COLUMNS);
        // Every F16 among these words is finite, and no BF16 is near the subnormal ones.
        let floor = if quant.name == "MXFP4" { 0x2000_2000 } else { 0 };
        let word = |at: usize| {
            (at as u32).wrapping_mul(0x9e37_79b9).rotate_left(at as u32) & 0xbfff_bfff | floor
        };
        let words = Vec::from_iter((0..PANELS * strip.words()).map(word));
        let mut tiles: Vec<Tile<u16>> = vec![[[0; PANEL]; GROUP]; PANELS * strip.tiles];
        for (at, tile) in tiles.iter_mut().enumerate() {
            unpack::tile(strip, &words[at / strip.tiles * strip.words()..], at % strip.tiles, tile);
        }
        let unpacked = tiles.as_flattened();
        let sum = |panel: usize, row: usize, output: usize| {
            let terms =
                unpacked[panel * COLUMNS..][..COLUMNS].iter().zip(&operand[row * COLUMNS..]);
            terms.fold(0.0, |sum, (weights, x)| weights[place(output)].to_f32().mul_add(*x, sum))
        };
        for rows in [1, 2, 3, 5, 6, 11, 25] {
            let expected =
                (0..PANELS * rows).map(|at| from_fn(|output| sum(at / rows, at % rows, output)));
            let expected: Vec<Outputs> = expected.collect();
            let mut found = vec![[0.0; PANEL]; PANELS * rows];
            bf16(vectors, unpacked.as_flattened(), &operand[..rows * COLUMNS], COLUMNS, &mut found);
            assert!(found == expected, "{rows} rows of BF16");
            found.fill([0.0; PANEL]);
            packed(vectors, strip, &words, &operand[..rows * COLUMNS], &mut found);
            assert!(found == expected, "{rows} rows of {quant:?}");
        }
    }
}

#[test]
fn every_tile_shape_gives_the_bits_of_one_sum_in_order() {
    check(Avx2::detect().expect("these tests need AVX2"));
    Avx512::detect().into_iter().for_each(check);
}

/// Takes an operand and the place for its products.
type Product<'a> = &'a dyn Fn(&[f32], &mut [Outputs]);

#[test]
fn compression_loses_no_bit_and_saves_a_fifth_unless_exponents_are_spread() {
    let seeded = Seeded::centred(1, "compressed", 1.0);
    let rounded = |value| u16::from_f32(value).to_f32();
    let operand = Vec::from_iter((0..25 * COLUMNS).map(|at| rounded(seeded.value(at))));
    let size = PANEL * COLUMNS;
    // In panel `p`, one weight in `4^p` is scaled by up to 2^-60.
    let weight = |at: usize| {
        let is_scaled = at.is_multiple_of(1 << (2 * (at / size)));
        rounded(
            seeded.value(at + operand.len())
                * 0.5_f32.powi(i32::from(is_scaled) * (at % 61) as i32),
        )
    };
    let weights = Vec::from_iter((0..PANELS * size).map(weight));
    let map = map_anonymous(PANELS * most_panel_bytes(COLUMNS)).unwrap();
    let mut matrix = Compressed::within(map, COLUMNS);
    let panels = Vec::from_iter(weights.chunks(size).map(|rows| compress(rows, COLUMNS)));
    panels.iter().for_each(|panel| matrix.push(panel));
    assert_eq!(size_of_val(&panels[0][..]), most_panel_bytes(COLUMNS));
    assert!(size_of_val(&panels[PANELS - 1][..]) < 2 * size * 4 / 5);

    for (at, weight) in weights.iter().enumerate().step_by(7) {
        let mut group = [[0; PANEL]; GROUP_COLUMNS];
        matrix.panel(at / size).decompress(at % COLUMNS, &mut group);
        assert_eq!(group[at % GROUP_COLUMNS][place(at / COLUMNS % PANEL)], u16::from_f32(*weight));
    }
    let check = |product: Product| {
        for rows in [1, 2, 3, 5, 6, 11, 25] {
            let mut found = vec![[0.0; PANEL]; PANELS * rows];
            product(&operand[..rows * COLUMNS], &mut found);
            for (at, found) in found.as_flattened().iter().enumerate() {
                let own = &weights[(at / PANEL / rows * PANEL + at % PANEL) * COLUMNS..][..COLUMNS];
                let terms = own.iter().zip(&operand[at / PANEL % rows * COLUMNS..]);
                assert_eq!(*found, terms.fold(0.0, |sum, (weight, x)| weight.mul_add(*x, sum)));
            }
        }
    };
    let narrow = Avx2::detect().expect("these tests need AVX2");
    check(&|operand, out| compressed(narrow, (&matrix, 0), operand, COLUMNS, out));
    let mut plain = vec![[0; PANEL]; PANELS * COLUMNS];
    for (index, out) in plain.chunks_mut(COLUMNS).enumerate() {
        expand(narrow, matrix.panel(index), out);
    }
    check(&|operand, out| bf16(narrow, plain.as_flattened(), operand, COLUMNS, out));
    if let Some(wide) = Avx512::detect() {
        check(&|operand, out| compressed(wide, (&matrix, 0), operand, COLUMNS, out));
    }
    if let Some(wide) = Avx512::detect().and_then(Avx512::with_bf16) {
        check(&|operand, out| compressed_in_pairs(wide, (&matrix, 0), operand, COLUMNS, out));
    }
}
