//! The command as a user runs it.

mod common;

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use common::{objects, weftline};
use serde_json::Value;

#[test]
fn perf_verifies_and_reports_each_transport_test_and_size() {
    let rows = objects("perf --size 0,13,4k,1MiB --iterations 70 --verify --json");
    assert_eq!(rows.len(), 2 * 2 * 4);
    for (at, row) in rows.iter().enumerate() {
        let (stream, size) = (at / 4 % 2 == 1, [0, 13, 4096, 1 << 20][at % 4]);
        assert!(
            row["format"] == 1
                && row["transport"] == ["shm", "tcp"][at / 8]
                && row["size"] == size
                && row["iterations"] == 70
        );
        assert!(
            row["test"] == if stream { "tag-stream" } else { "tag-latency" } && row["mean_us"].as_f64() > Some(0.0)
        );
        assert_eq!(
            (row["window"].is_u64(), row["megabytes_per_s"].is_f64(), row["p99_us"].is_f64()),
            (stream, stream, !stream)
        );
    }
}

#[test]
fn perf_verifies_every_test_in_every_thread_mode() {
    let tests = "tag-latency,tag-stream,tag-exchange,tag-posted,tag-unexpected,\
        am-latency,am-stream,put-latency,put-stream,get-latency,get-stream,fetch-add-latency";
    for (threads, mode) in [(1, "worker-each"), (3, "shared-worker"), (2, "worker-each"), (2, "context-each")] {
        let rows = objects(&format!(
            "perf --test {tests} --size 8,1100k --iterations 12 --threads {threads} --thread-mode {mode} --verify --json"
        ));
        assert_eq!(rows.len(), 2 * (2 * 11 + 1));
        assert!(
            rows.iter().all(|row| row["threads"] == threads && row["thread_mode"] == mode && row["verified"] == true)
        );
    }
}

#[test]
fn perf_checks_the_bytes_of_many_senders_and_of_windows_that_do_not_divide_the_count() {
    let tests = "tag-fan-in,tag-exchange,tag-posted,tag-unexpected,tag-library-stream";
    for (flag, field) in [("--verify", "verified"), ("--touch", "touched")] {
        let rows =
            objects(&format!("perf --test {tests} --size 0,70k --senders 3 --window 7 --iterations 20 {flag} --json"));
        assert_eq!(rows.len(), 2 * 5 * 2);
        assert!(rows.iter().all(|row| row[field] == true && row["window"] == 7) && rows[0]["senders"] == 3);
    }
}

#[test]
fn perf_warms_up_for_as_long_as_it_is_told_and_times_only_what_follows() {
    let start = std::time::Instant::now();
    let rows = objects("perf --transport shm --test tag-latency --size 8 --iterations 10 --warm-up 1s --json");
    assert!(start.elapsed().as_secs() >= 1 && rows.len() == 1 && rows[0]["iterations"] == 10);
}

/// A `perf --listen` on a free port of this host.
struct Listener {
    process: Child,
    address: String,
}

