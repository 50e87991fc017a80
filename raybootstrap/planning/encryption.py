"""Whether Ray's own traffic is encrypted, and what a public network leaves in the open."""

from collections.abc import Iterator
from typing import NamedTuple

from raybootstrap.core.findings import Finding, error, info, warning
from raybootstrap.core.host_ranges import fold
from raybootstrap.core.names import KEY_FILE, RAY_TLS_FILES, RAY_TLS_VARIABLE
from raybootstrap.planning.candidates import Candidate, Site


class Encryption(NamedTuple):
    is_public: bool
    is_wanted: bool
    # Maps each host to whether its login or `env` turns Ray's TLS on. Empty if no host has such a setting.
    of_site: dict[str, bool]

    @classmethod
    def of(cls, site: Site, network: Candidate) -> "Encryption":
        inventory = site.inventory
        values = {host.name: (site.hosts[host.name].env | host.env).get(RAY_TLS_VARIABLE) for host in inventory.hosts}
        is_set = any(values.values()) or any(RAY_TLS_VARIABLE in host.env for host in inventory.hosts)
        of_site = {name: (value or "").lower() in ("1", "true") for name, value in values.items() if is_set}
        return cls(network.is_public, network.is_public if inventory.encrypt is None else inventory.encrypt, of_site)

    @property
    def is_on(self) -> bool:
        return all(self.of_site.values()) if self.of_site else self.is_wanted

    def variables(self, temp_dir: str) -> dict[str, str]:
        if self.of_site or not self.is_wanted:
            return {}
        return {RAY_TLS_VARIABLE: "1", **dict.fromkeys(RAY_TLS_FILES, f"{temp_dir}/{KEY_FILE}")}

    def findings(self, network: Candidate) -> Iterator[Finding]:
        with_tls = [name for name, is_on in self.of_site.items() if is_on]
        without = [name for name, is_on in self.of_site.items() if not is_on]
        if with_tls and without:
            message = f"{RAY_TLS_VARIABLE} turns Ray's TLS on for {fold(with_tls)} but not here, so they can't connect."
            yield error("ray-tls-mismatch", without, message, "Set it alike on every host, or on none.")
        elif self.is_wanted and without:
            message = f"A host's own {RAY_TLS_VARIABLE} turns TLS off, so Ray's token and jobs' output travel in clear."
            remedy = f"Unset {RAY_TLS_VARIABLE} on every host, or set `encrypt: false`."
            yield warning("ray-unencrypted", without, message, remedy)
        if self.is_public:
            what = "NCCL's and gloo's traffic" if self.is_on else "Ray's, NCCL's and gloo's traffic"
            message = f"{network.label} is a public network. {what} crosses it in clear, which includes your gradients."
            yield info("public-network", [], message, "If others can listen there, join the hosts in a VPN.")
