//! The places that tensors have in a decoder, and a container with one entry for each.

use crate::Architecture;

/// A linear layer of a decoder layer.
///
/// Add a variant at the end, and to [`ALL`](Self::ALL): the order fixes that of a saved run's tensors, and the dropout masks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Projection {
    /// It gives attention's queries.
    Query,
    /// It gives attention's keys.
    Key,
    /// It gives attention's values.
    Value,
    /// It gives the queries, keys and values, side by side.
    QueryKeyValue,
    /// It takes attention's result back to the residual stream.
    Output,
    /// It gives the input of a gated MLP's activation function.
    Gate,
    /// It widens the MLP's input.
    Up,
    /// It takes the MLP's result back to the residual stream.
    Down,
}

impl Projection {
    /// Every projection, in the order of the forward pass.
    pub const ALL: &[Projection] =
        &[Self::Query, Self::Key, Self::Value, Self::QueryKeyValue, Self::Output, Self::Gate, Self::Up, Self::Down];
}

/// A tensor's place in a decoder layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LayerSlot {
    /// The weight of the norm before attention.
    AttentionNorm,
    /// The bias of the norm before attention.
    AttentionNormBias,
    /// The weight of the norm on each head's queries.
    QueryNorm,
    /// The weight of the norm on each head's keys.
    KeyNorm,
    /// The weight of the norm after attention.
    AttentionOutputNorm,
    /// The weight of the norm before the MLP.
    MlpNorm,
    /// The bias of the norm before the MLP.
    MlpNormBias,
    /// The weight of the norm after the MLP.
    MlpOutputNorm,
    /// A projection's weight.
    Weight(Projection),
    /// A projection's bias.
    Bias(Projection),
    /// A tensor that tightfit's decoder has no place for.
    Other,
}

/// The variants of [`LayerSlot`] that belong to norms.
const NORM_SLOTS: usize = 8;
const LAYER_SLOTS: usize = NORM_SLOTS + 2 * Projection::ALL.len();

impl LayerSlot {
    /// Its place in a [`Layer`], which is past the end for `Other`. Checkpoints store trained tensors in this order.
    fn index(self) -> usize {
        match self {
            Self::Other => LAYER_SLOTS,
            Self::AttentionNorm => 0,
            Self::AttentionNormBias => 1,
            Self::QueryNorm => 2,
            Self::KeyNorm => 3,
            Self::AttentionOutputNorm => 4,
            Self::MlpNorm => 5,
            Self::MlpNormBias => 6,
            Self::MlpOutputNorm => 7,
            Self::Weight(projection) => NORM_SLOTS + 2 * projection as usize,
            Self::Bias(projection) => NORM_SLOTS + 2 * projection as usize + 1,
        }
    }
}

/// A tensor's place in a decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Slot {
    /// The table of token vectors.
    Embedding,
    /// The table of position vectors.
    Positions,
    /// A place in the layer with this index.
    Layer(usize, LayerSlot),
    /// The norm before the head.
    FinalNorm,
    /// The bias of the norm before the head.
    FinalNormBias,
    /// The output matrix, unless it is tied to the embedding.
    Head,
    /// A tensor outside the layers that tightfit's decoder has no place for.
    Other,
}

impl Slot {
    /// The same place in another layer.
    pub(crate) fn in_layer(self, layer: usize) -> Self {
        if let Self::Layer(_, slot) = self { Self::Layer(layer, slot) } else { self }
    }
}

/// A value for some of a layer's slots.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer<T>([Option<T>; LAYER_SLOTS]);

impl<T> Default for Layer<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T> Layer<T> {
    /// The value at `slot`.
    pub fn get(&self, slot: LayerSlot) -> Option<&T> {
        self.0.get(slot.index())?.as_ref()
    }

    /// The value at `slot`.
    pub fn get_mut(&mut self, slot: LayerSlot) -> Option<&mut T> {
        self.entry(slot)?.as_mut()
    }

    pub(crate) fn entry(&mut self, slot: LayerSlot) -> Option<&mut Option<T>> {
        self.0.get_mut(slot.index())
    }

    /// The values that are there.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten()
    }
}

/// The slots outside the layers. Checkpoints store trained tensors in this order, so it must not change.
const OUTER_SLOTS: [Slot; 5] = [Slot::Embedding, Slot::FinalNorm, Slot::Head, Slot::Positions, Slot::FinalNormBias];

fn outer_index(slot: Slot) -> Option<usize> {
    OUTER_SLOTS.iter().position(|&outer| outer == slot)
}

/// A value for some of a decoder's slots: weights, adapters or gradients.
#[derive(Clone, Debug, PartialEq)]
pub struct Slots<T> {
    outer: [Option<T>; OUTER_SLOTS.len()],
    layers: Vec<Layer<T>>,
}

impl<T> Slots<T> {
    /// The heap bytes of the container itself, for a model of this many layers.
    pub fn footprint(layers: usize) -> usize {
        layers * size_of::<Layer<T>>()
    }

    /// A container with every slot empty.
    pub fn new(architecture: &Architecture) -> Self {
        let layers = (0..architecture.dimensions().layers).map(|_| Layer::default()).collect();
        Self { outer: Default::default(), layers }
    }

    /// The value at `slot`.
    pub fn get(&self, slot: Slot) -> Option<&T> {
        match slot {
            Slot::Layer(layer, slot) => self.layers.get(layer)?.get(slot),
            _ => self.outer[outer_index(slot)?].as_ref(),
        }
    }

    /// The value at `slot`.
    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut T> {
        self.entry(slot)?.as_mut()
    }

    /// Fills a slot.
    ///
    /// # Panics
    /// If the decoder has no such slot.
    pub fn insert(&mut self, slot: Slot, value: T) {
        *self.entry(slot).expect("the slot exists") = Some(value);
    }

    /// Empties a slot.
    pub(crate) fn remove(&mut self, slot: Slot) {
        self.entry(slot).map(Option::take);
    }

    fn entry(&mut self, slot: Slot) -> Option<&mut Option<T>> {
        match slot {
            Slot::Layer(layer, slot) => self.layers.get_mut(layer)?.entry(slot),
            _ => Some(&mut self.outer[outer_index(slot)?]),
        }
    }

    /// Each layer's values.
    pub fn layers(&self) -> &[Layer<T>] {
        &self.layers
    }

    /// The values that are there in one layer.
    ///
    /// # Panics
    /// If the decoder has no such layer.
    pub fn in_layer_mut(&mut self, layer: usize) -> impl Iterator<Item = &mut T> {
        self.layers[layer].0.iter_mut().flatten()
    }

    /// Empties every slot.
    pub fn clear(&mut self) {
        self.outer = Default::default();
        self.layers.fill_with(Layer::default);
    }

    /// The values that are there, in a fixed order of slots.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.outer.iter().flatten().chain(self.layers.iter().flat_map(Layer::values))
    }

    /// The values that are there, in the same order as [`values`](Self::values).
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.outer.iter_mut().chain(self.layers.iter_mut().flat_map(|layer| &mut layer.0)).flatten()
    }
}
