//! Fine-tunes a Llama model with QLoRA in candle, on JSONL rows with a `text` and a `label`, in SmolLM2's chat format.
//!
//! The arguments are the model's folder, the data, a folder for the adapter, and optionally the most steps to take.

mod model;

use std::fs;
use std::path::Path;

use anyhow::{Context, Error, Result, bail};
use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap, loss};
use serde_json::Value;
use tightfit_candle::optim4bit::Settings;
use tightfit_candle::quant::{Code, Scheme};
use tightfit_candle::{AdamW4bit, LoraConfig, save_adapter};
use tokenizers::Tokenizer;

use model::{Llama, Loader};

const RANK: usize = 8;
const ALPHA: f64 = 16.0;
const SYSTEM: &str = "Sort the ticket.";

/// The tokens of a prompt and its answer.
struct Row {
    tokens: Vec<u32>,
    answer_start: usize,
}

fn tokenize(tokenizer: &Tokenizer, text: String) -> Result<Vec<u32>> {
    let encoding = tokenizer.encode(text, false).map_err(Error::msg)?;
    Ok(encoding.get_ids().to_vec())
}

fn parse_row(tokenizer: &Tokenizer, line: &str) -> Result<Row> {
    let row: Value = serde_json::from_str(line)?;
    let text = row["text"].as_str().context("a row needs a text")?;
    let label = row["label"].as_str().context("a row needs a label")?;
    let turns = format!("<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n");
    let mut tokens = tokenize(tokenizer, turns + "<|im_start|>assistant\n")?;
    let answer_start = tokens.len();
    tokens.extend(tokenize(tokenizer, format!("{label}<|im_end|>"))?);
    Ok(Row { tokens, answer_start })
}

fn read_rows(tokenizer: &Tokenizer, path: &str, max_rows: usize) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (index, line) in fs::read_to_string(path)?.lines().enumerate() {
        if rows.len() == max_rows {
            break;
        }
        if !line.trim().is_empty() {
            rows.push(parse_row(tokenizer, line).with_context(|| format!("{path}, line {}", index + 1))?);
        }
    }
    Ok(rows)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [folder, data, out, rest @ ..] = &arguments[..] else { bail!("give MODEL_FOLDER DATA OUT [STEPS]") };
    let max_steps = match rest.first() {
        Some(steps) => steps.parse()?,
        None => usize::MAX,
    };
    let read = |name| fs::read(Path::new(folder).join(name)).with_context(|| format!("cannot read {name} in {folder}"));
    let tokenizer = Tokenizer::from_bytes(read("tokenizer.json")?).map_err(Error::msg)?;
    let rows = read_rows(&tokenizer, data, max_steps)?;
    fs::create_dir_all(out)?;

    let adapters = VarMap::new();
    let config = serde_json::from_slice(&read("config.json")?)?;
    let loader = Loader {
        weights: VarBuilder::from_buffered_safetensors(read("model.safetensors")?, DType::F32, &Device::Cpu)?,
        format: Scheme::new(Code::Nf4).with_double_quant(true).into(),
        adapters: VarBuilder::from_varmap(&adapters, DType::F32, &Device::Cpu).pp("base_model.model"),
        lora: LoraConfig::new(RANK, ALPHA),
    };
    let model = Llama::load(config, loader)?;
    let mut optimizer = AdamW4bit::from_var_map(&adapters, Settings::default().with_learning_rate(3e-4))?;

    for (step, Row { tokens, answer_start }) in (1..).zip(rows) {
        // Each token of the answer is predicted from the position before it.
        let logits = model.logits(&tokens[..tokens.len() - 1], answer_start - 1)?; // [answer, vocabulary]
        let targets = Tensor::new(&tokens[answer_start..], &Device::Cpu)?; // [answer]
        let loss = loss::cross_entropy(&logits, &targets)?;
        optimizer.step_clipped(&loss.backward()?, 1.0)?;
        println!("step {step}  loss {:.4}", loss.to_scalar::<f32>()?);
    }

    save_adapter(out, folder, &adapters, model.projections(), &[])?;
    println!("Try it: tightfit generate {out} --system '{SYSTEM}' --prompt TEXT");
    Ok(())
}
