"""A sandbox's policy revisions, and which one is in force."""

import asyncio
import copy
import hashlib
import itertools
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network

from grpc import StatusCode
from shoreguard.client._proto import openshell_pb2 as pb
from shoreguard.client._proto import sandbox_pb2 as sb

from .events import Events, now_ms
from .rules import require
from .settings import SETTINGS

PRIVATE, PUBLIC = ip_address("10.0.0.1"), ip_address("93.184.216.34")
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
        endpoints=[sb.NetworkEndpoint(host=host, port=port, ports=[port]) for host in hosts],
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


def _overlap(one: sb.NetworkEndpoint, other: sb.NetworkEndpoint) -> bool:
    same_host = fnmatchcase(one.host, other.host) or fnmatchcase(other.host, one.host)
    return same_host and one.port == other.port


def _may_dial(end: sb.NetworkEndpoint, host: str) -> bool:
    address = PRIVATE if host.endswith(".private.test") else PUBLIC
    if end.allowed_ips:
        return any(address in ip_network(each) for each in end.allowed_ips)
    # A name that an operator spelled out is trusted to lead anywhere.
    return address == PUBLIC or (end.host == host and not end.advisor_proposed)


def _endpoints(policy: sb.SandboxPolicy) -> list[sb.NetworkEndpoint]:
    # The proxy cannot tell which program is calling, but a rule for none matches none.
    rules = policy.network_policies.values()
    return [end for each in rules if each.binaries for end in each.endpoints]


class Policies:
    def __init__(
        self, events: Events, first: sb.SandboxPolicy, of_providers: dict[str, sb.NetworkPolicyRule]
    ) -> None:
        self.revisions: dict[int, pb.SandboxPolicyRevision] = {}
        self.active_version = 0
        self._events = events
        self._of_providers = of_providers
        self._load(self._add(first))
        if not SETTINGS.is_at_least(0, 0, 80):
            self.latest.status = pb.POLICY_STATUS_PENDING

    async def poll(self) -> None:
        while True:
            await asyncio.sleep(SETTINGS.poll_secs)
            if self.latest.version != self.active_version:
                self._load(self.latest)

    def effective(self, stored: sb.SandboxPolicy) -> sb.SandboxPolicy:
        policy = copy.deepcopy(stored)
        for name, added in self._of_providers.items() if SETTINGS.providers_v2 else []:
            policy.network_policies[name].CopyFrom(added)
        return policy

    def check(self, policy: sb.SandboxPolicy) -> None:
        """What an operator's update must meet."""
        refused = StatusCode.FAILED_PRECONDITION
        require(not SETTINGS.global_policy, "policy is managed globally", refused)
        ends = _endpoints(self.effective(policy))
        for one, other in itertools.combinations(ends, 2):
            agree = set(one.allowed_ips) == set(other.allowed_ips)
            require(agree or not _overlap(one, other), "ambiguous endpoints", refused)
        bound = [end for each in self._of_providers.values() for end in each.endpoints]
        for end in ends:
            require(end.protocol or not end.deny_rules, "deny_rules require protocol")
            is_typed = all(each.operation_type for each in end.deny_rules)
            require(is_typed or end.protocol != "graphql", "operation_type is required")
        for end in _endpoints(policy) if SETTINGS.is_at_least(0, 0, 110) else []:
            is_credentialed = any(_overlap(end, each) for each in bound)
            require(end.protocol or not is_credentialed, "endpoint is L4-only", refused)
            require(not end.protocol or end.access or end.rules, "protocol needs access or rules")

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
            self._add(policy)
        return self.latest

    def hosts(self) -> list[str]:
        shut = {end.host for end in self._active() if end.deny_rules}
        return sorted({end.host for end in self._active()} - shut)

    def allows(self, host: str, port: int) -> bool:
        ends = [
            end
            for end in self._active()
            if fnmatchcase(host, end.host.lower()) and port in (end.ports or [end.port])
        ]
        is_shut = any(end.deny_rules for end in ends)
        return not is_shut and any(_may_dial(end, host) for end in ends)

    def _active(self) -> list[sb.NetworkEndpoint]:
        return _endpoints(self.effective(self.revisions[self.active_version].policy))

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
