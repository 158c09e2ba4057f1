//! Streaming and recomputation against transformers and PEFT, on a model with more layers than streaming holds at once.

use serde_json::json;
use tightfit_model::{Checkpoint, Streamed};
use tightfit_planner::{Ceiling, Job, Method, Planner};
use tightfit_testkit::{Tensors, assert_close, assert_relative, fixture, read_json};
use tightfit_trainer::{Curriculum, Dataset, Length, Schedule, Settings, Trainer};

const LAYERS: usize = 6;
const VOCABULARY: usize = 300;
/// A layer's adapted modules, in the order in which the trainer lists their tensors.
const MODULES: [&str; 7] = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
];

/// One way to run with every weight streamed.
#[derive(Clone, Copy, Debug)]
struct Case {
    /// The fixture is in bf16, which is read from its own file. Any other type goes through a temporary file.
    dtype: &'static str,
    recomputes: bool,
    micro_batch: usize,
}

const CASES: [Case; 4] = [
    Case { dtype: "bf16", recomputes: true, micro_batch: 3 },
    Case { dtype: "bf16", recomputes: false, micro_batch: 1 },
    Case { dtype: "f32", recomputes: true, micro_batch: 1 },
    Case { dtype: "f32", recomputes: false, micro_batch: 2 },
];

/// The rows that the fixture's results are for: each token's id, and whether it is a target.
fn chat_rows() -> Vec<Vec<(u32, bool)>> {
    let mut rows = Vec::new();
    for row in read_json(fixture("chats-tokens.json")).as_array().unwrap() {
        let ids: Vec<u32> = serde_json::from_value(row["ids"].clone()).unwrap();
        let targets: Vec<bool> = serde_json::from_value(row["targets"].clone()).unwrap();
        rows.push(ids.into_iter().zip(targets).collect());
    }
    rows
}

fn dataset(rows: Vec<Vec<(u32, bool)>>) -> Dataset {
    let mut data = Dataset::default();
    for row in rows {
        assert!(data.push_row(row).unwrap());
    }
    data
}

/// PEFT's name for each of the adapters' tensors, in the trainer's order.
fn adapter_tensor_names() -> Vec<String> {
    let mut names = Vec::new();
    for layer in 0..LAYERS {
        for module in MODULES {
            names.push(format!("model.layers.{layer}.{module}.lora_A.weight"));
            names.push(format!("model.layers.{layer}.{module}.lora_B.weight"));
        }
    }
    names
}

/// Gives `work` a trainer that starts from PEFT's adapter, with the settings of the fixture's PyTorch run.
fn with_trainer<R>(case: Case, evaluation: &Dataset, work: impl FnOnce(&mut Trainer<'_>) -> R) -> R {
    let checkpoint = Checkpoint::open(&fixture("deep")).unwrap();
    let job = json!({
        "method": "lora", "rank": 3, "alpha": 5, "batch_size": 3, "optimizer": "adamw32", "streaming": "on",
        "dtype": case.dtype, "checkpointing": case.recomputes, "micro_batch": case.micro_batch,
    });
    let job: Job = serde_json::from_value(job).unwrap();
    let mut settings = Settings::for_model(checkpoint.architecture(), Method::Lora);
    settings.length = Length::Steps(6);
    settings.learning_rate = 1e-2;
    settings.schedule = Schedule::Constant;

    let data = dataset(chat_rows());
    let curriculum = Curriculum::new(&data, Some(evaluation), settings, job.batch_size()).unwrap();
    let planner = Planner::new(checkpoint.architecture(), Ceiling::budget(usize::MAX)).with_workload(&curriculum);
    let plan = planner.plan(&job).unwrap();
    assert_eq!(plan.tactics.streamed, Streamed::Everything);
    assert_eq!(plan.tactics.recomputed_layers == LAYERS, case.recomputes);
    assert_eq!(plan.tactics.layer_by_layer, case.micro_batch < 3);

    let mut trainer = Trainer::new(&checkpoint, &plan, curriculum, &std::env::temp_dir()).unwrap();
    let adapter = Tensors::open(fixture("deep-adapter/adapter_model.safetensors"));
    for (values, name) in trainer.adapter_tensors_mut().zip(adapter_tensor_names()) {
        values.copy_from_slice(adapter.floats(&format!("base_model.model.{name}")).as_slice().unwrap());
    }
    work(&mut trainer)
}

fn evaluation_loss(trainer: &mut Trainer<'_>) -> f32 {
    trainer.evaluate(&mut |_| {}).unwrap().unwrap().loss as f32
}

#[test]
fn the_loss_every_gradient_and_six_updates_match_peft() {
    let expected = Tensors::open(fixture("deep-expected.safetensors"));
    let names = adapter_tensor_names();
    for case in CASES {
        with_trainer(case, &dataset(chat_rows()), |trainer| {
            assert_close(&format!("{case:?}: loss"), &[evaluation_loss(trainer)], &expected.floats("lora.loss"), 1e-5);

            let mut gradients: Vec<Vec<f32>> = Vec::new();
            let first = trainer.step_with(|all| gradients.extend(all.tensors_mut().map(|tensor| tensor.to_vec())));
            assert_eq!(gradients.len(), names.len());
            for (gradient, name) in gradients.iter().zip(&names) {
                let theirs = expected.floats(&format!("lora.{name}"));
                assert_relative(&format!("{case:?}: {name}"), gradient, &theirs, 1e-4);
            }

            let mut losses = vec![first.unwrap().unwrap().loss as f32];
            while let Some(step) = trainer.step().unwrap() {
                losses.push(step.loss as f32);
            }
            assert_close(&format!("{case:?}: updates"), &losses, &expected.floats("lora.training"), 1e-4);
        });
    }
}

/// A trainer gives no logits. But on a row with one target, its loss is the log-sum-exp of that position's logits, less
/// the target's own logit. This tries one token at each position.
#[test]
fn the_logits_at_every_position_give_the_log_probabilities_of_transformers() {
    // [positions, vocabulary]
    let logits = Tensors::open(fixture("deep-expected.safetensors")).floats("lora.logits");
    let last_row = chat_rows().pop().unwrap();
    assert_eq!(logits.shape(), [last_row.len(), VOCABULARY]);

    for (position, logits) in logits.outer_iter().enumerate() {
        let token = position * 37 % VOCABULARY;
        let mut row: Vec<(u32, bool)> = last_row[..=position].iter().map(|&(id, _)| (id, false)).collect();
        row.push((token as u32, true));
        let case = CASES[position % CASES.len()];
        let loss = with_trainer(case, &dataset(vec![row]), evaluation_loss);

        let log_sum_exp = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
        assert_close(&format!("{case:?}: position {position}"), &[loss], &[log_sum_exp - logits[token]], 1e-4);
    }
}
