use super::{Reader, spec::file, text};
use ranq_spec::{
    Document, Job,
    foreign::slurm::{
        JobId, NodeSize, Script, Variables, find_container, hostlist, is_script,
        layout::{Node, lay_out},
        options::Program,
        pattern, read_script,
    },
};

pub const READERS: &[Reader] = &[
    Reader {
        name: "sbatch",
        samples: &[
            include_str!("../../../examples/slurm/hello.sbatch"),
            "#!/bin/sh\n#SBATCH -N 2-4 -n 9 -c 2 --gpus-per-task a:1 --mem-per-cpu 1G -t 1-2:03 --signal B:USR1@9\n",
            "#!/bin/sh\n#SBATCH --gpus 9 --ntasks-per-gpu 2 --cpus-per-gpu 3 --mem-per-gpu 9 --gres gpu:a:2,b:1 --nice=5\n",
            "#!/bin/sh\n#SBATCH -a 1-9:2,3%2 -d afterok:1:2?after:3 -w n[1-2] -x m -p a,b -C 'a|b' --export A='b,c',D\n",
            "#!/bin/sh\n#PBS -N a -l nodes=2:ppn=2,walltime=1:00:00 -v A=b\n#SBATCH --exclusive -O --mincpus 2\n",
            "#!/bin/sh\n: \"${I:=r.io#a}\"\nexport M=${M:-/a}:/b:ro\nsrun --container-image \"$I\" --container-mounts=$M a\n",
        ],
        check: script,
    },
    Reader {
        name: "srun",
        samples: &[
            "-N 2 -n 5 -c 2 -w n1 -lK1 -- a",
            "--nodes 1-3 --ntasks-per-node 2 -x n[0] -r 1 -O --export= a -n1",
        ],
        check: step,
    },
    Reader { name: "hostlist", samples: &["r[1-2]n[08-10,7],head a9 a10"], check: hosts },
    Reader { name: "slurm_id", samples: &["17_3", "17", "1000068010492"], check: id },
    Reader {
        name: "slurm_file_name",
        samples: &["%x-%A_%4a.%J.%s.%N.%n.%t.%u.%%"],
        check: file_name,
    },
];

fn script(bytes: &[u8]) -> bool {
    let Ok(document) = &Document::from_bytes("file", bytes) else { return false };
    let variables = &Variables::new();
    let read =
        read_script(Script { document, arguments: &[], options: Default::default(), variables });
    let Some((mut job, _)) = read.ok().filter(|_| is_script(document)) else { return false };
    find_container(&mut job.spec, variables, &mut job.notes);
    let mut job = job.spec;
    assert_eq!(file(job.to_json().as_bytes(), Job::check).as_ref(), Some(&job));
    let (before, size) = (job.clone(), NodeSize { cpus: 8, gpus: 4, memory: 1 << 36 });
    if let Some(request) = before.slurm.as_ref().and_then(|slurm| slurm.request.as_ref()) {
        request.fit(&mut job, &[size]);
        assert!(job == before || (job.nodes > before.nodes && size.holds(&job)));
        assert_eq!(job.ranks, before.ranks);
    }
    true
}

fn step(bytes: &[u8]) -> bool {
    let words = Vec::from_iter(text(bytes).split(' ').map(String::from));
    let Ok((options, _)) = Program::Srun.parse(&words) else { return false };
    let again = options.to_words(&Program::Srun.tables());
    assert_eq!(Program::Srun.parse(&again), Ok((options.clone(), &[][..])));
    let nodes = [0, 1, 2].map(|at| Node { name: format!("n{at}"), tasks: 2, cpus: 8, gpus: 0 });
    let Ok(layout) = lay_out(&nodes, &options, &options) else { return false };
    assert!(layout.tasks.is_sorted_by(|a, b| a.0 < b.0) && !layout.tasks.is_empty());
    assert!(layout.tasks.iter().all(|it| it.1 > 0 && (it.1 <= 8 || options.has("overcommit"))));
    if let Some(tasks) = options.get("ntasks") {
        assert_eq!(tasks.parse(), Ok(layout.tasks.iter().map(|it| it.1).sum::<u32>()));
    }
    true
}

fn hosts(bytes: &[u8]) -> bool {
    let Ok(names) = hostlist::expand(&text(bytes)) else { return false };
    assert_eq!(hostlist::expand(&hostlist::fold(&names)), Ok(names));
    true
}

fn id(bytes: &[u8]) -> bool {
    text(bytes).parse::<JobId>().inspect(|id| assert_eq!(id.to_string().parse(), Ok(*id))).is_ok()
}

/// With its `%` doubled, any name is taken as it is.
fn file_name(bytes: &[u8]) -> bool {
    let (name, subject) = (text(bytes).replace('\\', ""), pattern::Subject::default());
    assert!(pattern::expand(&name, &subject).len() <= name.len() * 10);
    assert_eq!(pattern::expand(&name.replace('%', "%%"), &subject), name);
    true
}
