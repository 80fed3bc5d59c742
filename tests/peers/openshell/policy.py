"""A sandbox's policy revisions, and which one is in force."""

import asyncio
import copy
import hashlib
from fnmatch import fnmatchcase

from shoreguard.client._proto import openshell_pb2 as pb
from shoreguard.client._proto import sandbox_pb2 as sb

from .events import Events, now_ms
from .rules import require

# Long enough that a caller who does not wait for the load is caught.
LOAD_DELAY = 0.5
CLAUDE = "/usr/local/bin/claude"
BASE_RULES = {
    "claude_code": (
        CLAUDE,
        "api.anthropic.com statsig.anthropic.com platform.claude.com sentry.io"
        " raw.githubusercontent.com",
    ),
    "github_rest_api": (CLAUDE, "api.github.com"),
    "github_git": ("/usr/bin/git", "github.com"),
    "pypi": ("/usr/bin/pip", "pypi.org files.pythonhosted.org"),
}


def rule(name: str, binary: str, hosts: list[str], port: int) -> sb.NetworkPolicyRule:
    return sb.NetworkPolicyRule(
        name=name,
        endpoints=[sb.NetworkEndpoint(host=host, port=port) for host in hosts],
        binaries=[sb.NetworkBinary(path=binary)],
    )


def base_policy() -> sb.SandboxPolicy:
    """As permissive as the community base image's."""
    return sb.SandboxPolicy(
        version=1,
        filesystem=sb.FilesystemPolicy(
            include_workdir=True,
            read_only=["/usr", "/lib", "/proc", "/dev/urandom", "/etc"],
            read_write=["/sandbox", "/tmp", "/dev/null"],
        ),
        landlock=sb.LandlockPolicy(compatibility="best_effort"),
        process=sb.ProcessPolicy(run_as_user="sandbox", run_as_group="sandbox"),
        network_policies={
            name: rule(name, binary, hosts.split(), 443)
            for name, (binary, hosts) in BASE_RULES.items()
        },
    )


class Policies:
    def __init__(self, events: Events, first: sb.SandboxPolicy) -> None:
        self.revisions: dict[int, pb.SandboxPolicyRevision] = {}
        self.active_version = 0
        self._events = events
        self._load(self._add(first))

    @property
    def latest(self) -> pb.SandboxPolicyRevision:
        return self.revisions[len(self.revisions)]

    def draft(self) -> sb.SandboxPolicy:
        """A copy of the latest policy, to edit and submit."""
        return copy.deepcopy(self.latest.policy)

    def submit(self, policy: sb.SandboxPolicy) -> pb.SandboxPolicyRevision:
        for section in ("filesystem", "landlock", "process"):
            same = getattr(policy, section) == getattr(self.latest.policy, section)
            require(same, f"{section} policy cannot be changed on a live sandbox")
        if policy != self.latest.policy:
            asyncio.get_running_loop().call_later(LOAD_DELAY, self._load, self._add(policy))
        return self.latest

    def hosts(self) -> list[str]:
        return sorted({end.host for each in self._active_rules() for end in each.endpoints})

    def allows(self, host: str, port: int) -> bool:
        # The proxy cannot tell which program is calling, but a rule for none matches none.
        return any(
            fnmatchcase(host, end.host.lower()) and port in (end.ports or [end.port])
            for each in self._active_rules()
            if each.binaries
            for end in each.endpoints
        )

    def _active_rules(self) -> list[sb.NetworkPolicyRule]:
        return list(self.revisions[self.active_version].policy.network_policies.values())

    def _add(self, policy: sb.SandboxPolicy) -> pb.SandboxPolicyRevision:
        version = len(self.revisions) + 1
        self.revisions[version] = pb.SandboxPolicyRevision(
            version=version,
            policy_hash=hashlib.sha256(policy.SerializeToString(deterministic=True)).hexdigest(),
            status=pb.POLICY_STATUS_PENDING,
            created_at_ms=now_ms(),
            policy=policy,
        )
        return self.latest

    def _load(self, revision: pb.SandboxPolicyRevision) -> None:
        if self.active_version:
            self.revisions[self.active_version].status = pb.POLICY_STATUS_SUPERSEDED
        revision.status = pb.POLICY_STATUS_LOADED
        revision.loaded_at_ms = now_ms()
        self.active_version = revision.version
        self._events.record("policy", version=revision.version, hosts=self.hosts())
        self._events.log("sandbox", "INFO", f"policy version {revision.version} loaded")
