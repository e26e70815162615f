//! `install`, with which an init container needs no shell to put us into a volume.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use clap::ArgMatches;

use crate::exit::{self, Error, Result};

const NAME: &str = "vllm-ladder";

pub fn run(matches: &ArgMatches) -> Result<u8> {
    let folder = matches.get_one::<PathBuf>("dir").ok_or_else(|| Error::usage("`install` needs a folder"))?;
    let link = folder.join("vllm");
    if link.symlink_metadata().is_ok() && !link.read_link().is_ok_and(|target| target.ends_with(NAME)) {
        let error = Error::usage(format!("{} exists, and is not a link to {NAME}", link.display()));
        return Err(error.hint("choose a folder of its own, and put that first on PATH"));
    }
    copy_and_link(folder, &link).map_err(|error| {
        Error::new(exit::FAILED, format!("cannot install into {}: {error}", folder.display()))
            .hint("the folder must be writable for this user")
    })?;
    super::tell(&format!("installed {}, and linked `vllm` to it", folder.join(NAME).display()));
    Ok(exit::OK)
}

/// A copy that is running, as on a volume that pods share, is replaced and not written into.
fn copy_and_link(folder: &Path, link: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut copy = tempfile::NamedTempFile::new_in(folder)?;
    io::copy(&mut File::open("/proc/self/exe")?, copy.as_file_mut())?;
    copy.as_file().set_permissions(Permissions::from_mode(0o755))?;
    copy.into_temp_path().persist(folder.join(NAME))?;
    if link.is_symlink() && link.read_link()? != Path::new(NAME) {
        fs::remove_file(link)?;
    }
    // Relative, since the volume may be mounted elsewhere in the next container.
    symlink(NAME, link).or_else(|error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
