//! Rows stay whole, and a run that cannot succeed says so before it starts.

use crate::{Sandbox, number};

/// A sandbox with `long.csv`, which has three rows of about 1,900 tokens and one short row.
fn with_long_rows() -> Sandbox {
    let sandbox = Sandbox::new();
    let rows: String = (0..3).map(|row| format!("Count {row},{}\n", "1 2 3 ".repeat(315))).collect();
    sandbox.write("long.csv", format!("prompt,completion\n{rows}Sky?,Blue"));
    sandbox
}

#[test]
fn rows_stay_whole_in_training_and_evaluation_unless_a_length_is_given() {
    let sandbox = with_long_rows();
    let tokens = sandbox.json("data model --data long.csv --seq-len 2000")["tokens"].clone();
    assert!(number(&tokens) > 3.0 * 512.0 + 100.0);
    let run = sandbox.json("train model --data long.csv --out out --steps 1");
    assert_eq!(run["train_tokens"], tokens);
    assert_eq!(run["truncated_rows"], 0);
    assert!(!sandbox.text("out/train.toml").contains("seq-len"));

    let cut = sandbox.json("train model --data long.csv --out cut --steps 1 --seq-len 64 --allow-no-stop");
    assert_eq!(cut["truncated_rows"], 3);
    assert_eq!(sandbox.json("eval cut --data long.csv")["tokens"], tokens);

    // Plain text is cut into windows of the length that the run was trained with.
    sandbox.write("text.txt", "xy".repeat(400));
    let windows = |model| sandbox.json(&format!("eval {model} --data text.txt"))["rows"].clone();
    assert_eq!(windows("out"), 2);
    assert_eq!(windows("cut"), 13);
}

#[cfg(target_os = "linux")]
#[test]
fn a_row_that_exceeds_the_budget_is_refused_with_a_length_that_fits() {
    let sandbox = with_long_rows();
    let job = "train model --data long.csv --out out --steps 1 --rank 512 --allow-no-stop";
    let refusal = sandbox.fails(&format!("{job} --budget 1MB"), 3, &["smallest budget"]).stderr;
    let job = format!("{job} --budget {}", crate::budget::named_budget(&refusal) - 6e6);
    let refusal = sandbox.fails(&job, 3, &["longest row", "would cut 3 of 4 rows"]).stderr;
    let seq_len = refusal.split("too many: --seq-len ").nth(1).unwrap().split(' ').next().unwrap();
    assert_eq!(sandbox.json(&format!("{job} --seq-len {seq_len}"))["truncated_rows"], 3);
}

#[test]
fn a_length_that_cuts_the_stop_token_from_most_rows_is_refused() {
    let sandbox = with_long_rows();
    let job = "train model --data long.csv --out out --steps 1 --seq-len 64";
    sandbox.fails(job, 2, &["--seq-len 64", "stop token from 3 of 4 rows", "--allow-no-stop"]);
    sandbox.write("long.csv", sandbox.text("long.csv") + "\nSea?,Green\nFruit?,A pear");
    sandbox.json(job);
}

#[test]
fn a_stop_token_that_the_model_never_learnt_is_trained_or_else_refused() {
    // The embeddings have 300 rows, and the stop token's is the second. Untrained rows are all alike, or all zero.
    fn copy_the_last_row(embeddings: &mut [u8]) {
        let row_bytes = embeddings.len() / 300;
        embeddings.copy_within(299 * row_bytes.., row_bytes);
    }
    fn fill_with_zeros(embeddings: &mut [u8]) {
        let row_bytes = embeddings.len() / 300;
        embeddings[row_bytes..2 * row_bytes].fill(0);
    }
    for edit in [copy_the_last_row, fill_with_zeros] {
        let sandbox = Sandbox::new();
        sandbox.edit_tensor("model", "model.embed_tokens.weight", edit);
        let job = "train model --data chats.jsonl --steps 1";
        crate::assert_contains(&sandbox.succeeds(&format!("{job} --out rows")).stderr, "The base never learnt <|end|>");
        crate::assert_contains(&sandbox.text("rows/adapter_config.json"), "trainable_token_indices");

        sandbox.succeeds(&format!("{job} --out plain --allow-no-stop"));
        sandbox.fails(
            &format!("{job} --adapter plain --out out"),
            1,
            &["<|end|>", "never trained", "--modules-to-save"],
        );
        sandbox.fails(&format!("{job} --adapter plain --dry-run"), 1, &["never trained"]);
        sandbox.json(&format!("{job} --out out --method full"));
    }
}
