//! Slices, sweeps and temporary files, none of which may change a result.

use std::ops::ControlFlow;

use tightfit_quant_core::{Isa, Precision};
use tightfit_testbed::checks::{PREFIX, batches_sharing_prefix, rows_with_prefix};
use tightfit_testbed::model::{
    FAMILIES, Model, Outcome, batch, continuation, forward_capacity, go_on, logits, rows, training_capacity,
};
use tightfit_testkit::{assert_close, assert_error, assert_relative};
use tightfit_transformer::internal::{
    AdapterPart, Batch, Capacity, Decoder, Generator, NO_TARGET, NextTokenLoss, Ops, StoreMoments, Train, Update,
};

/// It divides none of the rows' lengths, and leaves slices of more and of fewer than the eight rows that take another
/// path through the product.
const SLICE: usize = 13;

/// Every other way to run what `plain` runs, in up to five batches.
fn leaner_ways(plain: Capacity, layers: usize) -> Vec<Capacity> {
    let mut ways = Vec::new();
    for capacity in [plain, plain.with_sweep(2, 200), plain.with_sweep(5, 400)] {
        for recomputed in [0, layers / 2, layers] {
            let in_memory = capacity.with_backward(layers, recomputed);
            ways.extend([in_memory, in_memory.with_inputs_on_disk()]);
        }
    }
    ways
}

/// Asserts that every way to run `batches` gives the same bits, with the adapters in memory and streamed.
fn assert_all_ways_agree(model: Model, batches: &[Batch], precision: Precision) {
    let layers = model.architecture().layers().len();
    let plain = forward_capacity(2).with_slice(SLICE).with_precision(precision).with_backward(layers, 0);
    let run = |model: &Model, capacity| Outcome::of(&mut model.on_cpu(capacity), batches, &mut NextTokenLoss::new(9));
    let expected = run(&model, plain);
    assert!(expected.loss.is_finite());
    let ways = leaner_ways(plain, layers);
    for &capacity in &ways {
        assert!(run(&model, capacity) == expected, "{}: {capacity:?}", model.name);
    }
    let model = model.with_streamed_adapters();
    for capacity in [plain, ways[ways.len() - 1]] {
        assert!(run(&model, capacity) == expected, "{} with streamed adapters: {capacity:?}", model.name);
    }
}

#[test]
fn no_order_of_work_and_no_place_for_its_matrices_changes_a_bit() {
    let mut batches: Vec<_> = rows().chunks(1).map(batch).collect();
    batches.insert(1, Batch::default());
    batches.insert(2, batch(&[vec![(7, NO_TARGET); 20]]));
    for (name, kind) in [("llama", "adapter"), ("qwen3", "dora"), ("gemma3", "adapter"), ("gpt2", "dora")] {
        for precision in [Precision::F32, Precision::Int8] {
            let model = Model::new(name).in_nf4().with_adapters(kind, |_| true).with_dropout(0.3);
            assert_all_ways_agree(model, &batches, precision);
        }
    }
}

#[test]
fn a_shared_prefix_gives_the_same_bits_in_a_sweep() {
    // The last row is so short that its prefix is summed in another order than the first row's.
    let mut rows = rows_with_prefix();
    rows.push(rows[0][..PREFIX].iter().copied().chain([(4, 9)]).collect());
    for precision in Isa::current().precisions() {
        assert_all_ways_agree(Model::new("deep").with_lora(), &batches_sharing_prefix(&rows, 1), precision);
    }
}

#[test]
fn slices_and_sweeps_agree_with_the_naive_device_on_whole_rows() {
    for name in FAMILIES {
        let model = Model::new(name).with_dora().with_dropout(0.3).with_trained_weights();
        let mut expected = Outcome::of_rows(&mut model.on_naive(training_capacity(1, 0)), 3);
        let lean = training_capacity(2, 1).with_inputs_on_disk().with_slice(SLICE).with_sweep(3, 200);
        let on_naive = Outcome::of_rows(&mut model.on_naive(lean), 1);
        for mut outcome in [Outcome::of_rows(&mut model.on_cpu(lean), 1), on_naive] {
            assert_close(name, &[outcome.loss as f32], &[expected.loss as f32], 1e-5);
            for (ours, theirs) in outcome.gradients.tensors_mut().zip(expected.gradients.tensors_mut()) {
                assert_relative(name, &*ours, &*theirs, 1e-4);
            }
        }
        let model = model.with_dropout(0.0);
        let sliced = logits(&mut model.on_cpu(forward_capacity(2).with_slice(SLICE)), &rows());
        assert_close(name, &sliced, &logits(&mut model.on_naive(forward_capacity(1)), &rows()), 1e-4);
    }
}

