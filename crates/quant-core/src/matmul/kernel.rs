//! What the driver asks of an arithmetic.
//!
//! A product is `[rows, depth] · [depth, columns]`. Three kinds of piece are cut from it:
//!
//! - A *panel* is some columns of the right operand, for a stretch of the depth.
//! - A *band* is some rows of the left operand, for the same stretch.
//! - A *tile* is the piece of the output whose sums fit in the registers.

use bytemuck::Pod;
use ndarray::{ArrayView2, ArrayViewMut2};

use super::Matrix;
use super::store::Epilogue;
use crate::pages::CACHE_LINE;
use crate::simd::{LANES, Line};

/// The rows of a tile, in every kernel.
pub(super) const TILE_ROWS: usize = 6;
/// The depth of a panel and of a band. The output is updated once for each such stretch, so this sets the order of the
/// sums.
pub(super) const PANEL_DEPTH: usize = 256;

/// Sixteen rows of [`PANEL_DEPTH`] floats, which a kernel may overwrite while it packs an operand.
pub(super) type Spare = [[Line; LANES]; PANEL_DEPTH / LANES];

/// One arithmetic on one instruction set.
///
/// A value of the type proves that the CPU has the instructions. The driver is compiled without them, so each method
/// enables them itself. The driver never passes an empty piece, or one that is larger than [`SIZES`](Self::SIZES).
///
/// Operands arrive as f32 or as packed tensors, and the output is f32. A narrower arithmetic rounds the operands as it
/// packs them. A row's result never depends on the other rows of its band.
pub(super) trait Kernel: Copy {
    /// What the buffer for a packed band holds. Its alignment is at most 64 bytes.
    type BandElement: Pod;
    /// A band that is ready to be multiplied. It may borrow the left operand, if that needs no packing.
    type Band<'a>: Copy;

    /// The sizes of the pieces that the kernel takes. They are the same on every instruction set, so that a plan holds
    /// on any machine.
    const SIZES: Sizes;

    /// Packs `rhs`, which is `[depth, columns]`, into `panel`.
    fn pack_panel(self, rhs: Matrix<'_>, panel: &mut [Line], spare: &mut Spare);

    /// Packs `lhs`, which is `[rows, depth]`.
    fn pack_band<'a>(
        self,
        lhs: ArrayView2<'a, f32>,
        buffer: &'a mut [Self::BandElement],
        spare: &mut Spare,
    ) -> Self::Band<'a>;

    /// Multiplies a band by a panel, a tile at a time, into `out`, which is `[rows, columns]`.
    fn multiply_band(self, band: Self::Band<'_>, panel: &[Line], out: ArrayViewMut2<'_, f32>, epilogue: Epilogue);
}

/// The sizes of a kernel's pieces. Those at the edges of a product are smaller.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub kept: Kept,
    /// The rows of a band, which should be a whole number of tiles.
    pub band_rows: usize,
    /// The columns of a panel.
    pub panel_columns: usize,
    /// The most columns in one thread's task.
    pub block_columns: usize,
    /// The bytes of a packed panel, which are whole cache lines.
    pub panel_bytes: usize,
    /// The bytes of a packed band.
    pub band_bytes: usize,
}

/// The piece that is packed once and stays in the second-level cache, while all pieces of the other kind pass it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kept {
    /// This suits a kernel that reads the left operand where it lies.
    Panel,
    /// This suits a kernel that has to round both operands. With a band of all the rows, it rounds each only once.
    Band,
}

impl Sizes {
    /// The scratch that the kernel needs on one thread.
    pub const fn scratch_bytes(self) -> usize {
        assert!(self.panel_bytes.is_multiple_of(CACHE_LINE));
        size_of::<Spare>() + self.panel_bytes + self.band_bytes
    }
}

/// One thread's scratch, in the types of a kernel. It holds whatever an earlier product left there.
pub(super) struct Buffers<'a, K: Kernel> {
    pub spare: &'a mut Spare,
    pub panel: &'a mut [Line],
    pub band: &'a mut [K::BandElement],
}

impl<'a, K: Kernel> Buffers<'a, K> {
    /// Cuts the buffers from `scratch`, which starts on a cache line.
    pub fn new(scratch: &'a mut [Line]) -> Self {
        let scratch: &mut [u8] = bytemuck::cast_slice_mut(scratch);
        let (spare, rest) = scratch.split_at_mut(size_of::<Spare>());
        let (panel, rest) = rest.split_at_mut(K::SIZES.panel_bytes);
        Self {
            spare: bytemuck::from_bytes_mut(spare),
            panel: bytemuck::cast_slice_mut(panel),
            band: bytemuck::cast_slice_mut(&mut rest[..K::SIZES.band_bytes]),
        }
    }
}
