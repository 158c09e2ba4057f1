//! Loading, streaming and hashing over a second `TensorSource`, which holds its tensors in memory.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tightfit_model::internal::{
    Base, ByteLayout, Slot, Storage, StoredTensor, TensorSource, TensorSpec, WeightSource, Weights,
};
use tightfit_model::{Architecture, Checkpoint, Error, Streamed};
use tightfit_quant_core::{Code, Format, PackedTensor, Part, Scheme};
use tightfit_testkit::{Tensors, assert_close, assert_error, fixture};

const NF4: Scheme = Scheme::new(Code::Nf4).with_double_quant(true);
/// The parts of a packed tensor, in the order of [`ByteLayout::Packed`].
const PARTS: [Part; 6] =
    [Part::Codes, Part::Scales, Part::Offsets, Part::NestedScales, Part::NestedOffset, Part::NestedMap];

/// Packed tensors by name. Unlike a safetensors folder, it has GPT-2's matrices as `[outputs, inputs]`.
#[derive(Debug, Default)]
struct MemorySource {
    tensors: BTreeMap<String, PackedTensor<'static>>,
    bytes_read: AtomicUsize,
    /// The calls that read floats, or a whole quantized tensor.
    other_reads: AtomicUsize,
    is_failing: AtomicBool,
}

impl MemorySource {
    /// The weights of a fixture, as Hugging Face's own crate reads them. Only its projections take `projections`.
    fn from_fixture(model: &str, projections: Format) -> Self {
        let file = Tensors::open(fixture(model).join("model.safetensors"));
        let mut source = Self::default();
        for spec in architecture(model).tensors() {
            let mut values = file.floats(&spec.name);
            if model == "gpt2" && spec.is_projection() {
                values = values.t().as_standard_layout().into_owned();
            }
            let format = if spec.is_projection() { projections } else { Format::Bf16 };
            source.tensors.insert(spec.name.clone(), PackedTensor::pack(&values, format).unwrap());
        }
        source
    }

    fn tensor(&self, spec: &TensorSpec) -> Result<&PackedTensor<'static>, Error> {
        if self.is_failing.load(Ordering::SeqCst) {
            return Err(self.tensor_error(spec, "is out of reach".into()));
        }
        Ok(&self.tensors[&spec.name])
    }
}

impl TensorSource for MemorySource {
    fn path(&self) -> &Path {
        Path::new("memory")
    }

    fn describe(&self, spec: &TensorSpec) -> Result<Option<StoredTensor>, Error> {
        let Some(tensor) = self.tensors.get(&spec.name) else { return Ok(None) };
        if tensor.shape() != spec.shape {
            return Err(self.tensor_error(spec, format!("has shape {:?}", tensor.shape())));
        }
        Ok(Some(tensor.format().into()))
    }

    fn byte_layout(&self, _spec: &TensorSpec) -> ByteLayout {
        ByteLayout::Packed
    }

    fn read_bytes(&self, spec: &TensorSpec, start: usize, out: &mut [u8]) -> Result<(), Error> {
        let tensor = self.tensor(spec)?;
        let mut bytes = PARTS.iter().flat_map(|&part| tensor.part(part)).skip(start);
        out.fill_with(|| *bytes.next().expect("the range is inside the tensor"));
        self.bytes_read.fetch_add(out.len(), Ordering::SeqCst);
        Ok(())
    }

    fn read_floats(&self, spec: &TensorSpec, start: usize, out: &mut [f32]) -> Result<(), Error> {
        self.other_reads.fetch_add(1, Ordering::SeqCst);
        Ok(self.tensor(spec)?.decode_into(start, out)?)
    }

    fn read_quantized(&self, spec: &TensorSpec) -> Result<PackedTensor<'static>, Error> {
        self.other_reads.fetch_add(1, Ordering::SeqCst);
        self.tensor(spec).cloned()
    }

    fn refuse_unknown_tensors(&self, architecture: &Architecture) -> Result<(), Error> {
        for name in self.tensors.keys() {
            if !architecture.tensors().iter().any(|spec| spec.name == *name) {
                return Err(Error::Description(format!("`{name}` is not known")));
            }
        }
        Ok(())
    }
}

