//! Whole runs of a `Trainer` on tiny random models.

use std::path::Path;

use serde_json::{Value, json};
use tightfit_model::Checkpoint;
use tightfit_planner::{Ceiling, Job, Method, Planner, Streaming, Task};
use tightfit_testkit::{Tensors, assert_close, assert_error, fixture};
use tightfit_trainer::internal::{Inference, load_adapters};
use tightfit_trainer::{
    Curriculum, Dataset, Evaluation, Gradients, Length, Reading, Schedule, Settings, Step, Tokenizer, Trainer,
};
use tightfit_transformer::internal::Adapters;

struct Run {
    checkpoint: Checkpoint,
    data: Dataset,
    job: Job,
    settings: Settings,
}

/// The fields of `defaults`, with those of `changes` in their place.
fn merged(mut defaults: Value, changes: Value) -> Value {
    for (key, value) in changes.as_object().unwrap() {
        defaults[key] = value.clone();
    }
    defaults
}

impl Run {
    /// The settings of the fixtures' PyTorch runs, with changes to the job.
    fn new(model: &str, changes: Value) -> Self {
        let checkpoint = Checkpoint::open(&fixture(model)).unwrap();
        let tokenizer = Tokenizer::load(&fixture(model), 300).unwrap();
        let (data, _) = Dataset::read(&fixture("chats.jsonl"), &tokenizer, &Reading::new(512)).unwrap();
        let job = merged(json!({"rank": 3, "alpha": 5, "batch_size": 3, "optimizer": "adamw32"}), changes);
        let mut settings = Settings::for_model(checkpoint.architecture(), Method::Auto);
        settings.length = Length::Steps(6);
        settings.learning_rate = 1e-2;
        settings.schedule = Schedule::Constant;
        Self { checkpoint, data, job: serde_json::from_value(job).unwrap(), settings }
    }

    /// The same for full fine-tuning, which takes no settings for adapters.
    fn full(model: &str, changes: Value) -> Self {
        Self::new(model, merged(changes, json!({"method": "full", "rank": 16, "alpha": null})))
    }

    fn trainer(&self) -> Trainer<'_> {
        let curriculum = Curriculum::new(&self.data, Some(&self.data), self.settings, self.job.batch_size()).unwrap();
        let planner = Planner::new(self.checkpoint.architecture(), Ceiling::budget(usize::MAX));
        let plan = planner.with_workload(&curriculum).plan(&self.job).unwrap();
        Trainer::new(&self.checkpoint, &plan, curriculum, &std::env::temp_dir()).unwrap()
    }

    fn steps(&self) -> Vec<Step> {
        finish(&mut self.trainer())
    }

    fn outcome(&self) -> Outcome {
        let mut trainer = self.trainer();
        let steps = finish(&mut trainer);
        Outcome { steps, adapters: adapter_values(&mut trainer), evaluation: evaluate(&mut trainer) }
    }

    /// Evaluates the run's data on the model in `folder` with these adapters, loaded afresh for `method`.
    fn evaluate_saved(&self, folder: &Path, method: Method, adapters: Option<Adapters>) -> Evaluation {
        let checkpoint = Checkpoint::open(folder).unwrap();
        let architecture = checkpoint.architecture();
        let mut job = Job::default();
        job.task = Task::Inference;
        job.method = method;
        let plan =
            Planner::new(architecture, Ceiling::budget(usize::MAX)).with_workload(&self.data).plan(&job).unwrap();
        let adapters = adapters.unwrap_or_else(|| Adapters::new(architecture));
        let mut inference =
            Inference::load(&checkpoint, &plan, adapters, &std::env::temp_dir(), Default::default()).unwrap();
        inference.evaluate(&self.data, &mut |_| Ok(())).unwrap()
    }
}

/// All that a run with adapters comes to.
#[derive(PartialEq)]
struct Outcome {
    steps: Vec<Step>,
    adapters: Vec<f32>,
    evaluation: Evaluation,
}

fn finish(trainer: &mut Trainer<'_>) -> Vec<Step> {
    std::iter::from_fn(|| trainer.step().unwrap()).collect()
}

