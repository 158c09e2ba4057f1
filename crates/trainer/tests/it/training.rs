use serde_json::{Value, json};
use tightfit_model::Checkpoint;
use tightfit_planner::{Ceiling, Job, Method, Planner, Streaming};
use tightfit_testkit::{Tensors, assert_close, assert_error, fixture};
use tightfit_trainer::{
    Curriculum, Dataset, Length, Reading, Record, Schedule, Settings, Step, Tokenizer, Trainer, evaluate, load_adapters,
};

struct Run {
    checkpoint: Checkpoint,
    data: Dataset,
    job: Job,
    settings: Settings,
}

impl Run {
    /// The settings of the fixtures' PyTorch runs, with changes to the job.
    fn new(model: &str, changes: Value) -> Self {
        let checkpoint = Checkpoint::open(&fixture(model)).unwrap();
        let tokenizer = Tokenizer::load(&fixture(model), 300).unwrap();
        let mut job = json!({"rank": 3, "alpha": 5, "batch_size": 3, "optimizer": "adamw32"});
        job.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let mut settings = Settings::for_model(checkpoint.architecture(), Method::Auto);
        (settings.length, settings.learning_rate, settings.schedule) = (Length::Steps(6), 1e-2, Schedule::Constant);
        let data = Dataset::read(&fixture("chats.jsonl"), &tokenizer, &Reading::new(512)).unwrap().0;
        Self { checkpoint, data, job: serde_json::from_value(job).unwrap(), settings }
    }

    fn with_trainer<R>(&self, work: impl FnOnce(&mut Trainer<'_>) -> R) -> R {
        let curriculum = Curriculum::new(&self.data, Some(&self.data), self.settings, self.job.batch_size()).unwrap();
        let planner =
            Planner::new(self.checkpoint.architecture(), Ceiling::budget(usize::MAX)).with_workload(&curriculum);
        work(
            &mut Trainer::new(&self.checkpoint, &planner.plan(&self.job).unwrap(), curriculum, &std::env::temp_dir())
                .unwrap(),
        )
    }
}

fn finish(trainer: &mut Trainer<'_>) -> Vec<Step> {
    std::iter::from_fn(|| trainer.step().unwrap()).collect()
}

fn parameters(trainer: &mut Trainer<'_>) -> Vec<f32> {
    trainer.adapter_tensors_mut().flat_map(|values| values.to_vec()).collect()
}

#[test]
fn six_updates_follow_peft_and_pytorch_in_any_split() {
    let cases = [("llama", 1), ("llama", 2), ("llama-biased", 3)];
    for ((model, micro_batch), (method, folder)) in
        cases.into_iter().flat_map(|case| [(case, ("lora", "adapter")), (case, ("dora", "dora"))])
    {
        let run =
            Run::new(model, json!({"method": method, "micro_batch": micro_batch, "checkpointing": micro_batch == 2}));
        let start = load_adapters(&fixture(&format!("{model}-{folder}")), run.checkpoint.architecture()).unwrap();
        let losses: Vec<f32> = run.with_trainer(|trainer| {
            let theirs = start.values().flat_map(|adapter| adapter.tensors());
            trainer.adapter_tensors_mut().zip(theirs).for_each(|(ours, theirs)| ours.copy_from_slice(theirs));
            finish(trainer).iter().map(|step| step.loss as f32).collect()
        });
        let expected =
            Tensors::open(fixture(&format!("{model}-expected.safetensors"))).floats(&format!("{method}.training"));
        assert_close(model, &losses, &expected, 1e-4);
    }
}

fn full(model: &str, mut changes: Value) -> Run {
    changes.as_object_mut().unwrap().extend(
        [("method", json!("full")), ("rank", json!(16)), ("alpha", json!(null))]
            .map(|(key, value)| (key.into(), value)),
    );
    Run::new(model, changes)
}

#[test]
fn full_fine_tuning_follows_pytorch_and_saves_the_model_as_trained() {
    for (model, checkpointing) in
        [("llama", false), ("llama-biased", true), ("qwen3", true), ("gemma3", true), ("gpt2", false)]
    {
        let (run, folder) =
            (full(model, json!({"checkpointing": checkpointing, "micro_batch": 2})), tempfile::tempdir().unwrap());
        let (steps, after) = run.with_trainer(|trainer| {
            let steps = finish(trainer);
            trainer.save(folder.path(), model).unwrap();
            (steps, trainer.evaluate(&mut |_| {}).unwrap().unwrap())
        });
        let expected = Tensors::open(fixture(&format!("{model}-expected.safetensors"))).floats("full.training");
        assert_close(model, &steps.iter().map(|step| step.loss as f32).collect::<Vec<_>>(), &expected, 1e-4);

        let saved = Checkpoint::open(folder.path()).unwrap();
        let (weights, none) =
            (saved.load(&Default::default()).unwrap(), tightfit_transformer::Adapters::new(saved.architecture()));
        assert_eq!(evaluate(saved.architecture(), &mut &weights, &none, &run.data, 512, &mut |_| {}).unwrap(), after);
    }
}

#[test]
fn bf16_weights_keep_steps_far_below_their_precision() {
    let gain = |dtype| {
        let mut run = full("llama", json!({"dtype": dtype}));
        (run.settings.learning_rate, run.settings.length) = (2e-5, Length::Steps(30));
        let steps = run.with_trainer(finish);
        steps[0].loss - steps[29].loss
    };
    assert!((gain("bf16") / gain("f32") - 1.0).abs() < 0.05);
}

#[test]
fn a_run_repeats_to_the_bit_and_the_seed_changes_it() {
    let run = |threads: usize, seed| {
        let mut run = Run::new(
            "llama",
            json!({"method": "qlora", "optimizer": "adamw4", "rank": 90, "threads": threads, "checkpointing": threads > 1}),
        );
        run.settings.seed = seed;
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| run.with_trainer(|trainer| (finish(trainer), parameters(trainer))))
    };
    assert!(run(1, 0) == run(3, 0) && run(1, 0) != run(1, 1));
}

