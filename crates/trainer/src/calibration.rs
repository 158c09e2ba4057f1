//! Quantizing a layer at a time, with the user's data flowing through both the original and the quantized layers.
//!
//! Each projection is fitted on the inputs that the quantized model really gives it, to the outputs of the original
//! model. It thereby also makes up for the errors of everything before it.
//!
//! The work alternates between running the data and solving for the weights, and each frees its memory for the other.

mod footprint;
mod stages;
mod streams;

use std::ops::Range;
use std::path::Path;

use tightfit_model::Checkpoint;
use tightfit_model::Dimensions;
use tightfit_model::internal::{Base, Storage, Tensor, TensorSpec, WeightSource, Weights};
use tightfit_planner::Setting;
use tightfit_planner::internal::message;
use tightfit_quant_core::ndarray::{Array2, ArrayView2};
use tightfit_quant_core::{Calibration, Output, PackedTensor, Product, Quantizer, Scheme, Scratch, matmul};
use tightfit_transformer::internal::{Adapters, Batch, Capacity, Cpu, Decoder, NO_TARGET, Ops, Outputs};

use crate::{Dataset, Error};
pub(crate) use footprint::footprint;
use stages::{Stage, Sublayer};
use streams::Streams;

/// Short rows are packed into micro-batches of this many tokens.
const MICRO_BATCH_TOKENS: usize = 512;
/// How much of the earlier layers' error a projection makes up for. All of it would fit the sample too closely.
const CORRECTED_SHARE: f32 = 0.5;

/// The same thing in the original model and in the quantized one.
struct BothModels<T> {
    original: T,
    quantized: T,
}

/// Rows that run together.
struct MicroBatch {
    rows: Range<usize>,
    /// Their place among the tokens of all rows.
    tokens: Range<usize>,
}

/// What the data says about one stage.
struct Observations<'a> {
    /// The statistics of the input that its projections share.
    inputs: Calibration,
    /// Each projection, with the change that its outputs need, summed against its inputs: `[outputs, inputs]`.
    drifts: Vec<(&'a TensorSpec, Array2<f32>)>,
}

struct Calibrator<'a> {
    checkpoint: &'a Checkpoint,
    data: &'a Dataset,
    micro_batches: Vec<MicroBatch>,
    capacity: Capacity,
    quantizer: Quantizer,
    scratch: Scratch,
    streams: Streams,
}

/// Takes each projection as soon as it is quantized.
type OnQuantized<'a> = dyn FnMut(&TensorSpec, &PackedTensor<'_>) -> Result<(), Error> + 'a;

/// Quantizes every projection, and hands it to `on_quantized`. The residual streams wait in a temporary file in `folder`.
pub(crate) fn run(
    checkpoint: &Checkpoint,
    scheme: Scheme,
    data: &Dataset,
    folder: &Path,
    on_quantized: &mut OnQuantized<'_>,
) -> Result<(), Error> {
    let sizes = checkpoint.architecture().dimensions();
    check_family(sizes)?;
    let micro_batches = micro_batches(data);
    let capacity = capacity(&micro_batches, rayon::current_num_threads())?;
    let mut calibrator = Calibrator {
        checkpoint,
        data,
        micro_batches,
        capacity,
        quantizer: Quantizer::new(scheme),
        scratch: Scratch::default(),
        streams: Streams::new(folder, data.tokens(), capacity.tokens(), sizes.hidden)?,
    };
    calibrator.embed()?;
    for layer in 0..sizes.layers {
        for sublayer in Sublayer::ALL {
            calibrator.quantize(layer, sublayer, on_quantized)?;
        }
    }
    Ok(())
}

/// Calibration gives a layer nothing but the residual stream, and each projection every token.
fn check_family(sizes: &Dimensions) -> Result<(), Error> {
    if sizes.has_plain_layers() {
        return Ok(());
    }
    let calibrate = Setting::named("calibrate");
    Err(Error::Usage(message!(
        "{} does not work for a model with experts, shared keys or an input for each layer. Leave it out",
        calibrate
    )))
}

/// Packs the rows into micro-batches, in their order.
fn micro_batches(data: &Dataset) -> Vec<MicroBatch> {
    let mut micro_batches: Vec<MicroBatch> = Vec::new();
    let mut tokens_so_far = 0;
    for row in 0..data.rows() {
        let (length, _) = data.counts(row);
        match micro_batches.last_mut() {
            Some(last) if last.tokens.len() + length <= MICRO_BATCH_TOKENS => {
                last.rows.end += 1;
                last.tokens.end += length;
            }
            _ => micro_batches.push(MicroBatch { rows: row..row + 1, tokens: tokens_so_far..tokens_so_far + length }),
        }
        tokens_so_far += length;
    }
    micro_batches
}

