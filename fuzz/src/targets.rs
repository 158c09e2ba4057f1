//! The samples of each target.

use serde_json::json;
use tightfit_model::Outline;
use tightfit_testkit::fixture;

use crate::readers;
use crate::sample::Sample;

/// Every target.
pub const NAMES: [&str; 8] = ["tables", "json", "text", "configs", "weights", "adapters", "states", "settings"];

const CSV: &str = "Tickets\r\n,text,label\r\n0,\"Café, \"\"fine\"\"\",good\r\n1,\"Two\nlines\",bad\r\n";
const TOOLS: &str = r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]},
 {"role": "assistant", "content": "Yes"}, {"role": "tool", "content": "3"}], "tools": null}"#;
const SHAREGPT: &str = r#"[{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}]"#;
const ALPACA: &str = r#"{"instruction": "Add", "input": "1 é", "output": 2, "system": "Be brief."}"#;
const HISTORY: &str =
    r#"{"question": "q", "context": "c", "answer": {"a": [1.10, "\u00e9"]}, "history": [["q", "a"]]}"#;
const FLAGS: &str =
    r#"{"prompt": [{"role": "user", "content": "q"}], "completion": [{"from": "gpt", "value": "a", "weight": 1}]}"#;
const SETTINGS: &str = "model = 'm'\ndata = 'd.csv'\n[job]\nbudget = '1GiB'\nrank_pattern = ['q_proj=8']\n\
    block-size = 'channel'\nrslora = true\nepochs = 1.5\neval-split = 0.1\n";
const BITSANDBYTES_STATE: &str = "model.layers.0.self_attn.q_proj.weight.quant_state.bitsandbytes__nf4";

pub fn samples(name: &str) -> Option<Vec<Sample>> {
    let read = |name: &str| std::fs::read(fixture(name)).unwrap();
    let data = |file, seed: &[u8]| Sample::new(file, seed, readers::data);
    let weights = |fixture| Sample::of(fixture, "model.safetensors", readers::model);
    Some(match name {
        "tables" => vec![
            data("a.csv", CSV.as_bytes()),
            data("a.csv", "prompt;completion\nété;\"a;b\"\n".as_bytes()),
            data("a.csv", b"messages\n\"[{\"\"role\"\":\"\"user\"\",\"\"content\"\":\"\"a\"\"},{\"\"role\"\":\"\"assistant\"\",\"\"content\"\":\"\"b\"\"}]\"\n"),
            data("a.tsv", b"text\tlabel\n\"Open\tgood\nOnly 5\"\tbad\t\n\"Two\nlines\"\tbad\n"),
            data("a.tsv", b"question\tanswer\n\"Hi\", she said\t4\n"),
            data("a", &Vec::from_iter(format!("\u{FEFF}{CSV}").encode_utf16().flat_map(u16::to_le_bytes))),
        ],
        "json" => vec![
            data("a.jsonl", &read("chats.jsonl")),
            data("a.jsonl", TOOLS.replace('\n', "").as_bytes()),
            data("a.jsonl", ALPACA.as_bytes()),
            data("a.jsonl", HISTORY.as_bytes()),
            data("a.jsonl", FLAGS.as_bytes()),
            data("a.json", SHAREGPT.as_bytes()),
            data("a", format!("{:#}", json!({"text": "A pear.", "label": true})).as_bytes()),
        ],
        "text" => vec![
            data("a.txt", "\u{FEFF}One line,\r\nand 第二。\r<|end|>".as_bytes()),
            Sample::new("template", r"{{{text}}}\n{ Text }", readers::prompt_template),
            Sample::of("llama", "generation_config.json", readers::tokenizer),
            Sample::new(
                "tokenizer_config.json",
                r#"{"tokenizer_class": "LlamaTokenizer", "legacy": false, "eos_token": {"content": "<|end|>"}}"#,
                readers::tokenizer,
            )
            .beside("llama"),
            Sample::of("llama", "tokenizer_config.json", readers::tokenizer),
        ],
        "configs" => {
            let tiny = ["llama-biased", "llama-nf4", "stored/checkpoint-v1", "gemma3", "gpt2", "qwen2"];
            let built_in = Outline::built_in_ids().filter_map(Outline::built_in_config);
            let configs = built_in.map(|(_, config)| json!(config).to_string().into_bytes());
            let configs = configs.chain(tiny.map(|model| read(&format!("{model}/config.json"))));
            let names = ["7B", "params:1.7M", "8x4096x1024,512x4096"];
            let names = names.map(|name| Sample::new("name", name, readers::model_name));
            configs.map(|config| Sample::new("config.json", config, readers::config)).chain(names).collect()
        }
        "weights" => vec![
            weights("qwen2").header(),
            weights("llama-int8").header(),
            weights("llama-nf4").header(),
            weights("llama-nf4").tensor(BITSANDBYTES_STATE),
            weights("stored/checkpoint-v1").header(),
            Sample::of("llama-biased", "model.safetensors.index.json", readers::model),
            Sample::of("stored/run-v1", "adapter_model.safetensors", readers::tensors),
        ],
        "adapters" => vec![
            Sample::of("llama-adapter", "adapter_config.json", readers::adapter),
            Sample::of("llama-dora", "adapter_config.json", readers::adapter),
            Sample::of("stored/run-v1", "adapter_config.json", readers::adapter),
            Sample::of("stored/run-v1", "adapter_model.safetensors", readers::adapter).header(),
            Sample::of("stored/run-v1", "tightfit.json", readers::record),
        ],
        "states" => {
            let optimizer = |version: usize| {
                Sample::new("state", read(&format!("stored/optimizer-v{version}.safetensors")), readers::optimizer)
            };
            vec![
                optimizer(1),
 optimizer(1).header(),
 optimizer(2).header(),
                Sample::of("stored/run-v1", "checkpoint.tightfit", readers::saved_run).header(),
                Sample::new("tensor.json", read("stored/packed-tensor-v1.json"), readers::packed_tensor),
            ]
        }
        "settings" => vec![
            Sample::of("stored/run-v1", "train.toml", readers::settings),
            Sample::new("train.toml", SETTINGS, readers::settings),
        ],
        _ => return None,
    })
}
