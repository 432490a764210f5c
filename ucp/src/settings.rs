//! What UCX's variables mean for weftline's settings. A `WEFTLINE_` variable wins over its counterpart.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use weftline_core::settings::list;

use crate::config::Config;
use crate::status::Status;

type Result<T> = std::result::Result<T, String>;

const TRANSPORTS: &str = "WEFTLINE_TRANSPORTS";
const RDMA: [&str; 3] = ["mlx5", "verbs", "udapl"];

/// `weftline exec` gives this variable a value that UCX refuses, so that no rank runs on UCX unnoticed.
const TRIPWIRE: &str = "ADDRESS_DEBUG_INFO";

/// UCX's names for one of its settings, the more specific last, and ours.
const PLAIN: [(&[&str], &str); 5] = [
    (&["TCP_PORT_RANGE"], "WEFTLINE_TCP_PORT_RANGE"),
    (&["IB_GID_INDEX", "RC_GID_INDEX", "RC_VERBS_GID_INDEX", "RC_MLX5_GID_INDEX"], "WEFTLINE_VERBS_GID_INDEX"),
    (&["IB_PKEY", "RC_PKEY", "RC_VERBS_PKEY", "RC_MLX5_PKEY"], "WEFTLINE_VERBS_PKEY"),
    (&["IB_SL", "RC_SL", "RC_VERBS_SL", "RC_MLX5_SL"], "WEFTLINE_VERBS_SERVICE_LEVEL"),
    (
        &["IB_TRAFFIC_CLASS", "RC_TRAFFIC_CLASS", "RC_VERBS_TRAFFIC_CLASS", "RC_MLX5_TRAFFIC_CLASS"],
        "WEFTLINE_VERBS_TRAFFIC_CLASS",
    ),
];

/// Restrictions on the RDMA fabric that weftline has no way to keep, with the values that restrict nothing.
const UNKEPT: [(&str, &[&str]); 3] =
    [("IB_SUBNET_PREFIX", &[]), ("IB_ROCE_SUBNETS", &["all"]), ("IB_ROCE_LOCAL_SUBNET", &["n", "no", "0", "off"])];

/// What the translation needs to know of the process and its host.
pub struct Host {
    /// The transports that are built in, best first.
    pub transports: Vec<&'static str>,
    /// The `WEFTLINE_` variables that have a value.
    pub given: BTreeSet<String>,
    pub network_devices: Vec<String>,
    /// Each as `mlx5_0:1`.
    pub rdma_ports: Vec<String>,
}

impl Host {
    pub fn here() -> Self {
        let names = |folder: &Path| -> Vec<String> {
            let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
            entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
        };
        let adapters = Path::new("/sys/class/infiniband");
        let ports = |adapter: String| {
            names(&adapters.join(&adapter).join("ports")).into_iter().map(move |port| format!("{adapter}:{port}"))
        };
        let variables = std::env::vars_os().filter(|(_, value)| !value.to_string_lossy().trim().is_empty());
        Self {
            transports: weftline::builder().transport_names(),
            given: variables.filter_map(|(name, _)| name.into_string().ok()).collect(),
            network_devices: names(Path::new("/sys/class/net")),
            rdma_ports: names(adapters).into_iter().flat_map(ports).collect(),
        }
    }
}

#[derive(Debug, Default)]
pub struct Translation {
    /// weftline's settings, each with its value and the UCX variable that it stands for.
    pub settings: BTreeMap<&'static str, (String, String)>,
    /// Whether a worker may reach only itself.
    pub is_self_only: bool,
    /// The variables that merely tune UCX.
    pub ignored: Vec<String>,
    pub warnings: Vec<String>,
}

/// Logs a setting that cannot be used.
pub fn refuse(why: impl Display) -> Status {
    _ = weftline::log_to_stderr();
    Status::INVALID_PARAM.because(why)
}

