//! Borrowed weights and gradients, of either element type.

use tightfit_quant_core::half::bf16;
use tightfit_quant_core::internal::simd::{Floats, LANES, Simd, padded, put};
use tightfit_quant_core::{Float, Format, Random};

/// The type of a weight or a gradient: `f32` or `bf16`. Weights in `bf16` are rounded stochastically, so that
/// small steps add up.
pub trait Element: Float {}
impl Element for f32 {}
impl Element for bf16 {}

/// The bytes of a slice of [`Element`]s.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Values<B> {
    pub bytes: B,
    pub is_bf16: bool,
}

impl<B: AsRef<[u8]>> Values<B> {
    /// The number of bytes in one value.
    #[inline(always)]
    pub fn width(&self) -> usize {
        if self.is_bf16 { 2 } else { 4 }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bytes.as_ref().len() / self.width()
    }

    /// The address just after the last value.
    pub fn end_address(&self) -> usize {
        self.bytes.as_ref().as_ptr_range().end.addr()
    }

    /// Reads the sixteen values of line number `line`, with zeros past the end.
    #[inline(always)]
    pub fn line<S: Simd>(&self, s: S, line: usize) -> Floats<S> {
        if self.is_bf16 {
            Floats::from_bf16(s, &padded(&self.bytes.as_ref()[2 * LANES * line..], 0))
        } else {
            Floats::from_f32(s, &padded(&self.bytes.as_ref()[4 * LANES * line..], 0))
        }
    }
}

impl<'a> Values<&'a [u8]> {
    pub fn new<T: Element>(values: &'a [T]) -> Self {
        Self { bytes: bytemuck::cast_slice(values), is_bf16: T::FORMAT == Format::Bf16 }
    }

    #[inline(always)]
    pub fn chunks(self, len: usize) -> impl Iterator<Item = Self> + Send {
        self.bytes.chunks(len * self.width()).map(move |bytes| Self { bytes, ..self })
    }

    pub fn iter(self) -> impl Iterator<Item = f32> {
        self.bytes.chunks(self.width()).map(|bytes| match *bytes {
            [low, high] => bf16::from_le_bytes([low, high]).to_f32(),
            _ => bytemuck::pod_read_unaligned(bytes),
        })
    }
}

impl<'a> Values<&'a mut [u8]> {
    pub fn new_mut<T: Element>(values: &'a mut [T]) -> Self {
        Self { bytes: bytemuck::cast_slice_mut(values), is_bf16: T::FORMAT == Format::Bf16 }
    }

    pub fn chunks_mut(&mut self, len: usize) -> impl Iterator<Item = Values<&mut [u8]>> + Send {
        let chunk_bytes = len * self.width();
        let is_bf16 = self.is_bf16;
        self.bytes.chunks_mut(chunk_bytes).map(move |bytes| Values { bytes, is_bf16 })
    }

    /// Writes line number `line`, as far as it lies within these values. Rounding to bf16 draws from `random` by the
    /// position in the tensor, where these values start at `position`.
    #[inline(always)]
    pub fn set_line<S: Simd>(&mut self, s: S, line: usize, values: Floats<S>, random: Random, position: usize) {
        if self.is_bf16 {
            let carry = random.lanes(s, position + line * LANES) >> 16;
            put(values.to_bf16_adding(carry), &mut self.bytes[2 * LANES * line..]);
        } else {
            put(bytemuck::must_cast::<_, [u8; 64]>(values.to_array()), &mut self.bytes[4 * LANES * line..]);
        }
    }
}
