//! For some tokenizer classes, transformers 5 takes only the vocabulary from `tokenizer.json` and splits text in the
//! class's own way. An adapter has to be trained on the ids that it will be given there.

use serde_json::{Map, Value};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{DecoderWrapper, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

pub(super) fn split_as_class(tokenizer: &mut Tokenizer, config: &Map<String, Value>) -> tokenizers::Result<()> {
    let flag = |name| config.get(name).and_then(Value::as_bool);
    let class = config.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
    let is_byte_level = matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_)));
    let splitter: PreTokenizerWrapper = match (class.trim_end_matches("Fast"), tokenizer.get_model()) {
        ("GPT2Tokenizer", ModelWrapper::BPE(_)) => {
            ByteLevel::new(flag("add_prefix_space") == Some(true), true, true).into()
        }
        ("LlamaTokenizer", ModelWrapper::BPE(_)) if !is_byte_level => {
            let prepend = match (flag("add_prefix_space"), flag("legacy")) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            Metaspace::new('▁', prepend, false).into()
        }
        _ => return Ok(()),
    };
    tokenizer.with_pre_tokenizer(Some(splitter)).with_normalizer(None::<NormalizerWrapper>).map(drop)
}
