//! The families whose fixtures have four layers, and what only recurrent layers need.

use tightfit_model::internal::Slot;
use tightfit_quant_core::Precision;
use tightfit_testbed::checks::{check_against_python, check_cached_generation, check_orders_of_work, compare_updates};
use tightfit_testbed::model::{FOUR_LAYER_FAMILIES, Model, continuation, go_on};
use tightfit_testkit::assert_error;
use tightfit_transformer::internal::{Batch, Capacity, Generator, NextTokenLoss};

#[test]
fn every_method_matches_transformers_and_peft() {
    for name in FOUR_LAYER_FAMILIES {
        let full = Model::new(name).in_f32().with_trained_weights();
        for (run, model) in
            [("full", full), ("lora", Model::new(name).with_lora()), ("dora", Model::new(name).with_dora())]
        {
            println!("{name}, {run}");
            check_against_python(&model, run, &mut model.on_cpu(model.capacity(2, 0)), 3);
            check_against_python(&model, run, &mut model.on_cpu(model.capacity(1, 3).with_slice(29)), 2);
        }
    }
}

#[test]
fn the_naive_device_matches_transformers() {
    for name in ["qwen3_5_text", "lfm2", "gemma2", "granite", "phi3", "gemma4_text", "gemma4", "qwen3_moe"] {
        let model = Model::new(name).in_f32().with_trained_weights();
        check_against_python(&model, "full", &mut model.on_naive(model.capacity(1, 2)), 3);
    }
}

#[test]
fn no_order_of_work_changes_a_bit() {
    for name in FOUR_LAYER_FAMILIES {
        let model = Model::new(name).with_dora().with_dropout(0.3);
        for precision in [Precision::F32, Precision::Int8] {
            check_orders_of_work(&model, precision, |capacity| model.on_cpu(capacity));
        }
    }
}

#[test]
fn cached_generation_equals_a_full_pass() {
    for name in FOUR_LAYER_FAMILIES {
        let model = Model::new(name).with_lora();
        check_cached_generation(&model, |capacity| model.on_cpu(capacity));
    }
}

#[test]
fn a_state_of_several_strips_matches_transformers() {
    let model = Model::new("qwen3_5-wide").in_f32().with_trained_weights();
    check_against_python(&model, "full", &mut model.on_cpu(model.capacity(2, 0)), 3);
    check_cached_generation(&model, |capacity| model.on_cpu(capacity));
}

#[test]
fn updates_of_experts_and_of_shared_keys_agree_with_the_naive_device() {
    for model in [Model::new("mixtral").with_lora(), Model::new("gemma4_text").with_lora()] {
        compare_updates(&model, |capacity| model.on_cpu(capacity));
    }
}

#[test]
fn adapters_on_the_embedding_and_the_head_match_peft() {
    for (model, kind) in Model::with_adapted_tables() {
        println!("{}, {kind}", model.name);
        check_against_python(&model, kind, &mut model.on_cpu(model.capacity(2, 0)), 3);
        // Rows that both tables share take their two gradients in the order of the work.
        if model.architecture().head_slot() == Slot::Head {
            check_orders_of_work(&model, Precision::F32, |capacity| model.on_cpu(capacity));
        }
        let in_one_sweep = model.capacity(2, 4).with_sweep(3, 200).with_inputs_on_disk();
        check_against_python(&model, kind, &mut model.on_cpu(in_one_sweep), 1);
        check_cached_generation(&model, |capacity| model.on_cpu(capacity));
        compare_updates(&model, |capacity| model.on_cpu(capacity));
    }
}

#[test]
fn bases_in_gguf_and_fp8_match_what_transformers_decodes() {
    for model in Model::in_other_formats() {
        check_against_python(&model, "lora", &mut model.on_cpu(model.capacity(2, 0)), 3);
    }
}

#[test]
fn a_recurrent_model_reuses_nothing_of_an_earlier_prompt() {
    for name in ["qwen3_5_text", "lfm2"] {
        let model = Model::new(name);
        let capacity = Capacity::new(4, 4, 1).with_context(60);
        let prompts = [Vec::from_iter(1..45), Vec::from_iter((1..40).chain(7..12))];
        let mut decoder = model.on_cpu(capacity);
        let mut generator = Generator::new(&mut decoder, capacity.with_sequences(2, 10)).unwrap();
        let [_, after_another] = prompts.each_ref().map(|prompt| continuation(&mut generator, &mut decoder, prompt));

        let mut naive = model.on_naive(capacity);
        let alone = continuation(&mut Generator::new(&mut naive, capacity).unwrap(), &mut naive, &prompts[1]);
        assert_eq!(after_another, alone, "{name}");
    }
}

#[test]
fn a_recurrent_model_refuses_a_row_that_continues_a_shared_prefix() {
    let model = Model::new("lfm2").with_lora();
    let mut batch = Batch::default();
    batch.push_row_after(3, [(1, 2)]);
    let result = model.on_cpu(model.capacity(1, 0)).accumulate(&[batch], &mut NextTokenLoss::new(1), &mut go_on);
    assert_error(result, &["past", "recurrent"]);
}
