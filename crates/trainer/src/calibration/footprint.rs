//! The memory that calibration takes. Each function here counts one step of the parent module.

use tightfit_model::internal::{Slots, Storage, Tensor, TensorSpec};
use tightfit_model::{Architecture, Streamed};
use tightfit_quant_core::{Format, Quantizer, Scheme, Scratch};
use tightfit_transformer::internal::Batch;

use super::{MicroBatch, Streams, Sublayer, capacity, is_vector_of, micro_batches};
use crate::{Dataset, Error};

const F32: usize = size_of::<f32>();
/// The rows of a weight that each thread solves for at a time.
const ROWS_OF_A_TASK: usize = 64;
/// The bytes that the solver holds for each column: its place in the order, what an error in it costs, and what a
/// second attempt at factoring needs.
const BYTES_OF_A_COLUMN: usize = 160;
/// A bound on the bytes that a row takes for each token while it is read and added to a batch.
const ROW_BYTES_OF_A_TOKEN: usize = 48;

/// The sizes that every step's memory follows from.
struct Sizes<'a> {
    architecture: &'a Architecture,
    format: Format,
    threads: usize,
    /// The most tokens in a micro-batch.
    tokens: usize,
    /// The bytes of the decoder, and of a batch with the row that is being added to it.
    decoder: usize,
}

/// The most heap bytes that calibrating on `data` holds at once, and the bytes of its temporary file.
pub(crate) fn footprint(
    architecture: &Architecture,
    scheme: Scheme,
    data: &Dataset,
    threads: usize,
) -> Result<(usize, usize), Error> {
    let dimensions = architecture.dimensions();
    super::check_family(dimensions)?;
    let micro_batches = micro_batches(data);
    let capacity = capacity(&micro_batches, threads)?;
    let tokens = capacity.tokens();
    let decoder = capacity.footprint(dimensions)?;
    let batch = Batch::footprint(tokens) + ROW_BYTES_OF_A_TOKEN * tokens;
    let decoder = decoder.activations + decoder.logits + decoder.cache + decoder.scratch + batch;
    let sizes = Sizes { architecture, format: scheme.into(), threads, tokens, decoder };

    let mut most = sizes.embedding()?;
    for layer in 0..dimensions.layers {
        for sublayer in Sublayer::ALL {
            most = most.max(sizes.sublayer(layer, sublayer)?);
        }
    }
    let throughout = size_of::<MicroBatch>() * micro_batches.capacity()
        + Scratch::footprint(threads)
        + Streams::bytes(tokens, dimensions.hidden)
        // Both models' containers, and the empty one for adapters.
        + 3 * Slots::<Tensor>::footprint(architecture.as_ref());
    Ok((throughout + most, Streams::bytes(data.tokens(), dimensions.hidden)))
}

/// The bytes of a tensor in f32.
fn dense(spec: &TensorSpec) -> usize {
    F32 * spec.parameters()
}

/// The bytes of some tensors in the formats that the checkpoint has them in.
fn stored<'s>(specs: impl IntoIterator<Item = &'s TensorSpec>) -> Result<usize, Error> {
    Ok(specs.into_iter().map(|spec| Storage::default().footprint(spec)).sum::<Result<_, _>>()?)
}

impl Sizes<'_> {
    /// The bytes of a matrix with a row for each token of a micro-batch.
    fn buffer(&self, width: usize) -> usize {
        F32 * self.tokens * width
    }

    /// The most bytes that starting the streams holds.
    fn embedding(&self) -> Result<usize, Error> {
        let mut tables = 0;
        for spec in self.architecture.tensors().iter().filter(|spec| spec.layer().is_none()) {
            let (rows, columns) = spec.matrix_shape();
            let is_streamed = Streamed::Tables.covers(spec);
            let rows_held =
                if is_streamed { Streamed::table_rows(spec.slot, self.architecture.head_slot()) } else { rows };
            tables += Storage::default().format_of(spec).footprint(&[rows_held.min(rows), columns])?;
        }
        Ok(tables + self.decoder + self.buffer(self.architecture.dimensions().hidden))
    }

    /// The most bytes that quantizing a sublayer, and taking the streams through it, holds.
    fn sublayer(&self, layer: usize, sublayer: Sublayer) -> Result<usize, Error> {
        let tensors = self.architecture.tensors();
        let vectors = stored(tensors.iter().filter(|spec| is_vector_of(layer, spec)))?;
        let mut original = vectors;
        let mut quantized = vectors;
        let mut transposing = 0;
        let mut most = 0;
        for stage in sublayer.stages() {
            let specs = stage.weights(self.architecture, layer);
            let inputs = specs[0].shape[1];
            let outputs = specs.iter().map(|spec| spec.shape[0]).max().unwrap_or(0);
            let gram = Format::F32.footprint(&[inputs, inputs])?;
            let mut drifts: usize = specs.iter().map(|spec| dense(spec)).sum();
            original += stored(specs.iter().copied())?;
            transposing = specs.iter().map(|spec| spec.transposing_bytes()).fold(transposing, usize::max);

            let running = self.decoder + 2 * self.buffer(inputs) + self.buffer(outputs);
            most = most.max(quantized + gram + drifts + original + running.max(transposing));
            for spec in specs {
                quantized += self.format.footprint(&spec.shape)?;
                most = most.max(quantized + gram + drifts + dense(spec) + self.solving(spec)?);
                drifts -= dense(spec);
            }
        }
        let advancing = self.decoder + 2 * self.buffer(self.architecture.dimensions().hidden);
        Ok(most.max(quantized + original + advancing.max(transposing)))
    }

    /// The bytes that reading a weight or `Quantizer::pack_factored` holds, beside the arguments and the result.
    fn solving(&self, spec: &TensorSpec) -> Result<usize, Error> {
        let (outputs, inputs) = spec.matrix_shape();
        let tasks = self.threads.min(outputs.div_ceil(ROWS_OF_A_TASK));
        let scales = Quantizer::new(self.format).working_bytes(&spec.shape)?;
        let rounding = tasks * F32 * ROWS_OF_A_TASK * inputs + scales;
        Ok(BYTES_OF_A_COLUMN * inputs + rounding.max(spec.transposing_bytes()))
    }
}
