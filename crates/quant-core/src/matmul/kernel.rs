//! What the driver asks of an arithmetic.
//!
//! A product is `[rows, depth] · [depth, columns]`. Three kinds of piece are cut from it:
//!
//! - A *panel* is a piece of the right operand. It is packed once, and stays in the cache while every row passes.
//! - A *band* is some rows of the left operand, as deep as the panel.
//! - A *tile* is the piece of the output whose sums fit in the registers.

use bytemuck::Pod;
use ndarray::{ArrayView2, ArrayViewMut2};

use super::Matrix;
use crate::pages::CACHE_LINE;

/// One arithmetic on one instruction set.
///
/// A value of the type proves that the CPU has the instructions. The driver is compiled without them, so each method
/// enables them itself. The driver never passes an empty piece, or one that is larger than [`SIZES`](Self::SIZES).
///
/// Operands arrive as f32 or as packed tensors, and the output is f32. A narrower arithmetic rounds the operands as it
/// packs them, and keeps any scales in its elements, beside the values.
pub(super) trait Kernel: Copy {
    /// What a packed panel holds. Its alignment is at most 64 bytes.
    type PanelElement: Pod;
    /// What the buffer for a packed band holds. Its alignment is at most 64 bytes.
    type BandElement: Pod;
    /// A band that is ready to be multiplied. It may borrow the left operand, if that needs no packing.
    type Band<'a>;

    /// The sizes of the pieces that the kernel takes.
    const SIZES: Sizes;

    /// The scratch that one thread needs for a product of `shape`. The driver lends exactly this much.
    fn footprint(shape: Shape) -> Footprint;

    /// Packs `rhs`, which is `[depth, columns]`, into the panel's buffer. It may overwrite the band's buffer too.
    fn pack_panel(self, rhs: Matrix<'_>, buffers: &mut Buffers<'_, Self>);

    /// Packs `lhs`, which is `[rows, depth]`.
    fn pack_band<'a>(self, lhs: ArrayView2<'a, f32>, buffer: &'a mut [Self::BandElement]) -> Self::Band<'a>;

    /// Multiplies a band by a panel, a tile at a time, into `out`, which is `[rows, columns]`.
    fn multiply_band(
        self,
        band: Self::Band<'_>,
        panel: &[Self::PanelElement],
        out: ArrayViewMut2<'_, f32>,
        epilogue: Epilogue,
    );

    /// Multiplies `lhs` by `rhs` without packing a panel, for so few rows that a panel would not repay its cost. It
    /// may use both buffers as it likes.
    fn multiply_few_rows(
        self,
        lhs: ArrayView2<'_, f32>,
        rhs: Matrix<'_>,
        out: ArrayViewMut2<'_, f32>,
        epilogue: Epilogue,
        buffers: &mut Buffers<'_, Self>,
    );
}

/// The shape of a product: `[rows, depth] · [depth, columns]`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

impl Shape {
    /// The shape whose footprint covers that of every other.
    pub const LARGEST: Self = Self { rows: usize::MAX, depth: usize::MAX, columns: usize::MAX };
}

/// The sizes of a kernel's pieces. Those at the edges of a product are smaller.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// The rows of a tile. The output is divided among threads between tiles, where it can be.
    pub tile_rows: usize,
    /// The columns of the narrowest tile that wastes no work.
    pub tile_columns: usize,
    /// The rows of a band, which should be a whole number of tiles.
    pub band_rows: usize,
    /// The depth of a panel and of a band. The output is updated once for each such stretch, so this sets the order
    /// of the sums.
    pub panel_depth: usize,
    /// The columns of a panel.
    pub panel_columns: usize,
    pub few_rows: FewRows,
}

/// The sizes of the pieces that [`Kernel::multiply_few_rows`] takes. They are as wide as a panel.
#[derive(Clone, Copy, Debug)]
pub(super) struct FewRows {
    /// The most rows that a product on this path has.
    pub limit: usize,
    /// The rows of a piece.
    pub rows: usize,
    /// The depth of a piece of several rows.
    pub depth: usize,
    /// The depth of a piece of one row.
    pub single_row_depth: usize,
}

/// The scratch that a kernel needs on one thread. Each buffer is a whole number of its elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Footprint {
    pub panel_bytes: usize,
    pub band_bytes: usize,
}

impl Footprint {
    /// The band's buffer follows the panel's, on a cache line of its own.
    const fn band_offset(self) -> usize {
        self.panel_bytes.next_multiple_of(CACHE_LINE)
    }

    /// The bytes of both buffers together.
    pub const fn bytes(self) -> usize {
        self.band_offset() + self.band_bytes
    }
}

/// One thread's scratch, in the types of a kernel. It holds whatever an earlier product left there.
pub(super) struct Buffers<'a, K: Kernel> {
    pub panel: &'a mut [K::PanelElement],
    pub band: &'a mut [K::BandElement],
}

impl<'a, K: Kernel> Buffers<'a, K> {
    /// Cuts the buffers for a product of `shape` from `scratch`, which starts on a cache line.
    pub fn new(scratch: &'a mut [u8], shape: Shape) -> Self {
        let footprint = K::footprint(shape);
        let (panel, band) = scratch.split_at_mut(footprint.band_offset());
        Self {
            panel: bytemuck::cast_slice_mut(&mut panel[..footprint.panel_bytes]),
            band: bytemuck::cast_slice_mut(&mut band[..footprint.band_bytes]),
        }
    }
}

/// How a finished sum reaches the output.
#[derive(Clone, Copy, Debug)]
pub(super) struct Epilogue {
    /// The sum is multiplied by this.
    pub scale: f32,
    /// Whether the sum is added to the output. If not, it replaces the output.
    pub add: bool,
}

impl Epilogue {
    /// Puts one finished `sum` into its place in the output.
    #[inline(always)]
    pub fn store(self, sum: f32, out: &mut f32) {
        *out = if self.add { *out + sum * self.scale } else { sum * self.scale };
    }
}
