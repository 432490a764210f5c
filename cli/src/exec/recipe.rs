//! The variables that put each MPI on each route.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::Route;
use super::stack::{Kind, Stack};

pub type Variables = BTreeMap<String, OsString>;

const UCP_LIBRARY: &str = "libweftline_ucp.so";
const PROVIDER: &str = "libweftline_fi.so";
/// UCX refuses this value, and our library ignores it. So a rank that has loaded UCX after all, as on a host that lacks
/// our library, fails with these words.
const TRIPWIRE: (&str, &str) = ("UCX_ADDRESS_DEBUG_INFO", "this-rank-has-loaded-UCX-in-place-of-weftline");

pub fn own_variables() -> Variables {
    std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value))).collect()
}

/// The folder of one of our libraries: beside the command in a build, and in `lib/weftline` in an installation.
fn folder_of(library: &str) -> Result<PathBuf, String> {
    let command = std::env::current_exe().map_err(|cause| format!("cannot find this command's folder: {cause}"))?;
    let beside = command.parent().unwrap_or(Path::new("/"));
    let folders = [beside.to_path_buf(), beside.with_file_name("lib").join("weftline")];
    let folder = folders.iter().find(|folder| folder.join(library).is_file()).ok_or_else(|| {
        let [first, second] = folders.each_ref().map(|folder| folder.display());
        format!("{library} is in neither {first} nor {second}; `make install` builds and installs it")
    })?;
    if folder.as_os_str().as_encoded_bytes().contains(&b':') {
        return Err(format!("a search path cannot name {}, which has a colon", folder.display()));
    }
    Ok(folder.clone())
}

pub struct Recipe {
    /// What is to be set.
    pub variables: Variables,
    /// The user's settings that stay, and may keep the job off the route.
    pub conflicts: Vec<String>,
    pub notes: Vec<String>,
    own: Variables,
    assigned: Variables,
}

impl Recipe {
    /// `own` is the environment, and `assigned` what the command line sets.
    pub fn new(route: Route, stack: &Stack, own: &Variables, assigned: &Variables) -> Result<Self, String> {
        stack.check(route)?;
        let (own, assigned) = (own.clone(), assigned.clone());
        let mut recipe = Self { variables: Variables::new(), conflicts: Vec::new(), notes: Vec::new(), own, assigned };
        match route {
            Route::Ucx => recipe.preload_ucp()?,
            Route::Libfabric => recipe.load_provider()?,
        }
        // Where the guess is wrong, the other MPI then also takes the route, or fails.
        if stack.is_guess || matches!(stack.kind, Kind::OpenMpi { .. }) {
            recipe.for_open_mpi(route, stack);
        }
        if stack.is_guess || matches!(stack.kind, Kind::Mpich { .. }) {
            recipe.for_mpich(route);
        }
        match stack.kind {
            Kind::Mpich { .. } if recipe.users("MPIR_CVAR_NOLOCAL").is_none_or(|(_, value)| value == "0") => recipe.notes.push(
                "MPICH keeps the traffic within a host in its own shared memory, so weftline carries only that between \
                 hosts; with MPIR_CVAR_NOLOCAL=1 it carries all"
                    .into(),
            ),
            Kind::Unknown => recipe.notes.push(format!("no MPI was found; weftline carries what goes through {route}")),
            _ => {}
        }
        if let Some(list) =
            recipe.assigned.get("SLURM_EXPORT_ENV").filter(|list| !list.to_string_lossy().contains("ALL"))
        {
            recipe.conflicts.push(format!("--export={} keeps weftline's variables from the ranks", list.display()));
        }
        Ok(recipe)
    }

    fn for_open_mpi(&mut self, route: Route, stack: &Stack) {
        if route == Route::Ucx {
            self.need("OMPI_MCA_pml", "ucx");
            // Otherwise it takes UCX only on Mellanox's adapters.
            self.prefer("OMPI_MCA_pml_ucx_tls", "any");
            self.prefer("OMPI_MCA_pml_ucx_devices", "any");
            if stack.has_component("osc:ucx") {
                // Only `sm` has shared windows.
                self.prefer("OMPI_MCA_osc", "sm,ucx");
                self.prefer("OMPI_MCA_btl", "self");
            }
            return;
        }
        self.need("OMPI_MCA_pml", "cm");
        self.need("OMPI_MCA_mtl", "ofi");
        self.need("OMPI_MCA_opal_common_ofi_provider_include", "weftline");
        self.prefer("OMPI_MCA_osc", "^ucx");
        let is_version_4 = matches!(stack.kind, Kind::OpenMpi { is_version_4: true, .. });
        self.prefer("OMPI_MCA_btl", if is_version_4 { "self,vader" } else { "self,ofi" });
    }

