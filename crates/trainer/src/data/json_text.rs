//! Working on JSON as text. Parsing it would change how a value was written, such as `1.10` into `1.1`.

use serde_json::Value;

/// `text` as a JSON string, with its quotes.
pub fn json_string(text: &str) -> String {
    serde_json::to_string(text).expect("any text can be written as JSON")
}

/// The strings, other scalars and punctuation of a JSON text, without the space between them.
pub fn json_tokens(json: &str) -> impl Iterator<Item = &str> {
    let is_punctuation = |letter: char| matches!(letter, '{' | '}' | '[' | ']' | ',' | ':');
    let mut rest = json;
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let len = match rest.chars().next()? {
            '"' => string_len(rest),
            letter if is_punctuation(letter) => 1,
            _ => rest.find(|letter: char| is_punctuation(letter) || letter.is_whitespace()).unwrap_or(rest.len()),
        };
        let token = &rest[..len];
        rest = &rest[len..];
        Some(token)
    })
}

/// The length of the string that `json` starts with, quotes included.
fn string_len(json: &str) -> usize {
    let mut is_escaped = false;
    for (at, byte) in json.bytes().enumerate().skip(1) {
        if byte == b'"' && !is_escaped {
            return at + 1;
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    json.len()
}

/// JSON as a model should write it: on one line, spaced as Python does, and with letters in place of their escapes.
pub fn json_for_training(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for token in json_tokens(json) {
        if token.contains('\\')
            && let Ok(unescaped) = serde_json::from_str::<String>(token)
        {
            text.push_str(&json_string(&unescaped));
        } else {
            text.push_str(token);
        }
        if matches!(token, "," | ":") {
            text.push(' ');
        }
    }
    text
}

/// Parses JSON that goes to the chat template. It refuses a whole number that parsing would round.
///
/// The error is the end of a sentence whose subject is the value.
pub fn json_for_template(json: &str) -> Result<Value, String> {
    let value = serde_json::from_str(json).map_err(|error| format!("is not valid JSON: {error}"))?;
    let is_whole_number = |token: &str| token.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
    match json_tokens(json).find(|token| is_whole_number(token) && token.parse::<i64>().is_err()) {
        Some(number) => Err(format!("has the number {number:.40}, which is too long to keep. Put it in quotes")),
        None => Ok(value),
    }
}
