"""Makes the keys for TLS between hosts. A key is one PEM text: the private key, a certificate, and its issuer's."""

import datetime
import ipaddress
from collections.abc import Sequence

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

# Hosts' clocks may be wrong by any amount, and a cluster may run for years.
VALID_FROM, VALID_UNTIL = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)
ISSUER, MEMBER = "raybootstrap cluster", "raybootstrap host"


def new_key() -> str:
    return _with_certificates(ec.generate_private_key(ec.SECP256R1()))


def derived_key(secret: str) -> str:
    """Returns a key that fits any other made from the same secret."""
    # One byte short of the curve's size, so that every value is a valid key.
    seed = HKDF(hashes.SHA256(), 31, None, b"raybootstrap").derive(secret.encode())
    return _with_certificates(ec.derive_private_key(1 + int.from_bytes(seed, "big"), ec.SECP256R1()))


def for_host(key: str, address: str) -> str:
    """Returns the same key with a certificate that names the host's address, which Ray's TLS asks for."""
    private = serialization.load_pem_private_key(key.encode(), None)
    assert isinstance(private, ec.EllipticCurvePrivateKey)
    return _with_certificates(private, [address])


def _with_certificates(private: ec.EllipticCurvePrivateKey, addresses: Sequence[str] = ()) -> str:
    names = [x509.IPAddress(ipaddress.ip_address(address)) for address in {*addresses, "127.0.0.1"}]
    member = _certificate(private, MEMBER, x509.SubjectAlternativeName([*names, x509.DNSName("localhost")]))
    issuer = _certificate(private, ISSUER, x509.BasicConstraints(ca=True, path_length=0))
    secret = private.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return (secret + member + issuer).decode()


def _certificate(private: ec.EllipticCurvePrivateKey, subject: str, extension: x509.ExtensionType) -> bytes:
    builder = x509.CertificateBuilder(
        issuer_name=_name(ISSUER),
        subject_name=_name(subject),
        public_key=private.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=VALID_FROM,
        not_valid_after=VALID_UNTIL,
    )
    signed = builder.add_extension(extension, critical=subject == ISSUER).sign(private, hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.PEM)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