#[test]
fn streaming_changes_no_bit() {
    let bases = [
        json!({"method": "lora"}),
        json!({"dtype": "f16"}),
        json!({"method": "qlora", "loftq": true, "dropout": 0.2}),
        json!({"method": "dora", "quantization": {"quant": "int8"}}),
    ];
    for (model, base) in ["llama", "llama-biased", "gemma3", "gpt2"]
        .into_iter()
        .flat_map(|model| bases.iter().map(move |base| (model, base)))
    {
        let run = |streaming, checkpointing, layers| {
            let mut run = Run::new(model, base.clone());
            (run.job.streaming, run.job.checkpointing, run.job.layers) = (streaming, checkpointing, layers);
            run.with_trainer(|trainer| (finish(trainer), parameters(trainer), trainer.evaluate(&mut |_| {}).unwrap()))
        };
        assert!(run(Streaming::On, true, None) == run(Streaming::Off, false, None), "{model}: {base}");
        assert!(run(Streaming::On, false, Some(1)) == run(Streaming::Off, false, Some(1)), "{model}: {base}");
    }
}

#[test]
fn dora_starts_as_the_base() {
    let before = |method| {
        Run::new("llama-biased", json!({"method": method}))
            .with_trainer(|trainer| trainer.step().unwrap().unwrap().loss as f32)
    };
    assert_close("first loss", &[before("dora")], &[before("lora")], 1e-5);
}

#[test]
fn every_epoch_sees_every_row_once_in_a_new_order() {
    let mut run = Run::new("llama", json!({"batch_size": 2}));
    run.settings.length = Length::Epochs(8.0);
    let tokens: Vec<usize> = run.with_trainer(finish).iter().map(|step| step.tokens).collect();
    assert_eq!(tokens.len(), 16);
    assert!(tokens.chunks(2).all(|epoch| epoch[0] + epoch[1] == run.data.tokens()));
    assert!(tokens.chunks(2).any(|epoch| epoch != &tokens[..2]));
    run.settings.shuffle = false;
    assert!(
        run.with_trainer(finish).iter().skip(1).step_by(2).all(|step| step.tokens == run.data.row(2).unwrap().len())
    );
}

#[test]
fn the_rate_warms_up_and_then_follows_its_schedule() {
    let cases = [
        (Schedule::Constant, [1.0; 4]),
        (Schedule::Linear, [1.0, 0.75, 0.5, 0.25]),
        (Schedule::Cosine, [1.0, 0.853_553, 0.5, 0.146_447]),
    ];
    for (schedule, after) in cases {
        let mut run = Run::new("llama", json!({}));
        (run.settings.schedule, run.settings.warmup_steps) = (schedule, Some(2));
        let rates: Vec<f32> = run.with_trainer(finish).iter().map(|step| 100.0 * step.learning_rate as f32).collect();
        assert_close("rates", &rates, [1.0 / 3.0, 2.0 / 3.0].iter().chain(&after), 1e-6);
    }
}

#[test]
fn a_gradient_that_is_not_finite_skips_the_step_and_then_stops_the_run() {
    Run::new("llama", json!({})).with_trainer(|trainer| {
        trainer.step().unwrap();
        let before = parameters(trainer);
        let mut spoiled = || trainer.step_with(|gradients| gradients.tensors_mut().last().unwrap()[0] = f32::INFINITY);
        assert!(spoiled().unwrap().unwrap().skipped && spoiled().unwrap().unwrap().skipped);
        assert_error(spoiled(), &["3 steps in a row", "--lr"]);
        assert_eq!(parameters(trainer), before);
    });
}

#[test]
fn a_saved_run_evaluates_as_it_did_in_training() {
    let (run, folder) = (
        Run::new("llama", json!({"method": "qlora", "targets": ["v_proj"], "layers": 1})),
        tempfile::tempdir().unwrap(),
    );
    let (before, after) = run.with_trainer(|trainer| {
        let before = trainer.evaluate(&mut |_| {}).unwrap().unwrap();
        finish(trainer);
        trainer.save(folder.path(), "tiny").unwrap();
        (before, trainer.evaluate(&mut |_| {}).unwrap().unwrap())
    });
    let (architecture, record) = (run.checkpoint.architecture(), Record::read(folder.path()).unwrap().unwrap());
    let (weights, adapters) =
        (run.checkpoint.load(&record.storage()).unwrap(), load_adapters(folder.path(), architecture).unwrap());
    assert_eq!(evaluate(architecture, &mut &weights, &adapters, &run.data, 512, &mut |_| {}).unwrap(), after);
    assert!(after.loss < before.loss && adapters.values().count() == 1);
}

#[test]
fn an_adapter_for_another_model_is_refused() {
    let run = Run::new("llama", json!({}));
    let loaded = load_adapters(&fixture("llama-biased-adapter"), run.checkpoint.architecture());
    assert_error(loaded, &["down_proj", "[30, 50]", "[64, 128]", "trained on llama-biased"]);
}