fn architecture(model: &str) -> Architecture {
    Architecture::read(&fixture(model).join("config.json")).unwrap()
}

fn open_in_memory(model: &str, projections: Format) -> (Checkpoint, Arc<MemorySource>) {
    let source = Arc::new(MemorySource::from_fixture(model, projections));
    let checkpoint = Checkpoint::from_source(architecture(model), source.clone()).unwrap();
    (checkpoint, source)
}

fn load_from_folder(model: &str, storage: &Storage) -> Weights {
    Checkpoint::open(&fixture(model)).unwrap().load(storage).unwrap()
}

/// Asks for the layers as a forward and a backward pass do, and then in an order that defeats reading ahead.
fn assert_lends_layers(base: &mut Base, expected: &Weights) {
    let layers = expected.layers().len();
    let forward_and_back: Vec<usize> = (0..layers).chain((0..layers).rev()).collect();
    for (step, &index) in forward_and_back.iter().enumerate() {
        let next = forward_and_back.get(step + 1).copied();
        assert!(*base.layer(index, next).unwrap() == expected.layers()[index], "layer {index}");
    }
    for index in [layers - 1, 0, layers / 2, layers / 2, 1] {
        let wrong_guess = (index + 2) % layers;
        assert!(*base.layer(index, Some(wrong_guess)).unwrap() == expected.layers()[index], "layer {index}");
    }
}

#[test]
fn a_second_source_loads_the_same_weights_as_the_folder() {
    for model in ["deep", "llama", "gpt2"] {
        let (checkpoint, _) = open_in_memory(model, Format::Bf16);
        for storage in [Storage::default(), Storage::new(None, Some(Format::F32)), Storage::new(Some(NF4), None)] {
            assert!(checkpoint.load(&storage).unwrap() == load_from_folder(model, &storage), "{model}: {storage:?}");
        }
    }
}

#[test]
fn a_second_source_streams_the_same_layers_when_they_need_converting() {
    let folder = tempfile::tempdir().unwrap();
    for model in ["deep", "gpt2"] {
        let (checkpoint, _) = open_in_memory(model, Format::Bf16);
        for storage in [Storage::new(None, Some(Format::F32)), Storage::new(Some(NF4), None)] {
            let mut base = Base::load(&checkpoint, &storage, Streamed::Everything, folder.path()).unwrap();
            assert_lends_layers(&mut base, &load_from_folder(model, &storage));
        }
    }
}

#[test]
fn what_a_source_holds_packed_is_streamed_from_it_with_no_temporary_file() {
    let no_folder = fixture("no-such-folder");
    for (format, storage) in [(Format::Bf16, Storage::default()), (NF4.into(), Storage::new(Some(NF4), None))] {
        let (checkpoint, source) = open_in_memory("deep", format);
        let mut base = Base::load(&checkpoint, &Storage::default(), Streamed::Everything, &no_folder).unwrap();
        assert!(base.resident().layers().iter().all(|layer| layer.values().count() == 0));

        // Loading leaves the first layer in memory, and a pass reads each of the others once.
        source.bytes_read.store(0, Ordering::SeqCst);
        for index in 0..6 {
            let next = if index < 5 { Some(index + 1) } else { None };
            base.layer(index, next).unwrap();
        }
        let later_matrices =
            checkpoint.architecture().tensors().iter().filter(|spec| spec.is_projection() && spec.layer() > Some(0));
        let expected_bytes: usize = later_matrices.map(|spec| source.tensors[&spec.name].bytes()).sum();
        assert_eq!(source.bytes_read.load(Ordering::SeqCst), expected_bytes, "{format}");

        assert_lends_layers(&mut base, &load_from_folder("deep", &storage));
    }

    let (checkpoint, _) = open_in_memory("deep", Format::Bf16);
    let converted = Base::load(&checkpoint, &Storage::new(Some(NF4), None), Streamed::Everything, &no_folder);
    assert_error(converted, &["cannot write a temporary file", "no-such-folder"]);
}

