//! Runs the program in the first release's README of `tightfit-bench`.

fn main() {
    include!("../vendor/bench_readme.rs")
}
