//! What a forward pass leaves for its backward pass, and the stamp that ties the two together.

use tightfit_quant_core::Random;
use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2};

use crate::{AdapterView, Error};

/// Floats at the end of every `saved`, which say what filled it.
pub const STAMP_LEN: usize = 2;

/// Stands in the stamp once a backward pass has overwritten the rest.
const USED: f32 = -1.0;
/// The values of a matrix that go into a stamp. Reading all of `x` again would cost as much as the adapter does.
const SAMPLES: usize = 16;

/// The parts of a caller's `saved`. The backward pass replaces them with gradients.
pub(crate) struct Saved<'a> {
    /// Between `A` and `B`.
    pub hidden: ArrayViewMut2<'a, f32>,
    /// DoRA's outputs before they are scaled; otherwise empty.
    pub unscaled: ArrayViewMut2<'a, f32>,
    /// The reciprocal of each row's length for DoRA; otherwise empty.
    pub inverses: &'a mut [f32],
    stamp: &'a mut [f32; STAMP_LEN],
}

impl<'a> Saved<'a> {
    /// Divides `saved` for a pass of `adapter` over `rows`.
    pub fn new(adapter: &AdapterView<'_>, rows: usize, saved: &'a mut [f32]) -> Result<Self, Error> {
        tightfit_quant_core::Error::check_shape("saved", &[saved.len()], &[adapter.saved_len(rows)])?;
        let rank = adapter.a.nrows();
        let magnitudes = adapter.magnitudes.map_or(0, <[f32]>::len);
        let (rest, stamp) = saved.split_last_chunk_mut().expect("the length was checked");
        let (hidden, rest) = rest.split_at_mut(rows * rank);
        let (inverses, unscaled) = rest.split_at_mut(magnitudes);
        let matrix = |width, values| ArrayViewMut2::from_shape((rows, width), values).expect("the length was checked");
        Ok(Self { hidden: matrix(rank, hidden), unscaled: matrix(magnitudes, unscaled), inverses, stamp })
    }

    /// Records the pass that filled it.
    pub fn stamp(&mut self, stamp: Stamp) {
        *self.stamp = [stamp.operands, stamp.masks];
    }

    /// Marks it as used, if the pass that filled it had this stamp.
    pub fn claim(&mut self, stamp: Stamp) -> Result<(), Error> {
        let [operands, masks] = *self.stamp;
        let problem = if operands == USED {
            "was used up by an earlier backward pass. Fill it again with `forward` or `save`"
        } else if operands != stamp.operands {
            "was not filled by a forward pass of this adapter, as it is now, on this `x`"
        } else if masks != stamp.masks {
            "was filled with other dropout. Give both passes the same rate, stream and keys"
        } else {
            self.stamp[0] = USED;
            return Ok(());
        };
        Err(Error::Saved { problem })
    }
}

/// Hashes of what a pass works on. They are whole numbers, so that they survive any copy of floats.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    operands: f32,
    /// Zero without dropout.
    masks: f32,
}

impl Stamp {
    /// That of a pass with no dropout.
    pub fn new(adapter: &AdapterView<'_>, x: ArrayView2<'_, f32>) -> Self {
        let matrices = samples(x).chain(samples(adapter.a)).chain(samples(adapter.b));
        let words = matrices.chain([adapter.scale]).map(|value| value.to_bits().into());
        Self { operands: hash(Random::new(0), words), masks: 0.0 }
    }

    /// That of the same pass with these masks. A rate of zero drops nothing, whatever the stream.
    pub fn with_masks(self, rate: f32, random: Random, keys: &[u64]) -> Self {
        if rate == 0.0 {
            return self;
        }
        Self { masks: hash(random.fork(rate.to_bits().into()), keys.iter().copied()), ..self }
    }
}

/// Values along the diagonal from one corner to the other.
fn samples(matrix: ArrayView2<'_, f32>) -> impl Iterator<Item = f32> {
    let (rows, columns) = matrix.dim();
    (0..SAMPLES).filter_map(move |step| matrix.get((step * rows / SAMPLES, step * columns / SAMPLES)).copied())
}

/// A whole number from 1 to 2²⁴.
fn hash(start: Random, words: impl Iterator<Item = u64>) -> f32 {
    ((words.fold(start, Random::fork).bits(0) >> 40) + 1) as f32
}
