//! llama.cpp's formats, in which each block of values has its scales and its codes together.

use serde::{Deserialize, Serialize};
use strum::Display;

/// The number of values that are decoded together. Every block is a whole number of these *runs*.
pub(crate) const RUN: usize = 32;

/// A type of block in a GGUF file. The rows of a tensor are whole blocks.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(non_camel_case_types, reason = "these are llama.cpp's names")]
#[non_exhaustive]
pub enum BlockType {
    /// 32 values of 4 bits, with a scale.
    Q4_0,
    /// 32 values of 4 bits, with a scale and an offset.
    Q4_1,
    /// 32 values of 5 bits, with a scale.
    Q5_0,
    /// 32 values of 5 bits, with a scale and an offset.
    Q5_1,
    /// 32 values of 8 bits, with a scale.
    Q8_0,
    /// 256 values of 4 bits. Each 32 have a scale and an offset of 6 bits.
    Q4_K,
    /// 256 values of 5 bits. Each 32 have a scale and an offset of 6 bits.
    Q5_K,
    /// 256 values of 6 bits. Each 16 have a scale of 8 bits.
    Q6_K,
    /// 32 values of 4 bits, with a scale. The levels lie closer together near zero.
    IQ4_NL,
}

impl BlockType {
    /// Every type.
    pub const ALL: &[Self] =
        &[Self::Q4_0, Self::Q4_1, Self::Q5_0, Self::Q5_1, Self::Q8_0, Self::Q4_K, Self::Q5_K, Self::Q6_K, Self::IQ4_NL];

    /// The number of values in a block.
    #[inline(always)]
    pub const fn values(self) -> usize {
        if matches!(self, Self::Q4_K | Self::Q5_K | Self::Q6_K) { 256 } else { RUN }
    }

    /// The bytes of a block.
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        match self {
            Self::Q4_0 | Self::IQ4_NL => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
        }
    }
}

/// How a tensor lies in llama.cpp's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Blocks {
    block_type: BlockType,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    head_order: Option<HeadOrder>,
}

/// A row is some `groups` of `group_heads` heads each. It is stored with the first head of every group, then the second
/// of each, and so on.
///
/// llama.cpp reorders some weights' columns so. A block may span two heads, so its bytes cannot be put back in order.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HeadOrder {
    pub groups: u16,
    pub group_heads: u16,
    /// The values in a head, which are whole runs.
    pub head_size: u16,
}

impl Blocks {
    /// The type of its blocks.
    pub const fn block_type(self) -> BlockType {
        self.block_type
    }

    #[doc(hidden)]
    pub const fn head_order(self) -> Option<HeadOrder> {
        self.head_order
    }

    #[doc(hidden)]
    pub const fn with_head_order(self, order: HeadOrder) -> Self {
        Self { head_order: Some(order), ..self }
    }

    /// Whether it can hold rows of this length.
    pub(crate) fn holds(self, columns: usize) -> bool {
        let is_whole_row = |HeadOrder { groups, group_heads, head_size }| {
            let [groups, group_heads, head_size] = [groups, group_heads, head_size].map(u64::from);
            head_size.is_multiple_of(RUN as u64) && groups * group_heads * head_size == columns as u64
        };
        columns.is_multiple_of(self.block_type.values()) && self.head_order.is_none_or(is_whole_row)
    }

    /// Where the run with this index in the tensor is stored.
    #[inline(always)]
    pub(crate) fn stored_run(self, run: usize) -> usize {
        let Some(order) = self.head_order else { return run };
        let [groups, group_heads] = [order.groups, order.group_heads].map(usize::from);
        let head_runs = usize::from(order.head_size) / RUN;
        let head = run / head_runs % (groups * group_heads);
        let stored_head = head % group_heads * groups + head / group_heads;
        run - head * head_runs + stored_head * head_runs
    }
}

impl From<BlockType> for Blocks {
    fn from(block_type: BlockType) -> Self {
        Self { block_type, head_order: None }
    }
}
