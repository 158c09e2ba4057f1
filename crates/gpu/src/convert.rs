//! Quantizing, dequantizing and converting on the GPU.
//!
//! Both passes over the values run there. Between them, the groups' ranges visit the host, where `quant-core` fits their
//! scales. So a tensor gets the same scales on any device.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use tightfit_quant_core::{Code, Error as TensorError, Format, PackedTensor, Quantizer};

use crate::context::{Call, Gpu, HeapPlan, Kernel};
use crate::kernels::{BITS, EACH_VALUE, MOST_VALUES, PACKED, WORK_OF_A_VALUE, pieces};
use crate::packed::{Packed, Slab};
use crate::{Error, GpuTensor};

static DECODE: Kernel = Kernel::new(
    "decode",
    &[EACH_VALUE, PACKED, "fn apply(unused: u32, index: u32) { out[out_at(0u, index)] = weight(0u, index); }"],
);
static RANGES: Kernel = Kernel::new("ranges", &[EACH_VALUE, PACKED, include_str!("wgsl/ranges.wgsl")]);
static ENCODE: Kernel = Kernel::new("encode", &[EACH_VALUE, PACKED, BITS, include_str!("wgsl/encode.wgsl")]);

/// The values whose range one thread finds.
const RUN: usize = 64;

impl Gpu {
    /// Makes a copy of a tensor in another format. That quantizes it, dequantizes it, or converts it among f32, f16 and
    /// bf16. Between two formats that are not f32, it passes through a copy in f32.
    ///
    /// The result is that of [`PackedTensor::pack`], except that a value almost exactly between two levels may take the
    /// other.
    ///
    /// # Errors
    /// If the format is not valid, a value is not finite or too large for it, the tensor is another GPU's, or this one has
    /// too little memory or has failed.
    pub fn convert(&mut self, tensor: &GpuTensor, format: impl Into<Format>) -> Result<GpuTensor, Error> {
        let format = format.into();
        self.require_own(tensor)?;
        let converted = match (tensor.format(), format) {
            (_, Format::F32) => self.decode(tensor)?,
            (Format::F32, _) => self.encode(tensor, format)?,
            _ => self.decode(tensor).and_then(|floats| self.encode(&floats, format))?,
        };
        self.check()?;
        Ok(converted)
    }

    fn decode(&mut self, tensor: &GpuTensor) -> Result<GpuTensor, Error> {
        let floats = self.zeros(tensor.shape())?;
        for (positions, slab) in runs(&tensor.packed, &floats.packed) {
            let call = slab.add_to(Call::new(&DECODE)).matrix("out", floats.packed.floats_at(positions.clone()));
            self.run_on_each(call, 1, positions.len());
        }
        Ok(floats)
    }

    fn encode(&mut self, floats: &GpuTensor, format: Format) -> Result<GpuTensor, Error> {
        if format.block_type().is_some() {
            return Err(TensorError::Unsupported {
                reason: "llama.cpp's blocks are packed on the host, and then uploaded",
            }
            .into());
        }
        let shape = floats.shape();
        let ranges = self.ranges(&floats.packed, format.group_len(shape)?)?;
        let encoded = self.blank(shape, format)?;
        let Some(scheme) = format.scheme() else {
            // The extremes are the first values that a float format could not hold.
            let extremes = Vec::from_iter(ranges.into_iter().flat_map(<[f32; 2]>::from));
            PackedTensor::pack(&extremes, format)
                .map_err(|_| TensorError::Unsupported { reason: "a value is too large for the new format" })?;
            self.write_codes(&floats.packed, &encoded.packed);
            return Ok(encoded);
        };

        let [for_rounding, stored] = Quantizer::scales_for_ranges(scheme, shape, &ranges)?;
        let mut plan = HeapPlan::default();
        let rounding = encoded.packed.with_side_of(for_rounding.format(), shape, &mut |len| plan.take(len))?;
        let _heap = self.allocate(plan, "a tensor's scales")?;
        rounding.upload_side(self, &for_rounding);
        self.write_codes(&floats.packed, &rounding);
        encoded.packed.upload_side(self, &stored);
        Ok(encoded)
    }

    /// The least and the greatest value of each group of `group_len`.
    fn ranges(&mut self, floats: &Packed, group_len: usize) -> Result<Vec<(f32, f32)>, Error> {
        let mut keys = vec![[0u32; 2]; (floats.rows * floats.columns).div_ceil(group_len)];
        let key_bytes = size_of::<[u32; 2]>();
        let mut plan = HeapPlan::default();
        let region = plan.take(key_bytes * keys.len());
        let _heap = self.allocate(plan, "a tensor's ranges")?;
        for (positions, slab) in runs(floats, floats) {
            let groups = positions.start / group_len..positions.end.div_ceil(group_len);
            let threads = positions.len().div_ceil(RUN);
            let call = slab
                .add_to(Call::new(&RANGES))
                .constant("RUN", RUN)
                .atomics("ranges", region.slice(key_bytes * groups.start..key_bytes * groups.end))
                .number("into_first_group", positions.start % group_len)
                .number("new_group_len", group_len)
                .number("rows", 1u32)
                .number("columns", threads);
            self.run(call, [threads.div_ceil(256), 1], WORK_OF_A_VALUE * positions.len());
        }
        self.read(region, cast_slice_mut(&mut keys))?;

        let value_of = |key: u32| f32::from_bits(if key >> 31 == 1 { key ^ 1 << 31 } else { !key });
        let ranges: Vec<_> = keys.into_iter().map(|[low, high]| (value_of(!low), value_of(high))).collect();
        if !ranges.iter().all(|(low, high)| low.is_finite() && high.is_finite()) {
            return Err(TensorError::Unsupported { reason: "a value is NaN or infinite" }.into());
        }
        Ok(ranges)
    }

    fn write_codes(&mut self, floats: &Packed, encoded: &Packed) {
        let is_integer = encoded.format.scheme().is_some_and(|scheme| matches!(scheme.code(), Code::Int4 | Code::Int8));
        for (positions, slab) in runs(encoded, floats) {
            let words = (positions.len() * encoded.format.bits()).div_ceil(32);
            let call = slab.add_to(Call::new(&ENCODE)).constant("IS_INTEGER", is_integer);
            self.run_on_each(call.matrix("source", floats.floats_at(positions)), 1, words);
        }
    }
}

/// Cuts `tensor` into runs of values that one call can take, each as a slab of one row. Every run starts at a whole word,
/// and lies in one piece of `floats`, which has the same shape.
fn runs<'a>(tensor: &'a Packed, floats: &'a Packed) -> impl Iterator<Item = (Range<usize>, Slab)> + 'a {
    floats.pieces().flat_map(|(rows, _)| tensor.slabs(rows)).flat_map(|(rows, slab)| {
        let first = rows.start * slab.columns;
        // A block may hold values from anywhere in its row.
        let has_blocks = tensor.format.block_type().is_some();
        let most =
            if has_blocks { (MOST_VALUES / slab.columns.max(1)).max(1) * slab.columns.max(1) } else { MOST_VALUES };
        pieces(rows.len() * slab.columns, most).map(move |run| (first + run.start..first + run.end, slab.run(run)))
    })
}