    fn for_mpich(&mut self, route: Route) {
        self.need("MPIR_CVAR_CH4_NETMOD", if route == Route::Ucx { "ucx" } else { "ofi" });
        if route == Route::Libfabric {
            // For the sake of its windows, MPICH asks that every operation of its endpoint wait for the peer.
            self.prefer("FI_WEFTLINE_DELIVERED_SENDS", "no");
        }
    }

    /// A library that a program's RPATH finds wins over `LD_LIBRARY_PATH`, and a preloaded one over both.
    fn preload_ucp(&mut self) -> Result<(), String> {
        let folder = folder_of(UCP_LIBRARY)?;
        // A space parts the entries of `LD_PRELOAD`.
        if folder.as_os_str().as_encoded_bytes().contains(&b' ') {
            self.put_first("LD_LIBRARY_PATH", folder.as_os_str());
            self.put_first("LD_PRELOAD", OsStr::new(UCP_LIBRARY));
        } else {
            self.put_first("LD_PRELOAD", folder.join(UCP_LIBRARY).as_os_str());
        }
        self.variables.insert(TRIPWIRE.0.into(), TRIPWIRE.1.into());
        Ok(())
    }

    /// A provider on the user's own path wins over the one beside the command.
    fn load_provider(&mut self) -> Result<(), String> {
        const PATH: &str = "FI_PROVIDER_PATH";
        let mut folders: Vec<PathBuf> = self.own.get(PATH).into_iter().flat_map(std::env::split_paths).collect();
        match folders.iter_mut().find(|folder| folder.join(PROVIDER).is_file()) {
            // Ranks may start in another folder.
            Some(folder) => *folder = std::path::absolute(Path::new(".").join(&folder)).map_err(|it| it.to_string())?,
            None => folders.push(folder_of(PROVIDER)?),
        }
        self.variables.insert(PATH.into(), std::env::join_paths(folders).map_err(|cause| cause.to_string())?);
        self.need("FI_PROVIDER", "weftline");
        Ok(())
    }

    /// Puts an entry at the front of a list that colons part.
    fn put_first(&mut self, name: &str, entry: &OsStr) {
        let has_entry = |list: &OsString| std::env::split_paths(list).any(|other| other == Path::new(entry));
        if let Some(list) = self.assigned.get(name).filter(|list| !has_entry(list)) {
            self.conflicts.push(format!("the command sets {name}={}, which lacks {}", list.display(), entry.display()));
        }
        let list = match self.own.get(name).filter(|list| !list.is_empty()) {
            Some(list) if has_entry(list) => list.clone(),
            Some(list) => [entry, list].join(OsStr::new(":")),
            None => entry.into(),
        };
        self.variables.insert(name.into(), list);
    }

    /// The user's setting of a variable, with the name that it has there. MPICH reads each under three.
    fn users(&self, name: &str) -> Option<(String, &OsString)> {
        let names = ["MPIR_CVAR_", "MPIR_PARAM_", "MPICH_"].map(|prefix| name.replace("MPIR_CVAR_", prefix));
        let among = |variables| names.iter().find_map(|name| Some((name.clone(), Variables::get(variables, name)?)));
        among(&self.assigned).or_else(|| among(&self.own))
    }

    /// Sets a variable unless the user has.
    fn prefer(&mut self, name: &str, value: &str) {
        if self.users(name).is_none() {
            self.variables.insert(name.into(), value.into());
        }
    }

    /// As `prefer`, for a variable that selects the route.
    fn need(&mut self, name: &str, value: &str) {
        match self.users(name) {
            Some((given, users)) if !users.to_string_lossy().trim().eq_ignore_ascii_case(value) => {
                self.conflicts.push(format!("you have set {given}={}, where it needs {value}", users.display()));
            }
            _ => _ = self.variables.insert(name.into(), value.into()),
        }
    }
}
