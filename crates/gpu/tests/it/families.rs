//! Every family against transformers, PEFT and bitsandbytes, and against the naive device.

use tightfit_model::Streamed;
use tightfit_quant_core::Precision;
use tightfit_testbed::checks::{check_against_python, check_cached_generation, check_orders_of_work, compare_updates};
use tightfit_testbed::model::{FAMILIES, FOUR_LAYER_FAMILIES, Model, training_capacity};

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

#[test]
fn the_families_of_four_layers_match_transformers_and_peft() {
    let Some(rig) = Rig::find() else { return };
    for name in FOUR_LAYER_FAMILIES {
        println!("{name}");
        let model = Model::new(name).in_f32().with_trained_weights();
        check_against_python(&model, "full", &mut rig.decoder(&model, model.capacity(1, 0)), 3);
        let model = Model::new(name).with_lora();
        let lean = model.capacity(1, 3).with_slice(29).with_inputs_on_disk();
        check_against_python(&model, "lora", &mut rig.streaming(Streamed::Everything).decoder(&model, lean), 2);
    }
}

#[test]
fn every_kind_of_layer_repeats_to_the_bit_and_generates_from_its_cache() {
    let Some(rig) = Rig::find() else { return };
    for name in ["qwen3_5_text", "lfm2", "gemma2", "ministral3", "gemma4_text", "qwen3_moe"] {
        let model = Model::new(name).with_dora().with_dropout(0.3);
        check_orders_of_work(&model, Precision::F32, |capacity| rig.decoder(&model, capacity));
        let model = Model::new(name).with_lora();
        check_cached_generation(&model, |capacity| rig.decoder(&model, capacity));
    }
}

#[test]
fn a_state_of_several_strips_matches_transformers() {
    let Some(rig) = Rig::find() else { return };
    let model = Model::new("qwen3_5-wide").in_f32().with_trained_weights();
    check_against_python(&model, "full", &mut rig.decoder(&model, model.capacity(1, 0)), 3);
    check_cached_generation(&model, |capacity| rig.decoder(&model, capacity));
}

#[test]
fn adapters_on_the_embedding_and_the_head_match_peft() {
    let Some(rig) = Rig::find() else { return };
    for (model, kind) in Model::with_adapted_tables() {
        println!("{}, {kind}", model.name);
        compare_updates(&model, |capacity| rig.decoder(&model, capacity));
        check_against_python(
            &model,
            kind,
            &mut rig.streaming(Streamed::Everything).decoder(&model, model.capacity(1, 2)),
            2,
        );
    }
}

#[test]
fn a_base_in_gguf_matches_what_transformers_decodes() {
    let Some(rig) = Rig::find() else { return };
    let [model, ..] = Model::in_other_formats();
    check_resident_and_streamed(&rig, &model, "lora");
}
