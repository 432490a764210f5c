//! One thread in each process, for the work that no doorbell starts. Its end tells the others that the process died.

use std::mem::MaybeUninit;
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{ptr, thread};

use rustix::process::{PTracer, set_ptracer};

use crate::fabric::Fabric;
use crate::shared::{self, Process};
use crate::transitions::State;
use crate::{fatal, trap};

const RETRY: Duration = Duration::from_micros(200);
const WATCH: Duration = Duration::from_millis(2);

/// Enrols this process, on first use and again in a forked child.
pub fn start(fabric: &mut Fabric) -> Process {
    static STARTED: Mutex<Option<Process>> = Mutex::new(None);
    let mut started = STARTED.lock().expect("a panic here aborts");
    if let Some(process) = started.filter(|process| process.pid == std::process::id()) {
        return process;
    }
    // Peers play the adapter's DMA, which Yama would refuse. Without Yama the call fails, and is not needed.
    _ = set_ptracer(PTracer::Any);
    trap::install();
    let (sender, receiver) = mpsc::channel();
    let engine = thread::Builder::new().name("connectx".into()).spawn(move || {
        block_signals();
        let process = Process::enrol();
        _ = sender.send(process);
        loop {
            let mut fabric = shared::lock();
            let pause = serve(&mut fabric, process);
            process.sleep(fabric, pause);
        }
    });
    engine.unwrap_or_else(|error| fatal(format_args!("cannot start a thread: {error}")));
    let process = receiver.recv().expect("the engine enrols or aborts");
    fabric.reap(process);
    *started.insert(process)
}

fn block_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), ptr::null_mut());
    }
}

/// Does what can be done for the process's queues, and says when to look again.
fn serve(fabric: &mut Fabric, process: Process) -> Option<Duration> {
    let unseen_doorbells = fabric.ledger.settings.plain_registers != 0 && !fabric.is_stepped;
    let mut pause = unseen_doorbells.then_some(WATCH);
    if unseen_doorbells {
        for cq in fabric.cqs.select(|owner, _| owner.process == process) {
            fabric.arm_from_record(cq);
        }
    }
    for id in fabric.qps.select(|owner, _| owner.process == process) {
        if unseen_doorbells {
            fabric.qps[id].rung = fabric.send_record(id);
        }
        fabric.run(id);
        let qp = &fabric.qps[id];
        if qp.stall.is_some() || qp.pace.is_waiting() {
            pause = Some(RETRY);
        } else if qp.state == State::Error && qp.srq == 0 {
            // Receives need no doorbell, and are flushed whenever they are posted.
            pause = pause.or(Some(WATCH));
        }
    }
    pause
}
