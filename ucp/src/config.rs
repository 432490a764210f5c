//! `ucp_config_t`: the `UCX_` variables of the configuration files and the environment, as text.

use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::fmt::Write;
use std::path::PathBuf;

use ini::{Ini, ParseOption};

use crate::abi::*;
use crate::settings;
use crate::status::{Result, Status, status, void};

const PREFIX: &str = "UCX_";

/// Values by their variables' names, less the `UCX_`.
#[derive(Clone, Default)]
pub struct Config(pub BTreeMap<String, String>);

/// The places of `ucx.conf` that do not depend on where UCX is installed. A later one wins.
fn files() -> impl Iterator<Item = PathBuf> {
    let named = ["HOME", "UCX_CONFIG_DIR"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    [PathBuf::from("/etc/ucx")].into_iter().chain(named).chain([".".into()]).map(|folder| folder.join("ucx.conf"))
}

impl Config {
    /// With a `prefix` such as `MPI`, `UCX_MPI_TLS` wins over `UCX_TLS`.
    pub fn read(prefix: Option<&str>, file: Option<PathBuf>) -> Result<Self> {
        let mut config = Self::default();
        for file in files().chain(file) {
            if let Ok(bytes) = std::fs::read(&file) {
                let unreadable = |why| format!("cannot read {}: {why}", file.display());
                config.add_file(&String::from_utf8_lossy(&bytes)).map_err(|why| settings::refuse(unreadable(why)))?;
            }
        }
        for (name, value) in std::env::vars_os() {
            config.add(&name.to_string_lossy(), &value.to_string_lossy());
        }
        if let Some(prefix) = prefix.filter(|prefix| !prefix.is_empty()) {
            let own = config.0.iter().filter_map(|(name, value)| {
                Some((name.strip_prefix(prefix)?.strip_prefix('_')?.to_owned(), value.clone()))
            });
            let own: Vec<_> = own.collect();
            for (name, value) in own {
                config.0.remove(&format!("{prefix}_{name}"));
                config.0.insert(name, value);
            }
        }
        Ok(config)
    }

    fn add(&mut self, name: &str, value: &str) {
        if let Some(name) = name.strip_prefix(PREFIX) {
            self.0.insert(name.into(), value.trim().into());
        }
    }

    /// A section that has a condition, such as `CPU model=Grace`, tunes UCX for one kind of host, and is left out.
    fn add_file(&mut self, text: &str) -> std::result::Result<(), ini::ParseError> {
        let options = ParseOption { enabled_escape: false, ..ParseOption::default() };
        for (_, section) in Ini::load_from_str_opt(text.trim_start_matches('\u{feff}'), options)?.iter() {
            if section.iter().all(|(name, _)| name.starts_with(PREFIX)) {
                section.iter().for_each(|(name, value)| self.add(name, value));
            }
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, file: Text, out: Out<*mut Config>) -> Status {
    status(|| {
        let config = Config::read(prefix.get().as_deref(), file.get().map(PathBuf::from))?;
        out.require("room for the configuration")?.write(Box::into_raw(Box::new(config)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(config: Owned<Config>) {
    drop(config);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(config: Option<&mut Config>, name: Text, value: Text) -> Status {
    status(|| {
        let (name, value) = (name.get().require("setting's name")?, value.get().require("setting's value")?);
        config.require("configuration")?.0.insert(name, value.trim().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(config: Option<&Config>, stream: File, title: Text, flags: c_uint) {
    void(|| {
        let (config, mut text) = (config.require("configuration")?, String::new());
        if flags & UCS_CONFIG_PRINT_HEADER != 0 {
            _ = write!(text, "\n#\n# {}\n#\n\n", title.get().unwrap_or_default());
        }
        if flags & UCS_CONFIG_PRINT_DOC != 0 {
            text += "# This is weftline. `weftline info` describes its settings.\n";
        }
        let mut values = BTreeMap::from([("NET_DEVICES", "all"), ("TLS", "all")]);
        values.extend(config.0.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        for (name, value) in values.iter().filter(|_| flags & UCS_CONFIG_PRINT_CONFIG != 0) {
            _ = writeln!(text, "{PREFIX}{name}={value}");
        }
        stream.print(&text);
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_what_holds_for_every_host() {
        let text = "\u{feff}# site\r\nUCX_TLS = sm,\\tcp\r\n[Grace]\r\nCPU model=Grace\r\nUCX_TLS=rc\r\n[ours]\r\nUCX_IB_SL=3\r\n";
        let mut config = Config::default();
        config.add_file(text).unwrap();
        assert_eq!(config.0, [("TLS".into(), "sm,\\tcp".into()), ("IB_SL".into(), "3".into())].into());
    }
}
