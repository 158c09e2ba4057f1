//! Training and evaluating on ranked rows.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use tightfit_testkit::fixture;

use crate::runs::assert_same_files;
use crate::{Sandbox, assert_contains, assert_near, number};

const TRAIN: &str = "train model --data pairs.jsonl --eval-data pairs.jsonl --lr 0.003 --steps 4";

pub fn with_pairs(sandbox: Sandbox) -> Sandbox {
    fs::copy(fixture("pairs.jsonl"), sandbox.path("pairs.jsonl")).unwrap();
    sandbox
}

#[track_caller]
fn assert_same_ranking(evaluation: &Value, run: &Value) {
    assert_near("loss", &evaluation["loss"], &run["eval_loss_after"], 1e-5);
    for key in ["margin", "chosen_reward", "rejected_reward", "preference_accuracy"] {
        assert_near(key, &evaluation[key], &run[key], 1e-4);
    }
}

#[test]
fn pairs_mean_dpo_and_every_report_has_the_ranking() {
    let sandbox = with_pairs(Sandbox::new());
    let shown = sandbox.succeeds("data model --data pairs.jsonl").stdout;
    assert_contains(&shown, "Row 1, the rejected side:");
    assert_contains(&shown, "⟦The sky is a plum.<|end|>");

    let outcome = sandbox.succeeds(&format!("{TRAIN} --out out"));
    assert_contains(&outcome.stderr, "loss 0.6931  ranked right 50.0%  margin +0.000 (chosen +0.000, rejected +0.000)");
    assert_contains(&outcome.stdout, "Pairs ranked right: 50.0% before, 100.0% after");
    assert_contains(&sandbox.text("out/loss.svg"), "rejected reward");
    let log = sandbox.json_lines("out/metrics.jsonl");
    assert_eq!((&log[4]["preference_accuracy"], &log[5]["eval_preference_accuracy"]), (&json!(1.0), &json!(1.0)));
    assert_near(
        "margin",
        &log[4]["margin"],
        &json!(number(&log[4]["chosen_reward"]) - number(&log[4]["rejected_reward"])),
        1e-9,
    );
    assert_eq!(sandbox.json("train --config out/train.toml --out again")["objective"], "dpo");
    assert_eq!(sandbox.bytes("again/adapter_model.safetensors"), sandbox.bytes("out/adapter_model.safetensors"));

    sandbox.fails(&format!("{TRAIN} --out out --resume --beta 0.2"), 1, &["--beta was 0.1"]);
    sandbox.fails(&format!("{TRAIN} --out other --simpo-gamma 1"), 2, &["--simpo-gamma is only for simpo"]);
    sandbox.fails("train model --data chats.jsonl --out other --beta 0.1", 2, &["--beta", "sft"]);
}

#[test]
fn eval_finds_the_reference_that_each_run_had() {
    let sandbox = with_pairs(Sandbox::new());
    sandbox.succeeds("train model --data pairs.jsonl --objective sft --steps 3 --lr 0.01 --out sft");
    let further = TRAIN.replace("model", "sft");
    let runs = [
        TRAIN.into(),
        format!("{TRAIN} --method full"),
        format!("{TRAIN} --objective orpo --beta 0.4"),
        format!("{TRAIN} --objective simpo"),
        format!("{further} --reference base"),
        further,
    ];
    for (number, job) in runs.iter().enumerate() {
        let run = sandbox.json(&format!("{job} --out run{number}"));
        assert!(crate::number(&run["eval_loss_after"]) < crate::number(&run["eval_loss_before"]), "{job}");
        assert_same_ranking(&sandbox.json(&format!("eval run{number} --data pairs.jsonl")), &run);
    }
    let as_dpo = sandbox.json("train --config run3/train.toml --objective dpo --dry-run --out never");
    assert_eq!(as_dpo["settings"]["preference"]["beta"], 0.1, "SimPO's default stays with SimPO");
    let run =
        sandbox.json("train model --data pairs.jsonl --objective kto --eval-split 2 --steps 3 --lr 0.003 --out kto");
    assert_same_ranking(&sandbox.json("eval kto"), &run);

    sandbox.succeeds("train model --data pairs.jsonl --objective sft --steps 1 --out sft --overwrite");
    sandbox.fails("eval run5 --data pairs.jsonl", 1, &["has changed", "--reference base"]);
    fs::remove_dir_all(sandbox.path("sft")).unwrap();
    sandbox.fails("eval run5 --data pairs.jsonl", 1, &["started from", "--reference base"]);
}

