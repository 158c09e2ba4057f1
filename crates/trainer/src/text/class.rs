//! Changes a tokenizer as transformers 5 does when it loads one.
//!
//! Some of its tokenizer classes take only the vocabulary from `tokenizer.json`, and split text in their own way. All
//! of them add the tokens that `tokenizer_config.json` names. An adapter has to be trained on the ids that it will be
//! given there.

use serde_json::Value;
use tightfit_model::internal::{QWEN_WORDS, QWEN3_5_WORDS};
use tokenizers::normalizers::{NFC, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, Result, SplitDelimiterBehavior, Tokenizer,
};

use super::Object;
use super::files::ADDED_TOKENS_FIELD;

const CLASS_FIELD: &str = "tokenizer_class";
/// The class that uses the file as it is, by the name that transformers 4 and 5 both know.
const GENERIC_CLASS: &str = "PreTrainedTokenizerFast";
const GPT2_CLASS: &str = "GPT2Tokenizer";
const LLAMA_CLASS: &str = "LlamaTokenizer";
const QWEN_CLASS: &str = "Qwen2Tokenizer";
const QWEN3_5_CLASS: &str = "Qwen3_5Tokenizer";
const GEMMA_CLASS: &str = "GemmaTokenizer";

/// Changes the tokenizer as transformers would, and names in `config` the class that it would choose.
pub fn apply(tokenizer: &mut Tokenizer, config: &mut Object, model_config: &Object) -> Result<()> {
    let is_byte_level = matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_)));
    let declared = config.get(CLASS_FIELD).or(model_config.get(CLASS_FIELD)).and_then(Value::as_str);
    let model_type = model_config.get("model_type").and_then(Value::as_str).unwrap_or_default();
    let class = choose_class(declared, model_type, is_byte_level).to_owned();
    if matches!(tokenizer.get_model(), ModelWrapper::BPE(_)) {
        split_like_class(class.trim_end_matches("Fast"), tokenizer, config)?;
    }
    config.insert(CLASS_FIELD.into(), class.into());
    add_tokens(tokenizer, config)
}

/// The class that `AutoTokenizer` takes for a model's folder.
fn choose_class<'a>(declared: Option<&'a str>, model_type: &str, is_byte_level: bool) -> &'a str {
    match (model_type, declared) {
        ("qwen2", _) => QWEN_CLASS,
        ("qwen3_5", _) => QWEN3_5_CLASS,
        ("mistral" | "mixtral" | "mistral3" | "ministral3" | "granite" | "olmo2" | "olmo3" | "phi3", _) => {
            GENERIC_CLASS
        }
        (_, Some(class)) if class.starts_with(LLAMA_CLASS) && is_byte_level => GENERIC_CLASS,
        (_, Some(class)) => class,
        ("gpt2", None) => GPT2_CLASS,
        ("qwen3" | "qwen3_moe", None) => QWEN_CLASS,
        ("qwen3_5_text", None) => QWEN3_5_CLASS,
        (family, None) if family.starts_with("gemma") => GEMMA_CLASS,
        (_, None) => GENERIC_CLASS,
    }
}

/// Gives the tokenizer the normalizer and the pre-tokenizer of its class, if that class has its own.
fn split_like_class(class: &str, tokenizer: &mut Tokenizer, config: &Object) -> Result<()> {
    let flag = |name| config.get(name).and_then(Value::as_bool);
    let byte_level = |splits_words| ByteLevel::new(flag("add_prefix_space") == Some(true), true, splits_words);
    let mut normalizer: Option<NormalizerWrapper> = None;
    match class {
        GPT2_CLASS => {
            tokenizer.with_pre_tokenizer(Some(byte_level(true)));
        }
        QWEN_CLASS | QWEN3_5_CLASS => {
            let pattern = if class == QWEN_CLASS { QWEN_WORDS } else { QWEN3_5_WORDS };
            normalizer = Some(NFC.into());
            let words = Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false)?;
            tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), byte_level(false).into()])));
        }
        LLAMA_CLASS => {
            let prepend = match (flag("add_prefix_space"), flag("legacy")) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', prepend, false)));
        }
        GEMMA_CLASS => {
            normalizer = Some(Replace::new(" ", "▁")?.into());
            tokenizer.with_pre_tokenizer(Some(Split::new(" ", SplitDelimiterBehavior::MergedWithPrevious, false)?));
        }
        _ => return Ok(()),
    }
    tokenizer.with_normalizer(normalizer)?;
    Ok(())
}

/// Reads a token from the settings, which have its text, or an object with its text and its flags.
fn added_token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |name: &str| value.get(name).and_then(Value::as_bool);
    let special = is_special || flag("special") == Some(true);
    Some(AddedToken {
        content: value.as_str().or_else(|| value.get("content")?.as_str())?.into(),
        single_word: flag("single_word") == Some(true),
        lstrip: flag("lstrip") == Some(true),
        rstrip: flag("rstrip") == Some(true),
        normalized: flag("normalized").unwrap_or(!special),
        special,
    })
}

/// The tokens that the settings give a role, such as `eos_token`, or list as special.
fn named_tokens(config: &Object) -> Vec<AddedToken> {
    let mut values = Vec::new();
    for (name, value) in config {
        match value {
            _ if name.ends_with("_token") => values.push(value),
            Value::Array(list) if name.ends_with("_special_tokens") => values.extend(list),
            Value::Object(named) if name.ends_with("_special_tokens") => values.extend(named.values()),
            _ => {}
        }
    }
    values.into_iter().filter_map(|value| added_token(value, true)).collect()
}

/// Adds the tokens that the settings list by their ids, and then any that they only name.
fn add_tokens(tokenizer: &mut Tokenizer, config: &Object) -> Result<()> {
    let named = named_tokens(config);
    let mut listed = Vec::new();
    for (id, value) in config.get(ADDED_TOKENS_FIELD).and_then(Value::as_object).into_iter().flatten() {
        let id: u32 = id.parse().map_err(|_| format!("its settings give an added token the id {id:?}"))?;
        let token = added_token(value, false).ok_or_else(|| format!("its settings have no text for token {id}"))?;
        // A bare text comes from the oldest layout, and yields to the flags in the tokenizer's file.
        if value.is_string() && tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content) {
            continue;
        }
        // A token that has a role is special, whatever its own flag says.
        let is_named = named.iter().any(|other| other.content == token.content);
        if let Some(token) = added_token(value, is_named) {
            listed.push((id, token));
        }
    }
    // New tokens get the next ids, in the order in which they are added.
    listed.sort_by_key(|(id, _)| *id);
    tokenizer.add_tokens(listed.into_iter().map(|(_, token)| token))?;

    let added = tokenizer.get_added_vocabulary().get_vocab();
    let missing: Vec<_> = named.into_iter().filter(|token| !added.contains_key(&token.content)).collect();
    tokenizer.add_tokens(missing)?;
    Ok(())
}
