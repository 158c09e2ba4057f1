//! Logits, loss and every gradient against transformers, PEFT and bitsandbytes, on tiny random models.

use tightfit_lora::PeftAdapter;
use tightfit_model::{Architecture, Checkpoint, Slot, Storage, Weights};
use tightfit_quant_core::ndarray::{Array2, s};
use tightfit_quant_core::{Code, Random, Scheme};
use tightfit_testkit::{Tensors, assert_close, assert_error, assert_relative, fixture, read_json};
use tightfit_transformer::{
    AdapterRoom, Adapters, Batch, Capacity, Decoder, Generator, Gradients, NO_TARGET, Sampling,
};

const MODELS: [&str; 7] = ["llama", "llama-biased", "mistral", "qwen2", "qwen3", "gemma3", "gpt2"];

type Row = Vec<(u32, u32)>;

fn rows() -> Vec<Row> {
    let row = |row: &serde_json::Value| {
        let id = |at: usize| row["ids"][at].as_u64().unwrap() as u32;
        let label = |at| if row["targets"][at] == true { id(at) } else { NO_TARGET };
        (0..row["ids"].as_array().unwrap().len()).map(|at| (id(at), label(at + 1))).collect()
    };
    read_json(fixture("chats-tokens.json")).as_array().unwrap().iter().map(row).collect()
}

fn batch(rows: &[Row]) -> Batch {
    let mut batch = Batch::default();
    for row in rows {
        batch.push_row(row.iter().copied());
        batch.drop_out(Random::new(row.len() as u64));
    }
    batch
}

struct Model {
    architecture: Architecture,
    weights: Weights,
    adapters: Adapters,
}

impl Model {
    /// `adapts` chooses the slots that get PEFT's adapter.
    fn load(name: &str, quantization: Option<Scheme>, adapts: impl Fn(Slot) -> bool) -> Self {
        Self::load_with(name, "adapter", quantization, adapts)
    }

    fn load_with(name: &str, adapter: &str, quantization: Option<Scheme>, adapts: impl Fn(Slot) -> bool) -> Self {
        let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
        let peft = PeftAdapter::open(&fixture(&format!("{name}-{adapter}"))).unwrap();
        let (architecture, mut adapters) =
            (checkpoint.architecture().clone(), Adapters::new(checkpoint.architecture()));
        for spec in architecture.tensors().iter().filter(|spec| spec.is_projection() && adapts(spec.slot)) {
            adapters.insert(spec.slot, peft.read(spec.module()).unwrap());
        }
        Self { architecture, weights: checkpoint.load(&Storage::new(quantization, None)).unwrap(), adapters }
    }

    fn with_dropout(mut self, rate: f64) -> Self {
        self.adapters.values_mut().for_each(|adapter| *adapter = adapter.clone().with_dropout(rate).unwrap());
        self
    }

    fn zero_gradients(&self, for_weights: bool) -> Gradients {
        let mut gradients = Gradients::for_adapters(&self.architecture, &self.adapters);
        for spec in self.architecture.tensors().iter().filter(|_| for_weights) {
            gradients.add_weight(spec);
        }
        gradients
    }

    /// The mean loss of all rows, `micro_batch` at a time.
    fn run(&self, capacity: Capacity, micro_batch: usize, gradients: &mut Gradients) -> f32 {
        let (rows, mut decoder) = (rows(), Decoder::new(&self.architecture, capacity).unwrap());
        let scale = 1.0 / rows.iter().flatten().filter(|(_, label)| *label != NO_TARGET).count() as f32;
        let accumulate =
            |rows| decoder.accumulate(&mut &self.weights, &self.adapters, &batch(rows), scale, gradients).unwrap();
        rows.chunks(micro_batch).map(accumulate).sum::<f64>() as f32 * scale
    }

