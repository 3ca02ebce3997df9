//! What is mounted where. Reading it touches no mount, so it cannot hang.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

pub struct Mounted {
    pub point: PathBuf,
    pub is_noexec: bool,
}

/// Parents come before what is mounted on them.
pub fn all() -> io::Result<Vec<Mounted>> {
    Ok(in_mountinfo(&fs::read("/proc/self/mountinfo")?))
}

pub fn in_mountinfo(text: &[u8]) -> Vec<Mounted> {
    let entry = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ').skip(4);
        let point = unescape(fields.next()?);
        Some(Mounted {
            point,
            is_noexec: String::from_utf8_lossy(fields.next()?).contains("noexec"),
        })
    };
    text.split(|&byte| byte == b'\n').filter_map(entry).collect()
}

/// At the folder itself too.
pub fn beneath(folder: &Path) -> io::Result<Vec<Mounted>> {
    Ok(all()?.into_iter().filter(|mounted| mounted.point.starts_with(folder)).collect())
}

/// The mount point of the file system that holds a path with no links in it.
pub fn holder_of(path: &Path) -> io::Result<PathBuf> {
    let above =
        all()?.into_iter().map(|mounted| mounted.point).filter(|point| path.starts_with(point));
    Ok(above.max().unwrap_or_else(|| "/".into()))
}

/// The same, as /etc/fstab would have it.
pub fn promised_holder_of(path: &Path) -> Option<PathBuf> {
    holder_in_fstab(&fs::read_to_string("/etc/fstab").ok()?, path)
}

pub fn holder_in_fstab(text: &str, path: &Path) -> Option<PathBuf> {
    let point = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [device, point, _, options, ..]
            if !device.starts_with('#') && !options.contains("noauto") =>
        {
            Some(unescape(point.as_bytes()))
        }
        _ => None,
    };
    text.lines().filter_map(point).filter(|point| path.starts_with(point)).max()
}

/// White space and backslashes are written as `\040` and the like.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let [first, rest @ ..] = field {
        let octal = rest
            .get(..3)
            .filter(|_| *first == b'\\')
            .and_then(|digits| str::from_utf8(digits).ok());
        let escaped = octal.and_then(|digits| u8::from_str_radix(digits, 8).ok());
        path.push(escaped.unwrap_or(*first));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(path).into()
}
