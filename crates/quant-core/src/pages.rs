//! Large zeroed buffers.

use bytemuck::Zeroable;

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
