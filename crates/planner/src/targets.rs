//! Which weights get adapters, and of what rank and alpha.

use std::collections::BTreeSet;

use fancy_regex::Regex;
use tightfit_model::{Outline, TensorSpec};

use crate::error::refuse;
use crate::job::ALL_LINEAR;
use crate::{Error, Job};

/// Names modules by their whole path, or by its end from a dot.
enum Pattern<'a> {
    All,
    Name(&'a str),
    /// Those that a regular expression matched.
    Modules(BTreeSet<String>),
}

impl Pattern<'_> {
    fn matches(&self, spec: &TensorSpec) -> bool {
        match self {
            Self::All => true,
            Self::Name(name) => {
                spec.module().strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            }
            Self::Modules(modules) => modules.contains(spec.module()),
        }
    }
}

/// The modules among `candidates` whose path, or its end from a dot, matches `expression`.
///
/// One that looks ahead is first tried on whole paths, as PEFT tries its `target_modules`. Were it free to start at any
/// dot, `(?!.*layers\.0\.).*q_proj` would start after the very part that it excludes.
fn matching_modules<'s>(
    expression: &str,
    candidates: impl Iterator<Item = &'s TensorSpec> + Clone,
) -> Result<BTreeSet<String>, Box<fancy_regex::Error>> {
    // Alone, so that it cannot close the group that it is put in.
    Regex::new(expression)?;
    let matching = |start: &str| {
        let regex = Regex::new(&format!("^{start}(?:{expression})$"))?;
        let mut modules = BTreeSet::new();
        for spec in candidates.clone() {
            if regex.is_match(spec.module())? {
                modules.insert(spec.module().to_owned());
            }
        }
        Ok::<_, Box<fancy_regex::Error>>(modules)
    };
    if expression.contains("(?!") || expression.contains("(?=") {
        let whole_paths = matching("")?;
        if !whole_paths.is_empty() {
            return Ok(whole_paths);
        }
    }
    matching(r"(?:.*\.)?")
}

/// `text` must name one of `candidates`.
fn pattern<'a, 's>(
    option: &'static str,
    text: &'a str,
    candidates: impl Iterator<Item = &'s TensorSpec> + Clone,
) -> Result<Pattern<'a>, Error> {
    let pattern = if text == ALL_LINEAR {
        Pattern::All
    } else if text.chars().all(|letter| letter.is_alphanumeric() || "_.".contains(letter)) {
        Pattern::Name(text)
    } else {
        match matching_modules(text, candidates.clone()) {
            Ok(modules) => Pattern::Modules(modules),
            Err(error) => {
                return refuse(
                    option,
                    format!("has \"{text}\", which is no name or usable regular expression: {error}"),
                );
            }
        }
    };
    if candidates.clone().any(|spec| pattern.matches(spec)) {
        return Ok(pattern);
    }
    let valid: BTreeSet<_> = candidates.filter_map(|spec| spec.module().rsplit('.').next()).collect();
    let valid = Vec::from_iter(valid).join(", ");
    refuse(option, format!("has \"{text}\", which matches no layer. Use {ALL_LINEAR} or any of {valid}"))
}

pub(crate) struct Targets<'a> {
    patterns: Vec<Pattern<'a>>,
    first_layer: Option<usize>,
    ranks: Vec<(Pattern<'a>, usize)>,
    alphas: Vec<(Pattern<'a>, f64)>,
}

impl<'a> Targets<'a> {
    /// Every target must name a weight, and every exception a target.
    pub fn new(job: &'a Job, outline: &Outline) -> Result<Self, Error> {
        let first_layer = job.layers.map(|layers| outline.layers().len().saturating_sub(layers));
        let mut targets = Self { patterns: Vec::new(), first_layer, ranks: Vec::new(), alphas: Vec::new() };
        let candidates = outline.tensors().iter().filter(|spec| may_have(spec, first_layer));
        if candidates.clone().next().is_none() {
            return refuse("method", "must be full: adapters need the shapes of linear layers, and none is known");
        }
        for text in job.targets.iter().map(String::as_str).chain(job.targets.is_empty().then_some("")) {
            targets.patterns.push(pattern("targets", text, candidates.clone())?);
        }
        let adapted = candidates.filter(|spec| targets.has(spec));
        let ranks = exceptions("rank-pattern", &job.rank_pattern, adapted.clone())?;
        let alphas = exceptions("alpha-pattern", &job.alpha_pattern, adapted)?;
        Ok(Self { ranks, alphas, ..targets })
    }

    pub fn has(&self, spec: &TensorSpec) -> bool {
        may_have(spec, self.first_layer) && self.patterns.iter().any(|pattern| pattern.matches(spec))
    }

    /// Its rank, unless that is the job's.
    pub fn own_rank(&self, spec: &TensorSpec) -> Option<usize> {
        first_match(&self.ranks, spec)
    }

    /// Its alpha, unless that is the job's.
    pub fn own_alpha(&self, spec: &TensorSpec) -> Option<f64> {
        first_match(&self.alphas, spec)
    }
}

fn may_have(spec: &TensorSpec, first_layer: Option<usize>) -> bool {
    spec.adapter_sides.is_some() && spec.layer() >= first_layer
}

fn exceptions<'a, 's, T: Copy>(
    option: &'static str,
    entries: &'a [(String, T)],
    adapted: impl Iterator<Item = &'s TensorSpec> + Clone,
) -> Result<Vec<(Pattern<'a>, T)>, Error> {
    entries.iter().map(|(text, value)| Ok((pattern(option, text, adapted.clone())?, *value))).collect()
}

fn first_match<T: Copy>(exceptions: &[(Pattern<'_>, T)], spec: &TensorSpec) -> Option<T> {
    exceptions.iter().find(|(pattern, _)| pattern.matches(spec)).map(|(_, value)| *value)
}
