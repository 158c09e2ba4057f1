//! Writes a Modelfile for Ollama, whose templates are Go's and not Jinja's.
//!
//! The Jinja is not translated. [`probe`] renders sample conversations with it and learns a [`format`](mod@format) from
//! the results, and [`go`] writes that format as a Go template.

mod format;
mod go;
mod probe;
mod quoting;

use crate::Tokenizer;
use crate::text::Spacing;
use format::ToolSupport;
use quoting::{can_be_quoted, can_be_triple_quoted};

/// The second line, which tells the file from one that a person wrote.
const SIGNATURE: &str = "# Written by tightfit export.";
/// The template of a model that continues text.
const PLAIN_TEMPLATE: &str = "{{ .Prompt }}";

/// The text of a Modelfile, and what its user should know.
#[derive(Clone, Debug)]
pub struct Modelfile {
    pub text: String,
    /// Why Ollama will turn down requests with tools, if it will though the model's own template takes them.
    pub lacks_tools: Option<String>,
}

impl Modelfile {
    /// A Modelfile without its first line, which names the model's file. Fails with the reason if Ollama could not be
    /// given the trained prompt.
    pub(super) fn new(tokenizer: &Tokenizer, is_chat: bool, spacing: Spacing) -> Result<Self, String> {
        let mut template = PLAIN_TEMPLATE.to_owned();
        let mut lacks_tools = None;
        if is_chat {
            let format = probe::chat_format(tokenizer)?;
            template = go::template(&format, spacing);
            if let ToolSupport::Unsupported { reason } = format.tools {
                lacks_tools = Some(reason);
            }
        }

        let mut text = format!("{SIGNATURE}\nTEMPLATE \"\"\"{template}\"\"\"\n");
        // A system prompt that cannot be quoted is not lost, as the template has it as its default too.
        if is_chat
            && let Some(system) = tokenizer.default_system()
            && !system.is_empty()
            && can_be_triple_quoted(system)
        {
            text += &format!("SYSTEM \"\"\"{system}\"\"\"\n");
        }
        for stop in tokenizer.stop_texts().filter(|stop| can_be_quoted(stop)) {
            text += &format!("PARAMETER stop \"{stop}\"\n");
        }
        // Ollama's own defaults would draw at random and penalise repeats, which spoils labels and other exact answers.
        text += "PARAMETER temperature 0\nPARAMETER repeat_penalty 1\n";
        Ok(Self { text, lacks_tools })
    }

    /// Adds the first line, for the GGUF file of this `name` in the same folder.
    pub(super) fn for_file(self, name: &str) -> Result<Self, String> {
        Ok(Self { text: format!("FROM {}\n{}", path_word(&format!("./{name}"))?, self.text), ..self })
    }

    /// Adds the first line, for a `base` that is a path or the name of one of Ollama's models, and then the adapter of this
    /// `name` in the same folder.
    pub(super) fn for_adapter(self, base: &str, name: &str) -> Result<Self, String> {
        let rest = self.text.strip_prefix(SIGNATURE).unwrap_or(&self.text);
        let adapter = path_word(&format!("./{name}"))?;
        Ok(Self { text: format!("FROM {}\n{SIGNATURE}\nADAPTER {adapter}{rest}", path_word(base)?), ..self })
    }

    /// Whether `other` is the text of a Modelfile that an earlier export wrote for the same GGUF file, so that this one
    /// may replace it.
    pub fn succeeds(&self, other: &str) -> bool {
        let names_files = |line: &&str| !line.starts_with("TEMPLATE ");
        self.text.lines().take_while(names_files).eq(other.lines().take_while(names_files))
    }
}

fn path_word(path: &str) -> Result<String, String> {
    if !can_be_quoted(path) {
        return Err(format!("a Modelfile cannot name the file {path:?}"));
    }
    Ok(if path.contains(' ') { format!("\"{path}\"") } else { path.into() })
}
