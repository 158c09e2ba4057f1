//! The places that tensors have in a decoder, and a container with one entry for each.

use crate::Architecture;

/// A linear layer of a decoder layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Projection {
    Query,
    Key,
    Value,
    /// Those three in one matrix.
    QueryKeyValue,
    Output,
    Gate,
    Up,
    Down,
}

impl Projection {
    /// In the order of the forward pass.
    pub const ALL: &[Projection] =
        &[Self::Query, Self::Key, Self::Value, Self::QueryKeyValue, Self::Output, Self::Gate, Self::Up, Self::Down];

    /// Whether it is in the layer's second half, rather than in attention.
    pub fn is_in_mlp(self) -> bool {
        matches!(self, Self::Gate | Self::Up | Self::Down)
    }
}

/// A tensor's place in a decoder layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum LayerSlot {
    AttentionNorm,
    AttentionNormBias,
    QueryNorm,
    KeyNorm,
    AttentionOutputNorm,
    MlpNorm,
    MlpNormBias,
    MlpOutputNorm,
    Weight(Projection),
    Bias(Projection),
    /// A tensor that tightfit's decoder has no place for.
    Other,
}

const LAYER_SLOTS: usize = 8 + 2 * Projection::ALL.len();

impl LayerSlot {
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
            Self::Weight(projection) => 8 + 2 * projection as usize,
            Self::Bias(projection) => 9 + 2 * projection as usize,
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
    /// In the layer with this index.
    Layer(usize, LayerSlot),
    /// The norm before the head.
    FinalNorm,
    /// That norm's bias.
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

/// A value for some of a decoder's slots: weights, adapters or gradients.
#[derive(Clone, Debug, PartialEq)]
pub struct Slots<T> {
    outer: [Option<T>; 5],
    layers: Vec<Layer<T>>,
}

impl<T> Slots<T> {
    /// Heap bytes of the container itself, for a model of this many layers.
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
            Slot::Embedding => self.outer[0].as_ref(),
            Slot::FinalNorm => self.outer[1].as_ref(),
            Slot::Head => self.outer[2].as_ref(),
            Slot::Positions => self.outer[3].as_ref(),
            Slot::FinalNormBias => self.outer[4].as_ref(),
            Slot::Layer(layer, slot) => self.layers.get(layer)?.get(slot),
            Slot::Other => None,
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

    fn entry(&mut self, slot: Slot) -> Option<&mut Option<T>> {
        Some(match slot {
            Slot::Embedding => &mut self.outer[0],
            Slot::FinalNorm => &mut self.outer[1],
            Slot::Head => &mut self.outer[2],
            Slot::Positions => &mut self.outer[3],
            Slot::FinalNormBias => &mut self.outer[4],
            Slot::Layer(layer, slot) => self.layers.get_mut(layer)?.entry(slot)?,
            Slot::Other => return None,
        })
    }

    /// Each layer's values.
    pub fn layers(&self) -> &[Layer<T>] {
        &self.layers
    }

    /// The values that are there, in a fixed order of slots.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.outer.iter().flatten().chain(self.layers.iter().flat_map(Layer::values))
    }

    /// In the same order as [`values`](Self::values).
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.outer.iter_mut().chain(self.layers.iter_mut().flat_map(|layer| &mut layer.0)).flatten()
    }
}
