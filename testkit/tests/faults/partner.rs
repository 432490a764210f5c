//! The other process of a test, which sends back what it is sent, and the links to it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use weftline::{Access, Address, Pattern, PeerId, Result, Tag, Worker};
use weftline_testkit::bytes;

use crate::ROLE;

/// Longer than any transport's eager limit.
pub const LARGE: usize = 3_000_000;
/// Tags that the partner answers with something else: the key of some memory, its account of its paths, and nothing,
/// once it has forked a child that lives as long as the test.
pub const KEY: Tag = Tag(1);
pub const REPORT: Tag = Tag(2);
pub const FORK: Tag = Tag(3);

pub fn set_variable(name: &str, value: &str) {
    // SAFETY: a test sets its variables while its process has one thread.
    unsafe { std::env::set_var(name, value) };
}

pub fn worker() -> Worker {
    weftline_testkit::become_ordinary();
    weftline::context().unwrap().worker().unwrap()
}

pub fn ask(worker: &mut Worker, peer: PeerId, tag: Tag, message: &[u8]) -> Result<Vec<u8>> {
    worker.send(peer, tag, message)?;
    let request = worker.recv_owned(Pattern::tagged(tag).source(peer), Vec::with_capacity(message.len() + 4096), 0);
    let completion = worker.wait(request)?;
    completion.result().map(|_| completion.into_vec().unwrap())
}

pub fn echo(worker: &mut Worker, peer: PeerId, len: usize) -> Result<()> {
    let message = bytes(len as u64, len);
    ask(worker, peer, Tag(0), &message).map(|back| assert!(back == message, "{len} bytes came back wrong"))
}

pub fn report(worker: &mut Worker, peer: PeerId) -> String {
    let report = worker.endpoint(peer).unwrap().report();
    let lanes = report.lanes.iter().map(|lane| format!("in use {} {}\n", lane.transport, lane.path));
    lanes.chain(report.unused.iter().map(|path| format!("{path}\n"))).collect()
}

/// A partner's `main`. It greets each address on its standard input, and ends with that, and so with the test.
pub fn play(role: &str) {
    crate::containers::confine(role);
    crate::old_kernel::play(role);
    let mut worker = worker();
    let (waker, (order, orders)) = (worker.waker(), std::sync::mpsc::channel());
    std::thread::spawn(move || {
        for line in std::io::stdin().lines() {
            order.send(line.unwrap().parse::<Address>().unwrap()).unwrap();
            waker.wake();
        }
        std::process::exit(0)
    });
    println!("{}", worker.address());
    crate::kills::play(role, &mut worker);
    let (mut room, mut memory) = (vec![0; LARGE], None);
    loop {
        for address in orders.try_iter() {
            let peer = worker.add_peer(&address);
            worker.send(peer, Tag(0), &[]).unwrap();
        }
        let Ok(Some(claim)) = worker.claim(Pattern::any_tag()) else {
            worker.wait_for_activity(None);
            continue;
        };
        let Ok(status) = worker.recv(claim, &mut room) else { continue };
        let answer = match status.tag {
            KEY => memory.insert(worker.context().allocate(LARGE, Access::ALL).unwrap()).pack_key(),
            REPORT => report(&mut worker, status.peer).into(),
            // SAFETY: the child makes two system calls.
            FORK if unsafe { libc::fork() } == 0 => unsafe {
                libc::read(0, room.as_mut_ptr().cast(), 1);
                libc::_exit(0)
            },
            _ => room[..status.len].into(),
        };
        // Its caller may have gone.
        _ = worker.send(status.peer, status.tag, &answer);
    }
}

pub struct Partner {
    pub child: Child,
    pub address: Address,
}

/// Starts a process in this role, through a shell command that ends with `exec` or with a wrapper.
pub fn spawn(role: &str, wrapper: &str) -> Child {
    let mut command = Command::new("sh");
    command.arg("-c").arg(format!("{wrapper} \"$0\"")).arg(std::env::current_exe().unwrap());
    command.env(ROLE, role).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
}

impl Partner {
    pub fn new() -> Self {
        Self::start("partner", "exec")
    }

    /// As [`spawn`].
    pub fn start(role: &str, wrapper: &str) -> Self {
        let (mut child, mut line) = (spawn(role, wrapper), String::new());
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        Self { child, address: line.parse().unwrap() }
    }

    /// On a host of its own, with this many links to the [isolated](isolate) test: `lanN`, in 10.N.0.0/24.
    pub fn on_another_host(links: usize) -> Self {
        Self::on_another_host_after(links, "true")
    }

    /// The same, where `command` runs on that host first.
    pub fn on_another_host_after(links: usize, command: &str) -> Self {
        let link = |n| {
            let up = |host| format!("ip addr add 10.{n}.0.{host}/24 dev lan{n} && ip link set lan{n} up");
            let pair = format!("ip link add lan{n} type veth peer name lan{n} netns $PPID");
            format!("{pair} && {} && nsenter -t $PPID -n sh -c \"{}\" && ", up(2), up(1))
        };
        let links: String = (0..links).map(link).collect();
        Self::start("partner", &format!("exec unshare --net sh -c '{links} {command} && exec \"$0\"'"))
    }

    pub fn have_it_call(&self, address: &Address) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{address}").unwrap();
    }

    pub fn on_its_host(&self, command: &str) {
        shell(&format!("nsenter -t {} -n {command}", self.child.id()));
    }

    /// A new worker that has had an answer.
    pub fn meet(&self) -> (Worker, PeerId) {
        let mut worker = worker();
        let peer = worker.add_peer(&self.address);
        echo(&mut worker, peer, 10).unwrap();
        (worker, peer)
    }

    /// Returns once the signal has stopped, resumed or ended it.
    pub fn signal(&self, signal: Signal) {
        let process = Pid::from_child(&self.child);
        kill_process(process, signal).unwrap();
        let change = match signal {
            Signal::STOP => WaitIdOptions::STOPPED,
            Signal::CONT => WaitIdOptions::CONTINUED,
            _ => WaitIdOptions::EXITED,
        };
        waitid(WaitId::Pid(process), change | WaitIdOptions::NOWAIT).unwrap();
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        // A test that has become another user cannot kill it, and ends it by the wait, which closes its input.
        _ = (self.child.kill(), self.child.wait());
    }
}

pub fn shell(command: &str) {
    assert!(Command::new("sh").args(["-c", command]).status().unwrap().success(), "{command}");
}

/// Moves this test into a network of its own, with no way out. Where it may not, the test is skipped.
pub fn isolate() {
    // SAFETY: it changes no memory and no descriptor.
    if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
        weftline_testkit::skip("namespaces need root");
        std::process::exit(0);
    }
    shell("ip link set lo up");
}

/// The descriptors that are open.
pub fn descriptors() -> Vec<i32> {
    let name = |entry: std::io::Result<std::fs::DirEntry>| entry.unwrap().file_name().to_str()?.parse().ok();
    let listed: Vec<_> = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(name).collect();
    // SAFETY: it only asks. The listing's own descriptor is closed by now.
    listed.into_iter().filter(|&number| unsafe { libc::fcntl(number, libc::F_GETFD) } >= 0).collect()
}

/// Opens files until only `left` more descriptors are allowed.
pub fn use_up_descriptors(left: usize) -> Vec<std::fs::File> {
    let mut files: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - left);
    files
}

/// A field of /proc/self/status.
pub fn status(field: &str) -> String {
    let text = std::fs::read_to_string("/proc/self/status").unwrap();
    text.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim_end_matches(" kB").trim().into()
}
