//! The memory that passes on the CPU work in, and how views become matrices in it.

use std::ops::Range;

use tightfit_model::Dimensions;
use tightfit_model::internal::TABLE_ROWS;
use tightfit_quant_core::internal::parallel::AlignedFloats;
use tightfit_quant_core::internal::simd::LANES;
use tightfit_quant_core::ndarray::{ArrayViewMut2, ShapeBuilder};
use tightfit_quant_core::{Error as TensorError, Output, Precision, Product, Scratch, matmul};

use super::View;
use super::attention::AttentionRoom;
use super::stash::Stash;
use crate::layout::{LayerSizes, Layout};
use crate::routing::Routing;
use crate::{Buffers, Capacity, Footprint};

/// Every matrix starts on a cache line.
pub(super) const ALIGNMENT: usize = LANES;
const F32: usize = size_of::<f32>();

/// A view of no values, which stands in for an operand that is absent.
pub(super) const NO_MATRIX: View = View { buffer: CpuBuffer::Activations, offset: 0, rows: 0, columns: 0, stride: 0 };

/// The handle of one of the CPU's [`Buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuBuffer {
    /// [`Buffers::activations`].
    Activations,
    /// [`Buffers::caches`].
    Caches,
    /// [`Buffers::rotary_tables`].
    RotaryTables,
}

/// What the kernels need besides their operands.
pub(super) struct Workspace<'a> {
    /// The arithmetic of the large products.
    pub precision: Precision,
    /// The threads' panels for matrix products.
    pub scratch: &'a mut Scratch,
    /// Room for the attention scores of the bands that are being worked on.
    pub scores: &'a mut [f32],
    /// Room for the gradients of the keys and values of a group of heads.
    pub key_sums: &'a mut [f32],
    /// Room for an adapter's input after dropout.
    pub dropped: &'a mut [f32],
}

impl Workspace<'_> {
    /// Computes one of the large products, which are those with the weights.
    pub fn multiply(&mut self, product: Product<'_>, out: Output<'_>) -> Result<(), TensorError> {
        matmul(&[product.with_precision(self.precision)], out, self.scratch)
    }
}

/// The number of values in each part of a [`Workspace`].
#[derive(Clone, Copy, Debug)]
struct WorkspaceLengths {
    scores: usize,
    key_sums: usize,
    dropped: usize,
}

impl WorkspaceLengths {
    fn new(sizes: &Dimensions, capacity: &Capacity) -> Self {
        let [full, windowed] = [*sizes, sizes.in_windowed_layers()].map(|sizes| AttentionRoom::new(&sizes, capacity));
        let (scores, key_sums) = (full.scores.max(windowed.scores), full.key_sums.max(windowed.key_sums));
        if !capacity.is_for_training() {
            return Self { scores, key_sums, dropped: 0 };
        }
        Self {
            scores,
            key_sums,
            dropped: if capacity.adapters.has_dropout { slice_len(capacity, sizes.widest_input()) } else { 0 },
        }
    }

    /// The length of the parts that lie before the activations, in the same allocation.
    fn before_activations(self) -> usize {
        self.key_sums + self.dropped
    }
}

/// The number of values that a matrix with a row for each token of a slice takes.
fn slice_len(capacity: &Capacity, width: usize) -> usize {
    (capacity.slice_tokens() * width).next_multiple_of(ALIGNMENT)
}

/// The bytes that a decoder of this capacity allocates on the CPU.
pub(crate) fn footprint(sizes: &Dimensions, capacity: &Capacity) -> Footprint {
    let layout = Layout::new(sizes, LayerSizes::for_plan(sizes), capacity, ALIGNMENT);
    let workspace = WorkspaceLengths::new(sizes, capacity);
    let logits = F32 * slice_len(capacity, TABLE_ROWS.min(sizes.vocabulary));
    let rotary_tables: usize =
        sizes.rotated_sizes().map(|size| F32 * (capacity.longest_row * size).next_multiple_of(ALIGNMENT)).sum();
    let log_probabilities = size_of::<f64>() * capacity.tokens;
    let places = Layout::footprint(sizes.layers);
    let threads = Scratch::footprint(capacity.threads) + AlignedFloats::footprint(workspace.scores);
    let work = AlignedFloats::footprint(workspace.before_activations() + layout.activations_len());
    Footprint {
        activations: work - logits + Stash::footprint(layout.stash_bytes()),
        disk: layout.stash_bytes().disk,
        reads: layout.reads(),
        logits,
        cache: F32 * layout.caches_len(),
        scratch: threads + rotary_tables + log_probabilities + places + Routing::footprint(sizes, capacity),
    }
}

