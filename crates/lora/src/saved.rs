//! What a forward pass leaves for its backward pass, and the stamp that ties the two together.

use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2};
use tightfit_quant_core::{Error as TensorError, Random};

use crate::{AdapterView, Error};

/// The number of floats at the end of every `saved` that say which pass filled it.
pub const STAMP_LEN: usize = 2;

/// This replaces the start of the stamp once a backward pass has overwritten the rest of `saved`.
const USED: f32 = -1.0;
/// How many values of a matrix go into a stamp. Reading all of `x` again would cost as much as the adapter does.
const SAMPLES: usize = 16;

/// The total length of the parts of a [`Saved`] for `rows` rows.
pub(crate) fn saved_len(rank: usize, magnitudes: usize, rows: usize) -> usize {
    // DoRA also saves the outputs before they are scaled, and the lengths of the weight's rows.
    rows.saturating_mul(rank + magnitudes).saturating_add(magnitudes + STAMP_LEN)
}

/// The parts of a caller's `saved`. The backward pass replaces them with gradients.
pub(crate) struct Saved<'a> {
    /// The `[rows, rank]` activations between `A` and `B`.
    pub hidden: ArrayViewMut2<'a, f32>,
    /// DoRA's `[rows, outputs]` outputs before they are scaled. It is empty without DoRA.
    pub unscaled: ArrayViewMut2<'a, f32>,
    /// The reciprocal of the length of each row of the merged weight. It is empty without DoRA.
    pub inverse_lengths: &'a mut [f32],
    stamp: &'a mut [f32; STAMP_LEN],
}

impl<'a> Saved<'a> {
    /// Divides `saved` for a pass of `adapter` over `rows`.
    pub fn new(adapter: &AdapterView<'_>, rows: usize, saved: &'a mut [f32]) -> Result<Self, Error> {
        TensorError::check_shape("saved", &[saved.len()], &[adapter.saved_len(rows)])?;
        let rank = adapter.a.nrows();
        let magnitudes = adapter.magnitudes_len();
        let (rest, stamp) = saved.split_last_chunk_mut().expect("the length was checked");
        let (hidden, rest) = rest.split_at_mut(rows * rank);
        let (inverse_lengths, unscaled) = rest.split_at_mut(magnitudes);
        let matrix = |width, values| ArrayViewMut2::from_shape((rows, width), values).expect("the length was checked");
        Ok(Self { hidden: matrix(rank, hidden), unscaled: matrix(magnitudes, unscaled), inverse_lengths, stamp })
    }

    /// Records the pass that filled it.
    pub fn set_stamp(&mut self, stamp: Stamp) {
        *self.stamp = [stamp.operands, stamp.masks];
    }

    /// Checks that the pass that filled it had the `expected` stamp, and marks it as used.
    pub fn consume(&mut self, expected: Stamp) -> Result<(), Error> {
        let refuse = |problem| Err(Error::Saved { problem });
        let [operands, masks] = *self.stamp;
        if operands == USED {
            return refuse("was used up by an earlier backward pass. Fill it again with `forward` or `save`");
        }
        if operands != expected.operands {
            return refuse("was not filled by a forward pass of this adapter, as it is now, on this `x`");
        }
        if masks != expected.masks {
            return refuse("was filled with other dropout. Give both passes the same rate, stream and keys");
        }
        self.stamp[0] = USED;
        Ok(())
    }
}

/// Hashes of what a pass works on. They are whole numbers, so that they survive any copy of floats.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    /// The hash of the input, the adapter's matrices and its scale.
    operands: f32,
    /// The hash of the dropout's rate, stream and keys. It is zero without dropout.
    masks: f32,
}

impl Stamp {
    /// The stamp of a pass with no dropout.
    pub fn new(adapter: &AdapterView<'_>, x: ArrayView2<'_, f32>) -> Self {
        let matrices = samples(x).chain(samples(adapter.a)).chain(samples(adapter.b));
        let words = matrices.chain([adapter.scale]).map(|value| value.to_bits().into());
        Self { operands: hash(Random::new(0), words), masks: 0.0 }
    }

    /// The stamp of the same pass with these masks. A rate of zero drops nothing, whatever the stream.
    pub fn with_masks(self, rate: f32, random: Random, keys: &[u64]) -> Self {
        if rate == 0.0 {
            return self;
        }
        let start = random.fork(rate.to_bits().into());
        Self { masks: hash(start, keys.iter().copied()), ..self }
    }
}

/// Picks values along the diagonal, from one corner to the other.
fn samples(matrix: ArrayView2<'_, f32>) -> impl Iterator<Item = f32> {
    let (rows, columns) = matrix.dim();
    (0..SAMPLES).filter_map(move |step| matrix.get((step * rows / SAMPLES, step * columns / SAMPLES)).copied())
}

/// Hashes `words` to a whole number from 1 to 2²⁴, which a float holds exactly.
fn hash(start: Random, words: impl Iterator<Item = u64>) -> f32 {
    let mut stream = start;
    for word in words {
        stream = stream.fork(word);
    }
    let top_24_bits = stream.bits(0) >> 40;
    (top_24_bits + 1) as f32
}
