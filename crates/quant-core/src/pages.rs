//! Large zeroed buffers.

use bytemuck::Zeroable;
use ndarray::Array2;

use crate::{Error, Format};

/// `len` zeros, or an error where `vec!` would abort the process.
pub(crate) fn zero_vec<T: Zeroable>(len: usize) -> Result<Vec<T>, Error> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) })
}

/// A row-major matrix of zeros.
///
/// # Errors
/// If its size overflows, or there is not enough memory.
pub fn zero_matrix(rows: usize, columns: usize) -> Result<Array2<f32>, Error> {
    Format::F32.footprint(&[rows, columns])?;
    Ok(Array2::from_shape_vec((rows, columns), zero_vec(rows * columns)?).expect("one value for each position"))
}

/// As [`zeros`], or an error if there is not enough memory.
pub(crate) fn try_zeros<T: Zeroable>(len: usize) -> Result<Vec<T>, Error> {
    let mut buffer = zero_vec(len)?;
    prefer_huge_pages(&mut buffer);
    Ok(buffer)
}

/// `len` zeros. Filling a fresh buffer costs more in page faults than in arithmetic, so a large one asks for huge pages.
pub(crate) fn zeros<T: Zeroable>(len: usize) -> Vec<T> {
    let mut buffer = bytemuck::zeroed_vec(len);
    prefer_huge_pages(&mut buffer);
    buffer
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn prefer_huge_pages<T>(buffer: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = buffer.as_mut_ptr().cast::<u8>();
    let skipped = start.align_offset(HUGE_PAGE);
    let len = size_of_val(buffer).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies inside the buffer, and this advice changes no contents. Failure is harmless.
        unsafe { libc::madvise(start.add(skipped).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn prefer_huge_pages<T>(_: &mut [T]) {}
