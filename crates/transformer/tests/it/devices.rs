//! The CPU against the naive device, through the same layer loop.

use tightfit_lora::Adapter;
use tightfit_testbed::checks;
use tightfit_testbed::model::{FAMILIES, Model, Outcome, continuation, forward_capacity, training_capacity};
use tightfit_testkit::assert_close;
use tightfit_transformer::internal::{Capacity, Generator, Train};

fn compare_updates(model: &Model) {
    checks::compare_updates(model, |capacity| model.on_cpu(capacity));
}

#[test]
fn full_fine_tuning_agrees() {
    for name in FAMILIES {
        compare_updates(&Model::new(name).in_f32().with_trained_weights());
    }
}

#[test]
fn qlora_with_dropout_agrees() {
    for name in FAMILIES {
        compare_updates(&Model::new(name).in_nf4().with_lora().with_dropout(0.3));
    }
}

#[test]
fn dora_with_dropout_agrees() {
    for name in FAMILIES {
        compare_updates(&Model::new(name).with_dora().with_dropout(0.3));
    }
}

#[test]
fn a_model_with_several_kept_and_several_recomputed_layers_agrees() {
    compare_updates(&Model::new("deep").with_lora().with_dropout(0.3));
}

#[test]
fn parameters_that_the_host_changes_count_once_they_are_uploaded() {
    let model = Model::new("llama").with_lora();
    let mut naive = model.on_naive(training_capacity(1, 0));
    let with_adapters = Outcome::of_rows(&mut naive, 3).loss;
    let adapters = naive.device_mut().download_parameters().unwrap().adapters;
    for tensor in adapters.values_mut().flat_map(Adapter::tensors_mut) {
        tensor.fill(0.0);
    }
    assert_eq!(Outcome::of_rows(&mut naive, 3).loss, with_adapters);

    naive.device_mut().upload_parameters().unwrap();
    let bare = Outcome::of_rows(&mut Model::new("llama").on_cpu(training_capacity(1, 0)), 3).loss;
    assert_close("loss", &[Outcome::of_rows(&mut naive, 3).loss as f32], &[bare as f32], 1e-5);
    assert!((bare - with_adapters).abs() > 1e-3);
}

#[test]
fn generation_agrees() {
    // The prompt is run in pieces, and the text outgrows the sliding windows.
    let prompt: Vec<u32> = (1..12).collect();
    for name in FAMILIES {
        let model = Model::new(name).with_dora();
        let capacity = Capacity::new(4, 4, 2).with_adapters(model.adapter_room()).with_context(20);
        let mut cpu = model.on_cpu(forward_capacity(2));
        let mut naive = model.on_naive(forward_capacity(1));
        let ours = continuation(&mut Generator::new(&mut cpu, capacity).unwrap(), &mut cpu, &prompt);
        let reference = continuation(&mut Generator::new(&mut naive, capacity).unwrap(), &mut naive, &prompt);
        assert_eq!(ours.len(), 21);
        assert_eq!(ours, reference, "{name}");
    }
}
