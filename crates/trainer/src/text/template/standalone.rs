//! A template for other programs, which are not told a run's system prompt, options or date. Those are written in.

use regex_lite::{Captures, Regex};
use serde_json::Value;

use super::{CLOCK, Template, without_generation_tags};

impl Template {
    /// The template, with `system` for conversations that have none. A caller's own system prompt and options still win.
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
        // An output's template may be written out again, and has these lines already. The first one for a name counts.
        let mut source = if self.keeps_date { self.with_fixed_date() } else { self.source.clone() };
        for line in &lines {
            source = source.replacen(line, "", 1);
        }
        lines.concat() + &source
    }

    /// The same for an engine that gives the variables `unset` values of its own.
    pub fn standalone_without(&self, unset: &[&str]) -> String {
        let lines = unset.iter().map(|name| format!("{{% set {name} = nothing_is_called_this %}}\n"));
        lines.collect::<String>() + &without_generation_tags(&self.standalone(None))
    }

    /// Whether [`standalone`](Self::standalone) should keep the date, but would still read the clock.
    pub fn loses_date(&self) -> bool {
        let call = Regex::new(&format!(r"\b{CLOCK}\s*\(")).expect("a fixed pattern");
        self.keeps_date && call.is_match(&self.with_fixed_date())
    }

    fn with_fixed_date(&self) -> String {
        let call = Regex::new(&format!(r#"\b{CLOCK}\s*\(\s*('[^']*'|"[^"]*")\s*\)"#)).expect("a fixed pattern");
        let result = |call: &Captures<'_>| {
            let value = self.environment.compile_expression_owned(call[0].to_owned()).and_then(|call| call.eval(()));
            value.map_or_else(|_| call[0].to_owned(), |text| string_literal(&text.to_string()))
        };
        call.replace_all(&self.source, result).into_owned()
    }
}

/// In the escapes that Python's Jinja, minijinja and llama.cpp share.
fn string_literal(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\r', r"\r");
    // Whoever looks for tags or calls in a template's source must not find them in a string.
    format!("\"{}\"", escaped.replace("{%", "{\" + \"%").replace(CLOCK, "strftime\" + \"_now"))
}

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
