//! A Modelfile for Ollama, whose templates are Go's and not Jinja.
//!
//! The model's template is rendered with marks for the messages, and what lies between the marks becomes Go's.

use std::fmt::Write;

use crate::Tokenizer;

const MARKS: [&str; 4] = ["\u{E000}system", "\u{E000}first", "\u{E000}answer", "\u{E000}second"];

/// An action that prints `text`. Nothing in it can end the action, the line or the Modelfile's quotes.
fn literal(text: &str) -> String {
    let escaped = |letter: char| match letter {
        '\n' => "\\n".into(),
        '"' | '\\' | '{' | '}' | '\0'..' ' | '\x7F' => format!("\\x{:02x}", letter as u32),
        _ => letter.to_string(),
    };
    if text.is_empty() {
        String::new()
    } else {
        format!("{{{{ \"{}\" }}}}", text.chars().map(escaped).collect::<String>())
    }
}

/// What comes before, between and after `marks`, if `text` has each once and in order.
fn around<const N: usize>(text: &str, marks: &[&str]) -> Option<[String; N]> {
    let (mut rest, mut parts) = (text, Vec::new());
    for mark in marks {
        let (before, after) = rest.split_once(mark)?;
        parts.push(before.to_owned());
        rest = after;
    }
    parts.push(rest.into());
    parts.try_into().ok().filter(|parts: &[String; N]| !parts.iter().any(|part| part.contains('\u{E000}')))
}

/// The template, and whether it is also right for a system prompt in a conversation of several turns.
fn chat_template(tokenizer: &Tokenizer) -> Result<(String, bool), String> {
    let start = tokenizer.start_text(true).unwrap_or_default();
    let render = |system: bool, turns: usize| {
        let text = tokenizer.render_turns(system.then_some(MARKS[0]), &MARKS[1..=turns], true).ok()?;
        Some(text.strip_prefix(&start).unwrap_or(&text).to_owned())
    };
    let unusual = "its chat template does not write messages one after another, as Ollama's do";
    let [opening, to_answer, to_user, prompt] =
        render(false, 3).and_then(|text| around(&text, &MARKS[1..])).ok_or(unusual)?;
    let with_system = render(true, 1).and_then(|text| around::<3>(&text, &MARKS[..2]));
    let [before, after, _] = with_system.unwrap_or_else(|| [opening.clone(), "\n\n".into(), String::new()]);
    let expected = [&before, MARKS[0], &after, MARKS[1], &to_answer, MARKS[2], &to_user, MARKS[3], &prompt].concat();
    let [opening, before, after, to_answer, to_user, prompt] =
        [opening, before, after, to_answer, to_user, prompt].map(|text| literal(&text));
    let template = format!(
        "{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{opening}{{{{ end }}}}\
         {{{{ range $i, $m := .Messages }}}}{{{{ $last := eq (len (slice $.Messages $i)) 1 }}}}\
         {{{{ if eq .Role \"user\" }}}}{{{{ .Content }}}}{{{{ if $last }}}}{prompt}{{{{ else }}}}{to_answer}{{{{ end }}}}\
         {{{{ else if eq .Role \"assistant\" }}}}{{{{ .Content }}}}{{{{ if not $last }}}}{to_user}{{{{ end }}}}\
         {{{{ end }}}}{{{{ end }}}}"
    );
    Ok((template, render(true, 3).is_none_or(|text| text == expected)))
}

/// Everything after the `FROM` line, and a warning if Ollama's prompts can differ from the model's own.
pub(super) fn body(tokenizer: &Tokenizer, is_chat: bool) -> Result<(String, Option<&'static str>), String> {
    let (template, is_exact) = if is_chat { chat_template(tokenizer)? } else { ("{{ .Prompt }}".into(), true) };
    let mut body = format!("TEMPLATE \"\"\"{template}\"\"\"\n");
    let is_plain = |stop: &String| !stop.contains(|letter: char| letter == '"' || letter.is_control());
    for stop in tokenizer.stop_texts().filter(is_plain) {
        let _ = writeln!(body, "PARAMETER stop \"{stop}\"");
    }
    // Ollama's own defaults would draw at random and penalise repeats, which spoils labels and other exact answers.
    body += "PARAMETER temperature 0\nPARAMETER repeat_penalty 1\n";
    let moved = "the Modelfile keeps a system prompt with the first turn, where the model's own template moves it";
    Ok((body, (!is_exact).then_some(moved)))
}

#[test]
fn text_cannot_leave_its_literal() {
    assert_eq!(literal("a\"\"\" }} \\\nFROM é"), r#"{{ "a\x22\x22\x22 \x7d\x7d \x5c\nFROM é" }}"#);
}
