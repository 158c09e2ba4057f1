//! Packing in two passes over the values: one for each group's range, one for the codes.

use ndarray::{ArrayViewD, AsArray, Dimension, IxDyn};

use super::encode::{encode_codes, encode_floats, first_beyond, range};
use super::scales::ScaleTask;
use super::{CHUNK, PackedTensor, TASK, position};
use crate::format::Layout;
use crate::simd::Simd;
use crate::{Error, Format, Part, Scheme, Symmetry, dispatch, parallel};

/// Packs values into a [`Format`].
#[derive(Clone, Debug)]
pub struct Quantizer {
    pub(super) format: Format,
    pub(super) scale_limits: (f32, f32),
    /// Empty for dynamic ranges.
    ranges: Vec<(f32, f32)>,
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
        Self { format: format.into(), scale_limits: (0.0, f32::MAX), ranges: Vec::new() }
    }

    /// Keeps every scale from `min` to `max`, before any rounding to bf16 or by double quantization. A scale is what
    /// multiplies a level: the step of an integer code, or the largest size in NF4 and FP4. Values out of reach are
    /// clipped.
    pub fn with_scale_limits(self, min: f32, max: f32) -> Result<Self, Error> {
        if !(min >= 0.0 && min.is_finite() && max >= min && max > 0.0) {
            return Err(Error::Setting {
                name: "the scales' range",
                value: format!("{min} to {max}"),
                needed: "ascending, from 0 or more",
            });
        }
        Ok(Self { scale_limits: (min, max.min(f32::MAX)), ..self })
    }

    /// Uses static ranges, such as an [`Observer`](crate::Observer)'s: one for all groups, or one for each. Values
    /// outside them are clipped.
    pub fn with_ranges(self, ranges: impl IntoIterator<Item = (f32, f32)>) -> Result<Self, Error> {
        let ranges: Vec<_> = ranges.into_iter().collect();
        if let Some((low, high)) =
            ranges.iter().find(|(low, high)| !(low.is_finite() && high.is_finite() && low <= high))
        {
            return Err(Error::Setting {
                name: "a range",
                value: format!("{low} to {high}"),
                needed: "finite and ascending",
            });
        }
        Error::check_shape("the list of ranges", &[ranges.len()], &[ranges.len().max(1)])?;
        Ok(Self { ranges, ..self })
    }

    pub(super) fn check_ranges(&self, layout: Layout) -> Result<(), Error> {
        if self.format.scheme().is_none() && (!self.ranges.is_empty() || self.scale_limits != (0.0, f32::MAX)) {
            return Err(Error::Unsupported { reason: "a float format has no ranges or scales to set" });
        }
        if self.ranges.len() > 1 {
            Error::check_shape("the list of ranges", &[self.ranges.len()], &[layout.groups])
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    pub(super) fn static_range(&self, group: usize) -> Option<(f32, f32)> {
        self.ranges.get(group).or(self.ranges.first()).copied()
    }

    /// Heap bytes that packing a tensor of `shape` takes for a moment, beyond the result.
    pub fn working_bytes(&self, shape: &[usize]) -> Result<usize, Error> {
        let layout = Layout::new(self.format, shape)?;
        Ok(if self.format.scheme().is_some_and(Scheme::double_quant) { 4 * layout.groups } else { 0 })
    }

    /// Packs any array or view, in row-major order.
    ///
    /// # Errors
    /// If a value is not finite or too large for the format, the settings do not suit it, or there is not enough memory.
    pub fn pack<'v, D: Dimension>(&self, values: impl AsArray<'v, f32, D>) -> Result<PackedTensor<'static>, Error> {
        let values = values.into().into_dyn();
        self.pack_with(values.shape(), |start, out| {
            gather(&values, start, out);
            Ok(())
        })
    }

    /// Packs values that are never all in memory. `read(start, out)` fills `out` from row-major position `start`;
    /// it is called from several threads, and up to twice for each value.
    ///
    /// # Errors
    /// As [`pack`](Self::pack), and those of `read`.
    pub fn pack_with<E: From<Error> + Send>(
        &self,
        shape: &[usize],
        read: impl Fn(usize, &mut [f32]) -> Result<(), E> + Sync,
    ) -> Result<PackedTensor<'static>, E> {
        self.pack_source(&Source { shape, format: self.format, read: &read })
    }

    fn pack_source<E: From<Error> + Send>(&self, source: &Source<'_, E>) -> Result<PackedTensor<'static>, E> {
        let layout = Layout::new(self.format, source.shape)?;
        self.check_ranges(layout)?;
        let mut tensor = PackedTensor { shape: IxDyn(source.shape), layout, parts: Default::default() };
        let Some(scheme) = self.format.scheme() else {
            let codes = encode_chunks(layout, |start, values, out| {
                source.read_checked(start, values)?;
                encode_float_chunk(self.format, values, out);
                Ok::<(), E>(())
            })?;
            tensor.parts[Part::Codes as usize] = codes.into();
            return Ok(tensor);
        };

        let mut stored = scheme.with_double_quant(false);
        tensor.layout.format = stored.into();
        parallel::try_for_each(tensor.blank_scales(stored)?, |task| {
            let span = task.groups.start * layout.group_len..layout.len.min(task.groups.end * layout.group_len);
            let mut ranges = Ranges { quantizer: self, layout, at: span.start, open: None, task };
            let mut buffer = [0.0; CHUNK];
            for at in span.clone().step_by(CHUNK) {
                let values = &mut buffer[..CHUNK.min(span.end - at)];
                source.read_checked(at, values)?;
                ranges.feed(values);
            }
            Ok::<(), E>(())
        })?;
        // Integer codes are rounded against the scales as they will be read. bitsandbytes rounds NF4 and FP4 against
        // the exact scales, and the codes must equal its own.
        if scheme.double_quant() && scheme.code().is_integer() {
            tensor.nest_scales(scheme)?;
            stored = scheme;
        }
        let codes = encode_chunks(layout, |start, values, out| {
            (source.read)(start, values)?;
            encode_code_chunk(&tensor, stored, start, values, out);
            Ok::<(), E>(())
        })?;
        tensor.parts[Part::Codes as usize] = codes.into();
        if stored != scheme {
            tensor.nest_scales(scheme)?;
        }
        // Scales that share a second-level scale near the largest float cannot always be rounded down far enough.
        if scheme.double_quant() && scheme.symmetry() == Symmetry::ZeroPoint {
            tensor.validate()?;
        }
        Ok(tensor)
    }
}

