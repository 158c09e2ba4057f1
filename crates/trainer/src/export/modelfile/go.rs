//! A chat format as a Go template. All text is printed by actions, so the spaces and newlines between them are free.

use std::collections::BTreeMap;

use super::is_printable;
use super::probe::{
    ARGUMENTS, CALL_ID, Case, Format, MARK, Part, RESULT_ID, SYSTEM, TOOLS, Thoughts, ToolFormat, Treatment,
};
use crate::text::{Spacing, THOUGHT_END, THOUGHT_START};

// Ollama gives templates no functions on strings, so these three walk them a character at a time.

/// Prints a string without the spaces at its ends.
const TRIM: &str = r#"
{{- define "trim" }}{{ $rest := . }}{{ $spaces := "" }}{{ $started := false }}
  {{- range len . }}{{ $next := printf "%.1s" $rest }}{{ $rest = slice $rest (len $next) }}
    {{- if eq $next SPACES }}{{ if $started }}{{ $spaces = print $spaces $next }}{{ end }}
    {{- else if $next }}{{ $spaces }}{{ $next }}{{ $spaces = "" }}{{ $started = true }}{{ end }}
  {{- end }}
{{- end }}"#;

/// Leaves in `$text` what follows its thoughts.
const DROP_THOUGHTS: &str = r#"
    {{- range $at := len $message.Content }}{{ $rest := slice $message.Content $at }}
      {{- if eq (printf "%.8s" $rest) "</think>" }}{{ $text = slice $rest 8 }}{{ end }}
    {{- end }}"#;
const DROP_NEWLINES: &str = r#"
    {{- if ne $text $message.Content }}
      {{- range len $text }}{{ if eq (printf "%.1s" $text) "\n" }}{{ $text = slice $text 1 }}{{ end }}{{ end }}
    {{- end }}"#;

/// Prints Go's JSON as Python writes it: with spaces or indents, and with no escapes for HTML.
const JSON: &str = r#"
{{- define "NAME" }}{{ $rest := . }}{{ $quoted := false }}{{ $line := "NEW_LINE" }}{{ $indent := "INDENT" }}
  {{- range len . }}{{ $next := printf "%.1s" $rest }}{{ $two := printf "%.2s" $rest }}{{ $six := printf "%.6s" $rest }}
    {{- if eq $six "\\u003c" }}{{ "<" }}{{ $next = $six }}
    {{- else if eq $six "\\u003e" }}{{ ">" }}{{ $next = $six }}
    {{- else if eq $six "\\u0026" }}{{ "&" }}{{ $next = $six }}
    {{- else if eq $next "\\" }}{{ $two }}{{ $next = $two }}
    {{- else if eq $next "\x22" }}{{ $next }}{{ $quoted = not $quoted }}
    {{- else if $quoted }}{{ $next }}
    {{- else if eq $two "{}" "[]" }}{{ $two }}{{ $next = $two }}
    {{- else if eq $next "{" "[" }}{{ $line = print $line $indent }}{{ $next }}{{ $line }}
    {{- else if eq $next "}" "]" }}{{ if $line }}{{ $line = print "\n" (slice (slice $line 1) (len $indent)) }}{{ end }}
      {{- $line }}{{ $next }}
    {{- else if eq $next "," }}{{ "," }}{{ or $line " " }}
    {{- else if eq $next ":" }}{{ ": " }}
    {{- else }}{{ $next }}{{ end }}
    {{- $rest = slice $rest (len $next) }}
  {{- end }}
{{- end }}"#;

/// Prints a tool with its keys in the usual order, which is not that of Ollama's own JSON.
const TOOL: &str = r#"
{{- define "tool" }}{{ $schema := .Function.Parameters }}
  {{- $json := printf `{"type":%s,"properties":%s` (json $schema.Type) $schema.Properties }}
  {{- with $schema.Required }}{{ $json = printf `%s,"required":%s` $json (json .) }}{{ end }}
  {{- $json = printf `"description":%s,"parameters":%s}` (json .Function.Description) $json }}
  {{- template "tool json" printf `{"type":"function","function":{"name":%s,%s}}` (json .Function.Name) $json }}
{{- end }}"#;

