//! Choosing among the GGUF files of a model on the hub.

use anyhow::{Result, bail};
use tightfit_model::internal::gguf_parts;

/// Whether a file's name has `quantization` as a word of its own, so that `Q4_K` does not take `Q4_K_M`, nor `F16` `BF16`.
fn has_word(file: &str, quantization: &str) -> bool {
    let words = format!("-{}-", file.replace(['.', '/'], "-"));
    words.to_lowercase().contains(&format!("-{}-", quantization.to_lowercase()))
}

/// The first part of the one model among `files` that `choice` names, by a file or by its quantization.
pub(super) fn choose(id: &str, files: &[String], choice: &str) -> Result<String> {
    // An image encoder has a file of its own, which is often named after a quantization too.
    let is_model = |file: &&String| file.ends_with(".gguf") && !file.to_lowercase().contains("mmproj");
    let models: Vec<&str> =
        files.iter().filter(is_model).filter(|file| gguf_parts(file)[0] == **file).map(String::as_str).collect();
    let is_chosen =
        |file: &&str| if choice.ends_with(".gguf") { *file == gguf_parts(choice)[0] } else { has_word(file, choice) };
    match Vec::from_iter(models.iter().copied().filter(is_chosen))[..] {
        [file] => Ok(file.into()),
        [] if models.is_empty() => bail!("{id} has no GGUF file. Leave out {choice} to use its safetensors"),
        [] => bail!("{id} has no GGUF file for {choice}. It has {}", models.join(", ")),
        ref several => {
            bail!("{id} has several files for {choice}. Name one, as in {id}:{}, of {}", several[0], several.join(", "))
        }
    }
}

#[test]
fn a_choice_is_a_whole_word_of_one_models_name() {
    let files = [
        "README.md",
        "m-Q4_K_M.gguf",
        "m-Q4_K.gguf",
        "m.BF16.gguf",
        "mmproj-F16.gguf",
        "m-Q6_K.gguf",
        "m-imat-Q6_K.gguf",
        "Q8_0/m-Q8_0-00002-of-00002.gguf",
        "Q8_0/m-Q8_0-00001-of-00002.gguf",
    ];
    let chosen = |choice| choose("o/r", &files.map(String::from), choice).unwrap_or_else(|error| error.to_string());
    assert_eq!(chosen("q4_k_m"), "m-Q4_K_M.gguf");
    assert_eq!(chosen("Q4_K"), "m-Q4_K.gguf");
    assert_eq!(chosen("Q8_0"), "Q8_0/m-Q8_0-00001-of-00002.gguf");
    assert_eq!(chosen("m-Q6_K.gguf"), "m-Q6_K.gguf");
    assert!(chosen("F16").starts_with("o/r has no GGUF file for F16. It has m-Q4_K_M.gguf, "));
    assert!(chosen("Q6_K").starts_with("o/r has several files for Q6_K"));
}
