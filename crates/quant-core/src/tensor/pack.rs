//! Packing a tensor a chunk at a time. A quantized one takes two passes: one for the scales, and one for the codes.

use super::blocks::encode_blocks;
use super::dense::unravel_index;
use super::encode::{encode_codes, encode_floats, first_unrepresentable};
use super::group::Group;
use super::scales::ScaleWriter;
use super::{CHUNK_LEN, PackedTensor, Quantizer, TASK_LEN};
use crate::layout::Layout;
use crate::pages::try_zeros_on_huge_pages;
use crate::simd::Simd;
use crate::{Error, Format, Part, Scheme, Symmetry, dispatch, parallel};

/// Fills a buffer with the values from a row-major position.
type Read<'a, E> = dyn Fn(usize, &mut [f32]) -> Result<(), E> + Sync + 'a;

/// Packs the tensor of `shape` whose values `read` gives.
pub(super) fn pack<E: From<Error> + Send>(
    quantizer: &Quantizer,
    shape: &[usize],
    read: &Read<'_, E>,
) -> Result<PackedTensor<'static>, E> {
    let format = quantizer.format;
    let layout = quantizer.checked_layout(shape)?;
    let mut tensor = PackedTensor::without_parts(shape, layout);
    let read_checked = |start: usize, values: &mut [f32]| -> Result<(), E> {
        read(start, values)?;
        Ok(check_representable(format, shape, start, values)?)
    };

    let Some(scheme) = format.scheme() else {
        let bytes = encode_chunks(layout, |start, values, out| {
            read_checked(start, values)?;
            encode_whole_chunk(format, values, out);
            Ok::<(), E>(())
        })?;
        tensor.set_part(Part::Codes, bytes);
        return Ok(tensor);
    };

    fit_scales(quantizer, &mut tensor, scheme, &read_checked)?;
    let quantize_scales_first = scheme.double_quant() && scheme.rounds_against_stored_scales();
    if quantize_scales_first {
        tensor.quantize_scales(scheme)?;
    }
    let scheme_so_far = scheme.with_double_quant(quantize_scales_first);
    let codes = encode_chunks(layout, |start, values, out| {
        read(start, values)?;
        encode_code_chunk(&tensor, scheme_so_far, start, values, out);
        Ok::<(), E>(())
    })?;
    tensor.set_part(Part::Codes, codes);
    if scheme.double_quant() && !quantize_scales_first {
        tensor.quantize_scales(scheme)?;
    }
    // Scales that share a second-level scale near the largest float cannot always be rounded down far enough.
    if scheme.double_quant() && scheme.symmetry() == Symmetry::ZeroPoint {
        tensor.check_values()?;
    }
    Ok(tensor)
}

/// The first pass: sets the scale and the offset of each group from its range.
fn fit_scales<E: From<Error> + Send>(
    quantizer: &Quantizer,
    tensor: &mut PackedTensor<'_>,
    scheme: Scheme,
    read: &Read<'_, E>,
) -> Result<(), E> {
    let layout = tensor.layout;
    parallel::try_for_each(tensor.allocate_scales(scheme)?, |writer| {
        let task_start = writer.groups.start * layout.group_len;
        let task_end = layout.len.min(writer.groups.end * layout.group_len);
        let mut fitter = ScaleFitter { quantizer, layout, writer, position: task_start, range_so_far: None };
        let mut buffer = [0.0; CHUNK_LEN];
        for start in (task_start..task_end).step_by(CHUNK_LEN) {
            let values = &mut buffer[..CHUNK_LEN.min(task_end - start)];
            read(start, values)?;
            fitter.feed(values);
        }
        Ok(())
    })
}

/// Sets the scales of one task's groups, from values that arrive in chunks. A group may span several chunks.
struct ScaleFitter<'a> {
    quantizer: &'a Quantizer,
    layout: Layout,
    writer: ScaleWriter<'a>,
    /// The position in the tensor of the next value to arrive.
    position: usize,
    /// The range of the values that have arrived, if the last chunk ended inside a group.
    range_so_far: Option<(f32, f32)>,
}