impl Listener {
    fn start(command: &mut Command) -> Self {
        let mut process = command.args(["--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).spawn().unwrap();
        let said = BufReader::new(process.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self { process, address: said.strip_prefix("listening on ").expect(&said).into() }
    }

    fn call(&self, settings: &str) -> Command {
        weftline(&format!("{settings} perf --connect {} --size 8 --iterations 10 --json", self.address))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn perf_runs_between_a_listener_and_a_caller() {
    let mut listener = Listener::start(&mut weftline("WEFTLINE_TRANSPORTS=tcp perf"));
    let rows = objects(&format!("perf --connect {} --size 8 --iterations 10 --json", listener.address));
    assert_eq!(rows.iter().map(|row| row["transport"].as_str().unwrap()).collect::<Vec<_>>(), ["tcp", "tcp"]);
    assert!(listener.process.wait().unwrap().success());
}

#[test]
fn a_listener_serves_only_the_caller_that_has_its_key_file() {
    let [home, other_home] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [key, other_key] = [&home, &other_home].map(|home| home.path().join(".weftline/key"));
    let mut listener = Listener::start(weftline("WEFTLINE_KEY_FILE= perf").env("HOME", home.path()));
    let _silent: Vec<_> = (0..3).map(|_| TcpStream::connect(&listener.address).unwrap()).collect();
    let call = |settings| listener.call(settings).env("HOME", other_home.path()).output().unwrap();
    for (settings, advice) in [
        ("WEFTLINE_KEY_FILE=", format!("to {} with mode 600", other_key.display())),
        ("WEFTLINE_ADMIT=everyone", "set it for the listener too".into()),
    ] {
        let refused = call(settings);
        let said = String::from_utf8_lossy(&refused.stderr);
        assert!(refused.status.code() == Some(1) && refused.stdout.is_empty() && said.contains(&advice), "{said}");
    }
    std::fs::copy(key, other_key).unwrap();
    assert!(call("WEFTLINE_KEY_FILE=").status.success());
    assert!(listener.process.wait().unwrap().success());
}

#[test]
fn a_listener_that_admits_everyone_needs_no_home_folder() {
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path().join("absent");
    let homeless = weftline("WEFTLINE_KEY_FILE= perf --listen 127.0.0.1:0").env("HOME", &home).output().unwrap();
    let said = String::from_utf8_lossy(&homeless.stderr);
    assert!(homeless.status.code() == Some(2) && said.contains("set WEFTLINE_KEY_FILE"), "{said}");
    let listener = Listener::start(weftline("WEFTLINE_KEY_FILE= WEFTLINE_ADMIT=everyone perf").env("HOME", &home));
    assert!(listener.call("WEFTLINE_ADMIT=everyone").output().unwrap().status.success());
}

/// Each setting whose default is a time or a size. A value is never the cause of a failure after it was accepted.
#[test]
fn a_time_or_a_size_at_its_extremes_works_or_is_refused_as_a_setting() {
    let times = ["0", "1ns", "25d", "9999years", "1e30", "-1"];
    let sizes = ["0", "1", "4GiB", "9223372036854775807", "16EiB", "-1"];
    let (mut worked, mut refused) = (0, 0);
    for setting in objects("info --json")[0]["settings"].as_array().unwrap() {
        let [name, default] = ["name", "default"].map(|field| setting[field].as_str().unwrap());
        let values = match default {
            _ if !default.starts_with(|first: char| first.is_ascii_digit()) => continue,
            _ if default.ends_with('s') => times,
            _ if default.ends_with('B') => sizes,
            _ => continue,
        };
        for (transport, value) in
            ["shm", "tcp"].into_iter().flat_map(|transport| values.map(|value| (transport, value)))
        {
            let line = format!("WEFTLINE_TRANSPORTS={transport} {name}={value} check -n 2 --bytes 300k");
            let output = weftline(&line).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            match output.status.code() {
                Some(0) => worked += 1,
                Some(2) if said.contains(name) => refused += 1,
                _ => panic!("{line}: {said}"),
            }
        }
    }
    assert!(worked >= 20 && refused >= 20, "{worked} worked and {refused} were refused");
}

#[test]
fn info_gives_reasons_and_the_settings_in_force() {
    let info = &objects("WEFTLINE_TRANSPORTS=tcp WEFTLINE_LINGER=3s info --json")[0];
    let named =
        |list: &Value, name: &str| list.as_array().unwrap().iter().find(|item| item["name"] == name).unwrap().clone();
    assert_eq!(named(&info["transports"], "shm")["reason"], "WEFTLINE_TRANSPORTS leaves it out");
    assert_eq!(named(&named(&info["transports"], "tcp")["devices"], "lo")["usable"], true);
    let linger = named(&info["settings"], "WEFTLINE_LINGER");
    assert!(linger["value"] == "3s" && linger["default"] == "10s");
}

#[test]
fn the_manual_has_every_setting_with_its_default() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md")).unwrap();
    let settings = objects("info --json")[0]["settings"].as_array().unwrap().clone();
    for setting in &settings {
        let text = |field: &str| setting[field].as_str().unwrap();
        let row = format!("| `{}` | {} | {} |", text("name"), text("default"), text("help").replace('*', "\\*"));
        assert!(manual.contains(&row), "docs/settings.md lacks the row\n{row}");
    }
    let all_features = cfg!(all(feature = "verbs", feature = "udapl"));
    let listed = if all_features { &manual } else { manual.split("## With the RDMA features").next().unwrap() };
    assert_eq!(listed.matches("\n| `WEFTLINE_").count(), settings.len());
}

#[test]
fn check_accounts_for_every_pair_on_each_transport() {
    for transport in ["shm", "tcp"] {
        let rows = objects(&format!("WEFTLINE_TRANSPORTS={transport} check -n 4 --bytes 3000001 --json"));
        let pairs: std::collections::HashSet<_> =
            rows.iter().map(|row| (row["rank"].as_u64(), row["peer"].as_u64())).collect();
        assert_eq!((rows.len(), pairs.len()), (12, 12));
        assert!(rows.iter().all(|row| row["ok"] == true
            && row["bytes_verified"] == 3_000_001
            && row["paths"][0]["transport"] == transport));
    }
}

#[test]
fn check_of_the_adapter_fails_with_the_cause_where_it_has_no_port_to_try() {
    let output = weftline("WEFTLINE_VERBS_DEVICES=absent_0 check --adapter").output().unwrap();
    let cause = if cfg!(feature = "verbs") { "no RDMA port can be used: " } else { "this build has no RDMA transport" };
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
}

#[test]
fn check_prints_one_short_summary_and_the_rest_on_request() {
    let lines = |line: &str| {
        let output = weftline(line).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        output.stdout.lines().map(Result::unwrap).collect::<Vec<_>>()
    };
    let summary = lines("check -n 16 --bytes 1k");
    assert!(summary[0].starts_with("16 ranks on 1 host") && summary.len() < 16, "{summary:#?}");
    assert_eq!(
        [&summary[1], &summary[summary.len() - 1]],
        ["  120 pairs over shm", "ok: 120 pairs verified 1 KiB each way"]
    );
    let verbose = lines("check -n 4 --bytes 1k --verbose");
    assert_eq!(verbose.iter().filter(|line| line.contains("1 KiB verified")).count(), 12);
}

/// The output is many times what a pipe holds, and the reader starts late.
#[test]
fn the_json_lines_of_check_stay_whole_through_a_pipe() {
    let child = weftline("check -n 32 --bytes 1k --json").stdout(Stdio::piped()).spawn().unwrap();
    std::thread::sleep(std::time::Duration::from_secs(1));
    let output = child.wait_with_output().unwrap();
    let whole = output.stdout.lines().filter(|line| serde_json::from_str::<Value>(line.as_ref().unwrap()).is_ok());
    assert_eq!(whole.count(), 32 * 31);
}

#[test]
fn info_lists_the_variables_that_are_not_ours_and_a_caret_leaves_a_transport_out() {
    let foreign = "WEFTLINE_ROOT=/opt WEFTLINE_SERVICE_HOST=x WEFTLINE_UDAPL_ADAPTER=x";
    let info = &objects(&format!("{foreign} WEFTLINE_TRANSPORTS=^shm,^udapl info --json"))[0];
    let names = |list: &str, keep: fn(&&Value) -> bool| -> Vec<String> {
        info[list].as_array().unwrap().iter().filter(keep).map(|item| item["name"].as_str().unwrap().into()).collect()
    };
    let ignored = ["WEFTLINE_ROOT", "WEFTLINE_SERVICE_HOST", "WEFTLINE_UDAPL_ADAPTER"];
    assert_eq!(names("ignored", |_| true), ignored[..if cfg!(feature = "udapl") { 2 } else { 3 }]);
    let usable = names("transports", |transport| transport["usable"] == true);
    assert!(usable.contains(&"tcp".into()) && !usable.contains(&"shm".into()), "{usable:?}");
}

#[test]
fn run_passes_on_a_signal_as_a_shell_does() {
    assert_eq!(weftline("run -n 1 -- sh -c").arg("kill -KILL $$").output().unwrap().status.code(), Some(128 + 9));
}

#[test]
fn failures_exit_1_and_wrong_usage_exits_2_with_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let alone =
        format!("WEFTLINE_RENDEZVOUS_TIMEOUT=0.1 check --rank 0 --ranks 3 --rendezvous {}", folder.path().display());
    let optional = [
        (cfg!(feature = "mlx5"), "mlx5, "),
        (cfg!(feature = "verbs"), "verbs, "),
        (cfg!(feature = "udapl"), "udapl, "),
    ];
    let built: String = optional.into_iter().filter_map(|(on, name)| on.then_some(name)).collect();
    let misspelt = format!("no transport named smh; there are shm, {built}tcp");
    for (line, code, words) in [
        ("WEFTLINE_TRANSPORT=shm info", 2, "the nearest is WEFTLINE_TRANSPORTS"),
        ("WEFTLINE_TRANSPORTS=smh perf", 2, &misspelt),
        ("WEFTLINE_TCP_PORT_RANGE=9-1 check", 2, "WEFTLINE_TCP_PORT_RANGE=\"9-1\""),
        ("WEFTLINE_TCP_IF_EXCLUDE=10.0.0.0/40 run -n 1 -- true", 2, "10.0.0.0/40"),
        ("WEFTLINE_TRANSPORTS=^shm,tcp info", 2, "put ^ before each name"),
        ("WEFTLINE_TRANSPORTS=^smh info", 2, "no transport named smh"),
        ("WEFTLINE_TRANSPORTS=shm,^shm info", 2, "it leaves no transport"),
        ("WEFTLINE_LOG=loud info", 2, "WEFTLINE_LOG=\"loud\""),
        ("run -n 2 --timeout 0.2 -- sleep 600", 124, "2 of 2 ranks were still running"),
        ("perf --size 4x", 2, "4x"),
        ("perf --iterations 0", 2, "--iterations"),
        ("perf --cpus 0", 2, "two numbers"),
        ("perf --cpus 0,99999", 2, "CPU 99999"),
        ("perf --test put-stream --touch", 2, "not for put-stream"),
        ("perf --test tag-fan-in --threads 2", 2, "neither --connect nor --threads"),
        ("perf --plot curves.png", 2, "must end in .svg"),
        ("perf --plot /no/such/curves.svg", 2, "there is no folder /no/such"),
        ("perf --compare absent.json", 2, "--compare: cannot read absent.json"),
        ("perf --load /dev/zero", 2, "longer than 16 MiB"),
        ("perf --load samples/perf-1.json --size 8", 2, "cannot be used with"),
        ("perf --test tag-stream --size 64GiB --window 100000", 1, "lower --size, --window or --threads"),
        ("completions csh", 2, "bash"),
        ("perf --transport ib", 2, "there is no ib"),
        ("perf --connect nowhere", 2, "HOST:PORT"),
        ("check --rank 2 --ranks 2 --rendezvous .", 2, "the job has 2"),
        ("check --rank 0 --ranks 2", 2, "WEFTLINE_RENDEZVOUS"),
        ("WEFTLINE_TRANSPORTS=tcp perf --transport shm", 1, "shm cannot be used"),
        ("run -n 2 -- /no/such/program", 1, "cannot start /no/such/program"),
        (&alone, 1, "ranks 1, 2 of 3 did not turn up"),
    ] {
        let output = weftline(line).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && said.contains(words), "{line}: {}, {said}", output.status);
    }
}

/// The output closes only when every rank and every child of one has ended.
#[test]
fn run_gives_each_rank_its_place_and_ends_all_when_one_fails() {
    let script = r#"echo "$WEFTLINE_RANK/$WEFTLINE_RANKS"; touch "$WEFTLINE_RENDEZVOUS/$WEFTLINE_RANK"
        while [ "$(ls "$WEFTLINE_RENDEZVOUS" | wc -l)" != 3 ]; do sleep 0.01; done
        [ "$WEFTLINE_RANK" = 1 ] && exit 7; trap '' TERM; sleep 600; echo survived"#;
    let output = weftline("run -n 3 -- sh -c").arg(script).output().unwrap();
    let mut lines: Vec<_> = output.stdout.lines().map(Result::unwrap).collect();
    lines.sort();
    assert_eq!((lines.join(" ").as_str(), output.status.code()), ("0/3 1/3 2/3", Some(7)));
    assert!(String::from_utf8_lossy(&output.stderr).contains("rank 1 exited with status 7"));
}

#[test]
fn bash_completes_jobs_flags_and_values() {
    let script = String::from_utf8(weftline("completions bash").output().unwrap().stdout).unwrap();
    let calls = r#"try() { COMP_WORDS=(weftline "$@") COMP_CWORD=$#; _weftline weftline "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"; }; try pe; try perf --pl; try perf --test put"#;
    let output = Command::new("bash").arg("-c").arg(script + calls).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "perf\n--plot\nput-latency put-stream\n");
}
