//! Preference tuning against TRL, in each way in which its rows can go through the model.

use std::path::PathBuf;

use serde_json::{Value, json};
use tightfit_model::Checkpoint;
use tightfit_planner::{Ceiling, Job, Objective, Plan, Planner};
use tightfit_testkit::{Tensors, assert_close, assert_error, assert_relative, fixture};
use tightfit_trainer::internal::load_adapters;
use tightfit_trainer::{
    Curriculum, Dataset, Length, PreferenceSettings, Reading, Reference, SavedRun, Schedule, Settings, Step, Tokenizer,
    Trainer, adopt_adapters,
};

const CASES: [&str; 5] = ["dpo", "dpo-base", "orpo", "simpo", "kto"];

/// The settings that `tools/make_preference_fixtures.py` gives TRL.
fn settings_of(case: &str) -> PreferenceSettings {
    let mut settings = PreferenceSettings::new(case.trim_end_matches("-base").parse().unwrap());
    match case {
        "dpo-base" => (settings.beta, settings.reference) = (0.05, Reference::Base),
        "orpo" => settings.beta = 0.3,
        "simpo" => (settings.beta, settings.simpo_gamma, settings.label_smoothing) = (2.5, 0.7, 0.1),
        "kto" => {
            (settings.beta, settings.reference) = (0.05, Reference::Base);
            (settings.desirable_weight, settings.undesirable_weight) = (0.8, 1.7);
        }
        _ => {}
    }
    settings
}

struct Run {
    checkpoint: Checkpoint,
    adapter: PathBuf,
    data: Dataset,
    job: Job,
    settings: Settings,
    runs_sides_apart: bool,
}

impl Run {
    fn new(model: &str, case: &str, job: &Value) -> Self {
        let checkpoint = Checkpoint::open(&fixture(model)).unwrap();
        let tokenizer = Tokenizer::load(&fixture("llama"), 300).unwrap();
        let file = fixture(if case == "kto" { "marked.jsonl" } else { "pairs.jsonl" });
        let (data, _) = Dataset::read(&file, &tokenizer, &Reading::new(512)).unwrap();
        let mut job: Job = serde_json::from_value(job.clone()).unwrap();
        job.batch_size.get_or_insert(3);
        job.optimizer = Some(tightfit_planner::Optimizer::Adamw32);
        let adapter = fixture(&format!("{model}-adapter"));
        adopt_adapters(&mut job, &adapter, checkpoint.architecture()).unwrap();
        let mut settings = Settings::default().with_preference(settings_of(case));
        (settings.length, settings.schedule) = (Length::Steps(6), Schedule::Constant);
        (settings.learning_rate, settings.max_grad_norm) = (1e-3, 0.0);
        Self { checkpoint, adapter, data, job, settings, runs_sides_apart: false }
    }

    fn planned(&self) -> (Plan, Curriculum<'_>) {
        let curriculum = Curriculum::new(&self.data, Some(&self.data), self.settings, self.job.batch_size()).unwrap();
        let planner = Planner::new(self.checkpoint.architecture(), Ceiling::budget(usize::MAX));
        let plan =
            planner.with_workload(&curriculum).with_repeated_prefix(self.runs_sides_apart).plan(&self.job).unwrap();
        (plan, curriculum.with_starting_adapter(&self.adapter))
    }

    fn trainer(&self) -> Trainer<'_> {
        let (plan, curriculum) = self.planned();
        Trainer::new(&self.checkpoint, &plan, curriculum, &std::env::temp_dir()).unwrap()
    }

    /// The names of the adapters' matrices, in the order of their gradients.
    fn matrix_names(&self) -> Vec<String> {
        let architecture = self.checkpoint.architecture();
        let adapters = load_adapters(&self.adapter, architecture).unwrap();
        let adapted = architecture.adaptable().into_iter().filter(|spec| adapters.get(spec.slot).is_some());
        adapted.flat_map(|spec| ["A", "B"].map(|matrix| format!("{}.lora_{matrix}.weight", spec.module()))).collect()
    }
}

fn finish(trainer: &mut Trainer<'_>) -> Vec<Step> {
    std::iter::from_fn(|| trainer.step().unwrap()).collect()
}

