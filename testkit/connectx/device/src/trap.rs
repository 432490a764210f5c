//! Register pages are inaccessible, so each store to one faults. The handler decodes it and steps over it.
//!
//! The fault comes from doorbell code and never from inside the allocator, so the handler may allocate.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use libc::{mcontext_t, siginfo_t, ucontext_t};

use crate::{fatal, shared};

static EARLIER: OnceLock<libc::sigaction> = OnceLock::new();

pub fn install() {
    // SAFETY: zeroes are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` calls for. It runs
    // on the thread's own stack, as an alternate one may be too small.
    EARLIER.get_or_init(|| unsafe {
        let [mut ours, mut earlier]: [libc::sigaction; 2] = mem::zeroed();
        (ours.sa_sigaction, ours.sa_flags) = (on_fault as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGSEGV, &ours, &mut earlier);
        earlier
    });
}

unsafe extern "C" fn on_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the fault's description and the thread's saved registers; `errno` is the thread's own.
    let (address, machine, errno) = unsafe {
        ((*info).si_addr() as usize, &mut (*context.cast::<ucontext_t>()).uc_mcontext, *libc::__errno_location())
    };
    let mut fabric = shared::lock();
    let Some(page) = fabric.page_at(address) else {
        // SAFETY: this is the action that was in place before. The instruction faults again, into it.
        unsafe { libc::sigaction(signal, EARLIER.wait(), ptr::null_mut()) };
        return;
    };
    let instruction = decode(machine);
    let (value, width) = stored(&instruction, machine).unwrap_or_else(|| {
        fatal(format_args!("the instruction at {:#x} is not a store that a register takes", instruction.ip()))
    });
    machine.gregs[libc::REG_RIP as usize] = instruction.next_ip() as i64;
    fabric.store(page, address, &value[..width], rustix::thread::gettid().as_raw_nonzero().get());
    let yielding = fabric.ledger.settings.yielding != 0;
    drop(fabric);
    if yielding {
        std::thread::yield_now();
    }
    // SAFETY: `errno` is the thread's own.
    unsafe { *libc::__errno_location() = errno };
}

fn decode(machine: &mcontext_t) -> Instruction {
    let ip = machine.gregs[libc::REG_RIP as usize] as u64;
    // SAFETY: the CPU has just fetched the instruction. At most 15 bytes make one, and the decoder reads no further
    // than its end.
    let code = unsafe { slice::from_raw_parts(ip as *const u8, 15) };
    Decoder::with_ip(64, code, ip, DecoderOptions::NONE).decode()
}

/// The bytes that a plain move from a register to memory stores, and how many.
fn stored(instruction: &Instruction, machine: &mcontext_t) -> Option<([u8; 32], usize)> {
    use Mnemonic::*;
    #[rustfmt::skip]
    const MOVES: [Mnemonic; 24] = [
        Mov, Movnti, Movq, Movlps, Movups, Movaps, Movupd, Movapd, Movdqu, Movdqa, Movntdq, Movntps,
        Vmovq, Vmovlps, Vmovups, Vmovaps, Vmovupd, Vmovapd, Vmovdqu, Vmovdqa, Vmovntdq, Vmovntps, Vmovdqu64, Vmovdqa64,
    ];
    #[rustfmt::skip]
    const GENERAL: [c_int; 16] = [
        libc::REG_RAX, libc::REG_RCX, libc::REG_RDX, libc::REG_RBX, libc::REG_RSP, libc::REG_RBP, libc::REG_RSI,
        libc::REG_RDI, libc::REG_R8, libc::REG_R9, libc::REG_R10, libc::REG_R11, libc::REG_R12, libc::REG_R13,
        libc::REG_R14, libc::REG_R15,
    ];
    let (source, width) = (instruction.op1_register(), instruction.memory_size().size());
    let is_store = instruction.op0_kind() == OpKind::Memory && instruction.op1_kind() == OpKind::Register;
    if !is_store || !MOVES.contains(&instruction.mnemonic()) || instruction.op_mask() != Register::None {
        return None;
    }
    let (number, mut value) = (source.full_register().number(), [0; 32]);
    if source.is_gpr() {
        value[..8].copy_from_slice(&machine.gregs[GENERAL[number] as usize].to_le_bytes());
    } else if (source.is_xmm() || source.is_ymm()) && number < 16 {
        // Offsets in the XSAVE area: the low halves, the mask of parts in use, and the high halves.
        const LOW: usize = 160;
        const IN_USE: usize = 512;
        const HIGH: usize = 576;
        let length = if source.is_ymm() { HIGH + 256 } else { IN_USE };
        // SAFETY: the kernel saved the area in the signal frame, with the high halves if the CPU has them.
        let area = unsafe { slice::from_raw_parts(machine.fpregs.cast::<u8>(), length) };
        value[..16].copy_from_slice(&area[LOW + 16 * number..][..16]);
        if source.is_ymm() && area[IN_USE] & 4 != 0 {
            value[16..].copy_from_slice(&area[HIGH + 16 * number..][..16]);
        }
    } else {
        return None;
    }
    Some((value, width))
}
