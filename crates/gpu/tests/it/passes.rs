//! Ways to run the same rows that must give the same result.

use tightfit_gpu::internal::Tile;
use tightfit_model::Streamed;
use tightfit_quant_core::Precision;
use tightfit_quant_core::ndarray::Array1;
use tightfit_testbed::checks::{SHARED, check_shared_prefix, logits_of_first, whole_and_in_pieces};
use tightfit_testbed::model::{
    FAMILIES, Model, Outcome, batch, continuation, forward_capacity, go_on, rows, training_capacity,
};
use tightfit_testkit::{assert_close, assert_relative};
use tightfit_transformer::internal::{Batch, Capacity, Generator, NO_TARGET, NextTokenLoss, Purpose, Train, Update};

use crate::Rig;

#[test]
fn no_tile_no_order_of_work_and_no_place_for_a_matrix_changes_a_bit() {
    let Some(rig) = Rig::find() else { return };
    let mut batches: Vec<_> = rows().chunks(1).map(batch).collect();
    batches.insert(1, Batch::default());
    batches.insert(2, batch(&[vec![(7, NO_TARGET); 20]]));
    let model = Model::new("deep").with_lora().with_dropout(0.3);
    let in_f16 = rig.clone().with_f16().map(|rig| (rig, Precision::F16));
    for (rig, precision) in [(rig, Precision::F32)].into_iter().chain(in_f16) {
        let run =
            |rig: &Rig, capacity| Outcome::of(&mut rig.decoder(&model, capacity), &batches, &mut NextTokenLoss::new(9));
        let plain = forward_capacity(1).with_slice(41).with_precision(precision).with_backward(6, 0);
        let expected = run(&rig, plain);
        assert!(expected.loss.is_finite());
        assert!(run(&rig.with_tile(Tile::Medium), plain.with_backward(6, 3)) == expected);
        assert!(run(&rig.streaming(Streamed::Tables), plain.with_sweep(2, 200)) == expected);
        let leanest = plain.with_sweep(5, 400).with_backward(6, 6).with_inputs_on_disk();
        assert!(run(&rig.streaming(Streamed::Everything), leanest) == expected);
    }
}

#[test]
fn f16_gives_nearly_the_same_loss_and_gradients_however_small_they_are() {
    let Some(rig) = Rig::find().and_then(Rig::with_f16) else { return };
    let model = Model::new("llama").in_nf4().with_lora();
    // The loss is divided by this count, which takes the gradients far below the smallest f16.
    let objective = || NextTokenLoss::new(1 << 40);
    let batches = [batch(&rows())];
    let capacity = training_capacity(1, 0);
    let mut exact = Outcome::of(&mut model.on_naive(capacity), &batches, &mut objective());
    let mut rounded =
        Outcome::of(&mut rig.decoder(&model, capacity.with_precision(Precision::F16)), &batches, &mut objective());
    assert_relative("loss", &[rounded.loss as f32], &[exact.loss as f32], 2e-3);
    let exact = Array1::from(exact.flat_gradients()).mapv(f64::from);
    let error = Array1::from(rounded.flat_gradients()).mapv(f64::from) - &exact;
    let share = (error.dot(&error) / exact.dot(&exact)).sqrt();
    assert!((1e-4..0.05).contains(&share), "the gradient is off by {share}");
}

#[test]
fn a_shared_prefix_gives_the_same_loss_and_gradients() {
    let Some(rig) = Rig::find() else { return };
    for name in ["llama", "gemma3"] {
        let model = Model::new(name).with_lora();
        let mut decoder = rig.decoder(&model, training_capacity(1, 1));
        for micro_batch in [1, 2, 3] {
            check_shared_prefix(name, &mut decoder, micro_batch);
        }
    }
}

#[test]
fn a_resident_step_creates_nothing_reads_back_once_and_sends_no_weights() {
    let Some(rig) = Rig::find() else { return };
    let model = Model::new("llama").in_nf4().with_lora();
    let mut decoder = rig.decoder(&model, training_capacity(1, 0));
    let mut step = || {
        let mut objective = NextTokenLoss::new(1);
        decoder.device_mut().clear_gradients();
        for rows in rows().chunks(2) {
            decoder.accumulate(&[batch(rows)], &mut objective, &mut go_on).unwrap();
        }
        decoder.finish(&mut objective).unwrap();
        let device = decoder.device_mut();
        let gradient_scale = 1.0 / device.gradient_norm().unwrap() as f32;
        device.update(Update { learning_rate: 0.01, lora_b_learning_rate: 0.01, gradient_scale }).unwrap();
        device.gpu().counters()
    };
    let [before, after] = [step(), step()];
    assert_eq!(
        (after.buffers, after.bind_groups, after.pipelines),
        (before.buffers, before.bind_groups, before.pipelines)
    );
    assert_eq!(after.readbacks - before.readbacks, 1);
    assert_eq!(after.downloaded_bytes - before.downloaded_bytes, 1024);
    assert!(after.uploaded_bytes - before.uploaded_bytes < 512 * (after.dispatches - before.dispatches));
}

#[test]
fn generation_agrees_with_the_naive_device() {
    let Some(rig) = Rig::find() else { return };
    // The prompt is run in pieces, and the text outgrows the sliding windows.
    let prompt: Vec<u32> = (1..12).collect();
    for name in FAMILIES {
        let model = Model::new(name).with_dora();
        let capacity = Capacity::new(4, 4, 1).with_adapters(model.adapter_room()).with_context(20);
        let mut gpu = rig.decoder(&model, forward_capacity(1));
        let mut naive = model.on_naive(forward_capacity(1));
        let ours = continuation(&mut Generator::new(&mut gpu, capacity).unwrap(), &mut gpu, &prompt);
        assert_eq!(
            ours,
            continuation(&mut Generator::new(&mut naive, capacity).unwrap(), &mut naive, &prompt),
            "{name}"
        );
    }
}

#[test]
fn a_tokens_logits_have_the_same_bits_however_its_row_is_cut_and_whatever_is_beside_it() {
    let Some(rig) = Rig::find() else { return };
    let [whole, in_pieces] = whole_and_in_pieces();
    for name in ["llama", "mistral"] {
        let model = Model::new(name).in_nf4().with_lora();
        let capacity = Capacity::new(70, 70, 1).with_adapters(model.adapter_room()).with_context(100);
        let side_by_side = capacity.with_sequences(3, SHARED);
        for purpose in [Purpose::Prompts, Purpose::Answers] {
            let alone = logits_of_first(&mut rig.decoder(&model, capacity.with_sequences(1, 0)), purpose, &whole);
            let among = logits_of_first(&mut rig.decoder(&model, side_by_side), purpose, &in_pieces);
            assert_close(&format!("{name}, {purpose:?}"), &among, &alone, 0.0);
            assert_close(name, &among, &logits_of_first(&mut model.on_naive(side_by_side), purpose, &in_pieces), 1e-4);
        }
    }
}
