"""The certificate of both client ports, which follows its files."""

import logging
import ssl
from pathlib import Path

import grpc

from tailcut.core.errors import InputError

log = logging.getLogger(__name__)


class Tls:
    """One certificate and its key."""

    def __init__(self, folder: Path) -> None:
        self._files = folder / "tls.crt", folder / "tls.key"
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._pair = b"", b""
        self._failing = False
        self._load()

    def _load(self) -> None:
        try:
            certificate, key = (file.read_bytes() for file in self._files)
            if (key, certificate) != self._pair or not key:
                # On a spare context first: half a pair would break the one in use.
                for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.context):
                    context.load_cert_chain(*self._files, password="")
                self._pair = key, certificate
        except OSError as error:
            names = " and ".join(map(str, self._files))
            raise InputError(f"{names} are not a PEM certificate and its key: {error.strerror}") from None

    def reload(self) -> None:
        try:
            self._load()
            self._failing = False
        except InputError as error:
            if not self._failing:
                log.error("the certificate is unchanged: %s", error)
            self._failing = True

    def for_grpc(self) -> grpc.ServerCredentials:
        def current() -> grpc.ServerCertificateConfiguration:
            return grpc.ssl_server_certificate_configuration([self._pair])

        return grpc.dynamic_ssl_server_credentials(current(), current)
