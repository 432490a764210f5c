//! A job's command line: the launcher in it, the variables that its options set, and how it passes ours to other hosts.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::recipe::Variables;

const LAUNCHERS: [&str; 5] = ["mpirun", "mpiexec", "orterun", "oshrun", "shmemrun"];
/// Open MPI's list of the variables that ranks on other hosts get. It refuses this beside the option `-x`.
const OPEN_MPI_LIST: &str = "OMPI_MCA_mca_base_env_list";
/// The words of a command among which its launcher and its program are looked for.
const WORDS_SEARCHED: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    OpenMpi,
    Mpich,
}

/// An MPI's own launcher.
#[derive(Clone)]
pub struct Launcher {
    pub path: PathBuf,
    /// What `--version` prints.
    pub version: String,
}

impl Launcher {
    pub fn new(path: PathBuf) -> Self {
        Self { version: output_of(&path, &["--version"]).unwrap_or_default(), path }
    }

    pub fn family(&self) -> Option<Family> {
        let says = |word: &str| self.version.contains(word);
        let is_open_mpi = says("(Open MPI)") || says("(OpenRTE)");
        is_open_mpi.then_some(Family::OpenMpi).or(says("HYDRA").then_some(Family::Mpich))
    }
}

/// What a program prints, if it can be run and succeeds.
pub fn output_of(program: &Path, arguments: &[impl AsRef<OsStr>]) -> Option<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

/// The executable file that a word names, as a shell or a launcher would find it.
pub fn find_program(word: &OsStr) -> Option<PathBuf> {
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let search = std::env::var_os("PATH").filter(|_| !word.as_encoded_bytes().contains(&b'/')).unwrap_or_default();
    std::env::split_paths(&search)
        .chain([PathBuf::new()])
        .map(|folder| Path::new(".").join(folder).join(word))
        .find(is_program)
}

pub struct Launch<'a> {
    words: &'a [OsString],
    /// The launcher, and its place among the words.
    launcher: Option<(usize, Launcher)>,
}

impl<'a> Launch<'a> {
    pub fn new(words: &'a [OsString]) -> Self {
        let is_launcher = |word: &OsString| {
            let name = Path::new(word).file_name().unwrap_or_default().to_string_lossy();
            LAUNCHERS.iter().any(|launcher| name.starts_with(launcher))
                || Some(word) == std::env::var_os("MPIEXEC").as_ref()
        };
        let named = words.iter().take(WORDS_SEARCHED).enumerate().filter(|(_, word)| is_launcher(word));
        let launcher = named.filter_map(|(at, word)| Some((at, find_program(word)?))).next();
        Self { words, launcher: launcher.map(|(at, path)| (at, Launcher::new(path))) }
    }

    pub fn launcher(&self) -> Option<&Launcher> {
        self.launcher.as_ref().map(|(_, launcher)| launcher)
    }

    /// Each executable file that the command names.
    pub fn programs(&self) -> impl Iterator<Item = PathBuf> {
        self.words.iter().take(WORDS_SEARCHED).filter_map(|word| find_program(word))
    }

    /// The variables that the command sets for its ranks, by a launcher's options or by words such as those of `env`.
    pub fn assignments(&self) -> Variables {
        let words: Vec<_> = self.words.iter().map(|word| word.to_string_lossy()).collect();
        let mut assigned = Variables::new();
        for (at, word) in words.iter().enumerate() {
            let option = word.strip_prefix('-').map(|option| option.trim_start_matches('-'));
            let pair = words.get(at + 1).zip(words.get(at + 2));
            match (option, pair, word.split_once('=')) {
                (Some("mca" | "gmca" | "omca" | "gomca"), Some((name, value)), _) => {
                    assigned.insert(format!("OMPI_MCA_{name}"), value.as_ref().into());
                }
                (Some("env" | "genv"), Some((name, value)), _) if !name.contains('=') => {
                    assigned.insert(name.to_string(), value.as_ref().into());
                }
                (Some(_), _, Some(("--export", list))) => _ = assigned.insert("SLURM_EXPORT_ENV".into(), list.into()),
                (Some("export"), Some((list, _)), _) => {
                    assigned.insert("SLURM_EXPORT_ENV".into(), list.as_ref().into());
                }
                (None, _, Some((name, value))) => _ = assigned.insert(name.into(), value.into()),
                _ => {}
            }
        }
        assigned
    }

    /// The command's words, with what makes its launcher give `variables` to the ranks on every host.
    pub fn forward(&self, own: &Variables, variables: &mut Variables) -> Vec<OsString> {
        let mut words = self.words.to_vec();
        let names = forwarded_names(own, variables);
        let assigned = self.assignments();
        match self.launcher.as_ref().map(|(at, launcher)| (*at, launcher.family())) {
            Some((at, Some(Family::OpenMpi))) if assigned.contains_key(OPEN_MPI_LIST) => {
                if let Some(list) = (at + 1..words.len()).find(|&list| words[list - 1] == "mca_base_env_list") {
                    words[list].push(format!(";{}", names.join(";")));
                }
            }
            Some((at, Some(Family::OpenMpi))) if !own.contains_key(OPEN_MPI_LIST) => {
                // The option holds for one of the programs that colons part.
                let starts = (at..words.len()).rev().filter(|&start| start == at || self.words[start] == ":");
                let names = names.iter().filter(|&name| !assigned.contains_key(name));
                let options: Vec<OsString> = names.flat_map(|name| ["-x".into(), name.into()]).collect();
                starts.for_each(|start| drop(words.splice(start + 1..start + 1, options.clone())));
            }
            // Hydra passes on the whole environment, unless one of its options says otherwise.
            Some((at, Some(Family::Mpich))) => {
                let options = variables.iter().filter(|&(name, _)| !assigned.contains_key(name));
                let options = options.flat_map(|(name, value)| ["-genv".into(), name.into(), value.clone()]);
                words.splice(at + 1..at + 1, options);
            }
            _ => list_for_open_mpi(own, variables),
        }
        words
    }
}

/// The variables that Open MPI must be told to pass on. It passes its own unasked.
fn forwarded_names(own: &Variables, variables: &Variables) -> Vec<String> {
    let is_setting = |name: &&String| ["WEFTLINE_", "UCX_", "FI_"].iter().any(|prefix| name.starts_with(prefix));
    let names = variables.keys().filter(|name| !name.starts_with("OMPI_")).chain(own.keys().filter(is_setting));
    names.cloned().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// Has any `mpirun` of Open MPI's that starts under `variables` pass them on.
pub fn list_for_open_mpi(own: &Variables, variables: &mut Variables) {
    if !variables.keys().chain(own.keys()).any(|name| name == "OMPI_MCA_pml") {
        return;
    }
    let listed = own.get(OPEN_MPI_LIST).map(|list| list.to_string_lossy()).unwrap_or_default();
    let mut entries: Vec<String> = listed.split(';').filter(|entry| !entry.is_empty()).map(String::from).collect();
    let mut names = forwarded_names(own, variables);
    names.retain(|name| !entries.iter().any(|entry| entry.split('=').next() == Some(name)));
    entries.extend(names);
    variables.insert(OPEN_MPI_LIST.into(), entries.join(";").into());
}
