//! The samples of each target.

use serde_json::json;
use tightfit_model::Outline;
use tightfit_testkit::fixture;

use crate::readers;
use crate::sample::Sample;

/// The name of every target.
pub const NAMES: [&str; 9] = ["tables", "json", "text", "configs", "weights", "gguf", "adapters", "states", "settings"];

const CSV: &str = "Tickets\r\n,text,label\r\n0,\"Café, \"\"fine\"\"\",good\r\n1,\"Two\nlines\",bad\r\n";
const TOOLS: &str = r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]},
 {"role": "assistant", "content": "Yes"}, {"role": "tool", "content": "3"}], "tools": null}"#;
const SHAREGPT: &str = r#"[{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}]"#;
const ALPACA: &str = r#"{"instruction": "Add", "input": "1 é", "output": 2, "system": "Be brief."}"#;
const HISTORY: &str =
    r#"{"question": "q", "context": "c", "answer": {"a": [1.10, "\u00e9"]}, "history": [["q", "a"]]}"#;
const WEIGHTED_TURNS: &str =
    r#"{"prompt": [{"role": "user", "content": "q"}], "completion": [{"from": "gpt", "value": "a", "weight": 1}]}"#;
const SETTINGS: &str = "model = 'm'\ndata = 'd.csv'\n[job]\nbudget = '1GiB'\nrank_pattern = ['q_proj=8']\n\
    block-size = 'channel'\nrslora = true\nepochs = 1.5\neval-split = 0.1\n";
/// A little more than the header of the fixture in GGUF.
const GGUF_HEADER_BYTES: usize = 7000;
const BITSANDBYTES_STATE: &str = "model.layers.0.self_attn.q_proj.weight.quant_state.bitsandbytes__nf4";

/// The samples of the target with this name.
pub fn samples(name: &str) -> Option<Vec<Sample>> {
    match name {
        "tables" => Some(tables()),
        "json" => Some(json_data()),
        "text" => Some(text()),
        "configs" => Some(configs()),
        "weights" => Some(weights()),
        "gguf" => Some(gguf()),
        "adapters" => Some(adapters()),
        "states" => Some(states()),
        "settings" => Some(settings()),
        _ => None,
    }
}

fn read_fixture(name: &str) -> Vec<u8> {
    std::fs::read(fixture(name)).unwrap()
}

fn data_file(name: &str, seed: impl Into<Vec<u8>>) -> Sample {
    Sample::new(name, seed, readers::data)
}

fn tables() -> Vec<Sample> {
    let chat = r#"[{""role"":""user"",""content"":""a""},{""role"":""assistant"",""content"":""b""}]"#;
    let utf16: Vec<u8> = format!("\u{FEFF}{CSV}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    vec![
        data_file("a.csv", CSV),
        data_file("a.csv", "prompt;completion\nété;\"a;b\"\n"),
        data_file("a.csv", format!("messages\n\"{chat}\"\n")),
        data_file("a.tsv", "text\tlabel\n\"Open\tgood\nOnly 5\"\tbad\t\n\"Two\nlines\"\tbad\n"),
        data_file("a.tsv", "question\tanswer\n\"Hi\", she said\t4\n"),
        data_file("a", utf16),
    ]
}

fn json_data() -> Vec<Sample> {
    vec![
        data_file("a.jsonl", read_fixture("chats.jsonl")),
        data_file("a.jsonl", TOOLS.replace('\n', "")),
        data_file("a.jsonl", ALPACA),
        data_file("a.jsonl", HISTORY),
        data_file("a.jsonl", WEIGHTED_TURNS),
        data_file("a.json", SHAREGPT),
        data_file("a", format!("{:#}", json!({"text": "A pear.", "label": true}))),
    ]
}

