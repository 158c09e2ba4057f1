//! Data files as people save them.

use proptest::prelude::*;
use serde_json::json;
use tightfit_testkit::{assert_error, fixture};
use tightfit_trainer::{Dataset, Place, Reading, Tokenizer};

use crate::data::{Folder, chats};

const CLEAN: &str = r#"{"text": "Café, \"fine\"", "label": "good"}
{"text": "Two\nlines; 5 €", "label": "bad"}"#;
const CSV: &str = "text,label\n\"Café, \"\"fine\"\"\",good\n\"Two\nlines; 5 €\",bad\n";

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn every_way_of_saving_rows_gives_the_same_tokens() {
    let (folder, array) = (Folder::new(), format!("[{}]", CLEAN.replace("}\n", "},")));
    let pretty = format!("{:#}", serde_json::from_str::<serde_json::Value>(&array).unwrap());
    let files: [(&str, Vec<u8>); 16] = [
        ("a.jsonl", format!("\u{FEFF}\r\n{}\r\n \r\n", CLEAN.replace('\n', "\r\n")).into()),
        ("a.jsonl", utf16(&format!("\u{FEFF}{CLEAN}"), u16::to_be_bytes)),
        ("a.json", CLEAN.into()),
        ("a.json", array.clone().into()),
        ("a.jsonl", pretty.clone().into()),
        ("a.json", pretty.trim_matches(['[', ']']).replace("},", "}").into()),
        ("no-extension", array.into()),
        ("no-extension", CSV.into()),
        ("a.csv", CSV.replace('\n', "\r\n").into()),
        ("a.CSV", CSV.replace('\n', "\r").into()),
        ("a.csv", utf16(CSV, u16::to_le_bytes)),
        ("a.csv", encoding_rs::WINDOWS_1252.encode(CSV).0.into()),
        ("a.csv", "sep=;\nTickets, May;\n;\n Text ;LABEL;\nCafé, \"fine\";good;\n;;\n\"Two\nlines; 5 €\";bad".into()),
        ("a.csv", ",label, text\n0,good, \"Café, \"\"fine\"\"\"\n,label, text\n1,bad, \"Two\nlines; 5 €\"\n".into()),
        ("a.tsv", "text\tlabel\nCafé, \"fine\"\tgood\n\"Two\nlines; 5 €\"\tbad\n".into()),
        ("a.csv", "text|label\nCafé, \"fine\"|good\n\"Two\nlines; 5 €\"|bad\n".into()),
    ];
    for (name, bytes) in files {
        let (data, shown) = (folder.read(name, &bytes, 512), String::from_utf8_lossy(&bytes));
        assert_eq!(data.expect(&shown).0.fingerprint(), folder.rows(CLEAN).fingerprint(), "{shown}");
    }
    let unquoted = folder.read("a.tsv", "text\tlabel\n\"Hi\", she said\tgood\n\"x\tbad\n", 512).unwrap().0;
    let expected = [json!({"text": "\"Hi\", she said", "label": "good"}), json!({"text": "\"x", "label": "bad"})];
    assert_eq!(unquoted.fingerprint(), folder.rows(format!("{}\n{}", expected[0], expected[1])).fingerprint());
}

#[test]
fn parquet_from_pyarrow_reads_like_jsonl() {
    let (folder, bytes) =
        (Folder::new(), |name: &str| std::fs::read(fixture(&format!("tables/{name}.parquet"))).unwrap());
    let read = |name| folder.read("a.parquet", bytes(name), 512).unwrap().0.fingerprint();
    for name in ["chats-snappy", "chats-zstd", "chats-gzip"] {
        assert_eq!(read(name), folder.rows(chats()).fingerprint());
    }
    let named = "{\"text\": \"A pear.\", \"label\": \"good\"}\n{\"text\": \"A plum.\", \"label\": \"bad\"}";
    assert_eq!(read("labels"), folder.rows(named).fingerprint());
    assert_error(folder.read("a.parquet", &bytes("labels")[..300], 512), &["a.parquet", "Parquet"]);
}

