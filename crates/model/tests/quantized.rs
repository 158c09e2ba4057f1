//! Quantized checkpoints, against those that transformers and bitsandbytes saved.

use std::path::Path;

use serde_json::{Value, json};
use tightfit_model::internal::{Base, CheckpointWriter, Storage, WeightSource};
use tightfit_model::{Architecture, Checkpoint, Error, Streamed};
use tightfit_quant_core::ndarray::ArrayD;
use tightfit_quant_core::{Code, Format, Grouping, Scheme, Symmetry};
use tightfit_testkit::{
    Tensors, assert_close, assert_error, assert_relative, copy_fixture, edit_json, fixture, read_json,
};

/// The weight that these tests look at.
const KEY: &str = "model.layers.1.self_attn.k_proj.weight";
const WEIGHTS: &str = "model.safetensors";
const NF4: Scheme = Scheme::new(Code::Nf4).with_double_quant(true);

/// The values of [`KEY`] in the model in `folder`.
fn decoded(folder: &Path) -> Result<ArrayD<f32>, Error> {
    let checkpoint = Checkpoint::open(folder)?;
    let spec = checkpoint.architecture().tensors().iter().find(|spec| spec.name == KEY).unwrap();
    let tensor = checkpoint.read_packed(spec, spec.stored)?;
    assert_eq!(tensor.bytes(), Storage::default().footprint(spec)?);
    Ok(tensor.to_array())
}

/// A folder with our quantized copy of a fixture.
fn quantized(model: &str, scheme: Scheme) -> tempfile::TempDir {
    let original = Checkpoint::open(&fixture(model)).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let storage = Storage::new(Some(scheme), Some(Format::F32));
    let mut writer = CheckpointWriter::create(&original, folder.path(), storage).unwrap();
    for spec in original.architecture().tensors() {
        if spec.is_projection() {
            let tensor = original.read_packed(spec, scheme.into()).unwrap();
            writer.write_packed(spec, &tensor).unwrap();
        } else {
            let values = original.values(spec).unwrap();
            writer.write_floats(spec, |start, out| values.read(start, out)).unwrap();
        }
    }
    writer.finish().unwrap();
    folder
}

#[test]
fn their_checkpoints_decode_to_their_weights() {
    let expected = Tensors::open(fixture("llama-quantized-expected.safetensors"));
    for case in ["nf4", "fp4", "mixed", "int8"] {
        let ours = decoded(&fixture(&format!("llama-{case}"))).unwrap();
        assert_relative(case, &ours, &expected.floats(&format!("{case}.weight")), 1e-6);
    }
}

/// Compares the JSON of two 4-bit states. Their offset is a mean, whose last bits depend on how it was summed.
fn assert_same_state(name: &str, ours: &[u8], theirs: &[u8]) {
    let mut ours: Value = serde_json::from_slice(ours).unwrap();
    let mut theirs: Value = serde_json::from_slice(theirs).unwrap();
    let take_offset = |state: &mut Value| state["nested_offset"].take().as_f64().unwrap_or(0.0) as f32;
    assert_close(name, &[take_offset(&mut ours)], &[take_offset(&mut theirs)], 1e-7);
    assert_eq!(ours, theirs);
}

#[test]
fn ours_have_the_same_tensors_as_theirs() {
    for (case, scheme) in [("nf4", NF4), ("fp4", Scheme::new(Code::Fp4)), ("int8", Scheme::new(Code::Int8))] {
        let our_folder = quantized("llama", scheme);
        let their_folder = fixture(&format!("llama-{case}"));
        let ours = Tensors::open(our_folder.path().join(WEIGHTS));
        let theirs = Tensors::open(their_folder.join(WEIGHTS));
        assert_eq!(ours.names(), theirs.names());
        for name in theirs.names() {
            if name.contains("quant_state") {
                assert_same_state(&name, ours.bytes(&name), theirs.bytes(&name));
                continue;
            }
            assert_eq!(ours.describe(&name), theirs.describe(&name), "{name}");
            // Double-quantized scales depend on how a mean was summed, and LLM.int8 rounds through f16.
            let may_differ = (case == "nf4" && name.ends_with("absmax")) || (case == "int8" && name.contains("proj"));
            assert!(may_differ || ours.bytes(&name) == theirs.bytes(&name), "{case}: {name}");
        }
        assert_relative(case, &decoded(our_folder.path()).unwrap(), &decoded(&their_folder).unwrap(), 0.008);

        let our_config = read_json(our_folder.path().join("config.json"));
        let their_config = read_json(their_folder.join("config.json"));
        for (field, value) in our_config["quantization_config"].as_object().unwrap() {
            assert_eq!(*value, their_config["quantization_config"][field], "{case}: {field}");
        }
    }
}

