//! The key by which a listener on a socket address admits only the processes of its own user.
//!
//! The key lives in a file that only its owner can read. The first process that needs the file makes it, and a shared
//! home folder carries it to every host. The file appears whole and is never replaced, so ranks that start at the
//! same time on several hosts all read the same key.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::settings::{Setting, Settings};
use crate::{Error, ErrorKind, Result, random};

/// Where the user's key is kept.
pub static KEY_FILE: Setting<PathBuf> = Setting {
    name: "WEFTLINE_KEY_FILE",
    default: "~/.weftline/key",
    help: "The private file with the listener key that `weftline perf --listen` and the C libraries' listeners share \
           with their clients. It is made on first use.",
    parse: |text| Ok(text.into()),
};

/// Whether the key file is used at all.
pub static ADMIT: Setting<Admit> = Setting {
    name: "WEFTLINE_ADMIT",
    default: "user",
    help: "Whom those listeners admit and their clients trust: user (whoever has the key file) or everyone (whoever \
           reaches the port). Both sides must say the same.",
    parse: |text| match text.to_lowercase().as_str() {
        "user" => Ok(Admit::User),
        "everyone" => Ok(Admit::Everyone),
        _ => Err("expected user or everyone".into()),
    },
};

/// The value of [`ADMIT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admit {
    /// Processes that have the same key file.
    User,
    /// All processes that have made the same choice.
    Everyone,
}

/// The key of [`Admit::Everyone`], which is no secret.
const PUBLIC_KEY: &[u8] = b"everyone";
/// Whoever records a call can try keys at leisure, so a short one is refused.
const SHORTEST_KEY: usize = 16;
const LONGEST_FILE: usize = 4096;

/// The key that `settings` choose. It makes the key file if there is none.
pub fn load(settings: &Settings) -> Result<Vec<u8>> {
    if settings.get(&ADMIT)? == Admit::Everyone {
        return Ok(PUBLIC_KEY.to_vec());
    }
    let path = locate(settings)?;
    read_or_create(&path, rustix::process::geteuid().as_raw())
        .map_err(|why| why.restate(ErrorKind::Setting, format!("cannot use the key file {}: {why}", path.display())))
}

/// What to tell a caller that was refused with the key of [`load`]: what to copy or set. It opens no file.
pub fn advice(settings: &Settings) -> String {
    let (admit, key_file) = (ADMIT.name, KEY_FILE.name);
    if matches!(settings.get(&ADMIT), Ok(Admit::Everyone)) {
        return format!(
            "{admit}=everyone is set here: set it for the listener too, or unset it and copy the listener's key file"
        );
    }
    let path = locate(settings).unwrap_or_else(|_| KEY_FILE.default.into());
    format!(
        "copy the listener's key file ({} on its host) to {} with mode 600, or name a copy in {key_file}; \
         to admit anyone who reaches the port, set {admit}=everyone on both sides",
        KEY_FILE.default,
        path.display()
    )
}

/// The key file's path, with the home folder in place of a leading `~`.
fn locate(settings: &Settings) -> Result<PathBuf> {
    let path = settings.get(&KEY_FILE)?;
    let Ok(within_home) = path.strip_prefix("~") else {
        return Ok(path);
    };
    match std::env::home_dir() {
        Some(home) if home.is_absolute() => Ok(home.join(within_home)),
        _ => Err(settings.refuse(&KEY_FILE, format!("this user has no home folder; set HOME, or {}", elsewhere()))),
    }
}

fn elsewhere() -> String {
    format!("set {} to a file of your own, in a folder that every host shares", KEY_FILE.name)
}

fn unusable(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Setting, why)
}

fn read_or_create(path: &Path, user: u32) -> Result<Vec<u8>> {
    // Without O_NONBLOCK, opening a FIFO would wait for a writer.
    let open = || File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = match open() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            // If another process was first, creating fails and its file serves. NFS can also report a failure for a
            // link that it has made.
            let created = create(path);
            open().map_err(|cause| match created {
                Ok(()) => unusable(format!("{cause}; {}", elsewhere())).with_source(cause),
                Err(cause) => unusable(format!("it cannot be made: {cause}; {}", elsewhere())).with_source(cause),
            })?
        }
        opened => opened.map_err(|cause| unusable(format!("{cause}; {}", elsewhere())).with_source(cause))?,
    };
    read(file, path, user)
}

/// Writes a new key under a temporary name with mode 600, and gives it the name `path` unless that is taken.
fn create(path: &Path) -> io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists && !folder.is_dir() => return Err(cause),
        _ => {}
    }
    let line = hex::encode(random::<32>().map_err(io::Error::other)?) + "\n";
    crate::limits::check_file_size(line.len())?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(line.as_bytes())?;
    // The bytes must be at the file server before another host can see the name.
    file.as_file().sync_all()?;
    Ok(file.into_temp_path().persist_noclobber(path)?)
}

