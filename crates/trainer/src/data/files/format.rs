//! Tells a file's format from its name.

use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    PlainText,
    Json,
    /// CSV or TSV. The header decides the delimiter, and this one is used if the header has a single name.
    Delimited {
        delimiter: char,
    },
    Parquet,
    Xlsx,
    Ods,
    /// A known format that is not read. The problem says what to do instead.
    Unsupported {
        problem: &'static str,
    },
    /// The name says nothing, so the first bytes decide.
    Unknown,
}

impl Format {
    pub fn of(path: &Path) -> Self {
        const COMPRESSED: Format =
            Format::Unsupported { problem: "it is compressed, and only gzipped text is read. Unpack it first" };
        let extension = if is_gzipped(path) { extension(&path.with_extension("")) } else { extension(path) };
        match extension.as_str() {
            "txt" | "md" | "text" => Self::PlainText,
            "json" | "jsonl" | "ndjson" => Self::Json,
            "csv" => Self::Delimited { delimiter: ',' },
            "tsv" | "tab" => Self::Delimited { delimiter: '\t' },
            "zip" | "zst" | "bz2" | "xz" | "7z" | "tar" | "tgz" => COMPRESSED,
            "parquet" | "pq" | "xlsx" | "xlsm" | "ods" if is_gzipped(path) => COMPRESSED,
            "parquet" | "pq" => Self::Parquet,
            "xlsx" | "xlsm" => Self::Xlsx,
            "ods" => Self::Ods,
            "xls" | "xlsb" | "numbers" => {
                Self::Unsupported { problem: "this kind of spreadsheet is not read. Save it as .xlsx" }
            }
            "arrow" | "feather" => {
                Self::Unsupported { problem: "Arrow files are not read. Save it as Parquet or JSONL" }
            }
            _ => Self::Unknown,
        }
    }
}

pub fn is_plain_text(path: &Path) -> bool {
    Format::of(path) == Format::PlainText
}

pub fn is_gzipped(path: &Path) -> bool {
    extension(path) == "gz"
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
