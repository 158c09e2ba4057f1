//! Whole jobs through `Runner`, as a Rust program runs them. The command's tests cover their rules in depth.

use std::path::Path;

use tightfit_testkit::fixture;
use tightfit_trainer::options::{
    EvalOptions, ExportOptions, GenerateOptions, PlanOptions, QuantizeOptions, TrainOptions,
};
use tightfit_trainer::{Activity, Error, ErrorKind, Event, Runner, StopSignal, TrainOutcome};

fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().display().to_string()
}

fn six_steps(out: &Path) -> TrainOptions {
    let mut options = TrainOptions::new(text(fixture("llama")), fixture("chats.jsonl"), out);
    options.eval_data = vec![fixture("chats.jsonl")];
    options.answers.no_accuracy = true;
    options.settings.steps = Some(6);
    options.settings.lr = Some(0.01);
    options.job.resources.threads = Some(1);
    options
}

fn train_with_events(options: &TrainOptions) -> (TrainOutcome, Vec<Event>) {
    let mut events = Vec::new();
    let outcome = Runner::new().on_event(|event| events.push(event)).train(options).unwrap();
    (outcome, events)
}

#[test]
fn a_run_reports_its_plan_steps_evaluations_and_checkpoints_in_order() {
    let out = tempfile::tempdir().unwrap();
    let mut options = six_steps(out.path());
    options.saving.eval_every = Some(4);
    options.saving.save_every = Some(5);
    let (outcome, events) = train_with_events(&options);

    let mut story = Vec::new();
    let mut losses = Vec::new();
    for event in events {
        match event {
            Event::Planned(_) => story.push("plan".into()),
            Event::Evaluated { metrics, .. } => story.push(format!("eval {}", metrics.step)),
            Event::CheckpointSaved { step } => story.push(format!("save {step}")),
            Event::Step(progress) => {
                story.push(progress.step.number.to_string());
                losses.push(progress.step.loss as f32);
            }
            _ => {}
        }
    }
    // The last checkpoint comes before the last evaluation, so that a failure there loses no step.
    assert_eq!(story.join(", "), "plan, eval 0, 1, 2, 3, 4, eval 4, 5, save 5, 6, save 6, eval 6");
    assert_eq!(losses, outcome.losses);
}

