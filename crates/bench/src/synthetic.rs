//! Models and data with made-up values.

use std::path::Path;

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde_json::{Map, Value, json};
use tightfit_model::Architecture;
use tightfit_model::internal::{CONFIG_FILE, SchemeWriter, TensorSpec, WEIGHTS_FILE};
use tightfit_quant_core::half::bf16;
use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{PackedTensor, Part, Random, Scheme};
use tightfit_store::internal::{Dtype, TensorFileWriter, TensorInfo, write_json};

use crate::random_weight;

/// The number of tokens in the tokenizer that [`write_model`] writes: `w0`, `w1` and so on, and two special ones.
pub const WORDS: usize = 256;
/// The number of those tokens that are not special.
const ORDINARY_WORDS: usize = WORDS - 2;
/// The number of tokens that the plain format puts around a prompt and its answer.
const TEMPLATE_TOKENS: usize = 5;
/// A tensor is made and written this many values at a time.
const PIECE_LEN: usize = 1 << 20;
/// The shape of the weights that are really quantized for each matrix of a quantized model.
const SAMPLE_SHAPE: (usize, usize) = (128, 1024);
/// A matrix's codes are copied from those of its sample in runs of this many bytes.
const RUN_BYTES: usize = 1024;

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
/// If `config` names a quantization, the projections are stored in that. It then holds one of them at a time.
///
/// # Errors
///
/// Fails if `config` is not that of a model that tightfit runs, or if a file cannot be written.
pub fn write_model(folder: &Path, config: &Value, seed: u64) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    write_json(&folder.join(CONFIG_FILE), config)?;
    write_tokenizer(folder)?;
    let architecture = Architecture::read(&folder.join(CONFIG_FILE))?;

    let mut tensors = Vec::new();
    for spec in architecture.tensors() {
        match spec.stored.scheme() {
            Some(scheme) => tensors.extend(SchemeWriter(scheme).declare(spec)?),
            None => tensors.push(TensorInfo::new(&spec.name, Dtype::Bf16, &spec.float_shape())),
        }
    }
    let of_scheme = architecture.quantization().map(|scheme| SchemeWriter(scheme).metadata()).unwrap_or_default();
    let mut metadata = vec![("format", "pt")];
    metadata.extend(of_scheme.iter().map(|(key, value)| (*key, value.as_str())));

    let mut writer = TensorFileWriter::create(&folder.join(WEIGHTS_FILE), tensors, &metadata)?;
    for spec in architecture.tensors() {
        let random = Random::new(seed).named(&spec.name);
        match spec.stored.scheme() {
            Some(scheme) => SchemeWriter(scheme).write(spec, &random_quantized(spec, scheme, random)?, &mut writer)?,
            None => write_random_floats(spec, random, &mut writer)?,
        }
    }
    Ok(writer.finish()?.commit()?)
}

fn write_random_floats(spec: &TensorSpec, random: Random, writer: &mut TensorFileWriter) -> Result<()> {
    // Most vectors are the weights of norms, which lie around 1.
    let centre = if spec.shape.len() == 1 { 1.0 } else { 0.0 };
    let value = |position: usize| bf16::from_f32(centre + random_weight(random, position as u64)).to_le_bytes();
    let mut piece = Vec::new();
    for start in (0..spec.parameters()).step_by(PIECE_LEN) {
        let end = spec.parameters().min(start + PIECE_LEN);
        (start..end).into_par_iter().map(value).collect_into_vec(&mut piece);
        writer.append(&spec.name, piece.as_flattened())?;
    }
    Ok(())
}

/// A matrix that is pieced together from a small quantized sample, as quantizing all of it would be slower than a disk.
fn random_quantized(spec: &TensorSpec, scheme: Scheme, random: Random) -> Result<PackedTensor<'static>> {
    // With a variance of 1 / inputs, a product keeps the size of its inputs at any width, and so do the gradients.
    let (_, inputs) = spec.matrix_shape();
    let range = (12.0 / inputs as f32).sqrt();
    let value = |(row, column)| range * (random.uniform((row * SAMPLE_SHAPE.1 + column) as u64) - 0.5);
    let sample = PackedTensor::pack(&Array2::from_shape_fn(SAMPLE_SHAPE, value), scheme)?;

    let mut matrix = PackedTensor::blank(&spec.shape, scheme.into(), 0)?;
    let mut buffers = matrix.parts_mut();
    let codes = sample.part(Part::Codes);
    let starts = random.named("runs");
    for (index, run) in buffers.next().context("a tensor has codes")?.chunks_mut(RUN_BYTES).enumerate() {
        let start = starts.bits(index as u64) as usize % (codes.len() - RUN_BYTES);
        run.copy_from_slice(&codes[start..][..run.len()]);
    }
    for (buffer, part) in buffers.zip([Part::Scales, Part::Offsets, Part::NestedScales, Part::NestedOffset]) {
        for (byte, &sampled) in buffer.iter_mut().zip(sample.part(part).iter().cycle()) {
            *byte = sampled;
        }
    }
    Ok(matrix)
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

/// Writes pairs whose prompt has about `prompt` tokens, and whose two answers have up to `answer` each.
pub(crate) fn write_pairs(path: &Path, rows: usize, prompt: usize, answer: usize) -> Result<()> {
    let mut text = String::new();
    for row in 0..rows {
        let words = |part: &str, count: usize| {
            let random = Random::new(row as u64).named(part);
            Vec::from_iter(
                (0..count as u64).map(|position| format!("w{}", random.bits(position) % ORDINARY_WORDS as u64)),
            )
            .join(" ")
        };
        text += &format!(
            "{}\n",
            json!({"prompt": words("prompt", prompt), "chosen": words("chosen", answer - row), "rejected": words("rejected", answer)})
        );
    }
    Ok(std::fs::write(path, text)?)
}
