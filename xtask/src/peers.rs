//! Runs the programs that tightfit is compared with, and tightfit itself.
//!
//! Each of the other programs is installed under `target/peers` when it is first needed.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// conda-forge's packages, in their builds for the CPU.
const LLAMA_CPP: &str = "llama.cpp=9222=cpu*";
const OLLAMA: &str = "ollama=0.24.0=cpu*";
/// The package on PyPI that builds llama.cpp from its source.
const LLAMA_CPP_SOURCE: &str = "llama-cpp-python==0.3.38";
/// These variables make glibc keep freed memory, which makes PyTorch about a fifth faster.
pub const TUNED_ALLOCATOR: [(&str, &str); 2] =
    [("MALLOC_TRIM_THRESHOLD_", "8000000000"), ("MALLOC_MMAP_THRESHOLD_", "2000000000")];

/// The root of this repository.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the repository")
}

/// Runs a command and returns what it printed. If it fails, the error holds its messages.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs a command and returns the JSON that it printed.
pub fn json(command: &mut Command) -> Result<Value> {
    serde_json::from_str(&output(command)?).with_context(|| format!("{command:?} did not print JSON"))
}

/// The `tightfit` command with `arguments`, which are separated by spaces, and with `--json`.
pub fn tightfit(arguments: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("tightfit").args(arguments.split_whitespace()).arg("--json");
    Ok(command)
}

/// Returns the `bin` folder of the installation called `name`.
///
/// Unless that has been made for this `version` before, `install` is first called with the folder to make it in.
fn installed(name: &str, version: &str, install: impl FnOnce(&Path) -> Result<String>) -> Result<PathBuf> {
    let folder = repository().join("target/peers").join(name);
    let version_file = folder.join("installed");
    let is_current = std::fs::read_to_string(&version_file).is_ok_and(|installed| installed == version);
    if !is_current {
        eprintln!("Installing {name} in {}", folder.display());
        let _ = std::fs::remove_dir_all(&folder);
        install(&folder)?;
        std::fs::write(version_file, version)?;
    }
    Ok(folder.join("bin"))
}

/// The `bin` folder of the Python environment called `name`, which has these requirements, one a line.
pub fn environment(name: &str, requirements: &str) -> Result<PathBuf> {
    installed(name, requirements, |folder| {
        output(Command::new("python3").args(["-m", "venv"]).arg(folder))?;
        output(Command::new(folder.join("bin/pip")).arg("install").args(requirements.lines()))
    })
}

/// The `bin` folder of the environment with PyTorch and all else in `tools/requirements.txt`. It takes 6 GB.
pub fn python_stack() -> Result<PathBuf> {
    environment("python", &std::fs::read_to_string(repository().join("tools/requirements.txt"))?)
}

/// The command that runs a script of `tools/` with the Python in the folder `programs`.
fn script_in(programs: &Path, script: &str) -> Command {
    let mut command = Command::new(programs.join("python"));
    command.arg(repository().join("tools").join(script));
    command
}

/// The command that times llama.cpp. conda-forge's build has no AVX2, so this one is built for this CPU, which takes
/// some minutes.
pub fn llama_cpp_timer() -> Result<Command> {
    Ok(script_in(&environment("llama-cpp-python", LLAMA_CPP_SOURCE)?, "time_llama_cpp.py"))
}

/// The command that runs a script of `tools/` in the [`python_stack`].
pub fn python(script: &str) -> Result<Command> {
    let mut command = script_in(&python_stack()?, script);
    command.envs(TUNED_ALLOCATOR);
    Ok(command)
}

fn from_conda_forge(name: &str, package: &str) -> Result<PathBuf> {
    installed(name, package, |folder| {
        let mut micromamba = Command::new("micromamba");
        output(micromamba.args(["create", "--yes", "--channel", "conda-forge", package, "--prefix"]).arg(folder))
    })
}

/// The folder of llama.cpp's programs.
pub fn llama_cpp() -> Result<PathBuf> {
    from_conda_forge("llama.cpp", LLAMA_CPP)
}

/// The folder of Ollama's program.
pub fn ollama() -> Result<PathBuf> {
    from_conda_forge("ollama", OLLAMA)
}
