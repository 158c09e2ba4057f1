//! The places that tensors have in a decoder, and a container with one entry for each.

use crate::{Architecture, Outline};

/// A linear layer of a decoder layer.
///
/// Add a variant at the end, and to [`ALL`](Self::ALL), and only for a new family: the order fixes that of a saved run's tensors, and the dropout masks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Projection {
    /// It gives attention's queries.
    Query,
    /// It gives attention's keys.
    Key,
    /// It gives attention's values.
    Value,
    /// It gives the queries, keys and values side by side, or all three inputs of a short convolution.
    QueryKeyValue,
    /// It takes the mixer's result back to the residual stream.
    Output,
    /// It gives the input of a gated MLP's activation function.
    Gate,
    /// It widens the MLP's input.
    Up,
    /// It takes the MLP's result back to the residual stream.
    Down,
    /// It gives what [`Gate`](Self::Gate) and [`Up`](Self::Up) would, side by side.
    GateAndUp,
    /// It gives the gate on the delta rule's result.
    OutputGate,
    /// It gives how strongly each head of the delta rule writes.
    Strength,
    /// It gives how fast each head of the delta rule forgets.
    Decay,
    /// It gives each expert's score.
    Router,
    /// It gives the gate on the layer's own input.
    InputGate,
    /// It takes that gated input to the residual stream.
    InputOutput,
}

impl Projection {
    /// Every projection.
    pub const ALL: &[Projection] = &[
        Self::Query,
        Self::Key,
        Self::Value,
        Self::QueryKeyValue,
        Self::Output,
        Self::Gate,
        Self::Up,
        Self::Down,
        Self::GateAndUp,
        Self::OutputGate,
        Self::Strength,
        Self::Decay,
        Self::Router,
        Self::InputGate,
        Self::InputOutput,
    ];

    /// The projections of an expert.
    pub const OF_EXPERT: [Projection; 3] = [Self::Gate, Self::Up, Self::Down];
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
    /// The taps of a causal convolution, which are `[channels, 1, taps]`.
    Convolution,
    /// The logarithm of each head's rate of decay in the delta rule.
    LogRates,
    /// What is added to each head's [`Decay`](Projection::Decay).
    DecayBias,
    /// The weight of the norm on each head of the delta rule's result.
    ResultNorm,
    /// The weight of the norm after [`InputOutput`](Projection::InputOutput).
    InputNorm,
    /// The one value that the layer's whole output is multiplied by. It is never trained.
    OutputScale,
    /// The weight of one projection of the expert with this index.
    Expert(usize, Projection),
    /// A tensor that tightfit's decoder has no place for.
    Other,
}

/// The variants of [`LayerSlot`] that come before the projections'.
const NORM_SLOTS: usize = 8;
/// The index of the first that comes after them.
const RECURRENT_SLOTS: usize = NORM_SLOTS + 2 * Projection::ALL.len();
const LAYER_SLOTS: usize = RECURRENT_SLOTS + 6;

impl LayerSlot {
    /// Its place in a [`Layer`], which is past the end for `Other` and for experts. Checkpoints store trained tensors in this order.
    fn index(self) -> usize {
        match self {
            Self::Other | Self::Expert(..) => LAYER_SLOTS,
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
            Self::Convolution => RECURRENT_SLOTS,
            Self::LogRates => RECURRENT_SLOTS + 1,
            Self::DecayBias => RECURRENT_SLOTS + 2,
            Self::ResultNorm => RECURRENT_SLOTS + 3,
            Self::InputNorm => RECURRENT_SLOTS + 4,
            Self::OutputScale => RECURRENT_SLOTS + 5,
        }
    }

    /// The same place in the first expert, if it is in one.
    pub fn in_first_expert(self) -> Self {
        if let Self::Expert(_, projection) = self { Self::Expert(0, projection) } else { self }
    }
}

fn expert_matrix(projection: Projection) -> Option<usize> {
    Projection::OF_EXPERT.iter().position(|&own| own == projection)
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
    /// The table that has a vector for each layer in each token's row.
    LayerInputs,
    /// The projection of a token's vector whose result is added to that row.
    LayerInputProjection,
    /// The norm on each layer's part of that result.
    LayerInputNorm,
    /// A tensor outside the layers that tightfit's decoder has no place for.
    Other,
}

impl Slot {
    /// The same place in the first layer, and in the first expert.
    pub(crate) fn in_first_layer(self) -> Self {
        if let Self::Layer(_, slot) = self { Self::Layer(0, slot.in_first_expert()) } else { self }
    }

    /// The index of the layer that it is in.
    pub fn layer(self) -> Option<usize> {
        if let Self::Layer(layer, _) = self { Some(layer) } else { None }
    }

    /// The index of the expert that it is in, and which of its projections it is.
    pub fn expert(self) -> Option<(usize, Projection)> {
        if let Self::Layer(_, LayerSlot::Expert(expert, projection)) = self { Some((expert, projection)) } else { None }
    }

    /// Whether it is a matrix with a row for each token of the vocabulary.
    pub fn is_table(self) -> bool {
        matches!(self, Self::Embedding | Self::Head | Self::LayerInputs)
    }
}