/// A string in which nothing can end the action, the line or the Modelfile's quotes, or be dropped by its parser.
fn string(text: &str) -> String {
    let escaped = |letter: char| match letter {
        '\n' => "\\n".into(),
        '"' | '\\' | '{' | '}' => format!("\\x{:02x}", letter as u32),
        _ if is_printable(letter) => letter.to_string(),
        '\0'..='\u{FFFF}' => format!("\\u{:04x}", letter as u32),
        _ => format!("\\U{:08x}", letter as u32),
    };
    format!("\"{}\"", text.chars().map(escaped).collect::<String>())
}

/// An action that prints `text`.
fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("{{{{ {} }}}}", string(text)) }
}

/// An action that prints the string `value`.
fn treated(treatment: Treatment, value: &str) -> String {
    match treatment {
        Treatment::AsItIs => format!("{{{{ {value} }}}}"),
        Treatment::Trimmed => format!("{{{{ template \"trim\" {value} }}}}"),
        Treatment::AsJson => format!("{{{{ template \"json\" json {value} }}}}"),
    }
}

fn json_printer(name: &str, indent: Option<usize>) -> String {
    let new_line = if indent.is_some() { "\\n" } else { "" };
    JSON.replace("NAME", name).replace("NEW_LINE", new_line).replace("INDENT", &" ".repeat(indent.unwrap_or(0)))
}

pub(super) fn template(format: &Format, spacing: Spacing) -> String {
    let tools = format.tools.as_ref().ok();
    let mut go = String::new();
    let treatments = [format.system, format.user, format.answer].into_iter().chain(tools.map(|tools| tools.result));
    let treatments = Vec::from_iter(treatments);
    if treatments.contains(&Treatment::Trimmed) {
        let spaces =
            ('\0'..='\u{3000}').filter(|letter| letter.is_whitespace()).map(|space| string(&space.to_string()));
        go += &TRIM.replace("SPACES", &Vec::from_iter(spaces).join(" "));
    }
    if tools.is_some() || treatments.contains(&Treatment::AsJson) {
        go += &json_printer("json", tools.and_then(|tools| tools.arguments_indent));
    }
    // Ollama reads the next two lines to learn how calls and thoughts look in the model's output. They print nothing.
    if let Some(ToolFormat { tool_indent, call_tag, .. }) = tools {
        go += &json_printer("tool json", *tool_indent);
        go += TOOL;
        go += &format!("\n{{{{- if and false .ToolCalls }}}}{call_tag} {{{{ end }}}}");
    }
    if format.always_thinks {
        go += "\n{{- range .Messages }}{{ if false }}";
        go += &format!("{THOUGHT_START}{{{{ .Thinking }}}}{THOUGHT_END}{{{{ end }}}}{{{{ end }}}}");
    }
    if spacing.before_prompt {
        go += "\n{{- \" \" }}";
    }
    go + &format.messages()
}