#[test]
fn every_layout_reads_back_what_was_written_and_its_config_says_so() {
    let int4 = Scheme::new(Code::Int4);
    let schemes = [
        NF4,
        NF4.with_grouping(Grouping::Block(50)),
        int4.with_symmetry(Symmetry::Affine),
        int4.with_symmetry(Symmetry::ZeroPoint).with_double_quant(true),
        Scheme::new(Code::Int8).with_grouping(Grouping::Tensor),
    ];
    for scheme in schemes {
        let original = Checkpoint::open(&fixture("llama-biased")).unwrap();
        let folder = quantized("llama-biased", scheme);
        let written = Checkpoint::open(folder.path()).unwrap().load(&Storage::default()).unwrap();
        assert!(written == original.load(&Storage::new(Some(scheme), Some(Format::F32))).unwrap(), "{scheme:?}");
        assert_eq!(Architecture::read(&folder.path().join("config.json")).unwrap().quantization(), Some(scheme));
    }
}

/// Streams the model in `folder` with nowhere to put a temporary file, and compares each layer with the loaded one.
fn assert_streams_from_its_own_files(folder: &Path) {
    let checkpoint = Checkpoint::open(folder).unwrap();
    let storage = Storage::default();
    let loaded = checkpoint.load(&storage).unwrap();
    let mut base = Base::load(&checkpoint, &storage, Streamed::Everything, &fixture("no-such-folder")).unwrap();
    let layers = 0..loaded.layers().len();
    for index in layers.clone().chain(layers.rev()) {
        assert!(*base.layer(index, None).unwrap() == loaded.layers()[index], "{}: {index}", folder.display());
    }
}

#[test]
fn every_layout_streams_from_its_own_files() {
    for case in ["llama-nf4", "llama-fp4", "llama-mixed", "llama-int8", "stored/checkpoint-v1"] {
        assert_streams_from_its_own_files(&fixture(case));
    }
    let zero_points = Scheme::new(Code::Int4).with_symmetry(Symmetry::ZeroPoint).with_double_quant(true);
    for (model, scheme) in [("deep", NF4), ("deep", zero_points), ("gpt2", NF4), ("gpt2", Scheme::new(Code::Int8))] {
        assert_streams_from_its_own_files(quantized(model, scheme).path());
    }
}

#[test]
fn a_weight_streams_when_its_parts_are_in_different_shards() {
    for case in ["llama-nf4", "llama-int8", "stored/checkpoint-v1"] {
        let folder = tempfile::tempdir().unwrap();
        copy_fixture(case, folder.path());
        let whole = Tensors::open(folder.path().join(WEIGHTS));
        std::fs::remove_file(folder.path().join(WEIGHTS)).unwrap();
        let shard_of = |name: &str| if name.ends_with(".weight") { "codes.safetensors" } else { "rest.safetensors" };
        for shard in ["codes.safetensors", "rest.safetensors"] {
            let keep = |name: &str| if shard_of(name) == shard { vec![name.into()] } else { Vec::new() };
            whole.save_renamed(folder.path().join(shard), keep);
        }
        let index: Value = whole.names().iter().map(|name| (name.clone(), shard_of(name))).collect();
        let index = json!({"weight_map": index}).to_string();
        std::fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
        assert_streams_from_its_own_files(folder.path());
    }
}

#[test]
fn converted_scales_and_stored_levels_are_streamed_and_damaged_scales_are_refused() {
    let scales = format!("{KEY}.absmax");
    // Each pair of bytes is the bf16 0.0115.
    assert_streams_from_its_own_files(with_replaced("llama-fp4", &scales, "BF16", &[0x3c; 64]).path());
    let levels = format!("{KEY}.nested_quant_map");
    assert_streams_from_its_own_files(with_replaced("llama-nf4", &levels, "F32", &[0x3c; 1024]).path());

    let damaged = with_replaced("llama-fp4", &scales, "F32", &[0xff; 128]);
    let checkpoint = Checkpoint::open(damaged.path()).unwrap();
    assert_error(Base::load(&checkpoint, &Storage::default(), Streamed::Everything, damaged.path()), &[KEY, "NaN"]);
}

#[test]
fn hashing_does_not_hide_streamed_floats_that_are_not_finite() {
    let damaged = tempfile::tempdir().unwrap();
    copy_fixture("llama", damaged.path());
    let path = damaged.path().join(WEIGHTS);
    let values = Tensors::open(&path).bytes(KEY).to_vec();
    let mut file = std::fs::read(&path).unwrap();
    let start = file.windows(values.len()).position(|window| window == values).unwrap();
    file[start..start + 4].fill(0xff);
    std::fs::write(path, file).unwrap();

    let checkpoint = Checkpoint::open(damaged.path()).unwrap();
    checkpoint.weights_fingerprint().unwrap();
    assert_error(Base::load(&checkpoint, &Storage::default(), Streamed::Everything, damaged.path()), &[KEY, "NaN"]);
}

