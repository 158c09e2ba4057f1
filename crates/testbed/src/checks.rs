//! Checks that work on any device.

use std::collections::HashMap;
use std::ops::Range;

use tightfit_lora::Adapter;
use tightfit_model::internal::{LayerSlot, Projection, Slot, TableAdapter};
use tightfit_quant_core::Precision;
use tightfit_quant_core::ndarray::{ArrayView1, ArrayViewD, Axis};
use tightfit_testkit::{Tensors, assert_close, assert_relative, fixture, max_difference};
use tightfit_transformer::internal::{
    Batch, Capacity, Decoder, NO_TARGET, NextTokenLoss, Ops, Outputs, Purpose, Train, Update,
};

use crate::model::{Model, Outcome, Row, VOCABULARY, batch, forward_capacity, logits, module_in_transformers, rows};

/// Checks a device against the results that the fixture has under the name `run`.
pub fn check_against_python<D: Train>(model: &Model, run: &str, decoder: &mut Decoder<'_, D>, micro_batch: usize) {
    let tensors = Tensors::open(fixture(&format!("{}-expected.safetensors", model.name)));
    let architecture = model.architecture();
    let own_key = |name: String| Some((architecture.own_module_name(name.strip_prefix(run)?.strip_prefix('.')?), name));
    let keys: HashMap<_, _> = tensors.names().into_iter().filter_map(own_key).collect();
    let expected = |key: &str| tensors.floats(keys.get(key).unwrap_or_else(|| panic!("the fixture has no {key}")));

    // The fixture has the logits of the last row.
    let rows = rows();
    let logits = logits(decoder, &rows);
    let last_row = logits.len() - rows[2].len() * VOCABULARY;
    assert_close("logits", &logits[last_row..], &expected("logits"), 1e-4);

    let Outcome { loss, gradients } = Outcome::of_rows(decoder, micro_batch);
    assert_close("loss", &[loss as f32], &expected("loss"), 1e-5);
    let mut compared = 0;
    let mut compare = |key: &str, ours: ArrayViewD<'_, f32>| {
        compared += 1;
        assert_relative(key, &Vec::from_iter(ours.iter().copied()), &Vec::from_iter(expected(key)), 1e-4);
    };
    for spec in architecture.tensors() {
        let module = module_in_transformers(spec);
        if run == "full" {
            // Gemma 4's `layer_scalar` is no parameter.
            if !spec.name.ends_with("layer_scalar") {
                let ours = gradients.of_weight(spec.slot).unwrap();
                let ours = if spec.transposing_bytes() > 0 { ours.t() } else { ours.view() };
                compare(&spec.name.replace(spec.module(), &module), ours.into_dyn());
            }
            continue;
        }
        let Some(ours) = gradients.of_adapter(spec.slot) else { continue };
        match architecture.as_ref().table_adapter(spec.slot) {
            Some(TableAdapter::Whole) => compare(&format!("{module}.modules_to_save.weight"), ours.a().into_dyn()),
            Some(TableAdapter::Rows(_)) => {
                // The fixture names the last of these tokens first.
                let rows = ours.a().select(Axis(0), &[3, 0, 1, 2]);
                compare(&format!("{module}.token_adapter.trainable_tokens_delta"), rows.view().into_dyn());
            }
            Some(TableAdapter::LowRank) | None => {
                // In PEFT an expert's gate and up projections have one `A`.
                let of_a = |slot| gradients.of_adapter(slot).unwrap().a().to_owned();
                let a = match spec.slot {
                    Slot::Layer(layer, LayerSlot::Expert(expert, Projection::Gate | Projection::Up)) => {
                        let [gate, up] = [Projection::Gate, Projection::Up]
                            .map(|own| Slot::Layer(layer, LayerSlot::Expert(expert, own)));
                        of_a(gate) + of_a(up)
                    }
                    slot => of_a(slot),
                };
                compare(&format!("{module}.lora_A.weight"), a.view().into_dyn());
                compare(&format!("{module}.lora_B.weight"), ours.b().into_dyn());
            }
        }
        if let Some(magnitudes) = ours.magnitudes() {
            compare(&format!("{module}.lora_magnitude_vector.weight"), ArrayView1::from(magnitudes).into_dyn());
        }
    }
    let is_gradient = |key: &&String| key.contains('.') && !architecture.leaves_out(key);
    assert_eq!(compared, keys.keys().filter(is_gradient).count(), "every gradient of {} is compared", model.name);
}

