//! A report as text and as Markdown.

use std::fmt;

use super::{Report, Row};
use crate::Comparison;

/// Each cell, under its heading.
type Line = Vec<(&'static str, String)>;

fn percent(share: f64) -> String {
    format!("{:+.2}%", 100.0 * share)
}

fn row_line(row: &Row) -> Line {
    let mut line = vec![("case", row.case.clone())];
    line.extend(row.stored_bytes.map(|bytes| ("stored", bytes.to_string())));
    line.extend([
        ("estimated", row.estimated_bytes.to_string()),
        ("counted", row.counted_bytes.to_string()),
        ("error", percent(row.error)),
    ]);
    if let Some(process) = &row.process {
        line.extend([
            ("planned RSS", process.planned_bytes.to_string()),
            ("RSS", process.rss_bytes.to_string()),
            ("error", percent(process.error)),
            ("peak in", process.phase.to_string()),
            ("tokens/s", process.tokens_per_second.map(|rate| format!("{rate:.0}")).unwrap_or_default()),
        ]);
    }
    line.push(("", row.miss().map_or("ok".into(), |miss| format!("MISS: {miss}"))));
    line
}

fn comparison_line(row: &Comparison) -> Line {
    vec![
        ("suite", row.suite.clone()),
        ("layer", row.layer.clone()),
        ("f32 base", row.base_bytes.to_string()),
        ("NF4 base", row.quantized_bytes.to_string()),
        ("adapters", row.adapter_bytes.to_string()),
        ("compression", format!("{:.2}x", row.compression)),
        ("QLoRA saves", format!("{:.1}%", 100.0 * row.saving)),
    ]
}

fn markdown_text(text: &str) -> String {
    let escape =
        |c: char| "\\`*_[]<>|#&~".contains(c).then_some('\\').into_iter().chain([if c.is_control() { ' ' } else { c }]);
    text.chars().flat_map(escape).collect()
}

impl Report {
    /// Each table's title and lines, with the headings first.
    fn tables(&self) -> impl Iterator<Item = (&str, Vec<Vec<String>>)> {
        let comparisons = ("LoRA against QLoRA", self.comparisons.iter().map(comparison_line).collect::<Vec<_>>());
        let sections = self.sections().map(|rows| (rows[0].section.as_str(), rows.iter().map(row_line).collect()));
        std::iter::once(comparisons).chain(sections).filter_map(|(title, lines)| {
            let headings = lines.first()?.iter().map(|(heading, _)| heading.to_string()).collect();
            let cells = lines.into_iter().map(|line| line.into_iter().map(|(_, cell)| cell).collect());
            Some((title, std::iter::once(headings).chain(cells).collect()))
        })
    }

    fn summary(&self) -> String {
        format!("Sizes are in bytes. {} passed, {} failed", self.rows.len() - self.misses(), self.misses())
    }

    /// The tables in Markdown.
    pub fn to_markdown(&self) -> String {
        let mut text = String::new();
        for (title, lines) in self.tables() {
            text += &format!("## {}\n\n", markdown_text(title));
            for (number, line) in lines.iter().enumerate() {
                let cells: Vec<_> = line.iter().map(|cell| markdown_text(cell)).collect();
                text += &format!("| {} |\n", cells.join(" | "));
                if number == 0 {
                    text += &format!("|---|{}\n", "--:|".repeat(cells.len() - 1));
                }
            }
            text.push('\n');
        }
        text + &self.summary()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (title, lines) in self.tables() {
            writeln!(f, "{title}")?;
            let width =
                |column: usize| lines.iter().filter_map(|line| line.get(column)).map(String::len).max().unwrap_or(0);
            for line in &lines {
                let cells = line.iter().enumerate().map(|(column, cell)| match column {
                    0 => format!("  {cell:<0$}", width(column)),
                    _ => format!("  {cell:>0$}", width(column)),
                });
                writeln!(f, "{}", cells.collect::<String>().trim_end())?;
            }
            writeln!(f)?;
        }
        f.write_str(&self.summary())
    }
}
