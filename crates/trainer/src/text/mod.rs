//! From messages to tokens, with the assistant's tokens marked.

mod class;
mod encoding;
mod escaping;
mod files;
mod gguf;
mod json;
mod marking;
mod output;
mod prompting;
mod prompts;
mod template;
mod thoughts;
mod vocabulary;

use std::path::Path;

use serde_json::{Map, Value};

use crate::Error;
use escaping::Escaper;
pub use files::TEXT_FILES;
use files::{Folders, token_text};
pub(crate) use gguf::Spacing;
pub(crate) use json::Style as JsonStyle;
pub use prompting::{Prompting, SpecialTokens};
use template::Template;
pub(crate) use thoughts::{THOUGHT_END, THOUGHT_START};
pub use vocabulary::Vocabulary;

/// Stands in for a message, to show where a template puts it.
const MARK: &str = "\u{E000}";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ChatMessage {
    pub role: &'static str,
    pub content: String,
    /// Tool calls, and other fields that a template may read.
    pub more: Map<String, Value>,
    /// Whether the model learns it, if it is the assistant's.
    pub is_trained: bool,
}

impl ChatMessage {
    pub fn new(role: &'static str, content: String) -> Self {
        Self { role, content, more: Map::new(), is_trained: true }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Conversation {
    pub messages: Vec<ChatMessage>,
    /// The tools that the assistant may call.
    pub tools: Option<Value>,
}

impl Conversation {
    /// `turns` are the user's and the assistant's in turn.
    fn of(system: Option<&str>, turns: &[&str]) -> Self {
        let turns = ["user", "assistant"].into_iter().cycle().zip(turns.iter().copied());
        let all = system.map(|content| ("system", content)).into_iter().chain(turns);
        Self { messages: all.map(|(role, content)| ChatMessage::new(role, content.into())).collect(), tools: None }
    }
}

/// A token id, and whether the model is trained to produce it.
pub(crate) type Marked = (u32, bool);

/// A model's tokenizer and chat template.
#[derive(Debug)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Template,
    escaper: Escaper,
    /// The number of the model's embeddings.
    vocabulary: usize,
    /// What the tokenizer puts before plain text.
    start: Vec<u32>,
    bos: Option<u32>,
    eos: Option<u32>,
    /// The token that the template ends an answer with. A base model's settings often leave it out.
    end_of_turn: Option<u32>,
    /// Every token that ends an answer, the template's own first.
    stops: Vec<u32>,
    /// `tokenizer_config.json`, with its class and its special tokens settled.
    config: Map<String, Value>,
    generation_settings: Map<String, Value>,
    /// The text of an adapter's `tokenizer.json`, if that is not the base's.
    own_file: Option<String>,
    prompting: Prompting,
}

impl Tokenizer {
    /// Reads a model's folder. Token ids must stay below `vocabulary`, the number of the model's embeddings.
    ///
    /// # Errors
    /// If `tokenizer.json` is missing, or one of the files or the chat template is not valid.
    pub fn load(folder: &Path, vocabulary: usize) -> Result<Self, Error> {
        Self::load_with(folder, None, vocabulary, &Prompting::default())
    }

    /// The same for an adapter on that model. A tokenizer, a chat template or stop tokens in the adapter's folder take
    /// the place of the model's.
    ///
    /// # Errors
    /// As for [`load`](Self::load), and if `prompting` has an option that the template does not read.
    pub fn load_with(
        folder: &Path,
        adapter: Option<&Path>,
        vocabulary: usize,
        prompting: &Prompting,
    ) -> Result<Self, Error> {
        let folders = Folders { base: folder, adapter };
        let path = folders.tokenizer_file()?;
        let own_file = folders.own_tokenizer_text()?;
        let mut inner: tokenizers::Tokenizer = tightfit_store::read_json(&path)?;
        let mut config = folders.tokenizer_config()?;
        let generation_settings = folders.generation_settings()?;

        let unusable = |error| Error::content(&path, format!("it cannot be used: {error}"));
        inner.with_padding(None).with_truncation(None).map_err(unusable)?;
        class::apply(&mut inner, &mut config, &folders.model_config()).map_err(unusable)?;
        let start = start_tokens(&inner).map_err(unusable)?;
        // Templates write their own special tokens, and post-processing would also trim the offsets that mark targets.
        inner.with_post_processor(None::<tokenizers::PostProcessorWrapper>);
        name_special_tokens(&inner, &mut config, &generation_settings);
        let id_of = |name| inner.token_to_id(token_text(&config, name)?).filter(|&id| (id as usize) < vocabulary);

        let template = Template::load(folders, &config, !start.is_empty(), prompting)?;
        let mut tokenizer = Self {
            prompting: Prompting { date: template.date().or(prompting.date.clone()), ..prompting.clone() },
            template,
            escaper: Escaper::default(),
            vocabulary,
            start,
            bos: id_of("bos_token"),
            eos: id_of("eos_token"),
            end_of_turn: None,
            stops: Vec::new(),
            inner,
            config,
            generation_settings,
            own_file,
        };
        tokenizer.end_of_turn = tokenizer.find_end_of_turn();
        tokenizer.stops = tokenizer.find_stops();
        tokenizer.escaper = Escaper::new(tokenizer.control_tokens()).map_err(|error| unusable(error.into()))?;
        Ok(tokenizer)
    }

    /// How it makes prompts, with every choice made. The date is set if the template shows it.
    pub fn prompting(&self) -> &Prompting {
        &self.prompting
    }

    /// Whether the model has no chat template, so that conversations take tightfit's plain format.
    pub fn uses_plain_format(&self) -> bool {
        self.template.is_plain
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        self.inner.decode(tokens, false).unwrap_or_default()
    }
}

/// What the tokenizer puts before plain text.
fn start_tokens(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<Vec<u32>> {
    let framed = tokenizer.encode("a", true)?;
    let added = framed.get_special_tokens_mask().iter().take_while(|&&is_added| is_added == 1).count();
    Ok(framed.get_ids()[..added].into())
}

/// Old tokenizers leave their special tokens to their Python class, and only the model's settings name them.
fn name_special_tokens(
    tokenizer: &tokenizers::Tokenizer,
    config: &mut Map<String, Value>,
    generation_settings: &Map<String, Value>,
) {
    if config.contains_key("eos_token") {
        return;
    }
    for name in ["bos_token", "eos_token"] {
        let id = generation_settings.get(&format!("{name}_id")).and_then(|id| id.get(0).unwrap_or(id).as_u64());
        if let Some(text) = id.and_then(|id| tokenizer.id_to_token(id.try_into().ok()?)) {
            config.entry(name).or_insert(text.into());
        }
    }
}
