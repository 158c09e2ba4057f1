//! Where a prompt gets spaces that it was not written with.
//!
//! llama.cpp's SentencePiece puts one before every stretch of text between special tokens, or before none. A tokenizer
//! may instead put one only at the very start, and its special tokens may swallow the spaces beside them.

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::{OffsetReferential, OffsetType, PreTokenizer};

use crate::Tokenizer;

/// The spaces that llama.cpp has to add.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spacing {
    /// Its tokenizer adds one before every stretch of text.
    pub before_every_text: bool,
    /// The template writes one first.
    pub before_prompt: bool,
}

impl Spacing {
    pub(super) const fn usual(before_every_text: bool) -> Self {
        Self { before_every_text, before_prompt: false }
    }

    /// `prompt` as llama.cpp tokenizes it. `added` finds the added tokens.
    fn apply(self, prompt: &str, added: &AhoCorasick) -> String {
        let prompt = if self.before_prompt { format!(" {prompt}") } else { prompt.into() };
        let mut spaced = String::new();
        let mut done = 0;
        let end = std::iter::once(prompt.len()..prompt.len());
        for token in added.find_iter(&prompt).map(|found| found.range()).chain(end) {
            if self.before_every_text && done < token.start {
                spaced.push(' ');
            }
            spaced += &prompt[done..token.end];
            done = token.end;
        }
        spaced
    }
}

impl Tokenizer {
    /// The spacing with which llama.cpp sees the chat template's prompts as this does.
    pub(super) fn chat_spacing(&self, usual: Spacing, is_byte_level: bool) -> Result<Spacing, String> {
        let mut prompts = Vec::new();
        for system in [None, Some("s")] {
            for turns in [&["a"][..], &["a", "b", "c"]] {
                prompts.extend(self.render_turns(system, turns, true));
            }
        }
        let unusable = |error: tokenizers::Error| format!("it cannot read its own chat template: {error}");
        let ours = prompts.iter().map(|prompt| self.as_tokenized(prompt, is_byte_level).map_err(unusable));
        let ours: Vec<String> = ours.collect::<Result<_, _>>()?;
        let added = self.inner.get_added_vocabulary().get_vocab().keys();
        let added = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(added);
        let added = added.map_err(|error| unusable(error.into()))?;

        let difference = |spacing: Spacing| {
            let theirs = prompts.iter().map(|prompt| spacing.apply(prompt, &added));
            theirs.zip(&ours).find(|(theirs, ours)| theirs.replace('▁', " ") != ours.replace('▁', " "))
        };
        let Some((theirs, ours)) = difference(usual) else { return Ok(usual) };
        let others = [Spacing::usual(false), Spacing { before_every_text: false, before_prompt: true }];
        others.into_iter().find(|&spacing| difference(spacing).is_none()).ok_or_else(|| {
            let [ours, theirs] = excerpts([&ours.replace('▁', " "), &theirs.replace('▁', " ")]);
            format!("the trained prompt has {ours:?} where llama.cpp would have {theirs:?}")
        })
    }

    /// `text` after all that is done to it before its pieces are looked up.
    fn as_tokenized(&self, text: &str, is_byte_level: bool) -> tokenizers::Result<String> {
        let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        if !is_byte_level && let Some(splitter) = self.inner.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::Byte);
        let spelled = pieces.into_iter().map(|(piece, _, tokens)| {
            let added = tokens.as_ref().and_then(|tokens| self.token_text(tokens.first()?.id));
            added.unwrap_or_else(|| piece.into())
        });
        Ok(spelled.collect())
    }
}

/// A little of each text, around where they first differ.
fn excerpts(texts: [&str; 2]) -> [String; 2] {
    const CONTEXT: usize = 16;
    let same = texts[0].chars().zip(texts[1].chars()).take_while(|(a, b)| a == b).count();
    texts.map(|text| text.chars().skip(same.saturating_sub(CONTEXT)).take(2 * CONTEXT).collect())
}
