//! A report as text and as Markdown.

use std::fmt;

use super::{GpuRun, Report, Row, relative_error};
use crate::Comparison;

/// The cells of one line of a table, each after the heading of its column.
type Cells = Vec<(&'static str, String)>;

struct Table<'a> {
    title: &'a str,
    /// The cells of each line. The first line holds the headings.
    lines: Vec<Vec<String>>,
}

impl<'a> Table<'a> {
    /// Makes a table with the headings of its first row. There must be one.
    fn new(title: &'a str, rows: Vec<Cells>) -> Self {
        let headings = rows[0].iter().map(|(heading, _)| heading.to_string()).collect();
        let mut lines = vec![headings];
        for cells in rows {
            lines.push(cells.into_iter().map(|(_, cell)| cell).collect());
        }
        Self { title, lines }
    }

    fn column_width(&self, column: usize) -> usize {
        self.lines.iter().filter_map(|line| line.get(column)).map(String::len).max().unwrap_or(0)
    }
}

fn row_cells(row: &Row) -> Cells {
    let mut cells = vec![("case", row.case.clone())];
    if let Some(bytes) = row.stored_bytes {
        cells.push(("stored", bytes.to_string()));
    }
    cells.extend([
        ("estimated", row.estimated_bytes.to_string()),
        ("counted", row.counted_bytes.to_string()),
        ("error", percent(row.error)),
    ]);
    if let Some(process) = &row.process {
        cells.extend([
            ("planned RSS", process.planned_bytes.to_string()),
            ("RSS", process.rss_bytes.to_string()),
            ("error", percent(process.error)),
            ("peak in", process.phase.to_string()),
            ("tokens/s", process.tokens_per_second.map(|rate| format!("{rate:.0}")).unwrap_or_default()),
        ]);
    }
    cells.push(("", outcome(row.miss())));
    cells
}

fn gpu_cells(run: &GpuRun) -> Cells {
    vec![
        ("case", run.case.clone()),
        ("planned on GPU", run.planned_gpu_bytes.to_string()),
        ("on GPU", run.gpu_bytes.to_string()),
        ("error", percent(relative_error(run.planned_gpu_bytes, run.gpu_bytes))),
        ("planned RSS", run.planned_bytes.to_string()),
        ("RSS", run.rss_bytes.map(|bytes| bytes.to_string()).unwrap_or_default()),
        ("readbacks a step", run.step_readbacks.to_string()),
        ("", outcome(run.miss())),
    ]
}

fn outcome(miss: Option<&str>) -> String {
    miss.map_or("ok".into(), |miss| format!("MISS: {miss}"))
}

fn comparison_cells(comparison: &Comparison) -> Cells {
    vec![
        ("suite", comparison.suite.clone()),
        ("layer", comparison.layer.clone()),
        ("f32 base", comparison.base_bytes.to_string()),
        ("NF4 base", comparison.quantized_bytes.to_string()),
        ("adapters", comparison.adapter_bytes.to_string()),
        ("compression", format!("{:.2}x", comparison.compression)),
        ("QLoRA saves", format!("{:.1}%", 100.0 * comparison.saving)),
    ]
}

fn percent(share: f64) -> String {
    format!("{:+.2}%", 100.0 * share)
}

/// Keeps text from being read as Markdown, and from breaking a table's line.
fn escape_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for letter in text.chars() {
        if "\\`*_[]<>|#&~".contains(letter) {
            escaped.push('\\');
        }
        escaped.push(if letter.is_control() { ' ' } else { letter });
    }
    escaped
}

impl Report {
    /// Writes the tables in Markdown.
    pub fn to_markdown(&self) -> String {
        let mut text = String::new();
        for table in self.tables() {
            text += &format!("## {}\n\n", escape_markdown(table.title));
            for (index, line) in table.lines.iter().enumerate() {
                let cells: Vec<_> = line.iter().map(|cell| escape_markdown(cell)).collect();
                text += &format!("| {} |\n", cells.join(" | "));
                if index == 0 {
                    // The first column is aligned to the left, and the others to the right.
                    text += &format!("|---|{}\n", "--:|".repeat(cells.len() - 1));
                }
            }
            text.push('\n');
        }
        text + &self.summary()
    }

    fn tables(&self) -> Vec<Table<'_>> {
        let mut tables = Vec::new();
        if !self.comparisons.is_empty() {
            tables.push(Table::new("LoRA against QLoRA", self.comparisons.iter().map(comparison_cells).collect()));
        }
        for rows in self.sections() {
            tables.push(Table::new(&rows[0].section, rows.iter().map(row_cells).collect()));
        }
        for runs in self.gpu_runs.chunk_by(|a, b| a.section == b.section) {
            tables.push(Table::new(&runs[0].section, runs.iter().map(gpu_cells).collect()));
        }
        tables
    }

    fn summary(&self) -> String {
        let cases = self.rows.len() + self.gpu_runs.len();
        format!("Sizes are in bytes. {} passed, {} failed", cases - self.misses(), self.misses())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for table in self.tables() {
            writeln!(f, "{}", table.title)?;
            for line in &table.lines {
                let mut text = String::new();
                for (column, cell) in line.iter().enumerate() {
                    let width = table.column_width(column);
                    text += &if column == 0 { format!("  {cell:<width$}") } else { format!("  {cell:>width$}") };
                }
                writeln!(f, "{}", text.trim_end())?;
            }
            writeln!(f)?;
        }
        f.write_str(&self.summary())
    }
}
