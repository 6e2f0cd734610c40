"""paramiko's client, going where ssh would go and speaking only what ssh would speak."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from paramiko import (
    AuthenticationException,
    BadAuthenticationType,
    Message,
    MissingHostKeyPolicy,
    PKey,
    SSHClient,
    SSHException,
    Transport,
)
from paramiko.kex_curve25519 import KexCurve25519
from paramiko.ssh_exception import IncompatiblePeer

from provision.transport.link import LINK_ERRORS
from provision.transport.ssh_config import BadConfig, SshConfig
from provision.transport.ssh_identities import Identity
from provision.transport.ssh_keys import CERTIFICATE, PublicKey
from provision.transport.ssh_route import Route
from provision.transport.ssh_trust import Trust, Verdict

# paramiko's kinds of algorithm, and the options that limit them.
_ALGORITHMS = {
    "ciphers": "Ciphers",
    "macs": "MACs",
    "kex": "KexAlgorithms",
    "pubkeys": "PubkeyAcceptedAlgorithms",
}
# paramiko's own wait for a server's first line.
_BANNER_SECONDS = 15
# A proxy has logins of its own to make first.
_PROXY_SECONDS = 30


class _Transport(Transport):
    # paramiko knows this exchange only by its older name, and would always put certificates last.
    _kex_info = {**Transport._kex_info, "curve25519-sha256": KexCurve25519}  # type: ignore[attr-defined]  # noqa: RUF012
    _preferred_kex = ("curve25519-sha256", *Transport._preferred_kex)  # type: ignore[attr-defined]
    # One pass over an upload, where the others take two.
    _preferred_ciphers = sorted(Transport._preferred_ciphers, key=lambda name: "gcm" not in name)  # type: ignore[attr-defined]
    preferred_keys: Sequence[str] = ()
    # The server has ended the connection, and said so.
    was_dismissed = False

    def _parse_disconnect(self, message: Message) -> None:
        self.was_dismissed = True


class _Ask(MissingHostKeyPolicy):
    """The client is given no keys, so paramiko asks this about every host, before any login."""

    def __init__(self, check: Callable[[PublicKey], object]) -> None:
        self._check = check

    def missing_host_key(self, client: SSHClient, hostname: str, key: PKey) -> None:
        self._check(PublicKey(key.public_blob.key_blob if key.public_blob else key.asbytes()))


class Client(SSHClient):
    def __init__(self, config: SshConfig) -> None:
        super().__init__()
        self.config, self.trust = config, Trust(config)
        self._route: Route | None = None

    def open(
        self,
        admit: Callable[[Verdict], object],
        log_in: Callable[[Transport], object] | None,
        timeout: float | None,
        **more: Any,
    ) -> None:
        """`admit` raises to refuse the host. `more` is for paramiko, as is a `log_in` of None."""
        config = self.config
        timeout = config.number("ConnectTimeout") or timeout
        host_keys = self.trust.preferred(_host_key_algorithms(config))
        disabled = _disabled(config)

        def transport(*arguments: Any, **options: Any) -> Transport:
            made = _Transport(*arguments, **options)
            unwanted = (options.get("disabled_algorithms") or {}).get("keys", ())
            made.preferred_keys = [
                name for name in host_keys if name.removesuffix(CERTIFICATE) not in unwanted
            ]
            return made

        def check(shown: PublicKey) -> None:
            verdict = self.trust.judge(shown, route.peer if route else None)
            if verdict.status != "known":
                self.trust.require_plain_key_allowed(verdict.key)
            admit(verdict)

        route = self._route = None if more.get("sock") else Route(config, timeout)
        if route and not route.peer and timeout and not config.number("ConnectTimeout"):
            timeout = max(timeout, _PROXY_SECONDS)
        options: dict[str, Any] = {
            "username": config.user,
            "timeout": timeout,
            "banner_timeout": max(timeout or 0, _BANNER_SECONDS),
            "sock": route and route.socket,
            "compress": config.is_on("Compression"),
            "disabled_algorithms": disabled,
            "transport_factory": transport,
            "auth_strategy": log_in
            and SimpleNamespace(authenticate=lambda transport: log_in(transport)),
        }
        self.set_missing_host_key_policy(_Ask(check))
        try:
            try:
                self.connect(config.hostname, config.port, **(options | more))
            except IncompatiblePeer as error:
                message = f"No algorithm suits both {config.known_as} and your ssh config: {error}"
                fix = "See HostKeyAlgorithms, KexAlgorithms, Ciphers and MACs."
                raise BadConfig(message, fix) from None
            except AuthenticationException:
                raise
            except LINK_ERRORS as error:
                raise (route.explain(error) if route else error) from None
        except BaseException:
            self.close()
            raise
        if (seconds := config.number("ServerAliveInterval")) and (opened := self.get_transport()):
            opened.set_keepalive(seconds)

    def close(self) -> None:
        super().close()
        if self._route:
            self._route.close()


def offer_keys(
    transport: Transport, config: SshConfig, identities: Sequence[Identity]
) -> Identity | None:
    """The identity that logged in, if one did."""
    for identity in () if keys_are_off(config) else identities:
        key: Any = identity
        if not _attempt(transport, partial(transport.auth_publickey, config.user, key)):
            return identity if transport.is_authenticated() else None
    return None


def offer_password(transport: Transport, config: SshConfig, password: str) -> None:
    if transport.is_active():
        _attempt(transport, partial(transport.auth_password, config.user, password))


def _attempt(transport: Transport, log_in: Callable[[], object]) -> bool:
    """Whether another try of the same kind is called for. Raises if the link has died."""
    try:
        log_in()
    except BadAuthenticationType:
        return False
    except (SSHException, EOFError) as error:
        # sshd hangs up after a few wrong keys, which is one more refusal.
        if getattr(transport, "was_dismissed", False):
            return False
        if not transport.is_active() or "timeout" in str(error):
            raise EOFError(f"the link died during the login ({error})") from None
    return not transport.is_authenticated()


def keys_are_off(config: SshConfig) -> str | None:
    """The option that rules out a login by key, if one does."""
    return _ruled_out(config, {"publickey": "PubkeyAuthentication"})


def password_is_off(config: SshConfig) -> str | None:
    ways = {
        "password": "PasswordAuthentication",
        "keyboard-interactive": "KbdInteractiveAuthentication",
    }
    return _ruled_out(config, ways)


def _ruled_out(config: SshConfig, options: dict[str, str]) -> str | None:
    on = [method for method, option in options.items() if config.is_on(option, default=True)]
    if any(config.allows("PreferredAuthentications", method) for method in on):
        return None
    return "PreferredAuthentications" if on else next(iter(options.values()))


def _host_key_algorithms(config: SshConfig) -> list[str]:
    plain: Sequence[str] = Transport._preferred_keys  # type: ignore[attr-defined]
    ours = [*(name + CERTIFICATE for name in plain), *plain]
    listed = config.text("HostKeyAlgorithms")
    usable = [name for name in listed.split(",") if name in ours] if listed else ours
    if not usable:
        raise _none_spoken(config, "HostKeyAlgorithms", plain)
    return usable


def _disabled(config: SshConfig) -> dict[str, list[str]]:
    disabled = {}
    for kind, option in _ALGORITHMS.items():
        ours = getattr(_Transport, f"_preferred_{kind}")
        # paramiko takes a certificate's algorithms from those of plain keys.
        disabled[kind] = [
            name
            for name in ours
            if not (config.allows(option, name) or config.allows(option, name + CERTIFICATE))
        ]
        # Without a key of these types, one in the agent or a password may still log in.
        if len(disabled[kind]) == len(ours) and kind != "pubkeys":
            raise _none_spoken(config, option, ours)
    return disabled


def _none_spoken(config: SshConfig, option: str, ours: Sequence[str]) -> BadConfig:
    message = f"{option} of {config.destination.host} lists nothing that is supported."
    return BadConfig(message, f"Add one of {', '.join(ours[:3])} for this host.")