/// A value for some of a layer's slots.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer<T> {
    own: [Option<T>; LAYER_SLOTS],
    /// For each of an expert's projections, the experts up to the last that has a value.
    experts: [Vec<Option<T>>; Projection::OF_EXPERT.len()],
}

impl<T> Default for Layer<T> {
    fn default() -> Self {
        Self { own: std::array::from_fn(|_| None), experts: Default::default() }
    }
}

impl<T> Layer<T> {
    /// The value at `slot`.
    pub fn get(&self, slot: LayerSlot) -> Option<&T> {
        match slot {
            LayerSlot::Expert(expert, projection) => self.experts[expert_matrix(projection)?].get(expert)?.as_ref(),
            _ => self.own.get(slot.index())?.as_ref(),
        }
    }

    pub(crate) fn entry(&mut self, slot: LayerSlot) -> Option<&mut Option<T>> {
        match slot {
            LayerSlot::Expert(expert, projection) => self.experts[expert_matrix(projection)?].get_mut(expert),
            _ => self.own.get_mut(slot.index()),
        }
    }

    /// The values that are there, with the experts' last.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.own_values().chain(self.expert_values())
    }

    /// The values that are there outside the experts.
    pub fn own_values(&self) -> impl Iterator<Item = &T> {
        self.own.iter().flatten()
    }

    /// The values that are there in the experts.
    pub fn expert_values(&self) -> impl Iterator<Item = &T> {
        self.experts.iter().flatten().flatten()
    }

    fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.own.iter_mut().chain(self.experts.iter_mut().flatten()).flatten()
    }
}

/// The slots outside the layers. Checkpoints store trained tensors in this order, so it must not change.
const OUTER_SLOTS: [Slot; 8] = [
    Slot::Embedding,
    Slot::FinalNorm,
    Slot::Head,
    Slot::Positions,
    Slot::FinalNormBias,
    Slot::LayerInputs,
    Slot::LayerInputProjection,
    Slot::LayerInputNorm,
];

fn outer_index(slot: Slot) -> Option<usize> {
    OUTER_SLOTS.iter().position(|&outer| outer == slot)
}

/// A value for some of a decoder's slots: weights, adapters or gradients.
#[derive(Clone, Debug, PartialEq)]
pub struct Slots<T> {
    outer: [Option<T>; OUTER_SLOTS.len()],
    layers: Vec<Layer<T>>,
    /// The number of experts in a layer that has any.
    experts: usize,
}

impl<T> Slots<T> {
    /// The most heap bytes of the container itself, for this model.
    pub fn footprint(model: &Outline) -> usize {
        let experts = model.dimensions().and_then(|sizes| sizes.experts).map_or(0, |experts| experts.count);
        model.layers().len() * (size_of::<Layer<T>>() + experts * Projection::OF_EXPERT.len() * size_of::<Option<T>>())
    }

    /// A container with every slot empty.
    pub fn new(architecture: &Architecture) -> Self {
        let sizes = architecture.dimensions();
        let layers = (0..sizes.layers).map(|_| Layer::default()).collect();
        Self { outer: Default::default(), layers, experts: sizes.experts.map_or(0, |experts| experts.count) }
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

    /// The values at two different slots of one layer, if both are there.
    pub fn get_pair_mut(&mut self, slots: [Slot; 2]) -> Option<[&mut T; 2]> {
        let [Slot::Layer(layer, first), Slot::Layer(_, second)] = slots else { return None };
        let [first, second] = self.layers.get_mut(layer)?.own.get_disjoint_mut([first.index(), second.index()]).ok()?;
        Some([first.as_mut()?, second.as_mut()?])
    }

    /// Fills a slot.
    ///
    /// # Panics
    /// If the decoder has no such slot.
    pub fn insert(&mut self, slot: Slot, value: T) {
        if let Slot::Layer(layer, LayerSlot::Expert(..)) = slot {
            for matrices in &mut self.layers[layer].experts {
                matrices.resize_with(self.experts, || None);
            }
        }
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

    /// `None` for the slots outside the layers, and then each layer's index. [`values`](Self::values) has this order.
    pub fn groups(&self) -> impl Iterator<Item = Option<usize>> + use<T> {
        [None].into_iter().chain((0..self.layers.len()).map(Some))
    }

    /// The values that are there in one layer or, with `None`, outside the layers.
    ///
    /// # Panics
    /// If the decoder has no such layer.
    pub fn in_group(&self, layer: Option<usize>) -> impl Iterator<Item = &T> {
        let outer = self.outer.iter().flatten().filter(move |_| layer.is_none());
        outer.chain(layer.map(|layer| self.layers[layer].values()).into_iter().flatten())
    }

    /// Like [`in_group`](Self::in_group).
    pub fn in_group_mut(&mut self, layer: Option<usize>) -> impl Iterator<Item = &mut T> {
        let outer = self.outer.iter_mut().flatten().filter(move |_| layer.is_none());
        outer.chain(layer.map(|layer| self.layers[layer].values_mut()).into_iter().flatten())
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
        self.outer.iter_mut().flatten().chain(self.layers.iter_mut().flat_map(Layer::values_mut))
    }
}
