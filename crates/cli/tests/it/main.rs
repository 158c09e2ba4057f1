//! The command as a user runs it, on the tiny fixture models and with no network.

mod bases;
#[cfg(target_os = "linux")]
mod budget;
mod data;
mod export;
mod first_release;
mod held_out;
mod hub;
mod messages;
mod outputs;
mod plan;
mod prompts;
mod quantize;
mod refusals;
mod released_manual;
mod runs;
mod train;
mod using;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// A working folder with the tiny model as `model`, the chats as `chats.jsonl`, and its own empty hub cache.
struct Sandbox {
    folder: tempfile::TempDir,
    environment: Vec<(&'static str, String)>,
}

struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Sandbox {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        tightfit_testkit::copy_fixture("llama", &folder.path().join("model"));
        std::fs::copy(tightfit_testkit::fixture("chats.jsonl"), folder.path().join("chats.jsonl")).unwrap();
        let environment =
            vec![("HF_HOME", folder.path().join("hf").display().to_string()), ("HF_HUB_OFFLINE", "1".into())];
        Self { folder, environment }
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// Every file in a folder, by its name.
    fn files(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let entries = std::fs::read_dir(self.path(folder)).unwrap().map(Result::unwrap);
        entries.map(|entry| (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())).collect()
    }

    /// Changes the bytes of one of a model's tensors.
    fn edit_tensor(&self, model: &str, name: &str, edit: impl FnOnce(&mut [u8])) {
        let path = self.path(model).join("model.safetensors");
        let mut file = std::fs::read(&path).unwrap();
        let start = 8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
        let header: Value = serde_json::from_slice(&file[8..start]).unwrap();
        let [from, to] = [0, 1].map(|end| start + number(&header[name]["data_offsets"][end]) as usize);
        edit(&mut file[from..to]);
        std::fs::write(path, file).unwrap();
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tightfit"));
        command.args(arguments.split_whitespace()).current_dir(self.folder.path());
        command.env_clear().envs(self.environment.iter().cloned());
        command
    }

    fn run(&self, arguments: &str) -> Outcome {
        let output = self.command(arguments).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        let outcome = self.run(&format!("{arguments} --json"));
        assert_eq!(outcome.code, 0, "{}", outcome.stderr);
        serde_json::from_str(&outcome.stdout).unwrap()
    }

    /// Checks for the exit code, and for one message that has all of `words`.
    #[track_caller]
    fn fails(&self, arguments: &str, code: i32, words: &[&str]) -> Outcome {
        let outcome = self.run(arguments);
        let errors: Vec<_> = outcome.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(outcome.code == code && errors.len() == 1, "{arguments}: exit {}: {}", outcome.code, outcome.stderr);
        assert!(words.iter().all(|word| errors[0].contains(word)), "expected {words:?} in: {}", errors[0]);
        outcome
    }
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

#[cfg(unix)]
#[test]
fn bash_completes_commands_and_options() {
    let script = Sandbox::new().run("completions bash").stdout;
    let ask = "COMP_WORDS=(tightfit train --eval-s); COMP_CWORD=2; _tightfit tightfit --eval-s train; echo $COMPREPLY";
    let mut bash =
        Command::new("bash").stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped()).spawn().unwrap();
    std::io::Write::write_all(&mut bash.stdin.take().unwrap(), (script + ask).as_bytes()).unwrap();
    assert_eq!(bash.wait_with_output().unwrap().stdout, b"--eval-split\n");
}