#[test]
fn killed_while_the_reference_is_computed_or_later_a_run_ends_with_the_same_bytes() {
    let sandbox = Sandbox::new();
    let rows: String = (0..120).map(|row| format!("{row} + 1,{},{row}\n", row + 1)).collect();
    sandbox.write("sums.csv", format!("prompt,chosen,rejected\n{rows}"));
    let job = "train model --data sums.csv --eval-split 4 --batch-size 2 --save-minutes 0 --resume";
    let steps_saved = || Some(tightfit_trainer::SavedRun::open(&sandbox.path("broken")).unwrap()?.steps_done());
    let checkpoint = || fs::read(sandbox.path("broken/checkpoint.tightfit")).ok();

    // Each try is killed once it has written a checkpoint of its own, until one has had some steps.
    let mut kills_before_a_step = 0;
    while steps_saved().is_none_or(|steps| steps < 5) {
        let before = checkpoint();
        let mut child = sandbox
            .command(&format!("{job} --out broken"))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while checkpoint() == before && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(10));
        }
        child.kill().unwrap();
        assert_ne!(child.wait().unwrap().code(), Some(1));
        kills_before_a_step += usize::from(steps_saved() == Some(0));
    }
    assert!(kills_before_a_step > 0);
    sandbox.succeeds(&format!("{job} --out broken"));
    sandbox.succeeds(&format!("{job} --out whole"));
    assert_same_files(&sandbox, "broken", "whole");
}

#[test]
fn a_plan_for_pairs_is_near_that_of_one_row_with_both_answers_and_can_be_that_of_one_side() {
    let sandbox = Sandbox::new();
    let peak = |options: &str| {
        number(
            &sandbox.run(&format!("plan Llama-3.1-8B --method qlora --micro-batch 1 --json {options}")).json()["peak_bytes"],
        )
    };
    assert!(peak("--objective dpo --seq-len 2048 --budget 100GB") <= 1.1 * peak("--seq-len 4096 --budget 100GB"));
    assert!(peak("--objective dpo --seq-len 8192 --budget 1MB") <= 1.1 * peak("--seq-len 8192 --budget 1MB"));

    let most_rows =
        |options| number(&sandbox.json(&format!("plan Llama-3.1-8B --budget 8GB {options}"))["largest_micro_batch"]);
    assert!(most_rows("--objective dpo") <= most_rows("") / 2.0);
}

#[test]
fn the_answer_that_an_earlier_run_was_told_does_not_hide_a_ranking() {
    let sandbox = Sandbox::new();
    sandbox.write("marked.csv", "prompt,completion,label\n2 + 2,4,true\n2 + 2,5,false\n");
    sandbox.succeeds("train model --data marked.csv --response-field completion --out all");
    assert_eq!(sandbox.json("eval all --data marked.csv")["objective"], "sft");
    assert_eq!(sandbox.json("train all --data marked.csv --out ranked")["objective"], "kto");
    assert_eq!(sandbox.json("eval ranked --data marked.csv")["objective"], "kto");
}

#[test]
fn kto_takes_the_marks_of_an_answer_by_any_name() {
    let sandbox = Sandbox::new();
    let rows = |row: &dyn Fn(&str, Value) -> Value| format!("{}\n{}\n", row("4", json!(1.0)), row("5", json!(-1)));
    let turns = |answer: &str| json!([{"role": "user", "content": "2 + 2"}, {"role": "assistant", "content": answer}]);
    sandbox.write("usual.csv", "prompt,completion,label\n2 + 2,4,true\n2 + 2,5,false\n");
    sandbox
        .write("response.jsonl", rows(&|answer, mark| json!({"prompt": "2 + 2", "response": answer, "label": mark})));
    sandbox.write("reply.jsonl", rows(&|answer, mark| json!({"prompt": "2 + 2", "reply": answer, "label": mark})));
    sandbox.write("turns.jsonl", rows(&|answer, mark| json!({"messages": turns(answer), "label": mark})));
    let usual = sandbox.json("data model --data usual.csv")["fingerprint"].take();
    for data in ["response.jsonl", "turns.jsonl", "reply.jsonl --response-field reply"] {
        assert_eq!(sandbox.json(&format!("data model --objective kto --data {data}"))["fingerprint"], usual, "{data}");
    }
    for data in ["response.jsonl", "turns.jsonl"] {
        sandbox.fails(&format!("data model --data {data}"), 1, &["good or bad", "--objective kto"]);
    }
    sandbox.succeeds("train model --data reply.jsonl --response-field reply --objective kto --out run");
    assert_eq!(sandbox.json("eval run --data reply.jsonl")["objective"], "kto");
}

#[test]
fn a_transcript_may_be_the_prompt_of_both_sides() {
    let sandbox = Sandbox::new();
    let prompt = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: 2 + 2\n\nAssistant:";
    sandbox.write("apart.jsonl", json!({"prompt": prompt, "chosen": " 4", "rejected": " 5"}).to_string());
    sandbox
        .write("whole.jsonl", json!({"chosen": format!("{prompt} 4"), "rejected": format!("{prompt} 5")}).to_string());
    let [apart, whole] = ["apart", "whole"].map(|name| sandbox.json(&format!("data model --data {name}.jsonl")));
    assert!(apart["fingerprint"].is_string() && apart["fingerprint"] == whole["fingerprint"]);
}
