//! Allocating large buffers of zeros.

use bytemuck::Zeroable;
use ndarray::Array2;

use crate::{Error, Format};

/// The bytes in a cache line.
pub(crate) const CACHE_LINE: usize = 64;

/// Allocates `len` zeros. It returns an error where `vec!` would abort the process.
pub(crate) fn try_zeros<T: Zeroable>(len: usize) -> Result<Vec<T>, Error> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) })
}

/// Allocates `len` zeros, on huge pages if there are enough of them. Filling a fresh buffer otherwise costs more in
/// page faults than in arithmetic.
pub(crate) fn zeros_on_huge_pages<T: Zeroable>(len: usize) -> Vec<T> {
    let mut buffer = bytemuck::zeroed_vec(len);
    prefer_huge_pages(&mut buffer);
    buffer
}

/// Like [`zeros_on_huge_pages`], but it returns an error if there is not enough memory.
pub(crate) fn try_zeros_on_huge_pages<T: Zeroable>(len: usize) -> Result<Vec<T>, Error> {
    let mut buffer = try_zeros(len)?;
    prefer_huge_pages(&mut buffer);
    Ok(buffer)
}

/// Allocates a row-major matrix of zeros.
///
/// # Errors
/// [`Error::ShapeOverflow`] if its size overflows, and [`Error::OutOfMemory`] if there is not enough memory.
pub fn zero_matrix(rows: usize, columns: usize) -> Result<Array2<f32>, Error> {
    // This checks that the size does not overflow.
    Format::F32.footprint(&[rows, columns])?;
    let zeros = try_zeros(rows * columns)?;
    Ok(Array2::from_shape_vec((rows, columns), zeros).expect("one value for each position"))
}

/// A buffer of floats that starts on a cache line. Its pages become resident only when they are written.
#[derive(Debug)]
pub struct AlignedFloats {
    storage: Vec<f32>,
}

impl AlignedFloats {
    /// The most floats that can lie before the first cache line of an allocation.
    const PADDING: usize = CACHE_LINE / size_of::<f32>() - 1;

    /// The bytes that a buffer of `len` floats takes.
    pub const fn footprint(len: usize) -> usize {
        (len + Self::PADDING) * size_of::<f32>()
    }

    /// Allocates `len` zeros.
    pub fn new(len: usize) -> Self {
        Self { storage: zeros_on_huge_pages(len + Self::PADDING) }
    }

    /// The floats, without the padding.
    pub fn as_mut_slice(&mut self) -> &mut [f32] {
        let len = self.storage.len() - Self::PADDING;
        let start = self.storage.as_ptr().align_offset(CACHE_LINE).min(Self::PADDING);
        &mut self.storage[start..start + len]
    }
}

/// Asks the operating system to use huge pages for those that lie wholly inside `buffer`.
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
