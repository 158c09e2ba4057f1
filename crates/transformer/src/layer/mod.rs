//! One decoder layer, run as its [`LayerSpec`] says.
//!
//! Every mixer has three parts: projections of its input, the mixing itself, and the way back to the residual stream. The
//! mixing works on all of a batch's tokens at once. Everything else works on one slice of them after another.

mod attention;
mod backward;
mod experts;
mod forward;
mod mlp;
mod own_input;
mod recurrent;
mod shared_keys;
mod tape;

use tightfit_model::internal::{LayerSpec, NormSpec};

use crate::layout::{LayerCache, LayerStash, Position, Work};
use crate::memory::Memory;
use crate::{Batch, Capacity, Error, Ops, Outputs, Pass, View, pieces};

/// One layer of a [`Pass`], with its weights fetched.
#[derive(Debug)]
pub struct Layer<'a, D: Ops> {
    device: &'a mut D,
    memory: &'a Memory<D::Buffer>,
    index: usize,
    spec: &'a LayerSpec,
    batch: &'a Batch,
    cache: LayerCache<D::Buffer>,
    /// What it has in the stash, if a backward pass will go through it.
    stash: Option<&'a LayerStash>,
    outputs: Outputs,
    /// The rows of every token, which the mixing works on.
    all_tokens: TokenRows<'a, D::Buffer>,
    /// The rows of the tokens that go on after it. If those are only the targets, they are moved to the front.
    output_tokens: TokenRows<'a, D::Buffer>,
}

/// The rows that some tokens have in the layer's matrices.
#[derive(Clone, Copy, Debug)]
struct TokenRows<'a, B> {
    work: Work<B>,
    /// Where they start in the stash's matrices.
    position: Position,
    /// The tokens' dropout keys, if the batch has dropout.
    dropout_keys: Option<&'a [u64]>,
    /// The number of tokens that the adapters have room for. For the targets it is that of all tokens at the same
    /// position, so that every adapter of a layer divides the room alike.
    room: usize,
}

impl<'a, B: Copy> TokenRows<'a, B> {
    fn new<D: Ops<Buffer = B>>(pass: &Pass<'a, D>, layer: usize, which: Outputs) -> Self {
        let batch = pass.batch;
        let dropout_keys = match which {
            _ if batch.dropout_keys.is_empty() => None,
            Outputs::AllTokens => Some(batch.dropout_keys.as_slice()),
            Outputs::Targets => Some(batch.target_dropout_keys.as_slice()),
        };
        let work = pass.memory.layout.work(pass.memory.buffers.activations, layer, which.count(batch));
        Self { work, position: pass.position, dropout_keys, room: batch.tokens() }
    }

    /// One slice of the tokens after another.
    fn slices(self, capacity: &'a Capacity) -> impl Iterator<Item = Self> {
        let tokens = self.work.stream.rows;
        pieces(tokens, capacity.slice).map(move |slice| Self {
            work: self.work.of_tokens(slice.clone()),
            position: self.position.after(slice.start, capacity),
            room: (self.room - slice.start).min(capacity.slice),
            dropout_keys: self.dropout_keys.map(|keys| &keys[slice]),
        })
    }
}

/// A matrix, cut into `N` of the same width.
fn side_by_side<B: Copy, const N: usize>(matrix: View<B>) -> [View<B>; N] {
    let width = matrix.columns / N;
    std::array::from_fn(|index| matrix.slice_columns(index * width..(index + 1) * width))
}

impl<'a, D: Ops> Layer<'a, D> {
    pub(crate) fn new(pass: &'a mut Pass<'_, D>, index: usize, outputs: Outputs) -> Self {
        let memory = pass.memory;
        Self {
            all_tokens: TokenRows::new(pass, index, Outputs::AllTokens),
            output_tokens: TokenRows::new(pass, index, outputs),
            device: pass.device,
            memory,
            index,
            spec: &pass.architecture.layers()[index],
            batch: pass.batch,
            cache: memory.layout.cache(memory.buffers.caches, index),
            stash: memory.layout.stash(index),
            outputs,
        }
    }

    /// Puts a slice's residual stream in `normed`, through any norm.
    fn normalize_stream(&mut self, norm: Option<NormSpec>, work: &Work<D::Buffer>) -> Result<(), Error> {
        match norm {
            Some(norm) => self.device.norm(&norm, work.stream, work.normed)?, // [slice, hidden]
            None => self.device.copy(work.stream, work.normed),
        }
        Ok(())
    }

    /// Copies the columns of `fused` to some matrices of the same width.
    fn split<const N: usize>(&mut self, fused: View<D::Buffer>, parts: [View<D::Buffer>; N]) {
        for (columns, part) in side_by_side::<_, N>(fused).into_iter().zip(parts) {
            self.device.copy(columns, part);
        }
    }

    /// The reverse of [`split`](Self::split).
    fn join<const N: usize>(&mut self, parts: [View<D::Buffer>; N], fused: View<D::Buffer>) {
        for (part, columns) in parts.into_iter().zip(side_by_side::<_, N>(fused)) {
            self.device.copy(part, columns);
        }
    }
}
