//! The parts of a layer that are calibrated one after another, and how to run the data up to each.

use tightfit_model::Architecture;
use tightfit_model::internal::{LayerSlot, Projection, Slot, TensorSpec};
use tightfit_transformer::Error;
use tightfit_transformer::internal::{Batch, Decoder, Ops, Outputs, Pass};

/// One of the two parts of a layer that read the residual stream and add to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sublayer {
    Attention,
    Mlp,
}

/// The projections of a layer that have the same input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    QueryKeyValue,
    AttentionOutput,
    GateAndUp,
    Down,
}

impl Sublayer {
    pub const ALL: [Self; 2] = [Self::Attention, Self::Mlp];

    /// The stage that reads the residual stream, and then the one that adds to it.
    pub fn stages(self) -> [Stage; 2] {
        match self {
            Self::Attention => [Stage::QueryKeyValue, Stage::AttentionOutput],
            Self::Mlp => [Stage::GateAndUp, Stage::Down],
        }
    }

    /// Writes to `out` what the `[tokens, hidden]` residual `stream` becomes in this part of layer `index`.
    pub fn run<D: Ops>(
        self,
        decoder: &mut Decoder<'_, D>,
        index: usize,
        batch: &Batch,
        stream: &[f32],
        out: &mut [f32],
    ) -> Result<(), Error> {
        let mut pass = begin_from(decoder, batch, stream)?;
        let mut layer = pass.layer(index, None)?;
        match self {
            Self::Attention => layer.mixer()?,
            Self::Mlp => layer.feed_forward()?,
        }
        let result = pass.stream();
        pass.device_mut().download(result, out)
    }
}

impl Stage {
    fn projections(self) -> &'static [Projection] {
        match self {
            Self::QueryKeyValue => &[
                Projection::Query,
                Projection::Key,
                Projection::Value,
                Projection::QueryKeyValue,
                Projection::OutputGate,
                Projection::Strength,
                Projection::Decay,
            ],
            Self::AttentionOutput => &[Projection::Output],
            Self::GateAndUp => &[Projection::Gate, Projection::Up, Projection::GateAndUp],
            Self::Down => &[Projection::Down],
        }
    }

    /// Whether `spec` is one of its weights in this layer.
    pub fn has(self, layer: usize, spec: &TensorSpec) -> bool {
        self.projections().iter().any(|&projection| spec.slot == Slot::Layer(layer, LayerSlot::Weight(projection)))
    }

    /// Its weights in this layer.
    pub fn weights(self, architecture: &Architecture, layer: usize) -> Vec<&TensorSpec> {
        architecture.tensors().iter().filter(|spec| self.has(layer, spec)).collect()
    }

    /// Whether its output is added to the residual stream as it is, with no norm or factor between them.
    pub fn adds_to_stream(self, architecture: &Architecture, layer: usize) -> bool {
        let spec = &architecture.layers()[layer];
        match self {
            Self::QueryKeyValue | Self::GateAndUp => false,
            _ if spec.residual_scale != 1.0 => false,
            Self::AttentionOutput => spec.mixer_norms.after.is_none(),
            Self::Down => spec.feed_forward_norms.after.is_none(),
        }
    }

    /// Writes to `out` the `[tokens, inputs]` input of its projections in layer `index`, when `stream` enters the
    /// sublayer that it is in.
    pub fn input<D: Ops>(
        self,
        decoder: &mut Decoder<'_, D>,
        index: usize,
        batch: &Batch,
        stream: &[f32],
        out: &mut [f32],
    ) -> Result<(), Error> {
        let mut pass = begin_from(decoder, batch, stream)?;
        let input = pass.layer(index, None)?.input_of(self.projections()[0])?;
        pass.device_mut().download(input, out)
    }
}

/// Starts a pass in the middle of the model, from the given residual stream.
fn begin_from<'p, D: Ops>(
    decoder: &'p mut Decoder<'_, D>,
    batch: &'p Batch,
    stream: &[f32],
) -> Result<Pass<'p, D>, Error> {
    let mut pass = decoder.begin(batch, Outputs::AllTokens)?;
    let on_device = pass.stream();
    pass.device_mut().upload(stream, on_device);
    Ok(pass)
}
