use super::{Reader, text};
use ranq_spec::{
    Array, Count, Document, Duration, Image, Invalid, Job, Mount, Pattern, Pool, RanksPerNode,
    Size, Source, Storage, StoragePath, in_order, key_settings, to_yaml,
};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    fmt::{Debug, Display},
    path::Path,
    str::FromStr,
};

pub const READERS: &[Reader] = &[
    Reader {
        name: "job",
        samples: &[
            "name: a\nnodes: 2\ngpus: 4\nmemory: 2G\nlaunch: mpi\nmpirun: mpirun -x A\nranks_per_node: gpus\n\
             command: |\n  a b\nenv: {A: &v 1, B: *v}\ntime_limit: 1h\nafter: [4]\nlabels: {z: a}\n",
            "{\"command\": [\"a\", 1.0], \"image\": \"a/b:1\", \"mounts\": {\"d\": \"s/p:ro\"}, \"send\": \".\"}",
            "nodes: 2\nroles:\n- {name: a, ranks: 3, command: x}\n- {name: b, ranks: 1, service: true, command: y}",
            "command: x\neach_file: s/a/*.{b,c}\nparallel: 2\nfetch: {a/b: 'http://h/f'}\nsecrets: K\noutput_to: s/o",
        ],
        check: |bytes| file(bytes, Job::check).inspect(use_job).is_some(),
    },
    Reader {
        name: "jobs",
        samples: &[
            "- {name: a, needs: [b, c]}\n- &j {name: b, needs: c}\n- {<<: *j, name: c, needs: []}",
        ],
        check: several_jobs,
    },
    Reader {
        name: "sweep",
        samples: &[
            "sweep: {a: 'loguniform(1e-5, 1)', b: 'int(-3, 9)', c: 'uniform(0, 1)'}\nsweep_mode: random\nsweep_samples: 9",
            "sweep: {a: [1, 2], b: [x, 0.10]}\nsweep_mode: zip",
            "sweep: {a: [1, 2, 3], b: [x, y]}",
        ],
        check: |bytes| {
            file(&[b"command: x\n", bytes].concat(), Job::check).inspect(use_job).is_some()
        },
    },
    Reader {
        name: "pool",
        samples: &[
            "name: p\nprep: a\nmounts: {h: s}\nexpect: {gpus: 8}\nlimits: {gpus: 2}\n\
             checks:\n- {name: c, command: x, every: 1m}\neviction: {cloud: azure}",
            "name: p\npower:\n  nodes: ['n[08-10]', m]\n  max: 3\n  idle: 1m\n  start: [a, '{node}']\n  stop: [b, '{node}']",
        ],
        check: |bytes| file(bytes, Pool::check).is_some(),
    },
    Reader {
        name: "storage",
        samples: &[
            "name: s\nsource: smb://u@h/share\nwith: rclone\noptions: [a=b]\nusers: [ada]\nread_only: true",
            "{name: s, source: 'fstab:h:/e /m nfs ro 0 0'}",
        ],
        check: |bytes| file(bytes, Storage::check).is_some(),
    },
    Reader {
        name: "source",
        samples: &[
            "nfs://h:/e/",
            "/a/b",
            "azblob://a/c",
            "s3://b/p",
            "rclone://b/p",
            "command:a b",
            "fstab:d /m k o",
            "nfs://:/e",
        ],
        check: |bytes| reads_back::<Source>(bytes).is_some(),
    },
    Reader {
        name: "key",
        samples: &[
            "[p]\naws_access_key_id = I\naws_secret_access_key = S",
            "AccountKey=YQ==;a",
            "I:S",
        ],
        check: key,
    },
    Reader {
        name: "units",
        samples: &["1.5GiB", "16 m", "1d12h", "1-02:03:04", "PT1.5H", "0.5d", "all", "gpus"],
        check: |bytes| {
            reads_back::<Size>(bytes).is_some()
                | reads_back::<Duration>(bytes).is_some()
                | reads_back::<Count>(bytes).is_some()
                | reads_back::<RanksPerNode>(bytes).is_some()
        },
    },
    Reader {
        name: "array",
        samples: &["10-20:4, 1,3-4%2", "4294967290-4294967295:2"],
        check: array,
    },
    Reader {
        name: "pattern",
        samples: &["a/b/*.{c,d}", "**/[a-c]?/", "a/{b/c,d}"],
        check: |bytes| {
            let Ok(Some(pattern)) = Pattern::parse(&text(bytes)) else { return false };
            assert!(text(bytes).starts_with(&pattern.fixed));
            for path in ["a", "a.c", "b/c", "x/ab"].map(Path::new) {
                assert!(!pattern.matches(path) || pattern.selects(&path.join("within")));
            }
            true
        },
    },
    Reader {
        name: "place",
        samples: &["s/./a//b", "s/a:ro", "docker://h:5/a/b@sha256:0", "$RANQ_MOUNT_A/b.sif"],
        check: |bytes| {
            reads_back::<Image>(bytes);
            reads_back::<Mount>(bytes);
            let stays_inside = |place: &StoragePath| {
                assert!(place.path.is_empty() || ranq_files::is_within(Path::new(&place.path)))
            };
            reads_back(bytes).inspect(stays_inside).is_some()
        },
    },
];

