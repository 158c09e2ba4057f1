//! Quantizing a layer at a time, with the user's data flowing through both the original and the quantized layers.
//!
//! Each projection is fitted on the inputs that the quantized model really gives it, to the outputs of the original
//! model. It thereby also makes up for the errors of everything before it.

use tightfit_model::Projection::{self, Down, Gate, Key, Query, QueryKeyValue, Up, Value};
use tightfit_model::{Base, Checkpoint, LayerSlot, Slot, Storage, Tensor, TensorSpec, Weights};
use tightfit_quant_core::ndarray::{Array2, ArrayViewMut2};
use tightfit_quant_core::{Calibration, Output, PackedTensor, Product, Quantizer, Scheme, Scratch, matmul};
use tightfit_transformer::{Batch, Capacity, Decoder, NO_TARGET};

use crate::{Dataset, Error};

/// The projections that share an input, in the order in which inputs become ready.
const STAGES: [&[Projection]; 4] = [&[Query, Key, Value, QueryKeyValue], &[Projection::Output], &[Gate, Up], &[Down]];
/// Short rows are packed into passes of this many tokens.
const PASS_TOKENS: usize = 512;
/// How much of the earlier layers' error a projection makes up for. All of it fits the sample too closely.
const CORRECTED_SHARE: f32 = 0.5;

/// The same thing in the original model and in the quantized one.
#[derive(Clone)]
struct Both<T> {
    original: T,
    quantized: T,
}

/// Some rows, and their residual streams where the work has got to.
struct Pass {
    batch: Batch,
    streams: Both<Array2<f32>>,
}

struct Calibrator<'a> {
    checkpoint: &'a Checkpoint,
    quantizer: Quantizer,
    decoder: Decoder<'a>,
    scratch: Scratch,
    passes: Vec<Pass>,
    buffers: [Vec<f32>; 3],
}

type Done<'a> = dyn FnMut(&TensorSpec, &PackedTensor<'_>) -> Result<(), Error> + 'a;

/// Hands `done` every projection, quantized.
pub(crate) fn run(checkpoint: &Checkpoint, scheme: Scheme, data: &Dataset, done: &mut Done<'_>) -> Result<(), Error> {
    let (architecture, batches) = (checkpoint.architecture(), batches(data)?);
    let tokens = batches.iter().map(Batch::tokens).max().ok_or(Error::NoTargets)?;
    let mut decoder = Decoder::new(architecture, Capacity::new(tokens, tokens, rayon::current_num_threads()))?;
    let passes = embed(checkpoint, &mut decoder, batches)?;
    let mut calibrator = Calibrator {
        checkpoint,
        quantizer: Quantizer::new(scheme),
        decoder,
        scratch: Scratch::default(),
        passes,
        buffers: Default::default(),
    };
    for layer in 0..architecture.dimensions().layers {
        let original = checkpoint.load_some(&Storage::default(), |spec| spec.layer() == Some(layer))?;
        let mut weights = Both { quantized: original.clone(), original };
        for stage in STAGES {
            calibrator.quantize_stage(layer, stage, &mut weights, done)?;
            if writes_to_stream(stage[0]) {
                calibrator.advance((layer, stage[0]), &weights)?;
            }
        }
    }
    Ok(())
}

/// A row for each token, in memory that is used again from pass to pass.
fn matrix<'a>(buffer: &'a mut Vec<f32>, batch: &Batch, width: usize) -> ArrayViewMut2<'a, f32> {
    buffer.resize(buffer.len().max(batch.tokens() * width), 0.0);
    ArrayViewMut2::from_shape((batch.tokens(), width), buffer).expect("the buffer is this large")
}

fn writes_to_stream(projection: Projection) -> bool {
    matches!(projection, Projection::Output | Down)
}

/// Packs rows into passes.
fn batches(data: &Dataset) -> Result<Vec<Batch>, Error> {
    let (mut batches, mut batch) = (Vec::new(), Batch::default());
    for row in 0..data.rows() {
        batch.push_row(data.row(row)?.into_iter().map(|(id, _)| (id, NO_TARGET)));
        if row + 1 == data.rows() || batch.tokens() + data.counts(row + 1).0 > PASS_TOKENS {
            batches.push(std::mem::take(&mut batch));
        }
    }
    Ok(batches)
}

