//! Settings. Each is declared once, by the crate that reads it; its parser, help and default come from there.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::{Error, ErrorKind, Result};

const PREFIX: &str = "WEFTLINE_";

/// How long a connection may take to find a path.
pub static CONNECT_TIMEOUT: Setting<Duration> = Setting {
    name: "WEFTLINE_CONNECT_TIMEOUT",
    default: "14s",
    help: "How long to look for a path to a peer. A peer that was reached and is merely busy is never timed out.",
    parse: timeout,
};

/// How long closing or exiting waits for finished sends to arrive.
pub static LINGER: Setting<Duration> = Setting {
    name: "WEFTLINE_LINGER",
    default: "10s",
    help: "How long closing an endpoint, dropping a worker or exiting waits for what was sent to arrive.",
    parse: duration,
};

/// The declaration of a setting whose value is a `T`.
pub struct Setting<T> {
    /// The environment variable, which starts with `WEFTLINE_`.
    pub name: &'static str,
    /// The text that stands in when the setting is unset or empty.
    pub default: &'static str,
    /// What it does, in a sentence or two.
    pub help: &'static str,
    /// Reads the value, or says what is wrong with it.
    pub parse: fn(&str) -> Result<T, String>,
}

/// A [`Setting`] of any type.
pub trait Declaration: Sync {
    /// Checks the value that `settings` has for it, and describes it.
    fn describe(&self, settings: &Settings) -> Result<SettingInfo>;
}

impl<T> Declaration for Setting<T> {
    fn describe(&self, settings: &Settings) -> Result<SettingInfo> {
        settings.get(self)?;
        Ok(SettingInfo { name: self.name, value: settings.text(self).into(), default: self.default, help: self.help })
    }
}

/// A setting as a context sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SettingInfo {
    /// The environment variable.
    pub name: &'static str,
    /// The value in force.
    pub value: String,
    /// The value when it is unset.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
}

/// A `WEFTLINE_` variable that has no effect.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IgnoredVariable {
    /// Its name.
    pub name: String,
    /// Why it has none.
    pub reason: String,
}

/// The values that were given, as text.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    values: BTreeMap<String, String>,
    /// The names that the program has set. Unlike a variable, none of them can be meant for something else.
    set_by_code: BTreeSet<String>,
    invalidate_cache_allowed: bool,
    cache_thread_allowed: bool,
}

impl Settings {
    /// Takes every `WEFTLINE_` variable of the environment.
    pub fn from_environment() -> Self {
        let text = |raw: std::ffi::OsString| raw.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        let values = variables.filter(|(name, _)| name.starts_with(PREFIX)).collect();
        Self { values, ..Self::default() }
    }

    /// Sets or replaces one value.
    pub fn set(&mut self, name: &str, value: &str) {
        self.values.insert(name.into(), value.into());
        self.set_by_code.insert(name.into());
    }

    /// Lets a setting choose a registration cache that relies on the program's reports of unmapped memory.
    ///
    /// # Safety
    /// If one does, each domain that is opened with these settings is told through
    /// [`AdapterMemory::invalidate`](crate::memory::AdapterMemory::invalidate) before any memory that it has
    /// transferred is unmapped or given other pages.
    pub unsafe fn allow_invalidate_cache(&mut self) {
        self.invalidate_cache_allowed = true;
    }

    /// Whether [`allow_invalidate_cache`](Self::allow_invalidate_cache) was called.
    pub fn allows_invalidate_cache(&self) -> bool {
        self.invalidate_cache_allowed
    }

    /// Lets a transport start a thread that hears of unmapped memory, although no setting asks for one.
    pub fn allow_cache_thread(&mut self) {
        self.cache_thread_allowed = true;
    }

    /// Whether [`allow_cache_thread`](Self::allow_cache_thread) was called.
    pub fn allows_cache_thread(&self) -> bool {
        self.cache_thread_allowed
    }

    /// This process's rank: the value of `WEFTLINE_RANK`, or else what a launcher has given it.
    pub fn rank(&self) -> Option<usize> {
        self.values.get("WEFTLINE_RANK").and_then(|rank| rank.trim().parse().ok()).or_else(crate::launch::rank)
    }

