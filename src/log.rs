//! Printing the library's `tracing` events on standard error.

use std::fmt;
use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use weftline_core::settings::{Setting, Settings};

use crate::Result;

pub static LEVEL: Setting<LevelFilter> = Setting {
    name: "WEFTLINE_LOG",
    default: "warn",
    help: "What the command, the C libraries and `log_to_stderr` print on standard error: off, error, warn (what costs \
           speed or time), info (what each worker carried) or debug (each connection).",
    parse: |text| match text.to_lowercase().as_str() {
        "warning" => Ok(LevelFilter::WARN),
        "none" => Ok(LevelFilter::OFF),
        level => level.parse().map_err(|_| "expected off, error, warn, info or debug".into()),
    },
};

/// This process's rank, once it has joined a job.
pub static RANK: OnceLock<usize> = OnceLock::new();

/// `weftline: rank 3 on node7: warning: ...`
struct Line {
    host: String,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, F: for<'a> FormatFields<'a> + 'static> FormatEvent<S, F> for Line {
    fn format_event(&self, context: &FmtContext<'_, S, F>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        match RANK.get().copied().or_else(weftline_core::launch::rank) {
            Some(rank) => write!(writer, "weftline: rank {rank} on {}: ", self.host)?,
            None => write!(writer, "weftline: process {} on {}: ", std::process::id(), self.host)?,
        }
        match *event.metadata().level() {
            tracing::Level::WARN => write!(writer, "warning: ")?,
            level => write!(writer, "{}: ", level.as_str().to_lowercase())?,
        }
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

/// Prints the library's events on standard error, with rank and host, at the level of the variable `WEFTLINE_LOG`.
///
/// The events are those of the `tracing` crate, with the target `weftline`. In a program that has a subscriber of its
/// own, this does nothing and that subscriber gets them. It fails only if the variable cannot be read.
pub fn log_to_stderr() -> Result<()> {
    log_to_stderr_or(LEVEL.default)
}

/// As [`log_to_stderr`], at `level` where `WEFTLINE_LOG` is unset.
pub fn log_to_stderr_or(level: &'static str) -> Result<()> {
    let level = Settings::from_environment().get(&Setting { default: level, ..LEVEL })?;
    let targets = Targets::new().with_target("weftline", level);
    let line = Line { host: weftline_core::launch::host_name() };
    let printer = tracing_subscriber::fmt::layer().event_format(line).with_writer(std::io::stderr);
    let printer = printer.log_internal_errors(false);
    _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(printer).with(targets));
    Ok(())
}
