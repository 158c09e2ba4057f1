//! One decoder layer, run as its [`LayerSpec`] says.

mod backward;
mod forward;

use tightfit_model::Architecture;
use tightfit_model::internal::{AttentionSpec, LayerSpec, LinearSpec};
use tightfit_quant_core::Random;

use crate::layout::{Tape, Work};
use crate::memory::Memory;
use crate::{Attention, Batch, Cache, Dropout, Linear, Ops, Outputs, Rotation, View};

/// One layer of a [`Pass`](crate::Pass), with its weights fetched.
#[derive(Debug)]
pub struct Layer<'a, D: Ops> {
    device: &'a mut D,
    memory: &'a Memory<D::Buffer>,
    spec: &'a LayerSpec,
    batch: &'a Batch,
    cache: Cache<D::Buffer>,
    outputs: Outputs,
    /// The rows of every token, which attention works on.
    all_tokens: TokenRows<'a, D::Buffer>,
    /// The rows of the tokens that go on after attention. If those are only the targets, they are moved to the front.
    output_tokens: TokenRows<'a, D::Buffer>,
}

/// The rows that some tokens have in the layer's matrices.
#[derive(Clone, Copy, Debug)]
struct TokenRows<'a, B> {
    tape: Tape<B>,
    work: Work<B>,
    /// The tokens' dropout keys, if the batch has dropout.
    dropout_keys: Option<&'a [u64]>,
    /// The number of tokens that the tape has room for.
    room: usize,
}

impl<'a, B: Copy> TokenRows<'a, B> {
    fn new(memory: &Memory<B>, layer: usize, batch: &'a Batch, which: Outputs) -> Self {
        let tokens = match which {
            Outputs::AllTokens => batch.tokens(),
            Outputs::Targets => batch.targets.len(),
        };
        let dropout_keys = match which {
            _ if batch.dropout_keys.is_empty() => None,
            Outputs::AllTokens => Some(batch.dropout_keys.as_slice()),
            Outputs::Targets => Some(batch.target_dropout_keys.as_slice()),
        };
        Self {
            tape: memory.layout.tape(memory.buffers.activations, layer, tokens),
            work: memory.layout.work(memory.buffers.activations, tokens),
            dropout_keys,
            room: memory.layout.room(),
        }
    }

    /// A linear layer over these tokens.
    fn linear(&self, spec: LinearSpec) -> Linear<'a, B> {
        let random = Random::new(spec.layer as u64).fork(spec.projection as u64);
        let dropout = self.dropout_keys.map(|keys| Dropout { random, keys });
        Linear { spec, saved: self.tape.adapters, saved_tokens: self.room, dropout }
    }
}

/// The parts of a matrix whose rows are a token's queries, keys and values.
struct QkvColumns<B> {
    queries: View<B>,
    keys: View<B>,
    values: View<B>,
    queries_and_keys: View<B>,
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
        }
    }
}

impl<'a, D: Ops> Layer<'a, D> {
    pub(crate) fn new(
        device: &'a mut D,
        memory: &'a Memory<D::Buffer>,
        architecture: &'a Architecture,
        index: usize,
        batch: &'a Batch,
        outputs: Outputs,
    ) -> Self {
        Self {
            device,
            memory,
            spec: &architecture.layers()[index],
            batch,
            cache: memory.layout.cache(memory.buffers.caches, index),
            outputs,
            all_tokens: TokenRows::new(memory, index, batch, Outputs::AllTokens),
            output_tokens: TokenRows::new(memory, index, batch, outputs),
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
