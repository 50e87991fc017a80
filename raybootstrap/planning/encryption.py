"""Whether Ray's own traffic is encrypted, and what a public network leaves in the open."""

from collections.abc import Iterator
from typing import NamedTuple

from raybootstrap.core.findings import Finding, info, warning
from raybootstrap.core.names import KEY_FILE, RAY_TLS_FILES, RAY_TLS_VARIABLE
from raybootstrap.planning.candidates import Candidate, Site


class Encryption(NamedTuple):
    is_public: bool
    is_wanted: bool
    # Maps each host whose login or `env` turns Ray's TLS on or off to whether it is on.
    of_site: dict[str, bool]

    @classmethod
    def of(cls, site: Site, network: Candidate) -> "Encryption":
        inventory = site.inventory
        values = {host.name: (site.hosts[host.name].env | host.env).get(RAY_TLS_VARIABLE) for host in inventory.hosts}
        of_site = {name: value.lower() in ("1", "true") for name, value in values.items() if value}
        return cls(network.is_public, network.is_public if inventory.encrypt is None else inventory.encrypt, of_site)

    @property
    def is_on(self) -> bool:
        return all(self.of_site.values()) if self.of_site else self.is_wanted

    def variables(self, temp_dir: str) -> dict[str, str]:
        if self.of_site or not self.is_wanted:
            return {}
        return {RAY_TLS_VARIABLE: "1", **dict.fromkeys(RAY_TLS_FILES, f"{temp_dir}/{KEY_FILE}")}

    def findings(self, network: Candidate) -> Iterator[Finding]:
        if self.is_wanted and not self.is_on:
            message = (
                f"Its own {RAY_TLS_VARIABLE} turns Ray's TLS off, so Ray's token and jobs' output travel in clear."
            )
            hosts = [name for name, is_on in self.of_site.items() if not is_on]
            yield warning("ray-unencrypted", hosts, message, f"Unset {RAY_TLS_VARIABLE}, or set `encrypt: false`.")
        if self.is_public:
            what = "NCCL's and gloo's traffic" if self.is_on else "Ray's, NCCL's and gloo's traffic"
            message = f"{network.label} is a public network. {what} crosses it in clear, which includes your gradients."
            yield info("public-network", [], message, "If others can listen there, join the hosts in a VPN.")
