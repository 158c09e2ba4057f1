//! Configs and checkpoints, starting from those that transformers wrote.

use std::path::Path;

use serde_json::{Value, json};
use tightfit_model::internal::{Slot, Storage};
use tightfit_model::{Architecture, Checkpoint, Error};
use tightfit_testkit::{Tensors, assert_close, assert_error, copy_fixture, edit_json, fixture, read_json};

/// A fixture's architecture, with some fields of its config replaced.
fn architecture_with(model: &str, changes: Value) -> Result<Architecture, Error> {
    let mut config = read_json(fixture(model).join("config.json")).as_object().unwrap().clone();
    config.extend(changes.as_object().unwrap().clone());
    Architecture::from_config(&config, Path::new("config.json"))
}

fn llama_with(changes: Value) -> Result<Architecture, Error> {
    architecture_with("llama", changes)
}

fn copy_of(name: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy_fixture(name, folder.path());
    folder
}

#[test]
fn the_config_alone_gives_the_files_parameter_count() {
    for name in ["llama", "llama-biased"] {
        let mut count = 0;
        for entry in std::fs::read_dir(fixture(name)).unwrap() {
            let path = entry.unwrap().path();
            if path.extension().unwrap() == "safetensors" {
                let file = Tensors::open(path);
                count += file.names().iter().map(|tensor| file.floats(tensor).len()).sum::<usize>();
            }
        }
        assert_eq!(Architecture::read(&fixture(name).join("config.json")).unwrap().parameters(), count);
    }
}

#[test]
fn both_spellings_of_the_rotary_settings_are_read() {
    let frequencies =
        |changes| Vec::from_iter(llama_with(changes).unwrap().maths().rope.as_ref().unwrap().frequencies());
    let expected: Vec<f32> = (0..8).map(|pair| 500_000f32.powf(-pair as f32 / 8.0)).collect();
    assert_close("new", &frequencies(json!({"rope_parameters": {"rope_theta": 500_000}})), &expected, 1e-7);
    assert_close("old", &frequencies(json!({"rope_parameters": null, "rope_theta": 500_000})), &expected, 1e-7);
    assert_eq!(frequencies(json!({"rope_scaling": {"type": "linear", "factor": 4}}))[0], 0.25);
    assert_error(llama_with(json!({"rope_theta": 500_000})), &["rope_theta", "500000", "10000"]);
}

#[test]
fn fields_that_are_absurd_or_unsupported_are_refused_by_name() {
    let cases = [
        ("model_type", json!("mamba")),
        ("hidden_act", json!("gelu")),
        ("attention_dropout", json!(0.1)),
        ("partial_rotary_factor", json!(0.5)),
        ("rope_scaling", json!({"rope_type": "dynamic", "factor": 2})),
        ("hidden_size", json!(u64::MAX)),
        ("hidden_size", json!(null)),
        ("num_hidden_layers", json!(0)),
        ("num_key_value_heads", json!(3)),
        ("head_dim", json!(7)),
        ("rms_norm_eps", json!("small")),
    ];
    for (field, value) in cases {
        assert_error(llama_with(json!({ field: value })), &["config.json", field]);
    }
}

#[test]
fn missing_extra_and_misshapen_tensors_are_named() {
    let folder = copy_of("llama");
    let path = folder.path().join("model.safetensors");
    let tensors = Tensors::open(&path);
    let norm = "model.norm.weight";
    let open_with_norm_as = |names: &[&str]| {
        let names: Vec<String> = names.iter().map(|name| name.to_string()).collect();
        tensors.save_renamed(&path, |name| if name == norm { names.clone() } else { vec![name.into()] });
        Checkpoint::open(folder.path())
    };
    assert_error(open_with_norm_as(&[]), &[norm, "missing"]);
    assert_error(open_with_norm_as(&[norm, "model.norm.bias"]), &["model.safetensors", "model.norm.bias", "no place"]);
    open_with_norm_as(&[norm, "model.layers.0.self_attn.rotary_emb.inv_freq"]).unwrap();
    edit_json(folder.path().join("config.json"), |config| config["intermediate_size"] = json!(70));
    assert_error(Checkpoint::open(folder.path()), &["gate_proj.weight", "[128, 64]", "[70, 64]"]);
    std::fs::remove_file(&path).unwrap();
    assert_error(Checkpoint::open(folder.path()), &["no model.safetensors"]);
    std::fs::write(folder.path().join("pytorch_model.bin"), "").unwrap();
    assert_error(Checkpoint::open(folder.path()), &["pickle", "save_pretrained"]);
}

