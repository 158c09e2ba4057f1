//! The integers inside the kernel, at the extremes of what rounding can give.

use ndarray::Array2;
use tightfit_testkit::{matrix, values};

use super::*;
use crate::simd::{ByteBackend, Simd};
use crate::{Isa, with_byte_dot};

/// A group's bytes in the order of its steps, for each row or column.
type Bytes = Vec<[i8; GROUP]>;

/// Groups that put rounding to the test, each as a row.
fn hard_groups() -> Array2<f32> {
    let patterns: [fn(usize) -> f32; 8] = [
        |_| 1.0,
        |_| -1.0,
        |step| if step % 2 == 0 { 1.0 } else { -1.0 },
        |step| if step < 32 { 1.0 } else { 0.0 },
        |step| if step >= 32 { -1.0 } else { 0.01 },
        // Few enough that their bytes reach the limit, and in the places that one instruction adds up.
        |step| if step % 16 == 0 { 1.0 } else { 0.0 },
        |step| if step % 16 == 0 { -1.0 } else { 0.0 },
        |_| 0.0,
    ];
    let mut groups = matrix(48, GROUP, 1);
    for (row, mut group) in groups.rows_mut().into_iter().enumerate() {
        let magnitude = [1.0, 3e38, 1e19, 1e-19, 1e-36, 1e-42][row % 6];
        for (step, value) in group.iter_mut().enumerate() {
            *value = magnitude * (patterns[row / 6](step) + 0.002 * *value);
        }
    }
    groups
}

fn unpack(words: impl Fn(usize) -> u32) -> [i8; GROUP] {
    std::array::from_fn(|step| words(step % LANES).to_le_bytes()[step / LANES] as i8)
}

fn pack(bytes: &[i8; GROUP], word: usize) -> u32 {
    u32::from_le_bytes([0, 1, 2, 3].map(|byte| bytes[word + byte * LANES] as u8))
}

fn rounded_rows<D: ByteDot>(dot: D, groups: &Array2<f32>) -> Bytes {
    let mut buffer = vec![RowGroup::zeroed(); BAND_TILES];
    Int8Kernel(dot).pack_band(groups.view(), &mut buffer, &mut Spare::zeroed());
    let offsets = u32::from_le_bytes([D::OFFSET; 4]);
    (0..groups.nrows())
        .map(|row| unpack(|word| buffer[row / TILE_ROWS].words[row % TILE_ROWS][word] ^ offsets))
        .collect()
}

/// `dot` must leave its blocks as they are.
fn rounded_columns<D: ByteDot>(dot: D, groups: &Array2<f32>) -> Bytes {
    let mut panel = vec![[0.0; LANES]; SIZES.panel_bytes / size_of::<Line>()];
    Int8Kernel(dot).pack_panel(groups.t().into(), &mut panel, &mut Spare::zeroed());
    let across: &[ColumnGroup] = bytemuck::cast_slice(&panel[DECODED_LINES..]);
    (0..groups.nrows()).map(|column| unpack(|word| across[column / LANES].words[word][column % LANES])).collect()
}

/// The sums of six rows times sixteen columns.
fn multiply<D: ByteDot>(dot: D, rows: &[[i8; GROUP]], columns: &[[i8; GROUP]]) -> [[u32; LANES]; TILE_ROWS] {
    let s = dot.simd();
    let offsets = u32::from_le_bytes([D::OFFSET; 4]);
    let rows = std::array::from_fn(|row| std::array::from_fn(|word| pack(&rows[row], word) ^ offsets));
    let mut block = std::array::from_fn(|word| std::array::from_fn(|column| pack(&columns[column], word)));
    let mut of_offsets = s.splat_int(0);
    for words in &block {
        of_offsets = dot.add_products(of_offsets, dot.offsets(), s.load_ints(words));
    }
    dot.arrange(&mut block);
    dot.multiply_block(&rows, [&block], [dot.correction(of_offsets)]).map(|[sums]| sums.to_array())
}

fn assert_sums_are_exact(isa: Isa, rows: &Bytes, columns: &Bytes) {
    for rows in rows.chunks_exact(TILE_ROWS) {
        for columns in columns.chunks_exact(LANES) {
            let sums = with_byte_dot!(isa, |dot| multiply(dot, rows, columns));
            for (row, sums) in rows.iter().zip(sums) {
                for (column, sum) in columns.iter().zip(sums) {
                    let naive: i32 = row.iter().zip(column).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum();
                    assert_eq!(sum as i32, naive, "{}: {row:?} · {column:?}", isa.name());
                }
            }
        }
    }
}

fn longest_half(groups: &Bytes) -> f32 {
    let halves = groups.iter().flat_map(|group| group.chunks(GROUP / 2));
    halves.map(|half| half.iter().map(|&byte| f32::from(byte).powi(2)).sum::<f32>().sqrt()).fold(0.0, f32::max)
}

fn largest_byte(groups: &Bytes) -> u8 {
    groups.as_flattened().iter().map(|byte| byte.unsigned_abs()).max().unwrap()
}

#[test]
fn rounding_reaches_its_limits_and_its_bytes_are_summed_exactly() {
    let groups = hard_groups();
    let ByteBackend::Portable(portable) = ByteBackend::of(Isa::available().last().unwrap()) else { unreachable!() };
    let columns = rounded_columns(portable, &groups);
    assert_eq!(largest_byte(&columns), 64);
    for isa in Isa::available() {
        let rows = with_byte_dot!(isa, |dot| rounded_rows(dot, &groups));
        assert_eq!(largest_byte(&rows), 127, "{}", isa.name());
        let largest_sum = longest_half(&rows) * longest_half(&columns);
        assert!((31_000.0..32_767.0).contains(&largest_sum), "{}: {largest_sum}", isa.name());
        assert_sums_are_exact(isa, &rows, &columns);
    }
}

#[test]
fn random_bytes_are_summed_exactly() {
    let bytes = |count: usize, most: f32, seed| -> Bytes {
        values(count * GROUP, seed).as_chunks().0.iter().map(|group| group.map(|value| (value * most) as i8)).collect()
    };
    for isa in Isa::available() {
        assert_sums_are_exact(isa, &bytes(12, 58.0, 1), &bytes(32, 44.0, 2));
    }
}
