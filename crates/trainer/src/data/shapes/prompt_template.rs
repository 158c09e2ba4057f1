//! A prompt made of several fields, such as `{subject}: {body}`.

use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use crate::data::row::{Row, key_of};

/// Each escape and what it stands for. `\n` has one because a new line is hard to type in a shell.
const ESCAPES: [(&str, char); 3] = [("{{", '{'), ("}}", '}'), ("\\n", '\n')];

#[derive(Clone, Debug)]
enum Piece {
    Literal(String),
    /// The key of a field whose text goes here.
    Field(String),
}

#[derive(Clone, Debug)]
pub struct PromptTemplate(Vec<Piece>);

impl PromptTemplate {
    /// The error says what a template must be.
    pub fn parse(source: &str) -> Result<Self, &'static str> {
        let mut pieces = Vec::new();
        let mut literal = String::new();
        let mut rest = source;
        while let Some(next) = rest.chars().next() {
            if let Some((escape, meaning)) = ESCAPES.into_iter().find(|(escape, _)| rest.starts_with(escape)) {
                literal.push(meaning);
                rest = &rest[escape.len()..];
            } else if matches!(next, '{' | '}') {
                let (name, after) = split_field(rest).ok_or("fields in braces, with any other brace doubled")?;
                pieces.push(Piece::Literal(std::mem::take(&mut literal)));
                pieces.push(Piece::Field(key_of(name)));
                rest = after;
            } else {
                literal.push(next);
                rest = &rest[next.len_utf8()..];
            }
        }
        if pieces.is_empty() {
            return Err("a text with a field in braces, such as '{subject}: {body}'");
        }
        pieces.push(Piece::Literal(literal));
        Ok(Self(pieces))
    }

    /// The keys of the fields that it names, in order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|piece| match piece {
            Piece::Field(key) => Some(key.as_str()),
            Piece::Literal(_) => None,
        })
    }

    /// The prompt for `row`. Some of the fields may be empty, but not all.
    pub fn fill(&self, row: &Row) -> Result<String, Message> {
        let setting = || Setting::named("prompt_template");
        let mut prompt = String::new();
        let mut has_filled_field = false;
        for piece in &self.0 {
            match piece {
                Piece::Literal(text) => prompt += text,
                Piece::Field(key) if !row.declares(key) => {
                    return Err(message!("`{key}`, which {} names, is missing", setting()));
                }
                Piece::Field(key) => {
                    if let Some(text) = row.optional_text(key)? {
                        prompt += &text;
                        has_filled_field = true;
                    }
                }
            }
        }
        if !has_filled_field {
            return Err(message!("every field of {} is empty. Fill one in, or remove the row", setting()));
        }
        Ok(prompt)
    }
}

/// If `text` starts with a name in braces, returns that name and what follows the closing brace.
fn split_field(text: &str) -> Option<(&str, &str)> {
    let (name, after) = text.strip_prefix('{')?.split_once('}')?;
    if name.trim().is_empty() || name.contains('{') {
        return None;
    }
    Some((name, after))
}