impl Format {
    /// The loop over the messages. `$before` is the last part that was printed, and `$last` its call or its message.
    fn messages(&self) -> String {
        let into = |part| self.joints_into(part);
        let user = treated(self.user, ".Content");
        let answer = treated(self.answer, "$text");
        let drop_thoughts = match self.thoughts {
            Thoughts::Kept => String::new(),
            Thoughts::Dropped => DROP_THOUGHTS.into(),
            Thoughts::DroppedWithNewlines => format!("{DROP_THOUGHTS}{DROP_NEWLINES}"),
        };
        let mut go = String::from(
            r#"
{{- $before := "Start" }}{{ $last := "" }}{{ $last_user := -1 }}
{{- range $i, $message := .Messages }}{{ if eq .Role "user" }}{{ $last_user = $i }}{{ end }}{{ end }}
{{- range $i, $message := .Messages }}
  {{- if eq .Role "user" }}
    {{- if eq (len (slice $.Messages $i)) 1 }}"#,
        );
        go += &into(Part::FinalUser);
        if self.tools.is_ok() {
            go += "\n    {{- else if eq $i $last_user }}";
            go += &into(Part::LastUser);
        }
        go += "\n    {{- else }}";
        go += &into(Part::User);
        go += &format!("\n    {{{{- end }}}}{user}{{{{ $before = \"User\" }}}}");

        go += "\n  {{- else if eq .Role \"assistant\" }}{{ $text := .Content }}";
        go += &drop_thoughts;
        let text = |part: Part| format!("{}\n      {{{{- $before = \"{part:?}\" }}}}{answer}", into(part));
        let Ok(tools) = &self.tools else {
            return go + &text(Part::Answer) + "\n  {{- end }}\n{{- end }}" + &into(Part::End);
        };
        go += "\n    {{- if not .ToolCalls }}";
        go += &text(Part::Answer);
        if self.joints.keys().any(|(part, _)| *part == Part::Remark) {
            go += "\n    {{- else if $text }}";
            go += &text(Part::Remark);
        }
        go += "\n    {{- end }}\n    {{- range .ToolCalls }}";
        go += &into(Part::Call);
        go += "\n      {{- $before = \"Call\" }}{{ $last = . }}{{ .Function.Name }}\n    {{- end }}";

        go += "\n  {{- else if eq .Role \"tool\" }}";
        go += &into(Part::Result);
        go += "\n      {{- $before = \"Result\" }}{{ $last = . }}";
        go += &treated(tools.result, ".Content");
        go + "\n  {{- end }}\n{{- end }}" + &into(Part::End)
    }

    /// Prints what comes before `part`.
    fn joints_into(&self, part: Part) -> String {
        let joints = self.joints.iter().filter(|((after, _), _)| *after == part);
        let line = |((_, before), texts): (&(Part, Part), _)| {
            format!("\n      {{{{- if eq $before \"{before:?}\" }}}}{}{{{{ end }}}}", self.by_case(texts))
        };
        joints.map(line).collect()
    }

    /// Prints the text for the request's case, or for the nearest that is known.
    fn by_case(&self, texts: &BTreeMap<Case, String>) -> String {
        let either = |condition: &str, [yes, no]: [String; 2]| match yes == no {
            true => yes,
            false => format!("{{{{ if {condition} }}}}{yes}{{{{ else }}}}{no}{{{{ end }}}}"),
        };
        let text = |has_tools: bool, has_system| {
            let nearest = [(has_tools, has_system), (has_tools, false), (!has_tools, has_system)];
            let found =
                nearest.into_iter().find_map(|(has_tools, has_system)| texts.get(&Case { has_tools, has_system }));
            self.filled(found.map_or("", String::as_str))
        };
        let by_system = |has_tools| either("$.System", [true, false].map(|has_system| text(has_tools, has_system)));
        either("$.Tools", [true, false].map(by_system))
    }

    /// Prints `text` with what its marks stand for.
    fn filled(&self, text: &str) -> String {
        let between_tools = self.tools.as_ref().map(|tools| literal(&tools.between_tools)).unwrap_or_default();
        let tools = format!(
            "{{{{ range $at, $tool := $.Tools }}}}{{{{ if $at }}}}{between_tools}{{{{ end }}}}\
             {{{{ template \"tool\" $tool }}}}{{{{ end }}}}"
        );
        let actions = [
            (SYSTEM, treated(self.system, "$.System")),
            (TOOLS, tools),
            (ARGUMENTS, "{{ template \"json\" print $last.Function.Arguments }}".into()),
            (CALL_ID, "{{ $last.ID }}".into()),
            (RESULT_ID, "{{ $last.ToolCallID }}".into()),
        ];
        let mut go = String::new();
        let mut rest = text;
        while let Some(at) = rest.find(MARK)
            && let Some((mark, action)) = actions.iter().find(|(mark, _)| rest[at..].starts_with(mark))
        {
            go += &literal(&rest[..at]);
            go += action;
            rest = &rest[at + mark.len()..];
        }
        go + &literal(rest)
    }
}

#[test]
fn text_cannot_leave_its_literal_or_be_dropped() {
    let text = "a\"\"\" }} \\\nFROM é\u{A0}\t🙂\u{1FAE9}";
    assert_eq!(literal(text), r#"{{ "a\x22\x22\x22 \x7d\x7d \x5c\nFROM é\u00a0\u0009🙂\U0001fae9" }}"#);
}
