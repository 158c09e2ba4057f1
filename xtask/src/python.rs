//! The Python package: its wheel, and its tests with and without PyTorch.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::peers::{self, output, repository};

/// The tests that run in an environment without PyTorch, which shows that the package does not need it.
const TESTS_WITHOUT_PYTORCH: [&str; 2] = ["test_package.py", "test_jobs.py"];

/// The tests that each wait for processes of one thread, and so run beside the others.
const MEMORY_TESTS: &str = "test_memory.py";

#[derive(clap::Args)]
pub struct Options {
    /// Arguments for pytest, in the tests that need PyTorch
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    arguments: Vec<String>,
}

/// Builds the wheel with the Python environment whose `bin` folder is `programs`, and returns its path.
fn build_wheel(programs: &Path) -> Result<PathBuf> {
    let folder = repository().join("target/wheels");
    let _ = std::fs::remove_dir_all(&folder);
    let mut maturin = Command::new(programs.join("maturin"));
    // What `cargo run` sets would make build scripts, and so everything, run again.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            maturin.env_remove(name);
        }
    }
    maturin.args(["build", "--release", "--locked", "--interpreter"]).arg(programs.join("python"));
    output(maturin.arg("--out").arg(&folder).current_dir(repository().join("crates/python")))?;
    Ok(std::fs::read_dir(&folder)?.next().context("maturin made no wheel")??.path())
}

fn install(programs: &Path, wheel: &Path) -> Result<()> {
    output(Command::new(programs.join("pip")).args(["install", "--force-reinstall", "--no-deps"]).arg(wheel))?;
    Ok(())
}

/// Builds the wheel and adds it to the Python stack.
pub fn install_wheel() -> Result<PathBuf> {
    let programs = peers::python_stack()?;
    let wheel = build_wheel(&programs)?;
    install(&programs, &wheel)?;
    Ok(wheel)
}

fn pytest(programs: &Path, arguments: &[impl AsRef<std::ffi::OsStr>]) -> Result<()> {
    let mut command = Command::new(programs.join("pytest"));
    command.args(["--quiet", "-p", "no:cacheprovider"]).args(arguments);
    ensure!(command.current_dir(repository().join("crates/python/tests")).status()?.success(), "a test failed");
    Ok(())
}

pub fn test(options: &Options) -> Result<()> {
    let wheel = install_wheel()?;
    let without_pytorch = peers::environment("python-bare", "numpy\npytest")?;
    install(&without_pytorch, &wheel)?;
    pytest(&without_pytorch, &TESTS_WITHOUT_PYTORCH)?;

    let programs = peers::python_stack()?;
    let mut arguments = Vec::from(TESTS_WITHOUT_PYTORCH.map(|file| format!("--ignore={file}")));
    if !options.arguments.is_empty() {
        arguments.extend_from_slice(&options.arguments);
        return pytest(&programs, &arguments);
    }
    arguments.push(format!("--ignore={MEMORY_TESTS}"));
    let (memory, others) = std::thread::scope(|scope| {
        let memory = scope.spawn(|| pytest(&programs, &[MEMORY_TESTS]));
        let others = pytest(&programs, &arguments);
        (memory.join().expect("starting pytest does not panic"), others)
    });
    memory.and(others)
}
