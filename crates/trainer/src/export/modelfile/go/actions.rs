//! Builds single actions of a Go template.

use crate::export::modelfile::format::Transform;
use crate::export::modelfile::quoting::is_printable;

/// A Go string in which nothing can end the action, the line or the Modelfile's quotes, or be dropped by its parser.
pub fn string_literal(text: &str) -> String {
    let mut literal = String::from('"');
    for letter in text.chars() {
        let code = u32::from(letter);
        match letter {
            '\n' => literal += "\\n",
            '"' | '\\' | '{' | '}' => literal += &format!("\\x{code:02x}"),
            _ if is_printable(letter) => literal.push(letter),
            '\0'..='\u{FFFF}' => literal += &format!("\\u{code:04x}"),
            _ => literal += &format!("\\U{code:08x}"),
        }
    }
    literal + "\""
}

/// An action that prints `text`.
pub fn print_text(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("{{{{ {} }}}}", string_literal(text)) }
}

/// An action that prints the string which the Go `expression` gives, after `transform`.
pub fn print_value(expression: &str, transform: Transform) -> String {
    match transform {
        Transform::Unchanged => format!("{{{{ {expression} }}}}"),
        Transform::Trimmed => format!("{{{{ template \"trim\" {expression} }}}}"),
        Transform::AsJson => format!("{{{{ template \"json\" json {expression} }}}}"),
    }
}

/// Chooses between two runs of actions. There is no choice to make if they are the same.
pub fn if_else(condition: &str, then: String, otherwise: String) -> String {
    if then == otherwise {
        return then;
    }
    format!("{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}")
}

#[test]
fn text_cannot_leave_its_literal_or_be_dropped() {
    let text = "a\"\"\" }} \\\nFROM é\u{A0}\t🙂\u{1FAE9}";
    assert_eq!(print_text(text), r#"{{ "a\x22\x22\x22 \x7d\x7d \x5c\nFROM é\u00a0\u0009🙂\U0001fae9" }}"#);
}