/// Every trained value, end to end.
pub fn parameters(device: &mut impl Train) -> Vec<f32> {
    let parameters = device.download_parameters().unwrap();
    let mut values: Vec<f32> = parameters.adapters.values().flat_map(Adapter::tensors).flatten().copied().collect();
    if let Some(weights) = parameters.trained_weights {
        for weight in weights.values_mut() {
            values.extend_from_slice(weight.floats_mut::<f32>().unwrap());
        }
    }
    values
}

/// Makes two updates on a device and on the naive one, with the lower half of the layers recomputed, and compares every
/// stage of them.
pub fn compare_updates<'a, D: Train>(model: &'a Model, on_device: impl FnOnce(Capacity) -> Decoder<'a, D>) {
    let name = model.name;
    let layers = model.architecture().layers().len();
    let capacity = forward_capacity(2).with_adapters(model.adapter_room()).with_backward(layers, layers / 2);
    let mut device = on_device(capacity);
    let mut naive = model.on_naive(capacity);
    for learning_rate in [0.01, 0.003] {
        let mut ours = Outcome::of_rows(&mut device, 2);
        let mut reference = Outcome::of_rows(&mut naive, 2);
        assert_close(name, &[ours.loss as f32], &[reference.loss as f32], 1e-5);
        for (ours, reference) in ours.gradients.tensors_mut().zip(reference.gradients.tensors_mut()) {
            assert_relative(name, &*ours, &*reference, 1e-4);
        }
        let norm = device.device_mut().gradient_norm().unwrap();
        assert_relative(name, &[norm as f32], &[naive.device_mut().gradient_norm().unwrap() as f32], 1e-5);

        // Adam divides by the gradient's size, and would blow up the rounding errors of a gradient near zero. So both
        // optimizers are given the same one.
        *naive.device_mut().download_gradients().unwrap() = ours.gradients;
        naive.device_mut().upload_gradients().unwrap();
        let before = parameters(device.device_mut());
        let update =
            Update { learning_rate, lora_b_learning_rate: 4.0 * learning_rate, gradient_scale: 0.5 / norm as f32 };
        device.device_mut().update(update).unwrap();
        naive.device_mut().update(update).unwrap();
        let after = parameters(device.device_mut());
        assert_close(name, &after, &parameters(naive.device_mut()), 2e-6);
        assert!(max_difference(&after, &before) > learning_rate as f32 / 2.0, "{name} has changed");
    }
}

pub const PREFIX: usize = 11;

/// [`rows`], each after the same prefix.
pub fn rows_with_prefix() -> Vec<Row> {
    let prefix = (0..PREFIX as u32).map(|position| (3 * position + 5, NO_TARGET));
    rows().into_iter().map(|row| prefix.clone().chain(row).collect()).collect()
}

/// Batches in which only the first row of the first and of the last runs the prefix.
pub fn batches_sharing_prefix(rows: &[Row], micro_batch: usize) -> Vec<Batch> {
    let count = rows.len().div_ceil(micro_batch);
    let mut batches = Vec::new();
    for (number, rows) in rows.chunks(micro_batch).enumerate() {
        let runs_prefix = number == 0 || number + 1 == count;
        let mut batch = Batch::default();
        for (index, row) in rows.iter().enumerate() {
            if runs_prefix && index == 0 {
                batch.push_row(row.iter().copied());
                batch.cache_first(PREFIX);
            } else {
                batch.push_row_after(PREFIX, row[PREFIX..].iter().copied());
            }
        }
        batches.push(batch);
    }
    batches
}