#[test]
fn a_bad_row_is_named_or_skipped_and_takes_no_other_with_it() {
    let (folder, mut skipping) = (Folder::new(), Reading::new(512));
    skipping.skip_bad_rows = true;
    let cases: [(&str, &[u8], usize, &str); 6] = [
        ("a.csv", b"label,text\ngood,a\nbad,\"open\ngood,\"b\"\n", 3, "closing quote"),
        ("a.csv", b"label,text\ngood,a\nbad,\"open\ngood,b\n", 3, "never closed"),
        ("a.csv", b"label,text\ngood,\"a\n\"\nbad,one, two\ngood,b\n", 4, "3 cells"),
        ("a.csv", b"text,label\nx,\na,good\nb,good\n", 2, "`label` is missing or empty"),
        ("a.jsonl", b"{\"text\": \"\xC3\xA9\"}\n{\"text\": \"\xE9\"}\n{\"text\": \"b\"}", 2, "not UTF-8"),
        ("a.json", b"[\n{\"text\": \"a\"},\n\n{\"text\":\n [1]},\n{\"text\": \"b\"}]", 4, "must be text"),
    ];
    for (name, bytes, line, cause) in cases {
        assert_error(folder.read(name, bytes, 512), &[&format!("{name}, line {line}"), cause, "--skip-bad-rows"]);
        let (data, report) = folder.read_with(name, bytes, &skipping).unwrap();
        assert_eq!((data.rows(), report.skipped_rows, report.first_skipped.unwrap().0), (2, 1, Place::Line(line)));
    }
    assert_error(
        folder.read_with("a.json", "[{\"text\": \"a\"},\n{", &skipping),
        &["a.json", "not valid JSON", "line 2"],
    );
    let (data, report) = folder.read_with("a.jsonl", format!("{{\"label\": \"bad\"}}\n{CLEAN}"), &skipping).unwrap();
    assert_eq!((data.rows(), report.skipped_rows), (2, 1));
    assert_error(folder.read("a.csv", "first,second\n1,2", 512), &["`first`, `second`", "--prompt-field"]);
}

#[test]
fn what_is_past_a_limit_is_refused() {
    let (folder, long) = (Folder::new(), "a".repeat(17 << 20));
    assert_error(folder.read("a.jsonl", &long, 512), &["line 1", "16 MiB"]);
    assert_error(folder.read("a.json", format!("[\"{long}\"]"), 512), &["line 1", "16 MiB"]);
    assert_error(folder.read("a.jsonl", format!("{{\"text\": {}", "[".repeat(200)), 512), &["recursion limit"]);
    assert_error(folder.read("a.csv", format!("text\na{}", ",".repeat(70_000)), 512), &["line 2", "65536 cells"]);
}

#[test]
fn tokens_beyond_a_few_megabytes_leave_memory_and_read_back() {
    let (mut data, row) =
        (Dataset::default(), |number: u32| (0..3000 + number).map(move |at| (number + at, at % 3 == 1)));
    (0..900).for_each(|number| assert!(data.push_row(row(number)).unwrap()));
    assert!(4 * data.tokens() > 12_000_000 && data.bytes() < 7_000_000);
    assert!((0..900).all(|number| data.row(number as usize).unwrap().into_iter().eq(row(number))));
}

fn cell() -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(&["a", "é", ",", ";", "\t", "\"", "\n", " ", "|", "{"][..]), 0..6)
        .prop_map(|parts| format!("{}x", parts.concat()))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn quoted_cells_come_back_as_they_were(rows in prop::collection::vec([cell(), cell()], 1..5), delimiter in prop::sample::select(&[",", ";", "\t"][..])) {
        let (folder, line) = (Folder::new(), |cells: &[String; 2]| cells.each_ref().map(|cell| format!("\"{}\"", cell.replace('"', "\"\""))).join(delimiter) + "\n");
        let table = format!("prompt{delimiter}completion\n{}", rows.iter().map(line).collect::<String>());
        let objects: String = rows.iter().map(|[prompt, completion]| format!("{}\n", json!({"prompt": prompt, "completion": completion}))).collect();
        prop_assert_eq!(folder.read("a.csv", table, 512).unwrap().0.fingerprint(), folder.rows(objects).fingerprint());
    }

    #[test]
    fn a_damaged_file_gives_rows_or_an_error_that_names_it(kind in 0..3usize, edits in prop::collection::vec((0.0..1.0f64, any::<u8>()), 1..6)) {
        let (name, text) = [("a.csv", CSV.to_owned()), ("a.jsonl", chats()), ("a.json", format!("[{}]", chats().trim().replace("}\n", "},\n")))][kind].clone();
        let (folder, mut bytes, mut reading) = (tempfile::tempdir().unwrap(), text.into_bytes(), Reading::new(512));
        for (share, byte) in edits {
            bytes.insert((share * bytes.len() as f64) as usize, if byte < 128 { b"\"\n,{}[]\0\r\\"[usize::from(byte) % 10] } else { byte });
        }
        std::fs::write(folder.path().join(name), bytes).unwrap();
        reading.skip_bad_rows = true;
        match Dataset::read(&folder.path().join(name), &Tokenizer::load(&fixture("llama"), 300).unwrap(), &reading) {
            Ok((data, _)) => prop_assert!(data.target_tokens() >= data.rows() && data.rows() > 0),
            Err(error) => prop_assert!(error.to_string().contains(name)),
        }
    }
}
