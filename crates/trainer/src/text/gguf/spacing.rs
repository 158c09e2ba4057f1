//! Finds where a prompt gets spaces that it was not written with, so that llama.cpp can add the same ones.
//!
//! llama.cpp's SentencePiece puts a space before every stretch of text between special tokens, or before none. A
//! tokenizer may instead put one only at the very start, and its special tokens may swallow the spaces beside them.

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::{OffsetReferential, OffsetType, PreTokenizer};

use crate::Tokenizer;

/// The spaces that llama.cpp has to add.
#[derive(Clone, Copy, Debug)]
pub struct Spacing {
    /// Whether its tokenizer adds one before every stretch of text.
    pub before_every_text: bool,
    /// Whether the chat template writes one first.
    pub before_prompt: bool,
}

/// What is tried if the tokenizer's own spacing does not give its prompts.
const ALTERNATIVES: [Spacing; 2] = [
    Spacing { before_every_text: false, before_prompt: false },
    Spacing { before_every_text: false, before_prompt: true },
];

impl Spacing {
    /// `prompt` with the spaces that llama.cpp would add.
    fn apply(self, prompt: &str, added_tokens: &AhoCorasick) -> String {
        let prompt = if self.before_prompt { format!(" {prompt}") } else { prompt.into() };
        let mut spaced = String::new();
        let mut done = 0;
        // An empty token at the end closes the last stretch of text.
        let end = std::iter::once(prompt.len()..prompt.len());
        for token in added_tokens.find_iter(&prompt).map(|found| found.range()).chain(end) {
            if self.before_every_text && done < token.start {
                spaced.push(' ');
            }
            spaced += &prompt[done..token.end];
            done = token.end;
        }
        spaced
    }
}

/// A prompt that llama.cpp would see otherwise than the model did in training.
struct Mismatch {
    trained: String,
    in_llama_cpp: String,
}

impl Mismatch {
    /// Quotes a little of each text, around where they first differ.
    fn describe(&self) -> String {
        const CONTEXT: usize = 16;
        let same = self.trained.chars().zip(self.in_llama_cpp.chars()).take_while(|(a, b)| a == b).count();
        let excerpt =
            |text: &str| -> String { text.chars().skip(same.saturating_sub(CONTEXT)).take(2 * CONTEXT).collect() };
        let trained = excerpt(&self.trained);
        let in_llama_cpp = excerpt(&self.in_llama_cpp);
        format!("the trained prompt has {trained:?} where llama.cpp would have {in_llama_cpp:?}")
    }
}

/// SentencePiece writes a space as `▁`.
fn with_plain_spaces(text: &str) -> String {
    text.replace('▁', " ")
}

impl Tokenizer {
    /// The spacing with which llama.cpp sees the chat template's prompts as this tokenizer does. It is `usual` if
    /// that will do.
    pub(super) fn chat_spacing(&self, usual: Spacing, is_byte_level: bool) -> Result<Spacing, String> {
        let unusable = |error: tokenizers::Error| format!("it cannot read its own chat template: {error}");
        // Each sample is a prompt as it is written, and as it is tokenized here.
        let mut samples = Vec::new();
        for system in [None, Some("s")] {
            for texts in [&["a"][..], &["a", "b", "c"]] {
                let Ok(prompt) = self.render_turns(system, texts, true) else { continue };
                let trained = self.as_tokenized(&prompt, is_byte_level).map_err(unusable)?;
                samples.push((prompt, with_plain_spaces(&trained)));
            }
        }
        let spellings = self.inner.get_added_vocabulary().get_vocab().keys();
        let added_tokens = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
        let added_tokens = added_tokens.map_err(|error| unusable(error.into()))?;

        let first_mismatch = |spacing: Spacing| {
            for (prompt, trained) in &samples {
                let in_llama_cpp = with_plain_spaces(&spacing.apply(prompt, &added_tokens));
                if in_llama_cpp != *trained {
                    return Some(Mismatch { trained: trained.clone(), in_llama_cpp });
                }
            }
            None
        };
        let Some(mismatch) = first_mismatch(usual) else { return Ok(usual) };
        ALTERNATIVES.into_iter().find(|&spacing| first_mismatch(spacing).is_none()).ok_or_else(|| mismatch.describe())
    }

    /// `text` after all that the tokenizer does to it before it looks up tokens.
    fn as_tokenized(&self, text: &str, is_byte_level: bool) -> tokenizers::Result<String> {
        let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        // A byte-level pre-tokenizer adds no space, and would only spell the bytes in its own alphabet.
        if !is_byte_level && let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        let mut spelled = String::new();
        for (piece, _, tokens) in pieces.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            // Only an added token has its id by now. Its own spelling lacks any spaces that it has swallowed.
            let added = tokens.as_ref().and_then(|tokens| self.token_text(tokens.first()?.id));
            spelled += added.as_deref().unwrap_or(piece);
        }
        Ok(spelled)
    }
}
