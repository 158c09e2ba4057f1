//! Data files as people save them.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use proptest::prelude::*;
use serde_json::json;
use tightfit_testkit::{assert_error, fixture};
use tightfit_trainer::internal::Prompt;
use tightfit_trainer::{DataFiles, DataReport, Dataset, Error, Place, Reading, Tokenizer};

use crate::data::{Folder, WITH_CALLS, chats};

/// Two rows with all that makes a table hard to read: a comma, quotes, a newline, a semicolon and letters beyond ASCII.
const CLEAN: &str = r#"{"text": "Café, \"fine\"", "label": "good"}
{"text": "Two\nlines; 5 €", "label": "bad"}"#;
/// The same rows as a table.
const CSV: &str = "text,label\n\"Café, \"\"fine\"\"\",good\n\"Two\nlines; 5 €\",bad\n";

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn gzipped(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// A file that another program wrote.
fn table(name: &str) -> Vec<u8> {
    std::fs::read(fixture(&format!("tables/{name}"))).unwrap()
}

/// The rows that `generate` is given, as JSON.
fn prompts(name: &str, bytes: impl AsRef<[u8]>, reading: &Reading) -> Result<Vec<String>, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    let prompts = Prompt::read_all(&[path], &Tokenizer::load(&fixture("llama"), 300)?, true, reading)?;
    Ok(prompts.into_iter().map(|prompt| prompt.row).collect())
}

/// Reads with only this much memory.
fn within(spare_bytes: usize) -> Reading {
    let mut reading = Reading::new(512);
    reading.spare_bytes = Some(spare_bytes);
    reading
}

#[test]
fn every_way_of_saving_rows_gives_the_same_tokens() {
    let folder = Folder::new();
    let array = format!("[{}]", CLEAN.replace("}\n", "},"));
    let pretty = format!("{:#}", serde_json::from_str::<serde_json::Value>(&array).unwrap());
    let files: [(&str, Vec<u8>); 20] = [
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
        ("a.csv", utf16(&format!("\u{FEFF}{CSV}"), u16::to_le_bytes)),
        ("a.csv", format!("```csv\n{CSV}```\n").into()),
        ("a.csv.gz", gzipped(CSV)),
        ("a.jsonl.GZ", CLEAN.split_inclusive('\n').flat_map(gzipped).collect()),
        ("a.xlsx", table("labels.xlsx")),
        ("a.ods", table("labels.ods")),
        ("a.csv", "sep=;\nTickets, May;\n;\n Text ;LABEL;\nCafé, \"fine\";good;\n;;\n\"Two\nlines; 5 €\";bad".into()),
        ("a.csv", ",label, text\n0,good, \"Café, \"\"fine\"\"\"\n,label, text\n1,bad, \"Two\nlines; 5 €\"\n".into()),
        ("a.tsv", "text\tlabel\nCafé, \"fine\"\tgood\n\"Two\nlines; 5 €\"\tbad\n".into()),
        ("a.csv", "text|label\nCafé, \"fine\"|good\n\"Two\nlines; 5 €\"|bad\n".into()),
    ];
    for (name, bytes) in files {
        let shown = String::from_utf8_lossy(&bytes);
        let (data, _) = folder.read(name, &bytes, 512).expect(&shown);
        assert_eq!(data.fingerprint(), folder.rows(CLEAN).fingerprint(), "{shown}");
    }
    let unquoted = folder.read("a.tsv", "text\tlabel\n\"Hi\", she said\tgood\n\"x\tbad\n", 512).unwrap().0;
    let expected = [json!({"text": "\"Hi\", she said", "label": "good"}), json!({"text": "\"x", "label": "bad"})];
    assert_eq!(unquoted.fingerprint(), folder.rows(format!("{}\n{}", expected[0], expected[1])).fingerprint());
}

