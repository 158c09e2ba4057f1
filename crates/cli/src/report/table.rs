//! Figures in columns.

/// Aligns the cells of `rows`, of which all have as many. The first of each goes to the left, and the others to the right.
pub fn aligned(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows[0].len()).map(width));
    let line = |row: &Vec<String>| {
        let mut line = format!("{:<1$}", row[0], widths[0]);
        line.extend(row.iter().zip(&widths).skip(1).map(|(cell, &width)| format!("  {cell:>width$}")));
        line.trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}
