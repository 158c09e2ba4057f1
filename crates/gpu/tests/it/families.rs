//! Every family against transformers, PEFT and bitsandbytes, and against the naive device.

use tightfit_model::Streamed;
use tightfit_testbed::checks::{check_against_python, compare_updates};
use tightfit_testbed::model::{FAMILIES, Model, training_capacity};

use crate::Rig;

fn check_resident_and_streamed(rig: &Rig, model: &Model, run: &str) {
    check_against_python(model, run, &mut rig.decoder(model, training_capacity(1, 0)), 3);
    let lean = training_capacity(1, 2).with_inputs_on_disk();
    check_against_python(model, run, &mut rig.streaming(Streamed::Everything).decoder(model, lean), 2);
}

#[test]
fn the_base_model_and_its_weights_gradients_match_transformers() {
    let Some(rig) = Rig::find() else { return };
    for name in FAMILIES {
        let model = Model::new(name).in_f32().with_trained_weights();
        check_against_python(&model, "full", &mut rig.decoder(&model, training_capacity(1, 0)), 3);
    }
}

#[test]
fn lora_matches_peft() {
    let Some(rig) = Rig::find() else { return };
    for name in FAMILIES {
        check_resident_and_streamed(&rig, &Model::new(name).with_lora(), "lora");
    }
}

#[test]
fn dora_matches_peft() {
    let Some(rig) = Rig::find() else { return };
    for name in FAMILIES {
        check_resident_and_streamed(&rig, &Model::new(name).with_dora(), "dora");
    }
}

#[test]
fn qlora_matches_peft_on_bitsandbytes() {
    let Some(rig) = Rig::find() else { return };
    for name in ["llama", "gpt2"] {
        check_resident_and_streamed(&rig, &Model::new(name).in_nf4().with_lora(), "qlora");
    }
    check_resident_and_streamed(&rig, &Model::new("llama").in_nf4().with_dora(), "qdora");
}

#[test]
fn updates_agree_with_the_naive_device() {
    let Some(rig) = Rig::find() else { return };
    for model in [
        Model::new("gpt2").in_f32().with_trained_weights(),
        Model::new("gemma3").in_f32().with_trained_weights(),
        Model::new("llama").in_nf4().with_lora().with_dropout(0.3),
        Model::new("llama-biased").with_dora().with_dropout(0.3),
        Model::new("deep").with_lora(),
    ] {
        compare_updates(&model, |capacity| rig.decoder(&model, capacity));
    }
}