#[test]
fn parquet_from_pyarrow_reads_like_jsonl() {
    let folder = Folder::new();
    let bytes = |name: &str| table(&format!("{name}.parquet"));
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
    let folder = Folder::new();
    let mut skipping = Reading::new(512);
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
        assert_error(folder.read(name, bytes, 512), &[&format!("{name}, line {line}"), cause, "`skip_bad_rows`"]);
        let (data, report) = folder.read_with(name, bytes, &skipping).unwrap();
        assert_eq!(data.rows(), 2);
        assert_eq!(report.skipped_rows, 1);
        assert_eq!(report.first_skipped.unwrap().place, Place::Line(line));
    }
    assert_error(
        folder.read_with("a.json", "[{\"text\": \"a\"},\n{", &skipping),
        &["a.json", "not valid JSON", "line 2"],
    );
    let (data, report) = folder.read_with("a.jsonl", format!("{{\"label\": \"bad\"}}\n{CLEAN}"), &skipping).unwrap();
    assert_eq!(data.rows(), 2);
    assert_eq!(report.skipped_rows, 1);
    assert_error(folder.read("a.csv", "first,second\n1,2", 512), &["`first`, `second`", "`prompt_field`"]);
}

#[test]
fn what_is_past_a_limit_is_refused() {
    let folder = Folder::new();
    let long = "a".repeat(17 << 20);
    assert_error(folder.read("a.jsonl", &long, 512), &["line 1", "16 MiB"]);
    assert_error(folder.read("a.json", format!("[\"{long}\"]"), 512), &["line 1", "16 MiB"]);
    let nested = format!(r#"{{"question": "q", "answer": "a", "tools": {}{}}}"#, "[".repeat(200), "]".repeat(200));
    assert_error(folder.read("a.jsonl", nested, 512), &["recursion limit"]);
    assert_error(folder.read("a.csv", format!("text\na{}", ",".repeat(70_000)), 512), &["line 2", "65536 cells"]);
}

#[test]
fn text_is_utf_8_unless_a_mark_or_the_option_says_otherwise() {
    let folder = Folder::new();
    let cases = [("gbk", "一个梨"), ("shift_jis", "なし"), ("windows-1251", "Груша"), ("windows-1252", "Poiré €")];
    for (name, word) in cases {
        let encoding = encoding_rs::Encoding::for_label(name.as_bytes()).unwrap();
        let mut reading = Reading::new(512);
        reading.encoding = Some(name.into());
        let files = [
            ("a.csv", format!("text\n{word}\n")),
            ("a.csv", format!("\ntext,id,{word}\n")),
            ("a.jsonl", format!("\n{}", json!({"text": word}))),
            ("a.json", format!("[\n{}]", json!({"text": word}))),
            ("a.txt", format!("A pear\n{word}\n")),
        ];
        for (file, text) in files {
            let bytes = encoding.encode(&text).0;
            assert_error(folder.read(file, &bytes, 512), &["line 2", "not UTF-8", "`encoding`"]);
            let tokens = |read: Result<(Dataset, DataReport), Error>| read.map(|(data, _)| data.fingerprint()).ok();
            let expected = tokens(folder.read(file, &text, 512));
            assert_eq!(expected.is_some(), !text.contains(",id,"));
            assert_eq!(tokens(folder.read_with(file, &bytes, &reading)), expected, "{name}: {text}");
            assert_eq!(tokens(folder.read_with(file, format!("\u{FEFF}{text}"), &reading)), expected);
        }
        let bytes = encoding.encode(&format!("text\n{word}")).0.into_owned();
        assert_error(prompts("a.csv", &bytes, &Reading::new(512)), &["line 2", "`encoding`"]);
        assert_eq!(prompts("a.csv", &bytes, &reading).unwrap(), [json!({"text": word}).to_string()]);
    }

    let mut reading = Reading::new(512);
    assert_error(folder.read("a.csv", utf16(CSV, u16::to_le_bytes), 512), &["line 1", "`encoding=utf-16le`"]);
    reading.encoding = Some("shift_jis".into());
    assert_error(folder.read_with("a.csv", b"text\na\x81\n", &reading), &["line 2", "not Shift_JIS"]);
    reading.encoding = Some("klingon".into());
    assert_error(folder.read_with("a.csv", CSV, &reading), &["`encoding` is \"klingon\"", "gbk"]);
}

fn in_encoding(name: &str) -> Reading {
    let mut reading = Reading::new(512);
    reading.encoding = Some(name.into());
    reading
}

#[test]
fn a_utf_8_file_is_not_garbled_by_the_encoding_of_other_files() {
    let folder = Folder::new();
    // The first letter beyond ASCII comes after several buffers' worth of text.
    let late = format!("text,label,notes\na,b,{}\nCafé,梨,\n", "x".repeat(100_000));
    let files: [(&str, Vec<u8>); 5] = [
        ("a.csv", CSV.into()),
        ("a.csv", late.into()),
        ("a.csv.gz", gzipped(CSV)),
        ("a.jsonl", CLEAN.into()),
        ("a.txt", "Une poire à 5 €\n".into()),
    ];
    for encoding in ["windows-1252", "windows-1251", "gbk", "shift_jis", "iso-2022-jp", "utf-16le", "utf-16be"] {
        for (name, bytes) in &files {
            let (expected, _) = folder.read(name, bytes, 512).unwrap();
            let (data, report) = folder.read_with(name, bytes, &in_encoding(encoding)).unwrap();
            assert_eq!(data.fingerprint(), expected.fingerprint(), "{name} with {encoding}");
            assert!(report.warnings[0].to_string().contains(&format!("{name} is valid UTF-8, so it is read as that")));
        }
    }
    let rows = prompts("a.csv", "text\nCafé", &in_encoding("windows-1252")).unwrap();
    assert_eq!(rows, [r#"{"text":"Café"}"#]);
    // UTF-16 would garble even ASCII.
    assert_eq!(prompts("a.csv", "text\nPear\n", &in_encoding("utf-16le")).unwrap(), [r#"{"text":"Pear"}"#]);
}

#[test]
fn an_encoding_applies_to_a_file_that_is_not_all_utf_8() {
    let folder = Folder::new();
    let cases: [(&str, Vec<u8>, &str); 5] = [
        // The first of these two words happens to be valid UTF-8 too.
        ("gbk", b"text\n\xD2\xBB\n\xC0\xE6\n".into(), "text\n一\n梨\n"),
        ("windows-1252", b"text\nPear\n".into(), "text\nPear\n"),
        ("utf-16le", utf16("text\nPear\n", u16::to_le_bytes), "text\nPear\n"),
        ("utf-16be", utf16("text\nГруша", u16::to_be_bytes), "text\nГруша"),
        ("windows-1252", utf16("\u{FEFF}text\nCafé\n", u16::to_le_bytes), "text\nCafé\n"),
    ];
    for (encoding, bytes, text) in cases {
        let (expected, _) = folder.read("a.csv", text, 512).unwrap();
        let (data, report) = folder.read_with("a.csv", bytes, &in_encoding(encoding)).unwrap();
        assert_eq!(data.fingerprint(), expected.fingerprint(), "{text}");
        assert_eq!(report.warnings, [], "{text}");
    }

    let mixed = b"text\nCaf\xC3\xA9\nTh\xC3\xA9\nMat\xE9\n";
    let (_, report) = folder.read_with("a.csv", mixed, &in_encoding("windows-1252")).unwrap();
    assert!(report.warnings[0].to_string().contains("a.csv is UTF-8, and `encoding=windows-1252` garbles that part"));
}

#[cfg(unix)]
#[test]
fn a_pipe_gets_the_encoding_that_a_file_would() {
    use std::os::fd::AsRawFd;

    let tokenizer = Tokenizer::load(&fixture("llama"), 300).unwrap();
    let expected = Folder::new().rows(json!({"text": "Café"})).fingerprint();
    for bytes in [&b"text\nCaf\xC3\xA9\n"[..], b"text\nCaf\xE9\n"] {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(bytes).unwrap();
        drop(writer);
        let path = PathBuf::from(format!("/dev/fd/{}", reader.as_raw_fd()));
        let (data, _) = Dataset::read(&path, &tokenizer, &in_encoding("windows-1252")).unwrap();
        assert_eq!(data.fingerprint(), expected);
    }
}

#[test]
fn quotes_in_unquoted_tsv_merge_no_rows() {
    let read = |text: &str| prompts("a.tsv", format!("text\tlabel\n{text}"), &Reading::new(512));
    let rows = |rows: &[(&str, &str)]| -> Vec<_> {
        rows.iter().map(|(text, label)| json!({"text": text, "label": label}).to_string()).collect()
    };
    let unquoted = rows(&[("\"Great", "pos"), ("Fine", "pos"), ("Only 5\"", "neg")]);
    assert_eq!(read("\"Great\tpos\nFine\tpos\nOnly 5\"\tneg\n").unwrap(), unquoted);
    assert_eq!(read("\"Great\t5\"\n").unwrap(), rows(&[("\"Great", "5\"")]));
    assert_eq!(read("Make\t\"all:\n\tcc\"\n").unwrap(), rows(&[("Make", "all:\n\tcc")]));
    assert_error(read("\"Great\tpos\nFine\nOnly 5\"\tneg\n"), &["line 2", "ends in line 4"]);
}

#[test]
fn an_empty_cell_too_many_is_only_accepted_where_no_cell_was_split() {
    let folder = Folder::new();
    let split = [
        ("text,label,notes\nSlow, but works,neg,\n", 2),
        ("text,label,notes\nFine,pos,\n1,000 pears,neg,\n", 3),
        ("text,label,notes\n1,000 pears,neg,\nFine,pos,\n", 2),
        ("text,label\nFine,pos\nSlow, but works,\n", 3),
    ];
    for (text, line) in split {
        assert_error(folder.read("a.csv", text, 512), &[&format!("line {line}"), "cells, and the header"]);
    }
    let expected = folder.read("a.csv", "text,label\na,pos\nb,neg", 512).unwrap().0.fingerprint();
    for text in ["text,label,notes\na,pos,,\nb,neg,x,\n", "text,label\na,pos\nb,neg,\n"] {
        assert_eq!(folder.read("a.csv", text, 512).unwrap().0.fingerprint(), expected, "{text}");
    }
}

#[test]
fn a_row_of_data_is_not_taken_for_the_header() {
    let mut reading = Reading::new(512);
    let files = [
        "message,category\nHello,greeting\nWhy?,question\nBye,greeting\n",
        "message,category\nHello,greeting\n\nWhy?,question\nBye,greeting\n",
        ",message,category\n0,Why?,question\n1,Bye,greeting\n",
        "message\nquestion\nBye\n",
    ];
    for text in files {
        assert_error(prompts("a.csv", text, &reading), &["`message`", "`prompt_field`"]);
    }
    assert_eq!(prompts("a.csv", "Exported by,us\n\ntext,notes,by\nHi,,", &reading).unwrap().len(), 1);
    reading.fields.prompt_field = Some("message".into());
    assert_eq!(prompts("a.csv", files[0], &reading).unwrap().len(), 3);
}

#[test]
fn values_in_tables_stay_as_they_were_written() {
    let parquet = concat!(
        r#"{"question":"Café?","single":0.1,"half":0.1,"double":2.0,"price":1.10,"whole":15511210043330985984000000,"#,
        r#""day":"2024-03-15","nanoseconds":"2024-03-15 10:30:00","utc":"2024-03-15 10:30:00+00:00","#,
        r#""clock":"10:30:00","nested":{"scores":[0.1],"at":"2024-03-15 10:30:00"},"image":"iVBORw=="}"#
    );
    let xlsx = concat!(
        r#"{"question":"Café?","whole":4,"sum":0.3,"price":1.10,"share":"7%","code":"007","day":"2024-03-15","#,
        r##""moment":"2024-03-15 10:30:00","clock":"10:30:00","lookup":"#N/A"}"##
    );
    let folder = Folder::new();
    let mut reading = within(8 << 20);
    for (name, row, unusable) in [("values.parquet", parquet, "image"), ("values.xlsx", xlsx, "lookup")] {
        assert_eq!(prompts(name, table(name), &reading).unwrap(), [row]);
        reading.fields.response_field = Some("price".into());
        let expected = folder.rows(json!({"question": "Café?", "answer": "1.10"})).fingerprint();
        assert_eq!(folder.read_with(name, table(name), &reading).unwrap().0.fingerprint(), expected);
        reading.fields.response_field = Some(unusable.into());
        assert_error(folder.read_with(name, table(name), &reading), &[&format!("`{unusable}`")]);
    }
    assert_error(folder.read("a.xlsx", table("two-sheets.xlsx"), 512), &["`train`, `test`"]);
    assert_error(folder.read("a.xlsx", &table("labels.xlsx")[..900], 512), &["a.xlsx", "spreadsheet"]);
    assert_error(folder.read("a.csv.gz", &gzipped(CSV)[..30], 512), &["a.csv.gz", "cut off"]);
}

#[test]
fn parquets_padding_is_no_part_of_a_tool_call() {
    let folder = Folder::with_template(WITH_CALLS);
    let row = |arguments| {
        let call = json!({"type": "function", "function": {"name": "weather", "arguments": arguments}});
        json!({"messages": [{"role": "user", "content": "Rain?"}, {"role": "assistant", "tool_calls": [call]}]})
    };
    let expected = folder.rows(format!("{}\n{}", row(json!({"city": "Bergen"})), row(json!({"days": 2}))));
    assert_eq!(folder.read("a.parquet", table("calls.parquet"), 512).unwrap().0.fingerprint(), expected.fingerprint());
}

#[test]
fn parquets_padding_is_no_part_of_a_json_answer_that_has_a_role() {
    let schema = "message row {
        required binary question (STRING);
        required group answer (LIST) {
            repeated group list {
                required group element { required binary role (STRING); optional binary team (STRING); }
            }
        }
    }";
    let schema = Arc::new(parquet::schema::parser::parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    // There is one row, whose list has one item. Definition level 1 says that the item is there, but its `team` is not.
    for (value, definition) in [(Some("Who?"), 0), (Some("admin"), 1), (None, 1)] {
        let values: Vec<ByteArray> = value.into_iter().map(ByteArray::from).collect();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&values, Some(&[definition]), Some(&[0])).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();

    let folder = Folder::new();
    let (data, _) = folder.read("a.parquet", writer.into_inner().unwrap(), 512).unwrap();
    let expected = folder.rows(json!({"question": "Who?", "answer": r#"[{"role": "admin"}]"#}));
    assert_eq!(data.fingerprint(), expected.fingerprint());
}

#[test]
fn what_unpacks_beyond_the_spare_memory_is_refused_unless_it_is_unused() {
    let folder = Folder::new();
    let mut reading = within(8 << 20);
    reading.max_rows = Some(3);
    let report = folder.read_with("a.parquet", table("wide.parquet"), &reading).unwrap().1;
    assert!(report.mapping.ends_with("not used: `page`"));
    let errors = [
        prompts("a.parquet", table("wide.parquet"), &reading).unwrap_err(),
        folder.read_with("a.xlsx", table("long-strings.xlsx"), &reading).unwrap_err(),
        folder.read_with("a.ods", table("repeated.ods"), &reading).unwrap_err(),
    ];
    for error in errors {
        assert!(error.missing_bytes().is_some_and(|bytes| bytes > 40 << 20), "{error}");
    }
    let many = format!("text\n{}", format!("{}\n", "a".repeat(100)).repeat(1000));
    assert_error(prompts("a.csv", many, &within(100_000)), &["memory"]);
}

#[test]
fn a_row_that_is_too_large_is_skipped_whole() {
    let folder = Folder::new();
    let mut reading = within(400_000);
    let line = "a ".repeat(60_000);
    let lines = "inner\n\"\"line\"\"\n".repeat(8000);
    let files = [
        ("a.jsonl", format!("{}\n{}\n{}", json!({"text": "x"}), json!({"text": line}), json!({"text": "y"}))),
        ("a.json", json!([{"text": "x"}, {"text": lines}, {"text": "y"}]).to_string().replacen(',', ",\n", 1)),
        ("a.csv", format!("text,id\n\"{lines}\",1\nx,2\ny,3")),
        ("a.csv", format!("text,id\n\"{line}\ninner\",1\nx,2\ny,3")),
        ("a.csv", format!("text,id\n\"inner\n{line}\ninner\",1\nx,2\ny,3")),
    ];
    let expected = folder.read("a.csv", "text\nx\ny", 512).unwrap().0.fingerprint();
    for (name, text) in files {
        reading.skip_bad_rows = false;
        assert!(folder.read_with(name, &text, &reading).unwrap_err().missing_bytes().is_some());
        reading.skip_bad_rows = true;
        let (data, report) = folder.read_with(name, &text, &reading).unwrap();
        assert_eq!(data.fingerprint(), expected, "{text:.40}");
        assert_eq!(report.skipped_rows, 1, "{text:.40}");
    }
    reading.spare_bytes = None;
    let (data, _) = folder.read_with("a.csv", format!("text\nx\n{}\ny", "a".repeat(17 << 20)), &reading).unwrap();
    assert_eq!(data.fingerprint(), expected);
}

#[test]
fn a_folders_files_go_to_the_splits_that_their_names_say() {
    // It gives the names of the files to train on, to evaluate on in training, and to evaluate on alone.
    let find = |names: &str| {
        let folder = tempfile::tempdir().unwrap();
        for path in names.split_whitespace().map(|name| folder.path().join(name)) {
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, "").unwrap();
        }
        let files = DataFiles::find(&[folder.path().into()])?;
        let name = |path: &PathBuf| path.strip_prefix(folder.path()).unwrap().to_string_lossy().replace('\\', "/");
        let names = |paths: &[PathBuf]| Vec::from_iter(paths.iter().map(name)).join(" ");
        Ok::<_, Error>([names(&files.training), names(&files.evaluation), names(files.to_evaluate())])
    };
    let usual = find("test.jsonl train.jsonl valid.jsonl README.md notes.txt .train.jsonl");
    assert_eq!(usual.unwrap(), ["train.jsonl", "valid.jsonl", "valid.jsonl"]);
    let shards = "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet";
    let test = "data/test-00000-of-00001.parquet";
    assert_eq!(find(&format!("{test} {shards} dataset_infos.json")).unwrap(), [shards, "", test]);
    assert_eq!(find("b.csv latest.jsonl.gz test/a.csv").unwrap(), ["b.csv latest.jsonl.gz", "", "test/a.csv"]);
    assert_error(find("train.csv more.csv"), &["more.csv for no split"]);
    assert_error(find("train.csv train.jsonl"), &["may have the same rows"]);
    assert_error(find("main/train.parquet socratic/train.parquet"), &["may have the same rows"]);
    assert_error(find("README.md"), &["no data file"]);
}

#[test]
fn several_files_are_read_as_one_each_in_its_own_shape() {
    let folder = Folder::new();
    let tokenizer = Tokenizer::load(folder.path(), 300).unwrap();
    let read = |files: &[(&str, &str)]| {
        let mut paths = Vec::new();
        for (name, text) in files {
            let path = folder.path().join(name);
            std::fs::write(&path, text).unwrap();
            paths.push(path);
        }
        Dataset::read_all(&paths, &tokenizer, &Reading::new(512))
    };
    let first = ("a.csv", "question,answer\nq1,a1");
    let data = read(&[first, ("b.jsonl", r#"{"prompt": "q2", "completion": "a2"}"#)]).unwrap().0;
    assert_eq!(data.fingerprint(), read(&[("c.csv", "question,answer\nq1,a1\nq2,a2")]).unwrap().0.fingerprint());
    assert_error(read(&[first, ("b.csv", "question,answer\nq2,")]), &["b.csv, line 2"]);
    assert_error(read(&[first, ("b.txt", "A pear.")]), &["b.txt", "plain text"]);
    assert_error(read(&[]), &["training split"]);
}

#[test]
fn tokens_beyond_a_few_megabytes_leave_memory_and_read_back() {
    let row = |number: u32| (0..3000 + number).map(move |at| (number + at, at % 3 == 1));
    let mut data = Dataset::default();
    for number in 0..900 {
        assert!(data.push_row(row(number)).unwrap());
    }
    assert!(size_of::<u32>() * data.tokens() > 12_000_000);
    assert!(data.bytes() < 7_000_000);
    for number in 0..900 {
        assert!(data.row(number as usize).unwrap().into_iter().eq(row(number)), "row {number}");
    }
}

/// A cell that is not blank, and is full of what means something in a table.
fn awkward_cell() -> impl Strategy<Value = String> {
    let pieces = prop::sample::select(&["a", "é", ",", ";", "\t", "\"", "\n", " ", "|", "{"][..]);
    prop::collection::vec(pieces, 0..6).prop_map(|pieces| format!("{}x", pieces.concat()))
}

fn in_quotes(cell: &str) -> String {
    format!("\"{}\"", cell.replace('"', "\"\""))
}

/// The name and the text of a valid file, in each text format.
fn valid_file() -> impl Strategy<Value = (&'static str, String)> {
    let array = format!("[{}]", chats().trim().replace("}\n", "},\n"));
    prop::sample::select(vec![("a.csv", CSV.to_owned()), ("a.jsonl", chats()), ("a.json", array)])
}

/// A byte that is syntax in one of the formats, or that is not ASCII.
fn harmful_byte() -> impl Strategy<Value = u8> {
    prop_oneof![prop::sample::select(&b"\"\n,{}[]\0\r\\"[..]), 128..=255_u8]
}

fn repeatable_cases() -> ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    ProptestConfig { cases: 150, rng_seed, failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(repeatable_cases())]

    #[test]
    fn quoted_cells_come_back_as_they_were(
        rows in prop::collection::vec([awkward_cell(), awkward_cell()], 1..5),
        delimiter in prop::sample::select(&[",", ";", "\t"][..]),
    ) {
        let mut table = format!("prompt{delimiter}completion\n");
        let mut objects = String::new();
        for [prompt, completion] in &rows {
            table += &format!("{}{delimiter}{}\n", in_quotes(prompt), in_quotes(completion));
            objects += &format!("{}\n", json!({"prompt": prompt, "completion": completion}));
        }
        let folder = Folder::new();
        let (data, _) = folder.read("a.csv", table, 512).unwrap();
        prop_assert_eq!(data.fingerprint(), folder.rows(objects).fingerprint());
    }

    #[test]
    fn a_damaged_file_gives_rows_or_an_error_that_names_it(
        (name, text) in valid_file(),
        insertions in prop::collection::vec((0.0..1.0_f64, harmful_byte()), 1..6),
    ) {
        let mut bytes = text.into_bytes();
        for (share, byte) in insertions {
            bytes.insert((share * bytes.len() as f64) as usize, byte);
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(name);
        std::fs::write(&path, bytes).unwrap();

        let tokenizer = Tokenizer::load(&fixture("llama"), 300).unwrap();
        let mut reading = Reading::new(512);
        reading.skip_bad_rows = true;
        match Dataset::read(&path, &tokenizer, &reading) {
            Ok((data, _)) => prop_assert!(data.rows() > 0 && data.target_tokens() >= data.rows()),
            Err(error) => prop_assert!(error.to_string().contains(name)),
        }
    }
}