#[test]
fn a_stored_head_is_tied_only_if_it_equals_the_embedding() {
    let folder = copy_of("llama");
    let path = folder.path().join("model.safetensors");
    Tensors::open(&path).save_renamed(&path, |name| match name {
        "model.embed_tokens.weight" => vec![name.into(), "lm_head.weight".into()],
        _ => vec![name.into()],
    });
    assert_eq!(Checkpoint::open(folder.path()).unwrap().architecture().head_slot(), Slot::Embedding);

    let folder = copy_of("llama-biased");
    edit_json(folder.path().join("config.json"), |config| config["tie_word_embeddings"] = json!(true));
    assert_eq!(Checkpoint::open(folder.path()).unwrap().architecture().head_slot(), Slot::Head);
}

#[test]
fn a_shard_index_cannot_reach_outside_the_folder() {
    let folder = copy_of("llama-biased");
    let index = folder.path().join("model.safetensors.index.json");
    edit_json(index, |index| index["weight_map"]["lm_head.weight"] = json!("../other.safetensors"));
    assert_error(Checkpoint::open(folder.path()), &["../other.safetensors", "own folder"]);
}

#[test]
fn a_weight_that_is_not_finite_is_named_with_its_position() {
    let folder = copy_of("llama");
    let path = folder.path().join("model.safetensors");
    let mut bytes = std::fs::read(&path).unwrap();
    let first_tensor = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
    // This puts a bf16 NaN at row 1 and column 2 of the embedding, which is 64 wide.
    bytes[first_tensor + 2 * 66..][..2].copy_from_slice(&[0xC0, 0x7F]);
    std::fs::write(&path, bytes).unwrap();
    let loaded = Checkpoint::open(folder.path()).unwrap().load(&Storage::default());
    assert_error(loaded, &["model.safetensors", "model.embed_tokens.weight", "[1, 2]", "NaN"]);
}

#[test]
fn gpt2_loads_without_its_prefix_and_with_its_masks() {
    let folder = copy_of("gpt2");
    let path = folder.path().join("model.safetensors");
    Tensors::open(&path).save_renamed(&path, |name| {
        let mut names = vec![name.replace("transformer.", "")];
        // A copy of any tensor can stand in for the mask, which is never read.
        if name.ends_with("0.ln_1.bias") {
            names.push("h.0.attn.bias".into());
        }
        names
    });
    let load = |folder: &Path| Checkpoint::open(folder).unwrap().load(&Storage::default()).unwrap();
    assert!(load(folder.path()) == load(&fixture("gpt2")));
}

#[test]
fn gemma_has_rotary_settings_for_each_kind_of_layer_in_either_spelling() {
    let read = |changes| architecture_with("gemma3", changes).map(|architecture| architecture.maths().clone());
    let scaling = json!({"rope_type": "linear", "factor": 2});
    let old = json!({"rope_parameters": null, "rope_theta": 3000, "rope_local_base_freq": 50, "rope_scaling": scaling});
    assert_eq!(read(old).unwrap(), read(json!({})).unwrap());
    assert_error(read(json!({"attn_logit_softcapping": 30})), &["attn_logit_softcapping"]);
    assert_error(read(json!({"rope_parameters": {"rope_theta": 5}})), &["rope_parameters"]);
}

#[test]
fn the_note_on_a_configs_own_dropout_spells_no_flag() {
    let architecture = architecture_with("gpt2", json!({"resid_pdrop": 0.1})).unwrap();
    let [note] = architecture.as_ref().notes() else { panic!("there should be one note") };
    assert!(note.contains("dropout is left out") && !note.contains("--"), "{note}");
}
