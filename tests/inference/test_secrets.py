"""A key goes only where it is meant to, and a server's numbers stay its own."""

import pytest

from reflectune.common import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Request, chat_messages
from reflectune.inference.identity import describe_model
from reflectune.inference.server import Server
from reflectune.settings.models import GeneratorSettings
from tests.inference.conftest import client
from tests.runs import cli, tiny_recipe
from tests.tiny import tiny_tokenizer

ASK = [Request(chat_messages("", [], "Hi"))]


def test_nothing_that_was_set_for_openai_goes_to_another_server(stand_in, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"made-up-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: made-up-header\nAuthorization: Bearer made-up-too")
    settings = GeneratorSettings(model="tiny", server={"url": f"http://127.0.0.1:{stand_in.server_port}/v1"})
    Server(settings, Chat(tiny_tokenizer())).generate(ASK)
    assert stand_in.headers and not [value for value in stand_in.headers if "made-up" in value]
    client(stand_in.server_port, api_key_env="OPENAI_API_KEY").generate(ASK)
    assert {value for value in stand_in.headers if "made-up" in value} == {"Bearer made-up-API_KEY"}


def test_a_server_that_wants_a_key_is_told_how_to_get_one(stand_in):
    stand_in.probe = lambda _: (401, "no key")
    with pytest.raises(UserError, match=r"server\.api_key_env"):
        client(stand_in.server_port, api_key_env=None).generate(ASK)


def test_a_password_is_sent_from_the_environment(stand_in, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", "Basic Ym9iOlBBU1M=")
    client(stand_in.server_port).generate(ASK)
    assert stand_in.keys == {"Basic Ym9iOlBBU1M="}


@pytest.mark.parametrize("url", ["http://bob:HUSH@{}/v1", "http://HUSH@{}/v1", "http://{}/v1?key=HUSH"])
def test_a_secret_in_the_address_reaches_no_file_and_no_message(stand_in, tmp_path, url):
    server = ["--policy.server.url", url.format(f"127.0.0.1:{stand_in.server_port}")]
    message = cli(
        "sample", "--config", tiny_recipe(tmp_path, count=4), *server, "--policy.server.compare_weights", "false"
    )
    assert not [path for path in tmp_path.glob("run/**/*") if path.is_file() and b"HUSH" in path.read_bytes()]
    assert "server.api_key_env" in message and "HUSH" not in message


def test_two_servers_of_one_model_are_told_apart_without_their_addresses():
    def described(url, **more):
        return describe_model(GeneratorSettings(server={"url": f"http://127.0.0.1:{url}", **more}), "commit")

    assert described("1/v1") == described("1/v1/", concurrency=2) != described("2/v1")
    assert "127.0.0.1" not in str(described("1/v1"))
