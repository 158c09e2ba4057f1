//! The repository's fixtures, and copies of them for a test to change.

use std::path::{Path, PathBuf};

/// A path under the repository's `fixtures/`.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)
}

/// Reads a JSON file.
pub fn read_json(path: impl AsRef<Path>) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Copies the files of a fixture folder into `to`, for a test to damage.
pub fn copy_fixture(name: &str, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
    }
}

/// Reads a JSON file, changes it with `edit`, and writes it back.
pub fn edit_json(path: impl AsRef<Path>, edit: impl FnOnce(&mut serde_json::Value)) {
    let mut value = read_json(&path);
    edit(&mut value);
    std::fs::write(path, value.to_string()).unwrap();
}