#[test]
fn a_head_without_room_for_every_batch_takes_them_in_groups() {
    // Each batch is as large as a batch may be, and all of its tokens are targets.
    let batches: Vec<_> = (0..40).map(|row| batch(&[(0..8).map(|token| (row + token, 3 * token)).collect()])).collect();
    let model = Model::new("llama").with_lora();
    let plain = Capacity::new(8, 8, 2).with_adapters(model.adapter_room()).with_backward(2, 2);
    let sweep = plain.with_sweep(40, 320).with_inputs_on_disk();
    let activations = |capacity: Capacity| capacity.footprint(model.architecture().dimensions()).unwrap().activations;
    assert!(activations(sweep) <= activations(plain), "the head takes no memory for the other batches");

    let run = |capacity| Outcome::of(&mut model.on_cpu(capacity), &batches, &mut NextTokenLoss::new(320));
    let expected = run(plain);
    assert!(run(sweep) == expected);
    let forward_only = model.on_cpu(sweep).cross_entropy(&batches, &mut go_on).unwrap();
    assert_eq!(forward_only * (1.0 / 320.0), expected.loss);
}

/// Makes three updates, of which the second is sent through the host. Returns all that the decoder then knows.
fn after_updates<D: Train + StoreMoments>(decoder: &mut Decoder<'_, D>) -> (Vec<f64>, Vec<Vec<f32>>, Vec<u8>) {
    let layers = decoder.architecture().layers().len();
    let mut figures = Vec::new();
    let mut moments = Vec::new();
    for step in 0..3 {
        figures.push(Outcome::of_rows(decoder, 2).loss);
        let device = decoder.device_mut();
        if step == 1 {
            for part in [AdapterPart::Gradients, AdapterPart::Values] {
                device.download_adapters(Some(0), part).unwrap()[1][0] += 0.25;
                device.upload_adapters(Some(0), part);
            }
            device.read_moments(&mut moments.as_slice()).unwrap();
        }
        figures.push(device.gradient_norm().unwrap());
        device.update(Update { learning_rate: 0.01, lora_b_learning_rate: 0.04, gradient_scale: 0.5 }).unwrap();
        moments.clear();
        device.write_moments(&mut moments).unwrap();
    }
    let mut tensors = Vec::new();
    for layer in 0..layers {
        let of_layer = decoder.device_mut().download_adapters(Some(layer), AdapterPart::Values).unwrap();
        tensors.extend(of_layer.into_iter().map(|tensor| tensor.to_vec()));
    }
    (figures, tensors, moments)
}

#[test]
fn streamed_adapters_take_the_same_updates_and_give_the_same_answers() {
    for (name, kind) in [("deep", "adapter"), ("gpt2", "dora")] {
        let run = |model: Model| {
            let layers = model.architecture().layers().len();
            let mut decoder = model.on_cpu(forward_capacity(2).with_backward(layers, 1));
            let state = after_updates(&mut decoder);
            decoder.device_mut().cache_dora_lengths(model.architecture()).unwrap();
            let capacity = Capacity::new(4, 4, 2).with_adapters(model.adapter_room()).with_context(20);
            (state, continuation(&mut Generator::new(&mut decoder, capacity).unwrap(), &mut decoder, &[1, 2, 3]))
        };
        let model = || Model::new(name).with_adapters(kind, |_| true);
        assert!(run(model().with_streamed_adapters()) == run(model()), "{name}");
    }
}

#[test]
fn an_update_that_fails_half_way_leaves_streamed_adapters_that_cannot_be_saved() {
    let model = Model::new("llama").with_lora().with_streamed_adapters();
    let mut decoder = model.on_cpu(training_capacity(2, 0));
    let device = decoder.device_mut();
    device.download_adapters(Some(1), AdapterPart::Gradients).unwrap()[0][0] = f32::NAN;
    device.upload_adapters(Some(1), AdapterPart::Gradients);
    let update = Update { learning_rate: 0.01, lora_b_learning_rate: 0.01, gradient_scale: 1.0 };
    assert_error(device.update(update), &["NaN"]);
    assert_error(device.download_adapters(Some(0), AdapterPart::Values), &["unfinished"]);
}

#[test]
fn progress_counts_every_run_through_a_layer_and_can_end_the_sweep() {
    let model = Model::new("deep").with_lora();
    let mut decoder = model.on_cpu(forward_capacity(2).with_backward(6, 6).with_sweep(3, 200));
    let batches: Vec<_> = rows().chunks(1).map(batch).collect();
    let mut seen = Vec::new();
    let mut run_until = |last: usize| {
        seen.clear();
        let result = decoder.accumulate(&batches, &mut NextTokenLoss::new(1), &mut |done, total| {
            seen.push((done, total));
            if done == last { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        assert!(seen.iter().copied().eq((1..=last.min(36)).map(|done| (done, 36))));
        result
    };
    run_until(usize::MAX).unwrap();
    assert_error(run_until(20), &["stopped"]);
}

#[test]
fn with_inputs_on_disk_memory_does_not_grow_with_depth() {
    let mut sizes = *Model::new("gemma3").architecture().dimensions();
    let mut footprint = |layers| {
        sizes.layers = layers;
        let capacity = Capacity::new(2000, 2000, 2).with_precision(Precision::Int8).with_backward(layers, layers);
        capacity.with_inputs_on_disk().footprint(&sizes).unwrap()
    };
    let (shallow, deep) = (footprint(4), footprint(80));
    assert_eq!(deep.activations, shallow.activations);
    assert_eq!(deep.disk, 80 * 2000 * sizes.hidden * 2);
}
