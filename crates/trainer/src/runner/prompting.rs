//! How a job makes prompts, once any chat template that its options name has been read.

use std::io::Read;
use std::path::Path;

use regex_lite::Regex;
use serde_json::Value;
use tightfit_model::internal::is_gguf;
use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use super::context::Context;
use super::model::ModelSource;
use crate::options::PromptingOptions;
use crate::text::{Folders, configured_template, normalized};
use crate::{Error, Prompting, Record};

/// A `tokenizer_config.json` with a very long list of tokens has a few megabytes.
const MOST_BYTES: u64 = 16 << 20;

/// A chat template, with the special tokens that it spells.
struct ChatTemplate {
    source: String,
    tokens: Vec<String>,
}

impl Context<'_> {
    /// What `options` set, and otherwise what training recorded.
    pub fn prompting(&self, options: &PromptingOptions, record: Option<&Record>) -> Result<Prompting, Error> {
        let recorded = record.map(|record| record.prompting.clone()).unwrap_or_default();
        // Only training can give the model a token that it lacks.
        Ok(Prompting { new_tokens: Vec::new(), ..self.prompting_for_training(options, recorded)? })
    }

    /// What `options` set, and otherwise what `earlier` has. The tokens of a given template are new ones where they are missing.
    pub fn prompting_for_training(&self, options: &PromptingOptions, earlier: Prompting) -> Result<Prompting, Error> {
        let mut prompting = options.applied_to(earlier);
        if let Some(name) = &options.chat_template {
            let path = Path::new(name);
            let is_named_so = path.extension().is_some_and(|ending| ending == "jinja" || ending == "json");
            let is_own_file = (path.exists() || is_named_so) && !path.is_dir() && !is_gguf(path);
            let template = if is_own_file { read_file(path)? } else { self.template_of_model(name)? };
            prompting.chat_template = Some(template.source);
            prompting.new_tokens = template.tokens;
        }
        Ok(prompting)
    }

    fn template_of_model(&self, name: &str) -> Result<ChatTemplate, Error> {
        let refuse = |problem| {
            Error::ModelSource(message!(
                "{} must name a file or a model, but {}",
                Setting::named("chat_template"),
                problem
            ))
        };
        let model = ModelSource::resolve(name, None, self.hub).map_err(|cause| refuse(cause.message()))?;
        let embedded = model.text_files()?;
        let folders = Folders { base: model.path()?, embedded: &embedded, adapter: None };
        let Some((source, _)) = folders.template()? else {
            return Err(Error::ModelSource(message!("{name} has no chat template. Name its Instruct version")));
        };
        let mut tokens = folders.added_tokens()?;
        tokens.retain(|token| !token.trim().is_empty() && source.contains(token));
        Ok(ChatTemplate { source, tokens })
    }
}

/// Reads a Jinja file, or JSON settings that have a template. Its special tokens are those spelled like `<|im_end|>`.
fn read_file(path: &Path) -> Result<ChatTemplate, Error> {
    let file = std::fs::File::open(path).map_err(tightfit_store::Error::reading(path))?;
    let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file.take(MOST_BYTES));
    let mut text = String::new();
    decoder.read_to_string(&mut text).map_err(|error| Error::content(path, format!("save it as UTF-8: {error}")))?;

    let is_json = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    let source = match serde_json::from_str::<Value>(&text) {
        Ok(settings) => configured_template(&settings["chat_template"])
            .ok_or_else(|| Error::content(path, "it has no `chat_template`"))?,
        Err(error) if is_json => return Err(Error::content(path, format!("it is not valid JSON: {error}"))),
        Err(_) => normalized(&text),
    };
    if !source.contains("messages") {
        return Err(Error::content(path, "it is no chat template, as it never reads `messages`"));
    }
    let spelling = Regex::new(r"<\|\w+\|?>|<\w+\|>|<｜[^｜\s]+｜>|<(start|end)_of_turn>").expect("a fixed pattern");
    let tokens = indexmap::IndexSet::<_>::from_iter(spelling.find_iter(&source).map(|found| found.as_str().to_owned()));
    Ok(ChatTemplate { tokens: tokens.into_iter().collect(), source })
}
