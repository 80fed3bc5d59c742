//! All of the crate's unsafe code: the few calls that have no safe wrapper.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{io, ptr};

use rustix::io::FdFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Skips the caller's own exit handlers.
pub(super) fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Has the command join the cgroups whose member lists are open, and inherit `passed`.
///
/// It ignores the signals that a service manager sends to a whole process tree, since the caller
/// needs the sandbox to wind down.
pub(super) fn prepare(command: &mut Command, cgroups: Vec<OwnedFd>, passed: Vec<OwnedFd>) {
    let prepare = move || {
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
            // SAFETY: `signal` is async-signal-safe, and this installs no handler.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
        cgroups.iter().try_for_each(|members| rustix::io::write(members, b"0").map(drop))?;
        Ok(passed.iter().try_for_each(|fd| rustix::io::fcntl_setfd(fd, FdFlags::empty()))?)
    };
    // SAFETY: the closure only makes system calls. It neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Closes whatever the host process leaked into the sandbox. Call it before opening anything.
pub(super) fn close_inherited_descriptors() -> io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.map(|it| Ok(it?.file_name()));
    let names: Vec<_> = names.collect::<io::Result<_>>()?;
    for fd in names.iter().filter_map(|it| it.to_str()?.parse().ok()).filter(|fd| *fd > 2) {
        // SAFETY: no Rust value owns these. The listing's own is closed, so that one is a no-op.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

/// Undoes the signals that the host process ignored or blocked, which commands would inherit.
pub(super) fn reset_signals() {
    // SAFETY: the process has one thread, and a zeroed set is an empty one.
    unsafe {
        for signal in 1..=libc::SIGRTMAX() {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), ptr::null_mut());
    }
}

pub(super) fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// If not, the executable would run its own `main` in the sandbox.
pub(super) fn is_in_the_executable<T>(entry: &'static T) -> bool {
    // SAFETY: `dladdr` takes any address, and leaves the zeroed description so if it is unknown.
    let object_at = |address| unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut found);
        found.dli_fbase
    };
    // SAFETY: `getauxval` has no preconditions.
    let program_headers = unsafe { libc::getauxval(libc::AT_PHDR) };
    object_at(ptr::from_ref(entry).cast()) == object_at(program_headers as *const c_void)
}

pub(super) fn loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `to` is the vector below.
        let (name, paths) = unsafe { ((*info).dlpi_name, &mut *to.cast::<Vec<PathBuf>>()) };
        // SAFETY: it is checked for null, and lives as long as the object is loaded.
        let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
        paths.push(OsStr::from_bytes(name.unwrap_or_default().to_bytes()).into());
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `visit` takes the pointer as the type it is, and only during this call.
    unsafe { libc::dl_iterate_phdr(Some(visit), ptr::from_mut(&mut paths).cast()) };
    // The first is the executable.
    paths.into_iter().skip(1).filter(|path| path.is_absolute() && path.is_file()).collect()
}
