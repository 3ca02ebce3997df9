//! Writes a file of its own to a disk or a mount, and reads it back.

use super::{MIB, pattern, random_word, tell, variable};
use std::{
    env,
    ffi::{CString, c_char, c_int},
    fs::{self, File},
    io::{self, ErrorKind},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, OpenOptionsExt},
        },
    },
    path::Path,
    time::{Duration, Instant},
};

/// Written between two syncs.
const BATCH_MIB: u64 = 8;
const MOST_MIB_ON_DISK: u64 = 1024;
const MOST_MIB_ON_MOUNT: u64 = 64;

unsafe extern "C" {
    fn statfs(path: *const c_char, fields: *mut u64) -> c_int;
    fn statvfs(path: *const c_char, fields: *mut u64) -> c_int;
    fn posix_fadvise(file: c_int, offset: i64, length: i64, advice: c_int) -> c_int;
}

/// The disk of the jobs' folders. Save points leave the temporary folder out.
pub fn scratch(time: Duration) -> io::Result<()> {
    let folder = env::temp_dir();
    match spare_mib(&folder, 1)?.min(MOST_MIB_ON_DISK) {
        ..BATCH_MIB => tell("failed", "disk", "it is too full to be tested"),
        most => exercise("disk", &nameless_file(&folder)?, most, time),
    }
}

/// `sharers` is how many nodes may be writing to the same storage now.
pub fn mount(time: Duration, name: &str, sharers: u64, is_writable: bool) -> io::Result<()> {
    let (folder, metric) =
        (Path::new(&variable("RANQ_MOUNTS")?).join(name), format!("mount {name}"));
    fs::read_dir(&folder)?.take(100).try_for_each(|entry| entry.map(drop))?;
    let access = |text| tell("version", &metric, text);
    if !is_writable {
        return access("readable");
    }
    let most = spare_mib(&folder, sharers)?.min(MOST_MIB_ON_MOUNT);
    let untested = |why| tell("untested", &format!("writing to {metric}"), why);
    // Such as rclone. A file with no name would never leave the node's cache.
    if is_fuse(&folder)? {
        return access("readable").and_then(|()| untested("it is a FUSE mount"));
    }
    match nameless_file(&folder) {
        Ok(_) if most < BATCH_MIB => untested("it has too little free space"),
        Ok(file) => access("writable").and_then(|()| exercise(&metric, &file, most, time)),
        Err(error) => match error.kind() {
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                access("readable").and_then(|()| untested("your account may not write there"))
            }
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => untested("it is full"),
            _ => Err(error),
        },
    }
}

/// The fields of a `struct statfs` or a `struct statvfs`, which start with 64-bit numbers.
fn describe(
    folder: &Path,
    call: unsafe extern "C" fn(*const c_char, *mut u64) -> c_int,
) -> io::Result<[u64; 32]> {
    let (path, mut fields) = (CString::new(folder.as_os_str().as_bytes())?, [0; 32]);
    // SAFETY: the path ends in a NUL, and the array is larger than either struct.
    match unsafe { call(path.as_ptr(), fields.as_mut_ptr()) } {
        0 => Ok(fields),
        _ => Err(io::Error::last_os_error()),
    }
}

fn is_fuse(folder: &Path) -> io::Result<bool> {
    const FUSE_SUPER_MAGIC: u64 = 0x6573_5546;
    Ok(describe(folder, statfs)?[0] == FUSE_SUPER_MAGIC)
}

/// This node's share of a tenth of the free space.
fn spare_mib(folder: &Path, sharers: u64) -> io::Result<u64> {
    let [_, block_bytes, _, _, free_blocks, ..] = describe(folder, statvfs)?;
    Ok(block_bytes.saturating_mul(free_blocks) / MIB as u64 / 10 / sharers.max(1))
}

/// It loses its name before it gets any data, so its space comes back however this process ends.
fn nameless_file(folder: &Path) -> io::Result<File> {
    let path = folder.join(format!(".ranq-verify-{:016x}", random_word()));
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
    fs::remove_file(&path)
        .map_err(|error| io::Error::other(format!("cannot remove {}: {error}", path.display())))?;
    Ok(file)
}

fn exercise(metric: &str, file: &File, most_mib: u64, time: Duration) -> io::Result<()> {
    const DROP_FROM_CACHE: c_int = 4;
    let (mut block, mut read) = (pattern(random_word()), vec![0; MIB]);
    // Each block holds its own number, which shows one that lands in the wrong place.
    let stamp = |block: &mut [u8], number: u64| block[..8].copy_from_slice(&number.to_le_bytes());
    let rate =
        |mib: u64, since: Instant| mib as f64 * MIB as f64 / 1e6 / since.elapsed().as_secs_f64();

    let (started, mut written) = (Instant::now(), 0);
    while written == 0 || (written + BATCH_MIB <= most_mib && started.elapsed() < time) {
        for number in written..written + BATCH_MIB {
            stamp(&mut block, number);
            file.write_all_at(&block, number * MIB as u64)?;
        }
        file.sync_data()?;
        written += BATCH_MIB;
    }
    tell("rate", &format!("{metric} write"), rate(written, started))?;

    // SAFETY: the descriptor is open, and the call touches no memory of ours.
    unsafe { posix_fadvise(file.as_raw_fd(), 0, 0, DROP_FROM_CACHE) };
    let started = Instant::now();
    for number in 0..written {
        stamp(&mut block, number);
        file.read_exact_at(&mut read, number * MIB as u64)?;
        if read != block {
            return tell("failed", metric, "data that was read back differs from what was written");
        }
    }
    tell("rate", &format!("{metric} read"), rate(written, started))
}
