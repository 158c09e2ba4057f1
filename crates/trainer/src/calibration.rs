//! Quantizing a layer at a time, with the user's data flowing through both the original and the quantized layers.
//!
//! Each projection is fitted on the inputs that the quantized model really gives it, to the outputs of the original
//! model. It thereby also makes up for the errors of everything before it.
//!
//! The work alternates between running the data and solving for the weights, and each frees its memory for the other.

mod footprint;
mod streams;

use std::ops::Range;
use std::path::Path;

use tightfit_model::Projection::{self, Down, Gate, Key, Query, QueryKeyValue, Up, Value};
use tightfit_model::{Base, Checkpoint, LayerSlot, Slot, Storage, Tensor, TensorSpec, Weights};
use tightfit_quant_core::ndarray::{Array2, ArrayViewMut2, s};
use tightfit_quant_core::{Calibration, Output, PackedTensor, Product, Quantizer, Scheme, Scratch, matmul};
use tightfit_transformer::{Batch, Capacity, Decoder, NO_TARGET};

use crate::{Dataset, Error};
pub(crate) use footprint::footprint;
use streams::Streams;

/// Projections that share an input.
type Stage = &'static [Projection];
/// Attention or the MLP: the projections that read the residual stream, and then the one that adds to it.
type Half = [Stage; 2];

const HALVES: [Half; 2] = [[&[Query, Key, Value, QueryKeyValue], &[Projection::Output]], [&[Gate, Up], &[Down]]];
/// Short rows are packed into passes of this many tokens.
const PASS_TOKENS: usize = 512;
/// How much of the earlier layers' error a projection makes up for. All of it fits the sample too closely.
const CORRECTED_SHARE: f32 = 0.5;

/// The same thing in the original model and in the quantized one.
struct Both<T> {
    original: T,
    quantized: T,
}

/// Rows that run together.
struct Pass {
    rows: Range<usize>,
    /// Their place among the tokens of all rows.
    tokens: Range<usize>,
}

/// What the data says about one stage.
struct Observed<'a> {
    inputs: Calibration,
    /// Each projection, with the change in its outputs that is wanted.
    drifts: Vec<(&'a TensorSpec, Array2<f32>)>,
}

struct Calibrator<'a> {
    checkpoint: &'a Checkpoint,
    data: &'a Dataset,
    passes: Vec<Pass>,
    capacity: Capacity,
    quantizer: Quantizer,
    scratch: Scratch,
    streams: Streams,
}

type Done<'a> = dyn FnMut(&TensorSpec, &PackedTensor<'_>) -> Result<(), Error> + 'a;

/// Hands `done` every projection, quantized. The residual streams wait in a temporary file in `folder`.
pub(crate) fn run(
    checkpoint: &Checkpoint,
    scheme: Scheme,
    data: &Dataset,
    folder: &Path,
    done: &mut Done<'_>,
) -> Result<(), Error> {
    let sizes = checkpoint.architecture().dimensions();
    let passes = passes(data);
    let capacity = capacity(&passes, rayon::current_num_threads())?;
    let mut calibrator = Calibrator {
        checkpoint,
        data,
        passes,
        capacity,
        quantizer: Quantizer::new(scheme),
        scratch: Scratch::default(),
        streams: Streams::new(folder, capacity.tokens(), sizes.hidden)?,
    };
    calibrator.embed()?;
    for layer in 0..sizes.layers {
        for half in HALVES {
            calibrator.quantize_half(layer, half, done)?;
        }
    }
    Ok(())
}

/// Packs rows into passes.
fn passes(data: &Dataset) -> Vec<Pass> {
    let mut passes: Vec<Pass> = Vec::new();
    for row in 0..data.rows() {
        let (length, _) = data.counts(row);
        match passes.last_mut() {
            Some(pass) if pass.tokens.len() + length <= PASS_TOKENS => {
                pass.rows.end += 1;
                pass.tokens.end += length;
            }
            last => {
                let start = last.map_or(0, |pass| pass.tokens.end);
                passes.push(Pass { rows: row..row + 1, tokens: start..start + length });
            }
        }
    }
    passes
}

fn capacity(passes: &[Pass], threads: usize) -> Result<Capacity, Error> {
    let tokens = passes.iter().map(|pass| pass.tokens.len()).max().ok_or(Error::NoTargets)?;
    Ok(Capacity::new(tokens, tokens, threads))
}

impl Pass {
    fn batch(&self, data: &Dataset) -> Result<Batch, Error> {
        let mut batch = Batch::with_capacity(self.tokens.len());
        for row in self.rows.clone() {
            batch.push_row(data.row(row)?.into_iter().map(|(id, _)| (id, NO_TARGET)));
        }
        Ok(batch)
    }

    /// A row for each of its tokens, in a buffer that has room for the largest pass.
    fn rows_of<'b>(&self, buffer: &'b mut Array2<f32>) -> ArrayViewMut2<'b, f32> {
        buffer.slice_mut(s![..self.tokens.len(), ..])
    }
}

fn is_in(stage: Stage, layer: usize, spec: &TensorSpec) -> bool {
    stage.iter().any(|&projection| spec.slot == Slot::Layer(layer, LayerSlot::Weight(projection)))
}

/// Whether it is one of the layer's norms or biases, which both models share.
fn is_vector_of(layer: usize, spec: &TensorSpec) -> bool {
    spec.layer() == Some(layer) && !spec.is_projection()
}

