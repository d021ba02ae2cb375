"""Upload an export to the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx

from reflectune.errors import UserError, first_line
from reflectune.publish.llama_cpp import GGUF_FILE
from reflectune.store.checkpoints import UNMERGE_FOLDER

# What an earlier export to the same repository may have left, and what would be loaded in place of this one's files.
_REPLACED = ["adapter_*", "model*.safetensors*", "config.json", "generation_config.json", "calibration.json"]
_REPLACED += [GGUF_FILE, f"{UNMERGE_FOLDER}/*", "chat_template.jinja"]
_IN_A_NEW_REPOSITORY = {".gitattributes", "README.md"}


def upload(folder: Path, repo: str, *, public: bool, marker: str) -> str:
    """Upload a folder and return its URL. `marker` is the file by which an earlier export is known."""
    api = HfApi()
    try:
        url = api.create_repo(repo, private=not public, exist_ok=True)
        found = api.model_info(url.repo_id)
        if not found.private and not public:
            raise UserError(f"{repo} exists and is public; add --public to upload there, or name another repository.")
        files = {sibling.rfilename for sibling in found.siblings or ()}
        if marker not in files and files - _IN_A_NEW_REPOSITORY:
            raise UserError(f"{repo} holds files that are no export of reflectune; name another repository.")
        api.upload_folder(
            repo_id=url.repo_id, folder_path=folder, commit_message="Upload with reflectune", delete_patterns=_REPLACED
        )
    except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
        denied = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
        cure = "log in with `hf auth login` and a token that may write there, then " if denied else ""
        raise UserError(
            f"The upload to {repo} failed ({first_line(error)}). The export is in {folder}; "
            f"{cure}run the same command again."
        ) from error
    return str(url)