    fn check(&self, name: &str, run: &str) {
        let expected = Tensors::open(fixture(&format!("{name}-expected.safetensors")));
        let expected = |key: &str| expected.floats(&format!("{run}.{key}"));
        let rows = rows();
        let mut logits = Array2::zeros((rows.iter().map(Vec::len).sum(), 300));
        let mut decoder = Decoder::new(&self.architecture, forward(2)).unwrap();
        decoder.logits(&mut &self.weights, &self.adapters, &batch(&rows), logits.view_mut()).unwrap();
        assert_close("logits", logits.slice(s![logits.nrows() - rows[2].len().., ..]), &expected("logits"), 1e-4);

        for micro_batch in [1, 2, 3] {
            let mut gradients = self.zero_gradients(run == "full");
            assert_close("loss", &[self.run(training(2, 0), micro_batch, &mut gradients)], &expected("loss"), 1e-5);
            for spec in self.architecture.tensors() {
                if run == "full" {
                    let (ours, theirs) = (gradients.weights.get(spec.slot).unwrap(), expected(&spec.name));
                    let theirs = if spec.transposing_bytes() > 0 { theirs.t() } else { theirs.view() };
                    assert_relative(&spec.name, ours, theirs, 1e-4);
                } else if spec.is_projection() {
                    let (ours, module) = (gradients.adapters.get(spec.slot).unwrap(), spec.module());
                    assert_relative(module, ours.a(), &expected(&format!("{module}.lora_A.weight")), 1e-4);
                    assert_relative(module, ours.b(), &expected(&format!("{module}.lora_B.weight")), 1e-4);
                    if run.ends_with("dora") {
                        let theirs = expected(&format!("{module}.lora_magnitude_vector.weight"));
                        assert_relative(module, ours.magnitudes().unwrap(), &theirs, 1e-4);
                    }
                }
            }
        }
    }
}

fn forward(threads: usize) -> Capacity {
    Capacity::new(200, 100, threads).with_adapters(AdapterRoom::new(21, 512, true)).with_context(100)
}

fn training(threads: usize, recomputed: usize) -> Capacity {
    forward(threads).with_backward(2, recomputed)
}

#[test]
fn the_base_model_and_its_weights_gradients_match_transformers() {
    MODELS.iter().for_each(|name| Model::load(name, None, |_| false).check(name, "full"));
}

#[test]
fn lora_matches_peft() {
    MODELS.iter().for_each(|name| Model::load(name, None, |_| true).check(name, "lora"));
}

#[test]
fn qlora_matches_peft_on_bitsandbytes() {
    ["llama", "gpt2"]
        .iter()
        .for_each(|name| Model::load(name, Some(Scheme::new(Code::Nf4)), |_| true).check(name, "qlora"));
}

#[test]
fn dora_matches_peft_on_floats_and_on_bitsandbytes() {
    MODELS.iter().for_each(|name| Model::load_with(name, "dora", None, |_| true).check(name, "dora"));
    Model::load_with("llama", "dora", Some(Scheme::new(Code::Nf4)), |_| true).check("llama", "qdora");
}

#[test]
fn threads_and_recomputation_do_not_change_a_bit() {
    for (name, adapter) in [("llama", "adapter"), ("llama", "dora"), ("gemma3", "adapter"), ("gpt2", "dora")] {
        compare_threads_and_recomputation(name, adapter);
    }
}

fn compare_threads_and_recomputation(name: &str, adapter: &str) {
    let model = Model::load_with(name, adapter, Some(Scheme::new(Code::Nf4)), |_| true).with_dropout(0.5);
    let run = |threads, recomputed| {
        let (pool, mut gradients) =
            (rayon::ThreadPoolBuilder::new().num_threads(threads).build(), model.zero_gradients(true));
        (pool.unwrap().install(|| model.run(training(threads, recomputed), 2, &mut gradients)), gradients)
    };
    assert!(run(1, 0) == run(3, 0) && run(1, 0) == run(2, 2));
}

fn assert_alike(mut ours: Gradients, mut theirs: Gradients) {
    let flat =
        |gradients: &mut Gradients| gradients.tensors_mut().flat_map(|tensor| tensor.to_vec()).collect::<Vec<_>>();
    assert_relative("gradients", &flat(&mut ours), &flat(&mut theirs), 1e-5);
}

#[test]
fn dropout_follows_the_rows_however_they_are_split() {
    let run = |rate, micro_batch| {
        let model = Model::load("llama", None, |_| true).with_dropout(rate);
        let mut gradients = model.zero_gradients(false);
        (model.run(training(2, 0), micro_batch, &mut gradients), gradients)
    };
    assert_alike(run(0.5, 1).1, run(0.5, 3).1);
    assert!((run(0.5, 1).0 - run(0.0, 1).0).abs() > 1e-3);
}

