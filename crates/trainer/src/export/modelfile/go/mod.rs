//! Writes a [`ChatFormat`] as a Go template.
//!
//! All text is printed by actions, and `{{-` drops the white space before it, so the template can be laid out in lines.
//! It keeps these variables:
//!
//! | Variable | Holds |
//! |---|---|
//! | `$before` | the name of the [`Part`] that was printed last |
//! | `$last` | the call or the tool's message that was printed last |
//! | `$last_user` | the index of the user's last message |
//! | `$text` | the current answer's text, after any thoughts are dropped |

mod actions;
mod snippets;

use std::collections::BTreeMap;

use super::format::{
    ARGUMENTS, CALL_ID, ChatFormat, EarlierThoughts, PLACEHOLDER_START, Part, RESULT_ID, RequestKind, SYSTEM, TOOLS,
    ToolFormat, Transform,
};
use crate::text::{Spacing, THOUGHT_END, THOUGHT_START};
use actions::{if_else, print_text, print_value};
use snippets::{DEFINE_TOOL, DROP_NEWLINES, DROP_THOUGHTS, define_json, define_trim};

/// Sets up the variables, and opens the loop over the messages.
const LOOP_START: &str = r#"
{{- $before := "Start" }}{{ $last := "" }}{{ $last_user := -1 }}
{{- range $i, $message := .Messages }}{{ if eq .Role "user" }}{{ $last_user = $i }}{{ end }}{{ end }}
{{- range $i, $message := .Messages }}"#;
/// Closes the choice among the roles, and then the loop.
const LOOP_END: &str = "\n  {{- end }}\n{{- end }}";

pub fn template(format: &ChatFormat, spacing: Spacing) -> String {
    let mut go = definitions(format);
    go += &output_hints(format);
    if spacing.before_prompt {
        go += "\n{{- \" \" }}";
    }
    go += LOOP_START;
    go += &user_branch(format);
    go += &assistant_branch(format);
    if let Some(tools) = format.tools.format() {
        go += &tool_branch(format, tools);
    }
    go += LOOP_END;
    go + &separator_before(format, Part::End)
}

/// Defines the helper templates that the format needs.
fn definitions(format: &ChatFormat) -> String {
    let tools = format.tools.format();
    let mut transforms = vec![format.system, format.user, format.answer];
    transforms.extend(tools.map(|tools| tools.result));

    let mut go = String::new();
    if transforms.contains(&Transform::Trimmed) {
        go += &define_trim();
    }
    if tools.is_some() || transforms.contains(&Transform::AsJson) {
        go += &define_json("json", tools.and_then(|tools| tools.arguments_indent));
    }
    if let Some(tools) = tools {
        go += &define_json("tool json", tools.tool_indent);
        go += DEFINE_TOOL;
    }
    go
}

/// Lines that print nothing. Ollama reads them to learn how calls and thoughts look in the model's output.
fn output_hints(format: &ChatFormat) -> String {
    let mut go = String::new();
    if let Some(ToolFormat { call_tag, .. }) = format.tools.format() {
        go += &format!("\n{{{{- if and false .ToolCalls }}}}{call_tag} {{{{ end }}}}");
    }
    if format.always_thinks {
        go += "\n{{- range .Messages }}{{ if false }}";
        go += &format!("{THOUGHT_START}{{{{ .Thinking }}}}{THOUGHT_END}{{{{ end }}}}{{{{ end }}}}");
    }
    go
}

fn user_branch(format: &ChatFormat) -> String {
    let mut go = String::from("\n  {{- if eq .Role \"user\" }}");
    go += "\n    {{- if eq (len (slice $.Messages $i)) 1 }}";
    go += &separator_before(format, Part::FinalUser);
    if format.tools.format().is_some() {
        go += "\n    {{- else if eq $i $last_user }}";
        go += &separator_before(format, Part::LastUser);
    }
    go += "\n    {{- else }}";
    go += &separator_before(format, Part::User);
    go += "\n    {{- end }}";
    go += &print_value(".Content", format.user);
    go + "{{ $before = \"User\" }}"
}