impl ScaleFitter<'_> {
    fn feed(&mut self, values: &[f32]) {
        dispatch!(feed_fitter(self, values));
    }
}

#[inline(always)]
fn feed_fitter<S: Simd>(s: S, fitter: &mut ScaleFitter<'_>, mut values: &[f32]) {
    let quantizer = fitter.quantizer;
    let Layout { len, group_len, .. } = fitter.layout;
    let mut index = fitter.position / group_len;
    while !values.is_empty() {
        let group_end = len.min((index + 1) * group_len);
        let (in_group, later) = values.split_at(values.len().min(group_end - fitter.position));
        let (mut low, mut high) = quantizer.group_range(s, index, in_group);
        if let Some((earlier_low, earlier_high)) = fitter.range_so_far.take() {
            low = low.min(earlier_low);
            high = high.max(earlier_high);
        }
        fitter.position += in_group.len();
        if fitter.position == group_end {
            let group = Group::fit(fitter.writer.scheme, low, high, quantizer.scale_limits);
            fitter.writer.store(index, group);
            index += 1;
        } else {
            fitter.range_so_far = Some((low, high));
        }
        values = later;
    }
}

/// Allocates the codes, and fills them by calling `encode(start, buffer, out)` for each chunk on several threads.
/// `buffer` has room for the chunk's values, and `out` for their bytes.
pub(super) fn encode_chunks<E: From<Error> + Send>(
    layout: Layout,
    encode: impl Fn(usize, &mut [f32], &mut [u8]) -> Result<(), E> + Sync,
) -> Result<Vec<u8>, E> {
    let format = layout.format;
    // Fitting blocks takes so long that even a chunk of them repays a task.
    let task_len = if format.block_type().is_some() { CHUNK_LEN } else { TASK_LEN };
    let mut codes = try_zeros_on_huge_pages(layout.bytes(Part::Codes))?;
    parallel::try_for_each(codes.chunks_mut(format.code_bytes(task_len)).enumerate(), |(task, codes)| {
        let mut buffer = [0.0; CHUNK_LEN];
        for (chunk, out) in codes.chunks_mut(format.code_bytes(CHUNK_LEN)).enumerate() {
            let start = task * task_len + chunk * CHUNK_LEN;
            encode(start, &mut buffer[..CHUNK_LEN.min(layout.len - start)], out)?;
        }
        Ok::<(), E>(())
    })?;
    Ok(codes)
}

// The functions below are not generic, so that their vector code is compiled with this crate's optimisation, and not
// in each caller.

/// Checks that `values`, which lie at `start` in a tensor of `shape`, are finite and stay so in `format`.
fn check_representable(format: Format, shape: &[usize], start: usize, values: &[f32]) -> Result<(), Error> {
    // A block's scales are in f16.
    let format = if format.block_type().is_some() { Format::F16 } else { format };
    let Some(index) = dispatch!(first_unrepresentable(format, values)) else { return Ok(()) };
    let position = unravel_index(shape, start + index);
    let value = values[index];
    if !value.is_finite() {
        return Err(Error::NotFinite { position, value });
    }
    let format = if format == Format::F16 { "f16" } else { "bf16" };
    Err(Error::TooLarge { position, value, format })
}

/// Encodes values in a format that has no other part than its codes.
fn encode_whole_chunk(format: Format, values: &[f32], out: &mut [u8]) {
    match format.block_type() {
        Some(block_type) => dispatch!(encode_blocks(block_type, values, out)),
        None => dispatch!(encode_floats(format, values, out)),
    }
}

pub(super) fn encode_code_chunk(
    tensor: &PackedTensor<'_>,
    scheme: Scheme,
    start: usize,
    values: &mut [f32],
    out: &mut [u8],
) {
    dispatch!(encode_codes(tensor, scheme, start, values, out));
}
