//! Remedies, the other methods, and the largest job that fits.

use serde_json::json;
use tightfit_planner::{Ceiling, Change, Outline, Planner, Verdict};

use crate::{MODEL, job_from, peak, plan, plan_of, with};

const GB: usize = 1_000_000_000;

#[test]
fn remedies_come_least_harmful_first_and_only_from_the_runtime() {
    let flags = |runtime| {
        let job =
            json!({"runtime": runtime, "method": "lora", "optimizer": "adamw32", "micro_batch": 2, "streaming": "off"});
        let remedies = plan(job, GB / 100).unwrap().remedies;
        remedies.iter().map(|remedy| remedy.flags.split(' ').next().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let rest = "--method --layers --rank --seq-len --model";
    assert_eq!(flags("pytorch"), format!("--micro-batch --checkpointing --optimizer {rest}"));
    assert_eq!(flags("mlx"), format!("--micro-batch --checkpointing {rest}"));
    assert_eq!(flags("tightfit"), format!("--micro-batch --streaming --optimizer {rest}"));
}

#[test]
fn the_smallest_set_fits_and_needs_every_member() {
    let job = json!({"runtime": "pytorch", "method": "lora", "seq_len": 2048});
    let on_card = |changes| plan_of("Llama-3.1-8B", &with(job.clone(), changes), 16 * GB).unwrap();
    let set = on_card(json!({})).smallest_set.unwrap();
    assert_eq!(set.flags, "--method qlora --quant nf4 --seq-len 64");
    let base = json!({"method": "qlora"});
    let length = json!({"seq_len": 64});
    assert_eq!(on_card(with(base.clone(), json!({"seq_len": 128}))).verdict, Verdict::WontFit);
    let together = on_card(with(base.clone(), length.clone()));
    assert_eq!((together.peak_bytes, together.verdict), (set.peak_bytes, Verdict::Tight));
    assert!([base, length].into_iter().all(|alone| on_card(alone).verdict == Verdict::WontFit));
}

#[test]
fn the_largest_batch_and_length_fit_and_one_more_does_not() {
    // With more memory than this, tightfit would have room for the longest rows that the model was made for.
    for (runtime, budget) in [("tightfit", 2 * GB), ("pytorch", 10 * GB)] {
        let job = json!({"runtime": runtime, "method": "qlora", "batch_size": 1});
        let found = plan(job.clone(), budget).unwrap();
        let fits = |changes| plan(with(job.clone(), changes), budget).unwrap().verdict != Verdict::WontFit;
        let rows = found.largest_micro_batch.unwrap();
        let tokens = found.largest_seq_len.unwrap();
        assert_eq!([rows, rows + 1].map(|rows| fits(json!({"micro_batch": rows, "batch_size": rows}))), [true, false]);
        assert_eq!([tokens, tokens + 1].map(|tokens| fits(json!({"seq_len": tokens}))), [true, false]);
    }
}

#[test]
fn the_methods_side_by_side_are_those_jobs_own_plans() {
    let plan = plan(json!({"method": "qlora", "rank": 8}), usize::MAX).unwrap();
    let peak_of = |name| plan.methods.iter().find(|method| method.description == name).unwrap().peak_bytes;
    assert_eq!(peak_of("qlora, nf4"), plan.peak_bytes);
    assert_eq!(peak_of("lora"), peak(json!({"rank": 8})));
    assert_eq!(plan.saving_against_full, Some(1.0 - plan.peak_bytes as f64 / peak(json!({"method": "full"})) as f64));
}

#[test]
fn applying_a_remedys_changes_gives_its_peak() {
    let model = Outline::built_in(MODEL).unwrap();
    let planner = Planner::new(&model, Ceiling::budget(4 * GB));
    let job = job_from(json!({"runtime": "pytorch", "method": "lora"}));
    let mut remedies = planner.plan(&job).unwrap().remedies;
    remedies.retain(|remedy| !matches!(remedy.changes[..], [Change::Model(_)]));
    assert!(remedies.len() > 5);
    for remedy in remedies {
        let mut changed = job.clone();
        for change in &remedy.changes {
            change.apply(&mut changed);
        }
        assert_eq!(planner.plan_alone(&changed).unwrap().peak_bytes, remedy.peak_bytes, "{}", remedy.flags);
    }
}