#[test]
fn weights_that_are_quantized_on_loading_have_the_fingerprint_of_a_quantized_copy() {
    let copy = quantized("deep", NF4);
    let expected = Checkpoint::open(copy.path()).unwrap().weights_fingerprint().unwrap();
    let original = Checkpoint::open(&fixture("deep")).unwrap();
    let storage = Storage::new(Some(NF4), None);
    for streamed in [Streamed::Nothing, Streamed::Everything] {
        let mut base = Base::load(&original, &storage, streamed, copy.path()).unwrap();
        assert_eq!(original.quantized_fingerprint(&storage, &mut base).unwrap(), expected, "{streamed:?}");
    }
}

#[test]
fn the_first_version_of_our_layout_still_loads_and_a_later_one_is_refused() {
    let original = Tensors::open(fixture("llama-biased/model-00002-of-00002.safetensors")).floats(KEY);
    assert_relative("int4", &decoded(&fixture("stored/checkpoint-v1")).unwrap(), &original, 0.07);
    let folder = tempfile::tempdir().unwrap();
    copy_fixture("stored/checkpoint-v1", folder.path());
    edit_json(folder.path().join("config.json"), |config| config["quantization_config"]["format_version"] = json!(2));
    assert_error(decoded(folder.path()), &["format_version", "is 2"]);
}

/// A copy of the fixture `case`, in which the tensor called `name` is replaced.
fn with_replaced(case: &str, name: &str, dtype: &str, bytes: &[u8]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy_fixture(case, folder.path());
    Tensors::open(folder.path().join(WEIGHTS)).save_replaced(folder.path().join(WEIGHTS), name, dtype, bytes);
    folder
}

/// The values of [`KEY`] in such a copy.
fn replaced(case: &str, name: &str, dtype: &str, bytes: &[u8]) -> Result<ArrayD<f32>, Error> {
    decoded(with_replaced(case, name, dtype, bytes).path())
}

#[test]
fn side_tensors_are_read_by_their_declared_type_and_stored_levels_are_used() {
    let scales = format!("{KEY}.absmax");
    let levels = format!("{KEY}.nested_quant_map");
    // The weights were bf16, so the upper half of each f32 scale holds all of it.
    let file = Tensors::open(fixture("llama-fp4").join(WEIGHTS));
    let narrow: Vec<u8> = file.bytes(&scales).chunks(4).flat_map(|bytes| [bytes[2], bytes[3]]).collect();
    assert_eq!(replaced("llama-fp4", &scales, "BF16", &narrow).unwrap(), decoded(&fixture("llama-fp4")).unwrap());
    assert_error(replaced("llama-fp4", &scales, "I16", &narrow), &[&scales, "I16"]);

    // With every level zero, every block's scale is the offset.
    let flat = replaced("llama-nf4", &levels, "F32", &[0; 1024]).unwrap();
    let absmax: Vec<f32> = flat.rows().into_iter().map(|block| block.abs().into_iter().fold(0.0, f32::max)).collect();
    assert!(absmax[0] > 0.0);
    assert!(absmax.iter().all(|&largest| largest == absmax[0]));
}

#[test]
fn inconsistent_checkpoints_name_the_tensor() {
    let name = format!("{KEY}.quant_state.bitsandbytes__nf4");
    let state: Value = serde_json::from_slice(Tensors::open(fixture("llama-nf4").join(WEIGHTS)).bytes(&name)).unwrap();
    let cases = [
        ("blocksize", json!(0), "block size of 0"),
        ("blocksize", json!(u64::MAX), "block size"),
        ("blocksize", json!(128), "needs 16"),
        ("shape", json!([u64::MAX, 2]), "[32, 64] is called for"),
        ("nested_blocksize", json!(7), "nested_blocksize"),
        ("nested_offset", json!(1e300), "second-level offsets"),
        ("surprise", json!(1), "surprise"),
    ];
    for (field, value, cause) in cases {
        let mut state = state.clone();
        state[field] = value;
        assert_error(replaced("llama-nf4", &name, "U8", state.to_string().as_bytes()), &[WEIGHTS, KEY, cause]);
    }
    let mut scales = [0; 128];
    scales[20..24].copy_from_slice(&f32::NAN.to_le_bytes());
    assert_error(replaced("llama-fp4", &format!("{KEY}.absmax"), "F32", &scales), &[KEY, "NaN at position 5"]);
    assert_error(replaced("llama-fp4", KEY, "U8", &[0; 1023]), &[KEY, "1023 bytes", "needs 1024"]);
    assert_error(replaced("llama-fp4", &format!("{KEY}.quant_map"), "F32", &[0; 64]), &["quant_map", "levels of fp4"]);
    assert_error(replaced("llama-int8", &format!("{KEY}_format"), "U8", &[1]), &["k_proj.weight_format", "tile order"]);
    assert_error(replaced("llama", KEY, "U8", &[0; 1024]), &[KEY, "no quantization state"]);
}
