//! Stored reports and pictures. The sample never changes: a new format gets a new one.

use serde_json::{Value, json};

use crate::common::weftline;
use crate::running::{load, text};

/// Four ranks of an MPI program on two hosts, as each host's `inspect --json` printed them.
const SAMPLE: &str = include_str!("../samples/inspect-1.json");

fn sample() -> Vec<Value> {
    SAMPLE.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn load_bytes(bytes: &[u8]) -> std::process::Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    weftline("inspect --load").arg(file.path()).output().unwrap()
}

/// The texts of the picture that a command draws, and the colours of its rectangles.
fn picture(draw: impl FnOnce(&str) -> String) -> (Vec<String>, Vec<String>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    draw(&format!("--plot {}", file.path().display()));
    let svg = std::fs::read_to_string(&file).unwrap();
    let svg = roxmltree::Document::parse(&svg).unwrap();
    assert!(svg.descendants().all(|node| ["", "svg", "rect", "text", "circle"].contains(&node.tag_name().name())));
    let all = |name| svg.descendants().filter(move |node| node.has_tag_name(name));
    let texts = all("text").map(|node| node.text().unwrap().trim().to_owned()).collect();
    (texts, all("rect").map(|node| node.attribute("fill").unwrap().to_owned()).collect())
}

#[test]
fn the_sample_of_format_1_gives_its_cause_however_it_was_saved() {
    let clean = text("inspect --load samples/inspect-1.json");
    assert!(clean.starts_with("hang: 4 ranks on a (ranks 0-1), b (ranks 2-3)\n"), "{clean}");
    let cause = "rank 0 waits for tag 8 on MPI_COMM_WORLD from rank 3, but rank 3 has sent tag 7 on MPI_COMM_WORLD";
    assert!(clean.contains(&format!("Likely cause: {cause}.")), "{clean}");
    let indented = serde_json::to_string_pretty(&sample()).unwrap().replace('\n', "\r\n");
    let utf16: Vec<u8> = format!("\u{feff}{indented}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [format!("\u{feff}{SAMPLE}\u{feff}{SAMPLE}").into_bytes(), indented.into_bytes(), utf16] {
        assert_eq!(String::from_utf8_lossy(&load_bytes(&saved).stdout), clean);
    }
}

#[test]
fn one_host_of_two_blames_nobody_and_asks_for_the_other() {
    let text = load(&sample()[..1], "");
    assert!(text.contains("No fault was found.") && text.contains("rank 3, which was not inspected"), "{text}");
}

#[test]
fn a_damaged_or_foreign_file_is_refused_with_the_cause() {
    for (bytes, cause) in [
        (&SAMPLE.as_bytes()[..500], "line 1 is no report of `inspect --json`: it is not one whole JSON object"),
        (b"", "it holds no report"),
        (b"\x7fELF\xff\xfe", "is not UTF-8 text"),
        (b"[1]", "it is not a JSON object"),
        (b"{}", "it has no `format`"),
        (include_bytes!("../samples/perf-1.json"), "it has no `processes`"),
        (SAMPLE.replace("\"format\":1", "\"format\":2").as_bytes(), "it has format 2, and this build reads format 1"),
        (SAMPLE.replace("\"pid\":", "\"pin\":").as_bytes(), "missing field `pid`"),
        (SAMPLE.replace("\"rank\":3", &format!("\"rank\":{}", u64::MAX)).as_bytes(), "which no job has"),
    ] {
        let output = load_bytes(bytes);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && output.stdout.is_empty() && error.contains(cause),
            "{cause}: {error}"
        );
    }
}

/// Calls `change` for each field, at any depth.
fn change_fields(value: &mut Value, change: &impl Fn(&str, &mut Value)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| change_fields(item, change)),
        Value::Object(fields) => {
            for (name, field) in fields {
                change_fields(field, change);
                change(name, field);
            }
        }
        _ => {}
    }
}

#[test]
fn names_stay_text_in_the_terminal_the_json_and_the_picture() {
    const NAME: &str = "<b>&\u{1b}[2J\u{9b}\u{202e}\nforged";
    let mut reports = sample();
    for report in &mut reports {
        change_fields(report, &|name, field| {
            if ["host", "program", "name", "transport", "path", "stall", "reason"].contains(&name) {
                *field = NAME.into();
            }
        });
    }
    let (shown, json) = (load(&reports, "--verbose"), load(&reports, "--json"));
    for output in [&shown, &json] {
        assert!(!output.contains(['\u{1b}', '\u{9b}', '\u{202e}']) && !output.contains("\nforged"), "{output}");
    }
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["processes"][0]["host"], json!(NAME));
    let (texts, _) = picture(|flag| load(&reports, flag));
    assert!(texts[0].ends_with(r"<b>&\u001b[2J\u009b\u202e\u000aforged"), "{texts:?}");
}

#[test]
fn the_largest_numbers_overflow_nothing() {
    let mut reports = sample();
    for report in &mut reports {
        change_fields(report, &|name, field| match name {
            "format" | "pid" | "launcher" | "communicator" | "tag" => {}
            "rank" | "size" | "source" => *field = u32::MAX.into(),
            _ if field.is_u64() => *field = u64::MAX.into(),
            _ => {}
        });
    }
    let (texts, _) = picture(|flag| load(&reports, flag));
    assert!(texts.iter().any(|text| text == "a cell is 33554432 by 33554432 ranks"), "{texts:?}");
}

#[test]
fn the_traffic_is_drawn_with_a_hue_for_each_transport() {
    let (texts, colours) = picture(|flag| load(&sample(), flag));
    for legend in ["shm: ", "tcp: "] {
        assert!(texts.iter().any(|text| text.starts_with(legend)), "{texts:?}");
    }
    // After the page and the grid come the cells, and then ten shades for each transport.
    let cells = &colours[2..colours.len() - 20];
    let is_reddish = |colour: &&String| colour[1..3] > colour[5..7];
    let tcp = format!("tcp: {} directions", cells.iter().filter(is_reddish).count());
    assert!(texts.contains(&tcp) && cells.iter().any(|colour| !is_reddish(&colour)), "{texts:?} {cells:?}");
}

#[test]
fn check_draws_each_direction_of_each_pair() {
    let (texts, _) = picture(|flag| text(&format!("WEFTLINE_TRANSPORTS=tcp check -n 3 --bytes 64k {flag}")));
    // Two more label the scale.
    assert_eq!(texts.iter().filter(|text| text.ends_with(" MB/s")).count(), 6 + 2, "{texts:?}");
    assert!(texts.contains(&"tcp: 6 directions".into()), "{texts:?}");
}
