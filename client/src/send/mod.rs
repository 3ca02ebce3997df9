//! Gathers the files that a job's `send` names.

mod select;

use crate::{Usage, terminal::warn};
use anyhow::Result;
use bytesize::ByteSize;
use ranq_files::{
    Folder, Found, Origin, Source, blob_of_reader, is_within, link_stays_inside, open_regular,
    path_of,
};
use ranq_proto::{
    count, printable,
    v1::{File, FileKind, Manifest},
};
use std::{
    collections::BTreeMap,
    io,
    path::{Component, Path, PathBuf},
};

const MOST_NAMED: usize = 5;

#[derive(Default)]
pub struct Inputs {
    pub manifest: Manifest,
    pub sources: Vec<Source>,
    /// By the paths that they would have had. A folder's ends in `/`.
    left_out: Vec<String>,
}

impl Inputs {
    pub fn summary(&self) -> String {
        let files = self.manifest.files.iter().filter(|file| file.kind() != FileKind::Folder);
        let bytes = ByteSize(files.clone().map(|file| file.size).sum());
        let mut line = format!("sent {} ({bytes})", count(files.count(), "file"));
        if !self.left_out.is_empty() {
            let (named, rest) = self.left_out.split_at(self.left_out.len().min(MOST_NAMED));
            let more =
                if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            line += &format!("; left out as ignored: {}{more}", printable(&named.join(", ")));
        }
        line
    }
}

/// The real path that an entry names, and where it lands in the working folder.
fn resolve(base: &Path, entry: &str) -> Result<(PathBuf, PathBuf), Usage> {
    let given = match entry.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => base.join(entry),
    };
    let real = given.canonicalize().map_err(|error| {
        let glob = if entry.contains(['*', '?']) {
            "; patterns are not expanded, so name the folder"
        } else {
            ""
        };
        let looked_at = std::path::absolute(&given).unwrap_or(given.clone());
        Usage(format!("cannot send {entry}: {}: {error}{glob}", looked_at.display()))
    })?;
    let relative: PathBuf =
        Path::new(entry).components().filter(|part| *part != Component::CurDir).collect();
    let keeps_its_path =
        !entry.starts_with("~/") && (relative.as_os_str().is_empty() || is_within(&relative));
    let place =
        if keeps_its_path { relative } else { relative.file_name().unwrap_or_default().into() };
    Ok((real, place))
}

pub fn check(base: &Path, entries: &[String]) -> Result<()> {
    Ok(entries.iter().try_for_each(|entry| resolve(base, entry).map(drop))?)
}

/// The bytes that sending this folder would upload.
pub fn size_of(folder: &Path) -> Result<u64> {
    let sent = select::select(folder, folder)?.sent;
    let files = sent.iter().flat_map(|path| path.symlink_metadata()).filter(|it| it.is_file());
    Ok(files.map(|file| file.len()).sum())
}