#[test]
fn a_shared_prefix_gives_the_same_loss_and_gradients() {
    const PREFIX: usize = 11;
    let lead = || (0..PREFIX as u32).map(|at| (3 * at + 5, NO_TARGET));
    let (tails, whole): (_, Vec<Row>) = (rows(), rows().into_iter().map(|row| lead().chain(row).collect()).collect());
    for (name, micro_batch) in MODELS.iter().flat_map(|name| [(name, 1), (name, 2), (name, 3)]) {
        let model = Model::load(name, None, |_| true);
        let (mut decoder, weights) = (Decoder::new(&model.architecture, training(2, 1)).unwrap(), &mut &model.weights);
        let (mut plain, mut shared, mut loss) = (model.zero_gradients(true), model.zero_gradients(true), 0.0);
        let expected = decoder.accumulate(weights, &model.adapters, &batch(&whole), 1.0, &mut plain).unwrap();
        for (pass, first) in tails.chunks(micro_batch).zip((0..).step_by(micro_batch)) {
            let remembers = first == 0 || first + pass.len() == tails.len();
            let mut batch = batch(&whole[first..first + usize::from(remembers)]);
            batch.remember(if remembers { PREFIX } else { 0 });
            pass.iter().skip(remembers.into()).for_each(|row| batch.push_row_after(PREFIX, row.iter().copied()));
            loss += decoder.accumulate(weights, &model.adapters, &batch, 1.0, &mut shared).unwrap();
        }
        assert_relative(name, &[loss as f32], &[expected as f32], 1e-6);
        assert_alike(shared, plain);
    }
}

#[test]
fn generation_from_the_cache_picks_what_a_whole_pass_would() {
    for name in MODELS {
        let model = Model::load_with(name, "dora", None, |_| true);
        let (mut weights, capacity) =
            (&model.weights, Capacity::new(9, 9, 2).with_adapters(AdapterRoom::of(&model.adapters)));
        let mut generator =
            Generator::new(&model.architecture, &mut weights, &model.adapters, capacity.with_context(40)).unwrap();
        // The second prompt starts like the first, and the third is part of the second.
        for prompt in [Vec::from_iter(1..21), Vec::from_iter((1..12).chain(50..55)), vec![1]] {
            let mut text = prompt.clone();
            let keep = |token| {
                text.push(token);
                std::ops::ControlFlow::Continue(())
            };
            generator.generate(&prompt, &Sampling::default(), keep).unwrap();
            assert_eq!(text.len(), 41);
            let (whole, mut logits) =
                (batch(&[text.iter().map(|&id| (id, NO_TARGET)).collect()]), Array2::zeros((41, 300)));
            let mut decoder = Decoder::new(&model.architecture, forward(2)).unwrap();
            decoder.logits(&mut &model.weights, &model.adapters, &whole, logits.view_mut()).unwrap();
            for (row, &token) in logits.outer_iter().zip(&text[1..]).skip(prompt.len() - 1) {
                assert!(row.iter().all(|&logit| logit <= row[token as usize] + 1e-4), "{name}");
            }
        }
    }
}

#[test]
fn a_backward_pass_that_stops_early_gives_the_same_gradients() {
    let model = Model::load("llama", None, |slot| matches!(slot, Slot::Layer(1, _)));
    let (mut short, mut whole) = (model.zero_gradients(false), model.zero_gradients(true));
    model.run(forward(2).with_backward(1, 0), 3, &mut short);
    model.run(training(2, 0), 3, &mut whole);
    assert!(short.adapters == whole.adapters && short != model.zero_gradients(false));
}

#[test]
fn what_does_not_fit_is_refused() {
    let model = Model::load("llama", None, |_| true);
    let loss = |capacity, row: Row| {
        Decoder::new(&model.architecture, capacity)?.loss(&mut &model.weights, &model.adapters, &batch(&[row]))
    };
    assert_error(loss(forward(1), vec![(1, 1); 101]), &["row's length is 101"]);
    assert_error(loss(forward(1), vec![(1, 300)]), &["token id is 300"]);
    assert_error(loss(forward(1).with_adapters(AdapterRoom::new(20, 0, false)), vec![(1, 1)]), &["ranks is 21"]);
    assert_error(loss(Capacity::new(usize::MAX, 1, 1), vec![]), &["tokens"]);
    assert_eq!(loss(forward(1), vec![]).unwrap() + loss(forward(1), vec![(1, NO_TARGET)]).unwrap(), 0.0);
    let mut decoder = Decoder::new(&model.architecture, forward(1)).unwrap();
    let gradients = &mut model.zero_gradients(false);
    assert_error(
        decoder.accumulate(&mut &model.weights, &model.adapters, &batch(&rows()), 1.0, gradients),
        &["backward"],
    );
}

#[test]
fn memory_grows_no_faster_than_a_row() {
    let model = Model::load("gemma3", None, |_| true);
    let bytes = |tokens| {
        let capacity = Capacity::new(tokens, tokens, 2).with_adapters(AdapterRoom::of(&model.adapters));
        let footprint = capacity.with_backward(2, 0).footprint(model.architecture.dimensions()).unwrap();
        footprint.activations + footprint.logits + footprint.scratch
    };
    assert!(bytes(5120) <= 10 * bytes(512));
}
