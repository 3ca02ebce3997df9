//! The flags that say how nodes are tested. A pool's `verify_flags` are their defaults.

use super::test;
use clap::value_parser;
use ranq_spec::{Duration, Image};

#[derive(clap::Args)]
pub struct Settings {
    /// Leave out these tests
    #[arg(long, value_name = "TEST,...", value_delimiter = ',')]
    pub skip: Vec<test::Kind>,
    /// How long each built-in measurement lasts [default: 3s]
    #[arg(long, value_name = "TIME", value_parser = between("50ms", "1h"))]
    duration: Option<Duration>,
    /// How far a node may fall below its peers [default: 50 for disks, mounts and TCP, and else 25]
    #[arg(long, value_name = "PERCENT", value_parser = value_parser!(u8).range(1..100))]
    pub tolerance: Option<u8>,
    /// Give up on a node that is busy for this long [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = between("1s", "30d"))]
    wait: Option<Duration>,
    /// The level of `dcgmi diag` [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=4))]
    dcgm_level: Option<u8>,
    /// Run the tests in this container image
    #[arg(long)]
    pub image: Option<Image>,
    /// Shell text that puts tools on PATH, such as `module load nccl-tests`
    #[arg(long, value_name = "TEXT")]
    pub prep: Option<String>,
}

fn between(
    least: &'static str,
    most: &'static str,
) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| match text.parse()? {
        time if time >= least.parse()? && time <= most.parse()? => Ok(time),
        _ => Err(format!("give a time from {least} to {most}")),
    }
}

impl Settings {
    pub fn duration(&self) -> Duration {
        self.duration.unwrap_or(Duration::from_secs(3))
    }

    pub fn wait(&self) -> Duration {
        self.wait.unwrap_or(Duration::from_secs(5 * 60))
    }

    pub fn dcgm_level(&self) -> u8 {
        self.dcgm_level.unwrap_or(2)
    }

    pub fn or(self, pool: Self) -> Self {
        Self {
            skip: if self.skip.is_empty() { pool.skip } else { self.skip },
            duration: self.duration.or(pool.duration),
            tolerance: self.tolerance.or(pool.tolerance),
            wait: self.wait.or(pool.wait),
            dcgm_level: self.dcgm_level.or(pool.dcgm_level),
            image: self.image.or(pool.image),
            prep: self.prep.or(pool.prep),
        }
    }

    /// The first flag with which a node could pass that would fail with the pool's.
    pub fn weaker_than(&self, pool: &Self) -> Option<&'static str> {
        let tolerance = pool.tolerance.unwrap_or(test::Test::Cpu.tolerance_percent());
        let flags = [
            ("--skip", self.skip.iter().any(|kind| !pool.skip.contains(kind))),
            ("--tolerance", self.tolerance.is_some_and(|own| own > tolerance)),
            ("--duration", self.duration.is_some_and(|own| own < pool.duration())),
            ("--dcgm-level", self.dcgm_level.is_some_and(|own| own < pool.dcgm_level())),
            // A test whose tool is missing is left out.
            ("--image", replaces(&self.image, &pool.image)),
            ("--prep", replaces(&self.prep, &pool.prep)),
        ];
        flags.into_iter().find_map(|(flag, is_weaker)| is_weaker.then_some(flag))
    }
}

fn replaces<T: PartialEq>(own: &Option<T>, pool: &Option<T>) -> bool {
    own.is_some() && pool.is_some() && own != pool
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::{Args, FromArgMatches};

    fn parse(flags: &str) -> Settings {
        let command = Settings::augment_args(clap::Command::new("verify")).no_binary_name(true);
        let matches = command.try_get_matches_from(flags.split_whitespace()).unwrap();
        Settings::from_arg_matches(&matches).unwrap()
    }

    #[test]
    fn only_flags_that_ask_less_than_the_pools_weaken_a_run() {
        let pool = "--skip=disk,tcp --tolerance=40 --duration=1s --dcgm-level=3 --prep=a";
        for (own, pool, weaker) in [
            ("", pool, None),
            (pool, pool, None),
            ("--skip=tcp --tolerance=30 --duration=2s --wait=1s --image=b", pool, None),
            ("--skip=cpu", pool, Some("--skip")),
            ("--tolerance=41", pool, Some("--tolerance")),
            ("--tolerance=26", "", Some("--tolerance")),
            ("--duration=2s", "", Some("--duration")),
            ("--dcgm-level=2", pool, Some("--dcgm-level")),
            ("--prep=b", pool, Some("--prep")),
            ("--image=b", "--image=a", Some("--image")),
        ] {
            assert_eq!(parse(own).weaker_than(&parse(pool)), weaker, "{own}");
        }
        let both = parse("--tolerance=30").or(parse(pool));
        assert_eq!((both.tolerance, both.dcgm_level(), both.skip.len()), (Some(30), 3, 2));
    }
}
