//! Conversion among f32, f16 and bf16.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Pod;
use half::{bf16, f16};

use crate::simd::{Floats, LANES, Simd, padded, put};
use crate::{Error, Format, dispatch, parallel};

/// The values in one thread's task. They are few enough that a lane counts them exactly in f32.
const TASK_LEN: usize = 1 << 16;

/// A float type that tensors can be stored in: `f32`, `f16` or `bf16`.
pub trait Float: Pod + Send + Sync + sealed::Sealed {
    /// The format that stores this type.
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
    /// How many bytes smaller the result is. It is negative if the new type is wider.
    pub bytes_saved: isize,
    /// How many values were too large for the new type, and became infinite.
    pub overflowed: usize,
    /// How many values were too small for the new type, and became zero.
    pub flushed_to_zero: usize,
}

/// Rounds each value of `from` to the nearest of the type of `to`, with ties to even.
///
/// # Errors
/// [`Error::Shape`] if the slices differ in length. [`Error::NotFinite`] if a value of `from` is NaN or infinite, in
/// which case `to` is partly written.
pub fn convert<A: Float, B: Float>(from: &[A], to: &mut [B]) -> Result<Conversion, Error> {
    Error::check_shape("the destination", &[to.len()], &[from.len()])?;
    let overflowed = AtomicUsize::new(0);
    let flushed_to_zero = AtomicUsize::new(0);
    let tasks = from.chunks(TASK_LEN).zip(to.chunks_mut(TASK_LEN));
    parallel::try_for_each(tasks.enumerate(), |(task, (from, to))| {
        let from = bytemuck::cast_slice(from);
        let losses = convert_bytes(A::FORMAT, from, B::FORMAT, bytemuck::cast_slice_mut(to));
        // Input that is not finite gives output that is not, so only then is the input searched.
        if losses.not_finite > 0
            && let Some((index, value)) = first_not_finite(A::FORMAT, from)
        {
            return Err(Error::NotFinite { position: vec![task * TASK_LEN + index], value });
        }
        overflowed.fetch_add(losses.not_finite, Relaxed);
        flushed_to_zero.fetch_add(losses.flushed_to_zero, Relaxed);
        Ok(())
    })?;
    Ok(Conversion {
        bytes_saved: size_of_val(from) as isize - size_of_val(to) as isize,
        overflowed: overflowed.into_inner(),
        flushed_to_zero: flushed_to_zero.into_inner(),
    })
}

/// How many results are not finite, and how many became zero.
struct Losses {
    not_finite: usize,
    flushed_to_zero: usize,
}

// This is not generic, so that the vector code is compiled with this crate's optimisation, and not in each caller.
fn convert_bytes(from_format: Format, from: &[u8], to_format: Format, to: &mut [u8]) -> Losses {
    dispatch!(convert_lines(from_format, from, to_format, to))
}

#[inline(always)]
fn convert_lines<S: Simd>(s: S, from_format: Format, from: &[u8], to_format: Format, to: &mut [u8]) -> Losses {
    let zero = s.splat(0.0);
    let infinity = s.splat(f32::INFINITY);
    let mut not_finite = zero;
    let mut flushed = zero;
    for (from, to) in from.chunks(line_bytes(from_format)).zip(to.chunks_mut(line_bytes(to_format))) {
        let values = load(s, from_format, from);
        let rounded = if to_format == Format::F32 {
            put(bytemuck::must_cast::<_, [u8; 64]>(values.to_array()), to);
            values
        } else {
            let bytes = if to_format == Format::F16 { values.to_f16() } else { values.to_bf16() };
            put(bytes, to);
            load(s, to_format, &bytes)
        };
        not_finite = infinity.if_greater(rounded.abs(), not_finite, not_finite + 1.0);
        let flushed_if_now_zero = values.abs().if_greater(zero, flushed + 1.0, flushed);
        flushed = rounded.abs().if_greater(zero, flushed, flushed_if_now_zero);
    }
    Losses { not_finite: not_finite.sum() as usize, flushed_to_zero: flushed.sum() as usize }
}

/// The index and the value of the first float in `bytes` that is NaN or infinite.
pub(crate) fn first_not_finite(format: Format, bytes: &[u8]) -> Option<(usize, f32)> {
    dispatch!(find_not_finite(format, bytes))
}

#[inline(always)]
fn find_not_finite<S: Simd>(s: S, format: Format, bytes: &[u8]) -> Option<(usize, f32)> {
    for (line, bytes) in bytes.chunks(line_bytes(format)).enumerate() {
        let values = load(s, format, bytes);
        // Zero times a finite value is zero, and zero times anything else is NaN.
        if (values * 0.0).sum() != 0.0 {
            let values = values.to_array();
            let lane = values.iter().position(|value| !value.is_finite())?;
            return Some((line * LANES + lane, values[lane]));
        }
    }
    None
}

/// The bytes of one vector's worth of floats in `format`.
#[inline(always)]
fn line_bytes(format: Format) -> usize {
    LANES * format.bits() / 8
}

/// Loads up to sixteen floats of `format`. The lanes past their end are zero.
#[inline(always)]
fn load<S: Simd>(s: S, format: Format, bytes: &[u8]) -> Floats<S> {
    match format {
        Format::F16 => Floats::from_f16(s, &padded(bytes, 0)),
        Format::Bf16 => Floats::from_bf16(s, &padded(bytes, 0)),
        _ => Floats::from_f32(s, &padded(bytes, 0)),
    }
}
