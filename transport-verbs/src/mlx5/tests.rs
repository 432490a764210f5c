//! What only the inside can show: the order of stores and barriers, a register without its lock, and instruction
//! counts.

use std::process::{Command, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use weftline_connectx::Fabric;
use weftline_core::settings::Settings;

use super::Extras;
use super::bus::{Bus, aarch64};
use super::doorbell::{Register, Right, Ring};
use super::library::{Library, RegisterLayout};
use super::proof::{Mirror, TIMEOUT};
use crate::VerbsDomain;
use crate::ibv::blank;
use crate::rail::Rail;
use crate::wr::{Local, Verb, Wr};

/// Notes each step, with a star while the lock is held. Pointers are offsets from nothing.
struct Recorder(Vec<String>, Arc<Mutex<Register>>);

impl Recorder {
    fn note(&mut self, step: String) {
        self.0.push(if self.1.is_locked() { step + "*" } else { step });
    }
}

impl Bus for Recorder {
    fn before_record(&mut self) {
        self.note("order".into());
    }

    fn drain(&mut self) {
        self.note("drain".into());
    }

    unsafe fn record(&mut self, _: *mut u32, value: u32) {
        self.note(format!("record {value}"));
    }

    unsafe fn word(&mut self, to: *mut u8, _: *const u8) {
        self.note(format!("word {}", to.addr()));
    }

    unsafe fn block(&mut self, to: *mut u8, from: *const u8) {
        self.note(format!("block {} from {}", to.addr(), from.addr() % 512));
    }
}

#[test]
fn the_record_comes_first_and_the_register_is_drained_before_the_unlock() {
    #[repr(align(512))]
    struct Queue([u8; 512]);
    let (queue, shared) = (Queue([0; 512]), Arc::new(Mutex::new(Register::default())));
    let steps = |right: &mut Right, lone_len| {
        let (record, plain) = (std::ptr::null_mut(), std::ptr::without_provenance_mut(4000));
        let ring = Ring { record, counter: 9, queue: queue.0.as_ptr(), mask: 511, last: 448, lone_len, plain };
        let mut recorder = Recorder(Vec::new(), shared.clone());
        // SAFETY: the recorder follows no pointer.
        unsafe { right.ring(&mut recorder, &ring) };
        recorder.0.join(", ")
    };
    let (layout, mut own) =
        (RegisterLayout { start: std::ptr::without_provenance_mut(2048), half: 256 }, Register::default());
    own.learn(layout).and(shared.lock().learn(layout)).unwrap();
    let [mut first, mut second] = [(); 2].map(|()| Right::Shared(shared.clone()));
    assert_eq!(steps(&mut first, 128), "order, record 9, drain*, block 2048 from 448*, block 2112 from 0*, drain*");
    assert_eq!(steps(&mut second, 64), "order, record 9, drain*, block 2304 from 448*, drain*");
    let mut own = Right::Own(own);
    assert_eq!(steps(&mut own, 0), "order, record 9, drain, word 2048, drain");
    assert_eq!(steps(&mut own, 320), "order, record 9, drain, word 2304, drain");
    assert_eq!(steps(&mut Right::Plain, 64), "order, record 9, drain, word 4000, drain");
}

#[test]
fn the_barriers_for_aarch64_assemble_to_their_encodings() {
    let folder = tempfile::tempdir().unwrap();
    let (source, object) = (folder.path().join("barriers.s"), folder.path().join("barriers.o"));
    std::fs::write(&source, [aarch64!(before_record), aarch64!(drain), aarch64!(after_ownership), ""].join("\n"))
        .unwrap();
    let Ok(status) = Command::new("aarch64-linux-gnu-as").arg(&source).arg("-o").arg(&object).status() else {
        return weftline_testkit::skip("there is no aarch64-linux-gnu-as");
    };
    let expected = [0xd503_32bf_u32, 0xd503_3e9f, 0xd503_31bf].map(u32::to_le_bytes).concat();
    assert!(status.success() && std::fs::read(object).unwrap().windows(12).any(|code| code == expected));
}

/// The arguments that run one test of this program again, and whether this is that run.
fn again(test: &str) -> ([String; 4], bool) {
    let program = std::env::current_exe().unwrap().display().to_string();
    (
        [program, format!("mlx5::tests::{test}"), "--exact".into(), "--include-ignored".into()],
        weftline_connectx::counters().is_ok(),
    )
}

fn assert_passes_on(fabric: &Fabric, command: &mut Command) {
    let output = command.envs(fabric.env()).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

fn open(direct: bool) -> VerbsDomain {
    let mut settings = Settings::default();
    settings.set("WEFTLINE_VERBS_DEVICES", "mlx5_0");
    VerbsDomain::open("mlx5", &settings, if direct { Library::load().unwrap() } else { &crate::Verbs }).unwrap()
}

/// Only two registers are to be had, so the threads share one. Unlocked, each takes it for its own.
#[test]
fn the_model_catches_a_shared_register_without_its_lock() {
    let (arguments, inside) = again("the_model_catches_a_shared_register_without_its_lock");
    if !inside {
        let torn = ["locked", "unlocked"].map(|mode| {
            let fabric = Fabric::builder().registers(2).yielding(true).build().unwrap();
            assert_passes_on(&fabric, Command::new(&arguments[0]).args(&arguments[1..]).env("MODE", mode));
            fabric.counters().unwrap().torn_stores
        });
        return assert!(torn[0] == 0 && torn[1] > 0, "{torn:?}");
    }
    let domain = open(true);
    let device = &domain.memory.0.devices[0];
    let rails: Vec<_> = (0..28).map(|_| Rail::with_receives(device, 8).unwrap()).collect();
    std::thread::scope(|scope| {
        for mut rail in rails {
            let doorbell = &mut rail.direct.as_mut().unwrap().doorbell;
            if std::env::var("MODE").unwrap() == "unlocked" && matches!(doorbell.right, Right::Shared(_)) {
                doorbell.right = Right::Own(Register::default());
            }
            let mut mirror = Mirror::new(device, rail).unwrap();
            // A torn request may be lost, which is the point.
            scope.spawn(move || (35..226).step_by(4).try_for_each(|len| mirror.echo(len)));
        }
    });
}

/// Nothing is posted, so the wait must end in an error, but only once the process has itself looked for long enough.
#[test]
fn a_pause_of_the_process_does_not_count_against_the_port() {
    let (arguments, inside) = again("a_pause_of_the_process_does_not_count_against_the_port");
    if !inside {
        let fabric = Fabric::builder().build().unwrap();
        return assert_passes_on(&fabric, Command::new(&arguments[0]).args(&arguments[1..]));
    }
    let domain = open(true);
    let device = &domain.memory.0.devices[0];
    let (mut mirror, mut pauses) = (Mirror::new(device, Rail::with_receives(device, 8).unwrap()).unwrap(), 0);
    let outcome = mirror.next_with(false, || {
        std::thread::sleep(if pauses == 0 { TIMEOUT } else { TIMEOUT / 100 });
        pauses += 1;
    });
    assert!(outcome.is_err_and(|error| error.to_string().contains("nothing came back")));
    assert!((50..=100).contains(&pauses), "it gave up after {pauses} pauses");
}

#[unsafe(no_mangle)]
#[inline(never)]
fn counted_directly(mirror: &mut Mirror, bytes: &[u8], signalled: bool) {
    let wr = Wr {
        verb: Verb::Send,
        local: Local { start: bytes.as_ptr(), len: bytes.len(), key: 0 },
        inline: true,
        signalled,
    };
    // SAFETY: the caller waits for each send, and the bytes are inline.
    unsafe { mirror.rail.post(&mut mirror.outbox.qp, wr) };
    assert!(mirror.rail.ring(&mut mirror.outbox.qp).is_ok());
}

#[unsafe(no_mangle)]
#[inline(never)]
fn counted_by_libmlx5(qp: *mut rdma_sys::ibv_qp, request: &mut rdma_sys::ibv_send_wr) {
    // SAFETY: as above.
    assert!(unsafe { rdma_sys::ibv_post_send(qp, request, &mut std::ptr::null_mut()) } == 0);
}

const SENDS: u64 = 200;

fn post_on_both_paths() {
    for direct in [true, false] {
        let domain = open(direct);
        let (device, bytes) = (&domain.memory.0.devices[0], [7u8; 8]);
        let mut mirror = Mirror::new(device, Rail::with_receives(device, 8).unwrap()).unwrap();
        assert_eq!(mirror.rail.direct.is_some(), direct, "{:?}", device.mlx5.as_ref().map(Extras::facts));
        let mut piece = rdma_sys::ibv_sge { addr: bytes.as_ptr().expose_provenance() as u64, length: 8, lkey: 0 };
        // SAFETY: it holds numbers and pointers.
        let mut request: rdma_sys::ibv_send_wr = unsafe { blank() };
        (request.sg_list, request.num_sge, request.opcode) = (&mut piece, 1, rdma_sys::ibv_wr_opcode::IBV_WR_SEND);
        request.send_flags =
            (rdma_sys::ibv_send_flags::IBV_SEND_INLINE | rdma_sys::ibv_send_flags::IBV_SEND_SIGNALED).0;
        for _ in 0..SENDS {
            if direct {
                counted_directly(&mut mirror, std::hint::black_box(&bytes), std::hint::black_box(true));
            } else {
                counted_by_libmlx5(mirror.outbox.qp.handle.raw.raw(), &mut request);
            }
            let both = [(); 2].map(|()| mirror.next(false).unwrap());
            let received = both.iter().find(|done| done.received).unwrap();
            // SAFETY: the buffer is recycled afterwards.
            assert_eq!(unsafe { mirror.rail.unhandled(received) }, bytes);
            mirror.rail.recycle(received.id);
            mirror.rail.refill();
        }
    }
}

#[test]
#[ignore = "it counts the instructions of an optimised build, which ci/rdma makes"]
fn posting_takes_at_most_half_the_instructions_of_libmlx5() {
    let (arguments, inside) = again("posting_takes_at_most_half_the_instructions_of_libmlx5");
    if inside {
        return post_on_both_paths();
    }
    let [ours, theirs] = ["counted_directly", "counted_by_libmlx5"].map(|function| {
        let (fabric, counts) =
            (Fabric::builder().plain_registers(true).build().unwrap(), tempfile::NamedTempFile::new().unwrap());
        let options =
            [format!("--toggle-collect={function}"), format!("--callgrind-out-file={}", counts.path().display())];
        let mut valgrind = Command::new("valgrind");
        valgrind.args(["--tool=callgrind", "-q", "--fair-sched=yes"]).args(options).args(&arguments);
        assert_passes_on(&fabric, &mut valgrind);
        let text = std::fs::read_to_string(counts.path()).unwrap();
        text.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().parse::<u64>().unwrap() / SENDS
    });
    println!("an 8-byte send takes {ours} instructions directly, and {theirs} through ibv_post_send");
    assert!(ours > 0 && 2 * ours <= theirs);
}
