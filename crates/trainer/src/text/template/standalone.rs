//! Writes a template out for other programs. They are not told a run's system prompt, options or date, so those are
//! written into the template's source.

use regex_lite::{Captures, Regex};
use serde_json::Value;

use super::{DATE_FUNCTION, Template, without_generation_tags};

impl Template {
    /// The template's source, with the options as defaults and with `system` for conversations that have none. A
    /// caller's own system prompt and options still win.
    pub fn standalone(&self, system: Option<&str>) -> String {
        // The newline after a tag is dropped, so these lines print nothing.
        let mut lines = Vec::new();
        for (name, value) in &self.options {
            lines.push(format!(
                "{{% if {name} is not defined %}}{{% set {name} = {} %}}{{% endif %}}\n",
                literal(value)
            ));
        }
        if let Some(system) = system.or(self.default_system.as_deref()) {
            lines.push(format!(
                "{{% if 'system' not in messages | map(attribute='role') | list %}}\
                 {{% set messages = [{{'role': 'system', 'content': {}}}] + messages %}}{{% endif %}}\n",
                string_literal(system)
            ));
        }
        // The source may be that of an earlier output, which has these very lines already. If it has others for the
        // same names, the new ones win by coming first.
        let mut source = if self.keeps_date { self.with_fixed_date() } else { self.source.clone() };
        for line in &lines {
            source = source.replacen(line, "", 1);
        }
        lines.concat() + &source
    }

    /// Like [`standalone`](Self::standalone), for an engine that gives the variables in `unset` values of its own.
    /// Setting one to a name that does not exist makes it undefined again.
    pub fn standalone_without(&self, unset: &[&str]) -> String {
        let lines = unset.iter().map(|name| format!("{{% set {name} = nothing_is_called_this %}}\n"));
        lines.collect::<String>() + &without_generation_tags(&self.standalone(None))
    }

    /// Whether [`standalone`](Self::standalone) should keep the date, but would still read the clock.
    pub fn loses_date(&self) -> bool {
        let call = Regex::new(&format!(r"\b{DATE_FUNCTION}\s*\(")).expect("a fixed pattern");
        self.keeps_date && call.is_match(&self.with_fixed_date())
    }

    /// The source, with each call for the date replaced by its result. A call whose format is computed stays.
    fn with_fixed_date(&self) -> String {
        let call = Regex::new(&format!(r#"\b{DATE_FUNCTION}\s*\(\s*('[^']*'|"[^"]*")\s*\)"#)).expect("a fixed pattern");
        let evaluate = |found: &Captures<'_>| {
            let expression = found[0].to_owned();
            match self.environment.compile_expression_owned(expression.clone()).and_then(|call| call.eval(())) {
                Ok(date) => string_literal(&date.to_string()),
                Err(_) => expression,
            }
        };
        call.replace_all(&self.source, evaluate).into_owned()
    }
}

/// `text` as an expression, in the escapes that Python's Jinja, minijinja and llama.cpp share.
fn string_literal(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\r', r"\r");
    // Tags and calls are searched for in a template's source, so a string that spells one is split there.
    let split = escaped.replace("{%", r#"{" + "%"#).replace(DATE_FUNCTION, r#"strftime" + "_now"#);
    format!("\"{split}\"")
}

/// A JSON value as a Jinja expression.
fn literal(value: &Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::String(text) => string_literal(text),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(literal)).join(", ")),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(name, value)| format!("{}: {}", string_literal(name), literal(value)));
            format!("{{ {} }}", Vec::from_iter(fields).join(", "))
        }
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}
