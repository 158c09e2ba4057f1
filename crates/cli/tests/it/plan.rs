use serde_json::Value;

use crate::{Sandbox, number};

#[test]
fn a_config_alone_gives_the_folders_plan_and_the_components_sum_to_the_peak() {
    let sandbox = Sandbox::new();
    let (folder, config) =
        (sandbox.json("plan model --budget 1GiB"), sandbox.json("plan model/config.json --budget 1GiB"));
    assert_eq!((&folder["components"], &folder["verdict"]), (&config["components"], &"fits".into()));
    assert_eq!(
        folder["components"].as_object().unwrap().values().map(number).sum::<f64>(),
        number(&folder["peak_bytes"])
    );
    assert_eq!(folder["ceiling"]["bytes"], 1 << 30);
    assert!(sandbox.run("plan model").stdout.contains("Verdict    fits"));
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
        let plan: Value = serde_json::from_str(&sandbox.fails(&job, 3, &["smallest budget"]).stdout).unwrap();
        let remedies = plan["remedies"].as_array().unwrap();
        assert!(
            plan["verdict"] == "wont_fit" && remedies.len() > 3 && plan["smallest_set"]["verdict"] != "wont_fit",
            "{plan}"
        );
        for remedy in remedies {
            let again = sandbox.run(&format!("{job} {}", remedy["flags"].as_str().unwrap()));
            let again: Value = serde_json::from_str(&again.stdout).unwrap();
            assert_eq!((&again["peak_bytes"], &again["verdict"]), (&remedy["peak_bytes"], &remedy["verdict"]));
        }
    }
}

#[test]
fn a_prequantized_folder_is_planned_from_its_headers() {
    let sandbox = Sandbox::new();
    sandbox.json("quantize model --out packed --quant int8");
    let (stored, asked) = (sandbox.json("plan packed"), sandbox.json("plan model --quant int8"));
    assert_eq!((&stored["components"], &stored["params"]), (&asked["components"], &asked["params"]));
}

#[test]
fn a_header_or_a_file_of_shapes_is_a_model() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.json("plan model/model.safetensors")["params"], sandbox.json("plan model")["params"]);
    std::fs::write(sandbox.path("shapes.json"), "[[64, 32], [8, 64]]").unwrap();
    assert_eq!(sandbox.json("plan shapes.json")["components"], sandbox.json("plan 64x32,8x64")["components"]);
}

#[test]
fn a_gpu_implies_pytorch_and_the_ceiling_is_named() {
    let sandbox = Sandbox::new();
    let plan = sandbox.json("plan Qwen/Qwen3-0.6B --device rtx3060-12gb --batch-size 1");
    assert_eq!((&plan["job"]["runtime"], &plan["job"]["optimizer"]), (&"pytorch".into(), &"adamw32".into()));
    assert!(
        plan["ceiling"]["source"].as_str().unwrap().contains("rtx3060-12gb") && number(&plan["reserve_bytes"]) > 0.0
    );
    sandbox.fails("plan 7B --device t4 --runtime tightfit", 2, &["t4-16gb", "pytorch"]);
    assert!(sandbox.run("plan --list-devices").stdout.contains("rtx3060-12gb"));
    assert!(sandbox.run("plan --list-models").stdout.contains("8,030,261,248"));
}

#[test]
fn advice_for_a_card_counts_the_reserve_and_stays_within_the_card() {
    let sandbox = Sandbox::new();
    let job = "plan Llama-3.2-1B --method qlora --device gtx1650-4gb";
    let refused = sandbox.fails(job, 3, &["add --"]);
    assert!(!refused.stderr.contains("--budget"), "{}", refused.stderr);
    sandbox.fails(&format!("{job} --budget 80GB"), 3, &["gtx1650-4gb"]);
    sandbox.fails("plan Llama-3.2-1B --method qlora --device a100-80gb --budget 2GB", 3, &["--budget"]);

    let judged: Vec<_> =
        refused.stdout.lines().filter(|line| line.starts_with("  ") && line.contains(" GB  ")).collect();
    let gigabytes =
        |line: &str| line.split(" GB  ").next().unwrap().rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    let too_large: Vec<_> = judged.iter().filter(|line| line.contains("will not fit")).collect();
    assert!(too_large.len() > 5 && too_large.iter().all(|line| gigabytes(line) >= 3.49), "{}", refused.stdout);
    let plan: Value = serde_json::from_str(&sandbox.run(&format!("{job} --json")).stdout).unwrap();
    for remedy in plan["remedies"].as_array().unwrap() {
        let needed = number(&remedy["peak_bytes"]) + number(&remedy["reserve_bytes"]);
        assert_eq!(remedy["verdict"] == "wont_fit", needed > number(&plan["ceiling"]["bytes"]), "{remedy}");
    }
}

#[test]
fn the_verdict_says_when_tightfit_cannot_train_the_family() {
    let sandbox = Sandbox::new();
    let job = "plan Mixtral-8x7B-v0.1 --budget 1000GB";
    assert!(sandbox.run(job).stdout.contains("Verdict    tightfit cannot train this model"));
    assert!(sandbox.json(job)["cannot_run"].as_str().unwrap().contains("mixtral"));
    assert!(sandbox.json("plan model")["cannot_run"].is_null());
}

#[test]
fn lists_give_a_grid_of_plans() {
    let (sandbox, lists) = (Sandbox::new(), "--rank 2,4 --seq-len 64,128,256 --micro-batch 1,8");
    let plan = sandbox.json(&format!("plan model {lists}"));
    let grid = plan["grid"].as_array().unwrap();
    assert_eq!(grid.len(), 12);
    for cell in grid {
        let options =
            format!("--rank {} --seq-len {} --micro-batch {}", cell["rank"], cell["seq_len"], cell["micro_batch"]);
        assert_eq!(sandbox.json(&format!("plan model {options}"))["peak_bytes"], cell["peak_bytes"]);
    }
    assert!(sandbox.run(&format!("plan model {lists}")).stdout.contains("256 tokens"));
    let mixed = sandbox.run("plan Llama-3.1-8B --device a100-80gb --seq-len 128,8192").stdout;
    assert!(mixed.contains("fits, --quant none") && mixed.contains("will not fit, --quant nf4"), "{mixed}");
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