fn reads_back<T: FromStr<Err = String> + Display + PartialEq + Debug>(bytes: &[u8]) -> Option<T> {
    let value: T = text(bytes).parse().ok()?;
    assert_eq!(value.to_string().parse().as_ref(), Ok(&value));
    Some(value)
}

/// What is taken must come through the API, the store and `ranq check` unchanged.
pub fn file<T: DeserializeOwned + Serialize + PartialEq + Debug>(
    bytes: &[u8],
    check: fn(&T) -> Result<(), Invalid>,
) -> Option<T> {
    let read = |bytes: &[u8]| Document::from_bytes("file", bytes)?.parse_checked(check);
    let value = read(bytes).map_err(|error| assert!(error.to_string().starts_with("file"))).ok()?;
    let json = serde_json::to_string(&value).unwrap();
    assert_eq!(serde_json::from_str::<T>(&json).unwrap(), value);
    for printed in [json, to_yaml(&value).unwrap()] {
        assert_eq!(read(printed.as_bytes()).unwrap(), value, "{printed}");
    }
    Some(value)
}

/// As the scheduler's core does, where a panic would end it.
fn use_job(job: &Job) {
    drop((job.warnings(), job.display_name(), job.storage_names(), job.mpirun_words()));
    let last = job.task_count().unwrap_or(1) - 1;
    for index in [0, last / 2, last].map(|position| job.task_index_at(position)) {
        let values = job.sweep_values(index);
        assert!(values.iter().map(|(name, _)| name).eq(job.sweep.0.iter().map(|(name, _)| name)));
        for ((_, value), (_, given)) in values.iter().zip(&job.sweep.0) {
            assert!(given.contains(value) || value.parse().is_ok_and(f64::is_finite), "{value}");
        }
    }
}

fn several_jobs(bytes: &[u8]) -> bool {
    let jobs = Document::from_bytes("file", bytes).and_then(|file| file.parse::<Vec<Job>>());
    let Ok(jobs) = jobs else { return false };
    let Ok(ordered) = in_order(jobs.clone()) else { return false };
    assert_eq!(ordered.len(), jobs.len());
    for (at, job) in ordered.iter().enumerate() {
        let is_earlier = |name| ordered[..at].iter().any(|job| job.name.as_ref() == Some(name));
        assert!(job.needs.iter().all(is_earlier));
    }
    true
}

/// Settings become lines of a file, so none may hold a line of its own.
fn key(bytes: &[u8]) -> bool {
    let sources = ["s3://b", "azblob://a", "azfiles://a", "smb://h/s", "rclone://b/p"];
    let read = sources.map(|source| key_settings(&source.parse().unwrap(), &text(bytes)));
    for (name, value) in read.iter().flatten().flatten() {
        assert!(!name.contains(['\n', '\r', '=']) && !value.contains(['\n', '\r']));
    }
    read.iter().any(Result::is_ok)
}

fn array(bytes: &[u8]) -> bool {
    let Some(array) = reads_back::<Array>(bytes) else { return false };
    let count = array.count();
    assert_eq!(array.index_at(count), None);
    for position in [0, count / 2, count - 1] {
        let index = array.index_at(position).unwrap();
        assert!(array.contains(index));
        if let Some(next) = array.index_at(position + 1) {
            assert!(next > index && (next == index + 1 || !array.contains(index + 1)));
        }
    }
    true
}
