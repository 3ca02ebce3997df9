//! `#PBS` lines, which Slurm also reads.

use super::getopt::Options;

const TABLE: &str = "A|account= e|error= h|hold j|join= J|array= t|tasks= l|resources= m|mail-type=
    M|mail-user= N|job-name= o|output= q|partition= r|rerun= S|shell= v|variables= V|all-variables";
const WAY_OUT: &str = "write it as #SBATCH, or give --ignore-pbs";

/// Returns the options of `sbatch` that mean the same.
pub fn read(words: &[String]) -> Result<Options, String> {
    let refuse = |what: &str| format!("#PBS has {what:.100}, which is not supported; {WAY_OUT}");
    let (given, rest) =
        Options::parse(&[TABLE], words).map_err(|why| format!("#PBS has an {why}; {WAY_OUT}"))?;
    if let Some(stray) = rest.first() {
        return Err(refuse(stray));
    }
    let mut options = Options::default();
    for (name, value) in given.iter() {
        match name {
            // Slurm passes over these too.
            "join" | "rerun" | "shell" | "all-variables" => {}
            "tasks" => options.set("array", value),
            "variables" => options.set("export", format!("ALL,{value}")),
            "resources" => {
                for item in value.split(',') {
                    resource(item, &mut options).ok_or_else(|| refuse(&format!("-l {item}")))?;
                }
            }
            _ => options.set(name, value),
        }
    }
    Ok(options)
}

fn resource(item: &str, options: &mut Options) -> Option<()> {
    match item.split_once('=')? {
        ("walltime", time) => options.set("time", time),
        ("mem", size) => options.set("mem", size),
        ("nodes", nodes) => {
            let (count, tasks) =
                nodes.split_once(":ppn=").map_or((nodes, None), |it| (it.0, Some(it.1)));
            options.set("nodes", count);
            tasks.into_iter().for_each(|tasks| options.set("ntasks-per-node", tasks));
        }
        _ => return None,
    }
    Some(())
}
