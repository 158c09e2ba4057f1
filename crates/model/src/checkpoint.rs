//! A Hugging Face folder, read a tensor at a time.

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use tightfit_quant_core::ndarray::{Array2, ShapeBuilder};
use tightfit_quant_core::{Format, PackedTensor, Quantizer};

use crate::files::Files;
use crate::outline::HEAD;
use crate::{Architecture, CONFIG_FILE, Error, Slot, Storage, Tensor, TensorSpec, Values, Weights, quantized};

/// An open model folder, checked to hold exactly the tensors that its config calls for.
#[derive(Debug)]
pub struct Checkpoint {
    architecture: Architecture,
    pub(crate) files: Arc<Files>,
    /// A hash of each tensor, once one has been asked for.
    pub(crate) tensor_hashes: OnceLock<Vec<u64>>,
}

impl Checkpoint {
    /// Reads the config and the files' headers.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let mut architecture = Architecture::read(&folder.join(CONFIG_FILE))?;
        let head = TensorSpec::plain(Slot::Head, HEAD.into(), &architecture.tensors()[0].shape, Format::F32);
        let (mut files, prefix) = (Files::open(folder)?, architecture.table_entry().prefix);
        if !files.tensors().any(|(_, info)| info.name().starts_with(prefix)) {
            files.missing_prefix = prefix;
        }
        let has_spare_head = architecture.head_slot() != Slot::Head && files.find(&head.name).is_some();
        architecture.outline.tensors.extend(has_spare_head.then_some(head));

        let mut known = HashSet::new();
        for spec in &mut architecture.outline.tensors {
            if let Some(found) = quantized::find(&files, spec)? {
                (spec.stored, spec.extra_bytes) = (found.scheme.into(), found.extra_bytes());
                known.extend(found.names);
            } else {
                spec.stored = float_format(&files, spec)?;
                known.insert(spec.name.clone());
            }
        }
        refuse_others(&files, known, architecture.family())?;

        let mut checkpoint = Self { architecture, files: files.into(), tensor_hashes: OnceLock::new() };
        // As in transformers, a head that differs from the embedding stays untied, whatever the config says.
        if let (true, [embedding, .., head]) = (has_spare_head, checkpoint.architecture.tensors())
            && checkpoint.are_equal(embedding, head)?
        {
            checkpoint.architecture.outline.tensors.pop();
        }
        Ok(checkpoint)
    }

    /// The architecture, with each tensor's format as the files have it.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// Reads every weight. Beyond the result, it holds only the scales of one tensor and a slice for each thread.
    #[doc(hidden)]
    pub fn load(&self, storage: &Storage) -> Result<Weights, Error> {
        self.load_some(storage, |_| true)
    }

    /// Reads the weights that are `wanted`.
    #[doc(hidden)]
    pub fn load_some(&self, storage: &Storage, wanted: impl Fn(&TensorSpec) -> bool) -> Result<Weights, Error> {
        let mut weights = Weights::new(&self.architecture);
        for spec in self.architecture.tensors().iter().filter(|spec| wanted(spec)) {
            let tensor = match spec.shape.len() {
                1 => Tensor::Dense(self.read_dense(spec)?),
                _ => Tensor::Packed(self.read_packed(spec, storage.format_of(spec))?.into()),
            };
            weights.insert(spec.slot, tensor);
        }
        Ok(weights)
    }

    /// A tensor that is stored as floats, packed into `format`; or one that is stored in `format`, as it is.
    #[doc(hidden)]
    pub fn read_packed(&self, spec: &TensorSpec, format: Format) -> Result<PackedTensor<'static>, Error> {
        if let Some(found) = quantized::find(&self.files, spec)?.filter(|found| format == found.scheme.into()) {
            return found.read(&self.files, spec);
        }
        let values = self.values(spec)?;
        let packed = Quantizer::new(format).pack_with(&spec.shape, |start, out| values.read(start, out));
        packed.map_err(|error| match error {
            Error::Format(cause) => self.files.error(&spec.name, format!("cannot be loaded as {format}: {cause}")),
            other => other,
        })
    }

    /// A tensor that is stored as floats, as a matrix. A vector is one row.
    #[doc(hidden)]
    pub fn read_dense(&self, spec: &TensorSpec) -> Result<Array2<f32>, Error> {
        self.files.require_shape(&spec.name, &spec.float_shape())?;
        let values = self.files.floats(&spec.name)?;
        let matrix =
            Array2::from_shape_vec(spec.matrix_shape().set_f(spec.is_transposed), values).expect("of this shape");
        Ok(if spec.is_transposed { matrix.as_standard_layout().into_owned() } else { matrix })
    }

    /// A reader of a tensor that is stored as floats.
    #[doc(hidden)]
    pub fn values(&self, spec: &TensorSpec) -> Result<Values<'_>, Error> {
        Values::new(&self.files, spec)
    }

    fn are_equal(&self, one: &TensorSpec, other: &TensorSpec) -> Result<bool, Error> {
        const CHUNK: usize = 8192;
        if one.stored.scheme().or(other.stored.scheme()).is_some() {
            return Ok(false);
        }
        let (first, second) = (self.values(one)?, self.values(other)?);
        let (mut ours, mut theirs) = ([0.0; CHUNK], [0.0; CHUNK]);
        for start in (0..one.parameters()).step_by(CHUNK) {
            let len = CHUNK.min(one.parameters() - start);
            first.read(start, &mut ours[..len])?;
            second.read(start, &mut theirs[..len])?;
            if ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn float_format(files: &Files, spec: &TensorSpec) -> Result<Format, Error> {
    let dtype = files.locate(&spec.name)?.1.dtype();
    let problem =
        format!("is {dtype:?}, and has no quantization state beside it. Use a checkpoint in F32, F16 or BF16");
    let format = files.float_format(&spec.name).ok_or_else(|| files.error(&spec.name, problem))?;
    files.require_shape(&spec.name, &spec.float_shape()).map(|()| format)
}

fn refuse_others(files: &Files, mut known: HashSet<String>, family: &str) -> Result<(), Error> {
    // Old checkpoints hold the rotary frequencies or the causal mask, which transformers works out afresh too.
    let is_constant =
        |name: &str| [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"].iter().any(|end| name.ends_with(end));
    let mut is_known = |name: &str| known.remove(name) || known.remove(&format!("{}{name}", files.missing_prefix));
    let other = files.tensors().find(|(_, info)| !is_known(info.name()) && !is_constant(info.name()));
    other.map_or(Ok(()), |(file, info)| {
        let problem = format!(
            "has no place in the {family} model that {CONFIG_FILE} describes, or is there twice. Check that the two \
             belong together"
        );
        Err(file.tensor_error(info.name(), problem).into())
    })
}
