//! Recording work, submitting it, and moving bytes to and from the GPU.
//!
//! What goes up passes through a few *frames*, which are mapped buffers that take turns. The host fills one while the GPU
//! works through the submissions that used the others. So no transfer allocates, and the host never runs far ahead.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tightfit_transformer::internal::gpu_sizes::{ARGUMENT_BYTES, FRAME_BYTES, FRAMES, READBACK_BYTES};
use wgpu::BufferUsages as Usage;

use super::{Gpu, Region};
use crate::Error;

/// Copies move whole words.
const WORD: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;

struct Frame {
    /// It starts with room for the kernels' arguments.
    buffer: wgpu::Buffer,
    /// The submission that must end before the buffer is mapped again.
    in_use_by: Option<wgpu::SubmissionIndex>,
}

pub(super) struct Queue {
    raw: wgpu::Queue,
    frames: [Frame; FRAMES],
    current: usize,
    /// The bytes of the current frame that are taken.
    staged: usize,
    /// The arguments and lists of the kernels that have been recorded.
    pub arguments: Vec<u8>,
    /// Where kernels read those. They are copied there at the start of their submission.
    pub argument_buffer: wgpu::Buffer,
    readback: wgpu::Buffer,
    /// It must end before its encoder does anything else, and so is dropped first.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    /// The arithmetic that has been recorded, in operations.
    pub work: f64,
}

impl Queue {
    pub fn new(device: &wgpu::Device, raw: wgpu::Queue) -> Self {
        let create = |size: usize, usage: Usage| {
            let mapped_at_creation = usage.contains(Usage::MAP_WRITE);
            device.create_buffer(&wgpu::BufferDescriptor { label: None, size: size as u64, usage, mapped_at_creation })
        };
        let frame = |_| Frame { buffer: create(FRAME_BYTES, Usage::MAP_WRITE | Usage::COPY_SRC), in_use_by: None };
        Self {
            raw,
            frames: std::array::from_fn(frame),
            current: 0,
            staged: ARGUMENT_BYTES,
            arguments: Vec::with_capacity(ARGUMENT_BYTES),
            argument_buffer: create(ARGUMENT_BYTES, Usage::UNIFORM | Usage::STORAGE | Usage::COPY_DST),
            readback: create(READBACK_BYTES, Usage::MAP_READ | Usage::COPY_DST),
            pass: None,
            encoder: None,
            work: 0.0,
        }
    }

    fn encoder(&mut self, device: &wgpu::Device) -> &mut wgpu::CommandEncoder {
        self.pass = None;
        self.encoder.get_or_insert_with(|| device.create_command_encoder(&Default::default()))
    }

    pub fn pass(&mut self, device: &wgpu::Device) -> &mut wgpu::ComputePass<'static> {
        let pass = match self.pass.take() {
            Some(pass) => pass,
            None => self.encoder(device).begin_compute_pass(&Default::default()).forget_lifetime(),
        };
        self.pass.insert(pass)
    }

    /// Forgets what has been recorded.
    pub fn discard(&mut self) {
        self.pass = None;
        self.encoder = None;
        self.arguments.clear();
        self.staged = ARGUMENT_BYTES;
        self.work = 0.0;
    }
}

impl Gpu {
    /// Waits until all work so far is done.
    ///
    /// # Errors
    /// If the GPU has failed, in that work or earlier.
    pub fn finish(&mut self) -> Result<(), Error> {
        self.submit();
        self.wait(None);
        self.check()
    }

    /// Copies `bytes` to the start of a region. The rest of their last word becomes zeros.
    pub(crate) fn write(&mut self, bytes: &[u8], to: Region) {
        assert!(bytes.len() <= to.len, "the bytes fit in the region");
        let mut done = 0;
        while done < bytes.len() && !self.has_failed() {
            if self.queue.staged == FRAME_BYTES {
                self.submit();
            }
            let start = self.queue.staged;
            let piece = &bytes[done..bytes.len().min(done + FRAME_BYTES - start)];
            self.stage(piece, start);
            let padded = piece.len().next_multiple_of(WORD);
            let frame = self.queue.frames[self.queue.current].buffer.clone();
            let destination = self.buffers.get(to.buffer);
            let encoder = self.queue.encoder(&self.device);
            encoder.copy_buffer_to_buffer(&frame, start as u64, destination, (to.offset + done) as u64, padded as u64);
            self.queue.staged = (start + padded).next_multiple_of(wgpu::MAP_ALIGNMENT as usize);
            done += piece.len();
        }
    }

