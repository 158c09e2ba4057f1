//! Adapter folders, starting from one that PEFT wrote.

use serde_json::{Value, json};
use tightfit_lora::{Adapter, Error, PeftAdapter, save_peft};
use tightfit_testkit::{Tensors, assert_close, assert_error, copy_fixture, edit_json, fixture, matrix};

const QUERY: &str = "model.layers.1.self_attn.q_proj";
const WEIGHTS: &str = "adapter_model.safetensors";

/// Opens PEFT's adapter with these fields of its config changed.
fn open_with(changes: Value) -> Result<PeftAdapter, Error> {
    let folder = tempfile::tempdir().unwrap();
    copy_fixture("llama-adapter", folder.path());
    edit_json(folder.path().join("adapter_config.json"), |config| {
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    });
    PeftAdapter::open(folder.path())
}

#[test]
fn what_peft_wrote_is_read_and_written_back_the_same() {
    read_and_write_back("llama-adapter");
    read_and_write_back("llama-dora");
}

fn read_and_write_back(adapter: &str) {
    let theirs = PeftAdapter::open(&fixture(adapter)).unwrap();
    assert_eq!(theirs.modules().len(), 14);
    assert_eq!(theirs.base_model(), Some("llama"));
    let adapters: Vec<_> = theirs.modules().iter().map(|module| theirs.read(&module.name).unwrap()).collect();
    let modules: Vec<_> = theirs.modules().iter().map(|module| &module.name).zip(&adapters).collect();
    assert_eq!(adapters[0].rank(), 3);
    assert_eq!(adapters[0].alpha(), 5.0);

    let folder = tempfile::tempdir().unwrap();
    save_peft(folder.path(), "llama", &modules).unwrap();
    let ours = Tensors::open(folder.path().join(WEIGHTS));
    let theirs = Tensors::open(fixture(adapter).join(WEIGHTS));
    assert_eq!(ours.names(), theirs.names());
    for name in theirs.names() {
        assert_eq!(ours.describe(&name), theirs.describe(&name));
        assert_close(&name, &ours.floats(&name), &theirs.floats(&name), 0.0);
    }
}

#[test]
fn each_module_keeps_its_own_rank_and_alpha() {
    let adapter = |rank, alpha| Adapter::from_matrices(matrix(rank, 4, 1), matrix(5, rank, 2), alpha).unwrap();
    let modules = [("x.a.b", &adapter(2, 4.0)), ("a.b", &adapter(3, 0.25))];
    let folder = tempfile::tempdir().unwrap();
    save_peft(folder.path(), "base", &modules).unwrap();
    for (name, adapter) in modules {
        assert_eq!(&PeftAdapter::open(folder.path()).unwrap().read(name).unwrap(), adapter);
    }
}

#[test]
fn settings_that_change_the_scale_are_honoured() {
    let alpha = |changes, module| open_with(changes).unwrap().read(module).unwrap().alpha();
    let stabilized = open_with(json!({"use_rslora": true, "lora_dropout": 0.05})).unwrap().read(QUERY).unwrap();
    assert_eq!(stabilized.scale(), (5.0 / 3f64.sqrt()) as f32);
    assert_eq!(stabilized.dropout(), 0.05);
    let folder = tempfile::tempdir().unwrap();
    save_peft(folder.path(), "base", &[(QUERY, &stabilized)]).unwrap();
    assert_eq!(PeftAdapter::open(folder.path()).unwrap().read(QUERY).unwrap(), stabilized);
    let patterns = json!({"alpha_pattern": {"1.self_attn.q_proj": 7, "q_proj": 9, "proj": 11}});
    assert_eq!(alpha(patterns.clone(), QUERY), 7.0);
    assert_eq!(alpha(patterns.clone(), "model.layers.0.self_attn.q_proj"), 9.0);
    assert_eq!(alpha(patterns, "model.layers.0.mlp.up_proj"), 5.0);
    assert!(open_with(json!({"target_modules": ".*_proj"})).unwrap().targets(QUERY));
}

