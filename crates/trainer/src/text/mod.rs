//! A model's tokenizer and chat template, which give the same tokens as transformers does.
//!
//! | To | See |
//! |---|---|
//! | load them from a model's folder | [`files`], [`class`], [`template`], [`stops`] |
//! | give the model more tokens | [`new_tokens`] |
//! | tokenize text | [`encoding`], [`escaping`] |
//! | make a row to train on | [`marking`], [`answer_frame`], [`thoughts`] |
//! | make a prompt, and read its answer | [`prompts`], [`vocabulary`] |
//! | let other programs do the same | [`amended_files`], [`gguf`] |
//!
//! Nothing here knows a model's family. What a template does is learnt by rendering short conversations with it, in
//! which a placeholder stands for a message.

mod amended_files;
mod answer_frame;
mod class;
mod conversation;
mod encoding;
mod escaping;
mod files;
mod gguf;
mod marking;
mod new_tokens;
mod prompting;
mod prompts;
mod stops;
mod template;
mod thoughts;
mod vocabulary;

use std::path::Path;

use serde_json::{Map, Value};
use tightfit_model::internal::{GgufModel, is_gguf};
use tokenizers::AddedToken;

use crate::Error;
pub(crate) use conversation::{ChatMessage, Conversation};
use escaping::Escaper;
pub use files::TEXT_FILES;
use files::token_text;
pub(crate) use files::{Folders, TOKENIZER_FILE, TextFiles, configured_template, normalized};
pub(crate) use gguf::Spacing;
pub use prompting::{Prompting, SpecialTokens};
pub(crate) use template::JsonStyle;
use template::Template;
pub(crate) use thoughts::{THOUGHT_END, THOUGHT_START};
pub use vocabulary::Vocabulary;

/// Stands in for a message, to show where a template puts it. It is a private-use character, which no template has.
const PLACEHOLDER: &str = "\u{E000}";

/// A token id, and whether the model is trained to produce it.
pub(crate) type MarkedToken = (u32, bool);

/// A JSON object, such as the content of a settings file.
type Object = Map<String, Value>;

/// A model's tokenizer and chat template.
#[derive(Debug)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Template,
    escaper: Escaper,
    /// The number of the model's embeddings, which token ids must stay below.
    embeddings: usize,
    /// The ids that [`Prompting::new_tokens`] added.
    added_ids: Vec<u32>,
    /// What the tokenizer puts before plain text.
    start_tokens: Vec<u32>,
    bos: Option<u32>,
    eos: Option<u32>,
    /// The token that the template ends an answer with. A base model's settings often leave it out.
    end_of_turn: Option<u32>,
    /// Every token that ends an answer, the template's own first.
    stops: Vec<u32>,
    /// `tokenizer_config.json`, with its class and its special tokens filled in.
    config: Object,
    /// `generation_config.json`, or what stands in for it.
    generation_settings: Object,
    /// The text of `tokenizer.json`, unless copying that file from the base's folder would give it.
    own_tokenizer_file: Option<String>,
    prompting: Prompting,
}

impl Tokenizer {
    /// Reads a model's folder or GGUF file. Token ids must stay below `vocabulary`, the number of the model's embeddings.
    ///
    /// # Errors
    /// If `tokenizer.json` is missing, or one of the files or the chat template is not valid.
    pub fn load(folder: &Path, vocabulary: usize) -> Result<Self, Error> {
        Self::load_with(folder, None, vocabulary, &Prompting::default())
    }

    /// Like [`load`](Self::load), with options for making prompts and with any adapter on that model. A tokenizer, a
    /// chat template or stop tokens in the adapter's folder take the place of the model's.
    ///
    /// # Errors
    /// As for [`load`](Self::load), and if `prompting` has an option that the template does not read.
    pub fn load_with(
        folder: &Path,
        adapter: Option<&Path>,
        vocabulary: usize,
        prompting: &Prompting,
    ) -> Result<Self, Error> {
        let embedded = if is_gguf(folder) { GgufModel::open(folder)?.tokenizer_files()? } else { Vec::new() };
        Self::load_from(Folders { base: folder, embedded: &embedded, adapter }, vocabulary, prompting)
    }