/// The room that the largest micro-batch needs.
fn capacity(micro_batches: &[MicroBatch], threads: usize) -> Result<Capacity, Error> {
    let tokens = micro_batches.iter().map(|micro_batch| micro_batch.tokens.len()).max().ok_or(Error::NoTargets)?;
    // A stage's input is taken for all of the tokens at once.
    Ok(Capacity::new(tokens, tokens, threads).with_slice(tokens))
}

impl MicroBatch {
    fn read(&self, data: &Dataset) -> Result<Batch, Error> {
        let mut batch = Batch::with_capacity(self.tokens.len());
        for row in self.rows.clone() {
            batch.push_row(data.row(row)?.into_iter().map(|(id, _)| (id, NO_TARGET)));
        }
        Ok(batch)
    }

    /// A row of `width` values for each of its tokens, in a buffer that has room for the largest micro-batch.
    fn part_of<'b>(&self, buffer: &'b mut [f32], width: usize) -> &'b mut [f32] {
        &mut buffer[..self.tokens.len() * width]
    }

    /// `values` as a matrix with a row for each of its tokens.
    fn matrix<'b>(&self, values: &'b [f32]) -> ArrayView2<'b, f32> {
        let tokens = self.tokens.len();
        ArrayView2::from_shape((tokens, values.len() / tokens), values).expect("the width follows from the length")
    }
}

/// Whether it is one of the layer's norms or biases, which both models share.
fn is_vector_of(layer: usize, spec: &TensorSpec) -> bool {
    spec.layer() == Some(layer) && !spec.is_projection()
}

/// Makes an error name the tensor that was being calibrated.
fn in_tensor(spec: &TensorSpec) -> impl FnOnce(tightfit_quant_core::Error) -> Error {
    |cause| Error::Calibration { tensor: spec.name.clone(), cause }
}

