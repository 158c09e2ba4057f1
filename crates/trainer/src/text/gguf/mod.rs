//! Describes a tokenizer in a GGUF file's metadata, so that llama.cpp gives a prompt the same tokens.
//!
//! llama.cpp knows two kinds of BPE: GPT-2's, which works on bytes, and SentencePiece's, which works on characters
//! and falls back to bytes.

mod pipeline;
mod spacing;

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::json;
use tightfit_model::internal::GgufMetadata;

use super::{Conversation, Tokenizer};
use pipeline::Pipeline;
pub use spacing::Spacing;

/// llama.cpp's types of token, with their numbers in the file.
#[derive(Clone, Copy)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

/// The parts of a BPE model that the tokenizers library shows only when it serializes one.
#[derive(Deserialize)]
struct Bpe {
    merges: Vec<(String, String)>,
    byte_fallback: bool,
    ignore_merges: bool,
    unk_token: Option<String>,
}

impl Bpe {
    fn of(tokenizer: &tokenizers::Tokenizer) -> serde_json::Result<Self> {
        serde_json::from_slice(&serde_json::to_vec(tokenizer.get_model())?)
    }

    /// SentencePiece has no list of merges, but merges towards the token with the best score. So a token's score is
    /// the negated rank of the first merge that gives it.
    fn scores(&self, tokens: &[String]) -> Vec<f32> {
        let mut ranks = HashMap::with_capacity(self.merges.len());
        for (rank, (left, right)) in self.merges.iter().enumerate() {
            ranks.entry(format!("{left}{right}")).or_insert(rank);
        }
        let rank_of = |token: &String| ranks.get(token).copied().unwrap_or(self.merges.len());
        tokens.iter().map(|token| -(rank_of(token) as f32)).collect()
    }
}

fn as_strs(texts: &[String]) -> Vec<&str> {
    texts.iter().map(String::as_str).collect()
}

impl Tokenizer {
    /// Adds the vocabulary, the special tokens and, if the model `is_chat`, the chat template. Returns the spaces that
    /// llama.cpp has to add to prompts. Fails with the reason if llama.cpp would give a prompt other tokens.
    pub(crate) fn describe_for_gguf(&self, metadata: &mut GgufMetadata, is_chat: bool) -> Result<Spacing, String> {
        let bpe = Bpe::of(&self.inner).map_err(|_| "it is not a BPE tokenizer")?;
        let pipeline = Pipeline::of(&self.inner);
        pipeline.check_normalizers()?;
        let is_byte_level = pipeline.is_byte_level();
        let mut spacing = Spacing { before_every_text: pipeline.prepends_space(), before_prompt: false };
        if is_chat {
            spacing = self.chat_spacing(spacing, is_byte_level)?;
        }

        let mut tokens = Vec::with_capacity(self.embeddings);
        let mut types = Vec::with_capacity(self.embeddings);
        for id in 0..self.embeddings as u32 {
            let (text, token_type) = self.gguf_token(id, &bpe, is_byte_level);
            tokens.push(text);
            types.push(token_type as i32);
        }
        if is_byte_level {
            let merges: Vec<_> = bpe.merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
            metadata.add("tokenizer.ggml.model", "gpt2");
            metadata.add("tokenizer.ggml.pre", pipeline.splitter_name(bpe.ignore_merges)?);
            metadata.add("tokenizer.ggml.merges", as_strs(&merges));
        } else if bpe.byte_fallback {
            metadata.add("tokenizer.ggml.model", "llama");
            metadata.add("tokenizer.ggml.pre", "default");
            metadata.add("tokenizer.ggml.scores", bpe.scores(&tokens));
            metadata.add("tokenizer.ggml.add_space_prefix", spacing.before_every_text);
        } else {
            return Err("it neither works on bytes nor falls back to them".into());
        }
        metadata.add("tokenizer.ggml.tokens", as_strs(&tokens));
        metadata.add("tokenizer.ggml.token_type", types);

        self.add_special_token_ids(metadata, &bpe);
        metadata.add("tokenizer.ggml.add_bos_token", self.start_text(is_chat).is_some());
        metadata.add("tokenizer.ggml.add_eos_token", false);
        if is_chat {
            let space = if spacing.before_prompt { "{{ ' ' }}" } else { "" };
            let source = self.template.standalone_without(&self.variables_to_unset());
            metadata.add("tokenizer.chat_template", format!("{space}{source}").as_str());
        }
        Ok(spacing)
    }

    /// A token's text and its type, as llama.cpp expects them.
    fn gguf_token(&self, id: u32, bpe: &Bpe, is_byte_level: bool) -> (String, TokenType) {
        // A model often has more embeddings than tokens.
        let Some(text) = self.token_text(id) else { return (format!("[PAD{id}]"), TokenType::Unused) };
        if !is_byte_level && bpe.unk_token.as_ref() == Some(&text) {
            return (text, TokenType::Unknown);
        }
        let stands_for_byte = bpe.byte_fallback && text.len() == "<0xFF>".len() && text.starts_with("<0x");
        match self.added_token(id) {
            Some(added) if added.special => (text, TokenType::Control),
            Some(_) if is_byte_level => (text, TokenType::UserDefined),
            Some(_) => (text.replace('▁', " "), TokenType::UserDefined),
            None if stands_for_byte => (text, TokenType::Byte),
            None => (text, TokenType::Normal),
        }
    }

    /// llama.cpp stops at three tokens: those for the end of a sequence, of a turn and of a message.
    fn add_special_token_ids(&self, metadata: &mut GgufMetadata, bpe: &Bpe) {
        let eos = self.eos.or(self.stops.first().copied());
        let mut other_stops = self.stops.iter().copied().filter(|&stop| Some(stop) != eos);
        let ids = [
            ("bos", self.start_tokens.first().copied().or(self.bos).or(eos)),
            ("eos", eos),
            ("eot", other_stops.next()),
            ("eom", other_stops.next()),
            ("unknown", bpe.unk_token.as_ref().and_then(|text| self.inner.token_to_id(text))),
        ];
        for (name, id) in ids {
            if let Some(id) = id {
                metadata.add(&format!("tokenizer.ggml.{name}_token_id"), id);
            }
        }
    }

    /// The variables that llama.cpp gives every template, and that would change this one's prompt.
    fn variables_to_unset(&self) -> Vec<&'static str> {
        let given = [("enable_thinking", json!(true)), ("date_string", json!("today")), ("datetime", json!("now"))];
        let messages = Conversation::alternating(None, &["a"]).messages;
        let usual_prompt = self.template.render(&messages, None, true);
        let mut names = Vec::new();
        for (name, value) in given {
            if self.template.render_with(&messages, None, true, Some((name, &value))) != usual_prompt {
                names.push(name);
            }
        }
        names
    }

    /// The start token, if every prompt begins with it, so that llama.cpp and Ollama should add it.
    pub(crate) fn start_text(&self, is_chat: bool) -> Option<String> {
        let start = self.token_text(*self.start_tokens.first()?)?;
        if is_chat && !self.render_turns(None, &["a"], true).ok()?.starts_with(&start) {
            return None;
        }
        Some(start)
    }
}