/// The level of weftline's log that `UCX_LOG_LEVEL` stands for.
pub fn log_level(config: &Config) -> Result<&'static str> {
    match config.0.get("LOG_LEVEL").map(|level| level.to_lowercase()).as_deref().unwrap_or_default() {
        "fatal" | "error" => Ok("error"),
        "" | "warn" | "diag" => Ok("warn"),
        "info" => Ok("info"),
        "debug" | "trace" | "req" | "data" | "async" | "func" | "poll" => Ok("debug"),
        level => Err(format!("UCX_LOG_LEVEL={level}: expected error, warn, info, debug or another of UCX's levels")),
    }
}

/// One of UCX's lists: whether a leading `^` negates it, and its entries. `None` allows everything.
fn allow_list(text: &str) -> Option<(bool, Vec<&str>)> {
    let entries: Vec<&str> = list(text.strip_prefix('^').unwrap_or(text)).collect();
    let is_negated = text.starts_with('^');
    (!entries.is_empty() && (is_negated || !entries.contains(&"all"))).then_some((is_negated, entries))
}

/// What one entry of `UCX_TLS` names.
#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    /// These of weftline's transports, where `cma` stands for direct copies.
    Ours(&'static [&'static str]),
    /// An RDMA transport other than reliable connections.
    OtherRdma,
    /// Something that needs no transport here, such as a GPU's copies.
    Nothing,
}

fn meaning(entry: &str) -> Option<Meaning> {
    let entry = entry.trim_start_matches('\\').to_lowercase();
    let family = entry.split(['_', ':']).next().unwrap_or_default();
    Some(match (entry.as_str(), family) {
        (entry, _) if entry.ends_with(":aux") => Meaning::Nothing,
        ("sm" | "shm", _) => Meaning::Ours(&["shm", "cma"]),
        ("mm" | "posix" | "sysv" | "xpmem", _) => Meaning::Ours(&["shm"]),
        ("cma" | "knem", _) => Meaning::Ours(&["cma"]),
        ("tcp", _) => Meaning::Ours(&["tcp"]),
        ("ib" | "rc", _) => Meaning::Ours(&["mlx5", "verbs"]),
        ("rc_v" | "rc_verbs", _) => Meaning::Ours(&["verbs"]),
        ("rc_x" | "rc_mlx5", _) => Meaning::Ours(&["mlx5"]),
        ("rc_gda", _) | (_, "self" | "cuda" | "gdr" | "rocm" | "ze" | "gaudi" | "gga") => Meaning::Nothing,
        (_, "ud" | "dc" | "srd" | "ugni") => Meaning::OtherRdma,
        _ => return None,
    })
}

struct Translator<'a> {
    host: &'a Host,
    /// The variables that have not been dealt with.
    left: BTreeMap<String, String>,
    /// The transports that no variable has ruled out, and the variables that have ruled any out.
    allowed: Vec<&'static str>,
    restrictions: Vec<String>,
    translation: Translation,
}

pub fn translate(config: &Config, host: &Host) -> Result<Translation> {
    let mut left = config.0.clone();
    left.retain(|name, value| !value.is_empty() && !["LOG_LEVEL", "CONFIG_DIR", TRIPWIRE].contains(&name.as_str()));
    let (allowed, restrictions) = (host.transports.clone(), Vec::new());
    let mut translator = Translator { host, left, allowed, restrictions, translation: Translation::default() };
    translator.transports()?;
    translator.devices()?;
    translator.plain_settings();
    translator.finish()
}

