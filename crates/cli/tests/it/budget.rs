//! A command that is given a budget keeps the peak resident memory of its process within it.

use std::io::Write;

use serde_json::{Value, json};
use tightfit_model::Architecture;
use tightfit_quant_core::Random;
use tightfit_store::internal::{AtomicFile, Dtype, TensorInfo, TensorWriter};

use crate::{Sandbox, array, number};

const TRAIN: &str = "train model --data long.txt --out out --overwrite --steps 1";
const JOB: &str = "--batch-size 2 --seq-len 1000 --rank 512";

fn with_long_rows() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("long.txt", "The quick brown fox jumps over the lazy dog. ".repeat(300));
    sandbox
}

/// The budget that a refusal names, in bytes.
pub fn named_budget(refusal: &str) -> f64 {
    let megabytes = refusal.rsplit("--budget ").next().unwrap().split("MB").next().unwrap();
    megabytes.parse::<f64>().unwrap() * 1e6
}

#[test]
fn printed_remedies_run_within_their_stated_peaks() {
    let sandbox = with_long_rows();
    let options = "--method lora --micro-batch 2 --optimizer adamw32";
    let refused_plan = |budget: f64| {
        let command = format!("plan model {JOB} {options} --json --budget {budget}");
        sandbox.fails(&command, 3, &[]).json()
    };
    let needed = number(&refused_plan(1e6)["peak_bytes"]);
    let plan = refused_plan(needed - 1.0);
    let remedies: Vec<_> = array(&plan["remedies"]).iter().filter(|remedy| remedy["verdict"] != "wont_fit").collect();
    assert!(remedies.len() >= 4, "{plan}");
    for remedy in remedies {
        let flags = remedy["flags"].as_str().unwrap();
        let peak = number(&remedy["peak_bytes"]);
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
        let budget = named_budget(&refusal);
        let free = sandbox.json(&command);
        let tight = sandbox.json(&format!("{command} --budget {budget}"));
        assert!(number(&tight["peak_rss_bytes"]) <= budget, "{tight}");
        assert_eq!(tight[key], free[key]);
        assert_eq!(sandbox.json(&format!("{command} --streaming on"))[key], free[key]);
    }
    // Streaming leaves none of its temporary files behind.
    sandbox.json(&format!("{TRAIN} {JOB} --method qlora --out resident"));
    let file_names = |folder| Vec::from_iter(sandbox.files(folder).into_keys());
    assert_eq!(file_names("out"), file_names("resident"));
}

pub struct ModelSizes {
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
}

/// Writes the folder `made`: a Llama model with small random weights.
pub fn write_model(sandbox: &Sandbox, ModelSizes { vocabulary, hidden, intermediate, layers }: ModelSizes) {
    let config = json!({
        "model_type": "llama", "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate,
        "num_hidden_layers": layers, "num_attention_heads": 1, "tie_word_embeddings": true, "dtype": "float32",
    });
    tightfit_testkit::copy_fixture("llama", &sandbox.path("made"));
    sandbox.write("made/config.json", config.to_string());
    let architecture = Architecture::read(&sandbox.path("made/config.json")).unwrap();
    let tensors = architecture.tensors().iter().map(|spec| TensorInfo::new(&spec.name, Dtype::F32, &spec.shape));
    let file = AtomicFile::create(&sandbox.path("made/model.safetensors")).unwrap();
    let mut writer = TensorWriter::new(file, tensors, &[]).unwrap();
    let value = |at| (Random::new(1).uniform(at as u64) - 0.5) / 8.0;
    let bytes: Vec<u8> = (0..architecture.parameters()).flat_map(|at| value(at).to_le_bytes()).collect();
    writer.write_all(&bytes).unwrap();
    writer.finish().unwrap().commit().unwrap();
}

/// Every word of up to four letters from `a` to `o`. There are 54,240 of them.
fn words() -> Vec<String> {
    let letters = || 'a'..='o';
    let mut words: Vec<String> = letters().map(String::from).collect();
    let mut next = 0;
    while words[next].len() < 4 {
        let stem = words[next].clone();
        words.extend(letters().map(|letter| format!("{stem}{letter}")));
        next += 1;
    }
    words
}

