//! What a tokenizer does to text before it merges tokens, and whether llama.cpp can do the same.
//!
//! The tokenizers library has normalizers, which change the text, and pre-tokenizers, which split it into words.
//! llama.cpp has no such steps, but a list of named ways to split.

use serde_json::{Value, json};
use tightfit_model::internal::SPLITTERS;

/// A tokenizer's steps, each as it is written in `tokenizer.json`.
pub struct Pipeline {
    normalizers: Vec<Value>,
    pre_tokenizers: Vec<Value>,
}

impl Pipeline {
    pub fn of(tokenizer: &tokenizers::Tokenizer) -> Self {
        Self {
            normalizers: flattened(&json!(tokenizer.get_normalizer())),
            pre_tokenizers: flattened(&json!(tokenizer.get_pre_tokenizer())),
        }
    }

    /// Whether tokens are made of bytes, as in GPT-2, rather than of characters, as in SentencePiece.
    pub fn is_byte_level(&self) -> bool {
        self.pre_tokenizers.iter().any(|step| step["type"] == "ByteLevel")
    }

    /// Whether it puts a space before a text, as SentencePiece does.
    pub fn prepends_space(&self) -> bool {
        let prepends = |step: &Value| {
            step["type"] == "Prepend" || (step["type"] == "Metaspace" && step["prepend_scheme"] != "never")
        };
        !self.is_byte_level() && self.normalizers.iter().chain(&self.pre_tokenizers).any(prepends)
    }

    /// Refuses a normalizer that does more than compose characters, or prepend or replace spaces.
    pub fn check_normalizers(&self) -> Result<(), String> {
        for step in &self.normalizers {
            let is_known = step["type"] == "NFC" || step["type"] == "Prepend" || step["content"] == "▁";
            if !is_known {
                return Err(format!("it changes text in a way that llama.cpp would not: {step}"));
            }
        }
        Ok(())
    }

    /// llama.cpp's name for the way in which it splits text.
    pub fn splitter_name(&self, ignores_merges: bool) -> Result<&'static str, String> {
        let mut splits = Vec::new();
        for step in &self.pre_tokenizers {
            let adds_space = step["add_prefix_space"] == true;
            let only_maps_bytes = step["use_regex"] == false && !adds_space;
            if only_maps_bytes {
                continue;
            }
            // A step with unusual settings is written out whole, and so matches no known splitter.
            let has_usual_settings = !adds_space && step["individual_digits"] != false;
            splits.push(match step["pattern"]["Regex"].as_str().or(step["type"].as_str()) {
                Some(name) if has_usual_settings => name.to_owned(),
                _ => step.to_string(),
            });
        }
        let with_same_steps = SPLITTERS.iter().filter(|splitter| splits == splitter.steps);
        match with_same_steps.min_by_key(|splitter| splitter.ignores_merges != ignores_merges) {
            Some(splitter) => Ok(splitter.names[0]),
            None => {
                Err(format!("it splits text in a way that has no known name in llama.cpp: {}", splits.join(", then ")))
            }
        }
    }
}

/// The steps of a normalizer or a pre-tokenizer, which may be a sequence of others, or null.
fn flattened(step: &Value) -> Vec<Value> {
    if step.is_null() {
        return Vec::new();
    }
    match step.get("normalizers").or(step.get("pretokenizers")).and_then(Value::as_array) {
        Some(steps) => steps.iter().flat_map(flattened).collect(),
        None => vec![step.clone()],
    }
}