fn losses(steps: &[Step]) -> Vec<f32> {
    steps.iter().map(|step| step.loss as f32).collect()
}

fn evaluate(trainer: &mut Trainer<'_>) -> Evaluation {
    trainer.evaluate(&mut |_| {}).unwrap().unwrap()
}

fn adapter_values(trainer: &mut Trainer<'_>) -> Vec<f32> {
    trainer.adapter_tensors_mut().flat_map(|values| values.to_vec()).collect()
}

/// Asserts that `steps` have the losses of PyTorch's run of this method.
#[track_caller]
fn assert_follows_pytorch(model: &str, method: &str, steps: &[Step]) {
    let expected = Tensors::open(fixture(&format!("{model}-expected.safetensors")));
    assert_close(model, &losses(steps), &expected.floats(&format!("{method}.training")), 1e-4);
}

#[test]
fn six_updates_follow_peft_and_pytorch_in_any_split() {
    for (model, micro_batch) in [("llama", 1), ("llama", 2), ("llama-biased", 3)] {
        for (method, folder) in [("lora", "adapter"), ("dora", "dora")] {
            let changes = json!({"method": method, "micro_batch": micro_batch, "checkpointing": micro_batch == 2});
            let run = Run::new(model, changes);
            let start = load_adapters(&fixture(&format!("{model}-{folder}")), run.checkpoint.architecture()).unwrap();
            let mut trainer = run.trainer();
            let theirs = start.values().flat_map(|adapter| adapter.tensors());
            for (ours, theirs) in trainer.adapter_tensors_mut().zip(theirs) {
                ours.copy_from_slice(theirs);
            }
            assert_follows_pytorch(model, method, &finish(&mut trainer));
        }
    }
}

#[test]
fn full_fine_tuning_follows_pytorch_and_saves_the_model_as_trained() {
    let cases = [("llama", false), ("llama-biased", true), ("qwen3", true), ("gemma3", true), ("gpt2", false)];
    for (model, checkpointing) in cases {
        let run = Run::full(model, json!({"checkpointing": checkpointing, "micro_batch": 2}));
        let mut trainer = run.trainer();
        assert_follows_pytorch(model, "full", &finish(&mut trainer));

        let folder = tempfile::tempdir().unwrap();
        trainer.save(folder.path(), model).unwrap();
        assert_eq!(run.evaluate_saved(folder.path(), Method::Lora, None), evaluate(&mut trainer));
    }
}

#[test]
fn bf16_weights_keep_steps_far_below_their_precision() {
    let gain = |dtype| {
        let mut run = Run::full("llama", json!({"dtype": dtype}));
        run.settings.learning_rate = 2e-5;
        run.settings.length = Length::Steps(30);
        let steps = run.steps();
        steps[0].loss - steps[29].loss
    };
    assert!((gain("bf16") / gain("f32") - 1.0).abs() < 0.05);
}

#[test]
fn a_run_repeats_to_the_bit_and_the_seed_changes_it() {
    let outcome = |threads: usize, seed| {
        let mut run = Run::new("llama", json!({"method": "qlora", "optimizer": "adamw4", "rank": 90}));
        run.job.threads = threads;
        run.job.checkpointing = threads > 1;
        run.settings.seed = seed;
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| run.outcome())
    };
    let first = outcome(1, 0);
    assert!(outcome(3, 0) == first);
    assert!(outcome(1, 1) != first);
}

#[test]
fn streaming_changes_no_bit() {
    let jobs = [
        json!({"method": "lora"}),
        json!({"dtype": "f16"}),
        json!({"method": "qlora", "loftq": true, "dropout": 0.2}),
        json!({"method": "dora", "quantization": {"quant": "int8"}}),
    ];
    for model in ["llama", "llama-biased", "gemma3", "gpt2"] {
        for job in &jobs {
            let outcome = |streaming, checkpointing, layers| {
                let mut run = Run::new(model, job.clone());
                run.job.streaming = streaming;
                run.job.checkpointing = checkpointing;
                run.job.layers = layers;
                run.outcome()
            };
            assert!(outcome(Streaming::On, true, None) == outcome(Streaming::Off, false, None), "{model}: {job}");
            let last_layer = Some(1);
            let resident = outcome(Streaming::Off, false, last_layer);
            assert!(outcome(Streaming::On, false, last_layer) == resident, "{model}: {job}");
        }
    }
}

