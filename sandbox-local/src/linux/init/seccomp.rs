//! The system calls that nothing in a sandbox may make.

use std::collections::BTreeMap;

use seccompiler::SeccompCmpArgLen::{Dword, Qword};
use seccompiler::SeccompCmpOp::{Eq, Gt, MaskedEq};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule, sock_filter,
};

use crate::linux::Confinement;

const DENIED: [libc::c_long; 7] = [
    // io_uring does its work without passing this filter.
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_pidfd_getfd,
    // The host user's keyring is inherited across every namespace.
    libc::SYS_keyctl,
    libc::SYS_add_key,
    libc::SYS_request_key,
];

/// x32 calls have this bit set, and would match none of the numbers above.
const X32_BIT: u32 = 0x4000_0000;

pub(super) fn apply(confinement: &Confinement) -> Result<(), seccompiler::Error> {
    let first_argument = |test, value| -> Result<_, seccompiler::Error> {
        Ok(vec![SeccompRule::new(vec![SeccompCondition::new(0, Dword, test, value)?])?])
    };
    let mut rules: BTreeMap<_, _> = DENIED.into_iter().map(|call| (call, Vec::new())).collect();
    // A network namespace may not confine vsock, and on WSL2 it reaches Windows.
    rules.insert(libc::SYS_socket, first_argument(Eq, libc::AF_VSOCK as u64)?);
    // Lowering process 1's limits would wedge it.
    rules.insert(libc::SYS_prlimit64, first_argument(Eq, 1)?);
    if confinement.drops_root {
        // Bubblewrap cannot forbid further user namespaces when we map the users ourselves.
        let new_user = libc::CLONE_NEWUSER as u64;
        for call in [libc::SYS_clone, libc::SYS_unshare] {
            rules.insert(call, first_argument(MaskedEq(new_user), new_user)?);
        }
        // No filter can read its flags. On this error, callers go back to `clone`.
        deny([(libc::SYS_clone3, Vec::new())].into(), libc::ENOSYS)?;
    }
    // One such call fills a disk before any watcher can see it.
    let reserves = SeccompCondition::new(1, Dword, MaskedEq(libc::FALLOC_FL_PUNCH_HOLE as u64), 0)?;
    let too_much = SeccompCondition::new(3, Qword, Gt, confinement.allocation)?;
    let rule = SeccompRule::new(vec![reserves, too_much])?;
    deny([(libc::SYS_fallocate, vec![rule])].into(), libc::ENOSPC)?;
    deny(rules, libc::EPERM)
}

fn deny(rules: BTreeMap<i64, Vec<SeccompRule>>, errno: i32) -> Result<(), seccompiler::Error> {
    let deny = SeccompAction::Errno(errno as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, deny.clone(), architecture)?;
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = vec![
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, X32_BIT, 1),
        step(libc::BPF_RET | libc::BPF_K, deny.into(), 0),
    ];
    program.extend(BpfProgram::try_from(filter)?);
    seccompiler::apply_filter(&program)
}
