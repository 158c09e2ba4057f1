//! Packing in two passes over the values: one for each group's range, one for the codes.

use ndarray::{ArrayViewD, AsArray, Dimension, IxDyn};

use super::encode::{encode_codes, encode_floats, first_beyond, range};
use super::{CHUNK, PackedTensor, position};
use crate::format::Layout;
use crate::simd::Simd;
use crate::{Error, Format, Part, Scheme, dispatch, parallel};

/// Values in a task. Threads that took turns chunk by chunk would defeat the prefetcher and a file's read-ahead.
const TASK: usize = 16 * CHUNK;

/// Packs values into a [`Format`].
#[derive(Clone, Debug)]
pub struct Quantizer {
    format: Format,
    scale_limits: (f32, f32),
}

type Reader<'a, E> = dyn Fn(usize, &mut [f32]) -> Result<(), E> + Sync + 'a;

/// The values to pack, read a chunk at a time.
struct Source<'a, E> {
    shape: &'a [usize],
    format: Format,
    read: &'a Reader<'a, E>,
}

impl<E: From<Error>> Source<'_, E> {
    fn read_checked(&self, start: usize, values: &mut [f32]) -> Result<(), E> {
        (self.read)(start, values)?;
        let Some(index) = dispatch!(first_beyond(values, self.format.overflow_threshold())) else { return Ok(()) };
        let (position, value) = (position(self.shape, start + index), values[index]);
        let format = if self.format == Format::F16 { "f16" } else { "bf16" };
        Err(match value.is_finite() {
            true => Error::TooLarge { position, value, format },
            false => Error::NotFinite { position, value },
        }
        .into())
    }
}

impl Quantizer {
    /// Takes each group's range from its own values.
    pub fn new(format: impl Into<Format>) -> Self {
        Self { format: format.into(), scale_limits: (0.0, f32::MAX) }
    }

    /// Heap bytes that packing a tensor of `shape` takes for a moment, beyond the result.
    pub fn working_bytes(&self, shape: &[usize]) -> Result<usize, Error> {
        let layout = Layout::new(self.format, shape)?;
        Ok(if self.format.scheme().is_some_and(Scheme::double_quant) { 4 * layout.groups } else { 0 })
    }

    /// Packs any array or view, in row-major order.
    pub fn pack<'v, D: Dimension>(&self, values: impl AsArray<'v, f32, D>) -> Result<PackedTensor<'static>, Error> {
        let values = values.into().into_dyn();
        self.pack_with(values.shape(), |start, out| {
            gather(&values, start, out);
            Ok(())
        })
    }

    /// Packs values that are never all in memory. `read(start, out)` fills `out` from row-major position `start`;
    /// it is called from several threads, and up to twice for each value.
    pub fn pack_with<E: From<Error> + Send>(
        &self,
        shape: &[usize],
        read: impl Fn(usize, &mut [f32]) -> Result<(), E> + Sync,
    ) -> Result<PackedTensor<'static>, E> {
        let source = Source { shape, format: self.format, read: &read };
        let layout = Layout::new(self.format, shape)?;
        let mut tensor = PackedTensor { shape: IxDyn(shape), layout, parts: Default::default() };
        let Some(scheme) = self.format.scheme() else {
            let codes = encode_chunks(layout, |start, values, out| {
                source.read_checked(start, values)?;
                dispatch!(encode_floats(self.format, values, out));
                Ok::<(), E>(())
            })?;
            tensor.parts[Part::Codes as usize] = codes.into();
            return Ok(tensor);
        };

        let mut stored = scheme.with_double_quant(false);
        tensor.layout.format = stored.into();
        self.fit_scales(&mut tensor, stored, &source)?;
        // Integer codes are rounded against the scales as they will be read. bitsandbytes rounds NF4 and FP4 against
        // the exact scales, and the codes must equal its own.
        if scheme.double_quant() && scheme.code().is_integer() {
            tensor.nest_scales(scheme);
            stored = scheme;
        }
        let codes = encode_chunks(layout, |start, values, out| {
            read(start, values)?;
            dispatch!(encode_codes(&tensor, stored, start, values, out));
            Ok::<(), E>(())
        })?;
        tensor.parts[Part::Codes as usize] = codes.into();
        if stored != scheme {
            tensor.nest_scales(scheme);
        }
        Ok(tensor)
    }

    fn fit_scales<E: From<Error> + Send>(
        &self,
        tensor: &mut PackedTensor<'_>,
        scheme: Scheme,
        source: &Source<'_, E>,
    ) -> Result<(), E> {
        let layout = tensor.layout;
        let (mut scales, mut offsets) = (vec![0; layout.bytes(Part::Scales)], vec![0; layout.bytes(Part::Offsets)]);
        let (scale_bytes, offset_bytes) = scheme.group_bytes();
        let groups = (TASK / layout.group_len).max(1);
        let offset_tasks =
            offsets.chunks_mut((groups * offset_bytes).max(1)).chain(std::iter::repeat_with(|| &mut [][..]));
        let tasks = scales.chunks_mut(groups * scale_bytes).zip(offset_tasks).enumerate();
        parallel::try_for_each(tasks, |(task, (scales, offsets))| {
            let start = task * groups * layout.group_len;
            let end = layout.len.min(start + groups * layout.group_len);
            let mut ranges = Ranges { group_len: layout.group_len, len: end - start, seen: 0, open: None };
            let mut buffer = [0.0; CHUNK];
            for at in (start..end).step_by(CHUNK) {
                let values = &mut buffer[..CHUNK.min(end - at)];
                source.read_checked(at, values)?;
                let store = &mut |index, low, high| {
                    scheme.store(scheme.fit(low, high, self.scale_limits), index, scales, offsets);
                };
                dispatch!(feed_ranges(&mut ranges, values, store));
            }
            Ok::<(), E>(())
        })?;
        tensor.parts[Part::Scales as usize] = scales.into();
        tensor.parts[Part::Offsets as usize] = offsets.into();
        Ok(())
    }
}

