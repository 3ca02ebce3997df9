//! Gathers the files that a job's `send` names.

use crate::{Usage, terminal::warn};
use anyhow::Result;
use ignore::WalkBuilder;
use ranq_files::{
    Folder, Found, Origin, Source, blob_of_reader, is_within, link_stays_inside, open_regular,
    path_of,
};
use ranq_proto::v1::{File, FileKind, Manifest};
use std::{
    collections::BTreeMap,
    fs, io,
    path::{Component, Path, PathBuf},
};

/// Never sent from within a folder: history, and the results of earlier runs.
const LEFT_OUT: [&str; 2] = [".git", "ranq-out"];

#[derive(Default)]
pub struct Inputs {
    pub manifest: Manifest,
    pub sources: Vec<Source>,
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

/// Blocks, since it reads every file for its checksum.
pub fn gather(base: &Path, entries: &[String]) -> Result<Inputs> {
    let mut files = BTreeMap::<PathBuf, (PathBuf, File)>::new();
    let mut sources = Vec::new();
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
        for item in walk(&root) {
            let real = item.map_err(|error| unreadable(&root, &error))?.into_path();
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
    Ok(Inputs {
        manifest: Manifest { files: files.into_values().map(|(_, file)| file).collect() },
        sources,
    })
}

fn walk(root: &Path) -> ignore::Walk {
    // Ignore files above the root count only within the same repository, as for git.
    let in_repository =
        root.ancestors().any(|above| fs::exists(above.join(".git")).unwrap_or(false));
    WalkBuilder::new(root)
        .standard_filters(false)
        .git_ignore(true)
        .git_exclude(true)
        .parents(in_repository)
        .require_git(in_repository)
        .add_custom_ignore_filename(".ranqignore")
        .filter_entry(|entry| !LEFT_OUT.iter().any(|name| entry.file_name() == *name))
        .build()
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
