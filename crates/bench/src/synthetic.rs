//! Models and data with made-up values.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use rayon::prelude::*;
use serde_json::{Map, Value, json};
use tightfit_model::{Architecture, CONFIG_FILE, WEIGHTS_FILE};
use tightfit_quant_core::Random;
use tightfit_quant_core::half::bf16;
use tightfit_store::{AtomicFile, Dtype, TensorInfo, TensorWriter, write_json};

/// The tokens of the tokenizer that [`write_model`] writes: `w0`, `w1` and so on, and two special ones.
pub const WORDS: usize = 256;
/// The tokens that the plain format puts around a prompt and its answer.
const FRAME: usize = 5;
const PIECE: usize = 1 << 20;

/// The config of a Llama model with these sizes.
pub fn llama([vocabulary, hidden, intermediate, layers, heads, kv_heads]: [usize; 6], tied: bool) -> Value {
    json!({
        "model_type": "llama", "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied, "dtype": "bfloat16",
    })
}

/// Writes a model's folder, with distinct random bf16 weights and a tokenizer.
pub fn write_model(folder: &Path, config: &Value, seed: u64) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    write_json(&folder.join(CONFIG_FILE), config)?;
    write_tokenizer(folder)?;
    let architecture = Architecture::read(&folder.join(CONFIG_FILE))?;
    let tensors =
        architecture.tensors().iter().map(|spec| TensorInfo::new(&spec.name, Dtype::Bf16, &spec.float_shape()));
    let mut writer = TensorWriter::new(AtomicFile::create(&folder.join(WEIGHTS_FILE))?, tensors, &[("format", "pt")])?;
    let mut piece = Vec::new();
    for spec in architecture.tensors() {
        let (random, centre) = (Random::new(seed).named(&spec.name), if spec.shape.len() == 1 { 1.0 } else { 0.0 });
        for start in (0..spec.parameters()).step_by(PIECE) {
            let value = |at| bf16::from_f32(centre + (random.uniform(at as u64) - 0.5) / 16.0).to_le_bytes();
            (start..spec.parameters().min(start + PIECE)).into_par_iter().map(value).collect_into_vec(&mut piece);
            writer.write_all(piece.as_flattened())?;
        }
    }
    Ok(writer.finish()?.commit()?)
}

fn write_tokenizer(folder: &Path) -> Result<()> {
    let words = (0..WORDS - 2).map(|id| format!("w{id}")).chain(["<unk>".into(), "</s>".into()]);
    let vocabulary: Map<_, _> = words.zip((0..WORDS).map(Value::from)).collect();
    let stop = json!({
        "id": WORDS - 1, "content": "</s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false,
        "normalized": false,
    });
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [stop], "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    });
    write_json(&folder.join("tokenizer.json"), &tokenizer)?;
    Ok(write_json(&folder.join("tokenizer_config.json"), &json!({"eos_token": "</s>"}))?)
}

/// Writes JSONL for that tokenizer: rows of from all to half of `longest` tokens, whose second halves are answers.
pub fn write_rows(path: &Path, rows: usize, longest: usize) -> Result<()> {
    let line = |row: usize| {
        let len = (longest - row * longest / (2 * rows)).saturating_sub(FRAME).max(2);
        let word = |at: usize| format!("w{}", Random::new(row as u64).bits(at as u64) % (WORDS as u64 - 2));
        let [prompt, completion] = [0..len / 2, len / 2..len].map(|span| span.map(word).collect::<Vec<_>>().join(" "));
        format!("{}\n", json!({"prompt": prompt, "completion": completion}))
    };
    Ok(std::fs::write(path, (0..rows).map(line).collect::<String>())?)
}
