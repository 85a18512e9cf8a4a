"""Mutual TLS between the services, from a folder laid out as a Kubernetes TLS Secret."""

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
    folder: str
    authority: bytes
    key: bytes
    chain: bytes

    @classmethod
    def find(cls, folder: str | None) -> "Identity | None":
        return cls.read(folder) if folder else None

    @classmethod
    def read(cls, folder: str) -> "Identity":
        authority, key, chain = files = [Path(folder, name) for name in _FILES]
        try:
            contents = [file.read_bytes() for file in files]
            # gRPC would take broken files, and then fail every handshake without a word.
            ssl.create_default_context(cafile=authority).load_cert_chain(chain, key, password=b"")
        except OSError as error:
            problem = f"--tls-dir must hold ca.crt, tls.crt and its tls.key, as PEM with no password: {error}"
            raise StartupError(problem) from error
        return cls(folder, *contents)

    def renewed(self) -> "Identity":
        """What the folder holds now, or this one while that is only half written."""
        try:
            is_same = self[1:] == tuple(Path(self.folder, name).read_bytes() for name in _FILES)
            return self if is_same else self.read(self.folder)
        except (OSError, StartupError) as error:
            log.warning("Keeping the last certificate: %s", error)
            return self

    def for_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.key, self.chain)


def server_credentials(folder: str) -> grpc.ServerCredentials:
    """The files are read again for each new connection, so a renewed certificate needs no restart."""
    identity = Identity.read(folder)

    def configure() -> grpc.ServerCertificateConfiguration:
        nonlocal identity
        identity = identity.renewed()
        return grpc.ssl_server_certificate_configuration([(identity.key, identity.chain)], identity.authority)

    return grpc.dynamic_ssl_server_credentials(configure(), configure, require_client_authentication=True)
