//! Hashes that tell a model from another of the same shapes.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tightfit_quant_core::{PackedTensor, Part, Random, parallel};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::{Checkpoint, Error, Rope, Slot, Storage, Tensor, TensorSpec, WeightSource};

/// In the metadata of a quantized copy, the fingerprint of the model that it was made from.
pub(crate) const ORIGINAL_KEY: &str = "tightfit.original_fingerprint";

/// A hash of all of a model's weights, written as 16 hexadecimal digits.
///
/// Floats are hashed as f32, so it does not depend on how they are sharded, or on a conversion that loses nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Fingerprint(u64);

impl Fingerprint {
    fn of(tensor_hashes: &[u64]) -> Self {
        Self(xxh3_64(bytemuck::cast_slice(tensor_hashes)))
    }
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

/// Codes and scales are hashed as they are, since decoding may round differently from one CPU to another.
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
        self.tensor_hashes().map(Fingerprint::of)
    }

    /// If it is a copy that tightfit quantized, the fingerprint of the original.
    pub fn original_fingerprint(&self) -> Option<Fingerprint> {
        self.architecture().quantization()?;
        self.files.metadata(ORIGINAL_KEY)?.parse().ok()
    }

    /// The fingerprint that a copy would have whose layers are quantized as in `weights`, which were loaded from this
    /// checkpoint with `storage`.
    ///
    /// # Errors
    /// If a tensor cannot be read.
    #[doc(hidden)]
    pub fn quantized_fingerprint(
        &self,
        storage: &Storage,
        weights: &mut dyn WeightSource,
    ) -> Result<Fingerprint, Error> {
        let mut hashes = self.tensor_hashes()?.to_vec();
        for (spec, hash) in self.architecture().tensors().iter().zip(&mut hashes) {
            let format = storage.format_of(spec);
            if format.scheme().is_some()
                && format != spec.stored
                && let Slot::Layer(layer, slot) = spec.slot
                && let Some(Tensor::Packed(tensor)) = weights.layer(layer, None)?.get(slot)
            {
                *hash = hash_packed(tensor);
            }
        }
        Ok(Fingerprint::of(&hashes))
    }

    fn tensor_hashes(&self) -> Result<&[u64], Error> {
        if let Some(hashes) = self.tensor_hashes.get() {
            return Ok(hashes);
        }
        let specs = self.architecture().tensors();
        let mut hashes = vec![0; specs.len()];
        let floats = specs.iter().zip(&mut hashes).filter(|(spec, _)| spec.stored.scheme().is_none());
        parallel::try_for_each(floats, |(spec, hash)| self.hash_floats(spec).map(|found| *hash = found))?;
        for (spec, hash) in specs.iter().zip(&mut hashes).filter(|(spec, _)| spec.stored.scheme().is_some()) {
            *hash = hash_packed(&self.read_packed(spec, spec.stored)?);
        }
        Ok(self.tensor_hashes.get_or_init(|| hashes))
    }

    fn hash_floats(&self, spec: &TensorSpec) -> Result<u64, Error> {
        const PIECE: usize = 8192;
        let (file, info) = self.files.locate(&spec.name)?;
        let mut hasher = Xxh3Default::new();
        let mut buffer = [0.0; PIECE];
        for start in (0..spec.parameters()).step_by(PIECE) {
            let piece = &mut buffer[..PIECE.min(spec.parameters() - start)];
            file.read_floats(info, start, piece)?;
            hasher.update(bytemuck::cast_slice(piece));
        }
        Ok(hasher.digest())
    }

    /// A hash of its constants, such as the rotary base, and of a sample of each tensor. Checkpoints of runs hold it.
    pub fn fingerprint(&self) -> Result<u64, Error> {
        const SAMPLE: usize = 256;
        let (maths, mut sample) = (self.architecture().maths(), [0; SAMPLE]);
        let frequencies = [&maths.rope, &maths.window_rope].into_iter().flatten().flat_map(Rope::frequencies);
        // Powers may round differently from one system to another.
        let constants =
            [maths.epsilon, maths.attention_scale].into_iter().chain(frequencies).map(|value| value.to_bits() >> 12);
        let window = self.architecture().dimensions().window.unwrap_or(0) as u64;
        let mut hash = constants.fold(Random::new(window), |hash, bits| hash.fork(bits.into()));
        for spec in self.architecture().tensors() {
            let (file, info) = self.files.locate(&spec.name)?;
            let sample = &mut sample[..SAMPLE.min(info.bytes())];
            file.read_bytes(info, (info.bytes() - sample.len()) / 2, sample)?;
            hash = sample.iter().fold(hash.fork(info.bytes() as u64), |hash, &byte| hash.fork(byte.into()));
        }
        Ok(hash.bits(0))
    }
}
