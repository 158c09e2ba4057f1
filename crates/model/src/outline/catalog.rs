//! The shapes of popular models, many of whose configs need a licence to download.

use std::path::Path;

use serde_json::{Map, Value};

use super::Outline;

/// Each line has a model's hub id, a space, and the fields of its config that decide its size.
const CATALOG: &str = include_str!("catalog.txt");
/// The endings that mark a version of a model, which has the same shapes as the others.
const VERSION_SUFFIXES: [&str; 6] = ["-hf", "-instruct", "-it", "-pt", "-chat", "-base"];

/// Each model's hub id and config.
fn entries() -> impl Iterator<Item = (&'static str, &'static str)> {
    CATALOG.lines().filter_map(|line| line.split_once(' '))
}

/// A hub id in lower case, without the words that mark a version of a model.
struct NormalizedId {
    owner: Option<String>,
    name: String,
}

impl NormalizedId {
    fn new(id: &str) -> Self {
        let id = id.to_lowercase();
        let (owner, mut name) = match id.split_once('/') {
            Some((owner, name)) => (Some(owner.into()), name),
            None => (None, id.as_str()),
        };
        for suffix in VERSION_SUFFIXES {
            name = name.strip_suffix(suffix).unwrap_or(name);
        }
        Self { owner, name: name.trim_start_matches("meta-").replace("-instruct-", "-") }
    }

    /// Whether it names the model `known`. An id without an owner matches any owner.
    fn matches(&self, known: &Self) -> bool {
        self.name == known.name && (self.owner.is_none() || self.owner == known.owner)
    }
}

impl Outline {
    /// The hub ids of the built-in models.
    pub fn built_in_ids() -> impl Iterator<Item = &'static str> {
        entries().map(|(id, _)| id)
    }

    /// A built-in model, by its hub id or the part after the slash, in any letter case.
    pub fn built_in(id: &str) -> Option<Self> {
        let (id, config) = Self::built_in_config(id)?;
        Some(Self::from_config(&config, Path::new(id)).expect("the catalog is tested"))
    }

    /// A built-in model's own hub id, and the fields of its config that decide its size.
    #[doc(hidden)]
    pub fn built_in_config(id: &str) -> Option<(&'static str, Map<String, Value>)> {
        let given = NormalizedId::new(id);
        let (id, config) = entries().find(|(known, _)| given.matches(&NormalizedId::new(known)))?;
        Some((id, serde_json::from_str(config).expect("the catalog is tested")))
    }
}
