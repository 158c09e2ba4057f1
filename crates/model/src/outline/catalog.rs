//! The shapes of popular models, many of whose configs need a licence to download.

use std::path::Path;

use serde_json::{Map, Value};

use super::Outline;

/// A line for each model: its hub id, a space, and the fields of its config that decide its size.
const CATALOG: &str = include_str!("catalog.txt");
/// Tuned versions have their base's shapes.
const SUFFIXES: [&str; 6] = ["-hf", "-instruct", "-it", "-pt", "-chat", "-base"];

fn entries() -> impl Iterator<Item = (&'static str, &'static str)> {
    CATALOG.lines().filter_map(|line| line.split_once(' '))
}

/// The owner, if any, and the name without the words that mark a tuned version.
fn parts(id: &str) -> (Option<String>, String) {
    let id = id.to_lowercase();
    let (owner, name) = id.split_once('/').map_or((None, &*id), |(owner, name)| (Some(owner.into()), name));
    let name = SUFFIXES.iter().fold(name, |name, suffix| name.strip_suffix(suffix).unwrap_or(name));
    (owner, name.trim_start_matches("meta-").replace("-instruct-", "-"))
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

    /// Its hub id, and the fields of its config that decide its size.
    #[doc(hidden)]
    pub fn built_in_config(id: &str) -> Option<(&'static str, Map<String, Value>)> {
        let (owner, name) = parts(id);
        let (id, config) = entries().find(|(known, _)| {
            let (known_owner, known_name) = parts(known);
            known_name == name && (owner.is_none() || owner == known_owner)
        })?;
        Some((id, serde_json::from_str(config).expect("the catalog is tested")))
    }
}
