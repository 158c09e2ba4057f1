//! Conversion among f32, f16 and bf16.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;
use half::{bf16, f16};

use crate::simd::{Floats, LANES, Simd, padded, put};
use crate::{Error, Format, dispatch, parallel};

/// Small enough that a lane's count is exact in f32.
const TASK: usize = 1 << 16;

/// `f32`, `f16` or `bf16`.
pub trait Float: Pod + Send + Sync + sealed::Sealed {
    /// The matching format.
    const FORMAT: Format;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! floats {
    ($($type:ty = $format:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Float for $type {
            const FORMAT: Format = Format::$format;
        }
    )*};
}
floats!(f32 = F32, f16 = F16, bf16 = Bf16);

/// What a conversion gained and lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conversion {
    /// Negative if the new type is wider.
    pub bytes_saved: isize,
    /// Values too large for the new type, which became infinite.
    pub overflowed: usize,
    /// Values too small for the new type, which became zero.
    pub flushed_to_zero: usize,
}

/// Rounds `from` into `to`, to nearest with ties to even. NaN or infinite input is an error, after which `to` is
/// partly written.
pub fn convert<A: Float, B: Float>(from: &[A], to: &mut [B]) -> Result<Conversion, Error> {
    Error::check_shape("the destination", &[to.len()], &[from.len()])?;
    let (overflowed, flushed) = (AtomicUsize::new(0), AtomicUsize::new(0));
    parallel::try_for_each(from.chunks(TASK).zip(to.chunks_mut(TASK)).enumerate(), |(task, (from, to))| {
        let (from, to) = ((A::FORMAT, bytemuck::cast_slice(from)), (B::FORMAT, bytemuck::cast_slice_mut(to)));
        let [infinite, lost] = convert_bytes(from, to);
        // Bad input shows up as output that is not finite.
        if let Some((index, value)) = (infinite > 0).then(|| first_not_finite(from.0, from.1)).flatten() {
            return Err(Error::NotFinite { position: vec![task * TASK + index], value });
        }
        overflowed.fetch_add(infinite, Relaxed);
        flushed.fetch_add(lost, Relaxed);
        Ok(())
    })?;
    let bytes_saved = size_of_val(from) as isize - size_of_val(to) as isize;
    Ok(Conversion { bytes_saved, overflowed: overflowed.into_inner(), flushed_to_zero: flushed.into_inner() })
}

#[inline(always)]
fn load<S: Simd>(s: S, format: Format, bytes: &[u8]) -> Floats<S> {
    match format {
        Format::F16 => Floats::from_f16(s, &padded(bytes, 0)),
        Format::Bf16 => Floats::from_bf16(s, &padded(bytes, 0)),
        _ => Floats::from_f32(s, &padded(bytes, 0)),
    }
}

fn convert_bytes(from: (Format, &[u8]), to: (Format, &mut [u8])) -> [usize; 2] {
    dispatch!(convert_lines(from, to))
}

/// Counts the results that are not finite, and those that became zero.
#[inline(always)]
fn convert_lines<S: Simd>(s: S, (old, from): (Format, &[u8]), (new, to): (Format, &mut [u8])) -> [usize; 2] {
    let (zero, limit) = (s.splat(0.0), s.splat(f32::INFINITY));
    let (mut infinite, mut lost) = (zero, zero);
    for (from, to) in from.chunks(LANES * old.bits() / 8).zip(to.chunks_mut(LANES * new.bits() / 8)) {
        let values = load(s, old, from);
        let rounded = if new == Format::F32 {
            put(bytemuck::must_cast::<_, [u8; 64]>(values.to_array()), to);
            values
        } else {
            let bytes = if new == Format::F16 { values.to_f16() } else { values.to_bf16() };
            put(bytes, to);
            load(s, new, &bytes)
        };
        infinite = limit.if_greater(rounded.abs(), infinite, infinite + 1.0);
        lost = rounded.abs().if_greater(zero, lost, values.abs().if_greater(zero, lost + 1.0, lost));
    }
    [infinite.sum() as usize, lost.sum() as usize]
}

/// The index and value of the first float that is NaN or infinite.
pub(crate) fn first_not_finite(format: Format, bytes: &[u8]) -> Option<(usize, f32)> {
    dispatch!(find_not_finite(format, bytes))
}

#[inline(always)]
fn find_not_finite<S: Simd>(s: S, format: Format, bytes: &[u8]) -> Option<(usize, f32)> {
    for (line, bytes) in bytes.chunks(LANES * format.bits() / 8).enumerate() {
        let values = load(s, format, bytes);
        if (values * 0.0).sum() != 0.0 {
            let (lane, value) = values.to_array().into_iter().enumerate().find(|(_, value)| !value.is_finite())?;
            return Some((line * LANES + lane, value));
        }
    }
    None
}
