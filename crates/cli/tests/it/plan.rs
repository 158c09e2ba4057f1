//! Plans, their verdicts and their remedies.

use crate::{Sandbox, array, assert_contains, assert_lacks, number};

#[test]
fn a_config_alone_gives_the_folders_plan_and_the_components_sum_to_the_peak() {
    let sandbox = Sandbox::new();
    let folder = sandbox.json("plan model --budget 1GiB");
    let config = sandbox.json("plan model/config.json --budget 1GiB");
    assert_eq!(folder["components"], config["components"]);
    assert_eq!(folder["verdict"], "fits");
    let total: f64 = folder["components"].as_object().unwrap().values().map(number).sum();
    assert_eq!(total, number(&folder["peak_bytes"]));
    assert_eq!(folder["ceiling"]["bytes"], 1 << 30);
    assert_contains(&sandbox.run("plan model").stdout, "Verdict    fits");
}

#[test]
fn a_job_that_does_not_fit_exits_3_and_each_remedy_gives_its_stated_peak() {
    let sandbox = Sandbox::new();
    let jobs = [
        "model --seq-len 20000 --micro-batch 4 --budget 150MB",
        "Llama-3.1-8B --method full --optimizer adamw32 --budget 16GB",
        "Mistral-7B-v0.1 --method dora --seq-len 4096 --device rtx3060-12gb",
        "70B --inference --context 32768 --batch-size 8 --runtime mlx --device mac-64gb",
    ];
    for job in jobs {
        let job = format!("plan {job} --json");
        let plan = sandbox.fails(&job, 3, &["smallest budget"]).json();
        let remedies = array(&plan["remedies"]);
        assert_eq!(plan["verdict"], "wont_fit");
        assert!(remedies.len() > 3, "{plan}");
        assert_ne!(plan["smallest_set"]["verdict"], "wont_fit");
        for remedy in remedies {
            let flags = remedy["flags"].as_str().unwrap();
            let remedied = sandbox.run(&format!("{job} {flags}")).json();
            assert_eq!(remedied["peak_bytes"], remedy["peak_bytes"], "{job} {flags}");
            assert_eq!(remedied["verdict"], remedy["verdict"], "{job} {flags}");
        }
    }
}

#[test]
fn a_prequantized_folder_is_planned_from_its_headers() {
    let sandbox = Sandbox::new();
    sandbox.json("quantize model --out packed --quant int8");
    let stored = sandbox.json("plan packed");
    let while_loading = sandbox.json("plan model --quant int8");
    assert_eq!(stored["components"], while_loading["components"]);
    assert_eq!(stored["params"], while_loading["params"]);
}

#[test]
fn a_header_or_a_file_of_shapes_is_a_model() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.json("plan model/model.safetensors")["params"], sandbox.json("plan model")["params"]);
    sandbox.write("shapes.json", "[[64, 32], [8, 64]]");
    assert_eq!(sandbox.json("plan shapes.json")["components"], sandbox.json("plan 64x32,8x64")["components"]);
}

#[test]
fn a_gpu_implies_pytorch_and_the_ceiling_is_named() {
    let sandbox = Sandbox::new();
    let plan = sandbox.json("plan Qwen/Qwen3-0.6B --device rtx3060-12gb --batch-size 1");
    assert_eq!(plan["job"]["runtime"], "pytorch");
    assert_eq!(plan["job"]["optimizer"], "adamw32");
    assert_contains(plan["ceiling"]["source"].as_str().unwrap(), "rtx3060-12gb");
    assert!(number(&plan["reserve_bytes"]) > 0.0);
    sandbox.fails("plan 7B --device t4 --runtime mlx", 2, &["t4-16gb", "pytorch"]);
    assert_contains(&sandbox.run("plan --list-devices").stdout, "rtx3060-12gb");
    assert_contains(&sandbox.run("plan --list-models").stdout, "8,030,261,248");
}

