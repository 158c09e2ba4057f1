//! One decoder layer, run as its [`LayerSpec`] says.
//!
//! Attention works on all of a batch's tokens at once. Everything else works on one slice of them after another.

mod backward;
mod forward;
mod tape;

use tightfit_model::internal::{AttentionSpec, LayerSpec};

use crate::layout::{LayerStash, Position, Work};
use crate::memory::Memory;
use crate::{Attention, Batch, Cache, Capacity, Ops, Outputs, Pass, Rotation, View};

/// One layer of a [`Pass`], with its weights fetched.
#[derive(Debug)]
pub struct Layer<'a, D: Ops> {
    device: &'a mut D,
    memory: &'a Memory<D::Buffer>,
    spec: &'a LayerSpec,
    batch: &'a Batch,
    cache: Cache<D::Buffer>,
    /// What it has in the stash, if a backward pass will go through it.
    stash: Option<&'a LayerStash>,
    outputs: Outputs,
    /// The rows of every token, which attention works on.
    all_tokens: TokenRows<'a, D::Buffer>,
    /// The rows of the tokens that go on after attention. If those are only the targets, they are moved to the front.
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
        (0..tokens).step_by(capacity.slice).map(move |first| {
            let slice = first..tokens.min(first + capacity.slice);
            Self {
                work: self.work.of_tokens(slice.clone()),
                position: self.position.after(first, capacity),
                dropout_keys: self.dropout_keys.map(|keys| &keys[slice]),
                room: (self.room - first).min(capacity.slice),
            }
        })
    }
}

/// The parts of a matrix whose rows are a token's queries, keys and values.
struct QkvColumns<B> {
    queries: View<B>,
    keys: View<B>,
    values: View<B>,
    queries_and_keys: View<B>,
    keys_and_values: View<B>,
}

impl<B: Copy> QkvColumns<B> {
    fn new(attention: &AttentionSpec, qkv: View<B>) -> Self {
        let keys_start = attention.query_width();
        let values_start = keys_start + attention.key_width();
        Self {
            queries: qkv.slice_columns(0..keys_start),
            keys: qkv.slice_columns(keys_start..values_start),
            values: qkv.slice_columns(values_start..qkv.columns),
            queries_and_keys: qkv.slice_columns(0..values_start),
            keys_and_values: qkv.slice_columns(keys_start..qkv.columns),
        }
    }
}

impl<'a, D: Ops> Layer<'a, D> {
    pub(crate) fn new(pass: &'a mut Pass<'_, D>, index: usize, outputs: Outputs) -> Self {
        let memory = pass.memory;
        Self {
            all_tokens: TokenRows::new(pass, index, Outputs::AllTokens),
            output_tokens: TokenRows::new(pass, index, outputs),
            device: pass.device,
            memory,
            spec: &pass.architecture.layers()[index],
            batch: pass.batch,
            cache: memory.layout.cache(memory.buffers.caches, index),
            stash: memory.layout.stash(index),
            outputs,
        }
    }

    /// The angles of the batch's tokens, if the layer has rotary positions.
    fn rotation(&self, attention: &AttentionSpec) -> Option<Rotation<'a, D::Buffer>> {
        let table = self.memory.rotary_table(attention.rope.as_ref()?);
        Some(Rotation { table, positions: &self.batch.positions })
    }

    fn attention_shape(&self, attention: &AttentionSpec) -> Attention<'a> {
        Attention {
            rows: &self.batch.rows,
            tokens_to_cache: self.batch.tokens_to_cache,
            head_size: attention.head_size,
            group: attention.heads / attention.kv_heads,
            scale: attention.scale,
            window: attention.window.unwrap_or(usize::MAX),
        }
    }
}
