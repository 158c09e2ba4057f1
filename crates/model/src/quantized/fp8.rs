//! Weights in FP8, with a scale for the whole matrix or for each tile of it.
//!
//! They are read as the bf16 that transformers turns them into for training, so every method works on them.

use tightfit_quant_core::half::bf16;
use tightfit_store::internal::Dtype;

use crate::source::SafetensorsFiles;
use crate::{Error, TensorSpec};

/// The `quant_method` of such a model.
pub(super) const METHOD: &str = "fp8";
/// The side of a tile.
const TILE: usize = 128;
/// The values that are decoded at a time, on the stack.
const CHUNK: usize = 8192;

/// One such weight.
#[derive(Debug)]
pub(crate) struct Fp8Weight {
    /// The name of every tensor that belongs to it, with that of its scales first.
    pub names: Vec<String>,
    /// The rows and the columns that share a scale.
    tile: [usize; 2],
}

/// The value of a byte with a sign, four bits of exponent and three of fraction.
fn decode(byte: u8) -> f32 {
    let magnitude = match byte & 0x7F {
        0x7F => f32::NAN,
        subnormal @ ..8 => f32::from(subnormal) / 512.0,
        normal => f32::from_bits((u32::from(normal) << 20) + (120 << 23)),
    };
    if byte < 0x80 { magnitude } else { -magnitude }
}

impl Fp8Weight {
    pub fn find(files: &SafetensorsFiles, spec: &TensorSpec) -> Result<Option<Self>, Error> {
        let scales = format!("{}_scale_inv", spec.name);
        let is_fp8 = files.find(&spec.name).is_some_and(|(_, info)| info.dtype() == Dtype::F8E4M3);
        let Some((_, info)) = files.find(&scales).filter(|_| is_fp8 && spec.shape.len() == 2) else { return Ok(None) };
        files.require_shape(&spec.name, &spec.shape)?;
        let (rows, columns) = spec.matrix_shape();
        let tile = match *info.shape() {
            [] | [1] | [1, 1] => [rows, columns],
            [down, across] if [down, across] == [rows.div_ceil(TILE), columns.div_ceil(TILE)] => [TILE; 2],
            _ => {
                return Err(
                    files.error(&scales, format!("must have one value, or one for each {TILE} by {TILE} weights"))
                );
            }
        };
        // The scale of the inputs matters only where they are rounded to FP8 too.
        let names = vec![scales, spec.name.clone(), format!("{}.activation_scale", spec.module())];
        Ok(Some(Self { names, tile }))
    }

    /// Fills `out` with the values from row-major position `start`.
    pub fn read(
        &self,
        files: &SafetensorsFiles,
        spec: &TensorSpec,
        mut start: usize,
        mut out: &mut [f32],
    ) -> Result<(), Error> {
        let (file, codes) = files.require(&spec.name)?;
        let (scales_file, scales) = files.require(&self.names[0])?;
        let (_, columns) = spec.matrix_shape();
        let [tile_rows, tile_columns] = self.tile;
        let (mut bytes, mut factors) = ([0; CHUNK], [0.0; CHUNK / TILE + 1]);
        while !out.is_empty() {
            let (row, column) = (start / columns, start % columns);
            let values = out.split_off_mut(..out.len().min(CHUNK).min(columns - column)).expect("it has that many");
            let tiles = column / tile_columns..(column + values.len()).div_ceil(tile_columns);
            file.read_bytes(codes, start, &mut bytes[..values.len()])?;
            let first = row / tile_rows * columns.div_ceil(tile_columns) + tiles.start;
            scales_file.read_floats(scales, first, &mut factors[..tiles.len()])?;
            for ((column, value), &byte) in (column..).zip(values.iter_mut()).zip(&bytes) {
                *value = bf16::from_f32(decode(byte) * factors[column / tile_columns - tiles.start]).to_f32();
            }
            start += values.len();
        }
        Ok(())
    }

    /// Fills `out` from byte `start` of those values in bf16.
    pub fn read_bytes(
        &self,
        files: &SafetensorsFiles,
        spec: &TensorSpec,
        start: usize,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let mut buffer = [0.0; CHUNK + 1];
        for (start, out) in (start..).step_by(2 * CHUNK).zip(out.chunks_mut(2 * CHUNK)) {
            let values = &mut buffer[..(start % 2 + out.len()).div_ceil(2)];
            self.read(files, spec, start / 2, values)?;
            let halves = values.iter().flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes());
            out.iter_mut().zip(halves.skip(start % 2)).for_each(|(out, byte)| *out = byte);
        }
        Ok(())
    }
}