#[test]
fn weights_that_have_been_hashed_are_not_read_again_to_be_checked() {
    for format in [Format::Bf16, NF4.into()] {
        let (checkpoint, source) = open_in_memory("deep", format);
        checkpoint.weights_fingerprint().unwrap();
        source.other_reads.store(0, Ordering::SeqCst);
        Base::load(&checkpoint, &Storage::default(), Streamed::Everything, Path::new("")).unwrap();
        // Only the final norm is read, and the first layer's vectors for each of the two buffers.
        let first_layer = checkpoint.architecture().tensors().iter().filter(|spec| spec.layer() == Some(0));
        let vectors = first_layer.filter(|spec| !spec.is_projection()).count();
        assert_eq!(source.other_reads.load(Ordering::SeqCst), 1 + 2 * vectors, "{format}");
    }
}

#[test]
fn rows_of_the_tables_are_streamed_from_a_second_source() {
    let file = Tensors::open(fixture("deep/model.safetensors"));
    let (checkpoint, _) = open_in_memory("deep", Format::Bf16);
    let mut base = Base::tables(&checkpoint).unwrap();
    let hidden = checkpoint.architecture().dimensions().hidden;
    for (slot, name, rows) in
        [(Slot::Embedding, "model.embed_tokens.weight", 7..8), (Slot::Head, "lm_head.weight", 100..300)]
    {
        assert!(base.resident().get(slot).is_none());
        let matrix = base.rows(slot, rows.clone()).unwrap();
        let mut values = vec![0.0; rows.len() * hidden];
        for (row, out) in values.chunks_mut(hidden).enumerate() {
            matrix.read_row(row, out).unwrap();
        }
        let table = file.floats(name);
        assert_close(name, &values, table.iter().skip(rows.start * hidden).take(values.len()), 0.0);
        assert!(base.rows(slot, 300..301).is_err());
    }
}

#[test]
fn the_same_weights_have_the_same_fingerprints_in_either_source() {
    let from_folder = Checkpoint::open(&fixture("deep")).unwrap();
    let (in_memory, _) = open_in_memory("deep", Format::Bf16);
    assert_eq!(in_memory.weights_fingerprint().unwrap(), from_folder.weights_fingerprint().unwrap());
    assert_eq!(in_memory.fingerprint().unwrap(), from_folder.fingerprint().unwrap());

    let (quantized, _) = open_in_memory("deep", NF4.into());
    assert_ne!(quantized.weights_fingerprint().unwrap(), from_folder.weights_fingerprint().unwrap());
}

#[test]
fn a_failed_read_names_the_tensor_and_streaming_goes_on_after_it() {
    let (checkpoint, source) = open_in_memory("deep", Format::Bf16);
    let mut base = Base::load(&checkpoint, &Storage::default(), Streamed::Everything, Path::new("")).unwrap();
    source.is_failing.store(true, Ordering::SeqCst);
    assert_error(base.layer(3, None), &["memory", "model.layers.3.", "is out of reach"]);
    source.is_failing.store(false, Ordering::SeqCst);
    assert_lends_layers(&mut base, &load_from_folder("deep", &Storage::default()));
}

#[test]
fn a_source_is_checked_against_the_architecture() {
    let open_with_norm_as = |names: &[&str]| {
        let mut source = MemorySource::from_fixture("deep", Format::Bf16);
        let norm = source.tensors.remove("model.norm.weight").unwrap();
        for name in names {
            source.tensors.insert(name.to_string(), norm.clone());
        }
        Checkpoint::from_source(architecture("deep"), Arc::new(source))
    };
    assert_error(open_with_norm_as(&[]), &["memory", "`model.norm.weight` is missing"]);
    assert_error(open_with_norm_as(&["model.norm.weight", "lm_head.weight"]), &["lm_head.weight", "shape [12]"]);
    assert_error(open_with_norm_as(&["model.norm.weight", "spare"]), &["`spare` is not known"]);
}