    /// Sets a region to zeros.
    pub(crate) fn clear(&mut self, region: Region) {
        let len = region.len.next_multiple_of(WORD) as u64;
        let buffer = self.buffers.get(region.buffer);
        self.queue.encoder(&self.device).clear_buffer(buffer, region.offset as u64, Some(len));
    }

    /// Has the driver copy a region to the start of one in another buffer.
    pub(crate) fn transfer(&mut self, from: Region, to: Region) {
        let [source, destination] = [from, to].map(|region| self.buffers.get(region.buffer));
        let encoder = self.queue.encoder(&self.device);
        encoder.copy_buffer_to_buffer(source, from.offset as u64, destination, to.offset as u64, from.len as u64);
    }

    /// Fills `out` from the start of a region, once all work so far is done.
    pub(crate) fn read(&mut self, from: Region, out: &mut [u8]) -> Result<(), Error> {
        assert!(out.len() <= from.len, "the region has the bytes");
        let readback = self.queue.readback.clone();
        for (out, offset) in out.chunks_mut(READBACK_BYTES).zip((from.offset as u64..).step_by(READBACK_BYTES)) {
            self.check()?;
            let padded = out.len().next_multiple_of(WORD) as u64;
            let source = self.buffers.get(from.buffer);
            self.queue.encoder(&self.device).copy_buffer_to_buffer(source, offset, &readback, 0, padded);
            self.submit();
            self.check()?;
            readback.map_async(wgpu::MapMode::Read, ..padded, |_| {});
            self.wait(None);
            self.check()?;
            let mapped = readback.get_mapped_range(..padded).map_err(|cause| self.lost(cause))?;
            out.copy_from_slice(&mapped[..out.len()]);
            drop(mapped);
            readback.unmap();
            self.counters.readbacks += 1;
            self.counters.downloaded_bytes += out.len();
        }
        self.check()
    }

    /// Hands what has been recorded to the driver, and goes on to the next frame.
    pub(super) fn submit(&mut self) {
        self.queue.pass = None;
        let Some(encoder) = self.queue.encoder.take() else { return };
        let arguments = std::mem::take(&mut self.queue.arguments);
        self.stage(&arguments, 0);
        if !self.has_failed() {
            let queue = &mut self.queue;
            let frame = &mut queue.frames[queue.current];
            frame.buffer.unmap();
            let mut prologue = self.device.create_command_encoder(&Default::default());
            prologue.copy_buffer_to_buffer(&frame.buffer, 0, &queue.argument_buffer, 0, arguments.len() as u64);
            frame.in_use_by = queue.raw.submit([prologue.finish(), encoder.finish()]);
            frame.buffer.map_async(wgpu::MapMode::Write, .., |_| {});
            queue.current = (queue.current + 1) % FRAMES;
            self.counters.submissions += 1;
        }
        self.queue.arguments = arguments;
        self.queue.discard();
    }

    /// Writes to the current frame, once the GPU is done with it.
    fn stage(&mut self, bytes: &[u8], start: usize) {
        if let Some(submission) = self.queue.frames[self.queue.current].in_use_by.take() {
            self.wait(Some(submission));
        }
        if bytes.is_empty() || self.has_failed() {
            return;
        }
        let end = start + bytes.len().next_multiple_of(WORD);
        match self.queue.frames[self.queue.current].buffer.get_mapped_range_mut(start as u64..end as u64) {
            Ok(mut mapped) => {
                mapped.slice(..bytes.len()).copy_from_slice(bytes);
                mapped.slice(bytes.len()..).fill(0);
            }
            Err(cause) => drop(self.lost(cause)),
        }
        self.counters.uploaded_bytes += bytes.len();
    }

    /// Waits for a submission, or for all of them.
    fn wait(&mut self, submission_index: Option<wgpu::SubmissionIndex>) {
        let poll = || self.device.poll(wgpu::PollType::Wait { submission_index, timeout: None });
        // wgpu panics if the driver reports the loss of the device during the wait.
        match catch_unwind(AssertUnwindSafe(poll)) {
            Ok(Ok(_)) => {}
            Ok(Err(cause)) => drop(self.lost(cause)),
            Err(_) => drop(self.lost("its driver failed")),
        }
    }

    /// Records that the device is lost, and returns its first failure.
    fn lost(&self, cause: impl ToString) -> Error {
        self.failure.set(Error::Lost { reason: cause.to_string() });
        self.check().expect_err("it has just failed")
    }
}
