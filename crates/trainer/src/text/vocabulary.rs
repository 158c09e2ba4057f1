//! Turns tokens back into text, without the memory of a whole tokenizer.

use tokenizers::{Decoder, DecoderWrapper};

use super::thoughts::is_thought_tag;
use super::{PLACEHOLDER, Tokenizer};

/// Every token's text, and which tokens end an answer.
#[derive(Clone, Debug)]
pub struct Vocabulary {
    /// The tokens' spellings end to end, in the order of their ids. Those of special tokens are empty.
    spellings: String,
    /// For each id, the byte at which its spelling ends.
    ends: Vec<u32>,
    decoder: Option<DecoderWrapper>,
    stops: Vec<u32>,
    /// What the chat template writes before every answer's own text.
    answer_prefix: String,
    answer_prefix_tokens: usize,
    /// What can be seen of the text that the template writes before and after the user's last turn.
    around_question: [String; 2],
}

impl Tokenizer {
    /// What generation needs to turn tokens into text. The tokenizer can then be dropped.
    pub fn vocabulary(&self) -> Vocabulary {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut spellings = String::new();
        let mut ends = Vec::with_capacity(self.embeddings);
        for id in 0..self.embeddings as u32 {
            // The tags of thoughts stay visible, as thoughts could not be told from the answer without them.
            let is_hidden = added.get(&id).is_some_and(|token| token.special && !is_thought_tag(&token.content));
            if !is_hidden && let Some(spelling) = self.inner.id_to_token(id) {
                spellings += &spelling;
            }
            ends.push(spellings.len() as u32);
        }
        spellings.shrink_to_fit();

        let prefix_tokens = self.encode(&self.answer_prefix()).unwrap_or_default();
        let prefix_ids: Vec<u32> = prefix_tokens.iter().map(|token| token.id).collect();
        let mut vocabulary = Vocabulary {
            spellings,
            ends,
            decoder: self.inner.get_decoder().cloned(),
            stops: self.stops.clone(),
            answer_prefix: String::new(),
            answer_prefix_tokens: prefix_ids.len(),
            around_question: Default::default(),
        };
        vocabulary.answer_prefix = vocabulary.text_of(&prefix_ids);
        let sample = self.render_turns(None, &["a", PLACEHOLDER, PLACEHOLDER], true).unwrap_or_default();
        if let [_, before, after] = Vec::from_iter(sample.split(PLACEHOLDER))[..] {
            vocabulary.around_question = [before, after].map(|text| {
                vocabulary.text_of(&Vec::from_iter(self.encode(text).unwrap_or_default().iter().map(|token| token.id)))
            });
        }
        vocabulary
    }
}

impl Vocabulary {
    /// Whether the token ends the model's turn.
    pub fn is_stop(&self, token: u32) -> bool {
        self.stops.contains(&token)
    }

    /// The text of an answer's `tokens`, without special ones. A character that is not complete yet is U+FFFD.
    ///
    /// It leaves out what the chat template writes before every answer, such as Qwen3's empty thoughts. The text is
    /// empty for as long as the tokens could still become that, so more tokens only ever add to it.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let text = self.text_of(tokens);
        if self.answer_prefix.starts_with(&text) {
            return String::new();
        }
        match text.strip_prefix(&self.answer_prefix) {
            Some(answer) => answer.into(),
            None => text,
        }
    }

    /// The text that `tokens` add after the token `before`. Decoding them alone could lose a space, as some decoders
    /// drop the one that a text starts with.
    pub fn decode_after(&self, before: u32, tokens: &[u32]) -> String {
        let whole = self.text_of(&[&[before], tokens].concat());
        match whole.strip_prefix(&self.text_of(&[before])) {
            Some(added) => added.into(),
            None => self.text_of(tokens),
        }
    }

    /// The user's last turn in a `prompt`, to show which row that is. It may have more if the template marks turns only with special
    /// tokens.
    pub(crate) fn last_question(&self, prompt: &[u32]) -> String {
        let [before, after] = &self.around_question;
        let text = self.text_of(prompt);
        let text = text.strip_suffix(after).unwrap_or(&text);
        let question = match text.rsplit_once(before.as_str()) {
            Some((_, last)) if !before.trim().is_empty() => last,
            _ => text.strip_prefix(before.trim_start()).unwrap_or(text),
        };
        question.trim().into()
    }

    /// The bytes that it holds on the heap.
    pub fn bytes(&self) -> usize {
        self.spellings.capacity() + size_of::<u32>() * self.ends.capacity()
    }

    /// How many tokens the chat template writes before every answer's own text.
    pub(crate) fn answer_prefix_tokens(&self) -> usize {
        self.answer_prefix_tokens
    }

    fn text_of(&self, tokens: &[u32]) -> String {
        let spellings = tokens.iter().map(|&id| self.spelling(id)).filter(|spelling| !spelling.is_empty());
        let spellings: Vec<String> = spellings.map(String::from).collect();
        if let Some(decoder) = &self.decoder
            && let Ok(text) = decoder.decode(spellings.clone())
        {
            return text;
        }
        spellings.join(" ")
    }

    /// It is empty for a special token, and for an id that the model does not have.
    fn spelling(&self, id: u32) -> &str {
        let id = id as usize;
        let Some(&end) = self.ends.get(id) else { return "" };
        let start = if id == 0 { 0 } else { self.ends[id - 1] };
        &self.spellings[start as usize..end as usize]
    }
}
