//! From text to token ids.

use std::borrow::Cow;

use tokenizers::normalizer::Range;
use tokenizers::{Encoding, Model, NormalizedString, OffsetType, PreTokenizer, Token};

use super::escaping::unescape;
use super::{Conversation, MARK, Marked, SpecialTokens, THOUGHT_END, THOUGHT_START, Tokenizer};

/// A token id, and the byte of the text at which it ends.
pub(super) type Placed = (u32, usize);

impl Tokenizer {
    /// Each token of ready-made text, with the byte at which it ends. A special token that it spells is that token.
    pub(crate) fn encode(&self, text: &str) -> Result<Vec<Placed>, String> {
        self.encode_rendered(text, false, None)
    }

    /// A document, all of it trained, between one start and one stop token.
    pub(crate) fn encode_document(&self, text: &str) -> Result<Vec<Marked>, String> {
        let tokens = self.encode(text)?;
        let visible = text.trim_end().len();
        let last_visible = tokens.iter().find(|&&(_, end)| end >= visible);
        let has_stop = last_visible.is_some_and(|&(id, _)| Some(id) == self.eos);
        let mut ids = self.started(&tokens);
        if !has_stop {
            ids.extend(self.eos);
        }
        Ok(ids.into_iter().map(|id| (id, true)).collect())
    }

    /// The ids of a text's tokens after the start token, unless they bring their own.
    pub(super) fn started(&self, tokens: &[Placed]) -> Vec<u32> {
        let ids: Vec<u32> = tokens.iter().map(|&(id, _)| id).collect();
        if ids.starts_with(&self.start) { ids } else { [&self.start[..], &ids].concat() }
    }

    /// The conversation as the template should see it. It is owned if it has escapes.
    pub(super) fn escaped<'a>(&self, conversation: &'a Conversation) -> Cow<'a, Conversation> {
        match self.prompting.special_tokens {
            SpecialTokens::Text => self.escaper.escape(conversation),
            SpecialTokens::Control => Cow::Borrowed(conversation),
        }
    }

    /// The tokens that a message must not spell: the special ones, and other added ones that open or end a turn.
    pub(super) fn control_tokens(&self) -> Vec<String> {
        let turns = self.render_turns(None, &[MARK; 3], true).unwrap_or_default();
        let marks_turns = |text: &str| {
            turns.contains(text) && !text.trim().is_empty() && ![THOUGHT_START, THOUGHT_END].contains(&text)
        };
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let control =
            added.iter().filter(|(id, token)| token.special || self.stops.contains(id) || marks_turns(&token.content));
        control.map(|(_, token)| token.content.clone()).filter(|text| !text.is_empty()).collect()
    }

    pub(super) fn is_added(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }

    /// The tokens of a template's output. No token crosses the byte `cut`.
    pub(super) fn encode_rendered(
        &self,
        text: &str,
        has_escapes: bool,
        cut: Option<usize>,
    ) -> Result<Vec<Placed>, String> {
        let encoding =
            self.tokenize(text, has_escapes, cut).map_err(|error| format!("it cannot be tokenized: {error}"))?;
        if let Some(at) = encoding.get_ids().iter().position(|&id| id as usize >= self.vocabulary) {
            let (token, id) = (&encoding.get_tokens()[at], encoding.get_ids()[at]);
            return Err(format!(
                "it has the token {token:?}, whose id {id} is beyond the model's {} embeddings",
                self.vocabulary
            ));
        }
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(|(&id, &(_, end))| (id, end)).collect())
    }

    /// The library's own steps, with two of ours after it has picked out the added tokens.
    fn tokenize(&self, text: &str, has_escapes: bool, cut: Option<usize>) -> tokenizers::Result<Encoding> {
        let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        if let Some(cut) = cut {
            pieces.split(|_, piece| Ok(cut_at(piece, cut)))?;
        }
        if has_escapes {
            pieces.normalize(|piece| {
                unescape(piece);
                Ok(())
            })?;
        }
        if let Some(splitter) = self.inner.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| {
            let tokens = self.inner.get_model().tokenize(word.get())?;
            if has_escapes { self.spell_out(tokens, word.get()) } else { Ok(tokens) }
        })?;
        pieces.into_encoding(None, 0, OffsetType::Byte)
    }

    /// Some vocabularies merge letters into a special token. Such a token is taken apart again.
    fn spell_out(&self, tokens: Vec<Token>, word: &str) -> tokenizers::Result<Vec<Token>> {
        let mut spelled = Vec::with_capacity(tokens.len());
        for token in tokens {
            let (start, end) = token.offsets;
            let is_merged = word.get(start..end) == Some(&token.value);
            if !is_merged || !self.is_added(token.id) || self.escaper.first_in(&token.value).is_none() {
                spelled.push(token);
                continue;
            }
            for (at, letter) in token.value.char_indices() {
                let offsets = (start + at, start + at + letter.len_utf8());
                let parts = self.inner.get_model().tokenize(&word[offsets.0..offsets.1])?;
                spelled.extend(parts.into_iter().map(|part| Token { offsets, ..part }));
            }
        }
        Ok(spelled)
    }
}

/// The piece in two, if byte `cut` of the whole text lies within it.
fn cut_at(piece: NormalizedString, cut: usize) -> Vec<NormalizedString> {
    let (start, end) = piece.offsets_original();
    if start < cut
        && cut < end
        && let Some(before) = piece.slice(Range::Original(..cut - start))
        && let Some(after) = piece.slice(Range::Original(cut - start..))
    {
        return vec![before, after];
    }
    vec![piece]
}