fn naming(spec: &TensorSpec) -> impl FnOnce(tightfit_quant_core::Error) -> Error {
    |cause| Error::Calibration { tensor: spec.name.clone(), cause }
}

impl<'a> Calibrator<'a> {
    /// Starts the streams, reading only the embeddings that the data uses.
    fn embed(&mut self) -> Result<(), Error> {
        let mut decoder = Decoder::new(self.checkpoint.architecture(), self.capacity)?;
        let mut tables = Base::tables(self.checkpoint)?;
        for pass in &self.passes {
            let embedded = decoder.embed(&mut tables, &pass.batch(self.data)?)?;
            self.streams.write(pass, Both { original: embedded.view(), quantized: embedded.view() })?;
        }
        Ok(())
    }

    fn quantize_half(&mut self, layer: usize, half: Half, done: &mut Done<'_>) -> Result<(), Error> {
        let mut quantized = self.checkpoint.load_some(&Storage::default(), |spec| is_vector_of(layer, spec))?;
        for last in 0..half.len() {
            let Observed { inputs, drifts } = self.observe(layer, &half[..=last], &quantized)?;
            let factor = inputs.into_factor(&mut self.scratch).map_err(naming(drifts[0].0))?;
            for (spec, drift) in drifts {
                let weight = self.checkpoint.read_dense(spec)?;
                let packed = self.quantizer.pack_factored(weight, &factor, Some(drift.view()));
                let packed = packed.map_err(naming(spec))?;
                done(spec, &packed)?;
                quantized.insert(spec.slot, Tensor::Packed(packed.into()));
            }
        }
        self.advance(layer, half, &quantized)
    }

    /// The original weights that running these stages takes.
    fn load_original(&self, layer: usize, stages: &[Stage]) -> Result<Weights, Error> {
        let is_needed =
            |spec: &TensorSpec| is_vector_of(layer, spec) || stages.iter().any(|stage| is_in(stage, layer, spec));
        Ok(self.checkpoint.load_some(&Storage::default(), is_needed)?)
    }

    /// Runs the data through both models, up to the last of a half's `stages`.
    fn observe(&mut self, layer: usize, stages: &[Stage], mut quantized: &Weights) -> Result<Observed<'a>, Error> {
        let architecture = self.checkpoint.architecture();
        let stage = stages[stages.len() - 1];
        let place = (layer, stage[0]);
        // Through a norm, an output cannot make up for the stream's error.
        let corrects_stream =
            matches!(stage[0], Projection::Output | Down) && !architecture.dimensions().has_output_norms;
        let specs: Vec<_> = architecture.tensors().iter().filter(|spec| is_in(stage, layer, spec)).collect();
        let mut drifts: Vec<_> = specs.iter().map(|&spec| (spec, Array2::zeros(spec.matrix_shape()))).collect();
        let mut inputs = Calibration::new(specs[0].shape[1])?;

        let mut original = &self.load_original(layer, stages)?;
        let mut decoder = Decoder::new(architecture, self.capacity)?;
        let buffer = |width| Array2::zeros((self.capacity.tokens(), width));
        let mut input = buffer(specs[0].shape[1]);
        let mut input_error = buffer(specs[0].shape[1]);
        for pass in &self.passes {
            let batch = pass.batch(self.data)?;
            let streams = self.streams.read(pass)?;
            let mut input = pass.rows_of(&mut input);
            let mut input_error = pass.rows_of(&mut input_error);
            decoder.projection_input(&mut original, place, (&batch, streams.original), input_error.view_mut())?;
            decoder.projection_input(&mut quantized, place, (&batch, streams.quantized), input.view_mut())?;
            input_error -= &input;
            inputs.observe(input.view(), &mut self.scratch).map_err(naming(specs[0]))?;
            for (spec, drift) in &mut drifts {
                let weight = original.get(spec.slot).expect("the stage is loaded").matrix();
                let mut missing = Array2::zeros((batch.tokens(), spec.shape[0]));
                let from_input = Product::new(input_error.view(), weight.t());
                matmul(&[from_input], Output::Set(missing.view_mut()), &mut self.scratch)?;
                if corrects_stream {
                    missing += &streams.original;
                    missing -= &streams.quantized;
                }
                let wanted = Product::new(missing.t(), input.view()).scaled(CORRECTED_SHARE);
                matmul(&[wanted], Output::Add(drift.view_mut()), &mut self.scratch)?;
            }
        }
        Ok(Observed { inputs, drifts })
    }

    /// Takes both streams through a half that has been quantized.
    fn advance(&mut self, layer: usize, half: Half, mut quantized: &Weights) -> Result<(), Error> {
        let architecture = self.checkpoint.architecture();
        let place = (layer, half[0][0]);
        let mut original = &self.load_original(layer, &half)?;
        let mut decoder = Decoder::new(architecture, self.capacity)?;
        let buffer = || Array2::zeros((self.capacity.tokens(), architecture.dimensions().hidden));
        let mut after = Both { original: buffer(), quantized: buffer() };
        for pass in &self.passes {
            let batch = pass.batch(self.data)?;
            let before = self.streams.read(pass)?;
            let mut after =
                Both { original: pass.rows_of(&mut after.original), quantized: pass.rows_of(&mut after.quantized) };
            decoder.advance(&mut original, place, (&batch, before.original), after.original.view_mut())?;
            decoder.advance(&mut quantized, place, (&batch, before.quantized), after.quantized.view_mut())?;
            self.streams.write(pass, Both { original: after.original.view(), quantized: after.quantized.view() })?;
        }
        Ok(())
    }
}
