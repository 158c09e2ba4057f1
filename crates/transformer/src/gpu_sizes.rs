//! The sizes that a GPU allocates. The GPU's crate takes them from here, and plans do too, without pulling that crate in.

use tightfit_model::internal::TABLE_ROWS;
use tightfit_model::{Architecture, Dimensions};

use crate::layout::{Kept, LayerSizes, Layout};
use crate::routing::Routing;
use crate::{Capacity, Error, Footprint};

const F32: usize = size_of::<f32>();

/// Every adapter can bind a buffer from a multiple of this many bytes.
pub const ALIGNMENT_BYTES: usize = 256;
/// The same in values.
pub const ALIGNMENT: usize = ALIGNMENT_BYTES / F32;
/// Every adapter can bind this many bytes at once, so most buffers are no larger.
pub const PAGE_BYTES: usize = 128 << 20;
/// wgpu's allocator cuts buffers of up to this size from blocks of this size. A larger one gets memory of its own.
pub const BLOCK_BYTES: usize = 4 << 20;

/// The number of mapped buffers that take turns to carry bytes up.
pub const FRAMES: usize = 3;
/// The size of each.
pub const FRAME_BYTES: usize = 8 << 20;
/// The part of a frame that is for the kernels' arguments.
pub const ARGUMENT_BYTES: usize = 512 << 10;
/// The size of the mapped buffer that carries bytes back.
pub const READBACK_BYTES: usize = 4 << 20;
/// All mapped buffers. A driver may put them in either memory, so they count in both.
pub const STAGING_BYTES: usize = FRAMES * FRAME_BYTES + READBACK_BYTES;
/// The scales of the rows of one product in f16.
pub const ROW_SCALES_BYTES: usize = 32 << 10;
/// What a GPU holds beside a job's tensors: the mapped buffers, and three blocks that may be almost empty. One has the small
/// buffers of the queue and of wgpu, one the end of the model, and one the end of the memory for passes.
pub const FIXED_BYTES: usize = STAGING_BYTES + 3 * BLOCK_BYTES;
/// A bound on what a tensor takes beyond its own bytes: its alignment, and its tables of levels.
pub const TENSOR_BYTES: usize = 2 << 10;
/// The host's buffer for activations or a table's rows on their way.
pub const TRANSFER_BYTES: usize = 1 << 20;

/// The number of values in each thing that a GPU's kernels need besides their operands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Workspace {
    /// An adapter's input after dropout.
    pub dropped: usize,
    /// The gradient of attention's input, until it takes that input's place.
    pub d_qkv: usize,
    /// Two numbers about each query's softmax.
    pub query_statistics: usize,
    /// In generation, a whole row of logits for each sequence.
    pub logits: usize,
    /// Where each layer's cache starts in the buffer of the caches.
    pub cache_starts: Vec<usize>,
}

impl Workspace {
    /// The workspace for passes of this capacity.
    pub fn of(architecture: &Architecture, capacity: &Capacity) -> Self {
        let sizes = architecture.dimensions();
        let layers = architecture.layers().iter().map(|layer| LayerSizes::of(layer, sizes.hidden));
        let layout = Layout::new(sizes, layers, capacity, ALIGNMENT);
        Self::new(sizes, capacity, &layout)
    }

    fn new(sizes: &Dimensions, capacity: &Capacity, layout: &Layout) -> Self {
        let backward_tokens = if capacity.is_for_training() { capacity.tokens } else { 0 };
        let dropped_tokens = if capacity.adapters.has_dropout { backward_tokens.min(capacity.slice) } else { 0 };
        let sequences = capacity.sequences.filter(|_| capacity.tokens <= capacity.slice);
        let widest_qkv = sizes.kinds_of_heads().map(|sizes| LayerSizes::with_attention(&sizes).width(Kept::Qkv));
        Self {
            dropped: dropped_tokens * sizes.widest_input(),
            d_qkv: backward_tokens * widest_qkv.max().unwrap_or(0),
            query_statistics: backward_tokens * 2 * sizes.heads,
            logits: sequences.map_or(0, |sequences| sequences.count * sizes.vocabulary),
            cache_starts: layout.cache_starts().collect(),
        }
    }
}

/// The bytes that a decoder on a GPU takes there, and on the host.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GpuFootprint {
    /// Its [`disk`](Footprint::disk) is the activations that leave the GPU, for RAM or for a temporary file.
    pub device: Footprint,
    /// It does not count those activations.
    pub host: Footprint,
}

impl GpuFootprint {
    /// That of a decoder of this capacity, if every layer is as wide as `sizes` says.
    ///
    /// # Errors
    /// As [`Capacity::footprint`].
    pub fn of(sizes: &Dimensions, capacity: &Capacity) -> Result<Self, Error> {
        capacity.check_limits(sizes)?;
        let layout = Layout::new(sizes, LayerSizes::for_plan(sizes), capacity, ALIGNMENT);
        let workspace = Workspace::new(sizes, capacity, &layout);
        let bytes = |values: usize| F32 * values.next_multiple_of(ALIGNMENT);
        let chunk_logits = bytes(capacity.slice_tokens() * TABLE_ROWS.min(sizes.vocabulary));
        let stash = layout.stash_bytes();
        let rotary_tables: usize = sizes.rotated_sizes().map(|size| bytes(capacity.longest_row * size)).sum();
        let device = Footprint {
            activations: bytes(layout.activations_len()) - chunk_logits
                + stash.memory.next_multiple_of(ALIGNMENT_BYTES),
            logits: chunk_logits + bytes(workspace.logits),
            cache: F32 * layout.caches_len(),
            scratch: rotary_tables
                + bytes(workspace.dropped)
                + bytes(workspace.d_qkv)
                + bytes(workspace.query_statistics),
            disk: stash.disk,
            reads: layout.reads(),
        };
        // The host has the targets' log-probabilities, and lists of a few words for each token.
        let scratch = 64 * capacity.tokens
            + Routing::footprint(sizes, capacity)
            + 2 * Layout::footprint(sizes.layers)
            + 2 * TRANSFER_BYTES;
        Ok(Self { device, host: Footprint { activations: 0, logits: 0, cache: 0, scratch, disk: 0, ..device } })
    }
}
