//! Saved results of `perf`: reading them, comparing with them and drawing them.

mod common;

use std::process::Command;

use common::{objects, weftline};
use serde_json::json;
use tempfile::NamedTempFile;

fn file(text: &(impl AsRef<[u8]> + ?Sized)) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

fn results(rows: &[(&str, usize, f64)]) -> NamedTempFile {
    let line = |&(test, size, us)| json!({"format": 1, "transport": "shm", "test": test, "size": size, "mean_us": us});
    file(&rows.iter().map(|row| line(row).to_string() + "\n").collect::<String>())
}

fn comparing(new: &NamedTempFile, old: &NamedTempFile) -> String {
    format!("perf --load {} --compare {}", new.path().display(), old.path().display())
}

#[test]
fn results_of_format_1_are_read_without_loss() {
    let sample = include_str!("samples/perf-1.json").lines().map(|line| serde_json::from_str(line).unwrap());
    assert_eq!(objects("perf --load samples/perf-1.json --json"), sample.collect::<Vec<serde_json::Value>>());
}

#[test]
fn a_run_is_compared_with_the_saved_result_of_the_same_trial_alone() {
    let run = "perf --transport shm --iterations 10 --json";
    let saved = objects(&format!("{run} --size 8"));
    let old = file(&saved.iter().map(|row| format!("{row}\n")).collect::<String>());
    let compared = |options: &str| {
        let rows = objects(&format!("{run} {options} --compare {}", old.path().display()));
        rows.iter().map(|row| row["old_mean_us"].as_f64()).collect::<Vec<_>>()
    };
    let [latency, stream] = [0, 1].map(|at| Some(saved[at]["mean_us"].as_f64().unwrap()));
    assert_eq!(compared("--size 8,9"), [latency, None, stream, None]);
    assert_eq!(compared("--size 8 --window 3"), [latency, None]);
    assert_eq!(compared("--size 8 --verify"), [None, None]);
}

#[test]
fn the_table_says_which_way_each_time_has_changed() {
    let new = results(&[8, 16, 32, 64].map(|size| ("tag-latency", size, 2.0)));
    let old = results(&[("tag-latency", 8, 3.0), ("tag-latency", 16, 0.5), ("tag-latency", 32, 2.001)]);
    let table = String::from_utf8(weftline(&comparing(&new, &old)).output().unwrap().stdout).unwrap();
    let lines: Vec<_> = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let wanted =
        ["8 B 2.000 3.000 1.50x faster", "16 B 2.000 0.500 4.00x slower", "32 B 2.000 2.001 same", "64 B 2.000 - -"];
    assert_eq!(lines[2..], wanted);
    let unlike = weftline(&comparing(&new, &results(&[("am-latency", 8, 1.0)]))).output().unwrap();
    assert!(String::from_utf8_lossy(&unlike.stderr).contains("nothing was compared"));
}

