//! Which texts Ollama's Modelfile parser leaves as they are. Its quotes have no escapes.

/// Whether the parser keeps a character. It drops what Go does not call printable.
///
/// Rust's debug format escapes the same characters after a letter. The two languages may disagree on new characters,
/// so beyond the first plane only the old emoji are trusted.
pub fn is_printable(letter: char) -> bool {
    if letter.is_ascii_graphic() {
        return true;
    }
    let is_old = matches!(letter, '\0'..='\u{FFFF}' | '\u{1F300}'..='\u{1F64F}');
    is_old && format!("a{letter}").escape_debug().count() == 2
}

/// Whether `text` can stand in quotes on one line.
pub fn can_be_quoted(text: &str) -> bool {
    text.chars().all(|letter| letter != '"' && is_printable(letter))
}

/// Whether `text` can stand in triple quotes, which may hold newlines and single quotes.
pub fn can_be_triple_quoted(text: &str) -> bool {
    let may_end_the_quotes = text.contains("\"\"") || text.starts_with('"') || text.ends_with('"');
    !may_end_the_quotes && text.chars().all(|letter| letter == '\n' || is_printable(letter))
}
