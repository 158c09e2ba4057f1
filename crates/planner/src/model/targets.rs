//! Which weights get adapters, and of what rank and alpha.

use std::collections::{BTreeMap, BTreeSet};

use fancy_regex::Regex;
use tightfit_model::Outline;
use tightfit_model::internal::{Projection, Slot, TensorSpec};

use crate::error::refuse;
use crate::job::ALL_LINEAR;
use crate::{Error, Job, Method, Runtime};

/// A job's `targets`, `layers`, `rank_pattern` and `alpha_pattern`, checked against a model.
pub(crate) struct Targets<'a> {
    outline: &'a Outline,
    patterns: Vec<Pattern<'a>>,
    /// PEFT has no DoRA for experts and their routers.
    is_dora: bool,
    is_own_runtime: bool,
    /// The first layer that may have adapters, if the job adapts only the last layers.
    first_layer: Option<usize>,
    ranks: Vec<(Pattern<'a>, usize)>,
    alphas: Vec<(Pattern<'a>, f64)>,
}

impl<'a> Targets<'a> {
    /// Fails unless each target matches a weight, and each rank or alpha pattern matches a target.
    pub fn new(job: &'a Job, outline: &'a Outline) -> Result<Self, Error> {
        let is_dora = job.method == Method::Dora;
        let first_layer = job.layers.map(|layers| outline.layers().len().saturating_sub(layers));
        let adaptable: Vec<_> =
            outline.tensors().iter().filter(|spec| is_adaptable(spec, first_layer, is_dora)).collect();
        if adaptable.is_empty() {
            return refuse("method", "must be full: adapters need the shapes of linear layers, and none is known");
        }
        if job.targets.is_empty() {
            return refuse("targets", format!("is empty. {}", valid_targets(&adaptable)));
        }

        let mut targets = Self {
            outline,
            is_dora,
            is_own_runtime: job.runtime == Runtime::Tightfit,
            patterns: Vec::new(),
            first_layer,
            ranks: Vec::new(),
            alphas: Vec::new(),
        };
        for text in &job.targets {
            targets.patterns.push(Pattern::new("targets", text, &adaptable)?);
        }
        let adapted: Vec<_> = adaptable.into_iter().filter(|spec| targets.contains(spec)).collect();
        for (text, rank) in &job.rank_pattern {
            targets.ranks.push((Pattern::new("rank_pattern", text, &adapted)?, *rank));
        }
        for (text, alpha) in &job.alpha_pattern {
            targets.alphas.push((Pattern::new("alpha_pattern", text, &adapted)?, *alpha));
        }
        targets.check_experts()?;
        Ok(targets)
    }

    /// PEFT stacks a layer's experts, with each gate projection above its up projection, and has one adapter on each stack.
    fn check_experts(&self) -> Result<(), Error> {
        let mut is_stack_adapted = BTreeMap::new();
        let mut settings_of_kind = BTreeMap::new();
        for spec in self.outline.tensors() {
            let Some((_, projection)) = spec.slot.expert() else { continue };
            let (is_down, is_adapted) = (projection == Projection::Down, self.contains(spec));
            if *is_stack_adapted.entry((spec.layer(), is_down)).or_insert(is_adapted) != is_adapted {
                return refuse(
                    "targets",
                    "must take all of a layer's experts or none, and their gate and up projections together",
                );
            }
            let settings = (self.pattern_rank(spec), self.pattern_alpha(spec));
            if is_adapted && *settings_of_kind.entry(is_down).or_insert(settings) != settings {
                let option = if settings_of_kind[&is_down].0 == settings.0 { "alpha_pattern" } else { "rank_pattern" };
                return refuse(option, "must treat all experts alike, and their gate and up projections too");
            }
        }
        Ok(())
    }

    /// Whether the weight gets an adapter.
    pub fn contains(&self, spec: &TensorSpec) -> bool {
        // llama.cpp ignores an adapter on this one, so our own runs adapt it only if it is named.
        let needs_its_name = self.is_own_runtime && spec.slot == Slot::LayerInputProjection;
        let names_it =
            |pattern: &Pattern<'_>| pattern.matches(spec) && !(needs_its_name && matches!(pattern, Pattern::All));
        let is_named = || spec.slot.is_table() || self.patterns.iter().any(names_it);
        is_adaptable(spec, self.first_layer, self.is_dora) && is_named()
    }

    /// The rank that the job's `rank_pattern` gives the weight's adapter, if any. Rows that replace a table's count as that.
    pub fn pattern_rank(&self, spec: &TensorSpec) -> Option<usize> {
        self.outline.replaced_rows(spec.slot).or_else(|| first_match(&self.ranks, spec))
    }

    /// The alpha that the job's `alpha_pattern` gives the weight's adapter, if any.
    pub fn pattern_alpha(&self, spec: &TensorSpec) -> Option<f64> {
        first_match(&self.alphas, spec)
    }
}

/// A table can take an adapter only once the job has given it one.
fn is_adaptable(spec: &TensorSpec, first_layer: Option<usize>, is_dora: bool) -> bool {
    let is_in_range = match first_layer {
        Some(first) => spec.slot.is_table() || spec.layer().is_some_and(|layer| layer >= first),
        None => true,
    };
    spec.adapter_sides.is_some() && is_in_range && !(is_dora && spec.is_routed())
}

/// Whether `name` is the whole path of a module, or all that follows one of its dots.
pub(crate) fn ends_in_name(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

fn first_match<T: Copy>(patterns: &[(Pattern<'_>, T)], spec: &TensorSpec) -> Option<T> {
    patterns.iter().find(|(pattern, _)| pattern.matches(spec)).map(|(_, value)| *value)
}

/// A set of modules. A module is named by its whole path, or by the part of it that follows any dot.
enum Pattern<'a> {
    /// Every linear layer.
    All,
    /// The modules with this name, such as `q_proj` or `self_attn.q_proj`.
    Name(&'a str),
    /// The paths of the modules that a regular expression matched.
    Modules(BTreeSet<String>),
}

impl<'a> Pattern<'a> {
    /// Reads `text`, which is a value of the setting `option`. It must match at least one of `weights`.
    fn new(option: &'static str, text: &'a str, weights: &[&TensorSpec]) -> Result<Self, Error> {
        let is_plain_name = text.chars().all(|letter| letter.is_alphanumeric() || "_.".contains(letter));
        let pattern = if text == ALL_LINEAR {
            Self::All
        } else if is_plain_name {
            Self::Name(text)
        } else {
            match matching_modules(text, weights) {
                Ok(modules) => Self::Modules(modules),
                Err(error) => {
                    let problem = format!("has \"{text}\", which is neither a name nor a valid regular expression");
                    return refuse(option, format!("{problem}: {error}"));
                }
            }
        };
        if !weights.iter().any(|spec| pattern.matches(spec)) {
            return refuse(option, format!("has \"{text}\", which matches no layer. {}", valid_targets(weights)));
        }
        Ok(pattern)
    }

    fn matches(&self, spec: &TensorSpec) -> bool {
        match self {
            Self::All => true,
            Self::Name(name) => ends_in_name(spec.module(), name),
            Self::Modules(modules) => modules.contains(spec.module()),
        }
    }
}

/// A sentence that lists the names by which `weights` can be chosen.
fn valid_targets(weights: &[&TensorSpec]) -> String {
    let names: BTreeSet<_> = weights.iter().filter_map(|spec| spec.module().rsplit('.').next()).collect();
    format!("Use {ALL_LINEAR} or any of {}", Vec::from_iter(names).join(", "))
}

/// The modules of `weights` whose path, or the part of it that follows any dot, matches `expression`.
///
/// An expression that looks ahead is first tried on whole paths, as PEFT tries its `target_modules`. If it were free
/// to start after any dot, `(?!.*layers\.0\.).*q_proj` would start after the very part that it excludes.
fn matching_modules(expression: &str, weights: &[&TensorSpec]) -> Result<BTreeSet<String>, Box<fancy_regex::Error>> {
    // The expression must be valid by itself, or it could close the group that it is put in below.
    Regex::new(expression)?;
    if expression.contains("(?!") || expression.contains("(?=") {
        let modules = modules_with_path(&format!("^(?:{expression})$"), weights)?;
        if !modules.is_empty() {
            return Ok(modules);
        }
    }
    modules_with_path(&format!(r"^(?:.*\.)?(?:{expression})$"), weights)
}

fn modules_with_path(expression: &str, weights: &[&TensorSpec]) -> Result<BTreeSet<String>, Box<fancy_regex::Error>> {
    let regex = Regex::new(expression)?;
    let mut modules = BTreeSet::new();
    for spec in weights {
        if regex.is_match(spec.module())? {
            modules.insert(spec.module().to_owned());
        }
    }
    Ok(modules)
}
