//! The packed tensor: its buffers, and what can be read from them.

mod calibration;
mod decode;
mod encode;
mod measure;
mod nesting;
mod nibbles;
mod quantizer;
mod scales;
mod serialize;

use std::borrow::Cow;
use std::fmt;

use ndarray::{ArrayD, ArrayRef, AsArray, Dimension, IxDyn};

pub use calibration::{Calibration, Factor};
pub use measure::Deviation;
pub(crate) use nibbles::NibbleBlocks;
pub use quantizer::Quantizer;

use crate::convert::first_not_finite;
use crate::format::Layout;
use crate::simd::{LANES, Simd};
use crate::{Error, Float, Format, Part, dispatch, parallel};

/// Values in a slice of work: large enough to hide scheduling, small enough for the stack and the cache.
const CHUNK: usize = 8192;
/// Values in a task. Threads that took turns chunk by chunk would defeat the prefetcher and a file's read-ahead.
const TASK: usize = 16 * CHUNK;

/// A tensor in a [`Format`], over bytes that it owns or borrows.
#[derive(Clone, PartialEq)]
pub struct PackedTensor<'a> {
    shape: IxDyn,
    layout: Layout,
    parts: [Cow<'a, [u8]>; Part::ALL.len()],
}

impl PackedTensor<'static> {
    /// Packs any array or view, with each group's range taken from its own values. [`Quantizer`] has more options.
    pub fn pack<'v, D: Dimension>(values: impl AsArray<'v, f32, D>, format: impl Into<Format>) -> Result<Self, Error> {
        Quantizer::new(format).pack(values)
    }

    /// Room to read a checked tensor's [`parts_mut`](Self::parts_mut) back into, with `map_bytes` of nested levels.
    #[doc(hidden)]
    pub fn blank(shape: &[usize], format: Format, map_bytes: usize) -> Result<Self, Error> {
        let layout = Layout::new(format, shape)?;
        let bytes = |part| if part == Part::NestedMap { map_bytes } else { layout.bytes(part) };
        let mut tensor = Self { shape: IxDyn(shape), layout, parts: Default::default() };
        for part in Part::ALL {
            tensor.parts[part as usize] = crate::pages::try_zeros(bytes(part))?.into();
        }
        Ok(tensor)
    }

    /// Every buffer, the codes first. What is written to them is not checked.
    #[doc(hidden)]
    pub fn parts_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.parts.iter_mut().map(|part| part.to_mut().as_mut_slice())
    }
}

impl<'a> PackedTensor<'a> {
    /// A tensor over existing bytes, which need no alignment and are not copied. Lengths, scales and floats are checked.
    pub fn from_parts<B: Into<Cow<'a, [u8]>>>(
        shape: &[usize],
        format: impl Into<Format>,
        parts: impl IntoIterator<Item = (Part, B)>,
    ) -> Result<Self, Error> {
        let layout = Layout::new(format.into(), shape)?;
        let mut tensor = Self { shape: IxDyn(shape), layout, parts: Default::default() };
        for (part, bytes) in parts {
            tensor.parts[part as usize] = bytes.into();
        }
        for part in Part::ALL {
            let actual = tensor.part(part).len();
            let has_own_map = part == Part::NestedMap && actual > 0 && layout.bytes(Part::NestedOffset) > 0;
            let expected = if has_own_map { 256 * size_of::<f32>() } else { layout.bytes(part) };
            if actual != expected {
                return Err(Error::PartLength { part, shape: shape.to_vec(), expected, actual });
            }
        }
        tensor.validate()?;
        Ok(tensor)
    }

    /// The same tensor, owning its bytes.
    pub fn into_owned(self) -> PackedTensor<'static> {
        PackedTensor { shape: self.shape, layout: self.layout, parts: self.parts.map(|part| part.into_owned().into()) }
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

    /// The values of a float tensor, to train in place. `None` if `T` is not its type, or its bytes are borrowed or not
    /// aligned.
    pub fn floats_mut<T: Float>(&mut self) -> Option<&mut [T]> {
        match &mut self.parts[Part::Codes as usize] {
            Cow::Owned(bytes) if self.layout.format == T::FORMAT => bytemuck::try_cast_slice_mut(bytes).ok(),
            _ => None,
        }
    }

    /// The size of all buffers together.
    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.len()).sum()
    }

    /// Decodes every value.
    pub fn to_array(&self) -> ArrayD<f32> {
        let mut values = crate::pages::zeros(self.len());
        self.decode_span(0, &mut values);
        ArrayD::from_shape_vec(self.shape.clone(), values).expect("one value for each position")
    }

    /// Decodes as many values as `out` holds, from row-major position `start`.
    pub fn decode_into(&self, start: usize, out: &mut [f32]) -> Result<(), Error> {
        Error::check_range(start, start.saturating_add(out.len()), self.len())?;
        self.decode_span(start, out);
        Ok(())
    }

    fn decode_span(&self, start: usize, out: &mut [f32]) {
        // Threads that share a fresh huge page wait for each other while it is cleared.
        let task = (out.len() / 16).next_multiple_of(LANES).max(TASK);
        parallel::for_each(out.chunks_mut(task).enumerate(), |(index, out)| {
            dispatch!(decode_slice(self, start + index * task, out));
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

/// Names the first value that is NaN or infinite.
pub(crate) fn check_finite<D: Dimension>(values: &ArrayRef<f32, D>) -> Result<(), Error> {
    let found = match values.as_slice() {
        Some(flat) => first_not_finite(Format::F32, bytemuck::cast_slice(flat)),
        None => values.iter().copied().enumerate().find(|(_, value)| !value.is_finite()),
    };
    found.map_or(Ok(()), |(index, value)| Err(Error::NotFinite { position: position(values.shape(), index), value }))
}

/// The index along each axis of row-major position `flat`.
pub(crate) fn position(shape: &[usize], mut flat: usize) -> Vec<usize> {
    let mut position = vec![0; shape.len()];
    for (index, &side) in position.iter_mut().zip(shape).rev() {
        (*index, flat) = (flat % side, flat / side);
    }
    position
}

impl fmt::Debug for PackedTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PackedTensor({:?}, {}, {} bytes)", self.shape(), self.format(), self.bytes())
    }
}
