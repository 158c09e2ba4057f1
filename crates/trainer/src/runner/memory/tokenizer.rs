//! What loading a tokenizer takes at its peak, found without loading it.
//!
//! The `tokenizers` crate holds the whole of `tokenizer.json` as a tree, several times over, before it builds its
//! tables. The costs here are the most that was measured on Linux with glibc, on files of 30,000 to 460,000 tokens.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};

use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use tightfit_planner::Outline;

use crate::text::{Folders, TOKENIZER_FILE};

/// The code that first runs, the compiled regular expressions and the chat template.
const FIXED_BYTES: usize = 8 << 20;
/// An entry of the vocabulary, when the hash tables have just doubled.
const TOKEN_BYTES: usize = 295;
/// A merge that is written as `"a b"`.
const MERGE_BYTES: usize = 175;
/// The same in a file that does not name its model's type, and so is copied while each type is tried.
const UNTYPED_MERGE_BYTES: usize = 240;
/// A merge that is written as `["a", "b"]`.
const PAIR_BYTES: usize = 735;
/// An added token, which `tokenizer_config.json` describes again.
const ADDED_TOKEN_BYTES: usize = 1700;
/// A state of the automaton that finds added tokens, of which each of their bytes may need one.
const STATE_BYTES: usize = 36;
/// A node of a Unigram model's trie, of which each byte of a token may need one.
const NODE_BYTES: usize = 340;
/// The list that a Unigram model's token and its score are in.
const SCORE_BYTES: usize = 135;
/// Without the file: enough for each token to have 2.5 merges, written as pairs in an indented file. Those of Llama,
/// Mistral, Qwen and Gemma have from 1 to 2.3.
const BOUND_BYTES_PER_TOKEN: usize = 2300;

/// From the tokenizer in `folders` if there is one that can be read, and otherwise a bound from the model's vocabulary.
pub fn loading_bytes(folders: Option<Folders<'_>>, model: &Outline) -> usize {
    let Some(sizes) = model.dimensions() else { return 0 };
    let counted = folders.and_then(|folders| match folders.find(TOKENIZER_FILE) {
        (_, Some(text)) => count(text.as_bytes(), text.len()),
        (path, None) => count(BufReader::new(File::open(&path).ok()?), path.metadata().ok()?.len().try_into().ok()?),
    });
    FIXED_BYTES + counted.unwrap_or(sizes.vocabulary * BOUND_BYTES_PER_TOKEN)
}

fn count(mut reader: impl BufRead, file_bytes: usize) -> Option<usize> {
    const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();
    if reader.fill_buf().ok()?.starts_with(BYTE_ORDER_MARK) {
        reader.consume(BYTE_ORDER_MARK.len());
    }
    let TokenizerFile { added_tokens, model: Model { kind, vocab, merges } } = serde_json::from_reader(reader).ok()?;

    let merge_bytes = match (merges.has_lists, kind) {
        (true, _) => PAIR_BYTES,
        (false, Some(_)) => MERGE_BYTES,
        (false, None) => UNTYPED_MERGE_BYTES,
    };
    let tables = TOKEN_BYTES * vocab.entries + merge_bytes * merges.entries + vocab.text_bytes + merges.text_bytes;
    // Only Unigram lists its tokens, each with its score.
    let trie = if vocab.has_lists { NODE_BYTES * vocab.text_bytes + SCORE_BYTES * vocab.entries } else { 0 };
    let added = added_tokens.iter().map(|token| ADDED_TOKEN_BYTES + STATE_BYTES * token.content.text_bytes);
    Some(file_bytes + tables + trie + added.sum::<usize>())
}

#[derive(Deserialize)]
struct TokenizerFile {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    model: Model,
}

#[derive(Deserialize)]
struct AddedToken {
    content: Size,
}

#[derive(Deserialize)]
struct Model {
    #[serde(rename = "type")]
    kind: Option<IgnoredAny>,
    vocab: Size,
    #[serde(default)]
    merges: Size,
}

/// How large a JSON value is. Reading it keeps none of the value.
#[derive(Default)]
struct Size {
    /// Those of a list or an object.
    entries: usize,
    /// In all the strings and keys within it.
    text_bytes: usize,
    is_list: bool,
    /// Whether any entry is a list.
    has_lists: bool,
}

impl Size {
    fn add(&mut self, entry: Self) {
        self.entries += 1;
        self.text_bytes += entry.text_bytes;
        self.has_lists |= entry.is_list;
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Size {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tokens, with their ids or scores")
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self { text_bytes: text.len(), ..self })
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(entry) = list.next_element()? {
            self.add(entry);
        }
        Ok(Self { is_list: true, ..self })
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<Self, A::Error> {
        while let Some((key, IgnoredAny)) = object.next_entry()? {
            self.add(key);
        }
        Ok(self)
    }
}
