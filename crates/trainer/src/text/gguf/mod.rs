//! A tokenizer in llama.cpp's terms. It knows two kinds of BPE, and a list of ways to split text first.

mod spacing;

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tightfit_model::GgufMetadata;

use super::class::QWEN_WORDS;
use super::{Conversation, Tokenizer};
pub(crate) use spacing::Spacing;

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

const GPT2_WORDS: &str = "ByteLevel";
/// llama.cpp's name for each splitter, by the steps that it takes.
const SPLITTERS: [(&str, &[&str]); 5] = [
    ("gpt-2", &[GPT2_WORDS]),
    ("smollm", &["Digits", GPT2_WORDS]),
    (
        "llama-bpe",
        &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    ),
    ("qwen2", &[QWEN_WORDS]),
    (
        "tekken",
        &[
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    ),
];

#[derive(Deserialize)]
struct Bpe {
    merges: Vec<(String, String)>,
    byte_fallback: bool,
    unk_token: Option<String>,
}

/// A normalizer's or a pre-tokenizer's steps.
fn steps(part: &Value) -> Vec<&Value> {
    match part.get("normalizers").or(part.get("pretokenizers")).and_then(Value::as_array) {
        Some(parts) => parts.iter().flat_map(steps).collect(),
        None => Vec::from_iter(Some(part).filter(|part| !part.is_null())),
    }
}

fn splitter_name(steps: &[&Value]) -> Result<&'static str, String> {
    let splits = steps.iter().filter(|step| step["use_regex"] != false || step["add_prefix_space"] == true);
    let described = |step: &&Value| match step["pattern"]["Regex"].as_str().or(step["type"].as_str()) {
        Some(name) if step["add_prefix_space"] != true && step["individual_digits"] != false => name.to_owned(),
        _ => step.to_string(),
    };
    let splits: Vec<String> = splits.map(described).collect();
    let known = SPLITTERS.iter().find(|(_, steps)| splits == *steps).map(|(name, _)| *name);
    known.ok_or_else(|| {
        format!("it splits text in a way that has no known name in llama.cpp: {}", splits.join(", then "))
    })
}

