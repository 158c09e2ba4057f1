use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The system allocator, counting the bytes that are asked of it on every thread.
#[derive(Debug, Default)]
pub struct CountingAllocator {
    live: AtomicUsize,
    peak: AtomicUsize,
    allocations: AtomicUsize,
}

/// What a piece of code allocated, beyond what was live when it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The most at any moment.
    pub peak_bytes: usize,
    /// What was still live at its end.
    pub retained_bytes: usize,
    /// How many blocks it asked for or resized.
    pub allocations: usize,
}

impl CountingAllocator {
    /// An allocator that has counted nothing yet.
    pub const fn new() -> Self {
        Self { live: AtomicUsize::new(0), peak: AtomicUsize::new(0), allocations: AtomicUsize::new(0) }
    }

    /// Runs `work` and reports what the whole process allocated meanwhile. Calls may be nested.
    pub fn measure<T>(&self, work: impl FnOnce() -> T) -> (T, Usage) {
        let (start, allocations) = (self.live.load(Relaxed), self.allocations.load(Relaxed));
        let outer_peak = self.peak.swap(start, Relaxed);
        let result = work();
        let usage = Usage {
            peak_bytes: self.peak.fetch_max(outer_peak, Relaxed).saturating_sub(start),
            retained_bytes: self.live.load(Relaxed).saturating_sub(start),
            allocations: self.allocations.load(Relaxed) - allocations,
        };
        (result, usage)
    }

    fn count(&self, block: *mut u8, old_size: usize, new_size: usize) -> *mut u8 {
        if !block.is_null() {
            let change = new_size.wrapping_sub(old_size);
            self.peak.fetch_max(self.live.fetch_add(change, Relaxed).wrapping_add(change), Relaxed);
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
