//! What a job communicates through, and which routes to weftline that has.

use std::path::{Path, PathBuf};

use super::Route;
use super::launch::{Family, Launch, Launcher, find_program, output_of};

pub enum Kind {
    OpenMpi {
        is_version_4: bool,
        /// Each as `pml:ucx`. `None` if the installation has no `ompi_info`.
        components: Option<Vec<String>>,
    },
    Mpich {
        /// Such as `ch4:ucx ofi`, or empty if the installation does not tell.
        device: String,
        /// The shared libraries that it loads, or empty if it does not tell.
        libraries: Vec<PathBuf>,
    },
    /// A program that calls this interface itself.
    Direct(Route),
    Unknown,
}

pub struct Stack {
    pub kind: Kind,
    /// The launcher or the program that has shown it.
    origin: PathBuf,
    /// Whether the command itself did not show it.
    pub is_guess: bool,
}

impl std::fmt::Display for Stack {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.kind {
            Kind::OpenMpi { .. } => write!(f, "the Open MPI of {}", self.origin.display()),
            Kind::Mpich { .. } => write!(f, "the MPICH of {}", self.origin.display()),
            Kind::Direct(_) => write!(f, "{}", self.origin.display()),
            Kind::Unknown => f.write_str("the command"),
        }
    }
}

fn libraries_of(program: &Path) -> Vec<PathBuf> {
    let listing = output_of(Path::new("ldd"), &[program]).unwrap_or_default();
    let path = |line: &str| {
        let (name, place) = line.trim().split_once(" => ")?;
        Some(place.rsplit_once(" (0x").map_or(name, |(path, _)| path).into())
    };
    listing.lines().filter_map(path).collect()
}

fn library<'a>(libraries: &'a [PathBuf], start: &str) -> Option<&'a PathBuf> {
    libraries.iter().find(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start)))
}

/// The launcher in the `bin` of the installation that holds a library. Debian gives each MPI's a suffix.
fn launcher_for(library: &Path, family: Family) -> Option<Launcher> {
    let names = ["bin/mpiexec", if family == Family::OpenMpi { "bin/mpiexec.openmpi" } else { "bin/mpiexec.hydra" }];
    let library = library.canonicalize().ok()?;
    let paths = library.ancestors().flat_map(|folder| names.map(|name| folder.join(name)));
    paths.filter(|path| path.exists()).map(Launcher::new).find(|launcher| launcher.family() == Some(family))
}

impl Stack {
    /// The command's launcher decides, or else what its program is linked with, or else the MPI that is at hand.
    pub fn of(launch: &Launch) -> Result<Self, String> {
        if let Some(launcher) = launch.launcher() {
            return Self::of_launcher(launcher, false);
        }
        for program in launch.programs() {
            let libraries = libraries_of(&program);
            let family = if library(&libraries, "libopen-pal").is_some() { Family::OpenMpi } else { Family::Mpich };
            let kind = match library(&libraries, "libmpi") {
                Some(mpi) => match launcher_for(mpi, family) {
                    Some(launcher) => Self::of_launcher(&launcher, false)?.kind,
                    None if family == Family::OpenMpi => Kind::OpenMpi { is_version_4: false, components: None },
                    None => Kind::Mpich { device: String::new(), libraries },
                },
                None if library(&libraries, "libucp.").is_some() => Kind::Direct(Route::Ucx),
                None if library(&libraries, "libweftline_ucp.").is_some() => Kind::Direct(Route::Ucx),
                None if library(&libraries, "libfabric.").is_some() => Kind::Direct(Route::Libfabric),
                None => continue,
            };
            return Ok(Self { kind, origin: program, is_guess: false });
        }
        // An interpreter of conda's or of a virtual environment has its MPI beside it.
        let beside = launch.programs().filter(|program| program.to_string_lossy().contains("python"));
        let beside = beside.map(|program| program.with_file_name("mpiexec").into_os_string());
        let candidates = std::env::var_os("MPIEXEC").into_iter().chain(beside.filter(|it| !is_of_the_system(it)));
        match candidates.chain(["mpiexec".into()]).find_map(|name| find_program(&name)) {
            Some(path) => Self::of_launcher(&Launcher::new(path), true),
            None => Ok(Self { kind: Kind::Unknown, origin: PathBuf::new(), is_guess: true }),
        }
    }

    fn of_launcher(launcher: &Launcher, is_guess: bool) -> Result<Self, String> {
        let tool = |name: &str| launcher.path.canonicalize().unwrap_or_default().with_file_name(name);
        let kind = match launcher.family() {
            Some(Family::OpenMpi) => {
                let component = |line: &str| Some(line.strip_prefix("mca:")?.split_once(":version:")?.0.to_owned());
                let listing = output_of(&tool("ompi_info"), &["--parsable"]);
                let components = listing.map(|listing| listing.lines().filter_map(component).collect());
                Kind::OpenMpi { is_version_4: launcher.version.contains(") 4."), components }
            }
            Some(Family::Mpich) => {
                let description = output_of(&tool("mpichversion"), &[""; 0]).unwrap_or_default();
                let described = description.lines().find_map(|line| line.strip_prefix("MPICH Device:"));
                let configured = || launcher.version.split_once("--with-device=")?.1.split(['\'', ' ', '\n']).next();
                let device = described.or_else(configured).unwrap_or_default().trim().to_owned();
                Kind::Mpich { device, libraries: libraries_of(&tool("mpichversion")) }
            }
            None if launcher.version.is_empty() => {
                return Err(format!("cannot run {} --version", launcher.path.display()));
            }
            None => return Err(format!("{} is neither Open MPI's launcher nor MPICH's", launcher.path.display())),
        };
        Ok(Self { kind, origin: launcher.path.components().collect(), is_guess })
    }

    /// Whether Open MPI may have this component.
    pub fn has_component(&self, name: &str) -> bool {
        !matches!(&self.kind, Kind::OpenMpi { components: Some(all), .. } if !all.iter().any(|it| it == name))
    }

    /// Says why the route is closed, if it is.
    pub fn check(&self, route: Route) -> Result<(), String> {
        let (component, netmod) = if route == Route::Ucx { ("pml:ucx", "ucx") } else { ("mtl:ofi", "ofi") };
        match &self.kind {
            Kind::OpenMpi { .. } if !self.has_component(component) => {
                Err(format!("it was built without the component {}", component.replace(':', "/")))
            }
            // A plain `ch4` has whichever netmod its build has found.
            Kind::Mpich { device, .. } if !["", "ch4"].contains(&device.as_str()) && !device.contains(netmod) => {
                Err(format!("it has the device {device}, and would need ch4:{netmod}"))
            }
            Kind::Mpich { libraries, .. }
                if route == Route::Ucx
                    && library(libraries, "libmpi").is_some()
                    && library(libraries, "libucp").or(library(libraries, "libweftline_ucp")).is_none() =>
            {
                Err("it does not load UCX as a shared library".into())
            }
            Kind::Direct(other) if *other != route => Err(format!("it is linked with {other} alone")),
            _ => Ok(()),
        }
    }
}

/// The system's Python serves whichever MPI the path has.
fn is_of_the_system(launcher: &std::ffi::OsStr) -> bool {
    ["/usr/bin", "/bin"].iter().any(|folder| Path::new(launcher).starts_with(folder))
}
