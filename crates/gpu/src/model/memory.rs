//! The memory that passes on a GPU work in.

use tightfit_transformer::internal::gpu_sizes::{PAGE_BYTES, Workspace};
use tightfit_transformer::internal::{Buffers, StashBytes, View};

use crate::context::{Heap, HeapPlan, Matrix, Region};
use crate::kernels::pieces;

/// The handle of one of a GPU's [`Buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuBuffer {
    /// [`Buffers::activations`].
    Activations,
    /// [`Buffers::caches`].
    Caches,
    /// [`Buffers::rotary_tables`].
    RotaryTables,
}

/// The regions of a decoder's buffers, of the GPU's part of the stash, and of the kernels' workspace.
#[derive(Debug)]
pub(super) struct PassRegions {
    activations: Region,
    rotary_tables: Region,
    /// Each layer's cache, with its offset in the decoder's buffer. All together could be larger than a GPU's buffer.
    caches: Vec<(usize, Region)>,
    /// The stash, in pages.
    pub stash: Vec<Region>,
    /// Room for an adapter's input after dropout.
    pub dropped: Region,
    /// Room for the gradient of attention's input, until it takes that input's place.
    pub d_qkv: Region,
    /// Room for two numbers about each query's softmax.
    pub query_statistics: Region,
    /// Room for whole rows of logits in generation, so that they come back together.
    pub logits: Region,
}

#[derive(Debug)]
pub(super) struct PassMemory {
    pub regions: PassRegions,
    pub _heap: Heap,
}

impl PassRegions {
    pub fn place(lengths: Buffers<usize>, stash: StashBytes, workspace: &Workspace, plan: &mut HeapPlan) -> Self {
        let ends = workspace.cache_starts.iter().skip(1).copied().chain([lengths.caches]);
        let caches =
            workspace.cache_starts.iter().zip(ends).map(|(&start, end)| (start, plan.take_floats(end - start)));
        Self {
            caches: caches.collect(),
            activations: plan.take_floats(lengths.activations),
            rotary_tables: plan.take_floats(lengths.rotary_tables),
            stash: pieces(stash.memory, PAGE_BYTES).map(|page| plan.take(page.len())).collect(),
            dropped: plan.take_floats(workspace.dropped),
            d_qkv: plan.take_floats(workspace.d_qkv),
            query_statistics: plan.take_floats(workspace.query_statistics),
            logits: plan.take_floats(workspace.logits),
        }
    }

    /// The matrix that a view names.
    pub fn matrix(&self, view: View<GpuBuffer>) -> Matrix {
        let (start, buffer) = match view.buffer {
            GpuBuffer::Activations => (0, self.activations),
            GpuBuffer::RotaryTables => (0, self.rotary_tables),
            GpuBuffer::Caches => self.caches[self.caches.partition_point(|&(start, _)| start <= view.offset) - 1],
        };
        View { buffer, offset: view.offset - start, rows: view.rows, columns: view.columns, stride: view.stride }
    }
}