fn read(file: File, path: &Path, user: u32) -> Result<Vec<u8>> {
    const REPLACE: &str = "copy it again from the other host, or remove it to have a new key made";
    let unreadable = |cause: io::Error| unusable(cause.to_string()).with_source(cause);
    let metadata = file.metadata().map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(unusable(format!("it is not a regular file; {}", elsewhere())));
    }
    if metadata.uid() != user {
        return Err(unusable(format!(
            "it belongs to user {}, and this is user {user}; {}",
            metadata.uid(),
            elsewhere()
        )));
    }
    if metadata.mode() & 0o066 != 0 {
        return Err(unusable(format!(
            "other users can read or change it (mode {:o}); run `chmod 600 {}`, or remove it to have a new key made",
            metadata.mode() & 0o777,
            path.display()
        )));
    }
    let mut bytes = Vec::new();
    file.take(LONGEST_FILE as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() > LONGEST_FILE {
        return Err(unusable(format!("it has over {LONGEST_FILE} bytes, and so is no key; {}", elsewhere())));
    }
    let key = without_byte_order_mark(&bytes).trim_ascii().to_vec();
    match key.len() {
        0 => Err(unusable(format!("it is empty; {REPLACE}"))),
        len @ ..SHORTEST_KEY => Err(unusable(format!("its key has {len} bytes, and needs {SHORTEST_KEY}; {REPLACE}"))),
        _ => Ok(key),
    }
}

/// Undoes what an editor or a Windows shell does to a copy: a byte order mark, and UTF-16 after it.
fn without_byte_order_mark(bytes: &[u8]) -> Vec<u8> {
    let from_utf16 = |text: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = text.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map_or_else(|_| bytes.to_vec(), String::into_bytes)
    };
    match bytes {
        [0xef, 0xbb, 0xbf, text @ ..] => text.to_vec(),
        [0xff, 0xfe, text @ ..] => from_utf16(text, u16::from_le_bytes),
        [0xfe, 0xff, text @ ..] => from_utf16(text, u16::from_be_bytes),
        _ => bytes.to_vec(),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Barrier;

    use super::*;

    const KEY: &str = "00112233445566778899aabbccddeeff";

    fn naming(path: &Path) -> Settings {
        let mut settings = Settings::default();
        settings.set(KEY_FILE.name, path.to_str().unwrap());
        settings
    }

    fn save(path: &Path, bytes: &[u8], mode: u32) {
        fs::write(path, bytes).unwrap();
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }

    #[test]
    fn ranks_that_start_together_make_one_private_key() {
        let home = tempfile::tempdir().unwrap();
        let mut seen = Vec::new();
        for user in ["ann", "bob", "eve"] {
            let folder = home.path().join(user);
            let (settings, start) = (naming(&folder.join("key")), Barrier::new(32));
            let rank = || {
                start.wait();
                load(&settings).unwrap()
            };
            let keys: Vec<_> = std::thread::scope(|scope| {
                let ranks: Vec<_> = (0..32).map(|_| scope.spawn(rank)).collect();
                ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
            });
            assert!(keys.iter().all(|key| *key == keys[0] && key.len() == 64));
            let modes: Vec<_> =
                fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap().mode() & 0o777).collect();
            assert_eq!(modes, [0o600]);
            assert_eq!(folder.metadata().unwrap().mode() & 0o777, 0o700);
            assert!(!seen.contains(&keys[0]));
            seen.push(keys[0].clone());
        }
    }

    #[test]
    fn a_copy_is_the_same_key_however_it_was_saved() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let marked = format!("\u{feff}{KEY}\r\n");
        for copy in [
            KEY.into(),
            format!("{KEY}\n").into_bytes(),
            format!("\n {KEY} \r\n\r\n").into_bytes(),
            marked.clone().into_bytes(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ] {
            save(&path, &copy, 0o600);
            assert_eq!(load(&naming(&path)).unwrap(), KEY.as_bytes(), "{copy:?}");
        }
    }

    #[test]
    fn a_file_that_is_no_private_key_is_refused_with_the_cure_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        for (text, mode, cause, cure) in [
            ("\n", 0o600, "it is empty", "remove it"),
            ("abc", 0o600, "has 3 bytes", "copy it again"),
            (&"k".repeat(5000), 0o600, "over 4096 bytes", KEY_FILE.name),
            (KEY, 0o644, "mode 644", "chmod 600"),
            (KEY, 0o620, "mode 620", "chmod 600"),
        ] {
            save(&path, text.as_bytes(), mode);
            let message = load(&naming(&path)).unwrap_err().to_string();
            assert!([cause, cure, path.to_str().unwrap()].iter().all(|part| message.contains(part)), "{message}");
            assert_eq!(fs::read_to_string(&path).unwrap(), text);
        }
        save(&path, KEY.as_bytes(), 0o600);
        let another_user = path.metadata().unwrap().uid() + 1;
        assert!(read_or_create(&path, another_user).unwrap_err().to_string().contains("it belongs to user"));
    }

    #[test]
    fn a_place_that_cannot_hold_a_key_is_refused_with_the_cure() {
        let folder = tempfile::tempdir().unwrap();
        let (fifo, dangling) = (folder.path().join("fifo"), folder.path().join("dangling"));
        rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
        std::os::unix::fs::symlink("nowhere", &dangling).unwrap();
        for path in [folder.path(), &fifo, &dangling, &folder.path().join("no-home/.weftline/key")] {
            let message = load(&naming(path)).unwrap_err().to_string();
            assert!(message.contains("set WEFTLINE_KEY_FILE"), "{message}");
        }
    }

    #[test]
    fn admitting_everyone_needs_no_file() {
        let folder = tempfile::tempdir().unwrap();
        let keys = ["ann", "bob"].map(|user| {
            let mut settings = naming(&folder.path().join(user));
            settings.set(ADMIT.name, "Everyone");
            load(&settings).unwrap()
        });
        assert_eq!(keys[0], keys[1]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
