//! Borrowed weights and gradients, of either element type.

use tightfit_quant_core::half::bf16;
use tightfit_quant_core::simd::{Floats, LANES, Simd, padded, put};
use tightfit_quant_core::{Float, Format, Random};

/// `f32` or `bf16`. Weights in `bf16` are rounded stochastically, so that small steps add up.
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
    #[inline(always)]
    pub fn width(&self) -> usize {
        if self.is_bf16 { 2 } else { 4 }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bytes.as_ref().len() / self.width()
    }

    /// Sixteen values, with zero past the end.
    #[inline(always)]
    pub fn line<S: Simd>(&self, s: S, line: usize) -> Floats<S> {
        match self.is_bf16 {
            true => Floats::from_bf16(s, &padded(&self.bytes.as_ref()[2 * LANES * line..], 0)),
            false => Floats::from_f32(s, &padded(&self.bytes.as_ref()[4 * LANES * line..], 0)),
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
        let (bytes, is_bf16) = (len * self.width(), self.is_bf16);
        self.bytes.chunks_mut(bytes).map(move |bytes| Values { bytes, is_bf16 })
    }

    /// These values start at `position` of their tensor.
    #[inline(always)]
    pub fn set_line<S: Simd>(&mut self, s: S, line: usize, values: Floats<S>, (random, position): (Random, usize)) {
        if self.is_bf16 {
            let carry = random.lanes(s, position + line * LANES) >> 16;
            put(values.to_bf16_adding(carry), &mut self.bytes[2 * LANES * line..]);
        } else {
            put(bytemuck::must_cast::<_, [u8; 64]>(values.to_array()), &mut self.bytes[4 * LANES * line..]);
        }
    }
}
