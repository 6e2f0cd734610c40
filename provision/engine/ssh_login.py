"""pyinfra's SSH connector, logging in as ssh would. Its commands and uploads stay its own."""

import logging
import random
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gevent import get_hub
from gevent.lock import Semaphore
from gevent.socket import wait_read
from paramiko import AuthenticationException, PKey, Transport
from paramiko.agent import AgentRequestHandler
from pyinfra.api import Host
from pyinfra.api.exceptions import ConnectError, PyinfraError
from pyinfra.connectors.ssh import SSHConnector
from pyinfra.connectors.ssh_util import get_private_key

from provision.findings import Failure, Finding
from provision.secrets import printable
from provision.transport.link import LINK_ERRORS
from provision.transport.ssh_client import Client, keys_are_off, offer_keys, offer_password
from provision.transport.ssh_config import Destination, SshConfig, resolve, strictness_is_unset
from provision.transport.ssh_identities import Keyring
from provision.transport.ssh_trust import Verdict

# With one of these in ssh_paramiko_connect_kwargs, the login is paramiko's own.
_PARAMIKO_LOGIN = {"pkey", "key_filename", "auth_strategy", "gss_auth", "gss_kex"}
_FIRST_KEY = "provision_first_host_key"
_REFUSAL = "provision_refusal"
_TERMINAL = Semaphore()


def install() -> None:
    SSHConnector.connect = _connect
    # What paramiko would print of a failed login, tracebacks too, reaches the user as findings.
    logging.getLogger("paramiko").addHandler(logging.NullHandler())


def refusal(host: Host) -> Failure | None:
    """Why a login that pyinfra's command line began was refused, if it was."""
    failure: Failure | None = host.connector_data.get(_REFUSAL)
    return failure


def _connect(connector: SSHConnector) -> None:
    """pyinfra heeds only a ConnectError, so ours has the Failure or the link's error as cause."""
    data, tries = connector.data, 0
    # gevent would do so only after the first posix_spawn, and miss a child that has ended by then.
    get_hub().loop.install_sigchld()
    while True:
        try:
            connector.client = _Login(connector.host, data).open()
            return
        except Failure as failure:
            connector.host.connector_data[_REFUSAL] = failure
            said = (f"{finding.message} {finding.fix}" for finding in failure.findings)
            raise ConnectError(printable(" ".join(said))) from failure
        except LINK_ERRORS as error:
            if (tries := tries + 1) > data["ssh_connect_retries"]:
                reason = str(error) or "the link was closed"
                raise ConnectError(printable(f"Could not connect ({reason})")) from error
        delays = data["ssh_connect_retry_min_delay"], data["ssh_connect_retry_max_delay"]
        time.sleep(random.uniform(*delays))


def _destination(host: Host, data: Mapping[str, Any]) -> Destination:
    """The host's data, as ssh's command line."""
    more = data["ssh_paramiko_connect_kwargs"] or {}
    options = []
    # Not from `data`, where pyinfra's default looks like the user's choice.
    if strictness := host.data.get("ssh_strict_host_key_checking"):
        options.append(f"StrictHostKeyChecking={strictness}")
    if not more.get("allow_agent", data["ssh_allow_agent"]):
        options.append("IdentityAgent=none")
    if data["ssh_key"] or not more.get("look_for_keys", data["ssh_look_for_keys"]):
        options.append("IdentityFile=none")  # as with -i, the default files are left out
    config_file = data["ssh_config_file"]
    return Destination(
        data["ssh_hostname"] or host.name,
        more.get("username") or data["ssh_user"],
        int(more.get("port") or data["ssh_port"] or 0),
        config_file and str(Path(config_file).expanduser()),
        data["ssh_known_hosts_file"],
        tuple(options),
    )