/// What a job hashes and loads, in order. Each of those must count from 0 to the number of the tiny Llama's tensors.
fn readings(job: impl FnOnce(&Runner<'_>)) -> Vec<Activity> {
    let mut events = Vec::new();
    job(&Runner::new().on_event(|event| {
        if let Event::Progress { activity: activity @ (Activity::Hashing | Activity::Loading), done, total } = event {
            events.push((activity, done, total));
        }
    }));
    let tensors = tightfit_testkit::Tensors::open(fixture("llama/model.safetensors")).names().len();
    let mut activities = Vec::new();
    for reading in events.chunks(tensors + 1) {
        let (activity, ..) = reading[0];
        assert_eq!(reading, Vec::from_iter((0..=tensors).map(|done| (activity, done, tensors))));
        activities.push(activity);
    }
    activities
}

#[test]
fn hashing_and_loading_report_each_tensor_once() {
    use Activity::{Hashing, Loading};
    let out = tempfile::tempdir().unwrap();
    let mut train = six_steps(out.path());
    train.job.resources.threads = Some(2);
    train.saving.resume = true;
    assert_eq!(readings(|runner| _ = runner.train(&train).unwrap()), [Hashing, Loading]);
    train.job.resources.streaming = tightfit_planner::Streaming::On;
    assert_eq!(readings(|runner| _ = runner.train(&train).unwrap()), [Hashing, Loading]);

    let mut eval = EvalOptions::new(text(out.path()));
    eval.data = vec![fixture("chats.jsonl")];
    assert_eq!(readings(|runner| _ = runner.evaluate(&eval).unwrap()), [Hashing, Loading]);
    // With no adapter, there is no fingerprint to check.
    let generate = GenerateOptions::new(text(fixture("llama")), "Hello");
    assert_eq!(readings(|runner| _ = runner.generate(&generate).unwrap()), [Loading]);
}

#[test]
fn a_stop_ends_hashing_and_loading_at_the_next_tensor() {
    for stage in [Activity::Hashing, Activity::Loading] {
        let out = tempfile::tempdir().unwrap();
        let stop = StopSignal::new();
        let runner = Runner::new().with_stop(stop.clone()).on_event(|event| {
            assert!(!stop.is_stopped(), "{event:?} came after the stop");
            if matches!(event, Event::Progress { activity, done: 2, .. } if activity == stage) {
                stop.stop();
            }
        });
        assert_eq!(runner.train(&six_steps(out.path())).unwrap_err().kind(), ErrorKind::Stopped);
    }
}

#[test]
fn a_run_that_is_stopped_and_resumed_ends_as_an_unbroken_one() {
    let out = tempfile::tempdir().unwrap();
    let whole = Runner::new().train(&six_steps(&out.path().join("whole"))).unwrap();

    let mut options = six_steps(&out.path().join("broken"));
    options.saving.resume = true;
    let stop = StopSignal::new();
    let runner = Runner::new().with_stop(stop.clone()).on_event(|event| {
        if matches!(event, Event::Step(progress) if progress.step.number == 2) {
            stop.stop();
        }
    });
    assert_eq!(runner.train(&options).unwrap_err().kind(), ErrorKind::Stopped);
    let resumed = Runner::new().train(&options).unwrap();

    assert_eq!(resumed.resumed_after_step, 2);
    assert_eq!(resumed.losses, whole.losses);
    let adapter = |name| std::fs::read(out.path().join(name).join("adapter_model.safetensors")).unwrap();
    assert_eq!(adapter("broken"), adapter("whole"));
}

#[test]
fn a_stop_before_the_first_step_keeps_an_earlier_result() {
    let out = tempfile::tempdir().unwrap();
    let mut options = six_steps(out.path());
    Runner::new().train(&options).unwrap();
    let read = |name: &str| std::fs::read(out.path().join(name)).unwrap();
    let adapter = read("adapter_model.safetensors");
    let checkpoint = read("checkpoint.tightfit");

    options.overwrite = true;
    let stop_at = |is_the_moment: fn(&Event) -> bool| {
        let stop = StopSignal::new();
        let runner = Runner::new().with_stop(stop.clone()).on_event(|event| {
            if is_the_moment(&event) {
                stop.stop();
            }
        });
        assert_eq!(runner.train(&options).unwrap_err().kind(), ErrorKind::Stopped);
        assert_eq!(read("adapter_model.safetensors"), adapter);
    };
    stop_at(|event| matches!(event, Event::Note { .. }));
    stop_at(|event| matches!(event, Event::Planned(_)));
    assert_eq!(read("checkpoint.tightfit"), checkpoint);
    // By now the new run has a checkpoint of its own, but no result.
    stop_at(|event| matches!(event, Event::TrainingStarted));
}

#[test]
fn the_output_is_evaluated_exported_and_quantized() {
    let out = tempfile::tempdir().unwrap();
    let adapter = out.path().join("adapter");
    let runner = Runner::new();
    let trained = runner.train(&six_steps(&adapter)).unwrap().eval_loss_after.unwrap();
    let loss_of = |model: &Path| {
        let mut options = EvalOptions::new(text(model));
        options.data = vec![fixture("chats.jsonl")];
        options.answers.no_accuracy = true;
        runner.evaluate(&options).unwrap().loss
    };
    assert!((loss_of(&adapter) - trained).abs() < 1e-5);

    let merged = out.path().join("merged");
    runner.export(&ExportOptions::new(text(&adapter), &merged)).unwrap();
    assert!((loss_of(&merged) - trained).abs() < 1e-4);

    let quantized = out.path().join("quantized");
    runner.quantize(&QuantizeOptions::new(text(&merged), &quantized)).unwrap();
    let change = (loss_of(&quantized) - trained).abs();
    assert!(change > 1e-4 && change < 0.5, "quantizing changed the loss by {change}");
}

#[test]
fn an_answer_comes_in_pieces_that_make_up_its_text() {
    let mut options = GenerateOptions::new(text(fixture("llama")), "Hello");
    options.sampling.max_tokens = 12;
    let mut pieces = Vec::new();
    let collect = |event| {
        if let Event::Text { text } = event {
            pieces.push(text);
        }
    };
    let outcome = Runner::new().on_event(collect).generate(&options).unwrap();
    assert!(pieces.len() > 1);
    assert_eq!(Some(pieces.concat().as_str()), outcome.text());
}

#[test]
fn a_stopped_export_leaves_no_file() {
    let out = tempfile::tempdir().unwrap();
    let stop = StopSignal::new();
    let runner = Runner::new().with_stop(stop.clone()).on_event(|event| {
        if matches!(event, Event::Progress { done: 2, .. }) {
            stop.stop();
        }
    });
    let error = runner.export(&ExportOptions::new(text(fixture("llama")), out.path().join("model.gguf"))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Stopped);
    assert_eq!(std::fs::read_dir(out.path()).unwrap().count(), 0);
}

#[test]
fn errors_are_typed_and_name_settings_rather_than_flags() {
    let out = tempfile::tempdir().unwrap();
    let refusal = |change: fn(&mut TrainOptions)| {
        let mut options = six_steps(out.path());
        change(&mut options);
        Runner::new().train(&options).unwrap_err()
    };

    let conflict = refusal(|options| options.settings.epochs = Some(2.0));
    assert_eq!(conflict.kind(), ErrorKind::Usage);
    assert_eq!(conflict.to_string(), "`steps` cannot be used with `epochs`");

    let too_large = refusal(|options| options.job.resources.budget = Some(1_000_000));
    assert!(matches!(too_large, Error::WillNotFit { .. }), "{too_large}");
    assert!(!too_large.to_string().contains("--"), "{too_large}");

    let no_hub = refusal(|options| options.model = "owner/model".into());
    assert!(matches!(no_hub, Error::ModelSource(_)), "{no_hub}");
}

#[test]
fn a_plan_that_does_not_fit_is_an_outcome() {
    let mut options = PlanOptions::new("Llama-3.1-8B");
    options.job.resources.budget = Some(1_000_000);
    let outcome = Runner::new().plan(&options).unwrap();
    assert_eq!(outcome.first.plan.params, 8_030_261_248);
    assert!(outcome.refusal().is_some());
}
