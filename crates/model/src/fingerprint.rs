//! Hashes that tell a model from another of the same shapes.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tightfit_quant_core::internal::parallel;
use tightfit_quant_core::{PackedTensor, Part, Random};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::{Base, Checkpoint, Error, ReadingProgress, ReadingStage, Storage, Tensor, TensorSpec, WeightSource};

/// The key under which a quantized copy's metadata has the fingerprint of the model that it was made from.
pub(crate) const ORIGINAL_KEY: &str = "tightfit.original_fingerprint";

/// A hash of all of a model's weights, written as 16 hexadecimal digits.
///
/// Floats are hashed as f32, so it does not depend on how they are sharded, or on a conversion that loses nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Fingerprint(u64);

impl Fingerprint {
    fn of(tensor_hashes: &[TensorHash]) -> Self {
        let hashes: Vec<u64> = tensor_hashes.iter().map(|tensor| tensor.hash).collect();
        Self(xxh3_64(bytemuck::cast_slice(&hashes)))
    }
}

/// What reading all of a tensor has shown.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TensorHash {
    hash: u64,
    /// Whether all its values are finite, so that it can be used as it is stored.
    is_sound: bool,
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for Fingerprint {
    type Err = ParseIntError;

    fn from_str(digits: &str) -> Result<Self, ParseIntError> {
        u64::from_str_radix(digits, 16).map(Self)
    }
}

impl From<Fingerprint> for String {
    fn from(fingerprint: Fingerprint) -> Self {
        fingerprint.to_string()
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = ParseIntError;

    fn try_from(digits: String) -> Result<Self, ParseIntError> {
        digits.parse()
    }
}

/// Hashes the codes and scales as they are, since decoding may round differently from one CPU to another.
fn hash_packed(tensor: &PackedTensor<'_>) -> u64 {
    let mut hasher = Xxh3Default::new();
    for part in [Part::Codes, Part::Scales, Part::Offsets, Part::NestedScales, Part::NestedOffset, Part::NestedMap] {
        hasher.update(tensor.part(part));
    }
    hasher.digest()
}

impl Checkpoint {
    /// The fingerprint of its weights. The first call reads them all, and holds one quantized tensor at a time.
    ///
    /// # Errors
    /// If a tensor cannot be read.
    pub fn weights_fingerprint(&self) -> Result<Fingerprint, Error> {
        self.weights_fingerprint_with_progress(ReadingProgress::default())
    }

    /// Like [`weights_fingerprint`](Self::weights_fingerprint). Only the call that reads the weights has any progress.
    ///
    /// # Errors
    /// If a tensor cannot be read, or `progress` asks for a stop.
    #[doc(hidden)]
    pub fn weights_fingerprint_with_progress(&self, progress: ReadingProgress<'_>) -> Result<Fingerprint, Error> {
        self.as_stored().tensor_hashes(progress).map(Fingerprint::of)
    }

    /// The fingerprint of the original model, if this is a copy that tightfit quantized.
    pub fn original_fingerprint(&self) -> Option<Fingerprint> {
        self.architecture().quantization()?;
        self.source.metadata(ORIGINAL_KEY)?.parse().ok()
    }

    /// The fingerprint of a copy that has its layers quantized as in `weights`. Those must have been loaded from this
    /// checkpoint with `storage`.
    ///
    /// # Errors
    /// If a tensor cannot be read.
    #[doc(hidden)]
    pub fn quantized_fingerprint(&self, storage: &Storage, weights: &mut Base) -> Result<Fingerprint, Error> {
        let mut hashes = self.as_stored().tensor_hashes(ReadingProgress::default())?.to_vec();
        for (spec, tensor) in self.as_stored().architecture().tensors().iter().zip(&mut hashes) {
            let format = storage.format_of(spec);
            let was_quantized_on_loading = format.scheme().is_some() && format != spec.stored;
            if !was_quantized_on_loading || spec.layer().is_none() {
                continue;
            }
            if let Some(hash) = weights.streamed.spilled_hash(spec.slot) {
                tensor.hash = hash;
            } else if let Some(Tensor::Packed(packed)) = weights.tensor(spec.slot)? {
                tensor.hash = hash_packed(packed);
            }
        }
        Ok(Fingerprint::of(&hashes))
    }

