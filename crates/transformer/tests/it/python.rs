//! Logits, loss and every gradient against transformers, PEFT and bitsandbytes.

use tightfit_testkit::{Tensors, assert_close, assert_relative, fixture};
use tightfit_transformer::internal::{Decoder, Train};

use crate::model::{FAMILIES, Model, Outcome, VOCABULARY, logits, rows, training_capacity};

/// Checks both devices against the results that the fixture has under the name `run`.
fn check(model: &Model, run: &str) {
    let mut cpu = model.on_cpu(training_capacity(2, 0));
    for micro_batch in [1, 2, 3] {
        check_device(model, run, &mut cpu, micro_batch);
    }
    check_device(model, run, &mut model.on_naive(training_capacity(1, 0)), 3);
}

fn check_device<D: Train>(model: &Model, run: &str, decoder: &mut Decoder<'_, D>, micro_batch: usize) {
    let tensors = Tensors::open(fixture(&format!("{}-expected.safetensors", model.name)));
    let expected = |key: &str| tensors.floats(&format!("{run}.{key}"));

    // The fixture has the logits of the last row.
    let rows = rows();
    let logits = logits(decoder, &rows);
    let last_row = logits.len() - rows[2].len() * VOCABULARY;
    assert_close("logits", &logits[last_row..], &expected("logits"), 1e-4);

    let Outcome { loss, gradients } = Outcome::of_rows(decoder, micro_batch);
    assert_close("loss", &[loss as f32], &expected("loss"), 1e-5);
    for spec in model.architecture().tensors() {
        if run == "full" {
            let theirs = expected(&spec.name);
            let is_transposed = spec.transposing_bytes() > 0;
            let theirs = if is_transposed { theirs.t() } else { theirs.view() };
            assert_relative(&spec.name, gradients.of_weight(spec.slot).unwrap(), theirs, 1e-4);
        } else if spec.is_projection() {
            let ours = gradients.of_adapter(spec.slot).unwrap();
            let module = spec.module();
            assert_relative(module, ours.a(), &expected(&format!("{module}.lora_A.weight")), 1e-4);
            assert_relative(module, ours.b(), &expected(&format!("{module}.lora_B.weight")), 1e-4);
            if run.ends_with("dora") {
                let theirs = expected(&format!("{module}.lora_magnitude_vector.weight"));
                assert_relative(module, ours.magnitudes().unwrap(), &theirs, 1e-4);
            }
        }
    }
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
