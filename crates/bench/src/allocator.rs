//! An allocator that counts.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The system allocator, counting the bytes that are asked of it on every thread.
#[derive(Debug, Default)]
pub struct CountingAllocator {
    /// The bytes that are allocated now.
    live: AtomicUsize,
    /// The most bytes that have been live since the innermost measurement began.
    peak: AtomicUsize,
    /// The number of blocks that have been allocated or resized.
    allocations: AtomicUsize,
}

/// What a piece of code allocated, beyond what was live when it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The most bytes that it held at any moment.
    pub peak_bytes: usize,
    /// The bytes that were still allocated at its end.
    pub retained_bytes: usize,
    /// How many blocks it asked for or resized.
    pub allocations: usize,
}

impl CountingAllocator {
    /// Makes an allocator that has counted nothing yet.
    pub const fn new() -> Self {
        Self { live: AtomicUsize::new(0), peak: AtomicUsize::new(0), allocations: AtomicUsize::new(0) }
    }

    /// Runs `work` and reports what the whole process allocated meanwhile. Calls may be nested.
    pub fn measure<T>(&self, work: impl FnOnce() -> T) -> (T, Usage) {
        let live_before = self.live.load(Relaxed);
        let allocations_before = self.allocations.load(Relaxed);
        let outer_peak = self.peak.swap(live_before, Relaxed);
        let result = work();
        // An enclosing measurement goes on with the larger of its own peak and this one.
        let peak = self.peak.fetch_max(outer_peak, Relaxed);
        let usage = Usage {
            peak_bytes: peak.saturating_sub(live_before),
            retained_bytes: self.live.load(Relaxed).saturating_sub(live_before),
            allocations: self.allocations.load(Relaxed) - allocations_before,
        };
        (result, usage)
    }

    /// Records that `block` went from `old_size` to `new_size` bytes, unless the allocation failed. Returns `block`.
    fn count(&self, block: *mut u8, old_size: usize, new_size: usize) -> *mut u8 {
        if !block.is_null() {
            // If the block shrinks, the change wraps around, and adding it subtracts.
            let change = new_size.wrapping_sub(old_size);
            let live = self.live.fetch_add(change, Relaxed).wrapping_add(change);
            self.peak.fetch_max(live, Relaxed);
            self.allocations.fetch_add(1, Relaxed);
        }
        block
    }
}

// SAFETY: every call goes unchanged to the system allocator, and counting neither allocates nor unwinds.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's duties are the same for both allocators.
        self.count(unsafe { System.alloc(layout) }, 0, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's duties are the same for both allocators.
        self.count(unsafe { System.alloc_zeroed(layout) }, 0, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the block came from the system allocator, through one of the methods above.
        self.count(unsafe { System.realloc(block, layout, new_size) }, layout.size(), new_size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.live.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the block came from the system allocator, through one of the methods above.
        unsafe { System.dealloc(block, layout) }
    }
}
