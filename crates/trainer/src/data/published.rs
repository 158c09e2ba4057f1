//! A data set on the hub: its id, and which of its files make which split.
//!
//! The `configs` of its card say that, as the hub's guide to manual configuration describes. Without them, the files' names do.

use std::path::Path;

use glob::{MatchOptions, Pattern};
use indexmap::IndexMap;
use serde_json::Value;
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use super::files::Format;
use super::folder::{Split, is_passed_over};
use super::row::quoted;

/// A name such as `openai/gsm8k`, perhaps with `@` and a branch, a tag or a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataSetId<'a> {
    pub id: &'a str,
    pub revision: Option<&'a str>,
}

impl<'a> DataSetId<'a> {
    /// Reads `name` as an id, unless it is likelier to be a path from `folder`, even a mistyped one.
    pub fn of(name: &'a Path, folder: &Path) -> Option<Self> {
        let text = name.to_str()?;
        let (id, revision) = text.split_once('@').map_or((text, None), |(id, revision)| (id, Some(revision)));
        let (owner, repository) = id.split_once('/')?;
        let is_word = |word: &str| word.starts_with(char::is_alphanumeric) && !word.contains(['/', '\\', ':', ' ']);
        let is_path = folder.join(owner).exists() || Format::of(Path::new(id)) != Format::Unknown;
        (is_word(owner) && is_word(repository) && !is_path).then_some(Self { id, revision })
    }
}

/// The files of each split of one subset, by the split's name.
#[derive(Debug, PartialEq, Eq)]
pub struct Splits<'a>(IndexMap<&'a str, Vec<&'a str>>);

/// A value that may be one item or a list of them.
fn one_or_more(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}

fn name_of(subset: &Value) -> &str {
    subset["config_name"].as_str().unwrap_or("default")
}

/// The entry of `card`'s `configs` that is `wanted`, or else the default one. A card that has none has only a default.
fn choose_subset<'a>(card: &'a Value, wanted: Option<&str>) -> Result<&'a Value, Message> {
    let subsets = match one_or_more(&card["configs"]) {
        [] => std::slice::from_ref(&Value::Null),
        listed => listed,
    };
    let named = |name: &str| subsets.iter().find(|subset| name_of(subset) == name);
    let chosen = match (wanted, subsets) {
        (Some(name), _) => named(name),
        (None, [only]) => Some(only),
        (None, _) => subsets.iter().find(|subset| subset["default"] == true).or(named("default")),
    };
    let names = quoted(subsets.iter().map(name_of));
    chosen.ok_or_else(|| match wanted {
        Some(name) => message!("it has no subset {}. It has {names}", quoted([name])),
        None => message!("it has the subsets {names}. Choose one with {}", Setting::named("subset")),
    })
}

impl<'a> Splits<'a> {
    /// Sorts the `files` of a data set whose card has this metadata.
    pub fn of(files: &'a [String], card: &'a Value, subset: Option<&str>) -> Result<Self, Message> {
        // Where the card lists no subsets, a folder may be one.
        let is_folder =
            |name: &&str| card["configs"].is_null() && files.iter().any(|file| Path::new(file).starts_with(name));
        let own_folder = subset.filter(is_folder);
        let subset = choose_subset(card, subset.filter(|_| own_folder.is_none()))?;
        let folder = own_folder
            .or(subset["data_dir"].as_str())
            .map_or(String::new(), |folder| format!("{}/", folder.trim_end_matches('/')));
        let is_data =
            |file: &&str| Format::of(Path::new(file)) != Format::Unknown && !file.split('/').any(is_passed_over);
        let mut files =
            Vec::from_iter(files.iter().map(String::as_str).filter(|file| file.starts_with(&folder)).filter(is_data));
        files.sort_unstable();

        let mut splits: IndexMap<&str, Vec<&str>> = IndexMap::new();
        let entries = one_or_more(&subset["data_files"]);
        for entry in entries {
            let split = entry["split"].as_str().unwrap_or("train");
            for text in one_or_more(entry.get("path").unwrap_or(entry)).iter().filter_map(Value::as_str) {
                let pattern = Pattern::new(text.trim_start_matches("./"))
                    .map_err(|cause| message!("its card has the pattern {text}: {cause}"))?;
                let within_folders = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
                let matching = files.iter().filter(|file| pattern.matches_with(&file[folder.len()..], within_folders));
                splits.entry(split).or_default().extend(matching);
            }
        }
        if entries.is_empty() {
            let split_of = |file: &str| Split::named_in(Path::new(&file[folder.len()..]));
            // As in Python's `datasets`, files with no split in their names are used only if there are no others.
            let has_names = files.iter().any(|file| split_of(file).is_some());
            for file in files {
                if let Some(split) = split_of(file).or((!has_names).then_some(Split::Training)) {
                    splits.entry(split.name()).or_default().push(file);
                }
            }
        }
        splits.retain(|_, files| !files.is_empty());
        if splits.is_empty() {
            return Err(
                "it has no data file, such as Parquet, JSONL or CSV. A script that loads data is never run".into()
            );
        }
        Ok(Self(splits))
    }

    /// The split that is to the `training` one what `test_prefs` is to `train_prefs`, if there is one.
    pub fn held_out_from(&self, training: &str) -> Option<&'a str> {
        let names = [Split::Validation, Split::Test].map(|kind| training.replace(Split::Training.name(), kind.name()));
        names.iter().filter(|name| *name != training).find_map(|name| Some(*self.0.get_key_value(name.as_str())?.0))
    }

    /// The files of the split that is `wanted`, or else of the only one of the first of `kinds` that there is.
    pub fn files(&self, wanted: Option<&str>, kinds: &[Split]) -> Result<&[&'a str], Message> {
        let names = quoted(self.0.keys().copied());
        if let Some(name) = wanted {
            return self
                .0
                .get(name)
                .map(Vec::as_slice)
                .ok_or_else(|| message!("it has no split {}. It has {names}", quoted([name])));
        }
        let of_kind =
            |kind: &Split| Vec::from_iter(self.0.keys().filter(|name| Split::named_in(Path::new(name)) == Some(*kind)));
        match kinds.iter().map(of_kind).find(|names| !names.is_empty()).as_deref() {
            Some([only]) => Ok(&self.0[**only]),
            _ => Err(message!("it has the splits {names}. Choose one with {}", Setting::named("split"))),
        }
    }
}
