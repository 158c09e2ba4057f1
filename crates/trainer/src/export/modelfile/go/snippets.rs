//! Fixed pieces of Go template.
//!
//! Ollama gives templates no functions on strings, so those that trim, search or rewrite one walk it a character at a
//! time.

use super::actions::string_literal;

/// Defines `trim`, which prints a string without the spaces at its ends. `SPACES` is to be replaced with their list.
const TRIM: &str = r#"
{{- define "trim" }}{{ $rest := . }}{{ $spaces := "" }}{{ $started := false }}
  {{- range len . }}{{ $next := printf "%.1s" $rest }}{{ $rest = slice $rest (len $next) }}
    {{- if eq $next SPACES }}{{ if $started }}{{ $spaces = print $spaces $next }}{{ end }}
    {{- else if $next }}{{ $spaces }}{{ $next }}{{ $spaces = "" }}{{ $started = true }}{{ end }}
  {{- end }}
{{- end }}"#;

/// Sets `$text` to what follows the thoughts in the content of `$message`.
pub const DROP_THOUGHTS: &str = r#"
    {{- range $at := len $message.Content }}{{ $rest := slice $message.Content $at }}
      {{- if eq (printf "%.8s" $rest) "</think>" }}{{ $text = slice $rest 8 }}{{ end }}
    {{- end }}"#;
/// Removes the newlines that `$text` starts with, if thoughts were dropped before them.
pub const DROP_NEWLINES: &str = r#"
    {{- if ne $text $message.Content }}
      {{- range len $text }}{{ if eq (printf "%.1s" $text) "\n" }}{{ $text = slice $text 1 }}{{ end }}{{ end }}
    {{- end }}"#;

/// Defines `NAME`, which prints Go's JSON as Python writes it: with spaces or indents, and with no escapes for HTML.
/// `NAME`, `NEW_LINE` and `INDENT` are to be replaced.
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

/// Defines `tool`, which prints a tool with its keys in the usual order, and not in that of Ollama's own JSON. It needs
/// a [`define_json`] called `tool json`.
pub const DEFINE_TOOL: &str = r#"
{{- define "tool" }}{{ $schema := .Function.Parameters }}
  {{- $json := printf `{"type":%s,"properties":%s` (json $schema.Type) $schema.Properties }}
  {{- with $schema.Required }}{{ $json = printf `%s,"required":%s` $json (json .) }}{{ end }}
  {{- $json = printf `"description":%s,"parameters":%s}` (json .Function.Description) $json }}
  {{- template "tool json" printf `{"type":"function","function":{"name":%s,%s}}` (json .Function.Name) $json }}
{{- end }}"#;

/// The definition of `trim`.
pub fn define_trim() -> String {
    // No white space comes after the ideographic space.
    let spaces = ('\0'..='\u{3000}').filter(|letter| letter.is_whitespace());
    let literals: Vec<String> = spaces.map(|space| string_literal(&space.to_string())).collect();
    TRIM.replace("SPACES", &literals.join(" "))
}

/// The definition of `name`, which prints JSON with this indent, or else on one line.
pub fn define_json(name: &str, indent: Option<usize>) -> String {
    let new_line = if indent.is_some() { "\\n" } else { "" };
    JSON.replace("NAME", name).replace("NEW_LINE", new_line).replace("INDENT", &" ".repeat(indent.unwrap_or(0)))
}
