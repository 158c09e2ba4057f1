//! What transformers 5 makes of `tokenizer.json`. Some of its classes take only the vocabulary from that file and split
//! text in their own way, and all add the tokens that the settings name. An adapter has to be trained on the ids that
//! it will be given there.

use serde_json::{Map, Value};
use tokenizers::normalizers::{NFC, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Result, SplitDelimiterBehavior,
    Tokenizer,
};

use super::files::ADDED_TOKENS_FIELD;

const CLASS_FIELD: &str = "tokenizer_class";
/// The class that uses the file as it is, by the name that transformers 4 and 5 both know.
const GENERIC: &str = "PreTrainedTokenizerFast";
const GPT2: &str = "GPT2Tokenizer";
const LLAMA: &str = "LlamaTokenizer";
const QWEN: &str = "Qwen2Tokenizer";
const GEMMA: &str = "GemmaTokenizer";

/// How Qwen's tokenizers split text into words.
pub(super) const QWEN_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

type Object = Map<String, Value>;

/// Changes the tokenizer as transformers would, and names in `config` the class that it would choose.
pub(super) fn apply(tokenizer: &mut Tokenizer, config: &mut Object, model_config: &Object) -> Result<()> {
    let is_byte_level = matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_)));
    let declared = config.get(CLASS_FIELD).or(model_config.get(CLASS_FIELD)).and_then(Value::as_str);
    let model_type = model_config.get("model_type").and_then(Value::as_str).unwrap_or_default();
    let class = choose(declared, model_type, is_byte_level).to_owned();
    if matches!(tokenizer.get_model(), ModelWrapper::BPE(_)) {
        split_as(class.trim_end_matches("Fast"), tokenizer, config)?;
    }
    config.insert(CLASS_FIELD.into(), class.into());
    add_tokens(tokenizer, config)
}

/// The class that `AutoTokenizer` takes for a model's folder.
fn choose<'a>(declared: Option<&'a str>, model_type: &str, is_byte_level: bool) -> &'a str {
    match (model_type, declared) {
        ("qwen2", _) => QWEN,
        ("mistral", _) => GENERIC,
        (_, Some(class)) if class.starts_with(LLAMA) && is_byte_level => GENERIC,
        (_, Some(class)) => class,
        ("gpt2", None) => GPT2,
        ("qwen3", None) => QWEN,
        ("gemma3" | "gemma3_text", None) => GEMMA,
        (_, None) => GENERIC,
    }
}

fn split_as(class: &str, tokenizer: &mut Tokenizer, config: &Object) -> Result<()> {
    let flag = |name| config.get(name).and_then(Value::as_bool);
    let bytes = |splits_words| ByteLevel::new(flag("add_prefix_space") == Some(true), true, splits_words);
    let (normalizer, splitter): (Option<NormalizerWrapper>, PreTokenizerWrapper) = match class {
        GPT2 => (None, bytes(true).into()),
        QWEN => {
            let words = Split::new(SplitPattern::Regex(QWEN_WORDS.into()), SplitDelimiterBehavior::Isolated, false)?;
            (Some(NFC.into()), Sequence::new(vec![words.into(), bytes(false).into()]).into())
        }
        LLAMA => {
            let prepend = match (flag("add_prefix_space"), flag("legacy")) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            (None, Metaspace::new('▁', prepend, false).into())
        }
        GEMMA => {
            let words = Split::new(" ", SplitDelimiterBehavior::MergedWithPrevious, false)?;
            (Some(Replace::new(" ", "▁")?.into()), words.into())
        }
        _ => return Ok(()),
    };
    tokenizer.with_pre_tokenizer(Some(splitter)).with_normalizer(normalizer).map(drop)
}

/// A token as the settings have it: its text, or an object with its text and its flags.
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

fn add_tokens(tokenizer: &mut Tokenizer, config: &Object) -> Result<()> {
    let named = named_tokens(config);
    let is_named = |token: &AddedToken| named.iter().any(|other| other.content == token.content);
    let mut listed = Vec::new();
    for (id, value) in config.get(ADDED_TOKENS_FIELD).and_then(Value::as_object).into_iter().flatten() {
        let id: u32 = id.parse().map_err(|_| format!("its settings give an added token the id {id:?}"))?;
        let token = added_token(value, false).ok_or_else(|| format!("its settings have no text for token {id}"))?;
        // A bare text comes from the oldest layout, and yields to the flags in the tokenizer's file.
        if value.is_string() && tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content) {
            continue;
        }
        listed.extend(added_token(value, is_named(&token)).map(|token| (id, token)));
    }
    // New tokens get the next ids, in this order.
    listed.sort_by_key(|(id, _)| *id);
    tokenizer.add_tokens(listed.into_iter().map(|(_, token)| token))?;

    let added = tokenizer.get_added_vocabulary().get_vocab();
    let missing: Vec<_> = named.into_iter().filter(|token| !added.contains_key(&token.content)).collect();
    tokenizer.add_tokens(missing).map(drop)
}
