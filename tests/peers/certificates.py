"""A throwaway authority for the doubles that speak TLS."""

import ssl
import subprocess
from pathlib import Path


def make_certificates(folder: Path, names: list[str]) -> ssl.SSLContext:
    """Writes `ca.pem`, and returns a context with its certificate for loopback and `names`."""

    def issue(name: str, subject: str, extensions: list[str], *signer: str) -> None:
        command = ["openssl", "req", "-config", "/dev/null", "-x509", "-nodes", "-days", "2"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-subj", subject]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem", *signer]
        command += [word for extension in extensions for word in ("-addext", extension)]
        subprocess.run(command, cwd=folder, check=True, stdin=subprocess.DEVNULL)

    authority = ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"]
    issue("ca", "/CN=Test CA", [*authority, "subjectKeyIdentifier=hash"])
    hosts = ",".join(f"DNS:{name}" for name in ["localhost", *names])
    leaf = [f"subjectAltName={hosts},IP:127.0.0.1", "extendedKeyUsage=serverAuth"]
    leaf += ["basicConstraints=CA:FALSE", "authorityKeyIdentifier=keyid"]
    issue("server", "/CN=localhost", leaf, "-CA", "ca.pem", "-CAkey", "ca.key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return context
