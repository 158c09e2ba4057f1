//! No output replaces an input or the user's own file, and none is left half written.

use crate::Sandbox;

#[cfg(unix)]
#[test]
fn no_output_replaces_an_input_by_any_path_or_link() {
    let sandbox = Sandbox::new();
    sandbox.json("train model --data chats.jsonl --out adapter --steps 1");
    std::os::unix::fs::symlink("model", sandbox.path("link")).unwrap();
    std::fs::hard_link(sandbox.path("chats.jsonl"), sandbox.path("hard.jsonl")).unwrap();
    sandbox.write("run/metrics.jsonl", sandbox.text("chats.jsonl"));
    let everything = || ["model", "adapter", "run"].map(|folder| sandbox.files(folder));
    let before = everything();
    let commands = [
        "export adapter --to gguf --out model/model.safetensors",
        "export adapter --to gguf --out link/config.json",
        "export adapter --to gguf-adapter --out new/../model/tokenizer.json",
        "export adapter --out link",
        "generate adapter --data chats.jsonl --out adapter/adapter_model.safetensors",
        "generate adapter --data chats.jsonl --out hard.jsonl",
        "quantize model --out link",
        "train model --data run/metrics.jsonl --out run",
        "train adapter --data chats.jsonl --out adapter",
    ];
    for command in commands {
        sandbox.fails(&format!("{command} --overwrite"), 1, &["is an input"]);
        assert!(everything() == before, "{command}");
    }
}

#[test]
fn settings_and_cards_that_the_user_wrote_or_edited_are_left_alone() {
    let sandbox = Sandbox::new();
    let mine = "# Mine.\nmodel = '../model'\ndata = '../chats.jsonl'\nsteps = 1\n";
    sandbox.write("out/train.toml", mine);
    sandbox.fails("train model --data chats.jsonl --out out --resume", 1, &["not empty"]);
    for more in ["--resume", "--resume --steps 2", "--overwrite"] {
        sandbox.json(&format!("train --config out/train.toml --out out {more}"));
        assert_eq!(sandbox.text("out/train.toml"), mine);
    }

    sandbox.json("train model --data chats.jsonl --out ours --steps 1");
    let edited = sandbox.text("ours/train.toml").replace("steps = 1", "steps = 100");
    sandbox.write("ours/train.toml", &edited);
    let card = sandbox.text("ours/README.md") + "My notes.\n";
    sandbox.write("ours/README.md", &card);
    sandbox.json("train model --data chats.jsonl --out ours --steps 2 --resume");
    assert_eq!(sandbox.text("ours/train.toml"), edited);
    assert_eq!(sandbox.text("ours/README.md"), card);
}

#[test]
fn only_a_dead_commands_partial_files_are_removed_and_only_by_an_accepted_command() {
    let sandbox = Sandbox::new();
    let live = tightfit_store::internal::AtomicFile::with_text(&sandbox.path("out/live.txt"), "live").unwrap();
    sandbox.write("out/.partial-tightfit-dead00", "dead");
    sandbox.write("out/.partial-notes", "mine");
    let before = sandbox.files("out");
    sandbox.fails("export model --out out", 1, &["not empty"]);
    assert!(sandbox.files("out") == before);

    sandbox.json("export model --out out/model.gguf");
    live.commit().unwrap();
    let hidden = sandbox.files("out").into_keys().filter(|name| name.starts_with('.'));
    assert_eq!(Vec::from_iter(hidden), [".partial-notes"]);
}

#[cfg(unix)]
#[test]
fn a_signal_removes_a_file_that_is_half_written() {
    let sandbox = Sandbox::new();
    // A merged export copies this file after it has written the weights. The file is a pipe, so the export waits there.
    assert!(std::process::Command::new("mkfifo").arg(sandbox.path("model/merges.txt")).status().unwrap().success());
    for signal in ["-INT", "-TERM", "-HUP"] {
        let mut child = sandbox.command("export model --out out").stderr(std::process::Stdio::null()).spawn().unwrap();
        let pipe = std::fs::File::options().write(true).open(sandbox.path("model/merges.txt")).unwrap();
        assert!(std::fs::read_dir(sandbox.path("out")).unwrap().count() > 0);
        crate::runs::send(signal, &child);
        assert!(!child.wait().unwrap().success());
        drop(pipe);
        assert!(sandbox.files("out").is_empty(), "{signal}");
    }
}

#[test]
fn predictions_have_the_format_of_their_files_name_and_cells_stay_text() {
    let sandbox = Sandbox::new();
    sandbox.write("rows.jsonl", "{\"text\": \"=1+1\", \"id\": 1.10}\n{\"text\": \"a,\\\"b\", \"note\": \"-5\"}");
    let written = |name: &str| {
        sandbox.json(&format!("generate model --data rows.jsonl --max-tokens 1 --out {name}"));
        sandbox.text(name)
    };
    let table = written("out.csv");
    let rows: Vec<Vec<String>> = csv::Reader::from_reader(table.as_bytes()).deserialize().map(Result::unwrap).collect();
    assert!(table.starts_with("text,id,prediction,finish_reason,note\n"), "{table}");
    assert_eq!(rows[0][..2], ["'=1+1", "1.10"]);
    assert_eq!(rows[1][0], "a,\"b");
    assert_eq!(rows[1][4], "-5");
    assert!(written("out.jsonl").contains("\"id\":1.10,"));
    let array: serde_json::Value = serde_json::from_str(&written("out.json")).unwrap();
    assert_eq!(array[1]["finish_reason"], "length");
    sandbox.fails("generate model --data rows.jsonl --out out.xlsx", 2, &[".xlsx", ".csv"]);
}
