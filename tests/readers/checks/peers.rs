use super::{Reader, text};
use cap_std::fs::Dir;
use prost::Message;
use ranq_agent::helper::{ssh_args, wire};
use ranq_files::{BlobStore, Folder, blob_of_bytes, log};
use ranq_proto::{Token, printable, v1};
use ranq_scheduler::outputs;
use std::{ffi::OsString, fs, os::unix::ffi::OsStringExt, path::Path};

pub const READERS: &[Reader] = &[
    Reader {
        name: "token",
        samples: &["ranq-login-CgNhOjESIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAGgEB"],
        check: |bytes| {
            let Ok(token) = text(bytes).parse::<Token>() else { return false };
            assert!(token.to_string().parse() == Ok(token));
            true
        },
    },
    Reader {
        name: "manifest",
        samples: &[
            "\n\x05\n\x03a/b\n\x05\n\x01a\x10\x01\n\x08\n\x04../c\x48\x01",
            "\n\x09\n\x01a\x10\x02\x3a\x02..\n\x0a\n\x06.nodes\x40\x01\n\x06\n\x04work",
        ],
        check: manifest,
    },
    Reader {
        name: "log_folder",
        samples: &[
            "rank-0.stdout.0 start\nrank-0.stdout.9 end\nprep-1.stderr.0 p\nstray x",
            "rank-0.stdout.0 runs into the next\nrank-0.stdout.9 end",
            "rank-00.stdout.0 a\nrank-0.stderr.+1 b",
        ],
        check: log_folder,
    },
    Reader {
        name: "ssh_args",
        samples: &["-xn -o A=b -p22 ada@n1 -- a -b", "-L 1:a:2 n1"],
        check: ssh,
    },
    Reader { name: "wire", samples: &["\x01\0\0\0\x09n1\0a\0A=b\0"], check: frame },
    Reader {
        name: "printable",
        samples: &["a\x1b[2J\r\n\u{9b}\u{202e}é"],
        check: |bytes| {
            let safe = printable(&text(bytes));
            assert!(!safe.contains(char::is_control) && printable(&safe) == safe);
            true
        },
    },
];

/// As two nodes' outputs, one of which has other contents.
fn manifest(bytes: &[u8]) -> bool {
    let (dir, blob) = (tempfile::tempdir().unwrap(), blob_of_bytes(bytes));
    fs::write(dir.path().join(&blob.sha256), bytes).unwrap();
    let store = BlobStore::staging(Folder::open(dir.path()).unwrap(), ".");
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let read = runtime.block_on(store.read_manifest(blob)).ok();
    assert_eq!(read, v1::Manifest::decode(bytes).ok());
    let Some(v1::Manifest { files }) = read else { return false };
    let others = files.iter().map(|file| v1::File { sha256: "other".into(), ..file.clone() });
    let merged = outputs::merge(vec![
        outputs::NodeFiles { node_rank: 1, files: others.collect() },
        outputs::NodeFiles { node_rank: 0, files },
    ]);
    let path = |file: &v1::File| ranq_files::path_of(&file.path).to_owned();
    assert!(merged.iter().all(|merged| ranq_files::is_within(&path(&merged.file))));
    for (above, next) in merged.iter().zip(merged.iter().skip(1)) {
        let is_beneath = path(&next.file).starts_with(path(&above.file));
        assert!(!is_beneath || above.file.kind() == v1::FileKind::Folder);
    }
    true
}

/// A job can write anything to its log folder. Each line is a file's name and its contents.
fn log_folder(bytes: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let dir = Dir::open_ambient_dir(folder.path(), cap_std::ambient_authority()).unwrap();
    for (name, contents) in text(bytes).lines().filter_map(|line| line.split_once(' ')).take(20) {
        let _ = dir.write(Path::new(name), contents);
    }
    log::sync(&dir).unwrap();
    let logs = log::list(&dir).unwrap();
    for log in logs.values() {
        let mut from = 0;
        while let Some((offset, data)) = log.read(&dir, from, 64).unwrap() {
            assert!(offset >= from && !data.is_empty());
            from = offset + data.len() as u64;
        }
        assert!(log.tail(&dir, 4).unwrap().len() <= 4);
    }
    !logs.is_empty()
}

fn ssh(bytes: &[u8]) -> bool {
    let words = bytes.split(|&byte| byte == b' ').map(|word| OsString::from_vec(word.into()));
    let call = ssh_args::parse(&Vec::from_iter(words));
    assert!(bytes.ends_with(&call.command) && !call.host.contains(&b'@'));
    assert!(call.command.is_empty() || !call.host.is_empty());
    !call.host.is_empty()
}

fn frame(bytes: &[u8]) -> bool {
    let Some((&header, rest)) = bytes.split_first_chunk() else { return false };
    let Ok((tag, buffer)) = wire::open(header) else { return false };
    assert!(buffer.len() <= 8 << 20);
    let Some(payload) = rest.get(..buffer.len()) else { return false };
    assert!(bytes.starts_with(&wire::frame(tag, payload)));
    let items = Vec::from_iter(wire::split(payload).map(Vec::from));
    assert!(wire::split(&wire::join(items.clone())).eq(&items));
    for item in &items {
        assert!(
            wire::variable(item).is_none_or(|(name, value)| [name, value].join(&b'=') == *item)
        );
    }
    true
}
