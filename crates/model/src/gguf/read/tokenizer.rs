//! From a GGUF file's vocabulary to the files that describe the same tokenizer to transformers.

use std::collections::HashMap;

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::header::Vocabulary;
use crate::Error;
use crate::config::Fields;
use crate::gguf::splitters::{DIGITS, GPT2_WORDS, SPLITTERS};

// llama.cpp's types of token.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

/// A longer token is given no merges. Each of its halves would be looked up, which takes the square of its length.
const LONGEST_MERGED_TOKEN: usize = 256;

/// What `tokenizer.json` has beside its lists.
struct Steps {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    byte_fallback: bool,
    ignore_merges: bool,
    /// Whether a text starts with the start token, if the file does not say.
    adds_start: bool,
}

#[derive(Serialize)]
struct TokenizerFile<'a> {
    version: &'a str,
    added_tokens: Vec<AddedToken<'a>>,
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
    decoder: Value,
    model: Bpe<'a>,
}

#[derive(Serialize)]
struct AddedToken<'a> {
    id: usize,
    content: &'a str,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: bool,
    special: bool,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    unk_token: Option<&'a str>,
    byte_fallback: bool,
    ignore_merges: bool,
    #[serde(serialize_with = "with_ids")]
    vocab: &'a [String],
    merges: &'a [String],
}

fn with_ids<S: Serializer>(tokens: &[String], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(tokens.iter().zip(0usize..))
}

pub(super) fn files(metadata: Fields<'_>, vocabulary: &Vocabulary) -> Result<Vec<(&'static str, String)>, Error> {
    const KIND_KEY: &str = "tokenizer.ggml.model";
    if vocabulary.tokens.is_empty() {
        return Err(metadata.error("tokenizer.ggml.tokens", "is missing"));
    }
    let kind = match metadata.required(KIND_KEY, Fields::text)? {
        // Ollama's files of Gemma 4 have its merges under this name, and scores that mean nothing.
        "llama" if is_of_family(metadata, "gemma4") && !vocabulary.merges.is_empty() => "gemma4",
        kind => kind,
    };
    let adds_space = metadata.flag("tokenizer.ggml.add_space_prefix")?;
    let steps = match kind {
        "gpt2" => byte_level_steps(metadata, vocabulary)?,
        "llama" => sentencepiece_steps(adds_space.unwrap_or(vocabulary.merges.is_empty())),
        "gemma4" => sentencepiece_steps(false),
        other => {
            return Err(
                metadata.error(KIND_KEY, format!("is {other:?}, but tightfit reads only gpt2, llama and gemma4"))
            );
        }
    };
    let derived = (kind == "llama").then(|| derive_merges(vocabulary));

    // SentencePiece's tokens have fixed places, unless the file gives others.
    let [bos, eos, unknown] = [("bos", 1), ("eos", 2), ("unknown", 0)].map(|(name, usual)| {
        let id = token_id(metadata, name).or((kind == "llama").then_some(usual))?;
        Some((id, vocabulary.tokens.get(id)?.as_str()))
    });
    // llama.cpp gives Gemma 4 its start token whatever the file says.
    let adds_start = kind == "gemma4" || metadata.flag("tokenizer.ggml.add_bos_token")?.unwrap_or(steps.adds_start);
    let start = bos.filter(|_| adds_start);
    let tokenizer = TokenizerFile {
        version: "1.0",
        added_tokens: added_tokens(metadata, vocabulary)?,
        normalizer: steps.normalizer,
        pre_tokenizer: steps.pre_tokenizer,
        post_processor: start.map_or(Value::Null, post_processor),
        decoder: steps.decoder,
        model: Bpe {
            unk_token: unknown.filter(|_| steps.byte_fallback).map(|(_, text)| text),
            byte_fallback: steps.byte_fallback,
            ignore_merges: steps.ignore_merges,
            vocab: &vocabulary.tokens,
            merges: derived.as_ref().unwrap_or(&vocabulary.merges),
        },
    };

    let mut settings = Map::from_iter([("tokenizer_class".into(), json!("PreTrainedTokenizerFast"))]);
    for (name, token) in [("bos_token", bos), ("eos_token", eos)] {
        settings.extend(token.map(|(_, text)| (name.into(), text.into())));
    }
    settings.extend(chat_template(metadata, start)?.map(|template| ("chat_template".into(), template)));
    let listed = metadata.get("tokenizer.ggml.eos_token_ids").and_then(Value::as_array).into_iter().flatten();
    let others = ["eot", "eom"].into_iter().filter_map(|name| token_id(metadata, name));
    let stops: Vec<Value> =
        eos.map(|(id, _)| id).into_iter().chain(others).map(Value::from).chain(listed.cloned()).collect();
    Ok(vec![
        ("tokenizer.json", serde_json::to_string(&tokenizer).expect("its keys are strings")),
        ("tokenizer_config.json", Value::from(settings).to_string()),
        ("generation_config.json", json!({"bos_token_id": bos.map(|(id, _)| id), "eos_token_id": stops}).to_string()),
    ])
}

fn is_of_family(metadata: Fields<'_>, family: &str) -> bool {
    metadata.get("general.architecture").is_some_and(|own| own == family)
}

fn token_id(metadata: Fields<'_>, name: &str) -> Option<usize> {
    metadata.get(&format!("tokenizer.ggml.{name}_token_id"))?.as_u64()?.try_into().ok()
}

