//! The GPU's memory. Things that live and die together share a heap, whose few buffers have exactly the size needed.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use rustc_hash::FxHashMap;
use tightfit_transformer::internal::View;
use tightfit_transformer::internal::gpu_sizes::{ALIGNMENT_BYTES, PAGE_BYTES, STAGING_BYTES};

use super::Gpu;
use crate::Error;

const F32: usize = size_of::<f32>();

/// Names a buffer. No two buffers of a process have the same, so one GPU cannot take another's for its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BufferId(u64);

impl BufferId {
    fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Some bytes of a buffer. They start at a multiple of four, and the buffer goes on at least to the next after their end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    pub(super) buffer: BufferId,
    pub(super) offset: usize,
    pub len: usize,
}

/// A matrix of f32 values in a region.
pub(crate) type Matrix = View<Region>;

impl Region {
    /// Some of its bytes.
    pub fn slice(self, bytes: Range<usize>) -> Self {
        assert!(bytes.end <= self.len && bytes.start.is_multiple_of(F32), "the bytes lie inside, and start a word");
        Self { offset: self.offset + bytes.start, len: bytes.len(), ..self }
    }

    /// Its front as a matrix with no gaps.
    pub fn matrix(self, rows: usize, columns: usize) -> Matrix {
        assert!(F32 * rows * columns <= self.len, "the matrix lies inside");
        View::new(self, 0, rows, columns)
    }

    /// All of it as one row.
    pub fn row(self) -> Matrix {
        self.matrix(1, self.len / F32)
    }

    /// The bytes from a matrix's first value to its last.
    pub fn of(matrix: Matrix) -> Self {
        if matrix.is_empty() {
            return matrix.buffer.slice(0..0);
        }
        let end = matrix.offset + (matrix.rows - 1) * matrix.stride + matrix.columns;
        matrix.buffer.slice(F32 * matrix.offset..F32 * end)
    }
}

/// Whether every row starts a vector of four values.
pub(crate) fn has_aligned_rows(matrix: Matrix) -> bool {
    matrix.is_empty() || Region::of(matrix).offset.is_multiple_of(4 * F32) && matrix.stride.is_multiple_of(4)
}

/// The regions of a heap that has not been allocated yet.
#[derive(Debug, Default)]
pub(crate) struct HeapPlan {
    /// Each buffer, with its length so far.
    buffers: Vec<(BufferId, usize)>,
}

impl HeapPlan {
    /// Places `len` bytes in the first buffer that stays within a page, or else in a new one. So at most one buffer is
    /// small enough to take a block of the allocator that it does not fill.
    pub fn take(&mut self, len: usize) -> Region {
        let padded = len.next_multiple_of(ALIGNMENT_BYTES);
        let with_room = self.buffers.iter().position(|(_, used)| used + padded <= PAGE_BYTES);
        let index = with_room.unwrap_or_else(|| {
            self.buffers.push((BufferId::unique(), 0));
            self.buffers.len() - 1
        });
        let (buffer, used) = &mut self.buffers[index];
        let region = Region { buffer: *buffer, offset: *used, len };
        *used += padded;
        region
    }

    /// Like [`take`](Self::take), for this many f32 values.
    pub fn take_floats(&mut self, len: usize) -> Region {
        self.take(F32 * len)
    }
}

/// Owns the buffers of a [`HeapPlan`]. Once it is dropped, its GPU frees them before it next allocates.
#[derive(Debug)]
pub(crate) struct Heap {
    buffers: Vec<BufferId>,
    dropped: Sender<BufferId>,
}

impl Drop for Heap {
    fn drop(&mut self) {
        for &buffer in &self.buffers {
            // A GPU that is gone has freed them already.
            let _ = self.dropped.send(buffer);
        }
    }
}

/// The part of a buffer that a kernel is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Window {
    pub buffer: BufferId,
    pub start: usize,
    pub len: usize,
}

/// All buffers that kernels work on.
pub(super) struct Buffers {
    live: FxHashMap<BufferId, wgpu::Buffer>,
    dropped: (Sender<BufferId>, Receiver<BufferId>),
    largest_buffer: usize,
    largest_binding: usize,
}