fn text() -> Vec<Sample> {
    let llama_class = r#"{"tokenizer_class": "LlamaTokenizer", "legacy": false, "eos_token": {"content": "<|end|>"}}"#;
    vec![
        data_file("a.txt", "\u{FEFF}One line,\r\nand 第二。\r<|end|>"),
        Sample::new("template", r"{{{text}}}\n{ Text }", readers::prompt_template),
        Sample::from_fixture("llama", "generation_config.json", readers::tokenizer),
        Sample::new("tokenizer_config.json", llama_class, readers::tokenizer).beside("llama"),
        Sample::from_fixture("llama", "tokenizer_config.json", readers::tokenizer),
    ]
}

fn configs() -> Vec<Sample> {
    let mut samples = Vec::new();
    for (_, config) in Outline::built_in_ids().filter_map(Outline::built_in_config) {
        samples.push(Sample::new("config.json", json!(config).to_string(), readers::config));
    }
    for model in [
        "llama-biased",
        "llama-nf4",
        "stored/checkpoint-v1",
        "gemma3",
        "gpt2",
        "qwen2",
        "qwen3_5",
        "gemma4_text",
        "phi3",
        "lfm2",
        "qwen3_moe",
    ] {
        samples.push(Sample::new("config.json", read_fixture(&format!("{model}/config.json")), readers::config));
    }
    for name in ["7B", "params:1.7M", "8x4096x1024,512x4096"] {
        samples.push(Sample::new("name", name, readers::model_name));
    }
    samples
}

fn weights() -> Vec<Sample> {
    let weights_of = |model| Sample::from_fixture(model, "model.safetensors", readers::model);
    vec![
        weights_of("qwen2").only_header(),
        weights_of("llama-int8").only_header(),
        weights_of("llama-nf4").only_header(),
        weights_of("llama-nf4").only_tensor(BITSANDBYTES_STATE),
        weights_of("stored/checkpoint-v1").only_header(),
        Sample::from_fixture("llama-biased", "model.safetensors.index.json", readers::model),
        Sample::from_fixture("stored/run-v1", "adapter_model.safetensors", readers::tensors),
    ]
}

fn gguf() -> Vec<Sample> {
    let file = |name| Sample::from_fixture("llama-gguf", name, readers::gguf).only_start(GGUF_HEADER_BYTES);
    vec![file("tiny.gguf"), file("split-00001-of-00002.gguf")]
}

fn adapters() -> Vec<Sample> {
    vec![
        Sample::from_fixture("llama-adapter", "adapter_config.json", readers::adapter),
        Sample::from_fixture("llama-dora", "adapter_config.json", readers::adapter),
        Sample::from_fixture("stored/run-v1", "adapter_config.json", readers::adapter),
        Sample::from_fixture("mixtral-adapter", "adapter_config.json", readers::adapter_of_mixtral),
        Sample::from_fixture("mixtral-adapter", "adapter_model.safetensors", readers::adapter_of_mixtral).only_header(),
        Sample::from_fixture("gemma2-table-rows", "adapter_config.json", readers::adapter_of_gemma2),
        Sample::from_fixture("gemma2-table-lora", "adapter_model.safetensors", readers::adapter_of_gemma2)
            .only_header(),
        Sample::from_fixture("stored/run-v1", "adapter_model.safetensors", readers::adapter).only_header(),
        Sample::from_fixture("stored/run-v1", "tightfit.json", readers::record),
    ]
}

fn states() -> Vec<Sample> {
    let optimizer = |version: usize| {
        Sample::new("state", read_fixture(&format!("stored/optimizer-v{version}.safetensors")), readers::optimizer)
    };
    vec![
        optimizer(1),
        optimizer(1).only_header(),
        optimizer(2).only_header(),
        Sample::from_fixture("stored/run-v1", "checkpoint.tightfit", readers::saved_run).only_header(),
        Sample::new("tensor.json", read_fixture("stored/packed-tensor-v1.json"), readers::packed_tensor),
    ]
}

fn settings() -> Vec<Sample> {
    vec![
        Sample::from_fixture("stored/run-v1", "train.toml", readers::settings),
        Sample::new("train.toml", SETTINGS, readers::settings),
    ]
}
