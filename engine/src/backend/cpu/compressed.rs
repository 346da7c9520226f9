//! BF16 panels in about 12 bits a weight, with no loss. Decoding is bound by the bytes that it reads.
//!
//! A weight's high byte has its sign and most of its exponent, and so takes few values. Each panel has
//! a table of its 16 commonest. A *group* of eight columns is then two lines of low bytes, and one of
//! four-bit codes. A group with any other high byte is *raw*, and has two lines of high bytes.

use std::cmp::Reverse;

use memmap2::MmapMut;

use super::panel::{PANEL, place};
use crate::backend::Element;

pub const GROUP_COLUMNS: usize = 8;
const LINE_BYTES: usize = 64;
const CODES: usize = 16;
/// One byte of each weight in four columns.
pub type Line = [u8; LINE_BYTES];

/// Where a line keeps a weight's byte. Interleaving two lines then gives two vectors, with a pair of
/// columns in each row's lane, and the earlier column in the upper half.
fn byte_of(row: usize, column: usize) -> usize {
    row / 4 * 16 + column / 2 % 2 * 8 + row % 4 * 2 + 1 - column % 2
}

/// These come first, with the table and a flag for each group.
fn header_lines(columns: usize) -> usize {
    (CODES + columns / GROUP_COLUMNS).div_ceil(LINE_BYTES)
}

/// Returns the size of a panel in which every group is raw.
pub fn most_panel_bytes(columns: usize) -> usize {
    header_lines(columns) * LINE_BYTES + 2 * PANEL * columns
}

/// Returns the lines of the panel that has these rows, rounded to BF16.
pub fn compress(rows: &[f32], columns: usize) -> Vec<Line> {
    let [lows, highs] = split_bytes(rows, columns);
    let table = commonest(highs.as_flattened());
    let mut code_of = [u8::MAX; 256];
    (0..).zip(table).for_each(|(code, high)| code_of[usize::from(high)] = code);

    let mut lines = vec![[0; LINE_BYTES]; header_lines(columns)];
    lines[0][..CODES].copy_from_slice(&table);
    for (group, (lows, highs)) in lows.chunks(2).zip(highs.as_chunks::<2>().0).enumerate() {
        let codes = highs.map(|line| line.map(|high| code_of[usize::from(high)]));
        lines.extend(lows);
        if codes.as_flattened().contains(&u8::MAX) {
            lines.as_flattened_mut()[CODES + group] = 1;
            lines.extend(highs);
        } else {
            lines.push(std::array::from_fn(|at| codes[0][at] + 16 * codes[1][at]));
        }
    }
    lines
}

/// Returns the lines of low bytes, and those of high bytes.
fn split_bytes(rows: &[f32], columns: usize) -> [Vec<Line>; 2] {
    let mut lows = vec![[0; LINE_BYTES]; columns / 4];
    let mut highs = lows.clone();
    for (index, values) in rows.chunks(columns).enumerate() {
        for ((low, high), quad) in lows.iter_mut().zip(&mut highs).zip(values.as_chunks::<4>().0) {
            for (column, weight) in quad.map(u16::from_f32).into_iter().enumerate() {
                let at = byte_of(index, column);
                [low[at], high[at]] = weight.to_le_bytes();
            }
        }
    }
    [lows, highs]
}

fn commonest(bytes: &[u8]) -> [u8; CODES] {
    let mut counts = [0_u32; 256];
    bytes.iter().for_each(|byte| counts[usize::from(*byte)] += 1);
    let mut all: [u8; 256] = std::array::from_fn(|byte| byte as u8);
    all.select_nth_unstable_by_key(CODES, |byte| Reverse(counts[usize::from(*byte)]));
    std::array::from_fn(|code| all[code])
}

/// Panels, one after the other.
pub struct Compressed {
    map: MmapMut,
    columns: usize,
    /// The first line of each panel, and then the end.
    starts: Vec<usize>,
}

pub struct Panel<'a> {
    pub table: [u8; CODES],
    /// This has 1 for each raw group, and 0 for each other.
    pub raw: &'a [u8],
    pub lines: &'a [Line],
}

impl Compressed {
    /// The map has room for the largest panels. What they leave of it is never touched.
    pub fn within(map: MmapMut, columns: usize) -> Self {
        Self { map, columns, starts: vec![0] }
    }

    /// Appends what [`compress`] has made of as many columns.
    pub fn push(&mut self, panel: &[Line]) {
        let start = self.starts[self.starts.len() - 1];
        self.map.as_chunks_mut().0[start..][..panel.len()].copy_from_slice(panel);
        self.starts.push(start + panel.len());
    }

    #[inline(always)]
    pub fn panel(&self, index: usize) -> Panel<'_> {
        let lines = &self.map.as_chunks().0[self.starts[index]..self.starts[index + 1]];
        let (header, lines) = lines.split_at(header_lines(self.columns));
        let (table, flags) = header.as_flattened().split_first_chunk().expect("a line is longer");
        Panel { table: *table, raw: &flags[..self.columns / GROUP_COLUMNS], lines }
    }
}

impl Panel<'_> {
    /// Writes plain columns, from the start of a group on.
    pub fn decompress(&self, first_column: usize, out: &mut [[u16; PANEL]]) {
        let (before, raw) = self.raw.split_at(first_column / GROUP_COLUMNS);
        let length = |raw: &u8| 3 + usize::from(*raw);
        let mut lines = &self.lines[before.iter().map(length).sum::<usize>()..];
        for (out, raw) in out.chunks_mut(GROUP_COLUMNS).zip(raw) {
            for (column, out) in out.iter_mut().enumerate() {
                let quad = column / 4;
                for row in 0..PANEL {
                    let at = byte_of(row, column);
                    let high = match raw {
                        0 => self.table[usize::from(lines[2][at] >> (4 * quad)) % CODES],
                        _ => lines[2 + quad][at],
                    };
                    out[place(row)] = u16::from_le_bytes([lines[quad][at], high]);
                }
            }
            lines = &lines[length(raw)..];
        }
    }
}