#[test]
fn dora_starts_as_the_base() {
    let first_loss = |method| {
        let run = Run::new("llama-biased", json!({"method": method}));
        run.trainer().step().unwrap().unwrap().loss as f32
    };
    assert_close("first loss", &[first_loss("dora")], &[first_loss("lora")], 1e-5);
}

#[test]
fn every_epoch_sees_every_row_once_in_a_new_order() {
    // An epoch is an update of two rows, and then an update of the third.
    let mut run = Run::new("llama", json!({"batch_size": 2}));
    run.settings.length = Length::Epochs(8.0);
    let tokens: Vec<usize> = run.steps().iter().map(|step| step.tokens).collect();
    assert_eq!(tokens.len(), 16);
    assert!(tokens.chunks(2).all(|epoch| epoch[0] + epoch[1] == run.data.tokens()));
    assert!(tokens.chunks(2).any(|epoch| epoch != &tokens[..2]));

    run.settings.shuffle = false;
    let last_row = run.data.row(2).unwrap().len();
    assert!(run.steps().chunks(2).all(|epoch| epoch[1].tokens == last_row));
}

#[test]
fn the_rate_warms_up_and_then_follows_its_schedule() {
    let warmup = [1.0 / 3.0, 2.0 / 3.0];
    let cases = [
        (Schedule::Constant, [1.0; 4]),
        (Schedule::Linear, [1.0, 0.75, 0.5, 0.25]),
        (Schedule::Cosine, [1.0, 0.853_553, 0.5, 0.146_447]),
    ];
    for (schedule, after_warmup) in cases {
        let mut run = Run::new("llama", json!({}));
        run.settings.schedule = schedule;
        run.settings.warmup_steps = Some(2);
        let shares: Vec<f32> = run.steps().iter().map(|step| 100.0 * step.learning_rate as f32).collect();
        assert_close("rates", &shares, warmup.iter().chain(&after_warmup), 1e-6);
    }
}

#[test]
fn a_gradient_that_is_not_finite_skips_the_step_and_then_stops_the_run() {
    let spoil = |gradients: &mut Gradients| gradients.tensors_mut().last().unwrap()[0] = f32::INFINITY;
    let run = Run::new("llama", json!({}));
    let mut trainer = run.trainer();
    trainer.step().unwrap();
    let before = adapter_values(&mut trainer);
    for _ in 0..2 {
        assert!(trainer.step_with(spoil).unwrap().unwrap().skipped);
    }
    assert_error(trainer.step_with(spoil), &["3 steps in a row", "`lr`"]);
    assert_eq!(adapter_values(&mut trainer), before);
}

#[test]
fn a_saved_run_evaluates_as_it_did_in_training() {
    let run = Run::new("llama", json!({"method": "qlora", "targets": ["v_proj"], "layers": 1}));
    let mut trainer = run.trainer();
    let before = evaluate(&mut trainer);
    finish(&mut trainer);
    let folder = tempfile::tempdir().unwrap();
    trainer.save(folder.path(), "tiny").unwrap();
    let after = evaluate(&mut trainer);
    assert!(after.loss < before.loss);

    let adapters = load_adapters(folder.path(), run.checkpoint.architecture()).unwrap();
    assert_eq!(adapters.values().count(), 1);
    assert_eq!(run.evaluate_saved(&fixture("llama"), Method::Qlora, Some(adapters)), after);
}

#[test]
fn an_adapter_for_another_model_is_refused() {
    let run = Run::new("llama", json!({}));
    let loaded = load_adapters(&fixture("llama-biased-adapter"), run.checkpoint.architecture());
    assert_error(loaded, &["down_proj", "[30, 50]", "[64, 128]", "trained on llama-biased"]);
}
