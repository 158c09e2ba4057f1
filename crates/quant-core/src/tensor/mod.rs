//! The packed tensor: its buffers, and what can be read from them.

mod blocks;
mod bytes;
mod calibration;
mod decode;
mod dense;
mod double_quant;
mod encode;
mod group;
mod measure;
mod nibbles;
mod pack;
mod quantizer;
mod scales;
mod serialize;
mod validate;

use std::borrow::Cow;
use std::fmt;

use ndarray::{ArrayD, AsArray, Dimension, IxDyn};

pub(crate) use bytes::ByteBlocks;
pub use calibration::{Calibration, Factor};
pub(crate) use dense::check_finite;
pub use measure::Deviation;
pub(crate) use nibbles::NibbleBlocks;
pub use quantizer::Quantizer;

use crate::layout::Layout;
use crate::pages::{try_zeros_on_huge_pages, zeros_on_huge_pages};
use crate::simd::{LANES, Simd};
use crate::{Error, Float, Format, Part, dispatch, parallel};

/// The values that are read and processed at a time. They fit on the stack and in the cache.
const CHUNK_LEN: usize = 8192;
/// The values in one thread's task. Threads that took turns chunk by chunk would defeat the CPU's prefetcher and a
/// file's read-ahead.
const TASK_LEN: usize = 16 * CHUNK_LEN;

/// A tensor in a [`Format`], over bytes that it owns or borrows.
#[derive(Clone, PartialEq)]
pub struct PackedTensor<'a> {
    shape: IxDyn,
    layout: Layout,
    /// The buffers, in the order of `Part::ALL`.
    parts: [Cow<'a, [u8]>; Part::ALL.len()],
}

impl PackedTensor<'static> {
    /// Packs any array or view, and takes each group's range from its own values. [`Quantizer`] has more options.
    ///
    /// # Errors
    /// The same as those of [`Quantizer::pack`].
    pub fn pack<'v, D: Dimension>(values: impl AsArray<'v, f32, D>, format: impl Into<Format>) -> Result<Self, Error> {
        Quantizer::new(format).pack(values)
    }

    /// Allocates a tensor whose buffers are all zeros, to be filled through [`parts_mut`](Self::parts_mut) with the
    /// bytes of one that has been checked. `map_bytes` is the length of its [`Part::NestedMap`].
    ///
    /// # Errors
    /// Those of [`Format::footprint`], and [`Error::OutOfMemory`].
    #[doc(hidden)]
    pub fn blank(shape: &[usize], format: Format, map_bytes: usize) -> Result<Self, Error> {
        let layout = Layout::new(format, shape)?;
        let mut tensor = Self::without_parts(shape, layout);
        for part in Part::ALL {
            let len = if part == Part::NestedMap { map_bytes } else { layout.bytes(part) };
            tensor.set_part(part, try_zeros_on_huge_pages::<u8>(len)?);
        }
        Ok(tensor)
    }

    /// Every buffer, starting with the codes. What is written to them is not checked.
    #[doc(hidden)]
    pub fn parts_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.parts.iter_mut().map(|part| part.to_mut().as_mut_slice())
    }
}

impl<'a> PackedTensor<'a> {
    /// Makes a tensor of existing bytes, which need no alignment and are not copied. Parts that are left out are empty.
    ///
    /// # Errors
    /// - Those of [`Format::footprint`].
    /// - [`Error::PartLength`] if a part's length does not fit the shape and the format.
    /// - [`Error::NotFinite`] if a float tensor holds NaN or infinity.
    /// - [`Error::PartValue`] if a scale or an offset is not valid.
    pub fn from_parts<B: Into<Cow<'a, [u8]>>>(
        shape: &[usize],
        format: impl Into<Format>,
        parts: impl IntoIterator<Item = (Part, B)>,
    ) -> Result<Self, Error> {
        let layout = Layout::new(format.into(), shape)?;
        let mut tensor = Self::without_parts(shape, layout);
        for (part, bytes) in parts {
            tensor.set_part(part, bytes);
        }
        tensor.check_lengths()?;
        tensor.check_values()?;
        Ok(tensor)
    }

    /// A tensor that is still being built, whose buffers are all empty.
    fn without_parts(shape: &[usize], layout: Layout) -> Self {
        Self { shape: IxDyn(shape), layout, parts: Default::default() }
    }

    fn set_part(&mut self, part: Part, bytes: impl Into<Cow<'a, [u8]>>) {
        self.parts[part as usize] = bytes.into();
    }

    /// Copies any bytes that the tensor borrows, so that it owns them all.
    pub fn into_owned(self) -> PackedTensor<'static> {
        let parts = self.parts.map(|part| Cow::Owned(part.into_owned()));
        PackedTensor { shape: self.shape, layout: self.layout, parts }
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.shape.slice()
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.layout.len
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How the values are stored.
    pub fn format(&self) -> Format {
        self.layout.format
    }

    /// One of the buffers.
    #[inline]
    pub fn part(&self, part: Part) -> &[u8] {
        &self.parts[part as usize]
    }

    /// The values of a float tensor, so that they can be trained in place. It returns `None` if `T` is not their type,
    /// or if their bytes are borrowed or not aligned.
    pub fn floats_mut<T: Float>(&mut self) -> Option<&mut [T]> {
        match &mut self.parts[Part::Codes as usize] {
            Cow::Owned(bytes) if self.layout.format == T::FORMAT => bytemuck::try_cast_slice_mut(bytes).ok(),
            _ => None,
        }
    }

    /// The bytes of all the buffers together.
    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.len()).sum()
    }

    /// Decodes every value.
    pub fn to_array(&self) -> ArrayD<f32> {
        let mut values = zeros_on_huge_pages(self.len());
        self.decode_span(0, &mut values);
        ArrayD::from_shape_vec(self.shape.clone(), values).expect("one value for each position")
    }

    /// Decodes as many values as `out` holds, from row-major position `start`.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if the tensor ends before `out` is full.
    pub fn decode_into(&self, start: usize, out: &mut [f32]) -> Result<(), Error> {
        Error::check_range(start, start.saturating_add(out.len()), self.len())?;
        self.decode_span(start, out);
        Ok(())
    }

    /// Like [`decode_into`](Self::decode_into), for a span that is known to lie inside the tensor.
    fn decode_span(&self, start: usize, out: &mut [f32]) {
        // The tasks are large, since threads that share a fresh huge page wait for each other while it is cleared.
        const MOST_TASKS: usize = 16;
        let task_len = (out.len() / MOST_TASKS).next_multiple_of(CHUNK_LEN).max(TASK_LEN);
        parallel::for_each(out.chunks_mut(task_len).enumerate(), |(task, out)| {
            dispatch!(decode_slice(self, start + task * task_len, out));
        });
    }
}

#[inline(always)]
fn decode_slice<S: Simd>(s: S, tensor: &PackedTensor<'_>, start: usize, out: &mut [f32]) {
    tensor.decode(
        s,
        start,
        out.len(),
        #[inline(always)]
        |line, values| values.write(&mut out[line * LANES..]),
    );
}

impl fmt::Debug for PackedTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PackedTensor({:?}, {}, {} bytes)", self.shape(), self.format(), self.bytes())
    }
}
