//! Other people's programs, installed under `target/peers` when first needed, and a way to run them and ours.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// conda-forge's packages, in their builds for the CPU.
const LLAMA_CPP: &str = "llama.cpp=9222=cpu*";
const OLLAMA: &str = "ollama=0.24.0=cpu*";
const LLAMA_CPP_SOURCE: &str = "llama-cpp-python==0.3.38";

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the repository")
}

/// What a command prints, if it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

pub fn json(command: &mut Command) -> Result<Value> {
    serde_json::from_str(&output(command)?).with_context(|| format!("{command:?} did not print JSON"))
}

/// The `tightfit` command, in a process of its own.
pub fn tightfit(arguments: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("tightfit").args(arguments.split_whitespace()).arg("--json");
    Ok(command)
}

/// The folder of programs of an installation that `install` makes, unless it has been made for `version`.
fn installed(name: &str, version: &str, install: impl FnOnce(&Path) -> Result<String>) -> Result<PathBuf> {
    let folder = repository().join("target/peers").join(name);
    if std::fs::read_to_string(folder.join("installed")).ok().as_deref() != Some(version) {
        eprintln!("Installing {name} in {}", folder.display());
        let _ = std::fs::remove_dir_all(&folder);
        install(&folder)?;
        std::fs::write(folder.join("installed"), version)?;
    }
    Ok(folder.join("bin"))
}

/// The programs of the virtual environment `name`, which has these requirements.
pub fn environment(name: &str, requirements: &str) -> Result<PathBuf> {
    installed(name, requirements, |folder| {
        output(Command::new("python3").args(["-m", "venv"]).arg(folder))?;
        output(Command::new(folder.join("bin/pip")).arg("install").args(requirements.lines()))
    })
}

/// Those of `tools/requirements.txt`, which takes 6 GB.
pub fn python_stack() -> Result<PathBuf> {
    environment("python", &std::fs::read_to_string(repository().join("tools/requirements.txt"))?)
}

fn script_in(programs: &Path, script: &str) -> Command {
    let mut command = Command::new(programs.join("python"));
    command.arg(repository().join("tools").join(script));
    command
}

/// Times llama.cpp in a build for this CPU, which takes some minutes to make. conda-forge's has no AVX2.
pub fn llama_cpp_timer() -> Result<Command> {
    Ok(script_in(&environment("llama-cpp-python", LLAMA_CPP_SOURCE)?, "time_llama_cpp.py"))
}

/// A script of `tools/`, on the Python stack.
pub fn python(script: &str) -> Result<Command> {
    let mut command = script_in(&python_stack()?, script);
    // Keeping freed memory makes PyTorch about a fifth faster.
    command.env("MALLOC_TRIM_THRESHOLD_", "8000000000").env("MALLOC_MMAP_THRESHOLD_", "2000000000");
    Ok(command)
}

fn from_conda_forge(name: &str, package: &str) -> Result<PathBuf> {
    installed(name, package, |folder| {
        output(
            Command::new("micromamba")
                .args(["create", "--yes", "--channel", "conda-forge", package, "--prefix"])
                .arg(folder),
        )
    })
}

pub fn llama_cpp() -> Result<PathBuf> {
    from_conda_forge("llama.cpp", LLAMA_CPP)
}

pub fn ollama() -> Result<PathBuf> {
    from_conda_forge("ollama", OLLAMA)
}
