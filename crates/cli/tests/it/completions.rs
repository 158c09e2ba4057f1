//! The script that `completions` prints works in a real shell.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::Sandbox;

#[test]
fn bash_completes_commands_and_options() {
    let script = Sandbox::new().run("completions bash").stdout;
    let ask = "COMP_WORDS=(tightfit train --eval-s); COMP_CWORD=2; _tightfit tightfit --eval-s train; echo $COMPREPLY";
    let mut bash = Command::new("bash").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    bash.stdin.take().unwrap().write_all((script + ask).as_bytes()).unwrap();
    assert_eq!(bash.wait_with_output().unwrap().stdout, b"--eval-split\n");
}
