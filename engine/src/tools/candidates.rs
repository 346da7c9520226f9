//! The tilings that `tune` tries.

use crate::backend::gpu::launch_plan::Product;
use crate::backend::gpu::tiling::Tiling;

/// `waves`, `tiles` and `depth`.
type Shape = ([u8; 2], [u8; 2], u8);

const DIRECT: [Shape; 28] = [
    ([1, 1], [1, 1], 4),
    ([2, 1], [1, 1], 4),
    ([1, 1], [2, 1], 2),
    ([1, 1], [2, 1], 4),
    ([1, 1], [3, 1], 2),
    ([1, 1], [4, 1], 2),
    ([1, 1], [5, 1], 2),
    ([2, 1], [2, 1], 2),
    ([1, 1], [1, 2], 2),
    ([1, 1], [1, 2], 4),
    ([2, 1], [1, 2], 4),
    ([1, 1], [2, 2], 2),
    ([1, 1], [2, 2], 4),
    ([1, 1], [3, 2], 2),
    ([1, 1], [4, 2], 2),
    ([1, 1], [5, 2], 2),
    ([1, 1], [2, 4], 2),
    ([2, 1], [1, 4], 3),
    ([2, 1], [2, 4], 2),
    ([2, 1], [1, 8], 2),
    ([2, 1], [2, 8], 2),
    // These need fewer waves to a sum than a dense model's decode step has.
    ([4, 1], [1, 1], 4),
    ([4, 1], [2, 1], 3),
    ([4, 1], [1, 2], 4),
    ([4, 1], [2, 2], 3),
    ([4, 1], [4, 2], 2),
    ([4, 1], [1, 4], 2),
    ([4, 1], [2, 4], 2),
];

const STAGED: [Shape; 32] = [
    ([1, 1], [1, 1], 20),
    ([2, 1], [1, 1], 12),
    ([4, 1], [1, 1], 8),
    ([2, 2], [1, 1], 10),
    ([4, 1], [1, 2], 6),
    ([2, 2], [1, 2], 6),
    ([1, 4], [3, 1], 10),
    ([2, 2], [2, 2], 4),
    ([2, 2], [3, 2], 4),
    ([1, 4], [5, 1], 8),
    ([2, 2], [4, 2], 4),
    ([2, 2], [5, 2], 6),
    ([4, 1], [2, 4], 3),
    ([2, 2], [2, 4], 4),
    ([2, 2], [3, 4], 4),
    ([1, 4], [5, 2], 6),
    ([2, 4], [3, 2], 6),
    ([2, 4], [4, 2], 6),
    ([2, 4], [5, 2], 6),
    ([4, 2], [3, 4], 5),
    ([2, 2], [4, 4], 4),
    ([4, 2], [4, 4], 4),
    // These suit Hopper's group product, and only its shared memory holds them.
    ([4, 1], [1, 2], 16),
    ([4, 1], [1, 4], 12),
    ([4, 1], [1, 6], 10),
    ([4, 1], [1, 8], 6),
    ([8, 1], [1, 4], 8),
    ([8, 1], [1, 6], 14),
    ([8, 1], [1, 8], 6),
    ([12, 1], [1, 4], 12),
    ([12, 1], [1, 8], 8),
    ([8, 1], [2, 8], 8),
];

/// How many fields `neighbours` can vary.
pub const FIELDS: usize = 5;

/// Returns the tilings that differ from this one in its shape, its depth, `ahead`, `lead` or how it unpacks.
pub fn neighbours(
    tiling: Tiling,
    field: usize,
    product: Product,
    architecture: &str,
) -> Vec<Tiling> {
    let shaped = |staged: bool, (waves, tiles, depth): Shape| Tiling {
        matrix_unpacks: tiling.matrix_unpacks && !staged,
        ahead: if staged { 0 } else { tiling.ahead },
        lead: tiling.lead,
        ..Tiling::of_shape(staged, waves, tiles, depth)
    };
    let mut all: Vec<Tiling> = match field {
        0 => (DIRECT.map(|shape| shaped(false, shape)).into_iter())
            .chain(STAGED.map(|shape| shaped(true, shape)))
            .chain(Tiling::all_pipelined())
            .collect(),
        1 => [2, 3, 4, 5, 6, 8, 10, 16].map(|depth| Tiling { depth, ..tiling }).into(),
        2 if tiling.staged => Vec::new(),
        2 => [0, 2, 4, 8, 16, 32, 80].map(|ahead| Tiling { ahead, ..tiling }).into(),
        3 => [0, 1, 3, 6, 10, 16, 32, 1000].map(|lead| Tiling { lead, ..tiling }).into(),
        // The other way takes other registers, so its best depth may be another.
        _ => {
            let other = Tiling { matrix_unpacks: !tiling.matrix_unpacks, ..tiling };
            [2, 3, 4, 5, 6, 8].map(|depth| Tiling { depth, ..other }).into()
        }
    };
    // A block that is taller than the batch, or a small part of it, never wins.
    let rows = product.segment_rows.unwrap_or(product.rows);
    let heights = (rows / 8).min(64)..=rows.max(16);
    // But a pipelined one skips most of the work on rows that a segment lacks.
    let skips_rows =
        |it: &Tiling| it.pipelined && product.segment_rows.is_some() && it.tiles[1] == 1;
    all.retain(|other| {
        *other != tiling
            && product.check(*other, architecture).is_ok()
            && (heights.contains(&other.block()[1]) || skips_rows(other))
    });
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_shape_can_be_launched() {
        for (staged, k_waves, shapes) in [(false, 4, &DIRECT[..]), (true, 1, &STAGED)] {
            for &(waves, tiles, depth) in shapes {
                let tiling = Tiling::of_shape(staged, waves, tiles, depth);
                assert_eq!(tiling.check(k_waves, "sm_90"), Ok(()), "{tiling:?}");
            }
        }
    }
}