impl Tokenizer {
    /// Adds the vocabulary, the special tokens and, if `is_chat`, the chat template. Fails with the reason if llama.cpp
    /// would give a prompt other tokens than this does.
    pub(crate) fn describe_for_gguf(&self, metadata: &mut GgufMetadata, is_chat: bool) -> Result<Spacing, String> {
        let bpe = serde_json::to_vec(self.inner.get_model()).and_then(|text| serde_json::from_slice::<Bpe>(&text));
        let bpe = bpe.map_err(|_| "it is not a BPE tokenizer")?;
        let (normalizer, splitter) = (json!(self.inner.get_normalizer()), json!(self.inner.get_pre_tokenizer()));
        let (normalizers, splitters) = (steps(&normalizer), steps(&splitter));
        let is_byte_level = splitters.iter().any(|step| step["type"] == "ByteLevel");
        let is_known =
            |step: &&&Value| ["NFC", "Prepend"].iter().any(|name| step["type"] == *name) || step["content"] == "▁";
        if let Some(step) = normalizers.iter().find(|step| !is_known(step)) {
            return Err(format!("it changes text in a way that llama.cpp would not: {step}"));
        }

        let prepends = |step: &&Value| {
            step["type"] == "Prepend" || step["type"] == "Metaspace" && step["prepend_scheme"] != "never"
        };
        let usual = Spacing::usual(!is_byte_level && normalizers.iter().chain(&splitters).any(prepends));
        let spacing = if is_chat { self.chat_spacing(usual, is_byte_level)? } else { usual };

        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let token = |id: u32| match (added.get(&id), self.token_text(id)) {
            (_, None) => (format!("[PAD{id}]"), UNUSED),
            (_, Some(text)) if !is_byte_level && bpe.unk_token.as_ref() == Some(&text) => (text, UNKNOWN),
            (Some(token), Some(text)) if token.special => (text, CONTROL),
            (Some(_), Some(text)) => (if is_byte_level { text } else { text.replace('▁', " ") }, USER_DEFINED),
            (None, Some(text)) if bpe.byte_fallback && text.len() == 6 && text.starts_with("<0x") => (text, BYTE),
            (None, Some(text)) => (text, NORMAL),
        };
        let (tokens, types): (Vec<String>, Vec<i32>) = (0..self.vocabulary as u32).map(token).unzip();
        if is_byte_level {
            let merges: Vec<_> = bpe.merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
            metadata.add("tokenizer.ggml.model", "gpt2");
            metadata.add("tokenizer.ggml.pre", splitter_name(&splitters)?);
            metadata.add("tokenizer.ggml.merges", Vec::from_iter(merges.iter().map(String::as_str)));
        } else if bpe.byte_fallback {
            // SentencePiece merges towards the token with the best score, so a token's first merge gives its score.
            let ranks: HashMap<_, _> = bpe
                .merges
                .iter()
                .enumerate()
                .rev()
                .map(|(rank, (left, right))| (format!("{left}{right}"), rank))
                .collect();
            let score = |token: &String| -(ranks.get(token).copied().unwrap_or(bpe.merges.len()) as f32);
            metadata.add("tokenizer.ggml.model", "llama");
            metadata.add("tokenizer.ggml.pre", "default");
            metadata.add("tokenizer.ggml.scores", Vec::from_iter(tokens.iter().map(score)));
            metadata.add("tokenizer.ggml.add_space_prefix", spacing.before_every_text);
        } else {
            return Err("it neither works on bytes nor falls back to them".into());
        }
        metadata.add("tokenizer.ggml.tokens", Vec::from_iter(tokens.iter().map(String::as_str)));
        metadata.add("tokenizer.ggml.token_type", types);

        let stop = self.eos.or(self.stops.first().copied());
        let unknown = bpe.unk_token.and_then(|text| self.inner.token_to_id(&text));
        let mut others = self.stops.iter().copied().filter(|&other| Some(other) != stop);
        let start = self.start.first().copied().or(self.bos).or(stop);
        for (name, id) in
            [("bos", start), ("eos", stop), ("eot", others.next()), ("eom", others.next()), ("unknown", unknown)]
        {
            id.into_iter().for_each(|id| metadata.add(&format!("tokenizer.ggml.{name}_token_id"), id));
        }
        metadata.add("tokenizer.ggml.add_bos_token", self.start_text(is_chat).is_some());
        metadata.add("tokenizer.ggml.add_eos_token", false);
        if is_chat {
            let space = if spacing.before_prompt { "{{ ' ' }}" } else { "" };
            let source = self.template.standalone_without(&self.variables_to_unset());
            metadata.add("tokenizer.chat_template", format!("{space}{source}").as_str());
        }
        Ok(spacing)
    }

    /// The variables that llama.cpp gives every template, and that would change this one's prompt.
    fn variables_to_unset(&self) -> Vec<&'static str> {
        let given = [("enable_thinking", json!(true)), ("date_string", json!("today")), ("datetime", json!("now"))];
        let messages = Conversation::of(None, &["a"]).messages;
        let prompt = |variable| self.template.render_with(&messages, None, true, variable);
        let changing = given.iter().filter(|(name, value)| prompt(Some((name, value))) != prompt(None));
        changing.map(|(name, _)| *name).collect()
    }

    /// The start token, if every prompt begins with it, so that llama.cpp and Ollama should add it.
    pub(crate) fn start_text(&self, is_chat: bool) -> Option<String> {
        let start = self.token_text(*self.start.first()?)?;
        (!is_chat || self.render_turns(None, &["a"], true).is_ok_and(|text| text.starts_with(&start))).then_some(start)
    }
}