impl Buffers {
    pub fn new(limits: &wgpu::Limits) -> Self {
        // Kernels count a binding's bytes in 32 bits.
        let largest_binding = limits.max_storage_buffer_binding_size.min(u32::MAX.into()) as usize;
        Self {
            live: FxHashMap::default(),
            dropped: channel(),
            largest_buffer: usize::try_from(limits.max_buffer_size).unwrap_or(usize::MAX),
            largest_binding: largest_binding - largest_binding % ALIGNMENT_BYTES,
        }
    }

    /// Adds a buffer that lives as long as the GPU.
    pub fn add_permanent(&mut self, device: &wgpu::Device, len: usize) -> Region {
        let buffer = BufferId::unique();
        self.live.insert(buffer, create(device, len));
        Region { buffer, offset: 0, len }
    }

    pub fn get(&self, buffer: BufferId) -> &wgpu::Buffer {
        &self.live[&buffer]
    }

    /// A window that holds `region`. It is the whole buffer if a kernel can reach that, and otherwise starts at one of a
    /// few places if it can. Few different bind groups are then needed.
    pub fn window(&self, region: Region) -> Result<Window, Error> {
        const PLACES_IN_A_WINDOW: usize = 8;
        let buffer_len = self.get(region.buffer).size() as usize;
        let limit = self.largest_binding;
        if buffer_len <= limit {
            return Ok(Window { buffer: region.buffer, start: 0, len: buffer_len });
        }
        let spacings = [(limit / PLACES_IN_A_WINDOW).next_multiple_of(ALIGNMENT_BYTES), ALIGNMENT_BYTES];
        let mut starts = spacings.into_iter().map(|spacing| region.offset - region.offset % spacing);
        match starts.find(|start| region.offset + region.len - start <= limit) {
            Some(start) => Ok(Window { buffer: region.buffer, start, len: limit.min(buffer_len - start) }),
            None => Err(Error::TooLarge { what: "a matrix", bytes: region.len, limit }),
        }
    }
}

fn create(device: &wgpu::Device, len: usize) -> wgpu::Buffer {
    use wgpu::BufferUsages as Usage;
    let size = len.max(ALIGNMENT_BYTES) as u64;
    let usage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST;
    device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
}

impl Gpu {
    /// Creates a heap's buffers, which start as zeros. An error calls them `what`, and leaves the GPU usable.
    pub(crate) fn allocate(&mut self, plan: HeapPlan, what: &'static str) -> Result<Heap, Error> {
        self.free_dropped()?;
        let limit = self.buffers.largest_buffer;
        if let Some(&(_, bytes)) = plan.buffers.iter().find(|(_, len)| *len > limit) {
            return Err(Error::TooLarge { what, bytes, limit });
        }
        let mut heap = Heap { buffers: Vec::new(), dropped: self.buffers.dropped.0.clone() };
        for (id, len) in plan.buffers {
            let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
            let buffer = create(&self.device, len);
            if pollster::block_on(scope.pop()).is_some() {
                return Err(Error::OutOfMemory { what });
            }
            self.buffers.live.insert(id, buffer);
            heap.buffers.push(id);
            self.counters.buffers += 1;
        }
        self.note_peak();
        self.check()?;
        Ok(heap)
    }

    /// Gives the driver back the buffers of the heaps that have been dropped, once queued work is done with them.
    pub(crate) fn free_dropped(&mut self) -> Result<(), Error> {
        let dropped: Vec<BufferId> = self.buffers.dropped.1.try_iter().collect();
        if dropped.is_empty() {
            return self.check();
        }
        let finished = self.finish();
        self.pipelines.forget_bind_groups(&dropped);
        for buffer in dropped.iter().filter_map(|id| self.buffers.live.remove(id)) {
            buffer.destroy();
        }
        finished
    }

    /// Whether the region is in one of this GPU's buffers.
    pub(crate) fn owns(&self, region: Region) -> bool {
        self.buffers.live.contains_key(&region.buffer)
    }

    pub(super) fn note_peak(&mut self) {
        let bytes = match self.device.generate_allocator_report() {
            Some(report) => report.total_reserved_bytes as usize,
            None => STAGING_BYTES + self.buffers.live.values().map(|buffer| buffer.size() as usize).sum::<usize>(),
        };
        self.counters.peak_bytes = self.counters.peak_bytes.max(bytes);
    }
}