#[test]
fn gradients_and_six_updates_follow_trl_with_pairs_whole_or_apart() {
    let ways = [
        (json!({"micro_batch": 3}), false),
        (json!({"micro_batch": 2, "streaming": "on", "checkpointing": true}), false),
        (json!({"micro_batch": 1}), true),
        (json!({"micro_batch": 1, "streaming": "on"}), true),
    ];
    for model in ["llama", "gemma3", "lfm2"] {
        let expected = Tensors::open(fixture(&format!("{model}-ranked-expected.safetensors")));
        for (case, (job, runs_sides_apart)) in
            CASES.into_iter().flat_map(|case| ways.iter().map(move |way| (case, way)))
        {
            let what = format!("{model}, {case}, {job}, apart: {runs_sides_apart}");
            let theirs = |name: &str| expected.floats(&format!("{case}.{name}"));
            let run = Run { runs_sides_apart: *runs_sides_apart, ..Run::new(model, case, job) };
            let mut trainer = run.trainer();
            let evaluation = trainer.evaluate(&mut |_| {}).unwrap().unwrap();

            let mut gradients = Vec::new();
            let first =
                trainer.step_with(|ours| gradients = Vec::from_iter(ours.tensors_mut().map(|tensor| tensor.to_vec())));
            let names = run.matrix_names();
            assert_eq!(gradients.len(), names.len());
            for (ours, name) in gradients.iter().zip(names) {
                assert_relative(&format!("{what}: {name}"), ours, &theirs(&name), 1e-4);
            }

            let steps = [vec![first.unwrap().unwrap()], finish(&mut trainer)].concat();
            let of_steps = |figure: fn(&Step) -> Option<f64>| {
                Vec::from_iter(steps.iter().map(|step| figure(step).unwrap() as f32))
            };
            assert_close(&what, &of_steps(|step| Some(step.loss)), &theirs("loss"), 1e-4);
            assert_close(&what, &of_steps(|step| step.preferences?.chosen_reward), &theirs("rewards/chosen"), 1e-4);
            assert_close(&what, &of_steps(|step| step.preferences?.rejected_reward), &theirs("rewards/rejected"), 1e-4);
            assert_close(&what, &[evaluation.loss as f32], &[theirs("loss")[0]], 1e-4);
        }
    }
}

#[test]
fn dpo_starts_at_exactly_ln_2_in_every_precision_and_with_the_prompt_run_once() {
    for precision in ["f32", "auto"] {
        let run = Run::new("llama", "dpo", &json!({"precision": precision, "micro_batch": 3}));
        let first = run.trainer().step().unwrap().unwrap();
        assert!((first.loss - std::f64::consts::LN_2).abs() < 1e-15, "{}", first.loss);
        assert_eq!(first.preferences.unwrap().preference_accuracy, Some(0.5));
        let (plan, _) = run.planned();
        assert!(plan.shape.tokens < run.data.tokens() * 3 / 4, "{:?}", plan.shape);
    }
}

#[test]
fn dropout_gives_a_pair_the_same_masks_whole_or_apart() {
    let losses = |runs_sides_apart| {
        let mut run = Run { runs_sides_apart, ..Run::new("llama", "dpo", &json!({})) };
        run.job.dropout = 0.3;
        Vec::from_iter(finish(&mut run.trainer()).iter().map(|step| step.loss as f32))
    };
    let whole = losses(false);
    assert_close("losses", &losses(true), &whole, 1e-4);
    assert!((whole[0] - std::f32::consts::LN_2).abs() > 1e-3, "the reference has no dropout");
}

#[test]
fn a_run_that_is_made_longer_scores_its_further_rows_with_the_weights_that_it_began_with() {
    for case in ["dpo", "kto"] {
        let mut run = Run::new("llama", case, &json!({"batch_size": 1}));
        let mut whole = run.trainer();
        let expected = (finish(&mut whole).split_off(1), whole.evaluate(&mut |_| {}).unwrap());
        drop(whole);

        let folder = tempfile::tempdir().unwrap();
        run.settings.length = Length::Steps(1);
        let mut short = run.trainer();
        finish(&mut short);
        short.save_run(folder.path(), Value::Null).unwrap();
        drop(short);

        run.settings.length = Length::Steps(6);
        let mut resumed = run.trainer();
        resumed.resume(&SavedRun::open(folder.path()).unwrap().unwrap()).unwrap();
        assert_eq!((finish(&mut resumed), resumed.evaluate(&mut |_| {}).unwrap()), expected, "{case}");
    }
}

#[test]
fn an_objective_refuses_rows_of_another_kind() {
    let pairs = Run::new("llama", "dpo", &json!({})).data;
    let settings = Settings::default().with_preference(PreferenceSettings::new(Objective::Kto));
    assert_error(Curriculum::new(&pairs, None, settings, 1), &["kto", "does not suit"]);
}
