//! Ways to run the same rows that must give the same result, and batches that must be refused.

use tightfit_model::internal::Slot;
use tightfit_quant_core::ndarray::Array1;
use tightfit_quant_core::{Isa, Precision};
use tightfit_testbed::checks::check_shared_prefix;
use tightfit_testbed::model::{
    FAMILIES, Measured, Model, Outcome, Row, VOCABULARY, batch, count_targets, forward_capacity, go_on, rows,
    training_capacity,
};
use tightfit_testkit::{assert_error, assert_relative};
use tightfit_transformer::internal::{
    AdapterRoom, Capacity, LogProbabilities, NO_TARGET, NextTokenLoss, Objective, Outputs,
};

#[test]
fn threads_and_recomputation_do_not_change_a_bit() {
    for (name, kind) in [("llama", "adapter"), ("llama", "dora"), ("gemma3", "adapter"), ("gpt2", "dora")] {
        let model = Model::new(name).in_nf4().with_adapters(kind, |_| true).with_dropout(0.5).with_trained_weights();
        for precision in Isa::current().precisions() {
            let run = |threads, recomputed| {
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                let capacity = training_capacity(threads, recomputed).with_precision(precision);
                pool.install(|| Outcome::of_rows(&mut model.on_cpu(capacity), 2))
            };
            let plain = run(1, 0);
            assert!(run(3, 0) == plain, "{name} in {precision} on three threads");
            assert!(run(2, 2) == plain, "{name} in {precision} recomputed");
        }
    }
}

/// The fixture's rows, with every token and label moved along the vocabulary.
fn rows_with_other_tokens(shift: u32) -> Vec<Row> {
    let moved = |token: u32| if token == NO_TARGET { token } else { (token + 37 * shift) % VOCABULARY as u32 };
    let moved_row = |row: &Row| row.iter().map(|&(token, label)| (moved(token), moved(label))).collect();
    rows().iter().map(moved_row).collect()
}

#[test]
fn a_lower_precision_gives_nearly_the_same_loss_and_gradients() {
    // Each target's loss is off by chance. Over three rows, that alone would come near the limit and hide a bias.
    let rows: Vec<Row> = (0..8).flat_map(rows_with_other_tokens).collect();
    let batches: Vec<_> = rows.chunks(3).map(batch).collect();
    let objective = || NextTokenLoss::new(count_targets(&rows));
    for name in FAMILIES {
        for precision in Isa::current().precisions().filter(|&precision| precision != Precision::F32) {
            let model = Model::new(name).in_nf4().with_dora().with_dropout(0.3);
            let model = if precision == Precision::Bf16 { model.with_trained_weights() } else { model };
            let mut exact = Outcome::of(&mut model.on_naive(training_capacity(1, 0)), &batches, &mut objective());
            let mut cpu = model.on_cpu(training_capacity(2, 0).with_precision(precision));
            let mut rounded = Outcome::of(&mut cpu, &batches, &mut objective());
            let what = format!("{name} in {precision}");
            assert_relative(&what, &[rounded.loss as f32], &[exact.loss as f32], 2e-3);

            let exact = Array1::from(exact.flat_gradients());
            let error = Array1::from(rounded.flat_gradients()) - &exact;
            let share = (error.dot(&error) / exact.dot(&exact)).sqrt();
            // A real model's gradient is off by 9% in int8, and these weights are larger than a real model's.
            let limit = if precision == Precision::Int8 { 0.12 } else { 0.05 };
            assert!((1e-4..limit).contains(&share), "{what}: the gradient is off by {share}");
        }
    }
}

#[test]
fn dropout_follows_the_rows_however_they_are_split() {
    let run = |rate, micro_batch| {
        let model = Model::new("llama").with_lora().with_dropout(rate);
        Outcome::of_rows(&mut model.on_cpu(training_capacity(2, 0)), micro_batch)
    };
    run(0.5, 1).assert_like("split rows", run(0.5, 3));
    assert!((run(0.5, 1).loss - run(0.0, 1).loss).abs() > 1e-3);
}

#[test]
fn a_shared_prefix_gives_the_same_loss_and_gradients() {
    for name in FAMILIES {
        let model = Model::new(name).with_lora().with_trained_weights();
        for micro_batch in [1, 2, 3] {
            check_shared_prefix(name, &mut model.on_cpu(training_capacity(2, 1)), micro_batch);
        }
        check_shared_prefix(name, &mut model.on_naive(training_capacity(1, 1)), 1);
    }
}

