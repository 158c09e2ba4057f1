//! Layers with Gated DeltaNet against layers with attention, in the widths of Qwen3.5-0.8B.

use std::path::Path;

use anyhow::Result;
use serde_json::json;
use tightfit_bench::internal::{write_model, write_rows};
use tightfit_model::Architecture;

use super::Options;
use super::rounds::run_in_rounds;
use super::training::our_run;
use crate::measure::{compare_rates, median, print_headings};

const LAYERS: usize = 4;
const RANK: usize = 16;
const TOKENS: usize = 512;
const ATTENTION_WIDTH: usize = 8 * 256;
/// The values in a layer's states.
const STATE: usize = 16 * 128 * 128;
/// The type of each model's layers, and its mixer's multiply-adds for a token in a forward pass.
const MIXERS: [(&str, usize); 2] = [("full_attention", TOKENS * ATTENTION_WIDTH), ("linear_attention", 3 * STATE)];

/// Writes a model with only this type of layer. Its vocabulary is so small that the head takes no time.
fn write_layers(folder: &Path, layer_type: &str) -> Result<()> {
    let config = json!({
        "model_type": "qwen3_5_text", "vocab_size": 256, "hidden_size": 1024, "intermediate_size": 3584, "dtype": "bfloat16",
        "num_hidden_layers": LAYERS, "layer_types": vec![layer_type; LAYERS],
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    });
    write_model(folder, &config, 0)
}

/// The operations that training needs for a token. What the backward pass computes again does not count.
fn operations_per_token(model: &Path, mixer: usize) -> Result<f64> {
    let mut multiply_adds = 3 * LAYERS * mixer;
    for spec in Architecture::read(&model.join("config.json"))?.tensors().iter().filter(|spec| spec.is_projection()) {
        let (outputs, inputs) = spec.matrix_shape();
        multiply_adds += 2 * outputs * inputs + 3 * RANK * (outputs + inputs);
    }
    Ok(2.0 * multiply_adds as f64)
}

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    let models = MIXERS.map(|(layer_type, _)| folder.join(layer_type));
    for (model, (layer_type, _)) in models.iter().zip(MIXERS) {
        write_layers(model, layer_type)?;
    }
    let rows = folder.join("row.jsonl");
    let train = |model: &Path, precision| {
        our_run(model, &format!("--method qlora --batch-size 1 --precision {precision}"), options, &rows, folder)
    };

    write_rows(&rows, 1, TOKENS)?;
    let mut lines = Vec::new();
    for precision in ["f32", "int8"] {
        let results =
            run_in_rounds(options.rounds, &mut [train(&models[0], precision)?, train(&models[1], precision)?])?;
        let mut rates = Vec::new();
        for ((model, (_, mixer)), results) in models.iter().zip(MIXERS).zip(results) {
            let operations = operations_per_token(model, mixer)? / 1e9;
            rates.push(Vec::from_iter(results.tokens_per_second()?.iter().map(|speed| speed * operations)));
        }
        let ratio = compare_rates(&rates[1], &rates[0]);
        lines.push(format!("| {precision} | {:.0} | {:.0} | {ratio} |", median(&rates[0]), median(&rates[1])));
    }
    println!();
    print_headings(&["Precision", "Attention layers, GOP/s", "DeltaNet layers, GOP/s", "Against attention"]);
    println!("{}\n", lines.join("\n"));

    lines.clear();
    for tokens in [TOKENS, 2 * TOKENS, 4 * TOKENS, 8 * TOKENS] {
        write_rows(&rows, 1, tokens)?;
        let results = run_in_rounds(1, &mut [train(&models[1], "int8")?])?;
        lines.push(format!("| {tokens} | {:.0} |", results[0].peak_megabytes()?));
    }
    println!();
    print_headings(&["Tokens", "Peak RSS of the DeltaNet layers, MB"]);
    println!("{}", lines.join("\n"));
    Ok(())
}