pub fn check_shared_prefix<D: Train>(name: &str, decoder: &mut Decoder<'_, D>, micro_batch: usize) {
    let rows = rows_with_prefix();
    let plain = Outcome::of(decoder, &[batch(&rows)], &mut NextTokenLoss::new(1));
    let shared = Outcome::of(decoder, &batches_sharing_prefix(&rows, micro_batch), &mut NextTokenLoss::new(1));
    shared.assert_like(name, plain);
}

/// The number of tokens that all sequences in generation start with.
pub const SHARED: usize = 3;

/// The rows of a batch in generation, each as its sequence and its tokens' positions.
pub type SequenceRows = Vec<(usize, Range<usize>)>;

/// The first seventy tokens of sequence 0 in one batch, and in many among two other sequences.
pub fn whole_and_in_pieces() -> [Vec<SequenceRows>; 2] {
    let whole = vec![vec![(0, 0..70)]];
    let mut in_pieces = vec![vec![(0, 0..SHARED)], vec![(2, SHARED..20), (0, SHARED..22)]];
    in_pieces.extend((22..40).map(|position| vec![(1, position - 19..position - 18), (0, position..position + 1)]));
    in_pieces.push(vec![(0, 40..70), (2, 20..21)]);
    [whole, in_pieces]
}

fn token_at(sequence: usize, position: usize) -> u32 {
    if position < SHARED { 9 } else { (7 * position + 50 * sequence) as u32 % 300 }
}

/// Runs each batch, and returns the logits of sequence 0.
pub fn logits_of_first<D: Ops>(decoder: &mut Decoder<'_, D>, purpose: Purpose, batches: &[SequenceRows]) -> Vec<f32> {
    let mut of_first = Vec::new();
    for rows in batches {
        let mut batch = Batch::default();
        batch.clear_for(purpose);
        for (sequence, positions) in rows {
            batch.push_row_in(
                *sequence,
                positions.start,
                positions.clone().map(|position| (token_at(*sequence, position), NO_TARGET)),
            );
        }
        let mut logits = vec![0.0; batch.tokens() * VOCABULARY];
        decoder.logits(&batch, Outputs::AllTokens, &mut logits).unwrap();
        let mut tokens = logits.chunks(VOCABULARY);
        for (sequence, positions) in rows {
            let of_row: Vec<_> = tokens.by_ref().take(positions.len()).flatten().collect();
            if *sequence == 0 {
                of_first.extend(of_row);
            }
        }
    }
    of_first
}

/// Checks that generation gives the logits of a plain pass, and the same bits however a sequence is cut and whatever is
/// beside it.
pub fn check_cached_generation<'a, D: Ops>(model: &'a Model, on_device: impl Fn(Capacity) -> Decoder<'a, D>) {
    let [whole, mut in_pieces] = whole_and_in_pieces();
    // No prefix is shared here, so the other sequences run their own.
    in_pieces.insert(1, vec![(2, 0..SHARED), (1, 0..SHARED)]);
    let capacity = Capacity::new(70, 70, 1).with_adapters(model.adapter_room()).with_context(100);
    let mut decoder = on_device(capacity.with_sequences(3, 0));
    let among_others = logits_of_first(&mut decoder, Purpose::Answers, &in_pieces);
    // The cache now holds what an earlier sequence left.
    assert_close(model.name, &among_others, &logits_of_first(&mut decoder, Purpose::Answers, &whole), 0.0);
    let row = (0..70).map(|position| (token_at(0, position), NO_TARGET)).collect();
    assert_close(model.name, &among_others, &logits(&mut on_device(capacity), &[row]), 1e-4);
}

/// Checks that neither recomputing layers nor taking batches through them together changes a bit.
pub fn check_orders_of_work<'a, D: Train>(
    model: &'a Model,
    precision: Precision,
    on_device: impl Fn(Capacity) -> Decoder<'a, D>,
) {
    let capacity = |recomputed| model.capacity(2, recomputed).with_slice(29).with_precision(precision);
    let run = |capacity| Outcome::of_rows(&mut on_device(capacity), 1);
    let plain = run(capacity(0));
    assert!(plain.loss.is_finite());
    let leanest = capacity(usize::MAX).with_sweep(3, 200).with_inputs_on_disk();
    assert!(run(leanest) == plain, "{} in {precision}", model.name);
}