    /// The value of `setting`.
    pub fn get<T>(&self, setting: &Setting<T>) -> Result<T> {
        let text = self.text(setting);
        (setting.parse)(text).map_err(|why| self.refuse(setting, why))
    }

    /// The error for a value of `setting` that cannot be used.
    pub fn refuse<T>(&self, setting: &Setting<T>, why: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Setting, format!("{}={:?}: {why}", setting.name, self.text(setting)))
    }

    fn text<T>(&self, setting: &Setting<T>) -> &str {
        self.values.get(setting.name).map(|text| text.trim()).filter(|text| !text.is_empty()).unwrap_or(setting.default)
    }

    /// Checks that the value of each of `declared` parses, and describes them all.
    pub fn check(&self, declared: &[&dyn Declaration]) -> Result<Vec<SettingInfo>> {
        declared.iter().map(|setting| setting.describe(self)).collect()
    }

    /// The given names that are not `known`, each with the reason why that does no harm. `unbuilt` names the transports
    /// that this build lacks. It fails for a near miss of a known name.
    pub fn ignored(&self, known: &[SettingInfo], unbuilt: &[&str]) -> Result<Vec<IgnoredVariable>> {
        let names = || known.iter().map(|info| info.name.trim_start_matches(PREFIX));
        let mut ignored = Vec::new();
        for name in self.values.keys().filter(|name| known.iter().all(|info| info.name != *name)) {
            let typed = name.trim_start_matches(PREFIX);
            let transport = unbuilt.iter().find(|unbuilt| typed.starts_with(&format!("{}_", unbuilt.to_uppercase())));
            let is_ours = self.set_by_code.contains(name);
            let meant = nearest(typed, names().filter(|real| is_ours || is_near_miss(typed, real)));
            let reason = match (transport, meant) {
                (Some(transport), _) => format!("this build has no {transport}"),
                (None, None) => "it is not a setting".into(),
                (None, Some(meant)) => {
                    let message = format!("{name} is not a setting; the nearest is {PREFIX}{meant}");
                    return Err(Error::new(ErrorKind::Setting, message));
                }
            };
            ignored.push(IgnoredVariable { name: name.clone(), reason });
        }
        Ok(ignored)
    }
}

/// Whether `typed` is `real` with a slip of the keyboard, with its words in another order, or without one of three or
/// more.
fn is_near_miss(typed: &str, real: &str) -> bool {
    let typed = typed.to_uppercase();
    let [typed_words, real_words] = [&typed, real].map(|name| name.split(['_', '-']).collect::<Vec<_>>());
    let slips = if real.len() > 6 { 2 } else { 1 };
    strsim::damerau_levenshtein(&typed_words.concat(), &real_words.concat()) <= slips
        || (typed_words.len() > 1
            && typed_words.len() + 1 >= real_words.len()
            && typed_words.iter().all(|word| real_words.contains(word)))
}

/// The one of `names` that `typed` most likely meant.
pub fn nearest<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        strsim::sorensen_dice(&typed, &name) + strsim::normalized_damerau_levenshtein(&typed, &name)
    };
    names.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Splits a list as people type it: commas, spaces, or both.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty())
}

/// Reads `200us`, `1.5s` or `2min`. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    // Keeps every deadline within what a clock can hold.
    const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    parsed.map(|time| time.min(LONGEST)).ok_or_else(|| "expected a time such as 200us, 1.5s or 2min".into())
}

/// Reads a [`duration`] within which another process must answer. One that no answer could meet is refused.
pub fn timeout(text: &str) -> Result<Duration, String> {
    match duration(text)? {
        time if time >= Duration::from_millis(100) => Ok(time),
        _ => Err("the least is 100ms; to wait without a limit, give a long time such as 1year".into()),
    }
}

