//! Where a packed tensor lies on the GPU, and how a kernel is given it.
//!
//! Its codes are the same bytes as on the host, cut by rows into pieces that fit any adapter. All that decodes them lies
//! together in its *side*.

use std::ops::Range;

use bytemuck::cast_slice;
use tightfit_model::internal::TABLE_ROWS;
use tightfit_quant_core::internal::HeadOrder;
use tightfit_quant_core::{BlockType, Blocks, Error as TensorError, Format, PackedTensor, Part, Scheme, Symmetry};
use tightfit_transformer::internal::gpu_sizes::PAGE_BYTES;

use crate::Error;
use crate::context::{Call, Gpu, HeapPlan, Matrix, Region};

const WORD: usize = size_of::<u32>();
/// The values that a kernel decodes at a time.
const OCTET: usize = 8;
/// The bytes of the sixteen levels of a 4-bit code, which start a side.
const LEVEL_BYTES: usize = 16 * WORD;
/// The parts that follow them, each from a whole word on.
const SIDE_PARTS: [Part; 5] = [Part::Scales, Part::Offsets, Part::NestedScales, Part::NestedOffset, Part::NestedMap];

/// A matrix in any format.
#[derive(Clone, Debug)]
pub(crate) struct Packed {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    group_len: usize,
    /// The most rows that a kernel is given at a time. It is a power of two.
    slab_rows: usize,
    pieces: Vec<Region>,
    side: Region,
    /// The bytes of each of the [`SIDE_PARTS`] in the side.
    side_parts: [Range<usize>; SIDE_PARTS.len()],
}

impl Packed {
    /// Places a tensor in the regions that `take` gives for each length, of which the side's comes first. Its last axis
    /// makes the columns.
    pub fn new(format: Format, shape: &[usize], take: &mut dyn FnMut(usize) -> Region) -> Result<Self, Error> {
        let group_len = format.group_len(shape)?;
        let columns = shape.last().copied().unwrap_or(1);
        let len: usize = shape.iter().product();
        if len > u32::MAX as usize {
            let limit = format.footprint(&[u32::MAX as usize])?;
            return Err(Error::TooLarge { what: "a tensor", bytes: format.footprint(shape)?, limit });
        }
        let rows = len.checked_div(columns).unwrap_or(shape.iter().rev().skip(1).product());

        let mut end = if format.scheme().is_some() { LEVEL_BYTES } else { 0 };
        let mut side_parts: [Range<usize>; SIDE_PARTS.len()] = Default::default();
        for (bytes, part) in side_parts.iter_mut().zip(SIDE_PARTS) {
            let has_map = part == Part::NestedMap && format.scheme().is_some_and(Scheme::double_quant);
            let len = if has_map { size_of_val(Scheme::nested_levels()) } else { format.part_bytes(shape, part)? };
            *bytes = end..end + len;
            end = bytes.end.next_multiple_of(WORD);
        }
        let side = take(end);

        let rows_in_a_page = 8 * PAGE_BYTES / (columns * format.bits()).max(1);
        let slab_rows = 1 << rows_in_a_page.max(OCTET).ilog2();
        let mut packed = Self { format, rows, columns, group_len, slab_rows, pieces: Vec::new(), side, side_parts };
        for first in (0..rows).step_by(packed.piece_rows()) {
            let values = packed.piece_rows().min(rows - first) * columns;
            packed.pieces.push(take(packed.bytes(values)));
        }
        Ok(packed)
    }

    /// The lengths of the regions that [`new`](Self::new) takes, in order.
    pub fn region_lens(format: Format, shape: &[usize]) -> Result<Vec<usize>, Error> {
        let mut unallocated = HeapPlan::default();
        let packed = Self::new(format, shape, &mut |len| unallocated.take(len))?;
        Ok([packed.side].iter().chain(&packed.pieces).map(|region| region.len).collect())
    }

    /// The same codes, with a side of their own for another `format` of the same code.
    pub fn with_side_of(
        &self,
        format: Format,
        shape: &[usize],
        take: &mut dyn FnMut(usize) -> Region,
    ) -> Result<Self, Error> {
        let mut pieces = self.pieces.iter().copied();
        let mut is_side = true;
        Self::new(format, shape, &mut |len| match std::mem::take(&mut is_side) {
            true => take(len),
            false => pieces.next().expect("the codes are cut alike"),
        })
    }

    /// A piece has whole chunks of the vocabulary, and so whole spans of the optimizer too.
    fn piece_rows(&self) -> usize {
        self.slab_rows.max(TABLE_ROWS)
    }

    /// The bytes of this many codes.
    fn bytes(&self, values: usize) -> usize {
        self.format.code_bytes(values)
    }

    /// The rows of each piece, with its codes.
    pub fn pieces(&self) -> impl Iterator<Item = (Range<usize>, Region)> {
        let starts = (0..self.rows).step_by(self.piece_rows());
        starts.map(|first| first..self.rows.min(first + self.piece_rows())).zip(self.pieces.iter().copied())
    }