fn byte_level_steps(metadata: Fields<'_>, vocabulary: &Vocabulary) -> Result<Steps, Error> {
    const KEY: &str = "tokenizer.ggml.pre";
    // Ollama's files of Llama 3 and of Mistral 3 name no splitter.
    let is_llama3 = || vocabulary.tokens.iter().any(|token| token == "<|start_header_id|>");
    let name = match metadata.text(KEY)?.unwrap_or("default") {
        "default" if is_llama3() => "llama-bpe",
        "default" if is_of_family(metadata, "mistral3") => "tekken",
        name => name,
    };
    let Some(splitter) = SPLITTERS.iter().find(|splitter| splitter.names.contains(&name)) else {
        let known = Vec::from_iter(SPLITTERS.iter().flat_map(|splitter| splitter.names).copied()).join(", ");
        return Err(metadata.error(KEY, format!("is {name:?}, but tightfit splits text only as {known} do")));
    };
    let byte_level = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits});
    let mut steps = Vec::new();
    for &step in splitter.steps {
        match step {
            GPT2_WORDS => steps.push(byte_level(true)),
            DIGITS => steps.push(json!({"type": DIGITS, "individual_digits": true})),
            pattern => steps.extend([
                json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
                byte_level(false),
            ]),
        }
    }
    Ok(Steps {
        normalizer: Value::Null,
        pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
        decoder: byte_level(true),
        byte_fallback: false,
        ignore_merges: splitter.ignores_merges,
        // llama.cpp has both for the same splitters.
        adds_start: splitter.ignores_merges,
    })
}

/// If it `adds_space`, llama.cpp puts one before each stretch of text between special tokens.
fn sentencepiece_steps(adds_space: bool) -> Steps {
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if adds_space {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    Steps {
        normalizer: json!({"type": "Sequence", "normalizers": normalizers}),
        pre_tokenizer: Value::Null,
        decoder: json!({"type": "Sequence", "decoders": decoders}),
        byte_fallback: true,
        ignore_merges: false,
        adds_start: true,
    }
}

/// SentencePiece joins the two neighbours that make the token with the best score. So any two tokens that spell a third are
/// a merge, of that token's rank.
fn derive_merges(vocabulary: &Vocabulary) -> Vec<String> {
    let Vocabulary { tokens, scores, types, .. } = vocabulary;
    let can_merge =
        |id: usize| !tokens[id].contains(' ') && !matches!(types.get(id), Some(&(UNKNOWN | CONTROL | UNUSED)));
    let mut ids: Vec<usize> =
        (0..tokens.len()).filter(|&id| can_merge(id) && tokens[id].len() <= LONGEST_MERGED_TOKEN).collect();
    let known: HashMap<&str, usize> = ids.iter().map(|&id| (tokens[id].as_str(), id)).collect();
    let score = |id: usize| scores.get(id).copied().unwrap_or(0.0);
    ids.sort_by(|&one, &other| score(other).total_cmp(&score(one)));
    let mut merges = Vec::new();
    for token in ids.into_iter().map(|id| &tokens[id]) {
        let halves = token.char_indices().skip(1).map(|(middle, _)| token.split_at(middle));
        let mut pairs: Vec<_> =
            halves.filter_map(|(left, right)| Some((known.get(left)?, known.get(right)?, left, right))).collect();
        pairs.sort();
        merges.extend(pairs.into_iter().map(|(.., left, right)| format!("{left} {right}")));
    }
    merges
}

/// The tokens that are matched whole, before any merging.
fn added_tokens<'a>(metadata: Fields<'_>, vocabulary: &'a Vocabulary) -> Result<Vec<AddedToken<'a>>, Error> {
    // llama.cpp knows by a model's name that most of its special tokens swallow the spaces after them.
    let name = metadata.text("general.name")?.unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let typed = vocabulary.tokens.iter().zip(&vocabulary.types).enumerate();
    let added =
        typed.filter(|(_, (text, kind))| !text.is_empty() && matches!(**kind, UNKNOWN | CONTROL | USER_DEFINED));
    let describe = |(id, (text, &kind)): (usize, (&'a String, &i32))| AddedToken {
        id,
        content: text,
        single_word: false,
        lstrip: false,
        rstrip: is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&text.as_str()),
        normalized: false,
        special: kind != USER_DEFINED,
    };
    Ok(added.map(describe).collect())
}

/// The step that puts the start token before a text.
fn post_processor((id, text): (usize, &str)) -> Value {
    let start = json!({"SpecialToken": {"id": text, "type_id": 0}});
    let sequence = |name: &str| json!({"Sequence": {"id": name, "type_id": 0}});
    json!({
        "type": "TemplateProcessing",
        "single": [start, sequence("A")],
        "pair": [start, sequence("A"), start, sequence("B")],
        "special_tokens": {text: {"id": text, "ids": [id], "tokens": [text]}},
    })
}

/// The settings' `chat_template`. llama.cpp puts any `start` token before a prompt even if the template does not write it.
fn chat_template(metadata: Fields<'_>, start: Option<(usize, &str)>) -> Result<Option<Value>, Error> {
    let with_start = |template: &str| match start {
        Some((_, text)) if !template.contains("bos_token") && !template.contains(text) => {
            format!("{{{{ bos_token }}}}{template}")
        }
        _ => template.into(),
    };
    let Some(usual) = metadata.text("tokenizer.chat_template")?.map(with_start) else { return Ok(None) };
    Ok(Some(match metadata.text("tokenizer.chat_template.tool_use")?.map(with_start) {
        Some(for_tools) => json!([{"name": "default", "template": usual}, {"name": "tool_use", "template": for_tools}]),
        None => usual.into(),
    }))
}