#[test]
fn plans_and_refusals_allow_for_tokenizers_of_every_shape() {
    let words = words();
    let vocabulary: Value = words.iter().zip(0..).map(|(word, id)| (word.clone(), json!(id))).collect();
    let pairs: Vec<_> = words.iter().flat_map(|word| (1..word.len().min(3)).map(|at| word.split_at(at))).collect();
    let lines: Vec<_> = pairs.iter().map(|(left, right)| format!("{left} {right}")).collect();
    let scored: Vec<_> = words.iter().map(|word| (word, -1.5)).collect();
    let models = [
        json!({"type": "BPE", "vocab": vocabulary, "merges": pairs}),
        json!({"type": "BPE", "vocab": vocabulary, "merges": lines}),
        json!({"vocab": vocabulary, "merges": lines}),
        json!({"type": "Unigram", "unk_id": 0, "vocab": scored}),
    ];
    let sandbox = Sandbox::new();
    write_model(&sandbox, ModelSizes { vocabulary: words.len(), hidden: 16, intermediate: 16, layers: 1 });
    std::fs::copy(sandbox.path("made/config.json"), sandbox.path("alone.json")).unwrap();
    sandbox.write("made/tokenizer_config.json", r#"{"eos_token": "a"}"#);
    sandbox.write("rows.txt", "a bad cake on a hill");
    let planned = |model| number(&sandbox.json(&format!("plan {model} --threads 1"))["peak_bytes"]);
    let eval = "eval made --data rows.txt --threads 1";

    for (shape, model) in models.into_iter().enumerate() {
        let tokenizer = json!({"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model});
        sandbox.write("made/tokenizer.json", tokenizer.to_string());
        let used = number(&sandbox.json(eval)["peak_rss_bytes"]);
        assert!(used <= planned("made"), "shape {shape} used {used}");
        assert!(used <= planned("alone.json"), "shape {shape} used {used}");

        let refusal = sandbox.fails(&format!("{eval} --budget {}", used - 1e6), 3, &["tokenizer", "smallest budget"]);
        let budget = named_budget(&refusal.stderr);
        // The estimate for Unigram allows one node of its trie for each byte of a token. These words share most nodes.
        let most = if model["type"] == "Unigram" { 3.0 * used } else { 1.05 * used + 16e6 };
        assert!((used..=most).contains(&budget), "shape {shape} used {used}, and names {budget}");
    }
    let budget = named_budget(&sandbox.fails(&format!("{eval} --budget 1MB"), 3, &["smallest budget"]).stderr);
    sandbox.json(&format!("{eval} --budget {budget}"));
}

#[test]
fn quantize_keeps_to_the_budget_that_it_names_and_refuses_less() {
    let sandbox = with_long_rows();
    write_model(&sandbox, ModelSizes { vocabulary: 300, hidden: 128, intermediate: 2048, layers: 1 });
    let mut peaks = Vec::new();
    for options in ["", "--calibrate long.txt --calibration-tokens 600"] {
        let command = format!("quantize made --out small --threads 2 {options}");
        let budget = named_budget(&sandbox.fails(&format!("{command} --budget 1MB"), 3, &["smallest budget"]).stderr);
        assert!(!sandbox.path("small").exists());
        let run = sandbox.json(&format!("{command} --budget {budget}"));
        let planned = number(&run["planned_peak_bytes"]);
        let used = number(&run["peak_rss_bytes"]);
        assert!(planned <= budget, "{planned} planned for a budget of {budget}");
        assert!((used..=1.05 * used + 16e6).contains(&planned), "{planned} planned, and {used} used");
        std::fs::remove_dir_all(sandbox.path("small")).unwrap();
        peaks.push(used);
    }
    let too_little = format!("quantize made --out small --threads 2 --calibrate long.txt --budget {}", peaks[1] - 1e6);
    sandbox.fails(&too_little, 3, &["leave out --calibrate"]);
}

#[test]
fn calibrations_memory_does_not_grow_with_its_tokens() {
    let sandbox = Sandbox::new();
    sandbox.write("long.txt", "The quick brown fox jumps over the lazy dog. ".repeat(2000));
    let quantize = "quantize model --out small --overwrite --calibrate long.txt --seq-len 64";
    let short = sandbox.json(&format!("{quantize} --calibration-tokens 512"));
    let long = sandbox.json(&format!("{quantize} --calibration-tokens 50000"));
    let more_tokens = number(&long["calibration_tokens"]) - number(&short["calibration_tokens"]);
    let more_bytes = number(&long["peak_rss_bytes"]) - number(&short["peak_rss_bytes"]);
    assert!(more_tokens > 40_000.0);
    // If the two residual streams were in memory, they would take 512 bytes for each token of this model.
    assert!(more_bytes < 128.0 * more_tokens, "{more_bytes} more bytes for {more_tokens} more tokens");
}

#[cfg(target_os = "linux")]
#[test]
fn an_adapters_own_large_tokenizer_is_held_only_once() {
    let sandbox = Sandbox::new();
    sandbox.json("train model --data chats.jsonl --steps 1 --out first");
    sandbox.write("first/tokenizer.json", sandbox.text("model/tokenizer.json") + &" ".repeat(30 << 20));
    let run = sandbox.json("train first --data chats.jsonl --steps 1 --threads 1 --out second");
    assert!(number(&run["peak_rss_bytes"]) <= number(&run["planned_peak_bytes"]));
}