/// The CPU's buffers and workspace. It starts with none.
#[derive(Debug, Default)]
pub(super) struct Arena {
    allocation: Option<Allocation>,
}

#[derive(Debug)]
struct Allocation {
    precision: Precision,
    lengths: WorkspaceLengths,
    workspace_and_activations: AlignedFloats,
    caches: Vec<f32>,
    rotary_tables: Vec<f32>,
    scores: AlignedFloats,
    scratch: Scratch,
}

impl Arena {
    /// Allocates buffers of these lengths, and the workspace for `capacity`.
    pub fn allocate(&mut self, sizes: &Dimensions, capacity: &Capacity, buffers: Buffers<usize>) -> Buffers<CpuBuffer> {
        let lengths = WorkspaceLengths::new(sizes, capacity);
        self.allocation = Some(Allocation {
            precision: capacity.precision,
            lengths,
            workspace_and_activations: AlignedFloats::new(lengths.before_activations() + buffers.activations),
            caches: vec![0.0; buffers.caches],
            rotary_tables: vec![0.0; buffers.rotary_tables],
            scores: AlignedFloats::new(lengths.scores),
            scratch: Scratch::new(capacity.threads),
        });
        Buffers {
            activations: CpuBuffer::Activations,
            caches: CpuBuffer::Caches,
            rotary_tables: CpuBuffer::RotaryTables,
        }
    }

    /// Borrows the matrices that `views` name.
    ///
    /// # Panics
    /// If two of them overlap, or one lies outside its buffer.
    pub fn matrices<const N: usize>(&mut self, views: [View; N]) -> [ArrayViewMut2<'_, f32>; N] {
        self.matrices_and_workspace(views).0
    }

    /// Like [`matrices`](Self::matrices), and borrows the workspace too.
    pub fn matrices_and_workspace<const N: usize>(
        &mut self,
        views: [View; N],
    ) -> ([ArrayViewMut2<'_, f32>; N], Workspace<'_>) {
        let allocation = self.allocation.as_mut().expect("views exist only while their buffers do");
        let memory = allocation.workspace_and_activations.as_mut_slice();
        let (key_sums, memory) = memory.split_at_mut(allocation.lengths.key_sums);
        let (dropped, activations) = memory.split_at_mut(allocation.lengths.dropped);
        let scores = allocation.scores.as_mut_slice();
        let workspace =
            Workspace { precision: allocation.precision, scratch: &mut allocation.scratch, scores, key_sums, dropped };

        let mut in_activations = split(activations, CpuBuffer::Activations, &views);
        let mut in_caches = split(&mut allocation.caches, CpuBuffer::Caches, &views);
        let mut in_rotary_tables = split(&mut allocation.rotary_tables, CpuBuffer::RotaryTables, &views);
        let matrices = std::array::from_fn(|index| {
            let values = match views[index].buffer {
                CpuBuffer::Activations => &mut in_activations[index],
                CpuBuffer::Caches => &mut in_caches[index],
                CpuBuffer::RotaryTables => &mut in_rotary_tables[index],
            };
            matrix(views[index], std::mem::take(values))
        });
        (matrices, workspace)
    }
}

/// The part of `values` that each view spans. A view of another buffer gets an empty slice.
fn split<'a, const N: usize>(values: &'a mut [f32], buffer: CpuBuffer, views: &[View; N]) -> [&'a mut [f32]; N] {
    let spans = views.map(|view| if view.buffer == buffer { span(view) } else { 0..0 });
    values.get_disjoint_mut(spans).expect("an operation's views lie apart, and inside their buffers")
}

/// The offsets from a view's first value to its last.
fn span(view: View) -> Range<usize> {
    if view.is_empty() {
        return 0..0;
    }
    view.offset..view.offset + (view.rows - 1) * view.stride + view.columns
}

/// The matrix that lies in `values`, which are the view's span.
fn matrix(view: View, values: &mut [f32]) -> ArrayViewMut2<'_, f32> {
    let shape = (view.rows, view.columns);
    let matrix = if view.is_empty() {
        ArrayViewMut2::from_shape(shape, values)
    } else {
        ArrayViewMut2::from_shape(shape.strides((view.stride, 1)), values)
    };
    matrix.expect("the span holds the view")
}
