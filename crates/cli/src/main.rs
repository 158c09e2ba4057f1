//! The `tightfit` command.

fn main() -> std::process::ExitCode {
    tightfit::run(std::env::args_os()).into()
}