    /// Whether hashing has read the tensor at `index` and found it sound, so that it need not be read to be checked.
    pub(crate) fn is_known_to_be_sound(&self, index: usize) -> bool {
        let is_changed = self.unchanged.is_some() && self.architecture().tensors()[index].slot.is_table();
        !is_changed && self.as_stored().tensor_hashes.get().is_some_and(|hashes| hashes[index].is_sound)
    }

    fn as_stored(&self) -> &Self {
        self.unchanged.as_deref().unwrap_or(self)
    }

    fn tensor_hashes(&self, progress: ReadingProgress<'_>) -> Result<&[TensorHash], Error> {
        if let Some(hashes) = self.tensor_hashes.get() {
            return Ok(hashes);
        }
        let specs = self.architecture().tensors();
        let counter = progress.begin(ReadingStage::Hashing, specs.len())?;
        let mut hashes = vec![TensorHash::default(); specs.len()];
        let floats = specs.iter().zip(&mut hashes).filter(|(spec, _)| !spec.is_quantized());
        parallel::try_for_each(floats, |(spec, hash)| -> Result<(), Error> {
            *hash = self.hash_floats(spec)?;
            counter.advance()
        })?;
        // A quantized tensor is read whole, so these are hashed one at a time.
        for (spec, hash) in specs.iter().zip(&mut hashes) {
            if spec.is_quantized() {
                // The read fails if the tensor is not sound.
                *hash = TensorHash { hash: hash_packed(&self.source.read_quantized(spec)?), is_sound: true };
                counter.advance()?;
            }
        }
        Ok(self.tensor_hashes.get_or_init(|| hashes))
    }

    fn hash_floats(&self, spec: &TensorSpec) -> Result<TensorHash, Error> {
        const CHUNK: usize = 8192;
        let mut hasher = Xxh3Default::new();
        let mut buffer = [0.0f32; CHUNK];
        let mut is_sound = true;
        for start in (0..spec.parameters()).step_by(CHUNK) {
            let chunk = &mut buffer[..CHUNK.min(spec.parameters() - start)];
            self.source.read_floats(spec, start, chunk)?;
            hasher.update(bytemuck::cast_slice(chunk));
            // Without an early exit, this loop is vectorized.
            for value in chunk {
                is_sound &= value.is_finite();
            }
        }
        Ok(TensorHash { hash: hasher.digest(), is_sound })
    }

    /// A quick hash of the model's constants, such as the rotary base, and of a few bytes from the middle of each
    /// tensor. A run's checkpoint holds it, so that the run is not resumed on another model.
    ///
    /// # Errors
    /// If a tensor cannot be read.
    pub fn fingerprint(&self) -> Result<u64, Error> {
        const SAMPLE_BYTES: usize = 256;
        let mut hash = self.hash_constants();
        let mut buffer = [0; SAMPLE_BYTES];
        for spec in self.architecture().tensors() {
            let code_bytes = spec.stored.part_bytes(&spec.shape, Part::Codes)?;
            let sample = &mut buffer[..SAMPLE_BYTES.min(code_bytes)];
            let start = (code_bytes - sample.len()) / 2;
            self.source.read_bytes(spec, start, sample)?;
            hash = hash.fork(code_bytes as u64);
            for &byte in sample.iter() {
                hash = hash.fork(byte.into());
            }
        }
        Ok(hash.bits(0))
    }

    fn hash_constants(&self) -> Random {
        let maths = self.architecture().maths();
        let mut constants = vec![maths.epsilon, maths.attention_scale];
        for rope in maths.rope.iter().chain(&maths.window_rope) {
            constants.extend(rope.frequencies());
        }
        // Only what a model has counts, so that the hash of one without these stays what checkpoints hold.
        constants.extend([maths.residual_scale, maths.logit_scale].into_iter().filter(|&scale| scale != 1.0));
        constants.extend(maths.attention_cap.into_iter().chain(maths.logit_cap));
        let window = self.architecture().dimensions().window.unwrap_or(0);
        let mut hash = Random::new(window as u64);
        for constant in constants {
            // The last bits are left out, as powers may round differently from one system to another.
            let leading_bits = constant.to_bits() >> 12;
            hash = hash.fork(leading_bits.into());
        }
        hash
    }
}
