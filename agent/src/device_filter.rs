//! Keeps a cgroup from opening the device files of GPUs that are not its own. On cgroup v2
//! that takes a BPF program; this one is a dozen instructions, so it is written out by hand.

use nix::libc;
use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::Path,
};

const NVIDIA_MAJOR: i32 = 195;
/// nvidia-modeset and nvidiactl, which every CUDA program needs.
const FIRST_SHARED_MINOR: i32 = 254;

// From linux/bpf.h.
const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
const ALLOW_MULTI: u32 = 2;
const DEVICE_IS_CHAR: i32 = 2;
const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const MOVE: u8 = 0xb7;
const JUMP_IF_EQUAL: u8 = 0x15;
const JUMP_IF_AT_LEAST: u8 = 0x35;
const JUMP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

#[repr(C)]
struct Instruction {
    code: u8,
    /// The destination in the low half and the source in the high, on little-endian machines.
    registers: u8,
    offset: i16,
    value: i32,
}

fn program(minors: &[u32]) -> Vec<Instruction> {
    let on_r2 = |code, value| Instruction { code, registers: 2, offset: 0, value };
    // r1 points at the request: its kind, its major and its minor.
    let load = |offset| Instruction { code: LOAD_WORD, registers: 0x12, offset, value: 0 };
    let answer = |value| {
        [
            Instruction { code: MOVE, registers: 0, offset: 0, value },
            Instruction { code: EXIT, registers: 0, offset: 0, value: 0 },
        ]
    };
    let mut program = vec![
        load(0),
        on_r2(AND, 0xffff),
        on_r2(JUMP_UNLESS_EQUAL, DEVICE_IS_CHAR),
        load(4),
        on_r2(JUMP_UNLESS_EQUAL, NVIDIA_MAJOR),
        load(8),
        on_r2(JUMP_IF_AT_LEAST, FIRST_SHARED_MINOR),
    ];
    program.extend(minors.iter().map(|&minor| on_r2(JUMP_IF_EQUAL, minor as i32)));
    program.extend(answer(0));
    // Every jump leads to "allowed".
    let allowed = program.len();
    for (at, instruction) in program.iter_mut().enumerate() {
        if [JUMP_IF_EQUAL, JUMP_IF_AT_LEAST, JUMP_UNLESS_EQUAL].contains(&instruction.code) {
            instruction.offset = (allowed - at - 1) as i16;
        }
    }
    program.extend(answer(1));
    program
}

fn bpf<T>(command: i32, attributes: &T) -> io::Result<i32> {
    // SAFETY: the kernel reads `size_of::<T>()` bytes, and takes the fields beyond them as zero.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attributes), size_of::<T>())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// Fails without root, which is how the agent finds out whether it can filter at all.
pub fn load(minors: &[u32]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Load {
        kind: u32,
        length: u32,
        instructions: u64,
        licence: u64,
    }
    let program = program(minors);
    let (instructions, licence) = (program.as_ptr() as u64, c"MIT".as_ptr() as u64);
    let descriptor = bpf(
        PROG_LOAD,
        &Load {
            kind: PROG_TYPE_CGROUP_DEVICE,
            length: program.len() as u32,
            instructions,
            licence,
        },
    )?;
    // SAFETY: the call has just made this descriptor, and nothing else has it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// It holds for the cgroups beneath too, and goes with the cgroup.
pub fn allow_only(cgroup: &Path, minors: &[u32]) -> io::Result<()> {
    let (cgroup, program) = (File::open(cgroup)?, load(minors)?);
    bpf(
        PROG_ATTACH,
        &[cgroup.as_raw_fd() as u32, program.as_raw_fd() as u32, ATTACH_CGROUP_DEVICE, ALLOW_MULTI],
    )
    .map(drop)
}