impl<'a> Calibrator<'a> {
    /// A decoder over `weights`, with room for any of the micro-batches.
    fn decoder<W: WeightSource>(&self, weights: W) -> Result<Decoder<'a, Cpu<W>>, Error> {
        let architecture = self.checkpoint.architecture();
        let mut decoder = Decoder::new(architecture, Cpu::new(weights, Adapters::new(architecture)));
        decoder.allocate(self.capacity)?;
        Ok(decoder)
    }

    /// Room for a row of `width` values for each token of any micro-batch.
    fn buffer(&self, width: usize) -> Vec<f32> {
        vec![0.0; self.capacity.tokens() * width]
    }

    fn hidden(&self) -> usize {
        self.checkpoint.architecture().dimensions().hidden
    }

    /// Starts both streams, reading only the rows of the embedding that the data uses.
    fn embed(&mut self) -> Result<(), Error> {
        let mut decoder = self.decoder(Base::tables(self.checkpoint)?)?;
        let mut buffer = self.buffer(self.hidden());
        for micro_batch in &self.micro_batches {
            let batch = micro_batch.read(self.data)?;
            let mut pass = decoder.begin(&batch, Outputs::AllTokens)?;
            pass.embed()?;
            let stream = pass.stream();
            let embedded = micro_batch.part_of(&mut buffer, stream.columns); // [tokens, hidden]
            pass.device_mut().download(stream, embedded)?;
            self.streams.write(micro_batch, BothModels { original: embedded, quantized: embedded })?;
        }
        Ok(())
    }

    /// Quantizes a sublayer's stages in turn, and then takes both streams through it.
    fn quantize(&mut self, layer: usize, sublayer: Sublayer, on_quantized: &mut OnQuantized<'_>) -> Result<(), Error> {
        let mut quantized = self.checkpoint.load_some(&Storage::default(), |spec| is_vector_of(layer, spec))?;
        let stages = sublayer.stages();
        for last in 0..stages.len() {
            let Observations { inputs, drifts } = self.observe(layer, &stages[..=last], &quantized)?;
            let (first_spec, _) = drifts[0];
            let factor = inputs.into_factor(&mut self.scratch).map_err(in_tensor(first_spec))?;
            for (spec, drift) in drifts {
                let weight = self.checkpoint.read_dense(spec)?;
                let packed = self.quantizer.pack_factored(weight, &factor, Some(drift.view()));
                let packed = packed.map_err(in_tensor(spec))?;
                on_quantized(spec, &packed)?;
                quantized.insert(spec.slot, Tensor::Packed(packed.into()));
            }
        }
        self.advance(layer, sublayer, &quantized)
    }

    /// The original weights that running these stages takes.
    fn load_original(&self, layer: usize, stages: &[Stage]) -> Result<Weights, Error> {
        let is_needed =
            |spec: &TensorSpec| is_vector_of(layer, spec) || stages.iter().any(|stage| stage.has(layer, spec));
        Ok(self.checkpoint.load_some(&Storage::default(), is_needed)?)
    }

    /// Runs the data through both models, up to the last of `stages`, which are the first of a sublayer.
    fn observe(&mut self, layer: usize, stages: &[Stage], quantized: &Weights) -> Result<Observations<'a>, Error> {
        let architecture = self.checkpoint.architecture();
        let stage = stages[stages.len() - 1];
        let specs = stage.weights(architecture, layer);
        let (_, width) = specs[0].matrix_shape();
        let mut drifts: Vec<_> = specs.iter().map(|&spec| (spec, Array2::zeros(spec.matrix_shape()))).collect();
        let mut inputs = Calibration::new(width)?;

        let original = self.load_original(layer, stages)?;
        let mut decoder = self.decoder(&original)?;
        let mut input_buffer = self.buffer(width);
        let mut error_buffer = self.buffer(width);
        for micro_batch in &self.micro_batches {
            let batch = micro_batch.read(self.data)?;
            let streams = self.streams.read(micro_batch)?;
            let input = micro_batch.part_of(&mut input_buffer, width);
            let input_error = micro_batch.part_of(&mut error_buffer, width);
            decoder.device_mut().set_weights(&original);
            stage.input(&mut decoder, layer, &batch, streams.original, input_error)?;
            decoder.device_mut().set_weights(quantized);
            stage.input(&mut decoder, layer, &batch, streams.quantized, input)?;
            for (error, quantized_input) in input_error.iter_mut().zip(&*input) {
                *error -= quantized_input;
            }

            let input = micro_batch.matrix(input); // [tokens, inputs]
            let input_error = micro_batch.matrix(input_error); // [tokens, inputs]
            inputs.observe(input, &mut self.scratch).map_err(in_tensor(specs[0]))?;
            for (spec, drift) in &mut drifts {
                let weight = original.get(spec.slot).expect("the stage is loaded").matrix();
                let mut output_error = Array2::zeros((batch.tokens(), spec.shape[0])); // [tokens, outputs]
                let from_input = Product::new(input_error, weight.t());
                matmul(&[from_input], Output::Set(output_error.view_mut()), &mut self.scratch)?;
                // An output that goes straight into the stream can make up for the stream's error too.
                if stage.adds_to_stream(architecture, layer) {
                    output_error += &micro_batch.matrix(streams.original);
                    output_error -= &micro_batch.matrix(streams.quantized);
                }
                let correction = Product::new(output_error.t(), input).scaled(CORRECTED_SHARE); // [outputs, inputs]
                matmul(&[correction], Output::Add(drift.view_mut()), &mut self.scratch)?;
            }
        }
        Ok(Observations { inputs, drifts })
    }

    /// Takes both streams through a sublayer that has been quantized.
    fn advance(&mut self, layer: usize, sublayer: Sublayer, quantized: &Weights) -> Result<(), Error> {
        let hidden = self.hidden();
        let original = self.load_original(layer, &sublayer.stages())?;
        let mut decoder = self.decoder(&original)?;
        let mut buffers = BothModels { original: self.buffer(hidden), quantized: self.buffer(hidden) };
        for micro_batch in &self.micro_batches {
            let batch = micro_batch.read(self.data)?;
            let before = self.streams.read(micro_batch)?;
            let original_after = micro_batch.part_of(&mut buffers.original, hidden);
            let quantized_after = micro_batch.part_of(&mut buffers.quantized, hidden);
            decoder.device_mut().set_weights(&original);
            sublayer.run(&mut decoder, layer, &batch, before.original, original_after)?;
            decoder.device_mut().set_weights(quantized);
            sublayer.run(&mut decoder, layer, &batch, before.quantized, quantized_after)?;
            self.streams.write(micro_batch, BothModels { original: original_after, quantized: quantized_after })?;
        }
        Ok(())
    }
}