/// Finds the range of each group in `len` values that arrive in pieces.
struct Ranges {
    group_len: usize,
    len: usize,
    seen: usize,
    open: Option<(f32, f32)>,
}

#[inline(always)]
fn feed_ranges<S: Simd>(s: S, ranges: &mut Ranges, mut values: &[f32], done: &mut impl FnMut(usize, f32, f32)) {
    let mut index = ranges.seen / ranges.group_len;
    while !values.is_empty() {
        let missing = ranges.len.min((index + 1) * ranges.group_len) - ranges.seen;
        let piece;
        (piece, values) = values.split_at(missing.min(values.len()));
        let (mut low, mut high) = range(s, piece);
        if let Some(earlier) = ranges.open.take() {
            (low, high) = (low.min(earlier.0), high.max(earlier.1));
        }
        ranges.seen += piece.len();
        if piece.len() == missing {
            done(index, low, high);
            index += 1;
        } else {
            ranges.open = Some((low, high));
        }
    }
}

/// Builds the codes by calling `encode(start, buffer, out)` for each chunk.
fn encode_chunks<E: Send>(
    layout: Layout,
    encode: impl Fn(usize, &mut [f32], &mut [u8]) -> Result<(), E> + Sync,
) -> Result<Vec<u8>, E> {
    let bits = layout.format.bits();
    let mut codes = vec![0; layout.bytes(Part::Codes)];
    parallel::try_for_each(codes.chunks_mut(TASK * bits / 8).enumerate(), |(task, codes)| {
        let mut buffer = [0.0; CHUNK];
        codes.chunks_mut(CHUNK * bits / 8).enumerate().try_for_each(|(chunk, out)| {
            let start = task * TASK + chunk * CHUNK;
            encode(start, &mut buffer[..CHUNK.min(layout.len - start)], out)
        })
    })?;
    Ok(codes)
}

/// Copies values in row-major order from position `start`, whatever the view's strides.
pub(crate) fn gather(values: &ArrayViewD<'_, f32>, start: usize, mut out: &mut [f32]) {
    if let Some(flat) = values.as_slice() {
        return out.copy_from_slice(&flat[start..start + out.len()]);
    }
    let width = values.shape().last().copied().unwrap_or(1);
    let mut at = start;
    while !out.is_empty() {
        let mut row = values.view();
        for index in position(&values.shape()[..values.ndim() - 1], at / width) {
            row = row.index_axis_move(ndarray::Axis(0), index);
        }
        let piece;
        (piece, out) = out.split_at_mut((width - at % width).min(out.len()));
        for (column, value) in (at % width..).zip(piece.iter_mut()) {
            *value = row[column];
        }
        at += piece.len();
    }
}
