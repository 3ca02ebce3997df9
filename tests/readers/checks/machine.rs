use super::{Reader, text};
use ranq_agent::{infiniband, mount_table, notices};
use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt, path::Path};

pub const READERS: &[Reader] = &[
    Reader {
        name: "sysfs",
        samples: &["4: ACTIVE|InfiniBand|200 Gb/sec (4X HDR)|0x800b|4611686018427387904"],
        check: sysfs,
    },
    Reader {
        name: "mount_table",
        samples: &[
            "1 0 8:1 / /a\\040b rw,noexec - ext4 /dev/a rw\n",
            "# a\nh:/e /a nfs ro 0 0\nd /a/b k noauto",
        ],
        check: mounts,
    },
    Reader {
        name: "eviction",
        samples: &[
            r#"{"Events": [{"EventType": "Reboot", "Resources": ["VM"], "NotBefore": "Thu, 01 Jan 1970 00:10:00 GMT"}]}"#,
            r#"{"action": "terminate", "time": "1970-01-01T00:02:00Z"}"#,
        ],
        check: |bytes| {
            let ask = |name: &str| notices::azure(&text(bytes), name, 0).ok().flatten();
            assert_eq!(ask(&"another".repeat(bytes.len() + 1)), None);
            let notice = ask("vm").or(notices::aws(&text(bytes)).ok().flatten());
            notice.inspect(|notice| assert!(notice.chars().count() < 40)).is_some()
        },
    },
];

/// One port's files, with `|` between them. Whatever they hold, the port is reported.
fn sysfs(bytes: &[u8]) -> bool {
    let root = tempfile::tempdir().unwrap();
    let files = ["state", "link_layer", "rate", "pkeys/0", "counters/port_rcv_data"];
    for (file, contents) in files.iter().zip(bytes.split(|&byte| byte == b'|')) {
        let path = root.path().join("class/infiniband/d/ports/1").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    let ports = infiniband::ports(root.path());
    let [port] = &ports[..] else { panic!("{ports:?}") };
    assert!(!port.state.is_empty() && port.rate_gbps.is_none_or(f64::is_finite));
    port.state == "active"
}

/// As a whole table, and as a mount point that the kernel has escaped.
fn mounts(bytes: &[u8]) -> bool {
    let escape = |&byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![byte],
    };
    let line = [b"1 0 0:1 / /", &*Vec::from_iter(bytes.iter().flat_map(escape)), b" rw - a b c"];
    let found = mount_table::in_mountinfo(&line.concat());
    assert_eq!(found[0].point.as_os_str(), OsStr::from_bytes(&[b"/", bytes].concat()));
    let path = Path::new("/a/b/c");
    assert!(mount_table::holder_in_fstab(&text(bytes), path).is_none_or(|at| path.starts_with(at)));
    !mount_table::in_mountinfo(bytes).is_empty()
}
