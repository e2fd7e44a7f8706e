//! Whether a CronJob's schedule can be read.

const MONTHS: &[&str] =
    &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const WEEKDAYS: &[&str] = &["sun", "mon", "tue", "wed", "thu", "fri", "sat"];
/// The least and greatest value of each column, and the names of its values.
const COLUMNS: [(usize, usize, &[&str]); 5] =
    [(0, 59, &[]), (0, 23, &[]), (1, 31, &[]), (1, 12, MONTHS), (0, 6, WEEKDAYS)];
const SHORTHANDS: &[&str] =
    &["@yearly", "@annually", "@monthly", "@weekly", "@daily", "@midnight", "@hourly"];

pub fn is_valid(schedule: &str) -> bool {
    if let Some(period) = schedule.strip_prefix("@every ") {
        return period.starts_with(|it: char| it.is_ascii_digit())
            && period.ends_with(['h', 'm', 's']);
    }
    let columns: Vec<_> = schedule.split_whitespace().collect();
    SHORTHANDS.contains(&schedule)
        || columns.len() == COLUMNS.len()
            && columns.iter().zip(COLUMNS).all(|(list, column)| {
                list.split(',').all(|range| range.is_empty() || is_range(range, column))
            })
}

/// Whether `text` is a valid range for a column, such as `*`, `5`, `mon-fri` or `0-30/5`.
fn is_range(text: &str, (least, greatest, names): (usize, usize, &[&str])) -> bool {
    let value = |word: &str| {
        let named = names.iter().position(|name| name.eq_ignore_ascii_case(word));
        let value = named.map(|index| least + index).or_else(|| word.parse().ok());
        value.filter(|value| (least..=greatest).contains(value))
    };
    let (span, step) = text.split_once('/').unwrap_or((text, "1"));
    let (first, last) = span.split_once('-').unwrap_or((span, span));
    let is_ordered = value(first).zip(value(last)).is_some_and(|(first, last)| first <= last);
    (matches!(span, "*" | "?") || is_ordered) && step.parse::<usize>().is_ok_and(|step| step > 0)
}
