//! Reading a file of JSON objects as people save it: joined by `cat`, rewritten by `jq`, or in UTF-16.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use crate::output;

/// Gives `parse` the text of each object. `what` says what an object should be, and `longest` is the limit on the file.
pub fn read<T>(path: &Path, longest: usize, what: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let too_long = || format!("it is longer than {}", output::size(longest));
    ensure!(file.metadata()?.len() <= longest as u64, too_long());
    file.take(longest as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= longest, too_long());
    let (text, encoding, damaged) = encoding_rs::UTF_8.decode(&bytes);
    if damaged {
        let line = line_at(&text, text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
        bail!("line {line} is not {} text; save the file as UTF-8", encoding.name());
    }
    // Files that `cat` has joined keep their byte order marks.
    let text = text.replace("\n\u{feff}", "\n");

    let (mut values, mut parsed) = (Deserializer::from_str(&text).into_iter::<&RawValue>(), Vec::new());
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_ascii_start().len();
        let refusal = || format!("line {} is no {what}", line_at(&text, start));
        match values.next().transpose().context("it is not one whole JSON object").with_context(refusal)? {
            None => return Ok(parsed),
            Some(array) if array.get().starts_with('[') => {
                for (number, item) in (1..).zip(serde_json::from_str::<Vec<&RawValue>>(array.get())?) {
                    parsed.push(parse(item.get()).with_context(|| format!("item {number} of {}", refusal()))?);
                }
            }
            Some(object) => parsed.push(parse(object.get()).with_context(refusal)?),
        }
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}