    pub(crate) fn load_from(folders: Folders<'_>, vocabulary: usize, prompting: &Prompting) -> Result<Self, Error> {
        let (path, _) = folders.find(TOKENIZER_FILE);
        let mut inner = folders.tokenizer()?;
        let mut own_tokenizer_file = folders.own_tokenizer_text()?;
        let mut config = folders.tokenizer_config()?;
        let generation_settings = folders.generation_settings()?;

        let unusable = |error| Error::content(&path, format!("it cannot be used: {error}"));
        inner.with_padding(None).with_truncation(None).map_err(unusable)?;
        class::apply(&mut inner, &mut config, &folders.model_config()).map_err(unusable)?;
        let added_ids = new_tokens::add(&mut inner, prompting)?;
        let vocabulary = added_ids.iter().map(|&id| id as usize + 1).fold(vocabulary, usize::max);
        if !added_ids.is_empty() {
            own_tokenizer_file = Some(inner.to_string(false).map_err(unusable)?);
        }
        let start_tokens = find_start_tokens(&inner).map_err(unusable)?;
        // Templates write their own special tokens, and post-processing would also trim the offsets that mark targets.
        inner.with_post_processor(None::<tokenizers::PostProcessorWrapper>);
        name_special_tokens(&inner, &mut config, &generation_settings);
        let id_of = |name| inner.token_to_id(token_text(&config, name)?).filter(|&id| (id as usize) < vocabulary);

        let template = Template::load(folders, &config, !start_tokens.is_empty(), prompting)?;
        let mut tokenizer = Self {
            prompting: Prompting { date: template.date().or(prompting.date.clone()), ..prompting.clone() },
            template,
            escaper: Escaper::default(),
            embeddings: vocabulary,
            added_ids,
            start_tokens,
            bos: id_of("bos_token"),
            eos: id_of("eos_token"),
            end_of_turn: None,
            stops: Vec::new(),
            inner,
            config,
            generation_settings,
            own_tokenizer_file,
        };
        // Each of these is found by using the tokenizer, and depends on the one before it.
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

    /// The token with this id, if it is one that is matched whole before any merging, as special tokens are.
    fn added_token(&self, id: u32) -> Option<&AddedToken> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id)
    }

    fn is_added(&self, id: u32) -> bool {
        self.added_token(id).is_some()
    }

    /// A token as it is spelled. The library alone would give an added token's normalized form.
    fn token_text(&self, id: u32) -> Option<String> {
        match self.added_token(id) {
            Some(token) => Some(token.content.clone()),
            None => self.inner.id_to_token(id),
        }
    }
}

/// What the tokenizer puts before plain text.
fn find_start_tokens(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<Vec<u32>> {
    let framed = tokenizer.encode("a", true)?;
    let added = framed.get_special_tokens_mask().iter().take_while(|&&is_added| is_added == 1).count();
    Ok(framed.get_ids()[..added].into())
}

/// Fills in the start and stop tokens of `config` if it has no stop token. Old tokenizers leave those to their Python
/// class, and only the generation settings have their ids.
fn name_special_tokens(tokenizer: &tokenizers::Tokenizer, config: &mut Object, generation_settings: &Object) {
    if config.contains_key("eos_token") {
        return;
    }
    for name in ["bos_token", "eos_token"] {
        let Some(ids) = generation_settings.get(&format!("{name}_id")) else { continue };
        // There may be one id, or a list of them.
        let first_id = ids.get(0).unwrap_or(ids);
        if let Some(id) = first_id.as_u64().and_then(|id| u32::try_from(id).ok())
            && let Some(text) = tokenizer.id_to_token(id)
        {
            config.entry(name).or_insert(text.into());
        }
    }
}
