//! From messages to tokens, with the assistant's tokens marked.

mod class;
mod gguf;
mod json;
mod marking;
mod prompting;
mod prompts;
mod template;
mod vocabulary;

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value};

use crate::Error;
pub use prompting::{Prompting, SpecialTokens};
use template::{Template, token_text};
pub use vocabulary::Vocabulary;

const TOKENIZER_FILE: &str = "tokenizer.json";
const CONFIG_FILE: &str = "tokenizer_config.json";
const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
const GENERATION_FILE: &str = "generation_config.json";

/// The files of a model's folder that [`Tokenizer::load`] reads. Only the first is required.
pub const TEXT_FILES: &[&str] = &[TOKENIZER_FILE, CONFIG_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE, GENERATION_FILE];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Message {
    pub role: &'static str,
    pub content: String,
    /// Tool calls, and other fields that a template may read.
    pub more: Map<String, Value>,
    /// Whether the model learns it, if it is the assistant's.
    pub is_trained: bool,
}

impl Message {
    pub fn new(role: &'static str, content: String) -> Self {
        Self { role, content, more: Map::new(), is_trained: true }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Conversation {
    pub messages: Vec<Message>,
    /// The tools that the assistant may call.
    pub tools: Option<Value>,
}

/// A token id, and whether the model is trained to produce it.
pub(crate) type Marked = (u32, bool);

/// A model's tokenizer and chat template.
#[derive(Debug)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Template,
    vocabulary: usize,
    /// What the tokenizer puts before plain text, and the stop token.
    frame: (Vec<u32>, Option<u32>),
    bos: Option<u32>,
    /// The characters that special tokens start with, and those tokens.
    special: (Vec<char>, Vec<String>),
    /// Every token that ends an answer, the template's own first.
    stops: Vec<u32>,
    generation_settings: Map<String, Value>,
    prompting: Prompting,
}

impl Tokenizer {
    /// Reads a model's folder. Token ids must stay below `vocabulary`, the number of the model's embeddings.
    pub fn load(folder: &Path, vocabulary: usize) -> Result<Self, Error> {
        Self::load_with(folder, None, vocabulary, &Prompting::default())
    }

    /// The same for an adapter on that model, whose folder may have a chat template of its own.
    pub fn load_with(
        folder: &Path,
        _adapter: Option<&Path>,
        vocabulary: usize,
        prompting: &Prompting,
    ) -> Result<Self, Error> {
        let path = folder.join(TOKENIZER_FILE);
        if !path.exists() {
            let advice = "it is missing. Load the tokenizer with transformers and call `save_pretrained` to make it";
            return Err(Error::content(&path, advice));
        }
        let mut inner: tokenizers::Tokenizer = tightfit_store::read_json(&path)?;
        let mut config = Map::new();
        for path in [SPECIAL_TOKENS_FILE, CONFIG_FILE].map(|name| folder.join(name)).iter().filter(|path| path.exists())
        {
            config.extend(
                tightfit_store::read_json::<Map<String, Value>>(path)?
                    .into_iter()
                    .filter(|(_, value)| !value.is_null()),
            );
        }
        let unusable = |error| Error::content(&path, format!("it cannot be used: {error}"));
        inner.with_padding(None).with_truncation(None).map_err(unusable)?;
        class::split_as_class(&mut inner, &config).map_err(unusable)?;
        let framed = inner.encode("a", true).map_err(unusable)?;
        let added = framed.get_ids().iter().zip(framed.get_special_tokens_mask()).take_while(|(_, added)| **added == 1);
        let start: Vec<u32> = added.map(|(id, _)| *id).collect();
        // Templates write their own special tokens, and post-processing would also trim the offsets that mark targets.
        inner.with_post_processor(None::<tokenizers::PostProcessorWrapper>);

        // Old tokenizers leave their special tokens to their Python class, and only the model's settings name them.
        let generation_settings = prompts::generation_settings(folder)?;
        for name in ["bos_token", "eos_token"] {
            let id = generation_settings.get(&format!("{name}_id")).and_then(|id| id.get(0).unwrap_or(id).as_u64());
            if let Some(text) =
                id.and_then(|id| inner.id_to_token(id.try_into().ok()?)).filter(|_| !config.contains_key("eos_token"))
            {
                config.entry(name).or_insert(text.into());
            }
        }
        let [bos, stop] = ["bos_token", "eos_token"].map(|name| inner.token_to_id(token_text(&config, name)?));
        let special =
            inner.get_added_tokens_decoder().into_values().filter(|token| token.special && !token.content.is_empty());
        let tokens: BTreeSet<String> = special.map(|token| token.content).collect();
        let starts: BTreeSet<char> = tokens.iter().filter_map(|token| token.chars().next()).collect();
        let special = (Vec::from_iter(starts), Vec::from_iter(tokens));
        let template = Template::load(folder, &config, !start.is_empty())?;
        let tokenizer = Self {
            template,
            inner,
            vocabulary,
            frame: (start, stop),
            bos,
            special,
            stops: Vec::new(),
            generation_settings,
            prompting: prompting.clone(),
        };
        Ok(Self { stops: tokenizer.find_stops(), ..tokenizer })
    }

    /// How it makes prompts, with every choice made.
    pub fn prompting(&self) -> &Prompting {
        &self.prompting
    }

    /// Whether the model has no chat template, so that conversations take tightfit's plain format.
    pub fn uses_plain_format(&self) -> bool {
        self.template.is_plain
    }

    /// Each token of `text`, with the byte at which it ends.
    pub(crate) fn encode(&self, text: &str) -> Result<Vec<(u32, usize)>, String> {
        let encoding = self.inner.encode(text, false).map_err(|error| format!("it cannot be tokenized: {error}"))?;
        if let Some(at) = encoding.get_ids().iter().position(|&id| id as usize >= self.vocabulary) {
            let (token, id) = (&encoding.get_tokens()[at], encoding.get_ids()[at]);
            return Err(format!(
                "it has the token {token:?}, whose id {id} is beyond the model's {} embeddings",
                self.vocabulary
            ));
        }
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(|(&id, &(_, end))| (id, end)).collect())
    }

    /// A document, all of it trained, ending in the stop token.
    pub(crate) fn encode_document(&self, text: &str) -> Result<Vec<Marked>, String> {
        let ids =
            self.frame.0.iter().copied().chain(self.encode(text)?.into_iter().map(|(id, _)| id)).chain(self.frame.1);
        Ok(ids.map(|id| (id, true)).collect())
    }

    /// A special token that `text` spells.
    pub(crate) fn special_token_in(&self, text: &str) -> Option<String> {
        let (starts, tokens) = &self.special;
        let mut candidates = text.match_indices(&starts[..]).map(|(at, _)| &text[at..]);
        candidates.find_map(|rest| tokens.iter().find(|token| rest.starts_with(*token))).cloned()
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        self.inner.decode(tokens, false).unwrap_or_default()
    }
}
