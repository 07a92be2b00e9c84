"""Files of Hugging Face repositories. The Hub limits calls to its API, so reading a listed file makes none."""

from __future__ import annotations

from typing import Any, NamedTuple

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

_TIMEOUT_SECONDS = getattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10)


class HubLink(NamedTuple):
    url: str
    size: int
    tags: tuple[str, ...]  # the hashes of the listed version, one of which the Hub sends as its ETag

    def fetch(self, fs: Any, start: int, stop: int) -> tuple[bytes, bool]:
        """The bytes, and whether the reply agrees with the listing."""
        headers = {**build_hf_headers(token=fs.token), "Range": f"bytes={start}-{stop - 1}"}
        reply = http_backoff("GET", self.url, headers=headers, timeout=_TIMEOUT_SECONDS)
        hf_raise_for_status(reply)
        # A large file comes from another host, by a redirect that names its hash.
        linked = (each.headers.get("X-Linked-Etag") for each in (*reply.history, reply))
        tag = next(filter(None, linked), reply.headers.get("ETag", "")).removeprefix("W/").strip('"')
        size = reply.headers.get("Content-Range", "").rpartition("/")[2] or len(reply.content)
        return reply.content, str(size) == str(self.size) and (not tag or tag in self.tags)


def hub_link(fs: Any, info: dict[str, Any]) -> HubLink | None:
    """None for what is not a file of a repository, such as one in a bucket."""
    if not info.get("blob_id"):
        return None
    at = fs.resolve_path(info["name"])
    url = hf_hub_url(at.repo_id, at.path_in_repo, repo_type=at.repo_type, revision=at.revision)
    tags = info["blob_id"], (info.get("lfs") or {}).get("sha256", "")
    return HubLink(fs.endpoint + url.removeprefix(constants.ENDPOINT), info["size"], tags)