// Not generic, so that the kernels are compiled here, with this crate's optimisation, and not in each caller.
fn encode_float_chunk(format: Format, values: &[f32], out: &mut [u8]) {
    dispatch!(encode_floats(format, values, out));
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

/// Sets the scales of a task's groups from values that arrive in pieces.
struct Ranges<'a> {
    quantizer: &'a Quantizer,
    layout: Layout,
    task: ScaleTask<'a>,
    at: usize,
    /// The range so far of a group that is not complete.
    open: Option<(f32, f32)>,
}

impl Ranges<'_> {
    fn feed(&mut self, values: &[f32]) {
        dispatch!(feed_ranges(self, values));
    }
}

#[inline(always)]
fn feed_ranges<S: Simd>(s: S, ranges: &mut Ranges<'_>, mut values: &[f32]) {
    let (quantizer, Layout { len, group_len, .. }) = (ranges.quantizer, ranges.layout);
    let mut index = ranges.at / group_len;
    while !values.is_empty() {
        let missing = len.min((index + 1) * group_len) - ranges.at;
        let piece;
        (piece, values) = values.split_at(missing.min(values.len()));
        let (mut low, mut high) = quantizer.static_range(index).unwrap_or(range(s, piece));
        if let Some(earlier) = ranges.open.take() {
            (low, high) = (low.min(earlier.0), high.max(earlier.1));
        }
        ranges.at += piece.len();
        if piece.len() == missing {
            ranges.task.store(index, ranges.task.scheme.fit(low, high, quantizer.scale_limits));
            index += 1;
        } else {
            ranges.open = Some((low, high));
        }
    }
}

/// Builds the codes by calling `encode(start, buffer, out)` for each chunk.
pub(super) fn encode_chunks<E: From<Error> + Send>(
    layout: Layout,
    encode: impl Fn(usize, &mut [f32], &mut [u8]) -> Result<(), E> + Sync,
) -> Result<Vec<u8>, E> {
    let bits = layout.format.bits();
    let mut codes = crate::pages::try_zeros(layout.bytes(Part::Codes))?;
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
pub(super) fn gather(values: &ArrayViewD<'_, f32>, start: usize, mut out: &mut [f32]) {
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
