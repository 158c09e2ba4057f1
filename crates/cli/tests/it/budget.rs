//! A budget is a promise about the process's peak RSS.

use serde_json::Value;

use crate::{Sandbox, number};

const TRAIN: &str = "train model --data long.txt --out out --overwrite --steps 1";
const JOB: &str = "--batch-size 2 --seq-len 1000 --rank 512";

fn with_long_rows() -> Sandbox {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path("long.txt"), "The quick brown fox jumps over the lazy dog. ".repeat(300)).unwrap();
    sandbox
}

#[test]
fn printed_remedies_run_within_their_stated_peaks() {
    let (sandbox, options) = (with_long_rows(), "--method lora --micro-batch 2 --optimizer adamw32");
    let refused = |budget: f64| -> Value {
        let command = format!("plan model {JOB} {options} --json --budget {budget}");
        serde_json::from_str(&sandbox.fails(&command, 3, &[]).stdout).unwrap()
    };
    let plan = refused(number(&refused(1e6)["peak_bytes"]) - 1.0);
    let remedies: Vec<_> =
        plan["remedies"].as_array().unwrap().iter().filter(|remedy| remedy["verdict"] != "wont_fit").collect();
    assert!(remedies.len() >= 4, "{plan}");
    for remedy in remedies {
        let (flags, peak) = (remedy["flags"].as_str().unwrap(), number(&remedy["peak_bytes"]));
        let run = sandbox.json(&format!("{TRAIN} {JOB} {options} {flags} --budget {peak}"));
        assert!(number(&run["peak_rss_bytes"]) <= peak, "{remedy}: {run}");
    }
}

#[test]
fn the_smallest_budget_that_is_named_works_and_changes_no_loss() {
    let sandbox = with_long_rows();
    let commands = [
        (format!("{TRAIN} {JOB} --method qlora"), "losses"),
        ("eval model --data long.txt --adapter out".into(), "loss"),
    ];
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
    let run = ["checkpoint.tightfit", "loss.svg", "metrics.jsonl", "tightfit.json", "train.toml"];
    assert_eq!(left, [&["README.md", "adapter_config.json", "adapter_model.safetensors"][..], &run].concat());
}
