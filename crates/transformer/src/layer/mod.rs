//! One decoder layer. Every family is this one layer, with the parts that it has weights for.

mod backward;
mod forward;

use tightfit_lora::Adapter;
use tightfit_model::{Architecture, Layer, LayerSlot, Projection, Slot, Tensor};
use tightfit_quant_core::Random;
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayViewMut2, Axis};

pub(crate) use backward::norm_backward;

use crate::buffers::{Buffer, Tape, Work};
use crate::ops::Cpu;
use crate::ops::attention::{Attention, Cache};
use crate::ops::linear::Linear;
use crate::ops::norm::Norm;
use crate::ops::rope::RopeTable;
use crate::{Batch, Error};

/// A layer's parameters, for one batch.
#[derive(Clone, Copy)]
pub(crate) struct LayerPass<'a> {
    pub architecture: &'a Architecture,
    pub index: usize,
    pub weights: &'a Layer<Tensor>,
    pub adapters: &'a Layer<Adapter>,
    pub rope: Option<&'a RopeTable>,
    pub batch: &'a Batch,
    /// Whether only the targets go on after attention, moved to the front. The others' outputs would not be used.
    pub narrows: bool,
}

/// What a layer reads and writes.
pub(crate) struct Memory<'a, 'cpu> {
    pub tape: Tape<Buffer<'a>>,
    /// What each adapter saves, in the order of the projections.
    pub saved: &'a mut [f32],
    pub cache: Cache<'a>,
    pub work: Work<Buffer<'a>>,
    pub cpu: &'a mut Cpu<'cpu>,
}

impl<'cpu> Memory<'_, 'cpu> {
    /// The same memory for the first `tokens` alone.
    fn first(&mut self, tokens: usize) -> Memory<'_, 'cpu> {
        let cache = Cache { values: self.cache.values.view_mut(), gradient: self.cache.gradient.view_mut() };
        Memory { tape: self.tape.first(tokens), saved: self.saved, cache, work: self.work.first(tokens), cpu: self.cpu }
    }
}

/// The norm whose weight, of `width` values, belongs in `slot`.
pub(crate) fn norm<'a>(
    architecture: &Architecture,
    (slot, width): (Slot, usize),
    [weight, bias]: [Option<&'a Tensor>; 2],
) -> Result<Norm<'a>, Error> {
    let [weight, bias] = [weight, bias].map(|vector| vector?.floats().filter(|values| values.len() == width));
    let (maths, weight) = (architecture.maths(), weight.ok_or(Error::Missing { what: "norm weight", slot })?);
    Ok(Norm { kind: maths.norm, weight, bias, epsilon: maths.epsilon })
}

fn bias_of(norm: LayerSlot) -> LayerSlot {
    match norm {
        LayerSlot::AttentionNorm => LayerSlot::AttentionNormBias,
        LayerSlot::MlpNorm => LayerSlot::MlpNormBias,
        _ => LayerSlot::Other,
    }
}

/// The norm after the projection that ends a half of the layer.
fn output_norm(last: Projection) -> LayerSlot {
    if last.is_in_mlp() { LayerSlot::MlpOutputNorm } else { LayerSlot::AttentionOutputNorm }
}

impl<'a> LayerPass<'a> {
    fn slot(&self, slot: LayerSlot) -> Slot {
        Slot::Layer(self.index, slot)
    }

    /// The tokens that go on after attention.
    fn kept(&self) -> usize {
        if self.narrows { self.batch.targets.len() } else { self.batch.tokens() }
    }

    fn is_fused(&self) -> bool {
        self.weights.get(LayerSlot::Weight(Projection::QueryKeyValue)).is_some()
    }

    fn norm(&self, slot: LayerSlot) -> Result<Norm<'a>, Error> {
        let sizes = self.architecture.dimensions();
        let width =
            if matches!(slot, LayerSlot::QueryNorm | LayerSlot::KeyNorm) { sizes.head_size } else { sizes.hidden };
        norm(self.architecture, (self.slot(slot), width), [slot, bias_of(slot)].map(|slot| self.weights.get(slot)))
    }

    /// The queries, the keys and the values.
    fn split<'b>(&self, qkv: &'b mut ArrayRef2<f32>) -> [ArrayViewMut2<'b, f32>; 3] {
        let sizes = self.architecture.dimensions();
        let (queries, rest) = qkv.view_mut().split_at(Axis(1), sizes.heads * sizes.head_size);
        let (keys, values) = rest.split_at(Axis(1), sizes.kv_heads * sizes.head_size);
        [queries, keys, values]
    }

    /// Turns the queries and keys by their positions, or with a `direction` of -1 their gradients back.
    fn rotate(&self, qkv: &mut ArrayRef2<f32>, direction: f32) {
        let sizes = self.architecture.dimensions();
        let mut heads = qkv.view_mut().split_at(Axis(1), (sizes.heads + sizes.kv_heads) * sizes.head_size).0;
        self.rope.iter().for_each(|rope| rope.rotate(&mut heads, &self.batch.positions, direction));
    }

    fn attention(&self) -> Attention<'a> {
        let sizes = self.architecture.dimensions();
        Attention {
            rows: &self.batch.rows,
            remembered: self.batch.remembered,
            head_size: sizes.head_size,
            group: sizes.heads / sizes.kv_heads,
            scale: self.architecture.maths().attention_scale,
            window: self.architecture.window(self.index).unwrap_or(usize::MAX),
        }
    }

    fn linear<'s>(&'s self, projection: Projection, saved: &'s mut [f32]) -> Result<Linear<'s>, Error> {
        let (slot, all) = (LayerSlot::Weight(projection), self.batch.tokens());
        let is_narrowed = self.narrows && (projection == Projection::Output || projection.is_in_mlp());
        let earlier = Projection::ALL.iter().take_while(|&&other| other != projection);
        let start =
            earlier.filter_map(|&other| self.adapters.get(LayerSlot::Weight(other))).map(|a| a.saved_len(all)).sum();
        let (tokens, keys) = (if is_narrowed { self.kept() } else { all }, &self.batch.mask_keys);
        let masks = || (Random::new(self.index as u64).fork(projection as u64), &keys[usize::from(is_narrowed)][..]);
        Ok(Linear {
            weight: self.weights.get(slot).ok_or(Error::Missing { what: "weight", slot: self.slot(slot) })?.matrix(),
            bias: self.weights.get(LayerSlot::Bias(projection)).and_then(Tensor::floats),
            adapter: self.adapters.get(slot).map(|adapter| (adapter, &mut saved[start..][..adapter.saved_len(tokens)])),
            masks: self
                .adapters
                .get(slot)
                .filter(|adapter| adapter.dropout() > 0.0 && !keys[0].is_empty())
                .map(|_| masks()),
        })
    }
}
