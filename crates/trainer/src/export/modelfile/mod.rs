//! A Modelfile for Ollama, whose templates are Go's and not Jinja.
//!
//! The model's template is rendered with marks for the messages (`probe`), and what lies between the marks becomes
//! Go's (`go`).

mod go;
mod probe;

use std::fmt::Write;

use crate::Tokenizer;
use crate::text::Spacing;
use probe::Format;

/// The second line, which tells the file from one that a person wrote.
const SIGNATURE: &str = "# Written by tightfit export.";

/// The text of a Modelfile, and what its user should know.
#[derive(Clone, Debug)]
pub struct Modelfile {
    pub text: String,
    /// Why Ollama will turn down requests with tools, though the model's own template takes them.
    pub lacks_tools: Option<String>,
}

/// Ollama's parser drops what Go does not call printable, which is what Rust's debug format escapes after a letter.
/// The two may disagree on new characters, so beyond the first plane only the old emoji are trusted.
fn is_printable(letter: char) -> bool {
    let is_old = matches!(letter, '\0'..='\u{FFFF}' | '\u{1F300}'..='\u{1F64F}');
    letter.is_ascii_graphic() || is_old && format!("a{letter}").escape_debug().count() == 2
}

/// Whether `text` can stand in quotes on one line, which have no escapes.
fn can_be_quoted(text: &str) -> bool {
    text.chars().all(|letter| letter != '"' && is_printable(letter))
}

impl Modelfile {
    /// All but the line that names the model's file.
    pub(super) fn new(tokenizer: &Tokenizer, is_chat: bool, spacing: Spacing) -> Result<Self, String> {
        let mut template = "{{ .Prompt }}".to_owned();
        let mut lacks_tools = None;
        if is_chat {
            let format = Format::probe(tokenizer)?;
            template = go::template(&format, spacing);
            lacks_tools = format.tools.err().flatten();
        }
        let mut text = format!("{SIGNATURE}\nTEMPLATE \"\"\"{template}\"\"\"\n");
        // The template has this prompt as its default too, so one that the parser would change is still given whole.
        if let Some(system) = tokenizer.default_system()
            && is_chat
            && !system.is_empty()
            && !system.contains("\"\"")
            && !system.starts_with('"')
            && !system.ends_with('"')
            && system.chars().all(|letter| letter == '\n' || is_printable(letter))
        {
            let _ = writeln!(text, "SYSTEM \"\"\"{system}\"\"\"");
        }
        for stop in tokenizer.stop_texts().filter(|stop| can_be_quoted(stop)) {
            let _ = writeln!(text, "PARAMETER stop \"{stop}\"");
        }
        // Ollama's own defaults would draw at random and penalise repeats, which spoils labels and other exact answers.
        text += "PARAMETER temperature 0\nPARAMETER repeat_penalty 1\n";
        Ok(Self { text, lacks_tools })
    }

    pub(super) fn for_file(self, name: &str) -> Result<Self, String> {
        if !can_be_quoted(name) {
            return Err(format!("a Modelfile cannot name the file {name:?}"));
        }
        let from = if name.contains(' ') { format!("\"./{name}\"") } else { format!("./{name}") };
        Ok(Self { text: format!("FROM {from}\n{}", self.text), ..self })
    }

    /// Whether `other` was written by an export to the same file.
    pub fn succeeds(&self, other: &str) -> bool {
        self.text.lines().take(2).eq(other.lines().take(2))
    }
}
