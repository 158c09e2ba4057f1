//! Numbers as messages write them.

/// A size in powers of 1,000, which is how a budget such as `4GB` is read.
pub fn bytes(bytes: usize) -> String {
    match bytes as f64 {
        size @ ..1e6 => format!("{:.1} kB", size / 1e3),
        size @ ..1e9 => format!("{:.1} MB", size / 1e6),
        size => format!("{:.2} GB", size / 1e9),
    }
}

/// A number with commas between its thousands.
pub fn count(number: usize) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", count(number / 1000), number % 1000) }
}

/// A number of things whose plural ends in s, such as "1 row" or "1,200 rows".
pub fn counted(number: usize, thing: &str) -> String {
    format!("{} {thing}{}", count(number), if number == 1 { "" } else { "s" })
}
