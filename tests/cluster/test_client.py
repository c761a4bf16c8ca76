"""The commands' HTTP client, against scripted servers on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from baton.errors import SetupError
from cluster.client import Client, Retry, TryAgain
from cluster.commands.chat.reply import Reply


@pytest.fixture
def serve():
    """Starts a server that gives `replies` in order. Returns its URL and the keys that it saw."""
    servers = []

    def start(*replies):
        keys = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers["content-length"] or 0))
                status, headers, body = replies[len(keys)]
                keys.append(self.headers["authorization"])
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body.encode())

            do_POST = do_GET

        servers.append(server := HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}", keys

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


OK, FULL, DOWN = (200, {}, "[1]"), (429, {"retry-after": "0"}, ""), (503, {}, "")


def test_the_key_does_not_follow_a_redirect_to_another_server(serve):
    other, other_keys = serve(OK)
    url, keys = serve((302, {"location": other}, ""))
    assert Client(url, "secret").call("/") == [1]
    assert (keys, other_keys) == (["Bearer secret"], [None])


def test_proxy_variables_are_ignored(serve, monkeypatch):
    proxy, proxied = serve(DOWN)
    monkeypatch.setenv("http_proxy", proxy)
    monkeypatch.setenv("no_proxy", "")
    assert (Client(serve(OK)[0]).call("/"), proxied) == ([1], [])


def test_a_429_is_retried_up_to_the_limit_and_an_outage_only_if_asked(serve):
    url, requests = serve(FULL, OK, FULL, FULL, DOWN)
    client = Client(url, retry=Retry(max_tries=2))
    assert client.call("/") == [1]
    for count in (4, 5):
        with pytest.raises(TryAgain):
            client.call("/")
        assert len(requests) == count
    waits = []
    retry = Retry(None, outage_seconds=60, on_first_wait=waits.append)
    assert Client(serve(DOWN, FULL, DOWN, OK)[0], retry=retry).call("/") == [1]
    assert len(waits) == 1


@pytest.mark.parametrize("url", ["127.0.0.1:port", "ftp://127.0.0.1", "http://", "http://[::1"])
def test_a_malformed_url_is_a_setup_error(url):
    with pytest.raises(SetupError, match="No Baton cluster answers"):
        Client(url).call("/")


def test_a_streamed_reply_may_contain_unicode_line_separators(serve):
    chunk = '{"choices": [{"delta": {"content": "a\u2028b"}, "finish_reason": "stop"}]}'
    url, _ = serve((200, {}, f"data: {chunk}\n\ndata: [DONE]\n\n"))
    assert list(Reply().stream(Client(url), {}, "session")) == [("content", "a\u2028b")]
