//! Each fuzz target on the inputs that once made it fail, and on random ones.

use weftline_testkit::bytes;
use weftline_testkit::fuzz::TARGETS;

/// One test, since `records` needs the process to itself.
#[test]
fn the_fuzz_targets_pass_and_reach_their_parsers() {
    for (name, target) in TARGETS {
        let finds = std::fs::read_dir(format!("{}/tests/finds/{name}", env!("CARGO_MANIFEST_DIR")));
        finds.into_iter().flatten().for_each(|find| _ = target(&std::fs::read(find.unwrap().path()).unwrap()));
        let reached = (0..400).filter(|&seed| target(&bytes(seed, seed as usize * 2 % 601))).count();
        assert!(reached > 0, "no input gets far in {name}");
    }
}