#[test]
fn other_settings_are_refused_by_name() {
    let cases = [
        ("use_qalora", json!(true)),
        ("peft_type", json!("IA3")),
        ("bias", json!("all")),
        ("init_lora_weights", json!("pissa")),
        ("init_lora_weights", json!("loftq")),
        ("modules_to_save", json!(["lm_head"])),
        ("a_future_field", json!(1)),
        ("target_modules", json!(null)),
    ];
    for (field, value) in cases {
        assert_error(open_with(json!({ field: value })), &["adapter_config.json", field]);
    }
    assert_error(open_with(json!({"use_dora": true})), &["lora_magnitude_vector", "missing"]);
    assert_error(open_with(json!({"r": 4})), &["ranks 3 and 3", "says 4"]);
    assert_error(open_with(json!({"target_modules": ["q_proj"]})), &["not among the targets"]);
    assert_error(open_with(json!({"exclude_modules": ["q_proj"]})), &["q_proj", "not among the targets"]);
    let all = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
    assert_error(open_with(json!({"target_modules": all, "layers_to_transform": 0})), &["layers.1"]);
}

#[test]
fn missing_and_foreign_tensors_and_pickles_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    copy_fixture("llama-adapter", folder.path());
    let path = folder.path().join(WEIGHTS);
    let b = format!("base_model.model.{QUERY}.lora_B.weight");
    let tensors = Tensors::open(&path);
    tensors.save_renamed(&path, |name| if name == b { vec![] } else { vec![name.into()] });
    assert_error(PeftAdapter::open(folder.path()), &[&b, "missing"]);
    tensors.save_renamed(&path, |name| vec![format!("model.{name}")]);
    assert_error(PeftAdapter::open(folder.path()), &["model.base_model", "not a LoRA"]);
    std::fs::rename(&path, folder.path().join("adapter_model.bin")).unwrap();
    assert_error(PeftAdapter::open(folder.path()), &["pickle", "save_pretrained"]);
}

#[test]
fn an_adapter_that_holds_nan_is_never_written() {
    let adapter = Adapter::from_matrices(matrix(2, 4, 1), matrix(5, 2, 2) * f32::NAN, 1.0).unwrap();
    let folder = tempfile::tempdir().unwrap();
    assert_error(save_peft(folder.path(), "base", &[("layer", &adapter)]), &["`layer`", "NaN"]);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn settings_that_leave_the_maths_plain_are_accepted() {
    let plain = open_with(json!({})).unwrap().read(QUERY).unwrap();
    let cases = [
        json!({"ensure_weight_tying": true}),
        json!({"loftq_config": {"loftq_bits": 4, "loftq_iter": 1}}),
        json!({"corda_config": {"corda_method": "kpm"}, "lora_ga_config": {"direction": "ArB2r"}}),
        json!({"init_lora_weights": "nora"}),
    ];
    for changes in cases {
        assert_eq!(open_with(changes).unwrap().read(QUERY).unwrap(), plain);
    }
}

#[test]
fn patterns_may_look_ahead_and_behind() {
    let adapter = open_with(json!({
        "target_modules": r"^(?!.*vision).*_proj$",
        "exclude_modules": r".*(?<=audio)\.q_proj",
        "alpha_pattern": {r"1\.self_attn\.(?!k_)\w+": 7},
    }))
    .unwrap();
    assert!(adapter.targets("model.text.q_proj"));
    assert!(!adapter.targets("model.vision.q_proj"));
    assert!(!adapter.targets("model.audio.q_proj"));
    assert_eq!(adapter.read(QUERY).unwrap().alpha(), 7.0);
    assert_eq!(adapter.read("model.layers.1.self_attn.k_proj").unwrap().alpha(), 5.0);
    assert_error(open_with(json!({"target_modules": "(?!"})), &["target_modules"]);
    assert_error(open_with(json!({"target_modules": r"((?!x).+)+(?=x)"})), &["target_modules", "too long"]);
}

#[test]
fn adapters_that_one_config_cannot_describe_leave_the_folder_as_it_was() {
    let plain = Adapter::from_matrices(matrix(2, 4, 1), matrix(5, 2, 2), 1.0).unwrap();
    let dropping = plain.clone().with_dropout(0.1).unwrap();
    let dora = plain.clone().with_magnitudes(vec![1.0; 5]).unwrap();
    let folder = tempfile::tempdir().unwrap();
    save_peft(folder.path(), "base", &[("good", &plain)]).unwrap();

    let save = |modules: &[(&str, &Adapter)]| save_peft(folder.path(), "base", modules);
    assert_error(save(&[("a", &plain), ("b", &plain), ("a", &plain)]), &["`a`", "twice"]);
    assert_error(save(&[("a", &dropping), ("b", &plain)]), &["`a` and `b`", "dropout (0.1 and 0)"]);
    assert_error(save(&[("a", &plain), ("b", &dora)]), &["`a` and `b`", "DoRA"]);
    assert_eq!(PeftAdapter::open(folder.path()).unwrap().read("good").unwrap(), plain);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
}