    /// The codes of some rows of one piece, which must start at a whole word.
    pub fn codes_of(&self, rows: Range<usize>) -> Region {
        let first = rows.start % self.piece_rows() * self.columns;
        let piece = self.pieces[rows.start / self.piece_rows()];
        piece.slice(self.bytes(first)..self.bytes(first + rows.len() * self.columns))
    }

    /// A region of it, by which its GPU can be recognised.
    pub fn any_region(&self) -> Region {
        self.side
    }

    /// Cuts some rows into those that a kernel can be given at once.
    pub fn slabs(&self, rows: Range<usize>) -> impl Iterator<Item = (Range<usize>, Slab)> {
        let aligned_start = rows.start - rows.start % self.slab_rows;
        (aligned_start..rows.end).step_by(self.slab_rows).map(move |start| {
            let rows = start.max(rows.start)..rows.end.min(start + self.slab_rows);
            let first_of_piece = start - start % self.piece_rows();
            let piece = Slab {
                format: self.format,
                rows: rows.end - first_of_piece,
                columns: self.columns,
                stride: self.columns,
                codes: self.pieces[start / self.piece_rows()],
                first_code: 0,
                first_position: first_of_piece * self.columns,
                group_len: self.group_len,
                side: self.side,
                side_words: self.side_parts.each_ref().map(|bytes| bytes.start / WORD),
            };
            let slab = piece.slice_rows(rows.start - first_of_piece..piece.rows);
            (rows, slab)
        })
    }

    /// Copies a tensor of the same format and shape to it.
    pub fn upload(&self, gpu: &mut Gpu, tensor: &PackedTensor<'_>) {
        self.upload_codes(gpu, tensor.part(Part::Codes));
        self.upload_side(gpu, tensor);
    }

    /// Copies `codes` to its first rows.
    pub fn upload_codes(&self, gpu: &mut Gpu, codes: &[u8]) {
        let piece_bytes = self.bytes(self.piece_rows() * self.columns).max(1);
        for (bytes, &piece) in codes.chunks(piece_bytes).zip(&self.pieces) {
            gpu.write(bytes, piece);
        }
    }

    /// Copies all of `tensor` but its codes.
    pub fn upload_side(&self, gpu: &mut Gpu, tensor: &PackedTensor<'_>) {
        let Some(scheme) = self.format.scheme() else { return };
        gpu.write(cast_slice(&scheme.levels()), self.side);
        for (part, place) in SIDE_PARTS.into_iter().zip(&self.side_parts) {
            let is_usual_map = part == Part::NestedMap && scheme.double_quant() && tensor.part(part).is_empty();
            let bytes = if is_usual_map { cast_slice(Scheme::nested_levels()) } else { tensor.part(part) };
            gpu.write(bytes, self.side.slice(place.clone()));
        }
    }

    /// Fills `out` with its codes.
    pub fn download_codes(&self, gpu: &mut Gpu, mut out: &mut [u8]) -> Result<(), Error> {
        for &piece in &self.pieces {
            gpu.read(piece, out.split_off_mut(..piece.len).expect("it has room for every piece"))?;
        }
        Ok(())
    }

    /// Copies it to the host as a tensor of `shape`, which is checked as one from a file would be.
    pub fn download(&self, gpu: &mut Gpu, shape: &[usize]) -> Result<PackedTensor<'static>, Error> {
        let mut codes = vec![0; self.bytes(self.rows * self.columns)];
        self.download_codes(gpu, &mut codes)?;
        let mut side = vec![0; self.side.len];
        gpu.read(self.side, &mut side)?;
        let mut parts = vec![(Part::Codes, codes)];
        for (part, place) in SIDE_PARTS.into_iter().zip(&self.side_parts) {
            let bytes = &side[place.clone()];
            if part != Part::NestedMap || bytes != cast_slice::<f32, u8>(Scheme::nested_levels()) {
                parts.push((part, bytes.to_vec()));
            }
        }
        Ok(PackedTensor::from_parts(shape, self.format, parts)?)
    }

    /// The rows of each piece of a tensor in f32, as a matrix.
    pub fn matrices(&self) -> impl Iterator<Item = (Range<usize>, Matrix)> {
        assert_eq!(self.format, Format::F32);
        self.pieces().map(|(rows, codes)| (rows.clone(), codes.matrix(rows.len(), self.columns)))
    }

    /// Some values of one piece of a tensor in f32, as one row.
    pub fn floats_at(&self, positions: Range<usize>) -> Matrix {
        let piece_len = self.piece_rows() * self.columns;
        let first = positions.start % piece_len;
        self.pieces[positions.start / piece_len].row().slice_columns(first..first + positions.len())
    }

    /// A tensor in f32 that has one piece, such as a bias, as a matrix.
    pub fn matrix(&self) -> Result<Matrix, TensorError> {
        match self.pieces[..] {
            [codes] if self.format == Format::F32 => Ok(codes.matrix(self.rows, self.columns)),
            _ => Err(TensorError::Unsupported { reason: "norms and biases must be in f32" }),
        }
    }
}