/// Blocks, since it reads every file for its checksum.
pub fn gather(base: &Path, entries: &[String]) -> Result<Inputs> {
    let mut files = BTreeMap::<PathBuf, (PathBuf, File)>::new();
    let (mut sources, mut left_out) = (Vec::new(), BTreeMap::new());
    let real_base = base.join(".").canonicalize().unwrap_or_else(|_| base.to_owned());
    for entry in entries {
        let (root, root_place) = resolve(base, entry)?;
        let unreadable = |path: &Path, error: &dyn std::fmt::Display| {
            Usage(format!(
                "cannot send {}: {error}; make it readable, or list it in .gitignore",
                path.display()
            ))
        };
        let top = if root.is_dir() { &root } else { root.parent().unwrap_or(&root) };
        let folder = Folder::open(top).map_err(|error| unreadable(top, &error))?;
        let selected =
            select::select(&real_base, &root).map_err(|error| unreadable(&root, &error))?;
        for real in selected.left_out {
            left_out.insert(root_place.join(real.strip_prefix(&root)?), real.is_dir());
        }
        for real in selected.sent {
            let place: PathBuf = root_place.join(real.strip_prefix(&root)?).components().collect();
            match files.get(&place) {
                _ if place.as_os_str().is_empty() => continue,
                Some((earlier, file))
                    if *earlier == real || (file.kind() == FileKind::Folder && real.is_dir()) =>
                {
                    continue;
                }
                // A link that is named outright is followed, and replaces the link itself.
                Some((_, file)) if file.kind() == FileKind::Link => {}
                Some(_) if real.is_symlink() => continue,
                Some((earlier, _)) => {
                    let (earlier, real, place) =
                        (earlier.display(), real.display(), place.display());
                    Err(Usage(format!(
                        "{earlier} and {real} would both be sent as {place}; send one of them"
                    )))?;
                }
                None => {}
            }
            let at = Path::new(".").join(real.strip_prefix(top)?);
            match describe(&folder, at, &place).map_err(|error| unreadable(&real, &error))? {
                Some((file, source)) => {
                    sources.extend(source);
                    files.insert(place, (real, file));
                }
                None => {
                    warn(&format!("{} is not sent: it is a socket, pipe or device", real.display()))
                }
            }
        }
    }
    let links_out = |(place, (_, file)): &(&PathBuf, &(PathBuf, File))| {
        file.kind() == FileKind::Link && !link_stays_inside(place, path_of(&file.link_target))
    };
    if let Some((place, _)) = files.iter().find(links_out) {
        warn(&format!(
            "{} is sent as a link, and leads out of what is sent; name it in `send` to send its target",
            place.display()
        ));
    }
    // Folders come first, since one of them hides more than a file does.
    let mut left_out = Vec::from_iter(left_out.into_iter().filter(|it| !files.contains_key(&it.0)));
    left_out.sort_by_key(|(_, is_folder)| !is_folder);
    let name = |(place, is_folder): (PathBuf, bool)| {
        format!("{}{}", place.display(), if is_folder { "/" } else { "" })
    };
    Ok(Inputs {
        left_out: left_out.into_iter().map(name).collect(),
        manifest: Manifest { files: files.into_values().map(|(_, file)| file).collect() },
        sources,
    })
}

fn describe(
    folder: &Folder,
    at: PathBuf,
    place: &Path,
) -> io::Result<Option<(File, Option<Source>)>> {
    folder.enter(|dir| {
        let found = Found { path: place.to_owned(), metadata: dir.symlink_metadata(&at)? };
        let Ok(mut file) = found.describe(dir, &at) else { return Ok(None) };
        if file.kind() != FileKind::File {
            return Ok(Some((file, None)));
        }
        let blob = blob_of_reader(open_regular(dir, &at)?)?;
        (file.sha256, file.size) = (blob.sha256.clone(), blob.size);
        Ok(Some((file, Some(Source { blob, origin: Origin::File(folder.clone(), at), offset: 0 }))))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    fn sent(entries: &[&str]) -> Result<String> {
        let temporary = tempfile::tempdir().unwrap();
        for path in [
            "p/a.py",
            "p/.env",
            "p/big/x",
            "p/src/b.log",
            "p/src/c",
            "p/.git/HEAD",
            "p/ranq-out/m",
            "q/a.py",
        ] {
            let path = temporary.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "x").unwrap();
        }
        fs::write(temporary.path().join("p/.gitignore"), "big/\n*.log\n.env\n").unwrap();
        let entries: Vec<_> = entries.iter().map(|entry| entry.to_string()).collect();
        let files = gather(&temporary.path().join("p"), &entries)?.manifest.files;
        let files = files.iter().filter(|file| file.kind() == FileKind::File);
        Ok(files
            .map(|file| path_of(&file.path).display().to_string())
            .collect::<Vec<_>>()
            .join(" "))
    }

    #[test]
    fn ignored_files_stay_unless_named() {
        assert_eq!(sent(&["."]).unwrap(), ".gitignore a.py src/c");
        assert_eq!(sent(&["src"]).unwrap(), "src/c");
        assert_eq!(
            sent(&["./src/", "src/b.log", "big", "src/c"]).unwrap(),
            "big/x src/b.log src/c"
        );
    }

    #[test]
    fn a_path_outside_lands_under_its_last_name() {
        assert_eq!(sent(&["../q", "../q/a.py"]).unwrap(), "a.py q/a.py");
        assert!(
            sent(&["a.py", "../q/a.py"])
                .unwrap_err()
                .to_string()
                .contains("would both be sent as a.py")
        );
    }
}