class _Login:
    def __init__(self, host: Host, data: dict[str, Any]) -> None:
        self._host, self._data = host, data
        self._more = dict(data["ssh_paramiko_connect_kwargs"] or {})
        self._password = self._more.get("password") or data["ssh_password"]
        self._config: SshConfig = resolve(_destination(host, data))
        self._client = Client(self._config)
        self._key_trouble: list[str] = []
        # pyinfra passes this on to the ssh of its rsync operation.
        data["ssh_strict_host_key_checking"] = self._config.strictness

    def open(self) -> Client:
        more, data = self._more, self._data
        more.pop("port", None)
        timeout = more.pop("timeout", self._host.state.config.CONNECT_TIMEOUT)
        given = self._given_key()
        keyring = Keyring(self._config, given, data["ssh_key_password"] or self._password)
        try:
            if _PARAMIKO_LOGIN & more.keys():
                own = {"password": self._password, "pkey": next(iter(given.values()), None)}
                self._client.open(self._admit, None, timeout, **(own | more))
            else:
                self._client.open(self._admit, lambda t: self._log_in(t, keyring), timeout, **more)
        except AuthenticationException as error:
            raise self._refused(keyring, [str(error)]) from None
        finally:
            keyring.close()
        if data["ssh_forward_agent"] and (transport := self._client.get_transport()):
            AgentRequestHandler(transport.open_session())
        return self._client

    def _given_key(self) -> dict[Path, PKey | None]:
        if not (name := self._data["ssh_key"]):
            return {}
        state, key = self._host.state, None
        try:
            key = get_private_key(state, name, self._data["ssh_key_password"])
        except (PyinfraError, ValueError, EOFError) as error:
            self._key_trouble.append(f"ssh_key: {error}")  # the agent may hold it
        return {Path(state.cwd or "", Path(name).expanduser()): key}

    def _admit(self, verdict: Verdict) -> None:
        name, key = self._host.name, verdict.key
        # With nowhere to record a new key, the one that began the run still holds for the rest.
        first = self._host.connector_data.get(_FIRST_KEY)
        if verdict.status == "changed" or (verdict.status == "new" and first not in (None, key)):
            raise self._changed(verdict)
        if verdict.status == "known" or first:
            return
        if reason := self._why_not_new(verdict):
            message = (
                f"The host key of {name}, {key.fingerprint}, is not known, and {reason}; "
                "nothing was sent to it."
            )
            fix = f"If it is right, run provision bootstrap --host-key {key.fingerprint} for it."
            raise Failure(Finding("login-refused", message, fix))
        try:
            outcome = f"recorded in {self._client.trust.record(key)}"
        except OSError as error:
            outcome = f"accepted, but cannot be recorded: {error}"
        self._host.connector_data[_FIRST_KEY] = key
        _say(f"{name}: its host key, {key.fingerprint}, is new, and was {outcome}\n")

    def _why_not_new(self, verdict: Verdict) -> str | None:
        """None if a key that is seen for the first time may be accepted."""
        config = self._config
        if config.strictness in ("no", "accept-new"):
            return None
        reason = f"StrictHostKeyChecking is {config.strictness}"
        if verdict.detail:
            reason = f"{verdict.detail}, and {reason}"
        if config.strictness == "yes":
            return reason
        if config.is_on("BatchMode"):
            return f"{reason}, with BatchMode on"
        # The one difference from ssh: where nothing is configured, pyinfra's default holds.
        if not verdict.detail and strictness_is_unset(config):
            return None
        if not (sys.stdin and sys.stdin.isatty()):
            return f"{reason}, with no terminal on which to ask"
        with _TERMINAL:
            _say(f"Trust {verdict.key.fingerprint} as the host key of {self._host.name}? [y/N] ")
            wait_read(sys.stdin.fileno())  # so that the other devices' links stay alive
            answer = sys.stdin.readline()
        return None if answer.strip().lower() in ("y", "yes") else "the answer was no"

    def _changed(self, verdict: Verdict) -> Failure:
        known = f"the known one ({verdict.detail})" if verdict.status == "changed" else "as before"
        message = f"The host key of {self._host.name} is not {known}; nothing was sent to it."
        fix = "If the device was reflashed, run provision bootstrap --reflashed for it."
        if self._config.strictness == "no":
            # ssh would go on, with passwords turned off. We have sudo's to send.
            fix += " StrictHostKeyChecking no does not cover a key that has changed."
        return Failure(Finding("host-key-changed", message, fix))

    def _log_in(self, transport: Transport, keyring: Keyring) -> None:
        if not offer_keys(transport, self._config, keyring.identities) and self._password:
            offer_password(transport, self._config, self._password)
        if not transport.is_authenticated():
            hung_up = "it stopped the tries, which IdentitiesOnly can spare"
            raise self._refused(keyring, [] if transport.is_active() else [hung_up])

    def _refused(self, keyring: Keyring, notes: list[str]) -> Failure:
        config = self._config
        notes = [*notes, *self._key_trouble]
        notes += [f"the IdentityFile {path} needs ssh-add" for path in keyring.locked]
        if option := keys_are_off(config):
            notes.append(f"{option} rules out keys")
        if config.text("PKCS11Provider"):
            notes.append("PKCS11Provider is not supported, but `ssh-add -s` is")
        # Debian turns GSSAPIAuthentication on for everyone, so it tells nothing by itself.
        prefers_kerberos = "gssapi" in (config.text("PreferredAuthentications") or "")
        if prefers_kerberos or config.is_on("HostbasedAuthentication"):
            notes.append("GSSAPIAuthentication and HostbasedAuthentication are not supported")
        tried = f"keys at hand: {len(keyring.identities)}" + ", and a password" * bool(
            self._password
        )
        message = f"Cannot log in as {config.user}: {'; '.join([tried, *notes])}."
        fix = (
            "Give the key with ssh-add, ~/.ssh/config or the host data ssh_key, and check the "
            "user. For a new device, run provision bootstrap."
        )
        return Failure(Finding("login-refused", message, fix))


def _say(text: str) -> None:
    print(printable(text), end="", file=sys.stderr, flush=True)
