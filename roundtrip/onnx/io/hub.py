"""Files on the Hugging Face hub, as `hf://[datasets/]owner/repo[@revision]/path/file.onnx`."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from roundtrip.errors import FileError

SCHEME = "hf://"
# The hub reserves these words, so no owner has such a name.
_KIND = r"(?:(model|dataset|space)s/)?+"
_ADDRESS = re.compile(rf"hf://{_KIND}([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?/(.+)")
_CACHE_FOLDERS = ("models--", "datasets--", "spaces--")
_PAGE = re.compile(
    r"https://(?:huggingface|hf)\.co/((?:datasets/|spaces/)?[^/]+/[^/]+)/(?:blob|resolve)/([^?]+).*"
)


@dataclass
class HubFile:
    kind: str
    repo: str
    revision: str | None
    name: str

    @classmethod
    def parse(cls, address: str) -> Self:
        match = _ADDRESS.fullmatch(address)
        if not match:
            raise FileError(
                "a hub address is hf://owner/repo/file.onnx or hf://owner/repo@revision/file.onnx, "
                "with datasets/ or spaces/ before the owner for those."
            )
        return cls(match[1] or "model", match[2], match[3] and unquote(match[3]), match[4])

    def fetch(self) -> Path:
        path = self._download(self.name)
        # The cache names the folder after the commit. External data must come from the same one.
        self.revision = path.parents[self.name.count("/")].name
        return path

    def fetch_beside(self, location: str) -> Path:
        return self._download(posixpath.normpath(posixpath.join(posixpath.dirname(self.name), location)))

    def _download(self, name: str) -> Path:
        try:
            from huggingface_hub import hf_hub_download
        except ImportError as error:
            raise FileError("hub addresses need `pip install 'onnx-roundtrip[hub]'`.") from error
        try:
            return Path(hf_hub_download(self.repo, name, repo_type=self.kind, revision=self.revision))
        except Exception as error:  # Its errors, and those of its HTTP client, share no base.
            raise FileError(f"{name!r} could not be fetched from {self.repo}. {error}") from error


def address_of(url: str) -> str | None:
    """The address of a file whose link was copied from the hub's site."""
    match = _PAGE.fullmatch(url)
    return f"{SCHEME}{match[1]}@{match[2]}" if match else None


def cache_stores(model: Path) -> list[Path]:
    """The folders that the links in a snapshot of the hub's cache lead to. Empty for a model elsewhere."""
    folder = model.parent.resolve()
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith(_CACHE_FOLDERS):
            return [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    return []
