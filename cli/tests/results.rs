//! Saved results of `perf`: reading them, comparing with them and drawing them.

mod common;

use common::{objects, weftline};
use serde_json::json;
use tempfile::NamedTempFile;

fn file(text: &str) -> NamedTempFile {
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
        ("[1]".into(), "it has no `format`"),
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
