//! A temporary folder in which a test runs the command.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tightfit_testkit::{Tensors, copy_fixture, fixture};

use crate::{assert_contains, number};

/// A working folder that holds the tiny Llama as `model` and three conversations as `chats.jsonl`.
///
/// Commands see only the sandbox's own environment, in which the hub's cache is empty and downloads are off.
pub struct Sandbox {
    pub folder: tempfile::TempDir,
    pub environment: BTreeMap<&'static str, String>,
}

/// What a finished command left behind.
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Runs `command` to its end.
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// The object that `--json` printed.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {}", self.stderr))
    }
}

impl Sandbox {
    pub fn new() -> Self {
        Self::in_folder(tempfile::tempdir().unwrap())
    }

    /// A sandbox among the build's files, as the system's temporary folder may be in memory.
    pub fn on_disk() -> Self {
        Self::in_folder(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn in_folder(folder: tempfile::TempDir) -> Self {
        copy_fixture("llama", &folder.path().join("model"));
        fs::copy(fixture("chats.jsonl"), folder.path().join("chats.jsonl")).unwrap();
        let hub_home = folder.path().join("hf").display().to_string();
        let environment = BTreeMap::from([("HF_HOME", hub_home), ("HF_HUB_OFFLINE", "1".into())]);
        Self { folder, environment }
    }

    /// Copies a fixture's model here under its own name, with the Llama's tokenizer.
    pub fn add_model(&self, name: &str) {
        copy_fixture(name, &self.path(name));
        for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
            fs::copy(self.path("model").join(file), self.path(name).join(file)).unwrap();
        }
    }

    /// The loss on `chats.jsonl` of the model that these arguments name.
    #[track_caller]
    pub fn loss_of(&self, model: &str) -> Value {
        self.json(&format!("eval {model} --data chats.jsonl"))["loss"].take()
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file, and creates its folder if necessary.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    #[track_caller]
    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    #[track_caller]
    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// The objects in a JSONL file.
    #[track_caller]
    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        self.text(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The contents of every file in a folder, by the file's name.
    pub fn files(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(self.path(folder)).unwrap().map(Result::unwrap) {
            files.insert(entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
        }
        files
    }

    /// Changes the bytes of one tensor of the model in the folder `model`.
    pub fn edit_tensor(&self, model: &str, name: &str, edit: impl FnOnce(&mut [u8])) {
        let path = self.path(model).join("model.safetensors");
        let mut file = fs::read(&path).unwrap();
        // The file holds the header's length in 8 bytes, then the header, and then the tensors.
        let header_len = u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
        let (header, tensors) = file[8..].split_at_mut(header_len);
        let header: Value = serde_json::from_slice(header).unwrap();
        let offsets = &header[name]["data_offsets"];
        edit(&mut tensors[number(&offsets[0]) as usize..number(&offsets[1]) as usize]);
        fs::write(path, file).unwrap();
    }

    /// The command with these arguments, which are split at spaces. Add one that contains a space with `Command::arg`.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tightfit"));
        command.args(arguments.split_whitespace()).current_dir(self.folder.path());
        command.env_clear().envs(&self.environment);
        command
    }

    /// Runs a command, whether or not it succeeds.
    pub fn run(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn succeeds(&self, arguments: &str) -> Outcome {
        let outcome = self.run(arguments);
        assert_eq!(outcome.code, 0, "{arguments}: {}", outcome.stderr);
        outcome
    }

    /// Runs a command that must succeed, with `--json`, and returns its result.
    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.succeeds(&format!("{arguments} --json")).json()
    }

    /// Runs a command that must exit with `code`, and print exactly one error that has all of `words`.
    #[track_caller]
    pub fn fails(&self, arguments: &str, code: i32, words: &[&str]) -> Outcome {
        let outcome = self.run(arguments);
        assert_eq!(outcome.code, code, "{arguments}: {}", outcome.stderr);
        let errors: Vec<_> = outcome.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert_eq!(errors.len(), 1, "{arguments}: {}", outcome.stderr);
        for word in words {
            assert_contains(errors[0], word);
        }
        outcome
    }
}

/// The loss that the Python stack gives for a fixture's model in one of its runs.
pub fn loss_in_python(model: &str, run: &str) -> Value {
    let expected = Tensors::open(fixture(&format!("{model}-expected.safetensors")));
    expected.floats(&format!("{run}.loss")).sum().into()
}