impl Translator<'_> {
    /// A variable's value, and the variable as people write it.
    fn take(&mut self, name: &str) -> Option<(String, String)> {
        self.left.remove(name).map(|value| (value.clone(), format!("UCX_{name}={value}")))
    }

    fn set(&mut self, setting: &'static str, value: String, variable: &str) {
        if !self.host.given.contains(setting) {
            self.translation.settings.insert(setting, (value, variable.into()));
        }
    }

    fn restrict(&mut self, variable: &str, is_allowed: impl Fn(&str) -> bool) {
        self.allowed.retain(|transport| is_allowed(transport));
        self.restrictions.push(variable.into());
    }

    fn transports(&mut self) -> Result<()> {
        let Some((text, variable)) = self.take("TLS").filter(|_| !self.host.given.contains(TRANSPORTS)) else {
            return Ok(());
        };
        let Some((is_negated, entries)) = allow_list(&text) else { return Ok(()) };
        let unknown = |entry| format!("{variable}: UCX has no transport named {entry}");
        let meanings = entries.iter().map(|entry| meaning(entry).ok_or_else(|| unknown(entry)));
        let meanings = meanings.collect::<Result<Vec<_>>>()?;
        let is_named = |name: &str| meanings.iter().any(|it| matches!(it, Meaning::Ours(ours) if ours.contains(&name)));
        if is_negated {
            // UCX shares memory in several ways, and leaving out some of them leaves the others.
            let has = |name: &str| entries.iter().any(|entry| entry.eq_ignore_ascii_case(name));
            let no_shm = has("sm") || has("shm") || has("mm") || (has("posix") && has("sysv"));
            let no_rdma = is_named("mlx5") && is_named("verbs");
            self.restrict(&variable, |name| match name {
                "shm" => !no_shm,
                "udapl" => !no_rdma,
                name => !is_named(name),
            });
            if has("cma") {
                self.set("WEFTLINE_SHM_DIRECT_COPY", "no".into(), &variable);
            }
            return Ok(());
        }
        let names_rdma = RDMA.into_iter().any(is_named);
        if meanings.contains(&Meaning::OtherRdma) && !names_rdma {
            return Err(format!("{variable}: weftline uses RDMA through reliable connections alone; add rc"));
        }
        if meanings.iter().all(|&meaning| meaning == Meaning::Nothing) {
            self.translation.is_self_only = true;
            self.restrict(&variable, |name| name == "shm");
            return Ok(());
        }
        // UCX takes `rc_x` on any mlx5 adapter, and so does our verbs where the direct path is not built in.
        let stands_in = is_named("mlx5") && !self.host.transports.contains(&"mlx5");
        self.restrict(&variable, |name| is_named(name) || (name == "verbs" && stands_in));
        if names_rdma && !self.allows_rdma() && !self.allowed.is_empty() {
            self.translation.warnings.push(format!("{variable} names RDMA, which this build of weftline lacks"));
        }
        if !is_named("cma") {
            self.set("WEFTLINE_SHM_DIRECT_COPY", "no".into(), &variable);
        }
        Ok(())
    }

    fn allows_rdma(&self) -> bool {
        self.allowed.iter().any(|name| RDMA.contains(name))
    }

    fn devices(&mut self) -> Result<()> {
        let Some((text, variable)) = self.take("NET_DEVICES") else { return Ok(()) };
        let Some((is_negated, entries)) = allow_list(&text) else { return Ok(()) };
        let host = self.host;
        let is_port_of = |port: &str, entry: &str| port == entry || port.split(':').next() == Some(entry);
        let is_rdma = |entry: &&str| match entry.split_once(':') {
            Some((device, _)) => !host.network_devices.iter().any(|known| known == device),
            None => host.rdma_ports.iter().any(|port| is_port_of(port, entry)),
        };
        let (mut ports, devices): (Vec<&str>, Vec<&str>) = entries.into_iter().partition(is_rdma);
        let restricts_rdma = !is_negated || !ports.is_empty();
        if is_negated {
            let others = host.rdma_ports.iter().map(String::as_str);
            ports = others.filter(|port| !ports.iter().any(|entry| is_port_of(port, entry))).collect();
        }
        let has_own = |settings: &[&str]| settings.iter().any(|setting| host.given.contains(*setting));
        if !has_own(&["WEFTLINE_TCP_IF_INCLUDE", "WEFTLINE_TCP_IF_EXCLUDE"]) {
            match (is_negated, devices.is_empty()) {
                (false, true) => self.restrict(&variable, |name| name != "tcp"),
                (false, false) => self.set("WEFTLINE_TCP_IF_INCLUDE", devices.join(","), &variable),
                (true, false) => self.set("WEFTLINE_TCP_IF_EXCLUDE", devices.join(","), &variable),
                (true, true) => {}
            }
        }
        if restricts_rdma && !has_own(&["WEFTLINE_VERBS_DEVICES"]) {
            // uDAPL's adapters have other names, so there is no telling which port one is.
            self.restrict(&variable, |name| name != "udapl" && (!ports.is_empty() || !RDMA.contains(&name)));
            if self.allows_rdma() {
                self.set("WEFTLINE_VERBS_DEVICES", ports.join(","), &variable);
            } else if !is_negated && devices.is_empty() && !host.transports.contains(&"verbs") {
                return Err(format!("{variable} names RDMA ports alone, and this build of weftline has no verbs"));
            }
        }
        Ok(())
    }

    fn plain_settings(&mut self) {
        for (names, setting) in PLAIN {
            let is_built = !setting.contains("VERBS") || self.host.transports.contains(&"verbs");
            let given: Vec<_> = names.iter().filter_map(|name| self.take(name)).collect();
            let is_default = |value: &str| value == "auto" || (value == "0" && setting.ends_with("PORT_RANGE"));
            if let Some((value, variable)) = given.last().filter(|(value, _)| is_built && !is_default(value)) {
                // UCX reads its numbers as C does.
                let hexadecimal = value.strip_prefix("0x").and_then(|digits| u32::from_str_radix(digits, 16).ok());
                self.set(setting, hexadecimal.map_or(value.clone(), |number| number.to_string()), variable);
            }
        }
    }

    fn finish(mut self) -> Result<Translation> {
        for (name, harmless) in UNKEPT {
            if let Some((value, variable)) = self.take(name)
                && self.allows_rdma()
                && !harmless.contains(&value.to_lowercase().as_str())
            {
                return Err(format!(
                    "{variable}: weftline cannot keep to that; unset it, or leave RDMA out of UCX_TLS"
                ));
            }
        }
        if !self.restrictions.is_empty() && !self.host.given.contains(TRANSPORTS) {
            self.restrictions.dedup();
            let variables = self.restrictions.join(" with ");
            if self.allowed.is_empty() {
                return Err(format!("{variables} leaves none of this build's {}", self.host.transports.join(", ")));
            }
            // Transports are left out rather than named, since naming one loads it on hosts that have no use for it.
            let mut excluded: BTreeSet<&str> = self.host.transports.iter().copied().collect();
            excluded.extend(["verbs"].into_iter().filter(|_| self.translation.warnings.is_empty()));
            let excluded = excluded.iter().filter(|name| !self.allowed.contains(name)).map(|name| format!("^{name}"));
            self.set(TRANSPORTS, excluded.collect::<Vec<_>>().join(","), &variables);
        }
        self.translation.ignored = self.left.keys().map(|name| format!("UCX_{name}")).collect();
        Ok(self.translation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: &[&str] = &["shm", "mlx5", "verbs", "udapl", "tcp"];

    /// The settings for these variables, less the `WEFTLINE_`, or the error.
    fn outcome(transports: &[&'static str], variables: &str) -> String {
        let variables: Vec<_> = variables.split(' ').filter_map(|variable| variable.split_once('=')).collect();
        let theirs = variables.iter().filter_map(|(name, value)| Some((name.strip_prefix("UCX_")?, *value)));
        let host = Host {
            transports: transports.into(),
            given: variables.iter().map(|(name, _)| name.to_string()).collect(),
            network_devices: ["eth0", "ib0"].map(String::from).into(),
            rdma_ports: ["mlx5_0:1", "mlx5_1:1"].map(String::from).into(),
        };
        let config = Config(theirs.map(|(name, value)| (name.into(), value.into())).collect());
        let show = |(name, (value, _)): (&&str, &(String, String))| format!("{}={value}", &name["WEFTLINE_".len()..]);
        translate(&config, &host).map_or_else(
            |error| error,
            |it| {
                it.settings
                    .iter()
                    .map(show)
                    .chain(it.ignored.clone())
                    .chain(it.warnings.clone())
                    .collect::<Vec<_>>()
                    .join(" ")
            },
        )
    }

    #[test]
    fn variables_mean_what_they_mean_in_ucx() {
        for (variables, expected) in [
            ("UCX_TLS=all UCX_NET_DEVICES=all UCX_IB_SL=auto UCX_TCP_PORT_RANGE=0", ""),
            ("UCX_TLS=sm,self", "TRANSPORTS=^mlx5,^tcp,^udapl,^verbs"),
            ("UCX_TLS=posix,tcp,cuda_copy", "SHM_DIRECT_COPY=no TRANSPORTS=^mlx5,^udapl,^verbs"),
            ("UCX_TLS=rc_v,ud:aux,shm", "TRANSPORTS=^mlx5,^tcp,^udapl"),
            ("UCX_TLS=^tcp,sysv,dc", "TRANSPORTS=^tcp"),
            ("UCX_TLS=^ib,cma", "SHM_DIRECT_COPY=no TRANSPORTS=^mlx5,^udapl,^verbs"),
            ("UCX_NET_DEVICES=mlx5_1:1", "TRANSPORTS=^tcp,^udapl VERBS_DEVICES=mlx5_1:1"),
            ("UCX_NET_DEVICES=eth0:1,ib0", "TCP_IF_INCLUDE=eth0:1,ib0 TRANSPORTS=^mlx5,^udapl,^verbs"),
            ("UCX_NET_DEVICES=^eth0,mlx5_0", "TCP_IF_EXCLUDE=eth0 TRANSPORTS=^udapl VERBS_DEVICES=mlx5_1:1"),
            ("UCX_IB_SL=1 UCX_RC_SL=2 UCX_IB_GID_INDEX=3", "VERBS_GID_INDEX=3 VERBS_SERVICE_LEVEL=2"),
            ("UCX_IB_TRAFFIC_CLASS=0x6a UCX_TCP_PORT_RANGE=7-9", "TCP_PORT_RANGE=7-9 VERBS_TRAFFIC_CLASS=106"),
            ("UCX_IB_PKEY=0x8001", "VERBS_PKEY=32769"),
            ("UCX_RNDV_THRESH=8k UCX_IB_PKEY=auto", "UCX_RNDV_THRESH"),
        ] {
            assert_eq!(outcome(ALL, variables), expected, "{variables}");
        }
    }

    #[test]
    fn a_weftline_variable_wins() {
        assert_eq!(outcome(ALL, "UCX_TLS=dc UCX_IB_SL=1 WEFTLINE_TRANSPORTS=1 WEFTLINE_VERBS_SERVICE_LEVEL=1"), "");
        let both = outcome(ALL, "UCX_NET_DEVICES=mlx5_0:1 WEFTLINE_TCP_IF_INCLUDE=1");
        assert_eq!(both, "TRANSPORTS=^udapl VERBS_DEVICES=mlx5_0:1");
    }

    #[test]
    fn a_restriction_that_cannot_be_kept_is_an_error() {
        for (transports, variables, cause) in [
            (ALL, "UCX_TLS=dc,sm", "reliable connections"),
            (ALL, "UCX_TLS=tpc", "no transport named tpc"),
            (ALL, "UCX_IB_SUBNET_PREFIX=fe80::1", "cannot keep"),
            (ALL, "UCX_TLS=tcp UCX_NET_DEVICES=mlx5_0:1", "leaves none"),
            (&["shm", "tcp"], "UCX_TLS=rc", "leaves none"),
            (&["shm", "tcp"], "UCX_NET_DEVICES=mlx5_0:1", "has no verbs"),
            (&["shm", "tcp"], "UCX_TLS=rc,sm", "this build of weftline lacks"),
        ] {
            assert!(outcome(transports, variables).contains(cause), "{variables}: {}", outcome(transports, variables));
        }
    }
}