#[test]
fn a_backward_pass_that_stops_early_gives_the_same_gradients() {
    let model = || Model::new("llama").with_adapters("adapter", |slot| matches!(slot, Slot::Layer(1, _)));
    let mut short = Outcome::of_rows(&mut model().on_cpu(forward_capacity(2).with_backward(1, 0)), 3);
    let mut whole = Outcome::of_rows(&mut model().with_trained_weights().on_cpu(training_capacity(2, 0)), 3);
    let of_adapters = short.flat_gradients();
    assert!(of_adapters.iter().any(|&value| value != 0.0));
    assert!(whole.flat_gradients().starts_with(&of_adapters));
}

/// The loss `−ln sigmoid(β · margin)` of one batch, whose first row should be likelier than its last by a margin.
#[derive(Default)]
struct PairLoss {
    margin: f64,
}

impl PairLoss {
    const BETA: f64 = 0.01;

    /// The derivative of the loss with respect to the negative margin.
    fn slope(&self) -> f64 {
        Self::BETA / (1.0 + (Self::BETA * self.margin).exp())
    }
}

impl Measured for PairLoss {
    fn loss(&self) -> f64 {
        (-Self::BETA * self.margin).exp().ln_1p()
    }
}

impl Objective for PairLoss {
    fn observe(&mut self, log_probabilities: LogProbabilities<'_>) {
        let rows: Vec<f64> = log_probabilities.of_rows().collect();
        self.margin = rows[0] - rows[2];
    }

    fn row_weight(&self, row: usize) -> f32 {
        [self.slope(), 0.0, -self.slope()][row] as f32
    }
}

#[test]
fn an_objective_weighs_each_row_by_what_it_has_observed() {
    let rows = rows();
    for name in ["llama", "llama-biased"] {
        let model = Model::new(name).with_lora().with_trained_weights();
        let mut decoder = model.on_cpu(training_capacity(2, 0));
        let mut alone = |row: usize| Outcome::of(&mut decoder, &[batch(&rows[row..=row])], &mut NextTokenLoss::new(1));
        let mut first = alone(0);
        let mut last = alone(2);
        let expected = PairLoss { margin: last.loss - first.loss };
        let differences = first.flat_gradients().into_iter().zip(last.flat_gradients());
        let expected_gradients: Vec<f32> =
            differences.map(|(first, last)| expected.slope() as f32 * (first - last)).collect();

        let mut pair = Outcome::of(&mut decoder, &[batch(&rows)], &mut PairLoss::default());
        assert_relative(name, &[pair.loss as f32], &[expected.loss() as f32], 1e-5);
        assert_relative(name, &pair.flat_gradients(), &expected_gradients, 1e-5);
    }
}

#[test]
fn what_does_not_fit_is_refused() {
    let model = Model::new("llama").with_lora();
    let mut decoder = model.on_cpu(forward_capacity(1));
    let mut loss = |row: Row| decoder.cross_entropy(&[batch(&[row])], &mut go_on);
    assert_error(loss(vec![(1, 1); 101]), &["row's length is 101"]);
    assert_error(loss(vec![(1, 300)]), &["token id is 300"]);
    assert_eq!(loss(vec![]).unwrap(), 0.0);
    assert_eq!(loss(vec![(1, NO_TARGET)]).unwrap(), 0.0);

    let one_token = batch(&[vec![(1, 1)]]);
    let sweep = [one_token.clone()];
    let mut accumulate =
        |count| decoder.accumulate(&vec![one_token.clone(); count], &mut NextTokenLoss::new(1), &mut go_on);
    assert_error(accumulate(1), &["backward"]);
    assert_error(accumulate(2), &["batches in a sweep is 2"]);
    assert_error(decoder.logits(&one_token, Outputs::AllTokens, &mut [0.0; 7]), &["the output"]);
    decoder.allocate(forward_capacity(1).with_adapters(AdapterRoom::new(20, 0, false))).unwrap();
    assert_error(decoder.cross_entropy(&sweep, &mut go_on), &["ranks is 21"]);
    assert_error(decoder.allocate(Capacity::new(usize::MAX, 1, 1)), &["tokens"]);
    assert_error(decoder.cross_entropy(&sweep, &mut go_on), &["not allocated"]);
}

#[test]
fn memory_grows_no_faster_than_a_row() {
    let model = Model::new("gemma3").with_lora();
    let bytes = |tokens| {
        let capacity = Capacity::new(tokens, tokens, 2).with_adapters(model.adapter_room()).with_backward(2, 0);
        let footprint = capacity.footprint(model.architecture().dimensions()).unwrap();
        footprint.activations + footprint.logits + footprint.scratch
    };
    assert!(bytes(5120) <= 10 * bytes(512));
}
