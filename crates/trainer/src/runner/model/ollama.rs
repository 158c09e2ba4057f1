//! Finding the GGUF file of a model that Ollama has pulled.

use std::path::PathBuf;

use serde::Deserialize;
use tightfit_planner::internal::message;

use crate::Error;

/// What the name of such a model starts with.
pub const PREFIX: &str = "ollama:";
const REGISTRY: &str = "registry.ollama.ai";
const LAYER_TYPE: &str = "application/vnd.ollama.image.";

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

/// Where Ollama keeps its models: for one user, or as a service on Linux.
fn stores() -> Vec<PathBuf> {
    if let Some(folder) = std::env::var_os("OLLAMA_MODELS").filter(|folder| !folder.is_empty()) {
        return vec![folder.into()];
    }
    let homes = std::env::home_dir().into_iter().chain(["/usr/share/ollama".into()]);
    homes.map(|home| home.join(".ollama/models")).collect()
}

/// Where a store has the manifest of `[[HOST/]OWNER/]NAME[:TAG]`.
fn manifest_path(name: &str) -> Option<PathBuf> {
    let (model, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    let given: Vec<&str> = model.split('/').collect();
    let parts = [[REGISTRY, "library"].get(..3usize.checked_sub(given.len())?)?, &given, &[tag]].concat();
    let is_plain =
        |part: &&str| part.starts_with(|first: char| first.is_alphanumeric() || first == '_') && !part.contains('\\');
    parts.iter().all(is_plain).then(|| ["manifests"].iter().chain(&parts).collect())
}

/// The weights of the model that `ollama list` shows under `name`.
pub fn find(name: &str) -> Result<PathBuf, Error> {
    let refuse = |problem: String| Err(Error::ModelSource(message!("{PREFIX}{name} {problem}")));
    let Some(manifest) = manifest_path(name) else {
        return refuse("is not a name that `ollama list` would show".into());
    };
    let stores = stores();
    let Some(store) = stores.iter().find(|store| store.join(&manifest).is_file()) else {
        let places = Vec::from_iter(stores.iter().map(|store| store.display().to_string())).join(" or ");
        return refuse(format!(
            "is not in {places}. Run `ollama pull` for it, or set OLLAMA_MODELS to the folder of Ollama's models"
        ));
    };
    let Manifest { layers } = tightfit_store::internal::read_json(&store.join(&manifest))?;
    let layer = |kind: &str| layers.iter().find(|layer| layer.media_type.strip_prefix(LAYER_TYPE) == Some(kind));
    if layer("adapter").is_some() {
        return refuse("has an adapter of its own, which would be lost. Name the model that it was made from".into());
    }
    let hash = layer("model").and_then(|layer| layer.digest.strip_prefix("sha256:"));
    match hash.filter(|hash| hash.bytes().all(|digit| digit.is_ascii_hexdigit())) {
        Some(hash) => Ok(store.join("blobs").join(format!("sha256-{hash}"))),
        None => refuse("has no GGUF file. It may run in the cloud, or be stored for MLX. Choose another tag".into()),
    }
}

#[test]
fn a_name_gets_ollamas_defaults_and_stays_in_its_store() {
    for (name, path) in [
        ("llama3.2", Some("manifests/registry.ollama.ai/library/llama3.2/latest")),
        ("qwen3:0.6b", Some("manifests/registry.ollama.ai/library/qwen3/0.6b")),
        ("owner/model:q4", Some("manifests/registry.ollama.ai/owner/model/q4")),
        ("hf.co/owner/model:Q4_K_M", Some("manifests/hf.co/owner/model/Q4_K_M")),
        ("../model", None),
        ("model:", None),
        ("a/b/c/d", None),
    ] {
        assert_eq!(manifest_path(name), path.map(PathBuf::from), "{name}");
    }
}
