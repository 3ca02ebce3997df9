//! The `--format` and `--Format` of `squeue` and `sinfo`.

use ranq_proto::printable;
use ranq_spec::{did_you_mean, foreign::slurm::getopt::Options};

const WIDEST: usize = 4096;

/// Its letter for `--format`, or a space; its name for `--Format`; and its heading.
pub type Field = (char, &'static str, &'static str);

struct Column {
    name: &'static str,
    heading: &'static str,
    width: usize,
    is_right: bool,
    suffix: String,
}

#[derive(Default)]
pub struct Columns {
    prefix: String,
    columns: Vec<Column>,
}

/// Splits `.10rest` into its three parts.
fn size(text: &str) -> (bool, Option<usize>, &str) {
    let digits = text.strip_prefix('.').unwrap_or(text);
    let rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
    let width = digits[..digits.len() - rest.len()].parse().ok();
    (digits.len() < text.len(), width.map(|width: usize| width.min(WIDEST)), rest)
}

impl Columns {
    pub fn chosen(fields: &[Field], options: &Options, usual: &str) -> Result<Self, String> {
        match options.read("Format", |list| Self::by_names(fields, list))? {
            Some(columns) => Ok(columns),
            None => Self::by_letters(fields, options.get("format").unwrap_or(usual)),
        }
    }

    fn by_letters(fields: &[Field], format: &str) -> Result<Self, String> {
        let mut parts = format.split('%');
        let prefix = parts.next().unwrap_or_default().into();
        let column = |part: &str| {
            let (is_right, width, rest) = size(part);
            let field = fields
                .iter()
                .find(|field| field.0 != ' ' && rest.starts_with(field.0) && part != "all");
            let &(_, name, heading) = field.ok_or_else(|| {
                let letters =
                    String::from_iter(fields.iter().map(|field| field.0).filter(|&it| it != ' '));
                let part = part.trim_end();
                format!(
                    "--format has %{part:.20}, which is not supported; the letters are {letters}"
                )
            })?;
            Ok(Column {
                name,
                heading,
                width: width.unwrap_or(0),
                is_right,
                suffix: rest[1..].into(),
            })
        };
        Ok(Self { prefix, columns: parts.map(column).collect::<Result<_, String>>()? })
    }

    fn by_names(fields: &[Field], list: &str) -> Result<Self, String> {
        let column = |item: &str| {
            let (given, rest) = item.split_once(':').unwrap_or((item, "20"));
            let (is_right, width, suffix) = size(rest);
            let field = fields.iter().find(|field| field.1.eq_ignore_ascii_case(given));
            let &(_, name, heading) = field
                .ok_or_else(|| no_field(given, &Vec::from_iter(fields.iter().map(|it| it.1))))?;
            Ok(Column { name, heading, width: width.unwrap_or(0), is_right, suffix: suffix.into() })
        };
        Ok(Self {
            columns: list.split(',').map(column).collect::<Result<_, String>>()?,
            ..Self::default()
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.columns.iter().map(|column| column.name)
    }

    /// Gives a field that has no width of its own this one.
    pub fn widen(&mut self, name: &str, width: usize) {
        self.columns
            .iter_mut()
            .filter(|it| it.name == name && it.width == 0)
            .for_each(|it| it.width = width);
    }

    pub fn heading(&self) -> String {
        self.cells(|column| column.heading.into())
    }

    pub fn row(&self, value: impl Fn(&str) -> String) -> String {
        self.cells(|column| printable(&value(column.name)))
    }

    fn cells(&self, text: impl Fn(&Column) -> String) -> String {
        let cell = |column @ Column { width, suffix, .. }: &Column| match (text(column), *width) {
            (text, 0) => text + suffix,
            // Slurm cuts no length of time that is aligned right.
            (text, width)
                if column.is_right && column.name.starts_with("Time") && text != column.heading =>
            {
                format!("{text:>width$}{suffix}")
            }
            (text, width) if column.is_right => format!("{text:>width$.width$}{suffix}"),
            (text, width) => format!("{text:width$.width$}{suffix}"),
        };
        self.prefix.clone() + &String::from_iter(self.columns.iter().map(cell)) + "\n"
    }
}

pub fn no_field(given: &str, known: &[&str]) -> String {
    let hint = match did_you_mean(given, known.iter().copied()) {
        hint if hint.is_empty() => format!("; the fields are {}", known.join(", ")),
        hint => hint,
    };
    format!("the field {given:.60} is not supported{hint}")
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIELDS: [Field; 2] = [('i', "JobID", "JOBID"), ('j', "Name", "NAME")];

    #[test]
    fn cells_are_padded_and_cut_as_in_slurm() {
        let value = |name: &str| if name == "JobID" { "17" } else { "train" }.into();
        let by_letters = Columns::by_letters(&FIELDS, ">%.4i|%3j|%j").unwrap();
        assert_eq!(
            by_letters.heading() + &by_letters.row(value),
            ">JOBI|NAM|NAME\n>  17|tra|train\n"
        );
        let by_names = Columns::by_names(&FIELDS, "jobid:.3|,name:,jobid").unwrap();
        assert_eq!(by_names.row(value), format!(" 17|train{:20}\n", "17"));
        assert!(
            Columns::by_letters(&FIELDS, "%é")
                .err()
                .unwrap()
                .contains("%é, which is not supported")
        );
    }
}