fn assistant_branch(format: &ChatFormat) -> String {
    let mut go = String::from("\n  {{- else if eq .Role \"assistant\" }}{{ $text := .Content }}");
    if format.earlier_thoughts != EarlierThoughts::Kept {
        go += DROP_THOUGHTS;
    }
    if format.earlier_thoughts == EarlierThoughts::DroppedWithNewlines {
        go += DROP_NEWLINES;
    }
    if format.tools.format().is_none() {
        return go + &assistant_text(format, Part::Answer);
    }

    go += "\n    {{- if not .ToolCalls }}";
    go += &assistant_text(format, Part::Answer);
    if format.separators.keys().any(|boundary| boundary.next == Part::Remark) {
        go += "\n    {{- else if $text }}";
        go += &assistant_text(format, Part::Remark);
    }
    go += "\n    {{- end }}";
    go += "\n    {{- range .ToolCalls }}";
    go += &separator_before(format, Part::Call);
    go += "\n      {{- $before = \"Call\" }}{{ $last = . }}{{ .Function.Name }}";
    go + "\n    {{- end }}"
}

/// Prints `$text` as an answer or as a remark.
fn assistant_text(format: &ChatFormat, part: Part) -> String {
    let mut go = separator_before(format, part);
    go += &format!("\n      {{{{- $before = \"{part}\" }}}}");
    go + &print_value("$text", format.answer)
}

fn tool_branch(format: &ChatFormat, tools: &ToolFormat) -> String {
    let mut go = String::from("\n  {{- else if eq .Role \"tool\" }}");
    go += &separator_before(format, Part::Result);
    go += "\n      {{- $before = \"Result\" }}{{ $last = . }}";
    go + &print_value(".Content", tools.result)
}

/// Prints what comes before `part`. There is a line for each part that may precede it.
fn separator_before(format: &ChatFormat, part: Part) -> String {
    let mut go = String::new();
    for (boundary, texts) in &format.separators {
        if boundary.next == part {
            go += &format!("\n      {{{{- if eq $before \"{}\" }}}}", boundary.previous);
            go += &separator_by_request(format, texts);
            go += "{{ end }}";
        }
    }
    go
}

/// Prints the one of `texts` that is for the kind of the request, or else for the nearest kind that has one.
fn separator_by_request(format: &ChatFormat, texts: &BTreeMap<RequestKind, String>) -> String {
    let print_for = |request: RequestKind| {
        let without_system = RequestKind { has_system: false, ..request };
        let other_tools = RequestKind { has_tools: !request.has_tools, ..request };
        let text = texts.get(&request).or(texts.get(&without_system)).or(texts.get(&other_tools));
        print_separator(format, text.map_or("", String::as_str))
    };
    let with_tools = if_else("$.System", print_for(RequestKind::WITH_BOTH), print_for(RequestKind::WITH_TOOLS));
    let without_tools = if_else("$.System", print_for(RequestKind::WITH_SYSTEM), print_for(RequestKind::PLAIN));
    if_else("$.Tools", with_tools, without_tools)
}

/// Prints a separator, with the values that its placeholders stand for.
fn print_separator(format: &ChatFormat, separator: &str) -> String {
    let between_tools = format.tools.format().map(|tools| print_text(&tools.between_tools)).unwrap_or_default();
    let print_tools = format!(
        "{{{{ range $at, $tool := $.Tools }}}}{{{{ if $at }}}}{between_tools}{{{{ end }}}}\
         {{{{ template \"tool\" $tool }}}}{{{{ end }}}}"
    );
    let actions = [
        (SYSTEM, print_value("$.System", format.system)),
        (TOOLS, print_tools),
        (ARGUMENTS, "{{ template \"json\" print $last.Function.Arguments }}".into()),
        (CALL_ID, "{{ $last.ID }}".into()),
        (RESULT_ID, "{{ $last.ToolCallID }}".into()),
    ];

    let mut go = String::new();
    let mut rest = separator;
    while let Some(at) = rest.find(PLACEHOLDER_START)
        && let Some((placeholder, action)) = actions.iter().find(|(placeholder, _)| rest[at..].starts_with(placeholder))
    {
        go += &print_text(&rest[..at]);
        go += action;
        rest = &rest[at + placeholder.len()..];
    }
    go + &print_text(rest)
}
