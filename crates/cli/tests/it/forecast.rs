//! What a plan tells a user to do: which models fit, how long they take, and the command to paste.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tightfit_testkit::copy_fixture;

use crate::sandbox::Outcome;
use crate::{Sandbox, array, assert_contains, assert_lacks, number};

fn with_data() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("data.jsonl", sandbox.bytes("chats.jsonl"));
    sandbox
}

/// Pastes the last line of a plan into a shell, and returns the result of that command.
#[track_caller]
fn paste(sandbox: &Sandbox, plan: &Outcome) -> Value {
    let command = plan.stdout.lines().last().unwrap();
    let programs = Path::new(env!("CARGO_BIN_EXE_tightfit")).parent().unwrap();
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &format!("{command} --json")]).current_dir(sandbox.folder.path());
    let outcome = Outcome::of(shell.env_clear().envs(&sandbox.environment).env("PATH", programs));
    assert_eq!(outcome.code, 0, "{command}: {}", outcome.stderr);
    outcome.json()
}

#[test]
fn the_pasted_command_trains_the_planned_job_whatever_its_words_are() {
    let sandbox = with_data();
    let model = "-it's $(touch ran) `x` \u{1b}[2J";
    copy_fixture("llama", &sandbox.path(model));
    let options = "--method dora --quant int4 --block-size 32 --symmetry zero-point --no-double-quant --dtype f16 \
        --rank 4,8 --alpha 6.5 --targets (q|v)_proj,mlp\\..* --rank-pattern q_proj=8 --alpha-pattern q_proj=16 \
        --rslora --dropout 0.1 --layers 1 --optimizer adamw8 --batch-size 2 --micro-batch 1 --seq-len 256 \
        --checkpointing --streaming on --threads 1 --precision f32 --budget 1GiB";
    let plan = |more: &str| Outcome::of(sandbox.command(&format!("plan {options} {more} --")).arg(model));
    let planned = plan("--json").json();
    let printed = plan("");
    assert!(printed.stdout.ends_with(&format!("  {}\n", planned["command"].as_str().unwrap())));

    let run = paste(&sandbox, &printed);
    assert_eq!(run["plan"]["job"], planned["job"]);
    assert_eq!(run["plan"]["ceiling"], planned["ceiling"]);
    assert!(!sandbox.path("ran").exists());
    // The next command leaves that run alone.
    assert_eq!(paste(&sandbox, &plan(""))["out"], "out-2");
}

#[test]
fn the_command_of_a_job_that_does_not_fit_has_the_changes_that_make_it_fit() {
    let sandbox = with_data();
    let job = "plan model --rank 8192 --optimizer adamw32 --method lora --threads 1 --budget 150MB";
    let refused = sandbox.fails(job, 3, &[]);
    let run = paste(&sandbox, &refused);
    assert!(number(&run["planned_peak_bytes"]) <= 150e6);
    assert!(sandbox.run("plan model --budget 1MB --json").json()["command"].is_null());
}

#[test]
fn the_pasted_command_of_an_inference_plan_generates() {
    let sandbox = with_data();
    let one = paste(&sandbox, &sandbox.succeeds("plan model/config.json --inference --method qlora --threads 1"));
    assert_eq!(one["plan"]["job"]["quantization"]["quant"], "nf4");
    assert_eq!(one["plan"]["job"]["threads"], 1);
    let several = paste(&sandbox, &sandbox.succeeds("plan model --inference --batch-size 2"));
    assert_eq!(several["plan"]["job"]["batch_size"], 2);
}

#[test]
fn the_command_names_a_model_as_the_hub_does() {
    let sandbox = Sandbox::new();
    let names = [
        ("llama-3.2-1b", "meta-llama/Llama-3.2-1B"),
        ("SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B"),
        ("Llama-3-8B-Instruct", "MODEL"),
        ("1B", "MODEL"),
    ];
    for (name, id) in names {
        let plan = sandbox.json(&format!("plan {name} --budget 8GB"));
        assert_eq!(plan["command"], format!("tightfit train {id} --data data.jsonl --out out --budget 8GB"));
    }
    for other in ["gpt-oss-20b --budget 1000GB", "Qwen3-0.6B --device a100-80gb", "64x32"] {
        let plan = sandbox.json(&format!("plan {other}"));
        assert!(plan["command"].is_null() && plan["tokens_per_second"].is_null(), "{other}");
    }
}