#[test]
fn advice_for_a_card_counts_the_reserve_and_stays_within_the_card() {
    let sandbox = Sandbox::new();
    let job = "plan Llama-3.2-1B --method qlora --device gtx1650-4gb";
    let refused = sandbox.fails(job, 3, &["add --"]);
    assert_lacks(&refused.stderr, "--budget");
    sandbox.fails(&format!("{job} --budget 80GB"), 3, &["gtx1650-4gb"]);
    sandbox.fails("plan Llama-3.2-1B --method qlora --device a100-80gb --budget 2GB", 3, &["--budget"]);

    // A size that is printed beside "will not fit" includes the reserve, and so is more than the card has free.
    let mut too_large = Vec::new();
    for line in refused.stdout.lines() {
        let is_refused_item = line.starts_with("  ") && line.contains("will not fit");
        if is_refused_item && let Some((before_unit, _)) = line.split_once(" GB  ") {
            let gigabytes: f64 = before_unit.rsplit(' ').next().unwrap().parse().unwrap();
            too_large.push(gigabytes);
        }
    }
    assert!(too_large.len() > 5, "{}", refused.stdout);
    assert!(too_large.iter().all(|&gigabytes| gigabytes >= 3.49), "{}", refused.stdout);

    let plan = sandbox.run(&format!("{job} --json")).json();
    for remedy in array(&plan["remedies"]) {
        let needed = number(&remedy["peak_bytes"]) + number(&remedy["reserve_bytes"]);
        assert_eq!(remedy["verdict"] == "wont_fit", needed > number(&plan["ceiling"]["bytes"]), "{remedy}");
    }
}

#[test]
fn the_verdict_says_when_tightfit_cannot_train_the_family() {
    let sandbox = Sandbox::new();
    let job = "plan gpt-oss-20b --budget 1000GB";
    assert_contains(&sandbox.run(job).stdout, "Verdict    tightfit cannot train this model");
    assert!(sandbox.json(job)["cannot_run"].as_str().unwrap().contains("gpt_oss"));
    assert!(sandbox.json("plan model")["cannot_run"].is_null());
}

#[test]
fn lists_give_a_grid_of_plans() {
    let sandbox = Sandbox::new();
    let lists = "--rank 2,4 --seq-len 64,128,256 --micro-batch 1,8";
    let plan = sandbox.json(&format!("plan model {lists}"));
    let grid = array(&plan["grid"]);
    assert_eq!(grid.len(), 12);
    for cell in grid {
        let options =
            format!("--rank {} --seq-len {} --micro-batch {}", cell["rank"], cell["seq_len"], cell["micro_batch"]);
        assert_eq!(sandbox.json(&format!("plan model {options}"))["peak_bytes"], cell["peak_bytes"]);
    }
    assert_contains(&sandbox.run(&format!("plan model {lists}")).stdout, "256 tokens");
    let mixed = sandbox.run("plan Llama-3.1-8B --device a100-80gb --seq-len 128,8192").stdout;
    assert_contains(&mixed, "fits, --quant none");
    assert_contains(&mixed, "will not fit, --quant nf4");
    sandbox.fails(&format!("train model --data chats.jsonl --out out {lists}"), 2, &["one --rank"]);
}

#[test]
fn bad_usage_exits_2() {
    let sandbox = Sandbox::new();
    sandbox.fails("plan model --targets q_proj,v_porj", 2, &["v_porj", "v_proj"]);
    sandbox.fails("plan model --budget lots", 2, &["--budget", "4GB"]);
    sandbox.fails("plan model --method lora --quant nf4", 2, &["--quant"]);
    sandbox.fails("train model --data chats.jsonl --out out --lr -1", 2, &["--lr"]);
    sandbox.fails("train model --data chats.jsonl --out out --steps 0", 2, &["--steps"]);
    sandbox.fails("eval model --data chats.jsonl --block-size 32", 2, &["--block-size", "--quant"]);
}