/// Rows of a packed matrix that one kernel can reach.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slab {
    format: Format,
    pub rows: usize,
    pub columns: usize,
    /// The number of values from one row to the next.
    stride: usize,
    codes: Region,
    /// The number of codes in `codes` before its first, which are fewer than fill a word. For blocks it counts bytes.
    first_code: usize,
    /// The number of values before its first in the whole tensor.
    first_position: usize,
    group_len: usize,
    side: Region,
    /// The word at which each of the [`SIDE_PARTS`] starts.
    side_words: [usize; SIDE_PARTS.len()],
}

impl From<Matrix> for Slab {
    fn from(matrix: Matrix) -> Self {
        let codes = Region::of(matrix);
        Self {
            format: Format::F32,
            rows: matrix.rows,
            columns: matrix.columns,
            stride: matrix.stride,
            codes,
            first_code: 0,
            first_position: 0,
            group_len: 1,
            side: codes.slice(0..0),
            side_words: Default::default(),
        }
    }
}

impl Slab {
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        let first = rows.start * self.stride;
        let len = rows.len().saturating_sub(1) * self.stride + self.columns;
        Self { rows: rows.len(), columns: self.columns, stride: self.stride, ..self.run(first..first + len) }
    }

    /// Some of its values in row-major order, as one row. They must start a block, if it has blocks.
    pub fn run(self, positions: Range<usize>) -> Self {
        let (bits, first, len) = match self.format.block_type() {
            Some(_) => (8, self.format.code_bytes(positions.start), self.format.code_bytes(positions.len())),
            None => (self.format.bits(), positions.start, positions.len()),
        };
        let codes_in_a_word = 32 / bits;
        let first = self.first_code + first;
        Self {
            rows: 1,
            columns: positions.len(),
            stride: positions.len(),
            codes: self.codes.slice(first / codes_in_a_word * WORD..((first + len) * bits).div_ceil(8)),
            first_code: first % codes_in_a_word,
            first_position: self.first_position + positions.start,
            ..self
        }
    }

    /// Gives a call the constants that `gguf.wgsl` reads.
    fn add_blocks_to(self, call: Call) -> Call {
        let blocks = if let Format::Blocks(blocks) = self.format { Some(blocks) } else { None };
        let block_type = self.format.block_type();
        let is = |types: &[BlockType]| block_type.is_some_and(|own| types.contains(&own));
        let order =
            blocks.and_then(Blocks::head_order).unwrap_or(HeadOrder { groups: 1, group_heads: 1, head_size: 1 });
        let level_bits = match block_type {
            Some(BlockType::Q5_0 | BlockType::Q5_1 | BlockType::Q5_K) => 5u32,
            Some(BlockType::Q6_K) => 6,
            Some(BlockType::Q8_0) => 8,
            _ => 4,
        };
        call.constant("HAS_BLOCKS", blocks.is_some())
            .constant("BLOCK_VALUES", block_type.map_or(1, BlockType::values))
            .constant("BLOCK_BYTES", block_type.map_or(1, BlockType::bytes))
            .constant("LEVEL_BITS", level_bits)
            .constant("BLOCK_HAS_OFFSET", is(&[BlockType::Q4_1, BlockType::Q5_1]))
            .constant("HAS_UNEVEN_LEVELS", is(&[BlockType::IQ4_NL]))
            .constant("HEAD_GROUPS", u32::from(order.groups))
            .constant("GROUP_HEADS", u32::from(order.group_heads))
            .constant("HEAD_VALUES", u32::from(order.head_size))
    }

    /// Gives a call what `packed.wgsl` reads.
    pub fn add_to(self, call: Call) -> Call {
        let scheme = self.format.scheme();
        let symmetry = scheme.map(Scheme::symmetry);
        // Each octet of a row then fills whole words, and lies in one group.
        let is_aligned =
            self.columns.is_multiple_of(OCTET) && (scheme.is_none() || self.group_len.is_multiple_of(OCTET));
        let [scales, offsets, nested_scales, nested_offset, nested_map] = self.side_words;
        let has_blocks = self.format.block_type().is_some();
        self.add_blocks_to(call)
            .constant("CODE_BITS", if has_blocks { 32 } else { self.format.bits() })
            .constant("IS_BF16", self.format == Format::Bf16)
            .constant("HAS_ZERO_POINT", symmetry == Some(Symmetry::ZeroPoint))
            .constant("IS_AFFINE", symmetry == Some(Symmetry::Affine))
            .constant("IS_DOUBLE_QUANTIZED", scheme.is_some_and(Scheme::double_quant))
            .constant("IS_ALIGNED", is_aligned && !has_blocks)
            .words("codes", self.codes)
            .words("side", self.side)
            .number("weight_rows", self.rows)
            .number("weight_columns", self.columns)
            .number("weight_stride", self.stride)
            .number("first_code", self.first_code)
            .number("first_position", self.first_position)
            .number("group_len", self.group_len)
            .number("scales", scales)
            .number("offsets", offsets)
            .number("nested_scales", nested_scales)
            .number("nested_offset", nested_offset)
            .number("nested_map", nested_map)
    }
}
