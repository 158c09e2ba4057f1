//! A budget is a promise about the process's peak RSS.

use serde_json::Value;

use crate::{Sandbox, number};

const TRAIN: &str =
    "train model --data long.txt --out out --overwrite --steps 1 --batch-size 2 --seq-len 2000 --rank 512";

fn with_long_rows() -> Sandbox {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path("long.txt"), "The quick brown fox jumps over the lazy dog. ".repeat(300)).unwrap();
    sandbox
}

#[test]
fn printed_remedies_run_within_their_stated_peaks() {
    let (sandbox, job) =
        (with_long_rows(), format!("{TRAIN} --method lora --micro-batch 2 --optimizer adamw32 --json"));
    let least: Value = serde_json::from_str(&sandbox.fails(&format!("{job} --budget 1MB"), 3, &[]).stdout).unwrap();
    let job = format!("{job} --budget {}", number(&least["peak_bytes"]) - 2e6);
    let plan: Value = serde_json::from_str(&sandbox.fails(&job, 3, &[]).stdout).unwrap();
    let remedies: Vec<_> =
        plan["remedies"].as_array().unwrap().iter().filter(|remedy| remedy["verdict"] != "wont_fit").collect();
    assert!(remedies.len() >= 4, "{plan}");
    for remedy in remedies {
        // A plan that is within a reading's error of the budget may be refused next time.
        let budget = number(&remedy["peak_bytes"]) + 1e6;
        let run = sandbox.json(&format!("{job} {} --budget {budget}", remedy["flags"].as_str().unwrap()));
        assert!(number(&run["peak_rss_bytes"]) <= number(&remedy["peak_bytes"]), "{remedy}: {run}");
    }
}

#[test]
fn the_smallest_budget_that_is_named_works_and_changes_no_loss() {
    let sandbox = with_long_rows();
    let commands =
        [(format!("{TRAIN} --method qlora"), "losses"), ("eval model --data long.txt --adapter out".into(), "loss")];
    for (command, key) in commands {
        let refusal = sandbox.fails(&format!("{command} --budget 1MB"), 3, &["smallest budget"]).stderr;
        let megabytes = refusal.rsplit("--budget ").next().unwrap().split("MB").next().unwrap();
        let (free, tight) = (sandbox.json(&command), sandbox.json(&format!("{command} --budget {megabytes}MB")));
        assert!(number(&tight["peak_rss_bytes"]) <= megabytes.parse::<f64>().unwrap() * 1e6, "{tight}");
        assert_eq!(tight[key], free[key]);
        assert_eq!(sandbox.json(&format!("{command} --streaming on"))[key], free[key]);
    }
    let mut left: Vec<_> =
        std::fs::read_dir(sandbox.path("out")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    left.sort();
    assert_eq!(left, ["adapter_config.json", "adapter_model.safetensors", "tightfit.json"]);
}
