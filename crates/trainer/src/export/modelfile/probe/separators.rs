//! Learns the text between a prompt's parts, by cutting rendered samples at their placeholders.

use serde_json::Value;

use super::samples::{self, CHATS, OPTIONAL_CHATS, OPTIONAL_TOOL_CHATS, Sample, TOOL_CHATS, Turn, placeholder};
use super::{NOT_SEQUENTIAL, Prober};
use crate::export::modelfile::format::{
    ARGUMENTS, Boundary, CALL_ID, PLACEHOLDER_START, Part, RESULT_ID, RequestKind, SYSTEM, Separators, TOOLS,
    ToolFormat, Transform,
};
use crate::text::JsonStyle;

impl Prober<'_> {
    /// Adds the separators for one kind of request. Calls and results are tried only if `tools` is given.
    pub(super) fn learn_separators(
        &self,
        separators: &mut Separators,
        request: RequestKind,
        tools: Option<&ToolFormat>,
    ) -> Result<(), String> {
        let mut required = CHATS.to_vec();
        let mut optional = OPTIONAL_CHATS.to_vec();
        if tools.is_some() {
            if request.has_tools {
                required.extend(TOOL_CHATS);
            } else {
                optional.extend(TOOL_CHATS);
            }
            optional.extend(OPTIONAL_TOOL_CHATS);
        }

        // A boundary must have the same text wherever it occurs.
        for turns in required {
            for (boundary, text) in self.separators_of(turns, request, tools)? {
                let known = separators.entry(boundary).or_default().entry(request).or_insert_with(|| text.clone());
                if *known != text {
                    return Err(NOT_SEQUENTIAL.into());
                }
            }
        }
        // The optional samples only fill in boundaries that the others lack.
        for turns in optional {
            for (boundary, text) in self.separators_of(turns, request, tools).unwrap_or_default() {
                separators.entry(boundary).or_default().entry(request).or_insert(text);
            }
        }
        Ok(())
    }

    /// The text at each boundary of one sample.
    fn separators_of(
        &self,
        turns: &[Turn],
        request: RequestKind,
        tools: Option<&ToolFormat>,
    ) -> Result<Vec<(Boundary, String)>, String> {
        let sample = Sample::new(turns, request.has_system);
        let mut text = self.render_messages(&sample.messages, request)?;
        if let Some(format) = tools {
            text = self.with_json_as_placeholders(&text, format);
            if request.has_tools != text.contains(TOOLS) {
                return Err(NOT_SEQUENTIAL.into());
            }
        }

        let mut separators = Vec::new();
        let mut rest = text.as_str();
        let mut previous = Part::Start;
        for (index, part) in sample.parts.into_iter().enumerate() {
            let transform = match tools {
                Some(format) if part == Part::Result => format.result,
                _ => Transform::Unchanged,
            };
            let Some((separator, after)) = rest.split_once(&transform.apply(&placeholder(index))) else {
                // Some templates leave out the text of a turn that has calls.
                if part == Part::Remark {
                    continue;
                }
                return Err(NOT_SEQUENTIAL.into());
            };
            separators.push((Boundary { previous, next: part }, separator.to_owned()));
            rest = after;
            previous = if matches!(part, Part::LastUser | Part::FinalUser) { Part::User } else { part };
        }
        separators.push((Boundary { previous, next: Part::End }, rest.into()));

        if separators.iter().any(|(boundary, text)| has_stray_placeholder(text, boundary.previous)) {
            return Err(NOT_SEQUENTIAL.into());
        }
        Ok(separators)
    }

    /// Replaces the JSON of the tools, and of each call's arguments, with their placeholders.
    fn with_json_as_placeholders(&self, text: &str, format: &ToolFormat) -> String {
        let write = |value: &Value, indent| JsonStyle::indented(indent).write(value).unwrap_or_default();
        let first_tool = write(&self.tools[0], format.tool_indent);
        let second_tool = write(&self.tools[1], format.tool_indent);
        let tools = format!("{first_tool}{}{second_tool}", format.between_tools);
        let arguments = write(&samples::arguments(), format.arguments_indent);
        text.replace(&tools, TOOLS).replace(&arguments, ARGUMENTS)
    }
}

/// Whether a separator needs a value that the Go template will not have there. That knows the system prompt, the tools,
/// and the call or the result that it has just written.
fn has_stray_placeholder(separator: &str, previous: Part) -> bool {
    let known: &[&str] = match previous {
        Part::Call => &[SYSTEM, TOOLS, ARGUMENTS, CALL_ID],
        Part::Result => &[SYSTEM, TOOLS, RESULT_ID],
        _ => &[SYSTEM, TOOLS],
    };
    let is_known_at = |at: usize| known.iter().any(|placeholder| separator[at..].starts_with(placeholder));
    separator.match_indices(PLACEHOLDER_START).any(|(at, _)| !is_known_at(at))
}

/// Puts a system prompt before the first turn, for a template that has no place for one. None was trained, but Ollama's
/// users may give one.
pub fn put_system_first(separators: &mut Separators) {
    for (boundary, texts) in separators {
        let Some(mut text) = texts.get(&RequestKind::PLAIN).cloned() else { continue };
        if boundary.previous == Part::Start {
            text += SYSTEM;
            text += "\n\n";
        }
        texts.insert(RequestKind::WITH_SYSTEM, text);
    }
}

/// If the template refuses a conversation that starts with an answer, puts an empty question before that answer.
pub fn allow_answer_first(separators: &mut Separators) {
    let texts_at = |previous, next| separators.get(&Boundary { previous, next }).cloned().unwrap_or_default();
    let before_question = texts_at(Part::Start, Part::User);
    let after_question = texts_at(Part::User, Part::Answer);
    let joined = before_question.into_iter().filter_map(|(request, before)| {
        let after = after_question.get(&request)?;
        Some((request, before + after))
    });
    separators.entry(Boundary { previous: Part::Start, next: Part::Answer }).or_insert_with(|| joined.collect());
}
