//! Counts and lists in running text.

use std::collections::BTreeSet;

/// How many runs of numbers a list names.
const RUNS: usize = 6;

/// `rank 3`, or `ranks 0-7, 9`.
pub fn ranks(ranks: &BTreeSet<usize>) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, runs(ranks))
}

/// `0-7, 9`.
pub fn runs(numbers: &BTreeSet<usize>) -> String {
    let all: Vec<usize> = numbers.iter().copied().collect();
    let runs = all.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    first_few(runs.collect(), RUNS)
}

pub fn first_few(mut items: Vec<String>, most: usize) -> String {
    if items.len() > most {
        items[most] = format!("and {} more", items.len() - most);
        items.truncate(most + 1);
    }
    items.join(", ")
}

pub fn count(number: usize, noun: &str) -> String {
    let ending = if noun.ends_with('s') { "es" } else { "s" };
    format!("{number} {noun}{}", if number == 1 { "" } else { ending })
}
