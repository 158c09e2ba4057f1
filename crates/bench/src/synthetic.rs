//! Models and data with made-up values.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use rayon::prelude::*;
use serde_json::{Map, Value, json};
use tightfit_model::Architecture;
use tightfit_model::internal::{CONFIG_FILE, WEIGHTS_FILE};
use tightfit_quant_core::Random;
use tightfit_quant_core::half::bf16;
use tightfit_store::internal::{AtomicFile, Dtype, TensorInfo, TensorWriter, write_json};

use crate::random_weight;

/// The number of tokens in the tokenizer that [`write_model`] writes: `w0`, `w1` and so on, and two special ones.
pub const WORDS: usize = 256;
/// The number of those tokens that are not special.
const ORDINARY_WORDS: usize = WORDS - 2;
/// The number of tokens that the plain format puts around a prompt and its answer.
const TEMPLATE_TOKENS: usize = 5;
/// A tensor is made and written this many values at a time.
const PIECE_LEN: usize = 1 << 20;

/// The sizes of a Llama model.
#[derive(Clone, Copy, Debug)]
pub struct LlamaSizes {
    /// The number of tokens.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width inside the MLP.
    pub intermediate: usize,
    /// The number of layers.
    pub layers: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of heads for keys and values.
    pub kv_heads: usize,
}

impl LlamaSizes {
    /// The config of a model whose head is its embeddings.
    pub fn tied_config(self) -> Value {
        self.config(true)
    }

    /// The config of a model with a head of its own.
    pub fn untied_config(self) -> Value {
        self.config(false)
    }

    fn config(self, tied: bool) -> Value {
        json!({
            "model_type": "llama",
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "tie_word_embeddings": tied,
            "dtype": "bfloat16",
        })
    }
}

/// Writes a model's folder, with a tokenizer and with random bf16 weights that differ from tensor to tensor.
///
/// # Errors
///
/// Fails if `config` is not that of a model that tightfit runs, or if a file cannot be written.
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
        let random = Random::new(seed).named(&spec.name);
        // Most vectors are the weights of norms, which lie around 1.
        let centre = if spec.shape.len() == 1 { 1.0 } else { 0.0 };
        let value = |position: usize| bf16::from_f32(centre + random_weight(random, position as u64)).to_le_bytes();
        for start in (0..spec.parameters()).step_by(PIECE_LEN) {
            let end = spec.parameters().min(start + PIECE_LEN);
            (start..end).into_par_iter().map(value).collect_into_vec(&mut piece);
            writer.write_all(piece.as_flattened())?;
        }
    }
    Ok(writer.finish()?.commit()?)
}

fn write_tokenizer(folder: &Path) -> Result<()> {
    let words = (0..ORDINARY_WORDS).map(|id| format!("w{id}")).chain(["<unk>".into(), "</s>".into()]);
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

/// Writes `rows` prompts with their completions as JSONL, in the words of [`write_model`]'s tokenizer.
///
/// The first row has `longest` tokens, and the lengths fall from there towards half of that. The second half of each
/// row is its completion.
///
/// # Errors
///
/// Fails if the file cannot be written.
pub fn write_rows(path: &Path, rows: usize, longest: usize) -> Result<()> {
    write_rows_with_prefix(path, rows, longest, 0)
}

/// Like [`write_rows`], but all prompts start with the same `shared` words.
pub(crate) fn write_rows_with_prefix(path: &Path, rows: usize, longest: usize, shared: usize) -> Result<()> {
    let mut text = String::new();
    for row in 0..rows {
        let tokens = longest - row * longest / (2 * rows);
        let word_count = tokens.saturating_sub(TEMPLATE_TOKENS).max(2);
        let word = |position: usize| {
            let random = Random::new(if position < shared { 0 } else { row as u64 });
            format!("w{}", random.bits(position as u64) % ORDINARY_WORDS as u64)
        };
        let words: Vec<String> = (0..word_count).map(word).collect();
        let (prompt, completion) = words.split_at(word_count / 2);
        text += &format!("{}\n", json!({"prompt": prompt.join(" "), "completion": completion.join(" ")}));
    }
    Ok(std::fs::write(path, text)?)
}
