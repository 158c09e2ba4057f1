//! The memory that calibration takes, step by step as its parent module takes it.

use tightfit_model::{Architecture, Slots, Storage, Streamed, Tensor, TensorSpec};
use tightfit_quant_core::{Format, Quantizer, Scheme, Scratch};
use tightfit_transformer::Batch;

use super::{HALVES, Half, Pass, Streams, capacity, is_in, is_vector_of, passes};
use crate::{Dataset, Error};

const F32: usize = size_of::<f32>();
/// The rows of a weight that each thread solves for at a time.
const ROWS_OF_A_TASK: usize = 64;
/// The solver's order of the columns, what an error in each costs, and what it needs to try factoring again.
const BYTES_OF_A_COLUMN: usize = 160;

/// The sizes that every step's memory follows from.
struct Sizes<'a> {
    architecture: &'a Architecture,
    format: Format,
    threads: usize,
    /// The most in a pass.
    tokens: usize,
    /// The decoder, and a pass's batch with the row that is being added to it.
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
    let passes = passes(data);
    let capacity = capacity(&passes, threads)?;
    let tokens = capacity.tokens();
    let decoder = capacity.footprint(dimensions)?;
    let decoder = decoder.activations + decoder.logits + decoder.cache + decoder.scratch + 2 * Batch::footprint(tokens);
    let sizes = Sizes { architecture, format: scheme.into(), threads, tokens, decoder };

    let mut most = sizes.embedding()?;
    for layer in 0..dimensions.layers {
        for half in HALVES {
            most = most.max(sizes.half(layer, half)?);
        }
    }
    let throughout = size_of::<Pass>() * passes.capacity()
        + Scratch::footprint(threads)
        + Streams::bytes(tokens, dimensions.hidden)
        // Both models' containers, and the empty one for adapters.
        + 3 * Slots::<Tensor>::footprint(dimensions.layers);
    Ok((throughout + most, Streams::bytes(data.tokens(), dimensions.hidden)))
}

fn dense(spec: &TensorSpec) -> usize {
    F32 * spec.parameters()
}

fn stored<'s>(specs: impl IntoIterator<Item = &'s TensorSpec>) -> Result<usize, Error> {
    Ok(specs.into_iter().map(|spec| Storage::default().footprint(spec)).sum::<Result<_, _>>()?)
}

impl Sizes<'_> {
    /// A matrix with a row for each token of a pass.
    fn buffer(&self, width: usize) -> usize {
        F32 * self.tokens * width
    }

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

    fn half(&self, layer: usize, half: Half) -> Result<usize, Error> {
        let tensors = self.architecture.tensors();
        let vectors = stored(tensors.iter().filter(|spec| is_vector_of(layer, spec)))?;
        let mut original = vectors;
        let mut quantized = vectors;
        let mut transposing = 0;
        let mut most = 0;
        for stage in half {
            let specs: Vec<_> = tensors.iter().filter(|spec| is_in(stage, layer, spec)).collect();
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

    /// What `Quantizer::pack_factored` holds beside its arguments and its result, or reading its weight does.
    fn solving(&self, spec: &TensorSpec) -> Result<usize, Error> {
        let (outputs, inputs) = spec.matrix_shape();
        let tasks = self.threads.min(outputs.div_ceil(ROWS_OF_A_TASK));
        let scales = Quantizer::new(self.format).working_bytes(&spec.shape)?;
        let rounding = tasks * F32 * ROWS_OF_A_TASK * inputs + scales;
        Ok(BYTES_OF_A_COLUMN * inputs + rounding.max(spec.transposing_bytes()))
    }
}
