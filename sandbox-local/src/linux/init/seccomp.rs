//! The system calls that nothing in a sandbox may make.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, SeccompCondition,
    SeccompFilter, SeccompRule, sock_filter,
};

const DENIED: [libc::c_long; 10] = [
    // io_uring does its work without passing this filter.
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    // The host user's keyring is inherited across every namespace.
    libc::SYS_keyctl,
    libc::SYS_add_key,
    libc::SYS_request_key,
];

/// x32 calls have this bit set, and would match none of the numbers above.
const X32_BIT: u32 = 0x4000_0000;

pub(super) fn apply() -> Result<(), seccompiler::Error> {
    let first_argument_is = |value| -> Result<_, seccompiler::Error> {
        Ok(vec![SeccompRule::new(vec![SeccompCondition::new(0, Dword, Eq, value)?])?])
    };
    let mut rules: BTreeMap<_, _> = DENIED.into_iter().map(|call| (call, Vec::new())).collect();
    // A network namespace may not confine vsock, and on WSL2 it reaches Windows.
    rules.insert(libc::SYS_socket, first_argument_is(libc::AF_VSOCK as u64)?);
    // Lowering process 1's limits would wedge it.
    rules.insert(libc::SYS_prlimit64, first_argument_is(1)?);

    let deny = SeccompAction::Errno(libc::EPERM as u32);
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