/// Reads `4096`, `4k` or `1MiB`. Every unit is a power of 1024.
pub fn size(text: &str) -> Result<usize, String> {
    let parsed = parse_size::Config::new().with_binary().parse_size(text.trim());
    let bytes = parsed.ok().and_then(|bytes| isize::try_from(bytes).ok());
    bytes.map(isize::unsigned_abs).ok_or_else(|| "expected a size such as 4096, 4k or 1MiB".into())
}

/// Reads `yes` or `no`, and their usual synonyms.
pub fn switch(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "yes" | "y" | "on" | "true" | "1" => Ok(true),
        "no" | "n" | "off" | "false" | "0" => Ok(false),
        _ => Err("expected yes or no".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(name: &str, value: &str) -> Result<Vec<SettingInfo>> {
        let mut settings = Settings::default();
        settings.set(name, value);
        settings.check(&[&CONNECT_TIMEOUT, &LINGER])
    }

    /// What becomes of a variable of the environment, in a build without verbs.
    fn fate(name: &str) -> Result<String, String> {
        let settings = Settings { values: [(format!("{PREFIX}{name}"), "1".into())].into(), ..Settings::default() };
        let real =
            ["WEFTLINE_LOG", "WEFTLINE_RANK", "WEFTLINE_SPIN", "WEFTLINE_TCP_IF_INCLUDE", "WEFTLINE_TCP_PORT_RANGE"];
        let known = real.map(|name| SettingInfo { name, value: String::new(), default: "", help: "" });
        let ignored = settings.ignored(&known, &["verbs"]).map_err(|error| error.to_string())?;
        Ok(ignored[0].reason.clone())
    }

    #[test]
    fn only_near_misses_are_refused() {
        for (typed, meant) in [
            ("LOGS", "LOG"),
            ("spin", "SPIN"),
            ("TCP_IF_INLCUDES", "TCP_IF_INCLUDE"),
            ("TCP_INCLUDE", "TCP_IF_INCLUDE"),
            ("IF_INCLUDE", "TCP_IF_INCLUDE"),
            ("TCP_INCLUDE_IF", "TCP_IF_INCLUDE"),
            ("TCP_PORTRANGE", "TCP_PORT_RANGE"),
        ] {
            assert_eq!(fate(typed), Err(format!("{PREFIX}{typed} is not a setting; the nearest is {PREFIX}{meant}")));
        }
        for foreign in ["ROOT", "LIB", "BIN", "INCLUDE", "PORT", "SERVICE_HOST", "PORT_80_TCP", "PORT_80_TCP_PORT"] {
            assert_eq!(fate(foreign).as_deref(), Ok("it is not a setting"), "{foreign}");
        }
        assert_eq!(fate("VERBS_DEVICES").as_deref(), Ok("this build has no verbs"));
    }

    #[test]
    fn an_unknown_name_from_code_is_refused() {
        let mut settings = Settings::default();
        settings.set("WEFTLINE_TIMEOUT", "1");
        let error = settings.ignored(&settings.check(&[&CONNECT_TIMEOUT, &LINGER]).unwrap(), &[]).unwrap_err();
        assert!(error.to_string().ends_with("the nearest is WEFTLINE_CONNECT_TIMEOUT"), "{error}");
    }

    #[test]
    fn a_bad_value_names_the_setting_and_an_empty_one_is_the_default() {
        assert!(check("WEFTLINE_LINGER", "soon").unwrap_err().to_string().starts_with("WEFTLINE_LINGER=\"soon\": "));
        assert_eq!(check("WEFTLINE_LINGER", " ").unwrap()[1].value, "10s");
    }

    #[test]
    fn times_and_sizes_are_read_as_people_type_them() {
        assert_eq!(duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(duration("1.5s"), Ok(Duration::from_millis(1500)));
        assert_eq!(duration("200us"), Ok(Duration::from_micros(200)));
        assert!(duration("-1").is_err() && duration("nan").is_err());
        assert_eq!(["0", "4k", "4 KB", "1MiB"].map(size), [Ok(0), Ok(4096), Ok(4096), Ok(1 << 20)]);
        assert!(size("-1").is_err() && size("4x").is_err() && size("").is_err());
    }
}
