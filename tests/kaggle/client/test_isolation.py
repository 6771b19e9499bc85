"""No test can reach Kaggle."""

import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest

from tests.kaggle.server import guard_network


def test_the_guard_stops_every_address_but_loopback_before_connecting(monkeypatch):
    connect, resolve = Mock(), Mock()
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, connect)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    guard_network(monkeypatch)
    for host in ("host.invalid", "192.0.2.1", "2001:db8::1"):
        for attempt in (socket.socket.connect, socket.socket.connect_ex):
            with pytest.raises(pytest.fail.Exception, match="tried to reach"):
                attempt(Mock(), (host, 443))
        with pytest.raises(pytest.fail.Exception, match="tried to reach"):
            socket.getaddrinfo(host, 443)
    assert not connect.called and not resolve.called
    socket.socket.connect(Mock(), ("127.0.0.1", 80))
    assert connect.called


def test_importing_the_module_does_not_import_the_client():
    # With the client made unimportable, this cannot sign in even if it fails.
    code = "import sys; sys.modules.update(kaggle=None, kagglesdk=None); import kitlib.kaggle"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_client_knows_no_address_but_the_loopback_server(site):
    from kagglesdk.kaggle_env import KaggleEnv, get_endpoint

    assert {get_endpoint(environment) for environment in KaggleEnv} == {site.url}
