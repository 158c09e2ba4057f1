//! Logits, loss and every gradient against transformers, PEFT and bitsandbytes, on tiny random models.

use tightfit_lora::PeftAdapter;
use tightfit_model::{Architecture, Checkpoint, Slot, Storage, Weights};
use tightfit_quant_core::ndarray::{Array2, s};
use tightfit_quant_core::{Code, Scheme};
use tightfit_testkit::{Tensors, assert_close, assert_error, assert_relative, fixture, read_json};
use tightfit_transformer::{AdapterRoom, Adapters, Batch, Capacity, Decoder, Gradients, NO_TARGET};

const MODELS: [&str; 2] = ["llama", "llama-biased"];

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
    rows.iter().for_each(|row| batch.push_row(row.iter().copied()));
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
                    assert_relative(&spec.name, gradients.weights.get(spec.slot).unwrap(), &expected(&spec.name), 1e-4);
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
    Capacity::new(200, 100, threads).with_adapters(AdapterRoom::new(21, 512))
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
    Model::load("llama", Some(Scheme::new(Code::Nf4)), |_| true).check("llama", "qlora");
}

#[test]
fn dora_matches_peft_on_floats_and_on_bitsandbytes() {
    MODELS.iter().for_each(|name| Model::load_with(name, "dora", None, |_| true).check(name, "dora"));
    Model::load_with("llama", "dora", Some(Scheme::new(Code::Nf4)), |_| true).check("llama", "qdora");
}

#[test]
fn threads_and_recomputation_do_not_change_a_bit() {
    ["adapter", "dora"].into_iter().for_each(compare_threads_and_recomputation);
}

fn compare_threads_and_recomputation(adapter: &str) {
    let model = Model::load_with("llama", adapter, Some(Scheme::new(Code::Nf4)), |_| true);
    let run = |threads, recomputed| {
        let (pool, mut gradients) =
            (rayon::ThreadPoolBuilder::new().num_threads(threads).build(), model.zero_gradients(true));
        (pool.unwrap().install(|| model.run(training(threads, recomputed), 2, &mut gradients)), gradients)
    };
    assert!(run(1, 0) == run(3, 0) && run(1, 0) == run(2, 2));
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
    assert_error(loss(forward(1).with_adapters(AdapterRoom::new(20, 0)), vec![(1, 1)]), &["ranks is 21"]);
    assert_error(loss(Capacity::new(usize::MAX, 1, 1), vec![]), &["tokens"]);
    assert_eq!(loss(forward(1), vec![]).unwrap() + loss(forward(1), vec![(1, NO_TARGET)]).unwrap(), 0.0);
    let mut decoder = Decoder::new(&model.architecture, forward(1)).unwrap();
    let gradients = &mut model.zero_gradients(false);
    assert_error(
        decoder.accumulate(&mut &model.weights, &model.adapters, &batch(&rows()), 1.0, gradients),
        &["backward"],
    );
}
