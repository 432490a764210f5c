//! `exec` and `env`, in an installation of their own, with scripts that stand for each MPI's programs.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

const OPEN_MPI: &str = "mpirun (Open MPI) 5.0.1";
const HYDRA: &str = "HYDRA build details:";

struct Site {
    root: tempfile::TempDir,
    prefix: PathBuf,
}

impl Site {
    /// `version` is what its launcher says of itself, and `built` what its `ompi_info` or `mpichversion` prints.
    fn new(prefix: &str, version: &str, built: &str) -> Self {
        let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let site = Self { prefix: root.path().join(prefix), root };
        for folder in [site.prefix.join("bin"), site.prefix.join("lib/weftline"), site.root.path().join("mpi")] {
            std::fs::create_dir_all(folder).unwrap();
        }
        std::fs::hard_link(env!("CARGO_BIN_EXE_weftline"), site.prefix.join("bin/weftline")).unwrap();
        for library in ["ucp", "fi"] {
            std::fs::write(site.prefix.join(format!("lib/weftline/libweftline_{library}.so")), "").unwrap();
        }
        let launcher = format!("[ \"$1\" = --version ] && echo '{version}' && exit; echo \"words: $*\"; env; exit 7");
        let tool = format!("echo '{built}'");
        for (name, text) in [("mpiexec", &launcher), ("ompi_info", &tool), ("mpichversion", &tool)] {
            // A file that this process had open for writing could be busy in another test's child.
            let path = site.root.path().join("mpi").join(name);
            let mut write = Command::new("sh");
            write.args(["-c", "printf '#!/bin/sh\\n%s\\n' \"$1\" >\"$0\""]).arg(&path).arg(text);
            assert!(write.status().unwrap().success());
            std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
        }
        site
    }

    /// Runs a line of shell. Returns its status, and all that it has printed.
    fn run(&self, line: &str) -> (i32, String) {
        let path = format!("{}/bin:{}/mpi:/usr/bin:/bin", self.prefix.display(), self.root.path().display());
        let output = Command::new("sh").args(["-c", line]).env_clear().env("PATH", path).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    #[track_caller]
    fn expect(&self, line: &str, status: i32, texts: &[&str]) {
        let (actual, printed) = self.run(line);
        let holds = |text: &&str| text.strip_prefix('!').map_or(printed.contains(text), |text| !printed.contains(text));
        assert!(actual == status && texts.iter().all(holds), "{line} has ended with {actual}:\n{printed}");
    }
}

const BOTH: &str = "mca:pml:ucx:version:1\nmca:osc:ucx:version:1\nmca:mtl:ofi:version:1";

#[test]
fn open_mpi_gets_the_best_route_that_it_has_on_every_host() {
    let site = Site::new("prefix", OPEN_MPI, BOTH);
    let forwarded = "-x LD_PRELOAD -x UCX_ADDRESS_DEBUG_INFO -x WEFTLINE_LOG";
    let words = format!("words: {forwarded} -n 1 a : {forwarded} -n 2 b\n");
    let preload = format!("LD_PRELOAD={}/lib/weftline/libweftline_ucp.so:libm.so.6\n", site.prefix.display());
    let line = "LD_PRELOAD=libm.so.6 WEFTLINE_LOG=info weftline exec -- mpiexec -n 1 a : -n 2 b";
    site.expect(line, 7, &[&words, &preload, "OMPI_MCA_pml=ucx\n", "!MPIR_CVAR"]);
    site.expect("weftline exec --via libfabric mpiexec a", 7, &["-x FI_PROVIDER ", "OMPI_MCA_pml=cm\n", "!LD_PRELOAD"]);
    site.expect("OMPI_MCA_mca_base_env_list=A=1 weftline exec mpiexec a", 7, &["words: a\n", "list=A=1;LD_PRELOAD;"]);
    site.expect("weftline exec -- timeout 60 mpiexec a", 7, &["words: -x LD_PRELOAD"]);
    Site::new("prefix", OPEN_MPI, "mca:mtl:ofi:version:1").expect("weftline exec mpiexec a", 7, &["OMPI_MCA_pml=cm\n"]);
}

#[test]
fn mpich_says_what_it_keeps_to_itself() {
    let site = Site::new("prefix", HYDRA, "MPICH Device: ch4:ucx ofi");
    site.expect("weftline exec mpiexec a", 7, &["-genv MPIR_CVAR_CH4_NETMOD ucx", "within a host", "!OMPI_"]);
    site.expect("MPIR_CVAR_NOLOCAL=1 weftline exec mpiexec a", 7, &["!within a host"]);
    site.expect("MPICH_CH4_NETMOD=ofi weftline exec mpiexec a", 7, &["FI_PROVIDER=weftline\n", "!LD_PRELOAD"]);
}

#[test]
fn a_job_that_would_run_on_something_else_is_refused_with_the_reason() {
    let site = Site::new("prefix", OPEN_MPI, BOTH);
    site.expect("OMPI_MCA_pml=ob1 weftline exec mpiexec a", 2, &["OMPI_MCA_pml=ob1, where it needs ucx", "!words"]);
    site.expect("weftline exec -- mpiexec --mca pml ob1 a", 2, &["OMPI_MCA_pml=ob1"]);
    site.expect("weftline exec --via ucx -- mpiexec -x LD_PRELOAD=other.so a", 2, &["LD_PRELOAD=other.so"]);
    site.expect("weftline exec -- srun --export=NONE a", 2, &["--export=NONE"]);
    site.expect(
        "OMPI_MCA_pml=ob1 weftline exec --force mpiexec a",
        7,
        &["may not run on weftline", "OMPI_MCA_pml=ob1\n"],
    );
    site.expect("weftline exec no-such-program", 127, &["cannot run no-such-program"]);
    std::fs::remove_dir_all(site.prefix.join("lib")).unwrap();
    site.expect("weftline exec mpiexec a", 2, &["libweftline_ucp.so is in neither", "make install"]);
    Site::new("prefix", OPEN_MPI, "").expect("weftline exec mpiexec a", 2, &["pml/ucx", "mtl/ofi"]);
    Site::new("prefix", HYDRA, "MPICH Device: ch3:nemesis").expect("weftline exec mpiexec a", 2, &["ch3:nemesis"]);
    Site::new("prefix", "Another MPI", "").expect("weftline exec mpiexec a", 2, &["neither Open MPI's"]);
}

#[test]
fn env_gives_a_script_the_same_variables_from_any_prefix_and_only_once() {
    let site = Site::new("it's $HOME", OPEN_MPI, BOTH);
    let folder = format!("LD_LIBRARY_PATH={}/lib/weftline\n", site.prefix.display());
    let list = "OMPI_MCA_mca_base_env_list=LD_LIBRARY_PATH;LD_PRELOAD;MPIR_CVAR_CH4_NETMOD;UCX_ADDRESS_DEBUG_INFO\n";
    let expected = [&folder, "LD_PRELOAD=libweftline_ucp.so\n", "OMPI_MCA_pml=ucx\n", list];
    site.expect("eval \"$(weftline env)\"; eval \"$(weftline env)\"; mpiexec a", 7, &expected);
    site.expect("weftline exec -- sh -c 'mpiexec a'", 7, &expected);
}

#[test]
fn the_version_names_the_transports() {
    Site::new("prefix", "", "").expect("weftline --version", 0, &["\ntransports: shm, ", "tcp\n"]);
}