/// Starts each batch's streams, reading only the embeddings that it uses.
fn embed(checkpoint: &Checkpoint, decoder: &mut Decoder<'_>, batches: Vec<Batch>) -> Result<Vec<Pass>, Error> {
    let mut tables = Base::tables(checkpoint)?;
    let start = |batch| {
        let stream = decoder.embed(&mut tables, &batch)?;
        Ok(Pass { batch, streams: Both { quantized: stream.clone(), original: stream } })
    };
    batches.into_iter().map(start).collect()
}

impl Calibrator<'_> {
    fn quantize_stage(
        &mut self,
        layer: usize,
        stage: &[Projection],
        weights: &mut Both<Weights>,
        done: &mut Done<'_>,
    ) -> Result<(), Error> {
        let Self { checkpoint, quantizer, decoder, scratch, passes, buffers } = self;
        let in_stage = |spec: &&TensorSpec| {
            stage.iter().any(|&projection| spec.slot == Slot::Layer(layer, LayerSlot::Weight(projection)))
        };
        let specs = checkpoint.architecture().tensors().iter().filter(in_stage);
        let mut drifts: Vec<_> = specs.map(|spec| (spec, Array2::zeros(spec.matrix_shape()))).collect();
        let (first, place) = (drifts[0].0, (layer, stage[0]));
        let named = |spec: &TensorSpec| {
            let tensor = spec.name.clone();
            move |cause| Error::Calibration { tensor, cause }
        };

        let mut calibration = Calibration::new(first.shape[1])?;
        let [input, input_error, missing] = buffers;
        for Pass { batch, streams } in passes.iter() {
            let [mut input, mut input_error] =
                [&mut *input, &mut *input_error].map(|buffer| matrix(buffer, batch, first.shape[1]));
            decoder.projection_input(
                &mut &weights.original,
                place,
                (batch, streams.original.view()),
                input_error.view_mut(),
            )?;
            decoder.projection_input(
                &mut &weights.quantized,
                place,
                (batch, streams.quantized.view()),
                input.view_mut(),
            )?;
            input_error -= &input;
            calibration.observe(input.view(), scratch).map_err(named(first))?;
            for (spec, drift) in &mut drifts {
                let (mut missing, weight) = (matrix(missing, batch, spec.shape[0]), weights.original.get(spec.slot));
                let from_input = Product::new(input_error.view(), weight.expect("the layer is loaded").matrix().t());
                matmul(&[from_input], Output::Set(missing.view_mut()), scratch)?;
                // Through a norm, an output cannot make up for the stream's error.
                if writes_to_stream(stage[0]) && !checkpoint.architecture().dimensions().has_output_norms {
                    missing += &streams.original;
                    missing -= &streams.quantized;
                }
                matmul(
                    &[Product::new(missing.t(), input.view()).scaled(CORRECTED_SHARE)],
                    Output::Add(drift.view_mut()),
                    scratch,
                )?;
            }
        }
        for (spec, drift) in drifts {
            let packed = quantizer.pack_calibrated(
                checkpoint.read_dense(spec)?.view(),
                &calibration,
                Some(drift.view()),
                scratch,
            );
            let packed = packed.map_err(named(spec))?;
            done(spec, &packed)?;
            weights.quantized.insert(spec.slot, Tensor::Packed(packed.into()));
        }
        Ok(())
    }

    fn advance(&mut self, place: (usize, Projection), weights: &Both<Weights>) -> Result<(), Error> {
        for Pass { batch, streams } in &mut self.passes {
            for (mut weights, stream) in
                [(&weights.original, &mut streams.original), (&weights.quantized, &mut streams.quantized)]
            {
                let mut before = matrix(&mut self.buffers[0], batch, stream.ncols());
                before.assign(stream);
                self.decoder.advance(&mut weights, place, (batch, before.view()), stream.view_mut())?;
            }
        }
        Ok(())
    }
}
