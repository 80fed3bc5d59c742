"""Which gateway the double plays. A test may change any of this."""

from dataclasses import dataclass


@dataclass
class Settings:
    version: str = "0.0.111"
    # What `Health` says instead, as a build from source says 0.0.0.
    reported_version: str = ""
    # The real supervisor takes 10 s for each of these two.
    poll_secs: float = 0.5
    flush_secs: float = 1.5
    global_policy: bool = False
    providers_v2: bool = False

    def is_at_least(self, *version: int) -> bool:
        return tuple(map(int, self.version.split("."))) >= version


SETTINGS = Settings()
