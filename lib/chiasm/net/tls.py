"""Loads the certificates for mutual TLS between the services, from a folder laid out as a Kubernetes TLS Secret."""

import logging
import ssl
from pathlib import Path
from typing import NamedTuple

import grpc

from chiasm.errors import StartupError

log = logging.getLogger(__name__)

PEER_NAME = "chiasm.internal"  # replicas are dialled by address, so all their certificates have this name

_FILES = ("ca.crt", "tls.key", "tls.crt")


class Identity(NamedTuple):
    """The contents of a --tls-dir folder, as PEM."""

    folder: str
    authority: bytes  # ca.crt: the certificate authority that must have signed the peer's certificate
    key: bytes  # tls.key
    chain: bytes  # tls.crt

    @classmethod
    def find(cls, folder: str | None) -> "Identity | None":
        """Reads the folder if one is given. Returns None, which means plain text, if not."""
        return cls.read(folder) if folder else None

    @classmethod
    def read(cls, folder: str) -> "Identity":
        """Reads and validates the three files. Raises StartupError if one is missing or broken."""
        files = [Path(folder, name) for name in _FILES]
        authority, key, chain = files
        try:
            contents = [file.read_bytes() for file in files]
            # gRPC would accept broken files, and then fail every handshake without saying why.
            ssl.create_default_context(cafile=authority).load_cert_chain(chain, key, password=b"")
        except OSError as error:
            problem = f"--tls-dir must hold ca.crt, tls.crt and its tls.key, as PEM with no password: {error}"
            raise StartupError(problem) from error
        return cls(folder, *contents)

    def renewed(self) -> "Identity":
        """Reads the folder again. Returns this identity if the files are unchanged, or broken, as in mid-renewal."""
        try:
            contents = [Path(self.folder, name).read_bytes() for name in _FILES]
            if contents == [self.authority, self.key, self.chain]:
                return self
            return self.read(self.folder)
        except (OSError, StartupError) as error:
            log.warning("The TLS files cannot be reloaded, so the previous certificate stays in use: %s", error)
            return self

    def for_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.key, self.chain)


def server_credentials(folder: str) -> grpc.ServerCredentials:
    """Returns server credentials that require a client certificate.

    The files are read again for each new connection, so a renewed certificate needs no restart.
    """
    identity = Identity.read(folder)

    def configure() -> grpc.ServerCertificateConfiguration:
        nonlocal identity
        identity = identity.renewed()
        return grpc.ssl_server_certificate_configuration([(identity.key, identity.chain)], identity.authority)

    return grpc.dynamic_ssl_server_credentials(configure(), configure, require_client_authentication=True)