#[test]
fn the_picture_has_each_point_in_its_place_on_logarithmic_axes() {
    let latencies = [(0, 1.0), (8, 1.0), (512, 100.0), (64, 10.0)].map(|(size, us)| ("tag-latency", size, us));
    let new = results(&[&latencies[..], &[("tag-stream", 1000, 2.0)]].concat());
    let (old, folder) = (results(&[("tag-latency", 8, 10.0)]), tempfile::tempdir().unwrap());
    let path = folder.path().join("curves.svg");
    objects(&format!("{} --json --plot {}", comparing(&new, &old), path.display()));

    let svg = std::fs::read_to_string(path).unwrap();
    let picture = roxmltree::Document::parse(&svg).unwrap();
    let words: Vec<_> = picture.descendants().filter_map(|node| Some(node.text()?.trim())).collect();
    assert!(["tag-latency", "tag-latency, old", "tag-stream", "64 B", "500"].iter().all(|word| words.contains(word)));
    let circles = picture.descendants().filter(|node| node.has_tag_name("circle"));
    let points: Vec<[i32; 2]> =
        circles.map(|node| ["cx", "cy"].map(|name| node.attribute(name).unwrap().parse().unwrap())).collect();
    let [small, middle, large, before, stream] = points[..] else { panic!("the points are {points:?}") };
    assert!(small[0] < large[0] && small[1] > large[1] && large[0] < stream[0], "{points:?}");
    assert!((0..2).all(|axis| (small[axis] + large[axis] - 2 * middle[axis]).abs() <= 2), "{points:?}");
    assert_eq!(before, [small[0], middle[1]]);
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_the_cause() {
    let good = r#"{"format":1,"transport":"shm","test":"tag-stream","size":8,"mean_us":1.5}"#;
    for (text, words) in [
        ("\n".into(), "it holds no results"),
        (format!("{good}\n{}", &good[..30]), "line 2 is no result of `perf --json`: it is not one whole JSON object"),
        ("{}".into(), "it has no `format`"),
        (format!("\n[{good},\n1]"), "item 2 of line 2 is no result of `perf --json`: it is not a JSON object"),
        (good.replace(":1,", ":2,"), "it has format 2, and this build reads format 1"),
        (good.replace("size", "bytes"), "missing field `size`"),
        (good.replace("tag-stream", "tag-flood"), "unknown variant `tag-flood`"),
        (good.replace("1.5", "0"), "`mean_us` is 0.0"),
        (good.replace('}', r#","threads":0}"#), "`threads` is 0"),
    ] {
        let bad = file(&text);
        let output = weftline(&format!("perf --compare {}", bad.path().display())).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && output.stdout.is_empty() && said.contains(words), "{text}: {said}");
    }
}

#[test]
fn a_file_gives_the_same_results_however_it_was_saved() {
    let rows = objects("perf --load samples/perf-1.json --json");
    let clean = include_str!("samples/perf-1.json");
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    for saved in [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        clean.lines().flat_map(|line| format!("\u{feff}{line}\n").into_bytes()).collect(),
        format!("\n{}", clean.trim_end().replace('\n', " \n\n")).into_bytes(),
        rows.iter().flat_map(|row| format!("{row:#}\n").into_bytes()).collect(),
        serde_json::to_vec_pretty(&rows).unwrap(),
        clean.replace(":64}", r#":64.0,"p50_us":null,"label":null}"#).replace(":4,", ":4.0,").into_bytes(),
    ] {
        let copy = file(&saved);
        let loaded = objects(&format!("perf --json --load {}", copy.path().display()));
        assert_eq!(loaded, rows, "{}", String::from_utf8_lossy(&saved));
    }
    let latin_1 = file(&[clean.as_bytes(), b"{\"label\":\"\xb5s\"}"].concat());
    let refused = weftline(&format!("perf --load {}", latin_1.path().display())).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("line 4 is not UTF-8 text"));
}

#[test]
fn a_name_from_a_file_stays_text_in_every_output() {
    let name = "<b>&\"é\u{1b}[1m\u{9b}\0\n\u{202e}\u{ffff}]]>";
    let shown = r#"<b>&"é\u001b[1m\u009b\u0000\u000a\u202e\uffff]]>"#;
    let mut row = json!({"format": 1, "transport": name, "label": name, "test": "am-latency", "size": 8, "mean_us": 1});
    let (saved, folder) = (file(&row.to_string()), tempfile::tempdir().unwrap());
    let path = folder.path().join("curves.svg");
    let load = format!("perf --load {} --plot {}", saved.path().display(), path.display());

    let table = String::from_utf8(weftline(&load).output().unwrap().stdout).unwrap();
    assert_eq!(table.lines().next().unwrap(), format!("{shown}: {shown} am-latency"));
    let svg = std::fs::read_to_string(path).unwrap();
    let picture = roxmltree::Document::parse(&svg).unwrap();
    assert_eq!(picture.descendants().filter(|node| node.is_text() && node.text().unwrap().contains(shown)).count(), 2);
    let json = String::from_utf8(weftline(&format!("{load} --json")).output().unwrap().stdout).unwrap();
    assert!(!json.trim_end().contains(char::is_control), "{json:?}");
    assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap()["label"], name);

    row["test"] = name.into();
    let unknown_test = file(&row.to_string());
    let refused = weftline(&format!("perf --load {}", unknown_test.path().display())).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains(r"é\u001b[1m\u009b"));
}

#[test]
fn a_picture_of_too_many_transports_is_refused() {
    let row = |number: u32| json!({"format": 1, "transport": number.to_string(), "test": "am-latency", "size": 8, "mean_us": 1});
    let (saved, folder) =
        (file(&json!((0..101).map(row).collect::<Vec<_>>()).to_string()), tempfile::tempdir().unwrap());
    let line = format!("perf --load {} --plot {}/curves.svg", saved.path().display(), folder.path().display());
    let said = weftline(&line).output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&said).contains("101 transports, and a picture holds 100"));
}

/// The instructions that loading, comparing and drawing `count` results take. A third of them differ in their size, a
/// third in their label, and a third in their window.
fn instructions(count: usize) -> u64 {
    let row = |number: usize| {
        let mut row = json!({"format": 1, "transport": "shm", "test": "tag-stream", "size": 8, "mean_us": 1,
            "messages_per_s": 1, "megabytes_per_s": 1, "window": 1});
        match number % 3 {
            0 => row["size"] = number.into(),
            1 => row["label"] = number.to_string().into(),
            _ => row["window"] = number.into(),
        }
        format!("{row}\n")
    };
    let (saved, folder) = (file(&(0..count).map(row).collect::<String>()), tempfile::tempdir().unwrap());
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=counts"]).current_dir(&folder);
    valgrind.arg(env!("CARGO_BIN_EXE_weftline")).args(comparing(&saved, &saved).split(' ')).arg("--plot=curves.svg");
    let output = valgrind.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let counts = std::fs::read_to_string(folder.path().join("counts")).unwrap();
    counts.lines().find_map(|line| line.strip_prefix("summary: ")).unwrap().trim().parse().unwrap()
}

#[test]
fn a_result_costs_no_more_in_a_long_file_than_in_a_short_one() {
    if Command::new("valgrind").arg("--version").output().is_err() {
        assert!(std::env::var_os("CI").is_none(), "a test may not be skipped in CI: there is no valgrind");
        return eprintln!("SKIPPED: there is no valgrind to count instructions");
    }
    let [base, short, long] = [30, 180, 1530].map(instructions);
    let (each_of_short, each_of_long) = ((short - base) / 150, (long - base) / 1500);
    println!("a result takes {each_of_short} instructions in a short file, and {each_of_long} in a long one");
    assert!(each_of_long < each_of_short + each_of_short / 20);
}
