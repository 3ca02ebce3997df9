//! Points in time, as people type them.

use jiff::{Timestamp, ZonedDateTime, civil};

/// In the local time zone, unless the text has an offset.
pub fn read(text: &str) -> Result<Timestamp, String> {
    read_at(text, &ZonedDateTime::now()).ok_or_else(|| {
        "write it like 2026-01-31, 2026-01-31T12:00, 12:00, today, 'tomorrow 02:00', 'in 2h' or now-2days"
            .into()
    })
}

fn read_at(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let local = |time: civil::DateTime| {
        Some(time.to_zoned_datetime(now.time_zone().clone()).ok()?.timestamp())
    };
    let on = |date: civil::Date, clock: &str| match clock.trim() {
        "" => local(date.into()),
        clock => local(date.to_datetime(clock.parse().ok().filter(|_| is_clock(clock))?)),
    };
    let after =
        |millis: i64| Timestamp::from_millisecond(now.timestamp().as_millisecond() + millis).ok();
    let words = text.to_lowercase();
    if let Some(span) = words.strip_prefix("in ").or(words.strip_prefix('+')) {
        after(span_millis(span)?)
    } else if let Some(offset) = words.strip_prefix("now") {
        after(offset_millis(offset)?)
    } else if let Some(clock) = words.strip_prefix("tomorrow") {
        on(now.date().tomorrow().ok()?, clock)
    } else if let Some(clock) = words.strip_prefix("today").or((words == "midnight").then_some(""))
    {
        on(now.date(), clock)
    } else if is_clock(text) {
        on(now.date(), text)
    } else {
        text.parse().ok().or_else(|| local(text.parse().ok()?))
    }
}

/// jiff would also take `0131`, and would pass over a date or an offset.
fn is_clock(text: &str) -> bool {
    text.contains(':') && text.chars().all(|c| c.is_ascii_digit() || c == ':')
}

fn span_millis(text: &str) -> Option<i64> {
    text.trim().parse::<ranq_spec::Duration>().ok()?.millis().try_into().ok()
}

/// Slurm's `+90` is seconds.
fn offset_millis(text: &str) -> Option<i64> {
    let Some((sign, span)) = text.split_at_checked(1) else { return text.is_empty().then_some(0) };
    let unit = span.trim_start_matches(|c: char| c.is_ascii_digit());
    let units =
        [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
    let millis = match units.iter().find(|known| known.0.starts_with(unit)) {
        Some((_, seconds)) => {
            i64::from(span[..span.len() - unit.len()].parse::<i32>().ok()?) * seconds * 1000
        }
        None => span_millis(span)?,
    };
    [("+", millis), ("-", -millis)].into_iter().find(|known| known.0 == sign).map(|known| known.1)
}

pub fn to_wire(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_in_each_of_their_forms() {
        let zone = jiff::tz::TimeZone::fixed(jiff::tz::offset(1));
        let now = Timestamp::from_second(74 * 3600).unwrap().to_zoned_datetime(zone);
        for (text, hours) in [
            ("now", 74),
            ("now-2days", 26),
            ("now-60minutes", 73),
            ("now+1d2h", 100),
            ("in 2h", 76),
            ("in 2 hours", 76),
            ("+1d", 98),
            ("today", 71),
            ("01:00", 72),
            ("tomorrow 02:00", 97),
            ("1970-01-02", 23),
            ("1970-01-02 05:00", 28),
            ("1970-01-02T05:00Z", 29),
            ("1970-01-02T05:00+03:00", 26),
        ] {
            assert_eq!(read_at(text, &now).map(|it| it.as_second()), Some(hours * 3600), "{text}");
        }
        for text in ["now-", "nowé", "soon", "0131", "in 2", "", "tomorrow 25:00", "12:00+02:00"] {
            assert_eq!(read_at(text, &now), None, "{text}");
        }
    }
}
