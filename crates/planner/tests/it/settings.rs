//! How settings are stored, and what their values are called.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tightfit_planner::{
    Job, Method, Optimizer, Phase, Precision, Quant, Runtime, Sharding, Streaming, Tactics, Task, Verdict,
};

/// Checks that whichever field of `stored` is missing takes its default, and that all the others keep their values.
///
/// `objects` are JSON pointers to the objects in `stored`. Every field must differ from its default.
fn assert_missing_fields_take_defaults<T: Default + Serialize + DeserializeOwned>(stored: &Value, objects: &[&str]) {
    let defaults = json!(T::default());
    for object in objects {
        for (field, default) in defaults.pointer(object).unwrap().as_object().unwrap() {
            let mut incomplete = stored.clone();
            let removed = incomplete.pointer_mut(object).unwrap().as_object_mut().unwrap().remove(field);
            assert!(removed.is_some_and(|value| value != *default), "{field} needs a value other than its default");

            let mut expected = stored.clone();
            expected.pointer_mut(object).unwrap()[field] = default.clone();
            assert_eq!(json!(serde_json::from_value::<T>(incomplete).unwrap()), expected, "without {field}");
        }
    }
}

#[test]
fn a_stored_job_takes_the_default_for_any_field_that_it_lacks() {
    let quantization =
        json!({"quant": "int4", "block_size": {"block": 32}, "symmetry": "affine", "no_double_quant": true, "bits": 3});
    let job = json!({
        "runtime": "mlx", "task": "evaluate", "method": "dora", "quantization": quantization, "dtype": "f16",
        "rank": 3, "alpha": 5.0, "rank_pattern": [["q_proj", 2]], "alpha_pattern": [["v_proj", 1.5]], "rslora": true,
        "dropout": 0.25, "loftq": true, "targets": ["q_proj", "v_proj"], "layers": 2, "optimizer": "adamw8",
        "batch_size": 6, "micro_batch": 3, "seq_len": 77, "checkpointing": true, "streaming": "off", "no_upcast": true,
        "gpus": 2, "sharding": "zero2", "threads": Job::default().threads + 1, "precision": "int8",
        "eval_precision": "bf16", "keep_floats": true,
    });
    assert_missing_fields_take_defaults::<Job>(&job, &["", "/quantization"]);
    let tactics = json!({
        "streamed": "tables", "layer_by_layer": true, "recomputed_layers": 3, "inputs_on_disk": true,
        "streamed_adapters": true, "repeats_prefix": true,
    });
    assert_missing_fields_take_defaults::<Tactics>(&tactics, &[""]);
}

#[test]
fn a_stored_job_with_an_unknown_field_is_refused() {
    for job in [json!({"rnak": 8}), json!({"quantization": {"blocksize": 32}})] {
        assert!(serde_json::from_value::<Job>(job).is_err());
    }
}

/// Checks that `names` are all of `T`'s names, in parsing, in display and in JSON.
fn assert_names<T: FromStr<Err = String> + Display + Debug + PartialEq + Serialize + DeserializeOwned>(names: &str) {
    for name in names.split(", ") {
        let value: T = name.parse().unwrap();
        assert_eq!(name.to_uppercase().parse::<T>().unwrap(), value);
        assert_eq!(format!("{value:>12}"), format!("{name:>12}"));
        assert_eq!(json!(value), name);
        assert_eq!(serde_json::from_value::<T>(json!(name)).unwrap(), value);
    }
    assert_eq!("other".parse::<T>().unwrap_err(), format!("choose one of {names}"));
}

#[test]
fn each_choice_has_one_name_for_parsing_display_and_json() {
    assert_names::<Method>("auto, lora, qlora, dora, full");
    assert_names::<Quant>("none, nf4, fp4, int4, int8, gguf");
    assert_names::<Optimizer>("adamw4, adamw8, adamw32");
    assert_names::<Precision>("auto, f32, bf16, f16, int8");
    assert_names::<Runtime>("tightfit, pytorch, mlx");
    assert_names::<Task>("train, evaluate, inference, export");
    assert_names::<Streaming>("auto, on, off");
    assert_names::<Sharding>("ddp, zero1, zero2, zero3, fsdp");
}

#[test]
fn verdicts_and_phases_display_as_words() {
    let line = format!("{:<6}|{}|{}|{}", Verdict::Fits, Verdict::Tight, Verdict::WontFit, Phase::Backward);
    assert_eq!(line, "fits  |tight|will not fit|backward");
    assert_eq!(json!(Verdict::WontFit), "wont_fit");
}
