//! A container cannot start again once a file that it mounts is gone, and updates remove old
//! versions of a program. So it mounts a link, which can be turned to the new one.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use sandlease_sandbox_core::random_id;

/// Replaces each program's path with a link in `folder`, and fixes the links that lead nowhere.
pub(crate) fn link(folder: &Path, programs: &mut [(String, PathBuf)]) -> io::Result<()> {
    let folder = &std::path::absolute(folder)?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    for entry in fs::read_dir(folder)? {
        let link = entry?.path();
        if let Some((_, name)) = link.file_name().and_then(|it| it.to_str()?.split_once('.'))
            && !link.is_file()
        {
            let program = programs.iter().find(|(known, _)| known == name);
            point(&link, program.map_or(Path::new("/dev/null"), |(_, path)| path))?;
        }
    }
    for (name, program) in programs {
        let mut hash = DefaultHasher::new();
        program.hash(&mut hash);
        let link = folder.join(format!("{:x}.{name}", hash.finish()));
        point(&link, &std::path::absolute(&program)?)?;
        *program = link;
    }
    Ok(())
}

/// In one step, as other processes may be starting containers.
fn point(link: &Path, program: &Path) -> io::Result<()> {
    if fs::read_link(link).is_ok_and(|known| known == program) {
        return Ok(());
    }
    let new = link.with_file_name(random_id().map_err(io::Error::other)?);
    symlink(program, &new)?;
    fs::rename(new, link)
}
