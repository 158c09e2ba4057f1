//! Logits, loss and every gradient against transformers, PEFT and bitsandbytes.

use tightfit_testbed::checks::check_against_python;
use tightfit_testbed::model::{FAMILIES, Model, training_capacity};

/// Checks both devices against the results that the fixture has under the name `run`.
fn check(model: &Model, run: &str) {
    let mut cpu = model.on_cpu(training_capacity(2, 0));
    for micro_batch in [1, 2, 3] {
        check_against_python(model, run, &mut cpu, micro_batch);
    }
    check_against_python(model, run, &mut model.on_naive(training_capacity(1, 0)), 3);
}

#[test]
fn the_base_model_and_its_weights_gradients_match_transformers() {
    for name in FAMILIES {
        check(&Model::new(name).with_trained_weights(), "full");
    }
}

#[test]
fn lora_matches_peft() {
    for name in FAMILIES {
        check(&Model::new(name).with_lora(), "lora");
    }
}

#[test]
fn qlora_matches_peft_on_bitsandbytes() {
    for name in ["llama", "gpt2"] {
        check(&Model::new(name).in_nf4().with_lora(), "qlora");
    }
}

#[test]
fn dora_matches_peft_on_floats_and_on_bitsandbytes() {
    for name in FAMILIES {
        check(&Model::new(name).with_dora(), "dora");
    }
    check(&Model::new("llama").in_nf4().with_dora(), "qdora");
}
