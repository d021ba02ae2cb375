"""A stand-in for the Hugging Face Hub on loopback: enough for the real client to upload and download."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, hf_api

TOKEN = "hf_standin_token"


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=dict)

    def commit(self, files):
        sha = hashlib.sha1(repr((len(self.commits), sorted(files))).encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def sha(self, revision="main"):
        return list(self.commits)[-1] if revision == "main" else revision

    @property
    def files(self):
        return self.commits[self.sha()]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files, self.refuse_commits = {}, {}, False

    def add(self, name, files, private=False):
        """Commit files to a repository, which is made if need be, and return the commit."""
        return self.repositories.setdefault(name, Repository(private)).commit(files)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_GET(self):
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/(\w+)(?:/(.+))?)?", self.path.partition("?")[0])
        repository = found and self.server.repositories.get(found[1])
        if not repository:
            return self.reply({"error": "no such repository"}, 404, X_Error_Code="RepoNotFound")
        name, action, revision, path = found.groups()
        sha = repository.sha(revision or "main")
        files = repository.commits[sha]
        if path and path not in files:
            return self.reply({"error": "no such file"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        if action == "resolve":
            return self.reply(files[path], ETag=hashlib.sha1(files[path]).hexdigest(), X_Repo_Commit=sha)
        if action == "tree":
            listed = [(one, len(content), hashlib.sha1(content).hexdigest()) for one, content in files.items()]
            return self.reply([{"type": "file", "path": one, "size": size, "oid": oid} for one, size, oid in listed])
        siblings = [{"rfilename": one} for one in files]
        return self.reply({"id": name, "sha": sha, "private": repository.private, "siblings": siblings})

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.large_files[self.path.rpartition("/")[2]] = self.body()
        self.reply({})

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if "/commit/" in self.path:
            return self.commit("/".join(self.path.split("/")[3:5]), map(json.loads, body.splitlines()))
        sent = json.loads(body)
        if self.path == "/api/repos/create":
            name = f"{sent['organization']}/{sent['name']}"
            if name in hub.repositories:
                return self.reply({"url": f"{hub.url}/{name}"}, 409)
            hub.add(name, {".gitattributes": b""}, private=sent.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{name}"})
        if "/preupload/" in self.path:
            modes = {one["path"]: "lfs" if "safetensors" in one["path"] else "regular" for one in sent["files"]}
            files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            return self.reply({"files": files})
        if self.path.endswith("/batch"):
            objects = [one | {"actions": {"upload": {"href": f"{hub.url}/{one['oid']}"}}} for one in sent["objects"]]
            return self.reply({"objects": objects})
        return self.reply({})  # the check of a card's metadata, which only the real Hub can make

    def commit(self, name, lines):
        hub = self.server
        if hub.refuse_commits:
            return self.reply({"error": "The stand-in is down"}, 500)
        files = dict(hub.repositories[name].files)
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "deletedFile":
                del files[value["path"]]
            elif key != "header":
                large = key == "lfsFile"
                files[value["path"]] = hub.large_files[value["oid"]] if large else base64.b64decode(value["content"])
        sha = hub.add(name, files)
        return self.reply({"commitUrl": f"{hub.url}/{name}/commit/{sha}", "commitOid": sha})


@contextmanager
def stand_in_hub(monkeypatch, home):
    """Point this process and its children at a new stand-in, with an empty cache. Any other connection fails."""
    hub, connect, usual = Hub(), socket.create_connection, constants.ENDPOINT

    def only_the_stand_in(address, *arguments, **options):
        assert tuple(address) == hub.server_address, f"a connection to {address}"
        return connect(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", only_the_stand_in)
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_TOKEN": TOKEN}
    for name, value in (environment | {"HF_HUB_DISABLE_XET": 1, "HF_HUB_OFFLINE": 0}).items():
        monkeypatch.setenv(name, str(value))
    patched = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_DISABLE_XET": True}
    patched |= {"HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}"}
    for name, value in (patched | {"HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(constants, name, value)
    # Libraries keep their clients: older ones must reach the stand-in, and new ones must work once it is gone.
    endpoint = property(lambda _: hub.url, lambda client, _: vars(client).update(endpoint=usual))
    monkeypatch.setattr(hf_api.HfApi, "endpoint", endpoint, raising=False)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