#[test]
fn a_plan_says_when_a_job_would_take_days() {
    let sandbox = Sandbox::new();
    // On no CPU could one thread train on 8 million tokens of this model in two days.
    let slow = "plan Llama-3.1-405B --seq-len 8192 --threads 1 --budget 2000GB";
    assert_contains(&sandbox.succeeds(slow).stdout, "would take days");
    let plan = sandbox.json(slow);
    assert_eq!(plan["takes_days"], true);
    let tokens = number(&plan["tokens_per_second"]) * number(&plan["seconds_per_1000_rows"]);
    assert_eq!(tokens.round(), 8192e3);
    assert_lacks(&sandbox.succeeds("plan model --seq-len 16").stdout, "days");
}

#[test]
fn with_no_model_the_plan_lists_those_that_fit_from_the_largest() {
    let sandbox = Sandbox::new();
    let job = "--method lora --streaming off --budget 4GB";
    let list = sandbox.json(&format!("plan {job}"));
    let models = array(&list["models"]);
    assert!(models.is_sorted_by_key(|model| -number(&model["params"])));
    assert_eq!(models[0]["model"], "HuggingFaceTB/SmolLM2-1.7B");
    let alone = sandbox.json(&format!("plan HuggingFaceTB/SmolLM2-1.7B {job}"));
    for key in ["peak_bytes", "disk_bytes", "job", "tactics", "command"] {
        assert_eq!(models[0][key], alone[key], "{key}");
    }
    assert!(models.iter().all(|model| model["cannot_run"].is_null() && number(&model["peak_bytes"]) <= 4e9));
    assert!(models.iter().any(|model| model["command"] == list["command"]));

    let text = sandbox.succeeds(&format!("plan {job}")).stdout;
    assert_contains(&text, "lora on bf16");
    assert!(text.lines().last().unwrap().starts_with("  tightfit train "));
}

#[test]
fn the_list_for_a_card_has_what_pytorch_fits_with_checkpointing() {
    let list = Sandbox::new().json("plan --device rtx4090-24gb");
    let largest = &list["models"][0];
    assert_eq!(largest["job"]["runtime"], "pytorch");
    assert_eq!(largest["job"]["checkpointing"], true);
    assert!((13e9..40e9).contains(&number(&largest["params"])), "{}", largest["model"]);
    assert!(list["command"].is_null());
}

#[test]
fn a_list_that_cannot_be_made_says_why() {
    let sandbox = Sandbox::new();
    sandbox.fails("plan --budget 10MB", 3, &["no built-in model fits", "10.0 MB"]);
    sandbox.fails("plan --targets nothing", 2, &["nothing"]);
    sandbox.fails("plan --rank 4,8", 2, &["name a model"]);
    sandbox.fails("plan --revision main", 2, &["--revision"]);
}

#[test]
fn the_list_leaves_out_models_whose_context_is_too_short_and_a_plan_counts_its_download() {
    let sandbox = Sandbox::new();
    let lists_gpt2 = |seq_len| {
        let list = sandbox.json(&format!("plan --budget 2GB --seq-len {seq_len}"));
        array(&list["models"]).iter().any(|model| model["model"] == "openai-community/gpt2")
    };
    assert!(lists_gpt2(1024) && !lists_gpt2(1025));
    let download = |model| number(&sandbox.json(&format!("plan {model} --budget 8GB"))["download_bytes"]);
    assert!((2.47e9..2.48e9).contains(&download("Llama-3.2-1B")));
    assert_eq!([download("model"), download("1B")], [0.0, 0.0]);
}
